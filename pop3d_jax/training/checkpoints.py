"""Orbax checkpoints. Parameters are an item of their own, so using a model reads nothing else."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from data_pipeline.errors import InputError
from pop3d_jax.backbones.pretrained import Params
from pop3d_jax.training.step import State


class Checkpoints:
    """The two newest states of a run, under `RUN/checkpoints/STEP`. Close it to finish saving."""

    def __init__(self, run: Path) -> None:
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(_folder(run), options=options)

    def save(self, step: int, state: State) -> None:
        items = {name: ocp.args.StandardSave(tree) for name, tree in state._asdict().items()}
        self._manager.save(step, args=ocp.args.Composite(**items), force=True)

    def restore(self, step: int, like: State) -> State:
        """Takes shapes and shardings from `like`, so any number of devices can resume."""
        items = {name: ocp.args.StandardRestore(tree) for name, tree in like._asdict().items()}
        return State(**self._manager.restore(step, args=ocp.args.Composite(**items)))

    def close(self) -> None:
        self._manager.close()


def latest_step(run: Path) -> int | None:
    """The newest finished checkpoint. Only reads, so it is safe beside a running trainer."""
    return max(
        ocp.utils.checkpoint_steps(_folder(run)) if _folder(run).is_dir() else (), default=None
    )


def latest_params(run: Path) -> Path:
    if (step := latest_step(run)) is None:
        raise InputError(f"{run} has no checkpoint yet. Train it first.")
    return _folder(run) / str(step) / "params"


def save_params(folder: Path, params: Params) -> None:
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder.absolute(), params)


def load_params(folder: Path, abstract: Params) -> Params:
    """Loads onto the first device, however many devices wrote them."""
    here = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])

    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=here)

    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(folder.absolute(), jax.tree.map(placed, abstract))
    except Exception as error:  # Orbax wraps a damaged array in a bare Exception.
        raise InputError(f"Cannot read the weights in {folder}: {str(error)[:300]}") from error


def _folder(run: Path) -> Path:
    return run.absolute() / "checkpoints"
