"""Average precision."""

import numpy as np
from jaxtyping import Bool, Float


def average_precision(
    relevant: Bool[np.ndarray, "items"], scores: Float[np.ndarray, "items"]
) -> float:
    """Precision times the gain in recall, summed over distinct thresholds. NaN with no positive."""
    if not relevant.any():
        return float("nan")
    # Equal scores share a threshold, so their order does not matter.
    _, rank = np.unique(-scores, return_inverse=True)
    hits = np.bincount(rank, weights=relevant)
    precision = np.cumsum(hits) / np.cumsum(np.bincount(rank))
    return float(precision @ hits / hits.sum())
