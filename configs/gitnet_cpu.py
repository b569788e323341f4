"""`gitnet` scaled down for a laptop and a few drives. docs/gitnet.md has its times and scores.

python -m pop3d_jax.train --config gitnet_cpu --data NUSCENES_MINI --workdir runs/gitnet
"""

from ml_collections import ConfigDict

from pop3d_jax import presets


def get_config() -> ConfigDict:
    return presets.load(
        "gitnet",
        {
            "steps": 1_500,
            "batch_size": 1,
            "group_size": 4,
            "validate_every": 750,
            "checkpoint_every": 250,
            "optimiser.learning_rate": 2e-3,
            "optimiser.warmup_steps": 30,
            "optimiser.weight_decay": 0.05,
            "data.train_split": "train",
            "data.val_split": "val",
            "data.validation_frames": 2,
            "data.cache_backbone": True,
            "model.backbone.name": "dinov2-small",
            "model.backbone.weights": "facebook/dinov2-small",
            "model.backbone.image_size": (336, 588),
            "model.backbone.frozen": True,
            "model.pyramid_width": 64,
            "model.band_edges": (9.5,),
            "model.rays.width": 48,
            "model.rays.heads": 2,
            "model.rays.hidden": 96,
            "model.rays.encoder_layers": 1,
            "model.rays.decoder_layers": 1,
            "model.head_width": 16,
            "model.rematerialise": False,
        },
    )
