"""Readers that turn a folder of sensor files into frames."""

import logging
from pathlib import Path

from data_pipeline import files
from data_pipeline.dataset import Dataset
from data_pipeline.errors import InputError
from data_pipeline.sources import frame_list, nuscenes

log = logging.getLogger(__name__)


def open_dataset(path: str | Path, *, need_lidar: bool = True) -> Dataset:
    """Recognises a dataset by its layout. Nothing is ever written under `path`.

    Frames with missing files are left out and counted. With `need_lidar=False`, as for
    prediction, a frame needs only its images.
    """
    root = files.absolute(path)
    if (root / frame_list.LISTING).is_file():
        dataset = frame_list.read(root, need_lidar=need_lidar)
    elif nuscenes.table_folders(root):
        dataset = nuscenes.read(root, need_lidar=need_lidar)
    else:
        raise InputError(
            f"Found no dataset at {root}. A nuScenes folder holds samples/ beside its tables, "
            f"such as v1.0-mini/sample.json. Any other needs a {frame_list.LISTING}."
        )
    if not dataset.frames:
        raise InputError(f"{root} has {dataset.frames.summary()}. Unpack its sensor files into it.")
    log.info("%s: %s.", root, dataset.frames.summary())
    return dataset
