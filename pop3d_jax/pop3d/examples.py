"""From a prepared keyframe to the arrays of one training example."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Real, UInt8
from scipy.spatial.transform import Rotation

from data_pipeline import classes, geometry, padding, records
from data_pipeline.geometry import Transform
from data_pipeline.images import decode_image
from data_pipeline.targets import occupancy
from data_pipeline.targets.stored import language_rows
from pop3d_jax.pop3d.planes import Rig
from pop3d_jax.pop3d.recipe import AugmentationSpec, Recipe


class Example(NamedTuple):
    """Holds either `images` or the backbone's cached `maps`; the other is an empty tuple."""

    images: Real[np.ndarray, "cameras h w 3"] | tuple[()]
    maps: tuple[Float[np.ndarray, "cameras _ _ _"], ...]
    rig: Rig
    voxels: Int[np.ndarray, "voxels"]  # Flat indices of the observed voxels, then -1.
    labels: UInt8[np.ndarray, "voxels"]  # Occupied or not; if supervised, the class.
    points: Float[np.ndarray, "rows 3"]  # Grid coordinates.
    features: Float[np.ndarray, "rows d"]  # The teacher's, at those points.
    paired: Bool[np.ndarray, "rows"]  # False in the padding.


def make_example(
    recipe: Recipe,
    keyframe: records.Example,
    maps: tuple[Float[np.ndarray, "cameras _ _ _"], ...],
    rng: np.random.Generator,
) -> Example:
    grid = recipe.model.grid
    ego_from_lidar = keyframe["ego_from_lidar"]
    ego_from_grid = ego_from_lidar if grid.frame == "lidar" else np.eye(4)
    ego_from_grid = ego_from_grid @ _random_motion(recipe.augmentation, rng)
    grid_from_lidar = np.linalg.inv(ego_from_grid) @ ego_from_lidar
    points = geometry.transform(grid_from_lidar, keyframe["points"])
    valid, stored = ~np.isnan(points[:, 0]), keyframe["targets"]

    if recipe.targets.occupancy == "carved":
        target = occupancy.carved(grid, grid_from_lidar[:3, 3], points[valid])
        usable = grid.contains(points)
    else:
        target = occupancy.clamped(grid, points[valid])
        points, usable = grid.clamp(points), valid

    limit = recipe.targets.language_rows
    if recipe.model.language_head is None:
        labels = occupancy.clamped_classes(grid, points[usable], stored["classes"][usable])
        observed = target.observed & (labels != classes.OTHERS)
        chosen, features, limit = np.zeros(0, int), np.zeros((0, 0), np.float32), 0
    else:
        labels, observed = target
        chosen, features = language_rows(keyframe, usable, limit, rng)

    voxels = np.flatnonzero(observed).astype(np.int32)
    voxel_rows, point_rows = (min(recipe.targets.occupancy_rows, observed.size),), (limit,)
    if len(voxels) > voxel_rows[0]:
        voxels = np.sort(rng.choice(voxels, voxel_rows, replace=False))
    return Example(
        images=() if maps else recipe.model.backbone.resize(map(decode_image, keyframe["images"])),
        maps=maps,
        rig=recipe.model.rig(keyframe["image_from_ego"] @ ego_from_grid),
        voxels=padding.pad(voxels, voxel_rows),
        labels=padding.pad(labels.ravel()[voxels].astype(np.uint8), voxel_rows),
        points=padding.pad(grid.coordinates(points[chosen]).astype(np.float32), point_rows),
        features=padding.pad(features, point_rows),
        paired=padding.pad(np.ones(len(chosen), bool), point_rows),
    )


def _random_motion(spec: AugmentationSpec, rng: np.random.Generator) -> Transform:
    """Moves the grid, not the images: points and projections follow, so the geometry stays true."""
    turn = rng.uniform(-spec.max_turn_degrees, spec.max_turn_degrees)
    signs = rng.choice([-1.0, 1.0], 2) if spec.mirror else (1.0, 1.0)
    motion = np.diag([*signs, 1.0, 1.0])
    motion[:3, :3] @= Rotation.from_euler("z", turn, degrees=True).as_matrix()
    return motion
