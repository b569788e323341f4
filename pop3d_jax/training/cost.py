"""What a training step will cost, from compiling it without running it."""

import collections
import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend

from pop3d_jax import sharding
from pop3d_jax.backbones.pretrained import Params
from pop3d_jax.training import optimiser
from pop3d_jax.training.step import Loss, State, make_step, trainable
from pop3d_jax.training.trainer import TrainingSpec


class Cost(NamedTuple):
    """FLOPs and bytes are for one device and one step."""

    backend: str
    mesh: tuple[int, ...]
    parameters: int
    trained: int
    flops: collections.Counter[str]
    stored_bytes: int
    temporary_bytes: int

    def __str__(self) -> str:
        flops = ", ".join(f"{n / 1e12:.3g} TFLOP in {t}" for t, n in self.flops.most_common())
        stored, temporary = self.stored_bytes / 1e9, self.temporary_bytes / 1e9
        return (
            f"Compiled for a mesh of {self.mesh[0]}×{self.mesh[1]} by the {self.backend} backend.\n"
            f"Parameters: {self.parameters:,}, of which {self.trained:,} are trained.\n"
            f"Matrix products for each device and step: {flops}.\n"
            f"Memory for each device: {stored + temporary:.2f} GB, of which {stored:.2f} hold the "
            "state and the batch."
        )


def provide_devices(mesh: sharding.MeshSpec) -> None:
    """Before anything else has used JAX, this gives a CPU enough virtual devices for the mesh."""
    with contextlib.suppress(RuntimeError):
        jax.config.update("jax_num_cpu_devices", (mesh.data or 1) * mesh.model)


def trace_step(
    loss: Loss, trains: Callable[[str], bool], params: Params, example: Any, spec: TrainingSpec
) -> tuple[Any, jax.sharding.Mesh]:
    """Only the shapes of `params` and `example` matter."""
    mesh = sharding.training_mesh(spec.mesh, spec.batch_size)
    adamw = optimiser.create(spec.optimiser, spec.steps)
    state = State(params, jax.eval_shape(adamw.init, trainable(params, trains)))
    layout = sharding.of_state(state, mesh, spec.mesh.shard_state)
    batch = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((spec.batch_size, *array.shape), array.dtype), example
    )
    return make_step(loss, trains, adamw, mesh, layout).trace(state, batch, jax.random.key(0)), mesh


def estimate(
    loss: Loss, trains: Callable[[str], bool], params: Params, example: Any, spec: TrainingSpec
) -> Cost:
    traced, mesh = trace_step(loss, trains, params, example, spec)
    memory = traced.lower().compile().memory_analysis()
    sizes = [sum(x.size for x in jax.tree.leaves(p)) for p in (params, trainable(params, trains))]
    return Cost(
        backend=jax.default_backend(),
        mesh=mesh.devices.shape,
        parameters=sizes[0],
        trained=sizes[1],
        flops=matrix_flops(traced.jaxpr),
        stored_bytes=memory.argument_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
    )


def matrix_flops(jaxpr: Any) -> collections.Counter[str]:
    """The FLOPs of matrix products and convolutions, by type.

    Unlike XLA's own count, it multiplies loops out. Of branches, the largest counts.
    """
    total: collections.Counter[str] = collections.Counter()
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            left, right = (variable.aval for variable in equation.invars)
            if name == "dot_general":
                depth = math.prod(left.shape[i] for i in params["dimension_numbers"][0][0])
            else:
                depth = right.size // right.shape[params["dimension_numbers"].rhs_spec[0]]
            total[str(left.dtype)] += 2 * depth * equation.outvars[0].aval.size
        inner = map(matrix_flops, jax.extend.core.jaxprs_in_params(params))
        for dtype, count in max(inner, key=collections.Counter.total, default={}).items():
            total[dtype] += count * params.get("length", 1)
    return total
