"""`rpl` for a laptop, on `segmenter_cpu` and a few COCO images. docs/rpl.md has its scores.

python -m pop3d_jax.train --config rpl_cpu --data CAMVID --workdir runs/rpl \\
    --config.segmenter=runs/segmenter --config.outliers=COCO
"""

from ml_collections import ConfigDict

from pop3d_jax import presets


def get_config() -> ConfigDict:
    return presets.load(
        "rpl",
        {
            "steps": 600,
            "group_size": 4,
            "validate_every": 300,
            "checkpoint_every": 300,
            "optimiser.learning_rate": 3e-4,
            "image_size": (350, 476),
            "label_stride": 7,
            "crops.scales": (1.0, 1.5),
            "crops.jitter": 0.25,
            "pasting.least_side": 0,
            "pasting.scales": (0.08, 0.125, 0.2, 0.3, 0.45),
            "pasting.count": 3,
            "pasting.jitter": 0.5,
            "data.validation_frames": 10,
            "data.cached_crops": 2,
        },
    )
