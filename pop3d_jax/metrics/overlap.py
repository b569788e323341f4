"""Intersection over union, pooled over frames."""

import numpy as np
from jaxtyping import Float, Int


def confusion(
    truth: np.ndarray, predicted: np.ndarray, classes: int
) -> Int[np.ndarray, "truth predicted"]:
    """Counts of each pair of class indices. Add these up over frames."""
    pairs = truth.astype(np.int64).ravel() * classes + predicted.ravel()
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def iou(counts: Int[np.ndarray, "truth predicted"]) -> Float[np.ndarray, "classes"]:
    """NaN for a class that is neither present nor predicted."""
    hits = np.diag(counts)
    with np.errstate(invalid="ignore"):
        return hits / (counts.sum(axis=0) + counts.sum(axis=1) - hits)
