"""SESS as published, on SUN RGB-D with a tenth of its labels. It has been fitted to one frame only.

python -m pop3d_jax.train --config sess_sunrgbd --data SUNRGBD --workdir runs/sess
"""

from ml_collections import ConfigDict

from data_pipeline.sources.scans import SUNRGBD_CLASSES
from pop3d_jax import presets


def get_config() -> ConfigDict:
    return presets.load(
        "sess_scannet",
        {
            "steps": 43_560,
            "validate_every": 4_000,
            "pretraining.perturbation.degrees": 30.0,
            "pretraining.perturbation.scaling": 0.15,
            "perturbation.degrees": 30.0,
            "model.classes": tuple(SUNRGBD_CLASSES.values()),
            "model.heading_bins": 12,
        },
    )
