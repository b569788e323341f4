"""devkit_oracle.py NUSCENES OUT TOKEN...: projections, boxes and splits by nuscenes-devkit."""

import json
import sys
from pathlib import Path

import numpy as np
from nuscenes.nuscenes import NuScenes
from nuscenes.utils.geometry_utils import points_in_box
from nuscenes.utils.splits import create_splits_scenes

root, out, *tokens = sys.argv[1:]
nusc = NuScenes("v1.0-trainval", root, verbose=False)
results = {"splits": json.dumps(create_splits_scenes())}
for token in tokens:
    channels = nusc.get("sample", token)["data"]
    for name in (name for name in channels if name.startswith("CAM")):
        pixels, depth, _ = nusc.explorer.map_pointcloud_to_image(
            channels["LIDAR_TOP"], channels[name]
        )
        results[f"{token}/{name}"] = np.vstack([pixels[:2], depth]).T
    path, boxes, _ = nusc.get_sample_data(channels["LIDAR_TOP"])  # In the LiDAR frame.
    points = np.frombuffer(Path(path).read_bytes(), np.float32).reshape(-1, 5)[:, :3]
    results[f"{token}/categories"] = [box.name for box in boxes]
    results[f"{token}/corners"] = [box.corners().T for box in boxes]
    results[f"{token}/inside"] = [points_in_box(box, points.T) for box in boxes]
np.savez(out, **results)
