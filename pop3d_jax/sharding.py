"""Every decision about devices. Examples are split along one axis; weights are replicated."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

DATA = "data"

Tree = TypeVar("Tree")


def data_mesh(batch_size: int | None = None) -> Mesh:
    """A mesh of this host's devices: all of them, or as many as share `batch_size` evenly."""
    devices = jax.local_devices()
    count = len(devices)
    if batch_size is not None:
        count = max(n for n in range(1, count + 1) if batch_size % n == 0)
    return jax.make_mesh((count,), (DATA,), (AxisType.Auto,), devices=devices[:count])


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P())


def by_example(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P(DATA))


def one_example_per_device(
    function: Callable[[Any, Any], Tree], weights: Any
) -> Callable[[Any], Tree]:
    """Extends `function(weights, batch of one)` to host batches of any size, on all devices."""
    mesh = data_mesh()
    weights = jax.device_put(weights, replicated(mesh))
    mapped = jax.jit(
        jax.shard_map(
            function, mesh=mesh, in_specs=(P(), P(DATA)), out_specs=P(DATA), check_vma=False
        )
    )

    def run(batch: Any) -> Tree:
        count = len(jax.tree.leaves(batch)[0])
        # The last round repeats the last example on devices that would have none.
        rounds = np.minimum(np.arange(count + -count % mesh.size), count - 1).reshape(-1, mesh.size)
        results = [mapped(weights, jax.tree.map(operator.itemgetter(r), batch)) for r in rounds]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)

    return run


def on_each_device(weights: Tree) -> list[Tree]:
    return [jax.device_put(weights, device) for device in jax.local_devices()]


def share_out(
    function: Callable[[Any, Any], Tree], workers: Sequence[Any], items: Sequence[Any]
) -> Iterator[Tree]:
    """Yields `function(worker, item)` for every item, in order, with one thread for each worker.

    Nothing is padded or repeated, so the results do not depend on the number of workers.
    """
    with ThreadPoolExecutor(len(workers)) as pool:
        yield from pool.map(function, itertools.cycle(workers), items)


def mean_over_devices(function: Callable[[Any, Any], Tree], mesh: Mesh) -> Callable[..., Tree]:
    """Runs `function(weights, examples)` on each device's share, and averages the results.

    Gradients taken inside `function` are those of the device's own share, so the average here
    is a step's only communication.
    """
    return jax.shard_map(
        lambda weights, examples: jax.lax.pmean(function(weights, examples), DATA),
        mesh=mesh,
        in_specs=(P(), P(DATA)),
        out_specs=P(),
        check_vma=False,
    )
