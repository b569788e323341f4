"""For each cell of each image, a distribution over how far away the first surface is."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveInt

from pop3d_jax.backbones.fpn import FeaturePyramid
from pop3d_jax.ops import projection
from pop3d_jax.ops.convolution import convolve
from pop3d_jax.ops.projection import Projections, Sightings

# Depths are in focal lengths, so that how large a thing looks decides its bin on any camera.
BINS = np.geomspace(1.5, 90, 64, dtype=np.float32)
_STEP = float(np.log(BINS[1] / BINS[0]))

# Heights that a cell can favour, and how widely: the road at 0 fixes a depth that no look could.
_HEIGHTS = (-1, 0.5), (0, 0.15), (0.3, 0.25), (1, 0.5), (2, 0.8), (4, 1.5)


@dataclasses.dataclass(frozen=True)
class DepthSpec:
    """Attributes:
    width: Channels of the depth head.
    matcher: The weights of a ResNet-18, whose first stage compares the images with those of
        earlier frames; or "" to use no earlier frame.
    """

    width: PositiveInt
    matcher: str


class Depths(NamedTuple):
    bins: Float[Array, "cameras bins rows cols 2"]  # Each one's probability, and that of nearer.
    focal_lengths: Float[Array, "cameras"]

    @classmethod
    def of(cls, logits: Float[Array, "cameras rows cols bins"], cameras: Projections) -> "Depths":
        own = jnp.moveaxis(jax.nn.softmax(logits), -1, 1)
        nearer = jnp.cumsum(own, axis=1) - own / 2
        return cls(jnp.stack([own, nearer], axis=-1), projection.focal_lengths(cameras))

    def at(self, points: Sightings) -> tuple[Float[Array, "*points"], Float[Array, "*points"]]:
        """The probabilities that the surface is in each point's bin, and in front of the point."""
        nearest = BINS[0] * jnp.maximum(self.focal_lengths, 1e-6)[points.camera]
        place = jnp.clip(jnp.log(points.depth / nearest) / _STEP, 0, len(BINS) - 1.001)
        layers = jax.lax.collapse(self.bins, 0, 2)  # Each is read like a camera of its own.
        layer = points.camera * len(BINS) + place.astype(int)
        near, far = (points._replace(camera=layer + step).read(layers) for step in (0, 1))
        both = near + place[..., None] % 1 * (far - near)
        return both[..., 0], both[..., 1]

    @jax.jit
    def medians(self, cameras: Projections) -> Float[Array, "cameras rows cols 3"]:
        """The point on each cell's ray that the surface is as likely before as behind."""
        nearer = jnp.moveaxis(self.bins[..., 1], 1, -1)
        depth = jnp.vectorize(lambda own: jnp.interp(0.5, own, BINS), signature="(b)->()")(nearer)
        origins, directions = projection.rays(cameras, *depth.shape[1:])
        return origins + (depth * self.focal_lengths[:, None, None])[..., None] * directions

    def evidence(self, points: Sightings) -> Float[Array, "*points 4"]:
        """What the depths say about points, in numbers of about unit size."""
        own, nearer = self.at(points)
        per_metre = own / (points.depth * _STEP)
        # A ray that comes this far ends here at this rate, which is what LiDAR rays teach.
        hazard = per_metre / (1.02 - nearer)
        logs = jnp.log(per_metre + 3e-3) / 2 + 2, jnp.log(hazard + 3e-3) / 2 + 1
        return jnp.stack([*logs, 2 * nearer - 1, jnp.ones_like(own)], -1) * points.seen[..., None]


class DepthHead(nn.Module):
    """Sums three votes: how a cell looks, which height suits it, and where earlier images match."""

    width: int

    @nn.compact
    def __call__(
        self,
        maps: Sequence[Float[Array, "cameras _ _ _"]],
        image_from_grid: Projections,
        matches: Float[Array, "cameras rows cols bins"] | None,
    ) -> Float[Array, "cameras rows cols bins"]:
        """Logits, at the size of the finest map."""
        (x,) = FeaturePyramid(self.width, 1, name="pyramid")(maps)
        origins, directions = projection.rays(image_from_grid, *x.shape[1:3])
        slope = directions[..., 2:] * projection.focal_lengths(image_from_grid)[:, None, None, None]
        tilt = jnp.concatenate([3 * slope, jnp.log(jnp.maximum(-slope, 0.02)) + 2], axis=-1)
        x += nn.Dense(self.width, name="tilt")(tilt.astype(x.dtype))
        mix = nn.Conv(self.width, (3, 3), padding=1, conv_general_dilated=convolve, name="mix")
        x += mix(nn.gelu(nn.LayerNorm(name="norm_0")(x)))
        x = nn.gelu(nn.LayerNorm(name="norm_1")(x))

        def vote(outputs: int, name: str) -> Array:
            return nn.Dense(outputs, kernel_init=nn.initializers.zeros, name=name)(x).astype("f4")

        logits, heights = vote(len(BINS), "looks"), origins[..., 2:] + slope * BINS
        weights = 3 * vote(len(_HEIGHTS), "heights")
        for index, (centre, spread) in enumerate(_HEIGHTS):
            logits += weights[..., index, None] / (1 + ((heights - centre) / spread) ** 2)
        if matches is None:
            return logits
        trust = 16 * nn.softplus(vote(2, "trust"))
        pooled = _pool_alike(matches, nn.Dense(16, name="kinds")(x).astype("f4"))
        return logits + trust[..., :1] * matches + trust[..., 1:] * pooled


def _pool_alike(
    values: Float[Array, "cameras rows cols bins"], kinds: Float[Array, "cameras rows cols c"]
) -> Float[Array, "cameras rows cols bins"]:
    """Averages over nearby cells of a like kind, first along columns and then along rows."""
    kinds *= jax.lax.rsqrt(jnp.sum(kinds**2, axis=-1, keepdims=True) + 1e-6)
    for axis in (1, 2):
        last = functools.partial(jnp.swapaxes, axis1=axis, axis2=2)
        cells = np.arange(values.shape[axis], dtype=np.float32)
        apart = np.minimum((cells[:, None] - cells) ** 2 / 40, 20)
        values = last(jax.nn.softmax(8 * last(kinds) @ last(kinds).mT - apart) @ last(values))
    return values
