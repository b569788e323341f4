"""AdamW with clipping, a linear warm-up and a decay."""

import dataclasses
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import optax
from flax import traverse_util
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat


@dataclasses.dataclass(frozen=True)
class OptimiserSpec:
    """Attributes:
    factors: Scale the peak rate of the parameters under these top-level names.
    initial_rate: Where the warm-up starts, for all parameters.
    final_rate: Where a cosine or polynomial decay ends, for all parameters.
    decay: "polynomial" has the power 0.9, and "drops" divides by ten at each of `drops`.
    drops: Shares of the steps.
    undecayed: Top-level names whose parameters get no weight decay.
    """

    learning_rate: PositiveFloat
    warmup_steps: NonNegativeInt
    factors: dict[str, PositiveFloat] = dataclasses.field(default_factory=dict)
    initial_rate: NonNegativeFloat = 1e-5
    final_rate: NonNegativeFloat = 1e-6
    decay: Literal["cosine", "polynomial", "drops"] = "cosine"
    drops: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = ()
    weight_decay: NonNegativeFloat = 0.01
    max_gradient_norm: PositiveFloat = 35.0
    undecayed: tuple[str, ...] = ()


def schedule(spec: OptimiserSpec, steps: int, factor: float = 1.0) -> optax.Schedule:
    """As in POP-3D, the decay runs from step 0 and the warm-up replaces its beginning."""
    peak = factor * spec.learning_rate
    warmup = optax.linear_schedule(spec.initial_rate, peak, max(spec.warmup_steps, 1))
    drops = {round(share * steps): 0.1 for share in spec.drops}
    decay = {
        "cosine": optax.cosine_decay_schedule(peak, steps, alpha=spec.final_rate / peak),
        "polynomial": optax.polynomial_schedule(peak, spec.final_rate, 0.9, steps),
        "drops": optax.piecewise_constant_schedule(peak, drops),
    }[spec.decay]
    return lambda step: jnp.where(step < spec.warmup_steps, warmup(step), decay(step))


def create(spec: OptimiserSpec, steps: int) -> optax.GradientTransformation:
    factors = dict.fromkeys((*spec.undecayed, "rest"), 1.0) | spec.factors

    def group(path: tuple[Any, ...], _: object) -> str:
        return path[0] if path[0] in factors else "rest"

    def adamw(name: str) -> optax.GradientTransformation:
        decay = 0.0 if name in spec.undecayed else spec.weight_decay
        return optax.adamw(schedule(spec, steps, factors[name]), weight_decay=decay)

    groups = {name: adamw(name) for name in factors}
    return optax.chain(
        optax.clip_by_global_norm(spec.max_gradient_norm),
        optax.partition(groups, lambda params: traverse_util.path_aware_map(group, params)),
    )
