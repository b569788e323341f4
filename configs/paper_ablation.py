"""The setting of the paper's ablations: ResNet-50, half the resolution and scenes, 6 epochs.

    python -m pop3d_jax.train --config paper_ablation --data NUSCENES --workdir runs/ablation \
        --config.model.backbone.weights=PATH/moco_v2_800ep_pretrain.pth.tar

It has not been trained here. Its half of the scenes is every second one, not the authors' list.
"""

from ml_collections import ConfigDict

from pop3d_jax import presets


def get_config() -> ConfigDict:
    return presets.load(
        "paper",
        {
            "epochs": 6.0,
            "data.share_of_scenes": 0.5,
            "model.backbone.name": "resnet50",
            "model.backbone.weights": "moco_v2_800ep_pretrain.pth.tar",
            "model.backbone.image_size": (450, 800),
            "model.backbone.deformable_stages": (),
            "model.backbone.caffe": False,
        },
    )
