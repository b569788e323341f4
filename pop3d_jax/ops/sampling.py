"""Bilinear sampling. Cell centres lie at whole positions, and cells outside a map read zero."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int


def corners(
    x: Float[Array, "*samples"], y: Float[Array, "*samples"], height: ArrayLike, width: ArrayLike
) -> tuple[Int[Array, "*samples 4"], Float[Array, "*samples 4"]]:
    """The row-major index and the weight of the four cells around each position."""
    height, width = jnp.asarray(height)[..., None], jnp.asarray(width)[..., None]
    x, y = x[..., None], y[..., None]
    right, down = np.array([False, True, False, True]), np.array([False, False, True, True])
    column, row = jnp.floor(x) + right, jnp.floor(y) + down
    across, along = x - jnp.floor(x), y - jnp.floor(y)
    weight = jnp.where(right, across, 1 - across) * jnp.where(down, along, 1 - along)
    # Compared as floats: a point beside a camera projects beyond the range of int32.
    inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
    row, column = (jnp.where(inside, index, 0).astype(jnp.int32) for index in (row, column))
    return row * width + column, jnp.where(inside, weight, 0)


def weighted_rows(
    table: Float[Array, "rows c"],
    index: Int[Array, "*samples taps"],
    weight: Float[Array, "*samples taps"],
) -> Float[Array, "*samples c"]:
    """Sums of weighted rows, through one gather. Every index must be in range."""
    rows = table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.sum(weight[..., None] * rows, axis=-2)


def sample(
    image: Float[Array, "h w c"], x: Float[Array, "*samples"], y: Float[Array, "*samples"]
) -> Float[Array, "*samples c"]:
    height, width, channels = image.shape
    return weighted_rows(image.reshape(-1, channels), *corners(x, y, height, width))
