"""The trainer on a linear regression, since it knows nothing of POP-3D."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from data_pipeline import loader
from data_pipeline.errors import InputError
from pop3d_jax import sharding
from pop3d_jax.training import checkpoints, optimiser, step, trainer

SPEC = trainer.TrainingSpec(
    steps=120,
    batch_size=4,
    seed=0,
    log_every=10,
    validate_every=25,
    checkpoint_every=20,
    optimiser=optimiser.OptimiserSpec(0.2, warmup_steps=2),
)
PARAMS = {"slope": np.zeros(2, np.float32), "offset": np.ones((), np.float32)}


def loss(params, x, key):
    target = x @ np.array([2, -1]) + 1 + 0.01 * jax.random.normal(key)
    return jnp.square(x @ params["slope"] + params["offset"] - target), {}


def task(spec=SPEC, spoil=lambda step, batch: batch):
    def batches(first):
        source = loader.batches(
            9,
            lambda _, rng: rng.normal(size=2),
            batch_size=spec.batch_size,
            seed=0,
            first_step=first,
        )
        return (spoil(step, batch) for step, batch in enumerate(source, start=first + 1))

    return trainer.Task(PARAMS, "slope".__eq__, loss, batches, lambda _: trainer.Report({}, {}))


@pytest.mark.parametrize("batch_size", [3, 4])
def test_it_learns_and_leaves_frozen_parameters_alone(tmp_path, batch_size):
    spec = dataclasses.replace(SPEC, batch_size=batch_size)
    params = trainer.train(task(spec), spec, tmp_path)
    np.testing.assert_allclose(params["slope"], [2, -1], atol=0.1)
    assert params["offset"] == 1


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    def interrupt(step, batch):
        if step == 33:
            raise KeyboardInterrupt
        return batch

    with pytest.raises(KeyboardInterrupt):
        trainer.train(task(spoil=interrupt), SPEC, tmp_path / "a")
    assert checkpoints.latest_step(tmp_path / "a") == 20
    resumed, whole = (trainer.train(task(), SPEC, tmp_path / name) for name in "ab")
    np.testing.assert_array_equal(resumed["slope"], whole["slope"])


def test_a_diverged_state_is_never_saved(tmp_path):
    with pytest.raises(InputError, match="diverged at step 40"):
        trainer.train(task(spoil=lambda n, x: x * np.nan if n == 40 else x), SPEC, tmp_path)
    assert checkpoints.latest_step(tmp_path) == 20


@pytest.mark.parametrize("devices", [1, 2])
def test_a_step_follows_the_mean_gradient_on_any_mesh(devices):
    mesh, sgd, key = sharding.data_mesh(devices), optax.sgd(1.0), jax.random.key(0)
    assert mesh.size == min(devices, jax.device_count())
    batch = np.random.default_rng(0).standard_normal((6, 2), np.float32)

    def mean_loss(params):
        return jax.vmap(loss, (None, 0, 0))(params, batch, jax.random.split(key, 6))[0].mean()

    train_step = step.make_step(loss, bool, sgd, mesh)
    state, metrics = train_step(step.State(PARAMS, sgd.init(PARAMS)), batch, key)
    value, gradients = jax.value_and_grad(mean_loss)(PARAMS)
    np.testing.assert_allclose(metrics["loss"], value, rtol=1e-5)
    np.testing.assert_allclose(state.params["slope"], -gradients["slope"], rtol=1e-5)


@pytest.mark.parametrize("factor", [1.0, 0.1])
def test_the_schedule_is_the_papers(factor):
    rate = optimiser.schedule(optimiser.OptimiserSpec(2e-4, 500), 42_192, factor)
    peak, steps = 2e-4 * factor, np.array([500, 20_000, 42_192])
    cosine = 1e-6 + (peak - 1e-6) * (1 + np.cos(np.pi * steps / 42_192)) / 2
    np.testing.assert_allclose(rate(steps), cosine, rtol=1e-4)
    np.testing.assert_allclose(rate(np.array([0, 250])), [1e-5, (1e-5 + peak) / 2], rtol=1e-4)
