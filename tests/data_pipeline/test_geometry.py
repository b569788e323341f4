import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from data_pipeline import geometry
from data_pipeline.geometry import VoxelGrid
from data_pipeline.targets import occupancy

seeds = st.integers(0, 2**32 - 1)
GRID = VoxelGrid((-4.0, -3.0, -1.0), (4.0, 3.0, 1.0), (8, 6, 4))


def test_quaternions_put_w_first():
    quarter_turn = geometry.pose([0.5**0.5, 0, 0, 0.5**0.5], [1, 2, 3])
    np.testing.assert_allclose(geometry.transform(quarter_turn, np.array([1, 0, 0])), [1, 3, 3])


@given(seeds)
def test_voxelising_agrees_with_a_histogram(seed):
    points = np.random.default_rng(seed).normal(0, 2, (200, 3))
    counts, _ = np.histogramdd(points, GRID.shape, list(zip(GRID.lower, GRID.upper, strict=True)))
    voxels = geometry.voxelise(GRID.shape, GRID.coordinates(points))
    np.testing.assert_array_equal(voxels, counts > 0)


@given(seeds)
def test_resampling_to_a_finer_grid_and_back_changes_nothing(seed):
    coarse = np.random.default_rng(seed).random((4, 3, 2)) < 0.3
    fine = geometry.resample_occupancy(coarse, np.diag([2, 2, 2, 1.0]), (8, 6, 4))
    np.testing.assert_array_equal(fine, np.kron(coarse, np.ones((2, 2, 2), bool)))
    back = geometry.resample_occupancy(fine, np.diag([0.5, 0.5, 0.5, 1]), coarse.shape)
    np.testing.assert_array_equal(back, coarse)


def test_a_small_voxel_survives_coarsening():
    fine = np.zeros((6, 3, 3), bool)
    fine[3, 0, 0] = True
    coarse = geometry.resample_occupancy(fine, np.diag([1 / 3, 1 / 3, 1 / 3, 1]), (2, 1, 1))
    assert coarse.ravel().tolist() == [False, True]


def test_a_ray_frees_what_it_crosses_and_nothing_behind():
    target = occupancy.carved(GRID, np.array([-3.5, 0.5, 0.2]), np.array([[1.5, 0.5, 0.2]]))
    assert np.argwhere(target.occupied).tolist() == [[5, 3, 2]]
    assert np.argwhere(target.observed).tolist() == [[x, 3, 2] for x in range(6)]


def test_a_far_point_frees_space_and_only_the_paper_clamps_it():
    origin, far = np.array([0.5, 0.5, 0.2]), np.array([[900.0, 0.5, 0.2]])
    target = occupancy.carved(GRID, origin, far)
    assert (target.occupied.sum(), target.observed.sum()) == (0, 4)
    assert np.argwhere(occupancy.clamped(GRID, far).occupied).tolist() == [[7, 3, 2]]


def test_an_empty_sweep_observes_nothing():
    assert not occupancy.carved(GRID, np.zeros(3), np.zeros((0, 3))).observed.any()


def test_the_papers_grids_agree_with_its_code(sample_data):
    published = np.load(sample_data / "reference/losses.npz")
    points = published["points"].astype(np.float64)
    target = occupancy.clamped(occupancy.PAPER_GRID, points)
    np.testing.assert_array_equal(target.occupied, published["train_target"] == 1)
    truth = occupancy.ground_truth(points)
    np.testing.assert_array_equal(truth.observed & ~truth.occupied, published["eval_gt"] == 17)
    assert truth.occupied[published["eval_gt"] < 17].all()
