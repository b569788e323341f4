"""AdamW with clipping, a linear warm-up and a cosine decay."""

import dataclasses

import jax.numpy as jnp
import optax
from flax import traverse_util
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat


@dataclasses.dataclass(frozen=True)
class OptimiserSpec:
    """Attributes:
    backbone_factor: Scales the peak rate of the parameters under `backbone`.
    initial_rate: Where the warm-up starts, for the backbone too.
    final_rate: Where the cosine ends, for the backbone too.
    """

    learning_rate: PositiveFloat
    warmup_steps: NonNegativeInt
    backbone_factor: PositiveFloat = 0.1
    initial_rate: NonNegativeFloat = 1e-5
    final_rate: NonNegativeFloat = 1e-6
    weight_decay: NonNegativeFloat = 0.01
    max_gradient_norm: PositiveFloat = 35.0


def schedule(spec: OptimiserSpec, steps: int, factor: float = 1.0) -> optax.Schedule:
    """As in the paper, the cosine runs from step 0 and the warm-up replaces its beginning."""
    peak = factor * spec.learning_rate
    warmup = optax.linear_schedule(spec.initial_rate, peak, max(spec.warmup_steps, 1))
    cosine = optax.cosine_decay_schedule(peak, steps, alpha=spec.final_rate / peak)
    return lambda step: jnp.where(step < spec.warmup_steps, warmup(step), cosine(step))


def create(spec: OptimiserSpec, steps: int) -> optax.GradientTransformation:
    def group(path: tuple[object, ...], _: object) -> str:
        return "backbone" if path[0] == "backbone" else "rest"

    groups = {
        name: optax.adamw(schedule(spec, steps, factor), weight_decay=spec.weight_decay)
        for name, factor in (("backbone", spec.backbone_factor), ("rest", 1.0))
    }
    return optax.chain(
        optax.clip_by_global_norm(spec.max_gradient_norm),
        optax.partition(groups, lambda params: traverse_util.path_aware_map(group, params)),
    )
