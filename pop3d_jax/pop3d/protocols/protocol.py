"""What the protocols share: their interface, and a prediction as labels on another grid."""

import abc
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float, Int

from data_pipeline import classes, geometry
from data_pipeline.frame import Frame
from data_pipeline.geometry import VoxelGrid
from pop3d_jax.pop3d.prediction import Prediction

# Whole numbers, so that their sum over frames is exact in any order.
Counts: TypeAlias = dict[str, Int[np.ndarray, "..."]]
# From language features to class numbers.
Classifier: TypeAlias = Callable[[Float[np.ndarray, "points d"]], Int[np.ndarray, "points"]]


class Summary(NamedTuple):
    """Shares from 0 to 1, and NaN where undefined."""

    geometry: Mapping[str, float]  # These mean nothing for a predictor that is given the sweep.
    meaning: Mapping[str, float]
    per_class: Mapping[str, Mapping[str, float]]  # By column, then class.
    classes: list[str]  # Those that the first mean covers.


class Protocol(abc.ABC):
    prompts: ClassVar[str | None] = None  # The default, for a protocol that needs classes.

    def __init__(self, labels: Path | None = None) -> None:
        self.labels = labels  # For a protocol whose labels are not part of the dataset.

    def check(self, frame: Frame) -> None:
        """Refuses a frame that lacks its labels, before anything slow has run."""
        frame.require_lidar()

    @abc.abstractmethod
    def count(self, prediction: Prediction, classify: Classifier) -> Counts: ...

    @staticmethod
    @abc.abstractmethod
    def summarise(counts: Counts) -> Summary: ...


def by_name(values: Float[np.ndarray, "classes"], numbers: Iterable[int]) -> dict[str, float]:
    """Leaves out the classes whose value is undefined."""
    return {classes.NAMES[n]: float(values[n]) for n in numbers if not np.isnan(values[n])}


def mean(values: Mapping[str, float]) -> float:
    return sum(values.values()) / len(values) if values else np.nan


def voxel_classes(prediction: Prediction, classify: Classifier) -> Int[np.ndarray, "x y z"]:
    """The language head runs on the occupied voxels only."""
    labels, occupied = np.full(prediction.occupancy.shape, classes.FREE), prediction.occupied
    labels[occupied] = classify(prediction.features_at(prediction.voxel_points[occupied]))
    return labels


def on_grid(
    grid: VoxelGrid, prediction: Prediction, labels: Int[np.ndarray, "x y z"], free: int
) -> Int[np.ndarray, "gx gy gz"]:
    """Moves labels from the prediction's grid to a benchmark's."""
    target_from_ego = np.linalg.inv(prediction.frame.ego_from_grid(grid) @ grid.metres_from_voxel)
    return geometry.resample(labels, target_from_ego @ prediction.ego_from_voxel, grid.shape, free)
