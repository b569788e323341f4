import dataclasses

import numpy as np

from data_pipeline.geometry import VoxelGrid
from pop3d_jax.viewer import colours, picture, surfaces

GRID = VoxelGrid((-20.0, -20.0, -2.0), (20.0, 20.0, 6.0), (40, 40, 8))


def test_only_what_a_camera_can_see_is_visible(frame):
    occupied = np.zeros(GRID.shape, bool)
    occupied[:, :, :2] = True  # Ground, two voxels thick.
    occupied[30:32, 10:30, :] = True  # A wall 10 m ahead.
    occupied[36, 20, 3] = True  # Something behind it.
    occupied[20:22, 19:21, 2:4] = True  # The vehicle, around the cameras.
    visible = surfaces.visible(
        occupied, GRID.metres_from_voxel, dataclasses.replace(frame, cameras=frame.cameras[:1])
    )
    assert visible[30, 17:23, 2:5].all() and visible[28, 20, 1]
    assert not visible[31:, 11:29].any() and not visible[:, :, 0].any() and not visible[:20].any()


def test_a_match_ahead_and_to_the_left_is_drawn_there_in_its_colour(frame):
    colouring = colours.by_query(np.array([[0.9]]), ["car"])
    page = picture.draw(
        frame, colours.Cubes(np.array([[35, 30, 2]]), GRID.metres_from_voxel, colouring)
    )
    view = page[100:, -1000:].astype(int)  # Below the legend.
    rows, columns = np.nonzero(view[..., 0] > view[..., 1] + 80)
    assert rows.size > 100 and 100 + rows.max() < 320 and columns.max() < 500
