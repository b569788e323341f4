"""SESS for driving LiDAR and a GPU, with a tenth of the labels. It has not been trained here.

python -m pop3d_jax.train --config sess_nuscenes --data NUSCENES --workdir runs/sess
"""

from ml_collections import ConfigDict

from data_pipeline import classes
from pop3d_jax import presets


def get_config() -> ConfigDict:
    stage = {
        "optimiser.learning_rate": 2e-3,
        "optimiser.warmup_steps": 50,
        "optimiser.decay": "cosine",
        "optimiser.drops": (),
        "optimiser.weight_decay": 0.1,
        "optimiser.max_gradient_norm": 35.0,
        "perturbation.degrees": 0.0,  # A turn about the sensor changes nothing for this network.
        "perturbation.scaling": 0.1,
        "perturbation.drop": 0.2,
    }
    return presets.load(
        "sess_scannet",
        {
            **stage,
            **{f"pretraining.{key}": value for key, value in stage.items()},
            "steps": 100_000,
            "validate_every": 5_000,
            "checkpoint_every": 1_000,
            "labelled_scans": 4,
            "paste": True,
            "teacher.decay": 0.99,
            "teacher.focus": True,
            "teacher.weights.class": 100.0,
            "teacher.weights.objectness": 10.0,
            "detection.near": 0.8,
            "detection.far": 1.6,
            "detection.unit": 2.0,
            "detection.objectness": 1.0,
            "detection.classes": 0.2,
            "model.classes": tuple(classes.NAMES[index] for index in classes.BOXED),
            "model.cloud.points": 16_384,
            "model.cloud.reach": 50.0,
            "model.levels.centres": (4096, 2048, 512, 128),
            "model.levels.radii": (1.0, 2.5, 5.0, 10.0),
            "model.levels.neighbours": (32, 32, 16, 16),
            "model.proposals.centres": 1024,
            "model.proposals.radius": 2.0,
            "model.heading_bins": 12,
        },
    )
