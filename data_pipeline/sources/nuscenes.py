"""nuScenes (Caesar et al. 2020), read straight from its JSON tables."""

import collections
import functools
import json
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float

from data_pipeline import geometry
from data_pipeline.dataset import Dataset, LeftOut, Split
from data_pipeline.errors import InputError
from data_pipeline.frame import Box, Camera, Frame, Lidar
from data_pipeline.geometry import Transform

# The order of the published model, whose camera embeddings depend on it.
CAMERAS = (
    "CAM_FRONT",
    "CAM_FRONT_RIGHT",
    "CAM_FRONT_LEFT",
    "CAM_BACK",
    "CAM_BACK_LEFT",
    "CAM_BACK_RIGHT",
)
LIDAR = "LIDAR_TOP"

Row: TypeAlias = dict[str, Any]


def table_folders(root: Path) -> list[Path]:
    """The releases under `root`. Mini is part of trainval, so trainval replaces it."""
    found = {path.parent.name: path.parent for path in sorted(root.glob("v1.0-*/sample.json"))}
    if "v1.0-trainval" in found:
        found.pop("v1.0-mini", None)
    return list(found.values())


def read(root: Path, *, need_lidar: bool = True) -> Dataset:
    """Reads every release under `root`. A frame's id is its sample token."""
    releases = [_Release(folder) for folder in table_folders(root)]
    found: list[Frame | LeftOut] = []
    label_names: dict[int, str] = {}
    for release in releases:
        try:
            found += release.keyframes(need_lidar)
            label_names |= release.label_names()
        except KeyError as error:
            raise InputError(
                f"The tables in {release.folder} lack the token or field {error}. "
                "Unpack them again, all from one release."
            ) from error
    splits = official_splits([release.folder.name for release in releases])
    return Dataset(root, Split.of("all", found), splits, label_names)


def official_splits(releases: list[str]) -> dict[str, list[str]]:
    """Scene names by split. With only the mini release, `train` and `val` mean its own two."""
    listing = json.loads(resources.files(__package__).joinpath("nuscenes_splits.json").read_text())
    splits = {
        name: [f"scene-{number:04d}" for number in numbers]
        for name, numbers in listing["scenes"].items()
    }
    if "v1.0-mini" in releases:
        splits |= {"train": splits["mini_train"], "val": splits["mini_val"]}
    return splits


