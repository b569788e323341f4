"""Stereo from the vehicle's own motion: a plane sweep (Collins 1996) against earlier frames.

Nothing here is trained, so training takes each frame's result from the prepared data.
"""

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epy
from jaxtyping import Array, Float, Int8, Real

from data_pipeline import history, records
from data_pipeline.errors import InputError
from data_pipeline.frame import Frame
from pop3d_jax import sharding
from pop3d_jax.backbones import backbone, resnet
from pop3d_jax.backbones.backbone import BackboneSpec
from pop3d_jax.backbones.pretrained import Params, checksum
from pop3d_jax.ops import projection
from pop3d_jax.ops.projection import Projections
from pop3d_jax.pop3d.depth import BINS

with epy.lazy_imports():
    import tensorflow_datasets as tfds

log = logging.getLogger(__name__)

# How much better than usual a cell's ray matches at each depth, in 127ths of a cosine.
Matches: TypeAlias = Int8[Array | np.ndarray, "cameras rows cols bins"]
Descriptors: TypeAlias = Float[Array, "cameras h w 64"]

_RAYS = 3  # Along each side of a cell.


class Matcher(nn.Module):
    """Describes the texture around every fourth pixel. DINOv2's patches match far less sharply."""

    @nn.compact
    def __call__(self, images: Float[Array, "cameras h w 3"]) -> Descriptors:
        (x,) = resnet.ResNet(18, stages=1, name="network")(images)
        x -= x.mean(axis=(1, 2), keepdims=True)
        return x * jax.lax.rsqrt(jnp.sum(x**2, axis=-1, keepdims=True) + 1)


def load_weights(weights: str) -> Params:
    whole = backbone.load_weights(BackboneSpec("resnet18", weights, (32, 32)))["network"]
    return {"network": {name: whole[name] for name in ("conv1", "bn1", "layer1_0", "layer1_1")}}


@functools.partial(jax.jit, static_argnums=0)
def describe(spec: BackboneSpec, params: Params, images: Real[Array, "n h w 3"]) -> Descriptors:
    run: Any = functools.partial(Matcher().apply, {"params": params})
    return jax.lax.map(run, spec.normalise(images, caffe=False)[:, None])[:, 0]


@functools.partial(jax.jit, static_argnums=0)
def sweep(
    size: tuple[int, int],
    present: Descriptors,
    image_from_points: Projections,
    earlier: Descriptors,
    earlier_image_from_points: Projections,
) -> Float[Array, "cameras rows cols bins"]:
    """Each cosine less the mean along its ray, and 0 where no earlier camera saw the point."""
    cameras, (rows, cols) = len(present), size
    rays = cameras, rows * _RAYS, cols * _RAYS
    present = jax.image.resize(present, (*rays, present.shape[-1]), "linear", antialias=False)
    origins, directions = projection.rays(image_from_points, *rays[1:])
    directions *= projection.focal_lengths(image_from_points)[:, None, None, None]

    def at_depth(depth: Float[Array, ""]) -> Float[Array, "2 cameras rows cols"]:
        points = projection.sight(earlier_image_from_points, origins + depth * directions)
        cosines = jnp.sum(present * points.read(earlier), axis=-1)
        both = jnp.stack([cosines, points.seen])
        return both.reshape(2, cameras, rows, _RAYS, cols, _RAYS).mean(axis=(3, 5))

    cosines, seen = jnp.moveaxis(jax.lax.map(at_depth, BINS), 0, -1)
    usual = cosines.sum(axis=-1, keepdims=True) / jnp.maximum(
        seen.sum(axis=-1, keepdims=True), 1e-3
    )
    return cosines - seen * usual


def match(
    spec: BackboneSpec,
    params: Params,
    images: Real[Array | np.ndarray, "cameras h w 3"],
    image_from_points: Projections,
    earlier: Iterable[tuple[Real[Array | np.ndarray, "_ h w 3"], Projections]],
) -> Matches:
    """Sums the sweeps against `earlier` images. All projections are onto unpadded images."""
    own = functools.cache(lambda: describe(spec, params, images))
    total = jnp.zeros((len(images), *spec.finest_size, len(BINS)))
    for others, other_from_points in earlier:
        present = own(), spec.onto_padded(jnp.asarray(image_from_points))
        other = describe(spec, params, others), spec.onto_padded(jnp.asarray(other_from_points))
        total += sweep(spec.finest_size, *present, *other) / len(history.AGES_US)
    return jnp.round(127 * jnp.clip(total, -1, 1)).astype(jnp.int8)


def match_frame(
    spec: BackboneSpec, params: Params, frame: Frame, images: Real[np.ndarray, "cameras h w 3"]
) -> Matches:
    """`images` are the frame's own, resized."""

    def earlier() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for other in frame.earlier:
            try:
                yield spec.resize(other.read_images()), history.image_from_present(other, frame)
            except InputError as error:
                log.warning("Frame %s does without the earlier %s. %s", frame.id, other.id, error)

    return match(spec, params, images, frame.image_from_ego, earlier())


class MatchCache(records.Builder[Frame]):
    name = "matches"

    def __init__(self, spec: BackboneSpec, params: Params) -> None:
        self._spec, self._replicas = spec, sharding.on_each_device(params)
        self.settings = {
            "weights": f"{checksum(params):08x}",
            **{key: getattr(spec, key) for key in ("image_size", "resampling", "finest_size")},
        }
        tensor = records.tensor(np.int8, None, *spec.finest_size, len(BINS))
        self.features = tfds.features.FeaturesDict({"matches": tensor})

    def key(self, item: Frame) -> str:
        return history.fingerprint(item)

    def examples(self, items: Sequence[Frame]) -> Iterator[records.Example]:
        def work(params: Params, frame: Frame) -> Matches:
            return match_frame(self._spec, params, frame, self._spec.resize(frame.read_images()))

        for matches in sharding.share_out(work, self._replicas, items):
            yield {"matches": np.asarray(matches)}
