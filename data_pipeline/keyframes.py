"""The prepared form of a frame: encoded images, calibration, points and teacher targets."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import tensorflow_datasets as tfds
from jaxtyping import Bool, Float, Int

from data_pipeline import geometry, records
from data_pipeline.errors import InputError
from data_pipeline.frame import Frame
from data_pipeline.records import Example, tensor
from data_pipeline.targets import language


@dataclasses.dataclass(frozen=True)
class StorageSpec:
    """Attributes:
    form: "maps" keeps each image's feature map, compressed; "rows" keeps one float16 row for
        each sighting of a point, as the paper does.
    rank: How many principal components "maps" keeps.
    """

    form: Literal["maps", "rows"] = "maps"
    rank: int = 64


class KeyframeBuilder(records.Builder[Frame]):
    """Runs the teacher on frames. Nothing stored depends on the grid or the model."""

    name = "keyframes"

    def __init__(self, teacher: language.Teacher, storage: StorageSpec) -> None:
        self._teacher, self._storage = teacher, storage
        self.settings = {"teacher": teacher.identity, "storage": dataclasses.asdict(storage)}
        if storage.form == "maps":
            targets = {
                "codes": tensor(np.int8, None, None, None, None),
                "basis": tensor(np.float16, None, None),
                "mean": tensor(np.float32, None),
            }
        elif storage.form == "rows":
            targets = {"point": tensor(np.int32, None), "rows": tensor(np.float16, None, None)}
        else:
            raise InputError(f"storage.form must be 'maps' or 'rows', not {storage.form!r}.")
        self.features = tfds.features.FeaturesDict(
            {
                "id": tfds.features.Text(),
                "scene": tfds.features.Text(),
                "timestamp_us": np.int64,
                "world_from_ego": tensor(np.float64, 4, 4),
                "ego_from_lidar": tensor(np.float64, 4, 4),
                "points": tensor(np.float32, None, 3),
                "images": tfds.features.Tensor(shape=(None,), dtype=np.str_),
                "image_sizes": tensor(np.int32, None, 2),
                "image_from_ego": tensor(np.float64, None, 3, 4),
                "teacher": targets,
            }
        )

    def key(self, item: Frame) -> str:
        return item.fingerprint()

    def examples(self, items: Sequence[Frame]) -> Iterator[Example]:
        # As many frames at once as the teacher takes images, so that no device idles.
        for start in range(0, len(items), self._teacher.batch_size):
            frames = items[start : start + self._teacher.batch_size]
            maps = self._teacher([image for frame in frames for image in frame.read_images()])
            ends = np.cumsum([len(frame.cameras) for frame in frames])
            yield from map(self._example, frames, np.split(maps, ends[:-1]))

    def _example(self, frame: Frame, maps: Float[np.ndarray, "cameras rows cols d"]) -> Example:
        lidar = frame.require_lidar()
        points = lidar.read()
        example: Example = {
            "id": frame.id,
            "scene": frame.scene,
            "timestamp_us": frame.timestamp_us,
            "world_from_ego": frame.world_from_ego,
            "ego_from_lidar": lidar.ego_from_lidar,
            "points": points[np.isfinite(points[:, 0])].astype(np.float32),
            "images": [camera.image.read_bytes() for camera in frame.cameras],
            "image_sizes": frame.image_sizes,
            "image_from_ego": frame.image_from_ego,
        }
        if self._storage.form == "maps":
            return example | {"teacher": vars(language.CompressedMaps.of(maps, self._storage.rank))}
        pairs = _pairs(example)
        rows = language.read_maps(maps, pairs).astype(np.float16)
        return example | {"teacher": {"point": pairs.point.astype(np.int32), "rows": rows}}


def language_targets(
    example: Example, usable: Bool[np.ndarray, "points"], limit: int, rng: np.random.Generator
) -> tuple[Int[np.ndarray, "rows"], Float[np.ndarray, "rows d"]]:
    """Point indices and teacher features for at most `limit` sightings of `usable` points."""
    stored = example["teacher"]

    def choose(point: Int[np.ndarray, "pairs"]) -> Int[np.ndarray, "rows"]:
        return rng.permutation(np.flatnonzero(usable[point]))[:limit]

    if "rows" in stored:
        chosen = choose(stored["point"])
        return stored["point"][chosen], stored["rows"][chosen].astype(np.float32)
    pairs = _pairs(example)
    pairs = pairs.take(choose(pairs.point))
    return pairs.point, language.CompressedMaps(**stored).read(pairs)


def _pairs(example: Example) -> language.Pairs:
    points = geometry.transform(example["ego_from_lidar"], example["points"])
    return language.pair(points, example["image_from_ego"], example["image_sizes"])
