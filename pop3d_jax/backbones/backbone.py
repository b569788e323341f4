"""Any of the image networks behind one interface: RGB pixels in, feature maps out."""

import dataclasses
import re
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real
from pydantic import PositiveInt

from data_pipeline.errors import InputError
from pop3d_jax.backbones import dinov2, pretrained, resnet

IMAGENET_MEAN = np.array([123.675, 116.28, 103.53], np.float32)
IMAGENET_STD = np.array([58.395, 57.12, 57.375], np.float32)


@dataclasses.dataclass(frozen=True)
class BackboneSpec:
    """Attributes:
    name: The architecture.
    weights: A Hugging Face name, a folder or a file.
    image_size: The height and width that every image is resized to.
    frozen: Whether training leaves the whole backbone alone. A ResNet's stem, first stage and
        batch normalisation are never trained.
    deformable_stages: The ResNet stages, from 1 to 4, that use DCNv2.
    caffe: Whether the ResNet follows Caffe: unscaled BGR pixels, and strides on 1×1 layers.
    """

    name: Literal[
        "resnet18", "resnet50", "resnet101", "dinov2-small", "dinov2-base", "dinov2-large"
    ]
    weights: str
    image_size: tuple[PositiveInt, PositiveInt]
    frozen: bool = False
    deformable_stages: tuple[Literal[1, 2, 3, 4], ...] = ()
    caffe: bool = False

    def __post_init__(self) -> None:
        if not self.is_resnet and (self.deformable_stages or self.caffe):
            raise InputError(f"deformable_stages and caffe are for ResNets, not {self.name}.")

    @property
    def is_resnet(self) -> bool:
        return self.name.startswith("resnet")

    @property
    def padded_size(self) -> tuple[int, int]:
        """The image size after padding, below and to the right, to whole strides."""
        stride = 32 if self.is_resnet else dinov2.PATCH
        height, width = (pixels + -pixels % stride for pixels in self.image_size)
        return height, width

    def trains(self, path: str) -> bool:
        """Whether training changes the parameter at this dotted path within `Backbone`."""
        fixed = self.is_resnet and re.search(r"^network\.(conv1|layer1_)|bn\d?\.", path)
        return not (self.frozen or fixed)


class Backbone(nn.Module):
    spec: BackboneSpec

    @nn.compact
    def __call__(self, images: Real[Array, "batch h w 3"]) -> list[Float[Array, "batch _ _ _"]]:
        """Maps that cover the padded image, finest first, from RGB values of 0 to 255."""
        spec = self.spec
        x = images.astype(jnp.float32) - IMAGENET_MEAN
        x = x[..., ::-1] if spec.caffe else x / IMAGENET_STD
        below, right = np.subtract(spec.padded_size, spec.image_size)
        x = jnp.pad(x, ((0, 0), (0, below), (0, right), (0, 0)))
        if spec.is_resnet:
            depth = int(spec.name.removeprefix("resnet"))
            return resnet.ResNet(depth, spec.deformable_stages, spec.caffe, name="network")(x)[1:]
        return [dinov2.Dinov2(dinov2.SIZES[spec.name.removeprefix("dinov2-")], name="network")(x)]


def load_weights(spec: BackboneSpec) -> pretrained.Params:
    """The parameters of a `Backbone`, from `spec.weights`."""
    image = jax.ShapeDtypeStruct((1, *spec.image_size, 3), jnp.uint8)
    template = jax.eval_shape(Backbone(spec).init, jax.random.key(0), image)["params"]["network"]
    tensors = pretrained.Checkpoint.find(spec.weights).tensors()
    if not spec.is_resnet:
        renames = dinov2.RENAMES
    else:
        # A detector's checkpoint keeps its ResNet under some prefix.
        first_block = "layer1.0.conv1.weight"
        prefix = next((k.removesuffix(first_block) for k in tensors if k.endswith(first_block)), "")
        renames = (*resnet.RENAMES, ("^", prefix))
    # A plain ResNet has no offset layers, which then start at zero.
    network = pretrained.fill(template, tensors, renames, source=spec.weights, optional="_offset")
    return {"network": network}
