"""Deformable attention as one C++ or CUDA kernel, called through `jax.ffi`."""

import ctypes
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pop3d_jax.ops.deformable_attention.inputs import Gradients, Inputs, Output, Shapes


def register(library: Path, platform: str) -> None:
    """Makes a built kernel known to XLA, for "cpu" or "cuda"."""
    loaded = ctypes.CDLL(str(library))
    for name in ("pop3d_forward", "pop3d_backward"):
        target = jax.ffi.pycapsule(getattr(loaded, name))
        jax.ffi.register_ffi_target(name, target, {"cuda": "CUDA"}.get(platform, platform))


def forward(shapes: Shapes, inputs: Inputs) -> Output:
    values, _, weights, _ = inputs
    output = jnp.empty_like(values, shape=(*weights.shape[:3], values.shape[-1]))
    return _call("pop3d_forward", output, shapes, *inputs)


def backward(shapes: Shapes, inputs: Inputs, cotangent: Output) -> Gradients:
    sums = [jnp.empty_like(x, jnp.float32) for x in inputs[:3]]
    d_values, d_positions, d_weights = _call("pop3d_backward", sums, shapes, *inputs, cotangent)
    return d_values.astype(inputs.values.dtype), d_positions, d_weights


def _call(name: str, like: Any, shapes: Shapes, *arrays: jax.Array) -> Any:
    results = jax.tree.map(jax.typeof, like)
    kernel = jax.ffi.ffi_call(name, results, vmap_method="broadcast_all")
    return kernel(*arrays, shapes=np.array(shapes, np.int32).ravel())
