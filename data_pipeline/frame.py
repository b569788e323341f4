"""One moment of one rig: the type that every source yields. Files are read on demand."""

import dataclasses
import hashlib
import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int, Real, UInt8
from PIL import Image

from data_pipeline import geometry
from data_pipeline.errors import InputError
from data_pipeline.geometry import Transform, VoxelGrid

Resampling: TypeAlias = Literal["bicubic", "bilinear", "area"]


@dataclasses.dataclass(frozen=True, eq=False)
class Camera:
    """One exposure of a pinhole camera.

    `ego_from_camera` leads to the vehicle frame at the frame's own time, so it includes the
    vehicle's motion between that time and the exposure.
    """

    name: str
    image: Path
    size: tuple[int, int]  # Height, width.
    intrinsics: Float[np.ndarray, "3 3"]
    ego_from_camera: Transform

    @property
    def pixel_from_ego(self) -> Float[np.ndarray, "3 4"]:
        return self.intrinsics @ np.linalg.inv(self.ego_from_camera)[:3]

    @property
    def image_from_ego(self) -> Float[np.ndarray, "3 4"]:
        """Projects to coordinates that span 0 to 1 across the image, whatever its size."""
        height, width = self.size
        return np.diag([1 / width, 1 / height, 1]) @ self.pixel_from_ego

    def read(self) -> Image.Image:
        try:
            image = decode_image(self.image.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read the image {self.image}: {error}") from error
        if (image.height, image.width) != self.size:
            raise InputError(
                f"{self.image} is {image.width}×{image.height}, but its calibration is for "
                f"{self.size[1]}×{self.size[0]}. Restore the original image."
            )
        return image

    def read_encoded(self) -> bytes:
        """The file's bytes, once they are known to decode."""
        self.read()
        return self.image.read_bytes()


def decode_image(encoded: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(encoded))
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")  # Converting always copies.


def resize_images(
    images: Iterable[Image.Image], size: tuple[int, int], method: Resampling = "bicubic"
) -> Real[np.ndarray, "n h w 3"]:
    """Stacks images at one height and width, as uint8. Averages of areas stay unrounded."""

    def resize(image: Image.Image) -> Real[np.ndarray, "h w 3"]:
        if image.size == size[::-1]:
            return np.asarray(image)
        if method != "area":
            return np.asarray(image.resize(size[::-1], Image.Resampling[method.upper()]))
        bands = (
            band.convert("F").resize(size[::-1], Image.Resampling.BOX) for band in image.split()
        )
        return np.dstack([np.asarray(band) for band in bands])

    return np.stack([resize(image) for image in images])


@dataclasses.dataclass(frozen=True, eq=False)
class Lidar:
    """One sweep: a headerless file of `columns` float32 values a point, x, y and z first.

    `track` is where the sensor was in the world at every keyframe of the scene, in time order.
    """

    points: Path
    ego_from_lidar: Transform
    columns: int = 5
    labels: Path | None = None
    track: Float[np.ndarray, "keyframes 3"] | None = None

    def read(self) -> Float[np.ndarray, "points 3"]:
        """Points in the LiDAR frame, in file order. Invalid returns stay, as NaN."""
        raw = self.points.read_bytes()
        if not raw or len(raw) % (4 * self.columns):
            raise InputError(
                f"{self.points} is truncated: {len(raw)} bytes are not a whole number of points "
                f"with {self.columns} float32 values each. Restore the file."
            )
        points = np.frombuffer(raw, "<f4").reshape(-1, self.columns)[:, :3].astype(np.float64)
        return np.where(np.isfinite(points).all(axis=1, keepdims=True), points, np.nan)

    def require_labels(self) -> Path:
        if self.labels is None:
            raise InputError(
                f"{self.points} has no point labels. For nuScenes, unpack nuScenes-lidarseg into "
                "the same folder."
            )
        return self.labels

    def read_labels(self) -> UInt8[np.ndarray, "points"]:
        """The dataset's class index of each point."""
        labels = np.frombuffer(self.require_labels().read_bytes(), np.uint8)
        if len(labels) != (count := len(self.read())):
            raise InputError(f"{self.labels} holds {len(labels)} labels for {count} points.")
        return labels


@dataclasses.dataclass(frozen=True, eq=False)
class Box:
    """An annotated object. Its own frame has the origin at its centre and x along its length."""

    category: str
    ego_from_box: Transform
    size: Float[np.ndarray, "3"]  # Length, width, height.

    def contains(self, points_in_ego: Float[np.ndarray, "points 3"]) -> Bool[np.ndarray, "points"]:
        local = geometry.transform(np.linalg.inv(self.ego_from_box), points_in_ego)
        return np.all(np.abs(local) <= self.size / 2, axis=-1)


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """The images, calibration and, if there is one, the LiDAR sweep of one moment."""

    id: str
    cameras: tuple[Camera, ...]
    lidar: Lidar | None = None
    scene: str = ""
    timestamp_us: int = 0
    world_from_ego: Transform = dataclasses.field(default_factory=lambda: np.eye(4))
    read_boxes: Callable[[], list[Box]] = list

    @property
    def image_from_ego(self) -> Float[np.ndarray, "cameras 3 4"]:
        return np.array([camera.image_from_ego for camera in self.cameras])

    @property
    def image_sizes(self) -> Int[np.ndarray, "cameras 2"]:
        return np.array([camera.size for camera in self.cameras], np.int32)

    def read_images(self) -> list[Image.Image]:
        return [camera.read() for camera in self.cameras]

    def require_lidar(self) -> Lidar:
        if self.lidar is None:
            raise InputError(f"Frame {self.id} has no LiDAR, which this step needs.")
        return self.lidar

    def ego_from_grid(self, grid: VoxelGrid) -> Transform:
        """From metres along the grid's axes to the vehicle frame."""
        return np.eye(4) if grid.frame == "ego" else self.require_lidar().ego_from_lidar

    def points_in_ego(self) -> Float[np.ndarray, "points 3"]:
        lidar = self.require_lidar()
        return geometry.transform(lidar.ego_from_lidar, lidar.read())

    def fingerprint(self, *more_files: Path) -> str:
        """Changes with the calibration or the sensor files, but not when the data is moved.

        A file enters by its size and its last 4 KiB: reading all of nuScenes would take hours.
        """
        lidar = self.require_lidar()
        digest = hashlib.sha256(self.id.encode())
        for matrix in (lidar.ego_from_lidar, *(camera.pixel_from_ego for camera in self.cameras)):
            # Rounded, because the last bits differ between machines. Adding 0 turns -0 into 0.
            digest.update((matrix.round(4) + 0.0).tobytes())
        for path in (lidar.points, *(camera.image for camera in self.cameras), *more_files):
            with path.open("rb") as file:
                file.seek(0, os.SEEK_END)
                file.seek(max((size := file.tell()) - 4096, 0))
                digest.update(str(size).encode() + file.read())
        return digest.hexdigest()[:24]
