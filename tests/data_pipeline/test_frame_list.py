import json

import numpy as np
import pytest

from data_pipeline.errors import InputError
from data_pipeline.sources import open_dataset


@pytest.fixture
def line(frame):
    cameras = [
        {
            "name": camera.name,
            "image": str(camera.image),
            "intrinsics": camera.intrinsics.tolist(),
            "ego_from_camera": camera.ego_from_camera.tolist(),
        }
        for camera in reversed(frame.cameras)
    ]
    lidar = {
        "points": str(frame.lidar.points),
        "ego_from_lidar": frame.lidar.ego_from_lidar.tolist(),
    }
    return {"id": frame.id, "cameras": cameras, "lidar": lidar}


def read(folder, *lines):
    text = "\r\n\r\n".join(map(json.dumps, lines))
    (folder / "frames.jsonl").write_bytes(text.encode("utf-8-sig"))
    return open_dataset(folder).frames


def test_a_list_gives_the_frame_that_the_tables_gave(line, frame, tmp_path):
    frames = read(tmp_path, line, line | {"id": "other", "lidar": None})
    assert frames.summary() == "1 keyframes, 1 more left out (1 with no file for the LiDAR)"
    np.testing.assert_array_equal(frames[0].image_from_ego, frame.image_from_ego)
    assert frames[0].fingerprint() == frame.fingerprint()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ego_from_camera": np.diag([2, 1, 1, 1]).tolist()}, "ego_from_camera.*rotation"),
        ({"intrinsics": np.full((3, 3), np.nan).tolist()}, "intrinsics.*finite"),
        ({"distortion": [0.1, 0, 0, 0, 0]}, "distortion: Extra"),
    ],
)
def test_a_bad_camera_is_named(line, tmp_path, change, message):
    with pytest.raises(InputError, match=f"line 3. cameras.0.{message}"):
        read(tmp_path, line, line | {"id": "other", "cameras": [line["cameras"][0] | change]})


def test_a_repeated_id_and_unknown_columns_are_refused(line, tmp_path):
    with pytest.raises(InputError, match="is repeated"):
        read(tmp_path, line, line)
    with pytest.raises(InputError, match="needs `columns`"):
        read(tmp_path, line | {"lidar": line["lidar"] | {"points": "sweep.bin"}})
