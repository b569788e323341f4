"""One training step, compiled once for the whole mesh."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import Array, Float

from pop3d_jax import sharding
from pop3d_jax.backbones.pretrained import Params

Metrics: TypeAlias = dict[str, Float[Array, ""]]
# From all parameters, one example and a random key, to the loss and its named terms.
Loss: TypeAlias = Callable[[Params, Any, Array], tuple[Float[Array, ""], Metrics]]


class State(NamedTuple):
    params: Params
    optimiser: optax.OptState


def trainable(params: Params, trains: Callable[[str], bool]) -> Params:
    """The parameters whose dotted path `trains` accepts."""
    flat = traverse_util.flatten_dict(params, sep=".")
    return traverse_util.unflatten_dict({k: v for k, v in flat.items() if trains(k)}, sep=".")


def _updated(params: Params, changes: Params) -> Params:
    flat = traverse_util.flatten_dict(params) | traverse_util.flatten_dict(changes)
    return traverse_util.unflatten_dict(flat)


def make_step(
    loss: Loss, trains: Callable[[str], bool], optimiser: optax.GradientTransformation, mesh: Mesh
) -> Callable[[State, Any, Array], tuple[State, Metrics]]:
    """Builds `step(state, batch, key)`, which consumes `state`.

    Each device takes its examples one at a time, so the batch size costs no memory. Each example
    has a key of its own, so the number of devices does not change the result.
    """

    def local_gradients(params: Params, examples: tuple[Any, Array]) -> tuple[Params, Metrics]:
        def objective(trained: Params, example: Any, key: Array) -> tuple[Array, Metrics]:
            total, terms = loss(_updated(params, trained), example, key)
            return total, {"loss": total, **terms}

        def accumulate(total: Params, example_and_key: tuple[Any, Array]) -> tuple[Params, Metrics]:
            gradients, metrics = jax.grad(objective, has_aux=True)(trained, *example_and_key)
            return optax.tree.add_scale(total, 1 / len(examples[1]), gradients), metrics

        trained = trainable(params, trains)
        gradients, metrics = jax.lax.scan(accumulate, optax.tree.zeros_like(trained), examples)
        return gradients, jax.tree.map(jnp.mean, metrics)

    def step(state: State, batch: Any, key: Array) -> tuple[State, Metrics]:
        keys = jax.random.split(key, len(jax.tree.leaves(batch)[0]))
        mean_gradients = sharding.mean_over_devices(local_gradients, mesh)
        gradients, metrics = mean_gradients(state.params, (batch, keys))
        trained = trainable(state.params, trains)
        updates, optimiser_state = optimiser.update(gradients, state.optimiser, trained)
        params = _updated(state.params, optax.tree.add(trained, updates))
        return State(params, optimiser_state), metrics | {
            "gradient_norm": optax.tree.norm(gradients)
        }

    everywhere = sharding.replicated(mesh)
    return jax.jit(
        step,
        in_shardings=(everywhere, sharding.by_example(mesh), everywhere),
        out_shardings=everywhere,
        donate_argnums=0,
    )
