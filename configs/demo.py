"""`cpu` scaled down for the simulated street. docs/results.md has its times and scores.

pop3d demo
"""

from ml_collections import ConfigDict

from pop3d_jax import presets


def get_config() -> ConfigDict:
    return presets.load(
        "cpu",
        {
            "epochs": 300 / 32,  # Tuned as 300 steps on 32 frames.
            "validate_every": 150,
            "checkpoint_every": 100,
            "teacher.image_size": (224, 448),
            "model.backbone.image_size": (168, 336),
        },
    )
