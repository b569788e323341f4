"""From a prepared keyframe to the arrays of one training example."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from data_pipeline import classes, geometry, padding, records
from data_pipeline.geometry import Transform, VoxelGrid
from data_pipeline.images import decode_image
from data_pipeline.targets import occupancy
from data_pipeline.targets.stored import language_rows
from pop3d_jax.backbones import cache
from pop3d_jax.pop3d.network import Inputs, ModelSpec
from pop3d_jax.pop3d.recipe import Recipe

# So that the network also learns to do without earlier frames.
_FORGETTING = 0.15


class Example(NamedTuple):
    """Points are in grid coordinates."""

    inputs: Inputs
    voxels: Int[np.ndarray, "voxels"]  # Flat indices of observed voxels, then -1.
    labels: UInt8[np.ndarray, "voxels"]  # Occupied or not; if supervised, the class.
    returns: Float[np.ndarray, "returns 3"]  # For the depth head; NaN in the padding.
    points: Float[np.ndarray, "rows 3"]
    features: Float[np.ndarray, "rows d"]  # The teacher's, at those points.
    paired: Bool[np.ndarray, "rows"]  # False in the padding.


def make_example(recipe: Recipe, keyframe: records.Example, rng: np.random.Generator) -> Example:
    """`keyframe` may also hold a cached backbone's maps, and the matches with earlier frames."""
    grid, targets = recipe.model.grid, recipe.targets
    ego_from_lidar = keyframe["ego_from_lidar"]
    ego_from_grid = ego_from_lidar if grid.frame == "lidar" else np.eye(4)
    if recipe.augmentation.mirror:  # The grid, not the images: points and projections follow.
        ego_from_grid = ego_from_grid * [*rng.choice([-1, 1], 2), 1, 1]
    grid_from_lidar = np.linalg.inv(ego_from_grid) @ ego_from_lidar
    origin, points = grid_from_lidar[:3, 3], geometry.transform(grid_from_lidar, keyframe["points"])
    valid = ~np.isnan(points[:, 0])

    drawn = rng.permutation(np.flatnonzero(valid))[: recipe.depth_rows]
    returns = np.full((recipe.depth_rows, 3), np.nan, np.float32)
    returns[: len(drawn)] = grid.coordinates(points[drawn])

    rows = recipe.occupancy_rows
    if targets.occupancy == "rays":
        voxels, labels = occupancy.along_rays(grid, origin, points[valid], rows, rng)
        usable = grid.contains(points)
    else:
        points, usable = grid.clamp(points), valid
        voxels, labels = _clamped(grid, points, keyframe["targets"].get("classes"), rows, rng)

    if recipe.model.language_head is None:
        chosen, features, limit = np.zeros(0, int), np.zeros((0, 0), np.float32), 0
    else:
        limit = targets.language_rows
        chosen, features = language_rows(
            keyframe, usable, limit, rng, foreground=targets.foreground
        )
    return Example(
        inputs=_inputs(recipe.model, keyframe, ego_from_grid, rng),
        voxels=padding.pad(voxels.astype(np.int32), (rows,)),
        labels=padding.pad(labels.astype(np.uint8), (rows,)),
        returns=returns,
        points=padding.pad(grid.coordinates(points[chosen]).astype(np.float32), (limit,)),
        features=padding.pad(features, (limit,)),
        paired=padding.pad(np.ones(len(chosen), bool), (limit,)),
    )


def _clamped(
    grid: VoxelGrid,
    points: Float[np.ndarray, "points 3"],
    point_classes: Int[np.ndarray, "points"] | None,
    rows: int,
    rng: np.random.Generator,
) -> tuple[Int[np.ndarray, "voxels"], Int[np.ndarray, "voxels"]]:
    """At most `rows` voxels of the published target, and their labels."""
    valid = ~np.isnan(points[:, 0])
    if point_classes is None:
        labels, observed = occupancy.clamped(grid, points[valid])
    else:
        labels = occupancy.clamped_classes(grid, points[valid], point_classes[valid])
        observed = labels != classes.OTHERS
    voxels = np.flatnonzero(observed)
    if len(voxels) > rows:
        voxels = np.sort(rng.choice(voxels, rows, replace=False))
    return voxels, labels.take(voxels)


def _inputs(
    spec: ModelSpec, keyframe: records.Example, ego_from_grid: Transform, rng: np.random.Generator
) -> Inputs:
    canvas = spec.canvas(keyframe["image_sizes"].tolist())
    rig = spec.rig(keyframe["image_from_ego"] @ ego_from_grid, canvas)
    matches = spec.no_matches(len(rig.image_from_grid), canvas)
    if "matches" in keyframe and rng.random() >= _FORGETTING:
        matches = keyframe["matches"]
    cameras = cache.cached_maps(keyframe) or canvas.paint(map(decode_image, keyframe["images"]))
    return Inputs(cameras, rig, matches)
