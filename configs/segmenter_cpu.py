"""A small head on frozen DINOv2, for a laptop and CamVid. docs/rpl.md has its time and scores.

python -m pop3d_jax.train --config segmenter_cpu --data CAMVID --workdir runs/segmenter
"""

from ml_collections import ConfigDict

from pop3d_jax import presets


def get_config() -> ConfigDict:
    return presets.load(
        "segmenter",
        {
            "steps": 1_200,
            "group_size": 4,
            "validate_every": 600,
            "checkpoint_every": 300,
            "optimiser.learning_rate": 3e-3,
            "optimiser.warmup_steps": 30,
            "optimiser.weight_decay": 0.05,
            "label_stride": 7,
            "crops.scales": (1.0, 1.5),
            "data.validation_frames": 10,
            "data.cached_crops": 2,
            "model.backbone.name": "dinov2-small",
            "model.backbone.weights": "facebook/dinov2-small",
            "model.backbone.image_size": (350, 476),
            "model.backbone.frozen": True,
            "model.width": 64,
            "model.rates": (2, 4, 8),
            "model.most_pixels": 518 * 924,  # 16:9, at the height that DINOv2 was trained on.
            "model.rematerialise": False,
        },
    )
