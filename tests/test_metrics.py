import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, jaccard_score

from pop3d_jax.metrics import overlap, ranking


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5))))
def test_average_precision_agrees_with_scikit_learn_despite_ties(items):
    relevant, scores = (np.array(column) for column in zip((True, 2), *items, strict=True))
    wanted = average_precision_score(relevant, scores)
    assert ranking.average_precision(relevant, scores) == pytest.approx(wanted)


def test_iou_agrees_with_scikit_learn_and_leaves_absent_classes_undefined():
    truth, predicted = np.random.default_rng(0).integers(3, size=(2, 100))
    wanted = [*jaccard_score(truth, predicted, average=None), np.nan]
    np.testing.assert_allclose(overlap.iou(overlap.confusion(truth, predicted, 4)), wanted)
