"""Deformable attention at the size of the top plane in `paper`, with scattered positions."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.speed import measure
from pop3d_jax.ops.deformable_attention import choice, deformable_attention
from pop3d_jax.ops.deformable_attention.inputs import Inputs

SHAPES = ((116, 200), (58, 100), (29, 50), (15, 25))


class Timing(NamedTuple):
    forward: float
    both: float
    temporary_bytes: int
    results: Sequence[Any]


def compare(setting: measure.Setting) -> None:
    views, queries = (1, 24) if setting.tiny else (6, 2400)
    arrays = _arrays(views, queries)
    ours = {"fused": "auto"} if choice.fused_platform() else {}
    ours |= {"portable": "portable"}
    timings = {"reference": _time_jax("reference", arrays, budget=0)}
    timings |= {name: _time_jax(implementation, arrays) for name, implementation in ours.items()}
    if peer := _time_torch(setting.torch_python, arrays):
        timings["PyTorch"] = peer
    for name, timing in timings.items():
        _check(name, timing.results, timings["reference"].results)
    print(f"All {len(timings)} agree in values and gradients.")

    # Each input, output and gradient must cross the memory bus at least once.
    floor = 2 * sum(array.nbytes for array in arrays) / setting.limits.bandwidth
    baseline = "PyTorch" if peer else "reference"
    print(f"{'':10}{'forward':>12}{'+ backward':>12}{'temporaries':>13}", end="")
    print(f"{'× ' + baseline:>13}{'of the bandwidth limit':>24}")
    for name, (forward, both, temporary, _) in timings.items():
        print(f"{name:10}{1e3 * forward:9.1f} ms{1e3 * both:9.1f} ms", end="")
        print(
            f"{temporary / 1e9:10.2f} GB{timings[baseline].both / both:13.1f}{floor / both:24.0%}"
        )

    more = _arrays(views, 10 * queries)
    for name, implementation in ours.items():
        timing = _time_jax(implementation, more, budget=0)
        ratio, size = timing.both / timings[name].both, timing.temporary_bytes / 1e9
        print(f"Ten times the queries, {name}: {ratio:.1f} times as long, {size:.2f} GB.")


def _arrays(views: int, queries: int) -> list[np.ndarray]:
    inputs = Inputs.random(SHAPES, views=views, queries=queries, heads=8, channels=32, points=8)
    cotangent = np.random.default_rng(1).standard_normal((views, queries, 8, 32), np.float32)
    return [*map(np.asarray, inputs[:3]), cotangent]


def _time_jax(implementation: Any, arrays: list[np.ndarray], budget: float = 4.0) -> Timing:
    def forward(values: jax.Array, *rest: jax.Array) -> jax.Array:
        return deformable_attention(values, SHAPES, *rest, implementation=implementation)

    def both(*inputs: jax.Array) -> tuple[jax.Array, ...]:
        output, pull_back = jax.vjp(forward, *inputs[:3])
        return output, *pull_back(inputs[3])

    inputs = jax.device_put(arrays)
    compiled = jax.jit(both).lower(*inputs).compile()
    return Timing(
        measure.seconds(functools.partial(jax.jit(forward), *inputs[:3]), budget / 2),
        measure.seconds(functools.partial(compiled, *inputs), budget),
        compiled.memory_analysis().temp_size_in_bytes,
        jax.device_get(compiled(*inputs)) if budget or implementation == "reference" else (),
    )


def _time_torch(python: str, arrays: list[np.ndarray]) -> Timing | None:
    if not measure.has_pytorch(python):
        return None
    with tempfile.TemporaryDirectory() as folder:
        named = dict(zip(("values", "positions", "weights", "cotangent"), arrays, strict=True))
        np.savez(Path(folder, "inputs.npz"), shapes=SHAPES, **named)
        printed = measure.run_peer(python, "torch_peer.py", folder)
        return Timing(*printed, list(np.load(Path(folder, "results.npz")).values()))


def _check(name: str, results: Sequence[Any], wanted: Sequence[Any]) -> None:
    # A position that rounds across a cell's edge gets the slope of the other side.
    for actual, expected, limit in zip(results, wanted, (1e-4, 1e-4, 1e-2, 1e-4), strict=True):
        if not (error := np.linalg.norm(actual - expected) / np.linalg.norm(expected)) < limit:
            raise SystemExit(f"{name} differs from the reference by {error:.1e}.")
