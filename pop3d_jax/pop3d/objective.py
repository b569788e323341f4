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
    model = network.bind({"params": params}, rngs={"dropout": dropout_key})

    if example.maps:
        maps = [level.astype(jnp.float32) for level in example.maps]
    elif recipe.augmentation.distort_images:
        maps = model.backbone_maps(distortion.distort(image_key, example.images))
    else:
        maps = model.backbone_maps(example.images)
    scene = model.encode(maps, example.rig, train=True)

    # Each head runs only where it has a target.
    logits = model.occupancy(model.voxel_features(scene, example.voxels))
    language = model.language(model.point_features(scene, example.points))

    observed = example.voxels >= 0
    terms = {
        "cross_entropy": losses.cross_entropy(logits, example.occupied, observed),
        "lovasz": losses.lovasz_softmax(logits, example.occupied, observed),
        "language": losses.squared_error(language, example.features, example.paired)
        / model.language_scale**2,
    }
    weight = recipe.targets.language_weight
    return terms["cross_entropy"] + terms["lovasz"] + weight * terms["language"], terms
