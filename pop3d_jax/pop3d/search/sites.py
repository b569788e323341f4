"""The few thousand places of a frame that a search looks at."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage
import scipy.sparse
from jaxtyping import Float, Int

from data_pipeline.frame import Frame
from data_pipeline.targets import language
from pop3d_jax.pop3d.prediction import Prediction

_PATCHES = 28, 56  # As many as the default teacher cuts an image into.
_CELL_METRES = 0.5


class Sites(NamedTuple):
    positions: Float[np.ndarray, "sites 3"]  # In the vehicle frame.
    features: Float[np.ndarray, "sites d"]  # Unit vectors.


def of(prediction: Prediction) -> Sites:
    """The visible surfaces of a model, or a teacher's LiDAR points, merged into small cells."""
    if prediction.predictor.needs_lidar:
        points = prediction.frame.points_in_ego()
        points = points[foreground(prediction.frame, points)]
    else:
        points = prediction.voxel_points[prediction.surface]
    _, cell, counts = np.unique(
        np.floor(points / _CELL_METRES), axis=0, return_inverse=True, return_counts=True
    )
    shape = len(counts), len(points)
    mean = scipy.sparse.csr_array((1 / counts[cell], (cell, np.arange(len(points)))), shape)
    features = (mean @ prediction.features_at(points)).astype(np.float32)
    lengths = np.linalg.norm(features, axis=1, keepdims=True)
    return Sites(mean @ points, features / np.maximum(lengths, 1e-12))


def foreground(frame: Frame, points: Float[np.ndarray, "points 3"]) -> Int[np.ndarray, "kept"]:
    """The points with nothing much nearer in their patch of an image, or in those beside it.

    A patch that shows a person is a person all over, so the wall behind would be found as one.
    """
    pairs = language.pair(points, frame.read_views())
    eyes = np.array([camera.ego_from_camera[:3, 3] for camera in frame.cameras])
    distance = np.linalg.norm(points[pairs.point] - eyes[pairs.camera], axis=1)
    patch = pairs.camera, *(pairs.uv[:, ::-1] * _PATCHES).astype(int).T
    nearest = np.full((len(eyes), *_PATCHES), np.inf)
    np.minimum.at(nearest, patch, distance)
    nearest = scipy.ndimage.minimum_filter1d(nearest, 3)
    return np.unique(pairs.point[distance < 1.15 * nearest[patch] + 1])
