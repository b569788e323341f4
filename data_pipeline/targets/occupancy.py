"""Which voxels a LiDAR sweep shows to be occupied, and which to be empty.

Points and origins are in metres along the grid's axes. Points must be finite.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipeline import classes, geometry, rays
from data_pipeline.geometry import VoxelGrid

# The grid of the POP-3D paper, on which its occupancy is scored.
PAPER_GRID = VoxelGrid((-51.2, -51.2, -5.0), (51.2, 51.2, 3.0), (100, 100, 8), "lidar")
UNSCORED = 255


class Occupancy(NamedTuple):
    occupied: Bool[np.ndarray, "x y z"]
    observed: Bool[np.ndarray, "x y z"]  # Occupied, or known to be empty.


def carved(
    grid: VoxelGrid, origin: Float[np.ndarray, "3"], points: Float[np.ndarray, "points 3"]
) -> Occupancy:
    """The training target: empty only where a ray passed. Points out of range still cast rays."""
    start, ends = grid.coordinates(origin), grid.coordinates(points)
    occupied = geometry.voxelise(grid.shape, ends)
    # Neighbouring rays cross the same voxels, so one for each half voxel is enough.
    cells = np.floor(2 * ends).astype(np.int64) @ np.array([1 << 40, 1 << 20, 1])
    spans = ends[np.unique(cells, return_index=True)[1]] - start
    lengths = np.maximum(np.linalg.norm(spans, axis=1), 1e-9)
    reach = np.minimum(lengths, np.linalg.norm(grid.shape))
    crossed = rays.march(start, spans / lengths[:, None], reach, step=0.5)
    return Occupancy(occupied, occupied | geometry.voxelise(grid.shape, crossed))


def clamped(grid: VoxelGrid, points: Float[np.ndarray, "points 3"]) -> Occupancy:
    """The paper's training target: far points pile up on the boundary, and the rest is empty."""
    occupied = geometry.voxelise(grid.shape, grid.coordinates(grid.clamp(points)))
    return Occupancy(occupied, np.ones_like(occupied))


def ground_truth(points_in_lidar: Float[np.ndarray, "points 3"]) -> Occupancy:
    """What the paper scores against: each point in range frees 100 samples along its ray."""
    grid = PAPER_GRID
    points = points_in_lidar[grid.contains(points_in_lidar)]
    samples = np.linspace(np.zeros_like(points), points, 100)
    return Occupancy(
        geometry.voxelise(grid.shape, grid.coordinates(points)),
        geometry.voxelise(grid.shape, grid.coordinates(samples)),
    )


def clamped_classes(
    grid: VoxelGrid, points: Float[np.ndarray, "points 3"], labels: Int[np.ndarray, "points"]
) -> Int[np.ndarray, "x y z"]:
    """`clamped` with the commonest class in each voxel: TPVFormer's training target."""
    coordinates = grid.coordinates(grid.clamp(points))
    return geometry.majority(grid.shape, coordinates, labels.astype(int), classes.FREE)


def ground_truth_classes(
    points_in_lidar: Float[np.ndarray, "points 3"], labels: Int[np.ndarray, "points"]
) -> Int[np.ndarray, "x y z"]:
    """`ground_truth` with the commonest class in each voxel, and `UNSCORED` where it is unknown."""
    grid, inside = PAPER_GRID, PAPER_GRID.contains(points_in_lidar)
    votes = np.where(labels == classes.OTHERS, UNSCORED, labels.astype(int))[inside]
    voted = geometry.majority(
        grid.shape, grid.coordinates(points_in_lidar[inside]), votes, classes.FREE
    )
    return np.where(ground_truth(points_in_lidar).observed, voted, UNSCORED)
