"""The three terms of POP-3D's loss, for one frame. Rows where `valid` is False do not count."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float


def _mean(values: Float[Array, "rows"], valid: Bool[Array, "rows"]) -> Float[Array, ""]:
    return jnp.sum(values, where=valid) / jnp.maximum(valid.sum(), 1)


def cross_entropy(
    logits: Float[Array, "rows 2"], occupied: Bool[Array, "rows"], valid: Bool[Array, "rows"]
) -> Float[Array, ""]:
    labels = occupied.astype(jnp.int32)
    return _mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels), valid)


def lovasz_softmax(
    logits: Float[Array, "rows 2"], occupied: Bool[Array, "rows"], valid: Bool[Array, "rows"]
) -> Float[Array, ""]:
    """A convex surrogate of 1 - IoU (Berman et al. 2018), averaged over the classes present."""
    probabilities = jax.nn.softmax(logits)
    # With two classes, both have the same errors, so one sort serves both.
    errors = jnp.where(occupied, probabilities[:, 0], probabilities[:, 1]) * valid
    order = jnp.argsort(jax.lax.stop_gradient(errors), descending=True)
    members = (jnp.stack([~occupied, occupied]) & valid)[:, order]

    # What the IoU of each class would be if the k worst rows were wrong, for every k.
    size = members.sum(axis=1, keepdims=True)
    intersection = size - jnp.cumsum(members, axis=1)
    union = size + jnp.cumsum(members[::-1], axis=1)
    steps = jnp.diff(1 - intersection / jnp.maximum(union, 1), axis=1, prepend=0)
    return _mean(jnp.dot(steps, errors[order], precision="highest"), size[:, 0] > 0)


def squared_error(
    features: Float[Array, "rows d"], targets: Float[Array, "rows d"], valid: Bool[Array, "rows"]
) -> Float[Array, ""]:
    return _mean(jnp.mean(jnp.square(features - targets), axis=-1), valid)
