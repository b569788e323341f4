"""From a prepared keyframe to the arrays of one training example."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from scipy.spatial.transform import Rotation

from data_pipeline import geometry, keyframes, loader, records
from data_pipeline.frame import decode_image, resize_images
from data_pipeline.geometry import Transform
from data_pipeline.targets import occupancy
from pop3d_jax.pop3d.planes import Rig
from pop3d_jax.pop3d.recipe import AugmentationSpec, Recipe

_ROW_BUCKET = 4096


class Example(NamedTuple):
    """Holds either `images` or the backbone's cached `maps`; the other is an empty tuple."""

    images: UInt8[np.ndarray, "cameras h w 3"] | tuple[()]
    maps: tuple[Float[np.ndarray, "cameras _ _ _"], ...]
    rig: Rig
    voxels: Int[np.ndarray, "voxels"]  # Flat indices of the observed voxels, then -1.
    occupied: Bool[np.ndarray, "voxels"]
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

    if recipe.targets.occupancy == "carved":
        target = occupancy.carved(grid, grid_from_lidar[:3, 3], points)
        usable = grid.contains(points)
    else:
        target = occupancy.clamped(grid, points)
        points, usable = grid.clamp(points), np.ones(len(points), bool)
    voxels = np.flatnonzero(target.observed).astype(np.int32)
    limit = recipe.targets.language_rows
    chosen, features = keyframes.language_targets(keyframe, usable, limit, rng)

    voxel_rows = (min(loader.round_up(len(voxels), _ROW_BUCKET), target.observed.size),)
    point_rows = (min(loader.round_up(len(chosen), _ROW_BUCKET), limit),)
    return Example(
        images=() if maps else backbone_images(keyframe, recipe.model.backbone.image_size),
        maps=maps,
        rig=recipe.model.rig(keyframe["image_from_ego"] @ ego_from_grid),
        voxels=loader.pad(voxels, voxel_rows),
        occupied=loader.pad(target.occupied.ravel()[voxels], voxel_rows),
        points=loader.pad(grid.coordinates(points[chosen]).astype(np.float32), point_rows),
        features=loader.pad(features, point_rows),
        paired=loader.pad(np.ones(len(chosen), bool), point_rows),
    )


def backbone_images(
    keyframe: records.Example, size: tuple[int, int]
) -> UInt8[np.ndarray, "cameras h w 3"]:
    return resize_images(map(decode_image, keyframe["images"]), size)


def _random_motion(spec: AugmentationSpec, rng: np.random.Generator) -> Transform:
    """Moves the grid, not the images: points and projections follow, so the geometry stays true."""
    turn = rng.uniform(-spec.max_turn_degrees, spec.max_turn_degrees)
    signs = rng.choice([-1.0, 1.0], 2) if spec.mirror else (1.0, 1.0)
    motion = np.diag([*signs, 1.0, 1.0])
    motion[:3, :3] @= Rotation.from_euler("z", turn, degrees=True).as_matrix()
    return motion
