"""`sess_nuscenes` scaled down for a laptop and a few drives. docs/sess.md has its time and scores.

python -m pop3d_jax.train --config sess_cpu --data NUSCENES_MINI --workdir runs/sess
"""

from ml_collections import ConfigDict

from pop3d_jax import presets


def get_config() -> ConfigDict:
    return presets.load(
        "sess_nuscenes",
        {
            "steps": 4_000,
            "validate_every": 1_000,
            "checkpoint_every": 250,
            "pretraining.share": 0.5,
            "pretraining.labelled_scans": 2,
            "pretraining.optimiser.learning_rate": 7e-3,
            "optimiser.learning_rate": 7e-3,
            "labelled_scans": 2,
            "unlabelled_scans": 2,
            "data.labelled_share": 0.25,
            "data.validation_frames": 12,
            "model.cloud.points": 6144,
            "model.levels.centres": (1024, 512, 128),
            "model.levels.radii": (1.1, 2.75, 4.8),
            "model.levels.neighbours": (16, 16, 16),
            "model.levels.widths": ((32, 32), (64, 64), (64, 128)),
            "model.width": 96,
            "model.proposals.centres": 512,
            "model.proposals.neighbours": 8,
            "model.proposals.widths": (64, 64),
            "model.rematerialise": False,
        },
    )
