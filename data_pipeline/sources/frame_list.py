"""A rig of pinhole cameras, described by `frames.jsonl`. docs/data.md has the format."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pydantic
from PIL import Image
from pydantic import AfterValidator, Field, FiniteFloat

from data_pipeline import files
from data_pipeline.dataset import Dataset, LeftOut, Split
from data_pipeline.errors import InputError
from data_pipeline.frame import Camera, Frame, Lidar
from data_pipeline.sources import nuscenes

LISTING = "frames.jsonl"


def _rigid(rows: list[list[float]]) -> list[list[float]]:
    if [len(row) for row in rows] != [4] * 4 or rows[3] != [0, 0, 0, 1]:
        raise ValueError("must be 4×4, with a last row of 0, 0, 0, 1")
    rotation = np.array(rows)[:3, :3]
    if not np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-2) or np.linalg.det(rotation) < 0:
        raise ValueError("must hold a rotation")
    return rows


def _pinhole(rows: list[list[float]]) -> list[list[float]]:
    if [len(row) for row in rows] != [3] * 3 or rows[2] != [0, 0, 1]:
        raise ValueError("must be 3×3, with a last row of 0, 0, 1")
    return rows


_Pose = Annotated[list[list[FiniteFloat]], AfterValidator(_rigid)]


class _Camera(pydantic.BaseModel, extra="forbid"):
    name: str
    image: Path
    intrinsics: Annotated[list[list[FiniteFloat]], AfterValidator(_pinhole)]
    ego_from_camera: _Pose


class _Lidar(pydantic.BaseModel, extra="forbid"):
    points: Annotated[str, Field(pattern=r"\.bin$")]
    ego_from_lidar: _Pose
    columns: Annotated[int, Field(ge=3)] | None = None
    labels: Path | None = None

    @pydantic.model_validator(mode="after")
    def _columns_are_known(self) -> "_Lidar":
        if not (self.columns or self.points.endswith(".pcd.bin")):
            raise ValueError("needs `columns`, the number of float32 values for each point")
        return self


class _Line(pydantic.BaseModel, extra="forbid"):
    id: Annotated[str, Field(min_length=1)]
    cameras: Annotated[list[_Camera], Field(min_length=1)]
    lidar: _Lidar | None = None
    scene: str = ""
    timestamp_us: int = 0
    world_from_ego: _Pose = np.eye(4).tolist()


def read(root: Path, *, need_lidar: bool = True) -> Dataset:
    found: dict[str, Frame | LeftOut] = {}
    lines = files.read_text(root / LISTING).split("\n")
    for number, text in enumerate(lines, start=1):
        if not text.strip():
            continue
        try:
            line = _Line.model_validate_json(text)
        except pydantic.ValidationError as error:
            raise InputError.of(f"{root / LISTING}, line {number}.", error) from error
        if line.id in found:
            raise InputError(f"{root / LISTING}, line {number}: the id {line.id!r} is repeated.")
        found[line.id] = _frame(root, line, need_lidar)
    return Dataset(root, Split.of("all", found.values()))


def _frame(root: Path, line: _Line, need_lidar: bool) -> Frame | LeftOut:
    absent = [camera.name for camera in line.cameras if not (root / camera.image).is_file()]
    if need_lidar and not (line.lidar and (root / line.lidar.points).is_file()):
        absent.append("the LiDAR")
    if absent:
        return LeftOut(line.id, line.scene, f"no file for {', '.join(absent)}")

    cameras = [_camera(root, camera) for camera in line.cameras]
    if {camera.name for camera in cameras} == set(nuscenes.CAMERAS):
        cameras.sort(key=lambda camera: nuscenes.CAMERAS.index(camera.name))
    return Frame(
        id=line.id,
        cameras=tuple(cameras),
        lidar=_lidar(root, line.lidar) if line.lidar else None,
        scene=line.scene,
        timestamp_us=line.timestamp_us,
        world_from_ego=np.array(line.world_from_ego),
    )


def _camera(root: Path, entry: _Camera) -> Camera:
    try:
        with (root / entry.image).open("rb") as file:
            size = Image.open(file).size[::-1]  # Reads only the header.
    except OSError as error:
        raise InputError(f"Cannot read the image {root / entry.image}: {error}") from error
    matrices = np.array(entry.intrinsics), np.array(entry.ego_from_camera)
    return Camera(entry.name, root / entry.image, size, *matrices)


def _lidar(root: Path, entry: _Lidar) -> Lidar:
    labels = root / entry.labels if entry.labels else None
    return Lidar(root / entry.points, np.array(entry.ego_from_lidar), entry.columns or 5, labels)
