"""The cost of a recipe's training step, without data or weights."""

import functools
import logging
from pathlib import Path

import numpy as np

from data_pipeline.sources.street import sensors
from pop3d_jax.backbones import cache
from pop3d_jax.pop3d import objective
from pop3d_jax.pop3d.examples import Example
from pop3d_jax.pop3d.network import Inputs, Pop3D
from pop3d_jax.pop3d.recipe import Recipe
from pop3d_jax.teachers import image_teacher
from pop3d_jax.training import cost

log = logging.getLogger(__name__)


def dry_run(recipe: Recipe) -> cost.Cost:
    """Compiles the step for `recipe.mesh`, on a rig like that of nuScenes."""
    cost.provide_devices(recipe.mesh)
    name = recipe.teacher.name
    features = 512 if "clip" in name.lower() else 768  # To know, we would have to download it.
    features = image_teacher(recipe.teacher).features if Path(name).is_dir() else features
    log.info("Assuming six cameras, and teacher features of %d numbers.", features)
    network = Pop3D(recipe.model, features)
    params = network.abstract_params()
    loss = functools.partial(objective.loss, recipe, network)
    return cost.estimate(loss, network.trains, params, nominal_example(recipe, features), recipe)


def nominal_example(recipe: Recipe, features: int) -> Example:
    """Zeros, in the shapes of a real example."""
    spec, voxels, rows = recipe.model, recipe.occupancy_rows, recipe.targets.language_rows
    cameras = sensors.image_from_ego()
    ego_from_grid = sensors.EGO_FROM_LIDAR if spec.grid.frame == "lidar" else np.eye(4)
    images = cache.blank(spec.backbone, len(cameras), cached=recipe.data.cache_backbone)
    return Example(
        inputs=Inputs(images, spec.rig(cameras @ ego_from_grid), spec.no_matches(len(cameras))),
        voxels=np.zeros(voxels, np.int32),
        labels=np.zeros(voxels, np.uint8),
        returns=np.zeros((recipe.depth_rows, 3), np.float32),
        points=np.zeros((rows, 3), np.float32),
        features=np.zeros((rows, features), np.float32),
        paired=np.zeros(rows, bool),
    )
