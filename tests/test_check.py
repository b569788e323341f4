import json
import shutil

import numpy as np
import pytest
from PIL import Image

from data_pipeline import files, geometry
from data_pipeline.errors import InputError
from pop3d_jax import cli
from pop3d_jax.check import check
from tests import rigs


def test_the_sample_is_sound_and_its_archives_are_named(sample_data, tmp_path):
    report = check(sample_data / "nuscenes", tmp_path, frames=1)
    assert not report.faults and not report.doubts and len(report.pictures) == 6
    assert "Split train: 52 frames" in report.found
    assert "_keyframes.tgz" in report.missing[0] and "lidarseg-all" in report.missing[-1]
    assert not check(sample_data / "kitti", tmp_path).doubts


def test_near_points_are_drawn_red_and_far_ones_blue(frame, tmp_path):
    Image.new("RGB", (640, 320)).save(tmp_path / "black.png")
    camera = frame.cameras[0]
    lidar_from_camera = np.linalg.inv(frame.lidar.ego_from_lidar) @ camera.ego_from_camera
    np.save(
        tmp_path / "two.npy",
        geometry.transform(lidar_from_camera, np.array([[-1, 0, 2], [15, 6, 60]])),
    )
    line = rigs.with_points(rigs.line_of(frame), "two.npy") | {"id": "../up"}
    line = rigs.with_camera(
        line, image="black.png", intrinsics=[[400, 0, 320], [0, 400, 160], [0, 0, 1]]
    )
    (path,) = check(rigs.write(tmp_path, line), tmp_path / "out").pictures
    assert path == tmp_path / "out/%2E.%2Fup/CAM_FRONT.jpg"
    picture = np.asarray(Image.open(path))
    assert (picture[160, 120].argmax(), picture[200, 420].argmax()) == (0, 2)


def test_common_mistakes_of_calibration_raise_doubts(frame, tmp_path):
    line, sunk = rigs.line_of(frame), frame.lidar.ego_from_lidar.copy()
    sunk[2, 3] = 0
    for wrong, doubt in (
        (rigs.with_camera(line, ego_from_camera=np.eye(4).tolist()), "looks at the sky"),
        (rigs.with_points(line, frame.lidar.points, ego_from_lidar=sunk.tolist()), "near z = -1."),
    ):
        assert doubt in check(rigs.write(tmp_path, wrong), tmp_path / "out").doubts[0]


def test_every_damaged_file_is_listed(street_folder, tmp_path, capsys):
    data = shutil.copytree(street_folder, tmp_path / "data")
    cut = [*data.glob("samples/CAM_BACK/*")][:2]
    for path in cut:
        path.write_bytes(path.read_bytes()[:-50])
    assert cli.main(["check", str(data), "--out", str(tmp_path / "out")]) == 1
    report = capsys.readouterr().out
    assert all(path.name in report for path in cut)


def test_tables_alone_and_files_alone_name_what_to_download(street_folder, tmp_path):
    tables = shutil.copytree(street_folder / "v1.0-street", tmp_path / "a/v1.0-trainval")
    rows = json.loads((tables / "scene.json").read_text())
    (tables / "scene.json").write_text(json.dumps([row | {"name": "scene-0103"} for row in rows]))
    report = check(tmp_path / "a", tmp_path / "out")
    assert report.faults and "Unpack v1.0-trainval02_keyframes.tgz" in report.missing[0]
    (tmp_path / "b/samples").mkdir(parents=True)
    with pytest.raises(InputError, match=r"v1\.0-trainval_meta\.tgz"):
        check(tmp_path / "b")


def test_file_names_stay_distinct_readable_and_in_their_folder():
    texts = ["..", ".", "a/b", "a%2Fb", "a\\b", "-rf", "/etc", "a\nb", "a\0", "straße 1.0"]
    names = [files.safe_name(text) for text in texts]
    assert len(set(names)) == len(texts) and names[-1] == texts[-1]
    assert not any(set(name) & set("/\\\n\0") or name[0] in ".-" for name in names)
