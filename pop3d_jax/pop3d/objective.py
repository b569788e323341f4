"""The training loss of one example."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pop3d_jax import sharding
from pop3d_jax.backbones.pretrained import Params
from pop3d_jax.ops.means import mean_where
from pop3d_jax.pop3d import distortion, losses
from pop3d_jax.pop3d.network import Pop3D
from pop3d_jax.pop3d.recipe import Recipe
from pop3d_jax.training.step import Metrics


def loss(
    recipe: Recipe, network: Pop3D, params: Params, example: Any, key: Array
) -> tuple[Float[Array, ""], Metrics]:
    """`example` is an `examples.Example` on the device."""
    image_key, dropout_key = jax.random.split(key)
    inputs = example.inputs
    if recipe.augmentation.distort_images:
        inputs = inputs._replace(cameras=distortion.distort(image_key, inputs.cameras))

    with network.running(params, dropout_key) as model:
        scene = model.encode(inputs, train=True)

        # Each head runs only where it has a target.
        def occupancy(voxels: Int[Array, "rows"]) -> Float[Array, "rows classes"]:
            return model.occupancy(model.voxel_features(scene, voxels))

        def errors(points: Float[Array, "rows 3"], targets: Array) -> Float[Array, "rows"]:
            language = model.language(model.point_features(scene, points))
            return jnp.mean(jnp.square((language - targets) / model.language_scale), axis=-1)

        logits = sharding.split(occupancy, example.voxels)
        labels, observed = example.labels.astype(jnp.int32), example.voxels >= 0
        terms = {
            "cross_entropy": losses.cross_entropy(logits, labels, observed),
            "lovasz": losses.lovasz_softmax(logits, labels, observed),
        }
        if scene.depths:
            returns = model.sight(scene, example.returns)
            terms["depth"] = mean_where(-jnp.log(scene.depths.at(returns)[0] + 1e-4), returns.seen)
        total = jnp.sum(jnp.stack([*terms.values()]))
        if recipe.model.language_head is None:
            return total, terms
        squared = sharding.split(errors, example.points, example.features)
        if recipe.targets.favour_rare:
            squared *= losses.rarity(example.features - model.language_mean, example.paired)
        terms["language"] = mean_where(squared, example.paired)
        return total + recipe.targets.language_weight * terms["language"], terms
