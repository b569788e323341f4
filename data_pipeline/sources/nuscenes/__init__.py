"""nuScenes (Caesar et al. 2020), from its own tables or from mmdetection3d's info pickles."""

from data_pipeline.sources.nuscenes import infos, release
from data_pipeline.sources.nuscenes.layout import CAMERAS, LIDAR

__all__ = ["CAMERAS", "LIDAR", "infos", "release"]
