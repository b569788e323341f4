"""Rooms with two boxes, written as VoteNet's scripts write ScanNet and SUN RGB-D."""

import numpy as np

SIZES = np.array([[2, 1, 0.6], [0.5, 0.8, 1]])
EACH = 100  # The first points lie in the first box, the next in the second, the rest on the floor.


def _room(rng, headings):
    """As in SUN RGB-D, a heading turns a box clockwise."""
    centres, parts = np.array([[-1.5, 1, 0.4], [1.5, 2, 0.6]]) + rng.uniform(0, 0.2, (2, 3)), []
    for centre, size, heading in zip(centres, SIZES, headings, strict=True):
        x, y, z = (size * rng.uniform(-0.499, 0.499, (EACH, 3))).T
        turned = (x + 1j * y) * np.exp(-1j * heading)
        parts.append(centre + np.column_stack([turned.real, turned.imag, z]))
    points = np.vstack([*parts, rng.uniform((-3, -1, 0), (3, 4, 0.01), (EACH, 3))])
    return np.float32(np.hstack([points, rng.random(points.shape)])), centres


def write_sunrgbd(root, count=4):
    for number in range(count):
        split = "val" if number == count - 1 else "train"
        (folder := root / f"sunrgbd_pc_bbox_votes_50k_v1_{split}").mkdir(
            parents=True, exist_ok=True
        )
        rng = np.random.default_rng(number)
        points, centres = _room(rng, headings := rng.uniform(-np.pi, np.pi, 2))
        np.savez_compressed(folder / f"{number:06d}_pc.npz", pc=points)
        rows = np.column_stack([centres, SIZES / 2, headings, [0, 3]])
        np.save(folder / f"{number:06d}_bbox.npy", rows)
    return root


def write_scannet(root, count=4):
    """The floor is an instance too, of a class that has no box."""
    (folder := root / "scannet_train_detection_data").mkdir(parents=True)
    names = [f"scene{number // 2:04d}_{number % 2:02d}" for number in range(count)]
    for number, name in enumerate(names):
        points, centres = _room(np.random.default_rng(number), (0, 0))
        np.save(folder / f"{name}_vert.npy", points * np.float32([1, 1, 1, 255, 255, 255]))
        np.save(folder / f"{name}_sem_label.npy", np.uint32([4, 39, 2]).repeat(EACH))
        np.save(folder / f"{name}_ins_label.npy", np.uint32([7, 2, 1]).repeat(EACH))
        np.save(folder / f"{name}_bbox.npy", np.column_stack([centres, SIZES, [4, 39]]))
    (root / "meta_data").mkdir()
    (root / "meta_data/scannetv2_train.txt").write_text("\n".join([*names[:-1], "scene0700_00"]))
    (root / "meta_data/scannetv2_val.txt").write_text(names[-1])
    return root
