"""Multi-scale deformable attention (Zhu et al. 2021): weighted sums of bilinear samples.

Locations are (u, v), from 0 to 1 across a map whatever its size. `values` holds the cells of
all levels, row by row and one level after another.
"""

from collections.abc import Sequence

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from pop3d_jax.ops import sampling


def deformable_attention(
    values: Float[Array, "views cells heads c"],
    level_shapes: Sequence[tuple[int, int]],
    locations: Float[Array, "views queries heads levels points 2"],
    weights: Float[Array, "views queries heads levels points"],
) -> Float[Array, "views queries heads c"]:
    """Works through one view and head at a time, and gathers again in the backward pass.

    So the samples, which are by far the largest array, never exist all at once.
    """
    heights, widths = np.array(level_shapes).T[..., None]
    starts = np.cumsum(heights * widths, axis=0) - heights * widths
    if values.shape[1] != np.sum(heights * widths):
        raise ValueError(f"{values.shape[1]} cells do not make levels of shapes {level_shapes}.")

    @jax.checkpoint
    def one_head(inputs: tuple[Array, ...]) -> Float[Array, "queries c"]:
        table, uv, attention = inputs
        x, y = uv[..., 0] * widths - 0.5, uv[..., 1] * heights - 0.5
        index, weight = sampling.corners(x, y, heights, widths)
        return sampling.weighted_rows(
            table,
            (index + starts[..., None]).reshape(len(uv), -1),
            (weight * attention[..., None]).reshape(len(uv), -1),
        )

    by_head = tuple(
        einops.rearrange(x, "v n h ... -> (v h) n ...") for x in (values, locations, weights)
    )
    return einops.rearrange(jax.lax.map(one_head, by_head), "(v h) q c -> v q h c", v=len(values))


def deformable_attention_reference(
    values: Float[Array, "views cells heads c"],
    level_shapes: Sequence[tuple[int, int]],
    locations: Float[Array, "views queries heads levels points 2"],
    weights: Float[Array, "views queries heads levels points"],
) -> Float[Array, "views queries heads c"]:
    """The definition, for tests to compare with."""

    def one_channel(cells: Array, uv: Array, attention: Array) -> Float[Array, "queries"]:
        total, start = jnp.zeros(len(uv)), 0
        for level, (height, width) in enumerate(level_shapes):
            image = cells[start : start + height * width].reshape(height, width)
            position = [uv[:, level, :, 1] * height - 0.5, uv[:, level, :, 0] * width - 0.5]
            total += jnp.sum(attention[:, level] * map_coordinates(image, position, 1), axis=1)
            start += height * width
        return total

    one_head = jax.vmap(one_channel, in_axes=(1, None, None), out_axes=1)
    return jax.vmap(jax.vmap(one_head, in_axes=1, out_axes=1))(values, locations, weights)
