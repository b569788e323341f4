"""Point labels are read in each form, and never as those of another dataset."""

import dataclasses

import numpy as np
import pytest

from data_pipeline import classes
from data_pipeline.errors import InputError
from data_pipeline.sources import open_dataset
from data_pipeline.targets.stored import FromLabels
from pop3d_jax.check import check
from tests import rigs


@pytest.fixture
def labelled(frame, tmp_path):
    """A frame of a frame list, all of whose points have one label."""

    def make(name, label, **fields):
        labels = np.full(len(frame.lidar.read()), label)
        with (tmp_path / name).open("wb") as file:
            np.save(file, labels) if name.endswith(".npy") else file.write(labels.tobytes())
        line = rigs.with_points(rigs.line_of(frame), frame.lidar.points, labels=name, **fields)
        return rigs.read(tmp_path, line)[0]

    return make


def test_semantickittis_labels_fit_its_points(sample_data):
    dataset = open_dataset(sample_data / "semantickitti")
    assert {frame.scene for frame in dataset.split("val")} == {"05", "07", "09"}
    frame = dataset.split("val")[0]
    labels = classes.read_labels(frame.lidar, "semantickitti")
    names = np.array([dataset.label_names[label] for label in labels])
    x, _, z = frame.points_in_ego().T
    assert np.abs(z[(names == "road") & (x < 10)]).max() < 0.5 < np.median(z[names == "building"])
    unlabelled = dataclasses.replace(frame, lidar=dataclasses.replace(frame.lidar, labels=None))
    assert unlabelled.fingerprint() == frame.fingerprint()


@pytest.mark.parametrize(
    ("name", "stored", "fields", "label_set", "label"),
    [
        ("a.label", np.uint32(7 << 16 | 252), {}, "semantickitti", 252),
        ("a.LABEL", np.uint32(10), {"label_set": "mine"}, "mine", 10),
        ("a.npy", 10, {"label_set": " SemanticKITTI"}, "semantickitti", 10),
        ("a.npy", 10, {}, "nuscenes", 10),
        ("bytes.label", np.uint8(10), {}, "nuscenes", 10),
    ],
)
def test_a_frame_lists_labels_serve_one_set(labelled, name, stored, fields, label_set, label):
    lidar = labelled(name, stored, **fields).lidar
    assert set(classes.read_labels(lidar, label_set)) == {label}
    for other in {"nuscenes", "semantickitti", "mine"} - {label_set}:
        with pytest.raises(InputError, match=f"labels of {label_set}, .* needs those of {other}"):
            classes.read_labels(lidar, other)


def test_the_supervised_baseline_refuses_semantickitti(labelled):
    frame = labelled("a.label", np.uint32(10))  # A car there, and debris in nuScenes.
    for step in FromLabels().files, classes.from_lidarseg:
        with pytest.raises(InputError, match="holds labels of semantickitti"):
            step(frame)


@pytest.mark.parametrize(
    ("name", "stored", "cut", "message"),
    [
        ("a.label", np.uint32(3), 0, "label 3, which semantickitti does not have"),
        ("a.npy", 40, 0, "label 40, which nuscenes does not have"),
        ("a.label", np.uint32(10), 1, "four bytes for each point"),
        ("a.label", np.uint32(10), 4, "labels for"),
    ],
)
def test_check_names_labels_that_cannot_be_read(labelled, tmp_path, name, stored, cut, message):
    path = labelled(name, stored).lidar.labels
    path.write_bytes(path.read_bytes()[: -cut or None])
    (fault,) = check(tmp_path, tmp_path / "out", frames=0).faults
    assert message in fault and name in fault
