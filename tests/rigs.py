"""Writes frames as a frame list."""

import json

from PIL import Image

from data_pipeline.sources import open_dataset


def line_of(frame):
    """With the cameras in another order."""
    cameras = [
        {
            "name": camera.name,
            "image": str(camera.image),
            "intrinsics": camera.intrinsics.tolist(),
            "ego_from_camera": camera.ego_from_camera.tolist(),
        }
        for camera in (*frame.cameras[3:0:-1], frame.cameras[0], *frame.cameras[4:])
    ]
    lidar = {
        "points": str(frame.lidar.points),
        "ego_from_lidar": frame.lidar.ego_from_lidar.tolist(),
    }
    return {"id": frame.id, "cameras": cameras, "lidar": lidar}


def with_camera(line, **changes):
    """Only the front camera, changed."""
    front = next(camera for camera in line["cameras"] if camera["name"] == "CAM_FRONT")
    return line | {"cameras": [front | changes]}


def with_points(line, path, **changes):
    return line | {"lidar": line["lidar"] | {"points": str(path), **changes}}


def write(folder, *lines):
    """As Windows would, with blank lines."""
    folder.mkdir(exist_ok=True)
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (folder / "frames.jsonl").write_bytes(text.encode("utf-8-sig"))
    return folder


def read(folder, *lines, **options):
    return open_dataset(write(folder, *lines), **options).frames


def write_cropped(folder, source, boxes, alone=False):
    """A dataset under the same ids and scenes, with the cameras that `boxes` names cut to those.

    With `alone`, it has no other cameras.
    """
    lines = []
    for frame in open_dataset(source).frames:
        line = line_of(frame) | {"scene": frame.scene, "timestamp_us": frame.timestamp_us}
        line["world_from_ego"] = frame.world_from_ego.tolist()
        line["cameras"] = [each for each in line["cameras"] if each["name"] in boxes or not alone]
        for camera in line["cameras"]:
            if box := boxes.get(camera["name"]):
                path = folder / f"{frame.id}-{camera['name']}.png"
                Image.open(camera["image"]).crop(box).save(path)
                camera["image"] = str(path)
                camera["intrinsics"][0][2] -= box[0]
                camera["intrinsics"][1][2] -= box[1]
        lines.append(line)
    return write(folder, *lines)
