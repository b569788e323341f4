"""The point operations at the sizes of VoteNet's first layer, beside a plain PyTorch form."""

import functools
import json
import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks.speed import measure
from pop3d_jax.ops import points

RADIUS, NEIGHBOURS = 0.2, 64


def compare(setting: measure.Setting) -> None:
    scans, count, centres = (2, 2_000, 64) if setting.tiny else (10, 40_000, 2_048)
    rng = np.random.default_rng(0)
    cloud = np.float32(rng.random((scans, count, 3)) * (8, 6, 1))
    values = rng.standard_normal((scans, centres // 4, 256), np.float32)
    cases = {
        "sampling": (functools.partial(points.farthest_points, count=centres), cloud),
        "ball query": (
            functools.partial(points.ball_query, radius=RADIUS, count=NEIGHBOURS),
            *(cloud, cloud[:, :centres]),
        ),
        "grouping": (points.group, cloud, rng.integers(count, size=(scans, centres, NEIGHBOURS))),
        "interpolation": (
            points.interpolate,
            *(values, cloud[:, : centres // 4], cloud[:, : centres // 2]),
        ),
    }
    print(f"{scans} scans of {count:,} points, with {centres:,} centres.")
    for name, (function, *arrays) in cases.items():
        inputs = jax.device_put(arrays)
        compiled = jax.jit(jax.vmap(function)).lower(*inputs).compile()
        seconds = measure.seconds(functools.partial(compiled, *inputs), budget=2)
        line = _line(seconds, compiled.memory_analysis().temp_size_in_bytes)
        if peer := _in_pytorch(setting.torch_python, name, arrays, centres):
            # A near tie may round either way, and sampling then goes on differently.
            ours, theirs = (x[:, :32] for x in (np.asarray(compiled(*inputs)), peer[2]))
            if not np.isclose(ours, theirs, atol=1e-3).mean() > 0.99:
                raise SystemExit(f"{name} differs from PyTorch's.")
            line += f"; PyTorch {_line(*peer[:2])}"
        print(f"{name}: {line}", flush=True)


def _line(seconds: float, size: int) -> str:
    return f"{1e3 * seconds:.3g} ms in {size / 1e9:.2f} GB"


def _in_pytorch(
    python: str, name: str, arrays: list[np.ndarray], centres: int
) -> tuple[float, int, np.ndarray] | None:
    if not measure.has_pytorch(python):
        return None
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "inputs.npz"), *arrays)
        settings = json.dumps({"centres": centres, "radius": RADIUS, "neighbours": NEIGHBOURS})
        printed = measure.run_peer(python, "torch_points.py", folder, name, settings)
        return *printed, np.load(Path(folder, "result.npy"))
