"""Simulated drives through low-poly streets, written in the layout of nuScenes.

`layout` fills a street with `objects`, which are `scene` solids dressed in `textures`. `sensors`
see it through `casting` and `shading`, and `tables` writes down what they saw.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tqdm.auto import tqdm

from data_pipeline.errors import InputError
from data_pipeline.sources.nuscenes import LIDAR
from data_pipeline.sources.street import layout, sensors, tables
from data_pipeline.sources.street.shading import Shader

SPEED = 12.0  # Metres a second.
KEYFRAME_US = 500_000
START_US = 1_600_000_000_000_000


def write_drives(
    root: Path,
    *,
    drives: int,
    frames_per_drive: int,
    image_size: tuple[int, int] = (224, 448),
    seed: int = 0,
    camera_heights: Sequence[float] = (),
) -> None:
    """Writes a labelled dataset into the fresh folder `root`. `image_size` is height, width.

    Each drive has a street of its own. The last is the split `val`; the others are `train`.
    The drives take the `camera_heights` in turn, if any are given.
    """
    if drives < 2 or frames_per_drive < 1 or min(image_size) < 1:
        raise InputError(
            f"Cannot simulate {drives} drives of {frames_per_drive} frames at {image_size} pixels. "
            "The two splits need a drive each, and frames and pixels must be at least 1."
        )
    writer = tables.Writer(root, seed)
    writer.add_sensor(LIDAR, sensors.EGO_FROM_LIDAR, [])

    names = [f"street-{drive:02d}" for drive in range(drives)]
    length = SPEED * (frames_per_drive - 1) * KEYFRAME_US / 1e6
    with tqdm(
        total=drives * frames_per_drive, desc="Simulating", unit="frame", disable=None
    ) as bar:
        for drive, name in enumerate(names):
            rng = np.random.default_rng([seed, drive])
            street = layout.random_street(rng, length)
            writer.add_map(name, street.scene)
            mounts = dict(sensors.MOUNTS)
            for channel, mount in mounts.items():
                if camera_heights:
                    position = *mount.position[:2], camera_heights[drive % len(camera_heights)]
                    mounts[channel] = mount = dataclasses.replace(mount, position=position)
                intrinsics = mount.intrinsics(*image_size).tolist()
                writer.add_sensor(channel, mount.ego_from_camera, intrinsics)
            sun = np.array([*rng.uniform(-0.7, 0.7, 2), 1.0])
            # Shadows need be no sharper than the images.
            shader = Shader(street.scene, sun / np.linalg.norm(sun), length, 30 / image_size[1])
            for frame in range(frames_per_drive):
                time_us = START_US + (drive * frames_per_drive + frame) * KEYFRAME_US
                x = SPEED * frame * KEYFRAME_US / 1e6
                sample = writer.add_sample(name, time_us)
                _record_sweep(writer, sample, street, x, time_us)
                for channel, mount in mounts.items():
                    world_from_ego = street.world_from_ego(x + SPEED * mount.delay_us / 1e6)
                    image = sensors.photograph(shader, mount, world_from_ego, image_size)
                    writer.add_image(
                        sample, channel, time_us + mount.delay_us, world_from_ego, image
                    )
                bar.update()
    writer.finish({"train": names[:-1], "val": names[-1:]})


def _record_sweep(
    writer: tables.Writer, sample: str, street: layout.Street, x: float, time_us: int
) -> None:
    world_from_ego = street.world_from_ego(x)
    returns, thing_of_point = sensors.sweep(street.scene, world_from_ego)
    labels = np.array([[*tables.CATEGORIES].index(thing.category) for thing in street.scene.things])
    writer.add_sweep(sample, time_us, world_from_ego, returns, labels[thing_of_point].tolist())
    writer.add_boxes(sample, street.scene, thing_of_point)
