"""The supervised baseline: TPVFormer (Huang et al. 2023), taught 16 classes by lidarseg.

    python -m pop3d_jax.train --config tpvformer --data NUSCENES --workdir runs/tpvformer \
        --config.model.backbone.weights=PATH/r101_dcn_fcos3d_pretrain.pth

It has not been trained here. It has no teacher, and answers only to the names of its classes.
"""

from ml_collections import ConfigDict

from pop3d_jax import presets


def get_config() -> ConfigDict:
    return presets.load("paper", {"epochs": 24.0, "model.language_head": None})
