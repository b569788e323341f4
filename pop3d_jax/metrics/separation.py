"""How well scores tell positives from negatives, from a histogram of a fixed size."""

import numpy as np
from jaxtyping import Bool, Float, Int

from pop3d_jax.metrics import ranking

_BITS = 21  # Of a float32: its sign, its exponent and 12 more. So no range needs to be known.
BINS = 1 << _BITS


def histogram(
    positive: Bool[np.ndarray, "items"], scores: Float[np.ndarray, "items"]
) -> Int[np.ndarray, "2 bins"]:
    """The negatives and the positives, from the highest score down. Add these up over images."""
    bits = (np.asarray(scores, np.float32) + np.float32(0)).view(np.int32)
    ordered = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits) >> 32 - _BITS
    return np.bincount(BINS * positive + (BINS // 2 - 1 - ordered), minlength=2 * BINS).reshape(
        2, -1
    )


def metrics(counts: Int[np.ndarray, "2 bins"]) -> dict[str, float]:
    """`auprc`, `fpr95` and `auroc`, as shares. They need both positives and negatives."""
    negatives, positives = counts[:, counts.any(axis=0)]
    false, true = (np.append(0, np.cumsum(own)) / own.sum() for own in (negatives, positives))
    return {
        "auprc": ranking.from_counts(positives, positives + negatives),
        "fpr95": float(false[np.searchsorted(true, 0.95)]),
        "auroc": float(np.trapezoid(true, false)),
    }
