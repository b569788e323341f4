"""The training loop: resume, step, log, validate, save."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epy
from jaxtyping import UInt8
from pydantic import NonNegativeInt, PositiveInt
from tqdm import tqdm

from data_pipeline.errors import InputError
from pop3d_jax import sharding
from pop3d_jax.backbones.pretrained import Params
from pop3d_jax.training import checkpoints, optimiser
from pop3d_jax.training.feed import Feed
from pop3d_jax.training.step import Loss, Metrics, State, make_step, trainable

with epy.lazy_imports():  # Predicting does not need it.
    import tensorboardX

log = logging.getLogger(__name__)

_TRACED_STEPS = 3  # After two that compile and warm up.


@dataclasses.dataclass(frozen=True)
class TrainingSpec:
    """What every method's recipe holds. `batch_size` counts examples over all devices."""

    steps: PositiveInt
    batch_size: PositiveInt
    seed: NonNegativeInt
    log_every: PositiveInt
    validate_every: PositiveInt
    checkpoint_every: PositiveInt
    optimiser: optimiser.OptimiserSpec


class Report(NamedTuple):
    scores: dict[str, float]
    pictures: dict[str, UInt8[np.ndarray, "h w 3"]]


@dataclasses.dataclass(frozen=True)
class Task:
    """What a method hands to the trainer.

    Attributes:
        params: The initial parameters.
        trains: Whether the parameter at a dotted path is trained.
        loss: The loss of one example.
        batches: The endless batches from a given step on.
        validate: Scores and pictures for some parameters.
    """

    params: Params
    trains: Callable[[str], bool]
    loss: Loss
    batches: Callable[[int], Iterator[Any]]
    validate: Callable[[Params], Report]


def train(task: Task, spec: TrainingSpec, run: Path, *, profile: bool = False) -> Params:
    """Trains to `spec.steps`, from the newest checkpoint in `run` if there is one.

    Data order and randomness follow from the seed and the step, so a resumed run ends where an
    uninterrupted one would. With `profile`, a few steps are traced for TensorBoard and Perfetto.
    """
    mesh = sharding.data_mesh(spec.batch_size)
    log.info("Batches of %d on %d of %d devices.", spec.batch_size, mesh.size, jax.device_count())
    adamw = optimiser.create(spec.optimiser, spec.steps)
    rate = optimiser.schedule(spec.optimiser, spec.steps)
    train_step = make_step(task.loss, task.trains, adamw, mesh)
    state = State(task.params, adamw.init(trainable(task.params, task.trains)))
    state = jax.device_put(state, sharding.replicated(mesh), may_alias=False)

    with contextlib.ExitStack() as stack:
        saved = stack.enter_context(contextlib.closing(checkpoints.Checkpoints(run)))
        if first := checkpoints.latest_step(run) or 0:
            log.info("Resuming from step %d.", first)
            state = saved.restore(first, state)
        if first >= spec.steps:
            return state.params

        # Purging hides the curves that an interrupted run wrote after its last checkpoint.
        board = stack.enter_context(
            tensorboardX.SummaryWriter(str(run / "tensorboard"), purge_step=first + 1)
        )
        progress = stack.enter_context(tqdm(desc="training", total=spec.steps, initial=first))
        pending: list[Metrics] = []
        feed = Feed(task.batches(first), sharding.by_example(mesh))
        stack.callback(feed.close)
        tracing = stack.enter_context(contextlib.ExitStack())
        traced = (
            range(first + 1, spec.steps + 1)[: _TRACED_STEPS + 2][-_TRACED_STEPS:]
            if profile
            else ()
        )
        since = time.monotonic()
        for step in range(first + 1, spec.steps + 1):
            if step in traced[:1]:
                tracing.enter_context(
                    jax.profiler.trace(run / "tensorboard", create_perfetto_trace=True)
                )
            key = jax.random.fold_in(jax.random.key(spec.seed), step)
            state, metrics = train_step(state, next(feed), key)
            jax.block_until_ready(pending[-1:])  # Stay one step ahead of the devices, not more.
            pending.append(metrics)
            progress.update()
            if step in traced[-1:]:
                jax.block_until_ready(state)
                tracing.close()
                log.info("Wrote a trace under %s.", run / "tensorboard/plugins/profile")

            saving = step % spec.checkpoint_every == 0 or step == spec.steps
            validating = step % spec.validate_every == 0 or step == spec.steps
            if saving or validating or step % spec.log_every == 0:
                means = _finite_means(pending, step)
                means["seconds_per_step"] = (time.monotonic() - since) / len(pending)
                means["data_wait_seconds"] = feed.take_seconds_waited() / len(pending)
                means["learning_rate"] = float(rate(step - 1))
                for name, value in means.items():
                    board.add_scalar(f"training/{name}", value, step)
                waiting = f"{means['data_wait_seconds'] / means['seconds_per_step']:.0%}"
                progress.set_postfix(loss=f"{means['loss']:.3f}", data_wait=waiting, refresh=False)
                if saving:
                    saved.save(step, state)
                if validating:
                    _publish(task.validate(state.params), board, step)
                pending, since = [], time.monotonic()
    return state.params


def _finite_means(pending: list[Metrics], last_step: int) -> dict[str, float]:
    """Averages the steps since the last call. Raises before a diverged state can be saved."""
    history = jax.device_get(pending)
    for step, metrics in enumerate(history, start=last_step - len(history) + 1):
        if faulty := [name for name, value in metrics.items() if not np.isfinite(value)]:
            raise InputError(
                f"Training diverged at step {step}: {', '.join(faulty)} not finite. Earlier "
                "checkpoints are intact. Try a lower optimiser.learning_rate in a new folder."
            )
    return {name: float(np.mean([metrics[name] for metrics in history])) for name in history[0]}


def _publish(report: Report, board: "tensorboardX.SummaryWriter", step: int) -> None:
    for name, value in report.scores.items():
        board.add_scalar(f"validation/{name}", value, step)
    for name, picture in report.pictures.items():
        board.add_image(f"validation/{name}", picture, step, dataformats="HWC")
    board.flush()
    log.info("Step %d: %s", step, ", ".join(f"{k} {v:.1f}" for k, v in report.scores.items()))
