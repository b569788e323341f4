"""`base` scaled down for a laptop and a few drives. docs/results.md has its times and scores.

python -m pop3d_jax.train --config cpu --data NUSCENES_MINI --workdir runs/cpu
"""

from ml_collections import ConfigDict

from pop3d_jax import presets


def get_config() -> ConfigDict:
    return presets.load(
        "base",
        {
            "epochs": 17.0,
            "min_steps": 100,
            "batch_size": 1,
            "validate_every": 500,
            "checkpoint_every": 200,
            "optimiser.learning_rate": 2e-3,
            "optimiser.warmup_steps": 30,
            "optimiser.weight_decay": 1.0,  # A few drives are soon learned by heart.
            "data.validation_frames": 4,
            "data.cache_backbone": True,
            "targets.occupancy_rows": 16_384,
            "model.rematerialise": False,
            "targets.language_rows": 4_096,
            "model.backbone.image_size": (336, 588),
            "model.backbone.frozen": True,
            "model.voxels_per_cell": (4, 4, 1),
            "model.depth.width": 64,
            "model.encoder.width": 96,
            "model.encoder.layers": 1,
            "model.encoder.heads": 4,
            "model.encoder.levels": 1,
            "model.encoder.top_anchors": 4,
            "model.encoder.side_anchors": 8,
            "model.encoder.image_points": 1,
            "model.encoder.plane_points": 2,
            "model.encoder.dropout": 0.0,
            "model.occupancy_head.hidden": 128,
            "model.language_head.hidden": 256,
        },
    )
