"""Image networks, and loading their pretrained weights."""
