"""The point operations against brute force, on grids whose distances are exact and often tie."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from pop3d_jax.ops import points

seeds = st.integers(0, 2**32 - 1)
sample = jax.jit(points.farthest_points, static_argnums=1)
query = jax.jit(points.ball_query, static_argnums=3)


def grid_points(rng, count):
    return np.float32(rng.integers(-8, 8, (count, 3)) / 4)


@given(seeds, st.sampled_from([5, 333]))
def test_each_sample_is_the_farthest_from_those_before(seed, count):
    cloud, wanted = grid_points(np.random.default_rng(seed), count), [0]
    while len(wanted) < 40:
        wanted.append(cdist(cloud, cloud[wanted]).min(axis=1).argmax())
    chosen = sample(cloud, 40)
    assert chosen.tolist() == wanted
    if count > 40:  # The network relies on this to sample only once.
        assert sample(cloud[chosen], 15).tolist() == list(range(15))


@given(seeds, st.sampled_from([0.25, 0.5, 1.25, 9.0]), st.sampled_from([(3, 7), (301, 270)]))
def test_a_ball_holds_its_first_points(seed, radius, counts):
    cloud, centres = (grid_points(np.random.default_rng([seed, n]), n) for n in counts)
    inside = [np.flatnonzero(row < radius).tolist() or [0] for row in cdist(centres, cloud)]
    wanted = [(own + own[:1] * 40)[:40] for own in inside]
    found = query(cloud, centres, radius, 40)
    assert found.tolist() == wanted
    np.testing.assert_array_equal(points.group(jax.numpy.array(cloud), found), cloud[wanted])


@given(seeds)
def test_interpolation_and_its_gradient(seed):
    rng = np.random.default_rng(seed)
    values, known, wanted = (rng.standard_normal((n, 3), np.float32) for n in (20, 20, 300))
    wanted[0] = known[7]
    distances = cdist(wanted, known)
    weights = (distances <= np.sort(distances)[:, 2:3]) / (distances + 1e-8)
    weights /= weights.sum(axis=1, keepdims=True)
    found, gradient = both_ways(values, known, wanted)
    np.testing.assert_allclose(found, weights @ values, atol=1e-5)
    np.testing.assert_allclose(gradient, weights.T @ wanted, atol=1e-4)


@jax.jit
def both_ways(values, known, wanted):
    found, pull_back = jax.vjp(lambda own: points.interpolate(own, known, wanted), values)
    return found, pull_back(wanted)[0]


@pytest.mark.parametrize("name", ["sampling", "query", "interpolation"])
def test_memory_does_not_grow_as_points_times_centres(name):
    cloud, centres = (jax.ShapeDtypeStruct((10, n, 3), "f4") for n in (40_000, 16_384))
    function = {
        "sampling": lambda cloud, _: points.farthest_points(cloud, 16_384),
        "query": lambda cloud, centres: points.ball_query(cloud, centres, 0.2, 16),
        "interpolation": lambda cloud, centres: points.interpolate(centres, centres, cloud),
    }[name]
    memory = jax.jit(jax.vmap(function)).lower(cloud, centres).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * 40_000 * 16_384 / 8  # Under a bit for each pair.
