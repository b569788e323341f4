"""Modulated deformable convolution, DCNv2 (Zhu et al. 2019)."""

import jax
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
    _, height, width, channels = images.shape
    _, rows, cols, _ = masks.shape
    centres = stride * np.indices((rows, cols, 1))[:2]
    tap_y, tap_x = centres + np.indices((3, 3)).reshape(2, 1, 1, 9) - 1

    @jax.checkpoint
    def one_image(inputs: tuple[Array, Array, Array]) -> Float[Array, "rows cols out"]:
        image, offset, mask = inputs
        x, y = tap_x + offset[..., 1], tap_y + offset[..., 0]
        index, weight = sampling.corners(x, y, height, width)
        taps = sampling.weighted_rows(image.reshape(-1, channels), index, weight * mask[..., None])
        return taps.reshape(rows, cols, -1) @ kernel.reshape(9 * channels, -1)

    return jax.lax.map(one_image, (images, offsets, masks))
