"""The ray transformer. Columns are its batch axis, so attention cannot cross them."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import NonNegativeInt, PositiveInt

from data_pipeline.errors import InputError


@dataclasses.dataclass(frozen=True)
class RaySpec:
    """Attributes:
    width: Channels.
    heads: Attention heads.
    hidden: The width of the feed-forward layers.
    encoder_layers: Layers in which the pixels of a column attend to each other.
    decoder_layers: Layers in which the cells of a ray attend to its column. 0 leaves out both.
    """

    width: PositiveInt
    heads: PositiveInt
    hidden: PositiveInt
    encoder_layers: NonNegativeInt
    decoder_layers: NonNegativeInt

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % 2:
            raise InputError(f"width {self.width} must be even and divide by {self.heads} heads.")


def position_code(values: Float[Array, "n"], width: int) -> Float[Array, "n width"]:
    """Sinusoids that tell apart values of about unit size, to a hundredth."""
    angles = values[:, None] * np.geomspace(1, 100, width // 2, dtype=np.float32)
    return jnp.hstack([jnp.sin(angles), jnp.cos(angles)])


class Layer(nn.Module):
    """Positions enter the queries and keys, but not the values."""

    spec: RaySpec

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "w n c"],
        position: Float[Array, "n c"],
        column: Float[Array, "w h c"],
        column_position: Float[Array, "h c"],
    ) -> Float[Array, "w n c"]:
        attention = nn.MultiHeadDotProductAttention(self.spec.heads, name="attention")
        x = nn.LayerNorm(name="norm_0")(
            x + attention(x + position, column + column_position, column)
        )
        hidden = nn.relu(nn.Dense(self.spec.hidden, name="expand")(x))
        return nn.LayerNorm(name="norm_1")(x + nn.Dense(self.spec.width, name="mix")(hidden))


class RayTransformer(nn.Module):
    spec: RaySpec
    remat: bool = False

    @nn.compact
    def __call__(
        self,
        cells: Float[Array, "w z c"],
        cell_position: Float[Array, "z c"],
        columns: Float[Array, "w h c"],
        pixel_position: Float[Array, "h c"],
    ) -> Float[Array, "w z c"]:
        layer = nn.remat(Layer) if self.remat else Layer
        for index in range(self.spec.encoder_layers):
            own = columns, pixel_position
            columns = layer(self.spec, name=f"encoder_{index}")(*own, *own)
        for index in range(self.spec.decoder_layers):
            decode = layer(self.spec, name=f"decoder_{index}")
            cells = decode(cells, cell_position, columns, pixel_position)
        return cells
