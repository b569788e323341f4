"""Occupancy against the frame's own sweep. It needs no labels."""

import numpy as np
from jaxtyping import Float

from data_pipeline import geometry, rays
from data_pipeline.targets import occupancy
from data_pipeline.targets.occupancy import PAPER_GRID
from pop3d_jax.metrics import overlap
from pop3d_jax.pop3d.prediction import Prediction
from pop3d_jax.pop3d.protocols.protocol import Classifier, Counts, Protocol, Summary, on_grid

TOLERANCES = (1, 2, 4)  # Metres.
# Rays start this many metres from the sensor, past the vehicle, which a sweep shows as occupied.
_CLEARANCE = 3.0


class Raycast(Protocol):
    def count(self, prediction: Prediction, classify: Classifier) -> Counts:
        truth = occupancy.ground_truth(prediction.frame.require_lidar().read())
        predicted = on_grid(PAPER_GRID, prediction, prediction.occupied, free=0)
        errors, frame = _range_errors(prediction), prediction.frame
        seen = truth.observed.copy()
        centres = PAPER_GRID.centres()[seen]
        seen[truth.observed] = frame.sees(
            geometry.transform(frame.ego_from_grid(PAPER_GRID), centres)
        )
        return {
            "voxels": overlap.confusion(truth.occupied, predicted, 2, where=truth.observed),
            "seen": overlap.confusion(truth.occupied, predicted, 2, where=seen),
            "rays": np.array(len(errors)),
            "near": np.sum(errors[:, None] < TOLERANCES, axis=0),
        }

    @staticmethod
    def summarise(counts: Counts) -> Summary:
        shares = overlap.ratio(counts["near"], counts["rays"])
        near = {f"lidar_ray_{m}m": share for m, share in zip(TOLERANCES, shares, strict=True)}
        metrics = {
            "occupancy_iou": overlap.iou(counts["voxels"])[1],
            "occupancy_iou_seen": overlap.iou(counts["seen"])[1],
            "lidar_ray": shares.mean(),
        }
        return Summary(metrics | near, {}, {}, ["occupied"])


def _range_errors(prediction: Prediction) -> Float[np.ndarray, "rays"]:
    """How far from its real return each LiDAR ray enters the first predicted voxel.

    The rays are those that end in the paper's range, so a smaller grid gains nothing.
    """
    lidar = prediction.frame.require_lidar()
    points = lidar.read()
    points = points[PAPER_GRID.contains(points) & (np.linalg.norm(points, axis=1) > _CLEARANCE)]
    ranges = np.linalg.norm(points, axis=1)
    voxel_from_lidar = np.linalg.inv(prediction.ego_from_voxel) @ lidar.ego_from_lidar
    origin = voxel_from_lidar[:3, 3]
    directions = (geometry.transform(voxel_from_lidar, points) - origin) / ranges[:, None]
    return np.abs(rays.cast(prediction.occupied, origin, directions, _CLEARANCE).enters - ranges)
