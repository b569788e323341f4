"""From points in space to places in camera images, which span 0 to 1."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.geometry import MIN_DEPTH
from pop3d_jax.ops import sampling


def project(
    image_from_points: Float[Array | np.ndarray, "3 4"], points: Float[Array, "*points 3"]
) -> tuple[Float[Array, "*points 2"], Float[Array, "*points"]]:
    """`geometry.project` on the device: image coordinates and depth."""
    # Accelerators multiply in reduced precision by default, which would move pixels.
    projected = jnp.matmul(points, image_from_points[:, :3].T, precision="highest")
    projected += image_from_points[:, 3]
    return projected[..., :2] / jnp.maximum(projected[..., 2:], MIN_DEPTH), projected[..., 2]


def read_images(
    maps: Float[Array, "cameras rows cols c"],
    image_from_points: Float[Array | np.ndarray, "cameras 3 4"],
    points: Float[Array, "*points 3"],
) -> Float[Array, "*points c"]:
    """Samples each point in the camera that sees it nearest the middle; zero if none sees it."""
    _, rows, cols, channels = maps.shape
    uv, depth = jax.vmap(project, (0, None))(image_from_points, points)
    off_centre = jnp.where(depth > MIN_DEPTH, jnp.abs(uv - 0.5).max(axis=-1), jnp.inf)
    camera, seen = off_centre.argmin(axis=0), off_centre.min(axis=0) < 0.5
    uv = jnp.take_along_axis(uv, camera[None, ..., None], axis=0)[0]
    x = jnp.clip(uv[..., 0] * cols - 0.5, 0, cols - 1)
    y = jnp.clip(uv[..., 1] * rows - 0.5, 0, rows - 1)
    stacked = maps.reshape(1, -1, cols, channels)  # One image below the other.
    return sampling.sample(stacked, x[None], (y + camera * rows)[None], seen)[0]
