import dataclasses

import numpy as np
import pytest

from data_pipeline import geometry
from data_pipeline.errors import InputError
from data_pipeline.sources import nuscenes, open_dataset
from data_pipeline.sources.street import casting, layout, objects, sensors, write_drives
from data_pipeline.sources.street.scene import Scene, Solid, Thing

CAR, ROAD = 17, 24
TINY = {"drives": 2, "frames_per_drive": 1, "image_size": (16, 32)}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("street")
    write_drives(root, drives=3, frames_per_drive=2, image_size=(32, 64))
    return open_dataset(root)


def block(base, size):
    return Thing("static.manmade", [Solid(objects.BOX, base, size, "#fff")])


def contents(root):
    return {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def test_the_nuscenes_reader_finds_splits_sensors_and_labels(dataset):
    train, val = dataset.training_splits()
    assert [frame.scene for frame in train] == ["street-00"] * 2 + ["street-01"] * 2
    assert [frame.scene for frame in val] == ["street-02"] * 2
    assert len(dataset.label_names) == 32
    assert dataset.label_names[CAR] == "vehicle.car"
    assert dataset.label_names[ROAD] == "flat.driveable_surface"
    for frame in dataset.frames:
        assert [camera.read().size for camera in frame.cameras] == [(64, 32)] * 6
        assert 20_000 < len(frame.lidar.read_labels()) < 35_000
        road = frame.points_in_ego()[frame.lidar.read_labels() == ROAD]
        np.testing.assert_allclose(road[:, 2], 0, atol=0.01)


def test_the_lidar_has_x_right_and_y_forward(dataset):
    axes = dataset.frames[0].lidar.ego_from_lidar[:3, :3].T
    np.testing.assert_allclose(axes, [[0, -1, 0], [1, 0, 0], [0, 0, 1]], atol=1e-12)


def test_cameras_are_exposed_before_the_vehicle_reaches_the_sweep(dataset):
    assert set(sensors.MOUNTS) == set(nuscenes.CAMERAS)
    front = dataset.frames[0].cameras[0]
    lag = sensors.MOUNTS[front.name].position[0] - front.ego_from_camera[0, 3]
    assert lag == pytest.approx(12 * 0.035, abs=0.01)


def test_boxes_hold_exactly_the_points_of_their_category(dataset):
    for frame in dataset.frames:
        points, labels, boxes = frame.points_in_ego(), frame.lidar.read_labels(), frame.read_boxes()
        assert (labels == CAR).any()
        for index, name in dataset.label_names.items():
            if not name.startswith(("flat", "static")):
                inside = sum(box.contains(points) for box in boxes if box.category == name)
                np.testing.assert_array_equal(inside > 0, labels == index, err_msg=name)


def test_lidar_points_land_on_pixels_of_their_own_object(tmp_path, monkeypatch):
    def red_car(rng, build=objects.car):
        car = build(rng)
        solids = [Solid(solid.shape, solid.base, solid.size, "#f00") for solid in car.solids]
        return dataclasses.replace(car, solids=solids)

    monkeypatch.setattr(objects, "car", red_car)
    write_drives(tmp_path, drives=2, frames_per_drive=1, image_size=(96, 192))
    on_car, on_red = [], []
    for frame in open_dataset(tmp_path).frames:
        points, labels = frame.points_in_ego(), frame.lidar.read_labels()
        for camera in frame.cameras:
            seen = geometry.in_view(camera.image_from_ego, points)
            u, v = geometry.project(camera.pixel_from_ego, points[seen])[0].astype(int).T
            red, green, _ = np.asarray(camera.read(), float)[v, u].T
            on_car.append(labels[seen] == CAR)
            on_red.append(red > 3 * green)
    on_car, on_red = np.concatenate(on_car), np.concatenate(on_red)
    assert on_red[on_car].mean() > 0.9
    # The roof LiDAR sees a little more over a car than the cameras do.
    assert on_car[on_red].mean() > 0.8


def test_the_seed_decides_every_byte(tmp_path):
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        write_drives(tmp_path / name, seed=seed, **TINY)
    assert contents(tmp_path / "first") == contents(tmp_path / "again")
    frames = [*open_dataset(tmp_path / "first").frames, *open_dataset(tmp_path / "other").frames]
    assert len({frame.id for frame in frames}) == 4
    assert len({frame.lidar.points.read_bytes() for frame in frames}) == 4


@pytest.mark.parametrize("bad", [{"drives": 1}, {"frames_per_drive": 0}, {"image_size": (0, 8)}])
def test_an_empty_split_or_image_is_refused(tmp_path, bad):
    with pytest.raises(InputError, match="Cannot simulate"):
        write_drives(tmp_path, **TINY | bad)


def test_a_near_square_hides_part_of_a_far_one():
    scene = Scene([block((0, 0, 10), (12, 12, 1)), block((0, 0, 4), (2, 2, 1))])
    steps = np.linspace(-0.98, 0.98, 50)
    face, inverse_depth = casting.cast(scene, np.eye(4), casting.fan(steps, steps[:, None]))
    reach = np.maximum(np.abs(steps), np.abs(steps)[:, None])
    expected = np.select([reach < 1 / 4, reach < 6 / 10], [1 / 4, 1 / 10])
    np.testing.assert_allclose(inverse_depth, expected, rtol=1e-6)
    np.testing.assert_array_equal(face == casting.MISS, expected == 0)
    np.testing.assert_allclose(scene.planes[face[expected > 0], 2], -1)


def test_each_beam_draws_a_circle_on_flat_ground():
    returns, _ = sensors.sweep(Scene([block((0, 0, -1), (500, 500, 1))]), np.eye(4))
    elevation = np.radians(np.linspace(-30.67, 10.67, 32))[returns[:, 4].astype(int)]
    np.testing.assert_allclose(np.hypot(*returns[:, :2].T), 1.84 / np.tan(-elevation), rtol=1e-5)
    assert len(returns) == 22 * 960  # The other beams point up, or land beyond 70 m.


def test_culling_drops_no_hit(monkeypatch):
    street = layout.random_street(np.random.default_rng(0), 0)
    world_from_camera = street.world_from_ego(0) @ sensors.MOUNTS["CAM_BACK_LEFT"].ego_from_camera
    rays = casting.fan(np.linspace(-2, 2, 64), np.linspace(-1, 1, 32)[:, None])
    culled = casting.cast(street.scene, world_from_camera, rays)
    whole = np.array([(solid, 0, 32, 0, 64) for solid in range(len(street.scene.solids))])
    monkeypatch.setattr(casting, "_windows", lambda corners, rays: whole)
    exhaustive = casting.cast(street.scene, world_from_camera, rays)
    np.testing.assert_allclose(culled.inverse_depth, exhaustive.inverse_depth, rtol=1e-4)
