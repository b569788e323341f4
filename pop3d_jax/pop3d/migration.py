"""Brings what earlier releases stored about a POP-3D model up to date.

Its occupancy and its features stay as they were.
"""

from typing import Any

import jax
import numpy as np
from flax import traverse_util

from pop3d_jax.backbones.pretrained import Params
from pop3d_jax.training import checkpoints

# The layers that format version 1 lacks. Each changes nothing while its parameters are zeros.
ADDED_LAYERS = frozenset(
    {"feet", "ground", "yielding", "surface_evidence", "pixel_language", "surface_gate"}
)
_RANDOM_AT_FIRST = ("surface_gate", "mix", "kernel"), ("yielding", "cells", "kernel")
_FIRST_BACKGROUND = "road sidewalk grass tree building sky fence wall pole"


def description(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """The description of a run.json or model.json of that format version, in the present one."""
    return _from_version_1(stored) if version < 2 else stored


def as_stored(params: Params) -> Params:
    """Without the zeros that a migration filled in, so that a model keeps its fingerprint."""
    older = checkpoints.without(params, ADDED_LAYERS)
    kept = {path for path, _ in jax.tree.leaves_with_path(older)}
    added = (leaf for path, leaf in jax.tree.leaves_with_path(params) if path not in kept)
    return params if any(map(np.any, added)) else older


def to_fine_tune(params: Params) -> Params:
    """Without the added layers if they began as zeros, from which hidden units never learn."""
    hidden = [
        v for k, v in traverse_util.flatten_dict(params).items() if k[-3:] in _RANDOM_AT_FIRST
    ]
    return params if all(map(np.any, hidden)) else checkpoints.without(params, ADDED_LAYERS)


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    recipe = stored["recipe"]
    # Every image was stretched to `image_size`, and `steps` was always given.
    recipe["model"]["keep_aspect"] = recipe["teacher"]["keep_aspect"] = False
    recipe |= {"epochs": None, "min_steps": 1}
    recipe["targets"]["by_object"], recipe["optimiser"]["undecayed"] = False, []
    if depth := recipe["model"]["depth"]:
        depth["align"] = depth["end_rays"] = False
    # The default rivals give way to the vocabulary. Any others were the user's choice.
    queries = recipe["queries"]
    if queries["score"] == "background" and queries["background"] == _FIRST_BACKGROUND.split():
        queries["background"] = []
    return stored
