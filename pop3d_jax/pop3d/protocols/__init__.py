"""The ways to score a prediction. docs/evaluation.md defines each."""
