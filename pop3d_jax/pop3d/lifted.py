"""The paper's baseline: the teacher's image features, read where the LiDAR points project."""

import functools

import numpy as np
from jaxtyping import Float

from data_pipeline import geometry
from data_pipeline.frame import Frame
from data_pipeline.targets import language
from pop3d_jax.pop3d.prediction import Prediction
from pop3d_jax.pop3d.recipe import Recipe
from pop3d_jax.teachers import QueryScorer, Teacher, TextEncoder


class LiftedTeacher:
    """Needs no training, but takes its geometry from the sweep. Unseen points have no feature."""

    needs_lidar = True

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._teacher = Teacher(recipe.teacher)

    @functools.cached_property
    def scorer(self) -> QueryScorer:
        return QueryScorer(TextEncoder(self._teacher.checkpoint), self._recipe.queries)

    def predict(self, frame: Frame) -> Prediction:
        grid = self._recipe.model.grid
        ego_from_voxel = frame.ego_from_grid(grid) @ grid.metres_from_voxel
        maps = functools.cache(lambda: self._teacher(frame.read_images()))

        def features_at(points: Float[np.ndarray, "points 3"]) -> Float[np.ndarray, "points d"]:
            pairs = language.pair(points, frame.image_from_ego, frame.image_sizes)
            total = np.zeros((len(points), self._teacher.features), np.float32)
            np.add.at(total, pairs.point, language.read_maps(maps(), pairs))
            return total  # Queries use cosines, so a sum over cameras acts as their mean.

        points = frame.points_in_ego()
        points = geometry.transform(np.linalg.inv(ego_from_voxel), points[~np.isnan(points[:, 0])])
        occupied = geometry.voxelise(grid.shape, points)
        # A voxel is read at one of its own points: its centre may lie beside the object.
        voxel = geometry.flat_index(grid.shape, points)
        probes = geometry.voxel_centres(grid.shape).reshape(-1, 3).copy()
        probes[voxel[voxel >= 0]] = points[voxel >= 0]
        probes = geometry.transform(ego_from_voxel, probes.reshape(*grid.shape, 3))
        return Prediction(self, frame, occupied.astype("f4"), ego_from_voxel, features_at, probes)