class _Release:
    """One folder of tables, such as v1.0-mini."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = folder.parent
        self._listing = functools.cache(self._list)

    def keyframes(self, need_lidar: bool) -> Iterator[Frame | LeftOut]:
        sensors, calibrations = self._table("sensor"), self._table("calibrated_sensor")
        recordings = self._table("sample_data", keep=lambda row: row["is_key_frame"])
        wanted_poses = {row["ego_pose_token"] for row in recordings.values()}
        poses = self._table("ego_pose", keep=lambda row: row["token"] in wanted_poses)

        by_sample: dict[str, dict[str, Row]] = collections.defaultdict(dict)
        for row in recordings.values():
            calibration = calibrations[row["calibrated_sensor_token"]]
            channel = sensors[calibration["sensor_token"]]["channel"]
            joined = row | {"calibration": calibration, "ego_pose": poses[row["ego_pose_token"]]}
            by_sample[row["sample_token"]][channel] = joined

        scenes = {token: row["name"] for token, row in self._table("scene").items()}
        by_scene = collections.defaultdict(list)
        for sample in sorted(self._table("sample").values(), key=lambda row: row["timestamp"]):
            by_scene[scenes[sample["scene_token"]]].append(sample["token"])
        for scene, tokens in sorted(by_scene.items()):
            sweeps = [by_sample[token][LIDAR] for token in tokens if LIDAR in by_sample[token]]
            track = np.array([self._world_from_sensor(sweep)[:3, 3] for sweep in sweeps])
            for token in tokens:
                if reason := self._what_is_missing(by_sample[token], need_lidar):
                    yield LeftOut(token, scene, reason)
                else:
                    yield self._frame(token, scene, by_sample[token], track)

    def label_names(self) -> dict[int, str]:
        rows = self._table("category").values()
        return {row["index"]: row["name"] for row in rows if "index" in row}

    def _what_is_missing(self, channels: dict[str, Row], need_lidar: bool) -> str | None:
        if any(name not in channels for name in (*CAMERAS, LIDAR)):
            return "a sensor missing from sample_data.json"
        needed = (*CAMERAS, LIDAR) if need_lidar else CAMERAS
        absent = [n for n in needed if not self._exists(channels[n]["filename"])]
        if len(absent) == len(needed):
            return "none of their files in samples/"
        return f"no file for {', '.join(absent)}" if absent else None

    def _frame(
        self, token: str, scene: str, channels: dict[str, Row], track: Float[np.ndarray, "sweeps 3"]
    ) -> Frame:
        sweep = channels[LIDAR]
        world_from_ego = self._pose(sweep["ego_pose"])
        ego_from_world = np.linalg.inv(world_from_ego)

        def camera(name: str) -> Camera:
            row = channels[name]
            return Camera(
                name=name,
                image=self.root / row["filename"],
                size=(row["height"], row["width"]),
                intrinsics=np.array(row["calibration"]["camera_intrinsic"], np.float64),
                # Through the world, because the vehicle moves between the sweep and the exposure.
                ego_from_camera=ego_from_world @ self._world_from_sensor(row),
            )

        return Frame(
            id=token,
            cameras=tuple(camera(name) for name in CAMERAS),
            lidar=Lidar(
                points=self.root / sweep["filename"],
                ego_from_lidar=self._pose(sweep["calibration"]),
                labels=self._label_files.get(sweep["token"]),
                track=track,
            ),
            scene=scene,
            timestamp_us=sweep["timestamp"],
            world_from_ego=world_from_ego,
            read_boxes=functools.partial(self._boxes, token, ego_from_world),
        )

    def _boxes(self, token: str, ego_from_world: Transform) -> list[Box]:
        return [
            # nuScenes lists width, length, height.
            Box(category, ego_from_world @ self._pose(row), np.array(row["size"])[[1, 0, 2]])
            for category, row in self._annotations.get(token, ())
        ]

    @functools.cached_property
    def _annotations(self) -> dict[str, list[tuple[str, Row]]]:
        """Read on first use: the table has a million rows, and only scoring needs it."""
        by_sample: dict[str, list[tuple[str, Row]]] = collections.defaultdict(list)
        if (self.folder / "sample_annotation.json").is_file():
            categories, instances = self._table("category"), self._table("instance")
            for row in self._table("sample_annotation").values():
                category = categories[instances[row["instance_token"]]["category_token"]]
                by_sample[row["sample_token"]].append((category["name"], row))
        return by_sample

    @functools.cached_property
    def _label_files(self) -> dict[str, Path]:
        if not (self.folder / "lidarseg.json").is_file():
            return {}
        rows = self._table("lidarseg").values()
        names = {row["sample_data_token"]: row["filename"] for row in rows}
        return {token: self.root / name for token, name in names.items() if self._exists(name)}

    def _exists(self, filename: str) -> bool:
        """Lists each folder once. Asking a bucket about every file would take hours."""
        folder, _, name = filename.rpartition("/")
        return name in self._listing(folder)

    def _list(self, folder: str) -> set[str]:
        path = self.root / folder
        return {child.name for child in path.iterdir()} if path.is_dir() else set()

    def _world_from_sensor(self, row: Row) -> Transform:
        return self._pose(row["ego_pose"]) @ self._pose(row["calibration"])

    def _pose(self, row: Row) -> Transform:
        if not (np.isfinite(row["rotation"] + row["translation"]).all() and any(row["rotation"])):
            raise InputError(f"Record {row['token']} in {self.folder} has an invalid pose.")
        return geometry.pose(row["rotation"], row["translation"])

    def _table(self, name: str, keep: Callable[[Row], bool] = bool) -> dict[str, Row]:
        """Rows by token. Unwanted ones are dropped while parsing, which saves gigabytes."""
        path = self.folder / f"{name}.json"
        try:
            rows = json.loads(path.read_bytes(), object_hook=lambda r: r if keep(r) else None)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the table {path}: {error}") from error
        return {row["token"]: row for row in rows if row is not None}
