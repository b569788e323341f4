"""torch_oracle.py CASE FOLDER [ARGUMENT...]: writes what PyTorch computes to FOLDER/expected.npz.

The dense read-outs call the unchanged transformers modules: a patch's feature is what the last
attention layer gives when that patch is all it can attend to.
"""

import collections
import json
import string
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

TEXTS = ["a photo of a car.", "there is a traffic cone in the scene."]


def pixels(name, image, rows, cols, patch):
    settings = json.loads((Path(name) / "preprocessor_config.json").read_text())
    resized = np.array(image.resize((cols * patch, rows * patch), Image.Resampling.BICUBIC)) / 255
    normalised = (resized - settings["image_mean"]) / settings["image_std"]
    return torch.tensor(normalised, dtype=torch.float32).permute(2, 0, 1)[None]


def unit(x):
    return torch.nn.functional.normalize(x, dim=-1)


def dinov2(name, image, rows, cols):
    model = transformers.AutoModel.from_pretrained(name)
    return model(pixels(name, image, rows, cols, 14)).last_hidden_state[0, 1:]


def smoothing(guide):
    return torch.softmax(10 * unit(guide) @ unit(guide).T, dim=-1)


def siglip(folder, name, smoother):
    image = Image.open(folder / "image.png")
    model = transformers.AutoModel.from_pretrained(name)
    tiles = torch.cat(pixels(name, image, 28, 28, 16).split(224, dim=2))
    tiles = torch.cat(tiles.split(224, dim=3))  # Ordered by column, then row.
    hidden = model.vision_model(tiles).last_hidden_state.reshape(2, 2, 14, 14, -1)
    hidden = hidden.permute(1, 2, 0, 3, 4).reshape(28 * 28, -1)
    guide = dinov2(smoother, image, 28, 28)
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        TEXTS, padding="max_length", max_length=64, return_tensors="pt"
    ).input_ids
    return {
        "plain": unit(model.vision_model.head(hidden[:, None])),
        # The value projection is affine, so averaging before it is the same as after it.
        "smoothed": unit(model.vision_model.head((smoothing(guide) @ hidden)[:, None])),
        "dinov2": guide,
        "text": unit(model.text_model(ids).pooler_output),
    }


