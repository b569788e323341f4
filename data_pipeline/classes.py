"""The nuScenes categories, and the 16 classes that its benchmarks merge them into.

Class numbers are those of both POP-3D and Occ3D: 0 for anything else, 1 to 16, and 17 for free.
"""

import numpy as np
from jaxtyping import Int

from data_pipeline.errors import InputError
from data_pipeline.frame import Box, Frame

NAMES = (
    "others",
    "barrier",
    "bicycle",
    "bus",
    "car",
    "construction_vehicle",
    "motorcycle",
    "pedestrian",
    "traffic_cone",
    "trailer",
    "truck",
    "driveable_surface",
    "other_flat",
    "sidewalk",
    "terrain",
    "manmade",
    "vegetation",
    "free",
)
OTHERS, FREE = 0, 17
NAMED, BOXED = range(1, 17), range(1, 11)  # The classes with a meaning, and those that get boxes.

# In the order of nuScenes-lidarseg's indices.
CATEGORIES = {
    "noise": "others",
    "animal": "others",
    "human.pedestrian.adult": "pedestrian",
    "human.pedestrian.child": "pedestrian",
    "human.pedestrian.construction_worker": "pedestrian",
    "human.pedestrian.personal_mobility": "others",
    "human.pedestrian.police_officer": "pedestrian",
    "human.pedestrian.stroller": "others",
    "human.pedestrian.wheelchair": "others",
    "movable_object.barrier": "barrier",
    "movable_object.debris": "others",
    "movable_object.pushable_pullable": "others",
    "movable_object.trafficcone": "traffic_cone",
    "static_object.bicycle_rack": "others",
    "vehicle.bicycle": "bicycle",
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "vehicle.car": "car",
    "vehicle.construction": "construction_vehicle",
    "vehicle.emergency.ambulance": "others",
    "vehicle.emergency.police": "others",
    "vehicle.motorcycle": "motorcycle",
    "vehicle.trailer": "trailer",
    "vehicle.truck": "truck",
    "flat.driveable_surface": "driveable_surface",
    "flat.other": "other_flat",
    "flat.sidewalk": "sidewalk",
    "flat.terrain": "terrain",
    "static.manmade": "manmade",
    "static.other": "others",
    "static.vegetation": "vegetation",
    "vehicle.ego": "others",
}


def of_categories(indices: Int[np.ndarray, "*items"], source: object) -> Int[np.ndarray, "*items"]:
    """The classes of lidarseg indices, which were read from `source`."""
    if not np.isin(indices, np.arange(len(CATEGORIES))).all():
        raise InputError(f"{source} holds labels outside nuScenes-lidarseg's 0 to 31.")
    return np.array([NAMES.index(name) for name in CATEGORIES.values()])[indices.astype(int)]


def from_lidarseg(frame: Frame) -> Int[np.ndarray, "points"]:
    lidar = frame.require_lidar()
    return of_categories(lidar.read_labels(), lidar.labels)


def name_of(category: str) -> str:
    """The class of a nuScenes category, or else the category in a plain spelling."""
    return CATEGORIES.get(category, category.lower().replace(" ", "_"))


def of_box(box: Box) -> int:
    name = name_of(box.category)
    return NAMES.index(name) if name in NAMES[:FREE] else OTHERS


def from_boxes(frame: Frame, outside: int) -> Int[np.ndarray, "points"]:
    """The class of the box around each point. Where boxes overlap, the smallest decides."""
    points = frame.points_in_ego()
    labels = np.full(len(points), outside)
    for box in sorted(frame.read_boxes(), key=lambda box: -box.size.prod()):
        labels[box.contains(points)] = of_box(box)
    return labels
