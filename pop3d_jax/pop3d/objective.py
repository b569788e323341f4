"""The training loss of one example."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pop3d_jax.backbones.pretrained import Params
from pop3d_jax.pop3d import distortion, losses
from pop3d_jax.pop3d.network import Pop3D
from pop3d_jax.pop3d.recipe import Recipe
from pop3d_jax.training.step import Metrics


def loss(
    recipe: Recipe, network: Pop3D, params: Params, example: Any, key: Array
) -> tuple[Float[Array, ""], Metrics]:
    """`example` is an `examples.Example` on the device."""
    image_key, dropout_key = jax.random.split(key)
    with network.running(params, dropout_key) as model:
        if example.maps:
            maps = example.maps
        elif recipe.augmentation.distort_images:
            maps = model.backbone_maps(distortion.distort(image_key, example.images))
        else:
            maps = model.backbone_maps(example.images)
        scene = model.encode(maps, example.rig, train=True)

        # Each head runs only where it has a target.
        logits = model.occupancy(model.voxel_features(scene, example.voxels))
        labels, observed = example.labels.astype(jnp.int32), example.voxels >= 0
        terms = {
            "cross_entropy": losses.cross_entropy(logits, labels, observed),
            "lovasz": losses.lovasz_softmax(logits, labels, observed),
        }
        total = terms["cross_entropy"] + terms["lovasz"]
        if recipe.model.language_head is None:
            return total, terms
        language = model.language(model.point_features(scene, example.points))
        error = losses.squared_error(language, example.features, example.paired)
        terms["language"] = error / model.language_scale**2
        return total + recipe.targets.language_weight * terms["language"], terms