def clip(folder, smoother):
    """Also writes the random checkpoint, as pytorch_model.bin."""
    image = Image.open(folder / "image.png")
    letters = [*string.ascii_lowercase, "."]
    tokens = [*letters, *(f"{x}</w>" for x in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({t: i for i, t in enumerate(tokens)}, merges=[])
    tower = {"intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.CLIPConfig(
        text_config=tower | {"hidden_size": 24, "vocab_size": len(tokens), "eos_token_id": 2},
        vision_config=tower | {"hidden_size": 32, "image_size": 64, "patch_size": 16},
        projection_dim=20,
    )
    model = transformers.CLIPModel(config).eval()
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    statistics = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
    (folder / "preprocessor_config.json").write_text(json.dumps(statistics))

    vision, last = model.vision_model, model.vision_model.encoder.layers[-1]
    inputs = []
    last.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    vision(pixels(folder, image, 3, 7, 16), interpolate_pos_encoding=True)
    alone = inputs[0][0, 1:, None]
    mixed = alone + last.self_attn(last.layer_norm1(alone))[0]
    mixed = smoothing(dinov2(smoother, image, 3, 7)) @ mixed[:, 0]

    def project(x):
        return unit(model.visual_projection(vision.post_layernorm(x)))

    text = model.text_model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).pooler_output
    return {
        "plain": project(last(alone, None)[:, 0]),
        "smoothed": project(mixed + last.mlp(last.layer_norm2(mixed))),
        "text": unit(model.text_projection(text)),
    }


def files(folder):
    """State dicts in both of PyTorch's formats, with views and several types."""
    matrix = torch.randn(4, 6)
    tensors = {
        "matrix": matrix,
        "view": matrix[1:, ::2].T,
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "half": torch.randn(5).half(),
        "bfloat": torch.randn(5).bfloat16(),
        "count": torch.tensor(7),
    }
    torch.save(tensors, folder / "zip.pth")
    wrapped = {
        "epoch": 3,
        "best": np.float64(0.5),
        "ious": np.ones((2, 3)).T,
        "state_dict": tensors,
    }
    torch.save(
        (torch.arange(8.0).reshape(2, 4).half(), torch.tensor([17, 0, 30, 2])), folder / "text.pth"
    )
    torch.save(wrapped, folder / "stream.pth", _use_new_zipfile_serialization=False)
    return {name: tensor.double() for name, tensor in tensors.items()}


def training_checkpoint(folder):
    """Saves weights.safetensors as a distributed training script would."""
    tensors = load_file(folder / "weights.safetensors")
    optimiser = torch.optim.AdamW([weight := torch.nn.Parameter(torch.ones(2))])
    weight.grad = torch.ones(2)
    optimiser.step()
    state = collections.OrderedDict((f"module.{key}", value) for key, value in tensors.items())
    state._metadata = {"": {"version": 1}}
    saved = {"state_dict": state, "optimizer": optimiser.state_dict(), "best": np.float64(16.6)}
    torch.save(saved | {"epoch": 12, "global_iter": 42_192}, folder / "weights.pth")
    return {}


def maskclip_plus(folder):
    """A random MaskCLIP+ in mmsegmentation's layout, and its features at every pixel."""
    nn, f = torch.nn, torch.nn.functional

    def conv(before, after, size, stride=1, dilation=1):
        return nn.Conv2d(before, after, size, stride, dilation * (size // 2), dilation, bias=False)

    class Bottleneck(nn.Module):
        def __init__(self, before, width, stride, dilation):
            super().__init__()
            self.conv1, self.bn1 = conv(before, width, 1), nn.BatchNorm2d(width)
            self.conv2, self.bn2 = conv(width, width, 3, stride, dilation), nn.BatchNorm2d(width)
            self.conv3, self.bn3 = conv(width, 4 * width, 1), nn.BatchNorm2d(4 * width)
            shortcut = conv(before, 4 * width, 1, stride), nn.BatchNorm2d(4 * width)
            self.downsample = nn.Sequential(*shortcut if before != 4 * width else ())

        def forward(self, x):
            y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
            return (self.bn3(self.conv3(y)) + self.downsample(x)).relu()

    def named(**layers):
        return nn.Sequential(collections.OrderedDict(layers))

    stem = [
        layer
        for before, after, stride in ((3, 32, 2), (32, 32, 1), (32, 64, 1))
        for layer in (conv(before, after, 3, stride), nn.BatchNorm2d(after), nn.ReLU())
    ]
    stages = {}
    plan = (
        (64, 64, 3, 1, 1, 1),
        (256, 128, 4, 2, 1, 1),
        (512, 256, 6, 1, 1, 2),
        (1024, 512, 3, 1, 2, 4),
    )
    for number, (before, width, count, stride, first, later) in enumerate(plan, start=1):
        rest = (Bottleneck(4 * width, width, 1, later) for _ in range(count - 1))
        stages[f"layer{number}"] = nn.Sequential(Bottleneck(before, width, stride, first), *rest)
    backbone = named(stem=nn.Sequential(*stem), pool=nn.MaxPool2d(3, 2, 1), **stages)
    branches = nn.ModuleList(
        named(conv=conv(2048, 512, 3, dilation=d), bn=nn.BatchNorm2d(512), relu=nn.ReLU())
        for d in (6, 12, 18, 24)
    )
    head = named(decode_module=named(aspp_modules=branches), clip=nn.Linear(2, 2))
    model = named(backbone=backbone, decode_head=head).eval()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            (
                layer.weight.uniform_(1, 2),
                layer.bias.normal_(0, 0.1),
                layer.running_var.uniform_(0.5, 1),
            )
    torch.save({"meta": {"CLASSES": ("a",)}, "state_dict": model.state_dict()}, folder / "plus.pth")

    image = Image.open(folder / "image.png")
    resized = np.array(image.resize((228, 60), Image.Resampling.BILINEAR))
    x = (resized - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]
    x = backbone(torch.tensor(x, dtype=torch.float32).permute(2, 0, 1)[None])
    maps = sum(branch(x) for branch in branches)
    pixels = f.interpolate(
        f.interpolate(maps, (60, 228), mode="bilinear"), (45, 200), mode="bilinear"
    )
    return {"maps": maps.permute(0, 2, 3, 1), "pixels": pixels[0].permute(1, 2, 0)}


def resnet(folder, name):
    """The last stage of a timm checkpoint, computed with PyTorch's functional operations."""
    f, weights = torch.nn.functional, load_file(Path(name) / "model.safetensors")

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = f.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        fields = ("running_mean", "running_var", "weight", "bias")
        return f.batch_norm(x, *(weights[f"{norm}.{field}"] for field in fields))

    image = np.array(Image.open(folder / "image.png")) / 255
    image = (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = torch.tensor(image, dtype=torch.float32).permute(2, 0, 1)[None]
    x = f.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({key.rsplit(".", 2)[0] for key in weights if ".conv1." in key}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = (1, stride, 1) if f"{block}.conv3.weight" in weights else (stride, 1)
        y = x
        for n, step in enumerate(strides, start=1):
            y = layer(y if n == 1 else y.relu(), f"{block}.conv{n}", f"{block}.bn{n}", step)
        if f"{block}.downsample.0.weight" in weights:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return {"stage4": x.permute(0, 2, 3, 1)}


def deeplab(folder):
    """NVIDIA's DeepLabV3+ with WideResNet-38. Each layer draws its weights as it is reached."""
    f, weights = torch.nn.functional, {}

    def conv(x, name, width, size=1, stride=1, dilation=1):
        kernel = torch.randn(width, x.shape[1], size, size) / (x.shape[1] * size**2) ** 0.5
        weights[f"{name}.weight"] = kernel
        return f.conv2d(x, kernel, None, stride, dilation * (size // 2), dilation)

    def activate(x, name):
        fields = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        own = {key: usual + 0.1 * torch.randn(x.shape[1]) for key, usual in fields.items()}
        weights.update({f"{name}.{key}": value for key, value in own.items()})
        weights[f"{name}.num_batches_tracked"] = torch.tensor(1)
        return f.batch_norm(x, *own.values()).relu()

    def block(x, name, widths, stride=1, dilation=1):
        y = activate(x, f"{name}.bn1.0")
        if x.shape[1] != widths[-1]:
            x = conv(y, f"{name}.proj_conv", widths[-1], 1, stride)
        outer = (3, stride, dilation) if len(widths) == 2 else ()
        y = activate(conv(y, f"{name}.convs.conv1", widths[0], *outer), f"{name}.convs.bn2.0")
        y = conv(y, f"{name}.convs.conv2", widths[1], 3, 1, dilation)
        if len(widths) == 3:
            y = conv(activate(y, f"{name}.convs.bn3.0"), f"{name}.convs.conv3", widths[2])
        return x + y

    def enlarge(x, like):
        return f.interpolate(x, like.shape[2:], mode="bilinear", align_corners=True)

    image = np.array(Image.open(folder / "image.png").crop((100, 80, 211, 133))) / 255
    image = (image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    image = torch.tensor(image, dtype=torch.float32).permute(2, 0, 1)[None]
    x = f.max_pool2d(conv(image, "mod1.conv1", 64, 3), 3, 2, 1)
    for n in (1, 2, 3):
        x = low = block(x, f"mod2.block{n}", (128, 128))
    x = f.max_pool2d(x, 3, 2, 1)
    for n in (1, 2, 3):
        x = block(x, f"mod3.block{n}", (256, 256))
    for n in range(1, 7):
        x = block(x, f"mod4.block{n}", (512, 512), stride=2 if n == 1 else 1)
    for n in (1, 2, 3):
        x = block(x, f"mod5.block{n}", (512, 1024), dilation=2)
    x = block(x, "mod6.block1", (512, 1024, 2048), dilation=4)
    x = block(x, "mod7.block1", (1024, 2048, 4096), dilation=4)

    pooled = activate(conv(x.mean((2, 3), keepdim=True), "aspp.img_conv.0", 256), "aspp.img_conv.1")
    branches = [enlarge(pooled, x)]
    for n, (size, rate) in enumerate([(1, 1), (3, 12), (3, 24), (3, 36)]):
        y = conv(x, f"aspp.features.{n}.0", 256, size, dilation=rate)
        branches.append(activate(y, f"aspp.features.{n}.1"))
    context = enlarge(conv(torch.cat(branches, 1), "bot_aspp", 256), low)
    x = torch.cat([conv(low, "bot_fine", 48), context], 1)
    for n in (0, 3):
        x = activate(conv(x, f"final.{n}", 256, 3), f"final.{n + 1}")
    logits = enlarge(conv(x, "final.6", 19), image)
    state = {f"module.{key}": value for key, value in weights.items()}
    torch.save({"state_dict": state, "mean_iu": np.float64(0.8)}, folder / "best.pth")

    bell = torch.exp(-(torch.arange(-3, 4) ** 2) / 2)
    energy = f.pad(-logits.logsumexp(1, keepdim=True), (3,) * 4, mode="reflect")
    energy = f.conv2d(energy, torch.outer(bell, bell)[None, None] / bell.sum() ** 2)
    return {"energy": energy[0, 0], "labels": logits.argmax(1)[0]}


if __name__ == "__main__":
    case, folder, *arguments = sys.argv[1:]
    torch.manual_seed(0)
    with torch.no_grad():
        results = globals()[case](Path(folder), *arguments)
    arrays = {name: tensor.detach().numpy() for name, tensor in results.items()}
    np.savez(Path(folder) / "expected.npz", texts=TEXTS, **arrays)
