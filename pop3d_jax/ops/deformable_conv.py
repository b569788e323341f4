"""Modulated deformable convolution, DCNv2 (Zhu et al. 2019)."""

import numpy as np
from jaxtyping import Array, Float

from pop3d_jax.ops import sampling


def deformable_conv(
    images: Float[Array, "batch h w c"],
    offsets: Float[Array, "batch rows cols 9 2"],
    masks: Float[Array, "batch rows cols 9"],
    kernel: Float[Array, "3 3 c out"],
    stride: int = 1,
) -> Float[Array, "batch rows cols out"]:
    """A 3×3 convolution, padded by 1, whose taps move by (down, right) and are scaled by masks."""
    batch, rows, cols, _ = masks.shape
    centres = stride * np.indices((rows, cols, 1), np.float32)[:2]
    tap_y, tap_x = centres + np.indices((3, 3), np.float32).reshape(2, 1, 1, 9) - 1
    taps = sampling.sample(images, tap_x + offsets[..., 1], tap_y + offsets[..., 0], masks)
    return taps.reshape(batch, rows, cols, -1) @ kernel.reshape(-1, kernel.shape[-1])
