"""The `paper` network against outputs of the authors' code, on weights made by a stated rule."""

import json
import zlib

import jax
import numpy as np
import pytest
from PIL import Image

from pop3d_jax import pop3d
from pop3d_jax.backbones import fpn, pretrained, resnet
from pop3d_jax.pop3d import losses
from pop3d_jax.pop3d.network import Pop3D

LAYER = r"tpv_head.encoder.layers.\1."
RENAMES = (
    *resnet.RENAMES,
    *fpn.RENAMES,
    (r"^backbone.network", "img_backbone"),
    (r"^pyramid", "img_neck"),
    (r"^encoder.layers_(\d).", LAYER),
    (r"^encoder.queries_(\w+)", r"tpv_head.tpv_embedding_\1.weight"),
    (r"^encoder.(row|col)_embed", r"tpv_head.positional_encoding.\1_embed.weight"),
    (r"^encoder", "tpv_head"),
    (r"norm_(\d)", r"norms.\1"),
    ("feed_forward_0", "ffns.0.layers.0.0"),
    ("feed_forward_1", "ffns.0.layers.1"),
    (r"plane_attention(.pattern)?", "attentions.0"),
    (r"image_attention.output", "attentions.1.output"),
    (r"image_attention", "attentions.1.deformable_attention"),
    *((rf"pattern_{name}.(\w+)", rf"\1.{i}") for i, name in enumerate(("hw", "zh", "wz"))),
    (r"\.offsets", ".sampling_offsets"),
    (r"\.logits", ".attention_weights"),
    *(
        (f"^{head}_head.{ours}", f"tpv_aggregator.{theirs.format(suffix)}")
        for head, suffix in (("occupancy", ""), ("language", "_ft"))
        for ours, theirs in (
            ("expand_0", "decoder{}.0"),
            ("mix_0", "decoder{}.2"),
            ("output", "classifier{}"),
        )
    ),
)


def synthetic(entry):
    noise = np.random.RandomState(zlib.crc32(entry["key"].encode())).standard_normal(entry["shape"])
    return entry["mean"] + entry["std"] * noise


@pytest.mark.slow
def test_outputs_on_quarter_size_images(sample_data):
    folder = sample_data / "reference"
    published = np.load(folder / "small.npz")
    spec = pop3d.load_recipe("paper", {"model.backbone.image_size": (225, 400)}).model
    network = Pop3D(spec, 512)
    entries = json.loads((folder / "weights.json").read_text())["weights"]
    tensors = {entry["key"]: synthetic(entry) for entry in entries}
    tensors |= {"language_mean": np.zeros(512), "language_scale": np.ones(())}
    params = pretrained.fill(network.abstract_params(), tensors, RENAMES, source="the rule")

    files = [next(folder.glob(f"keyframe/*__{name}__*.jpg")) for name in published["cameras"]]
    images = np.array([Image.open(file) for file in files], np.float32)
    images = images.reshape(6, 225, 4, 400, 4, 3).mean(axis=(2, 4))
    rig = spec.rig(np.diag([1 / 400, 1 / 225, 1]) @ published["lidar2img"][:, :3])
    for plane, seen in zip(spec.planes, rig.seen, strict=True):
        mask = [np.isin(np.arange(plane.size), queries) for queries in seen]
        np.testing.assert_array_equal(mask, published[f"seen_{plane.name}"])

    outputs = jax.jit(network.apply)({"params": params}, images, rig, published["point_grid"])
    np.testing.assert_allclose(outputs.occupancy_logits, published["occupancy_logits"], atol=2e-4)
    np.testing.assert_allclose(outputs.language, published["point_language"], atol=2e-4)


@pytest.mark.parametrize(
    ("name", "loss"), [("ce", losses.cross_entropy), ("lovasz", losses.lovasz_softmax)]
)
def test_occupancy_losses(sample_data, name, loss):
    published = np.load(sample_data / "reference/losses.npz")
    occupied = published["train_target"].ravel() == 1
    logits, wanted = (published[key].reshape(-1, 2) for key in ("logits", f"{name}_grad"))
    value, gradient = jax.jit(jax.value_and_grad(loss))(logits, occupied, np.ones_like(occupied))
    assert value == pytest.approx(published[name], rel=1e-5)
    assert np.linalg.norm(gradient - wanted) < 2e-2 * np.linalg.norm(wanted)
