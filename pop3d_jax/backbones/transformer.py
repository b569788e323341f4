"""The pre-norm transformer that CLIP, SigLIP and DINOv2 share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from data_pipeline.errors import InputError

# Beyond this many tokens, heads run one after another: far less memory, and faster on a CPU.
_LONG_SEQUENCE = 512

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
}


@dataclasses.dataclass(frozen=True)
class TransformerSpec:
    width: int
    depth: int
    heads: int
    mlp_width: int
    activation: str
    epsilon: float
    layer_scale: bool = False

    @classmethod
    def of(cls, config: Any) -> "TransformerSpec":
        """Reads the transformers configuration of one tower."""
        if config.hidden_act not in _ACTIVATIONS:
            raise InputError(f"The activation '{config.hidden_act}' is not supported.")
        dinov2 = config.model_type == "dinov2"
        return cls(
            width=config.hidden_size,
            depth=config.num_hidden_layers,
            heads=config.num_attention_heads,
            mlp_width=config.hidden_size * config.mlp_ratio if dinov2 else config.intermediate_size,
            activation=config.hidden_act,
            epsilon=config.layer_norm_eps,
            layer_scale=dinov2,
        )

    def norm(self, name: str | None = None) -> nn.LayerNorm:
        # The fast variance loses digits on these models' few very large activations.
        return nn.LayerNorm(self.epsilon, use_fast_variance=False, name=name)


class Mlp(nn.Module):
    spec: TransformerSpec

    @nn.compact
    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        x = _ACTIVATIONS[self.spec.activation](nn.Dense(self.spec.mlp_width, name="fc1")(x))
        return nn.Dense(self.spec.width, name="fc2")(x)


class SelfAttention(nn.Module):
    spec: TransformerSpec
    causal: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch tokens width"]:
        heads = [
            einops.rearrange(
                nn.Dense(self.spec.width, name=name)(x), "b t (h c) -> h b t c", h=self.spec.heads
            )
            for name in ("q_proj", "k_proj", "v_proj")
        ]
        if x.shape[1] > _LONG_SEQUENCE:
            mixed = jax.lax.map(jax.checkpoint(lambda head: self._attend(*head)), heads)
        else:
            mixed = self._attend(*heads)
        mixed = einops.rearrange(mixed, "h b t c -> b t (h c)")
        return nn.Dense(self.spec.width, name="out_proj")(mixed)

    @nn.nowrap
    def _attend(
        self,
        query: Float[Array, "*heads tokens c"],
        key: Float[Array, "*heads tokens c"],
        value: Float[Array, "*heads tokens c"],
    ) -> Float[Array, "*heads tokens c"]:
        logits = ((query * query.shape[-1] ** -0.5) @ key.mT).astype(jnp.float32)
        if self.causal:
            logits = jnp.where(np.tri(logits.shape[-1], dtype=bool), logits, -jnp.inf)
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
        # Normalising after the product saves a pass over the tokens × tokens matrix.
        mixed = weights.astype(value.dtype) @ value / weights.sum(axis=-1, keepdims=True)
        return mixed.astype(value.dtype)


class Block(nn.Module):
    spec: TransformerSpec
    causal: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch tokens width"]:
        spec = self.spec
        attention = SelfAttention(spec, self.causal, name="self_attn")
        x += self._scaled(attention(spec.norm("layer_norm1")(x)), "layer_scale1")
        return x + self._scaled(Mlp(spec, name="mlp")(spec.norm("layer_norm2")(x)), "layer_scale2")

    def _scaled(self, x: Float[Array, "b t width"], name: str) -> Float[Array, "b t width"]:
        if not self.spec.layer_scale:
            return x
        return x * self.param(name, nn.initializers.ones, (self.spec.width,))


class Transformer(nn.Module):
    spec: TransformerSpec
    causal: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch tokens width"]:
        block = nn.remat(Block) if self.remat else Block
        for index in range(self.spec.depth):
            x = block(self.spec, self.causal, name=f"layers_{index}")(x)
        return x


def patch_embedding(width: int, patch: int, *, use_bias: bool = True) -> nn.Conv:
    return nn.Conv(width, (patch, patch), patch, "VALID", use_bias=use_bias, name="patch_embedding")


def with_class_token(
    patches: Float[Array, "batch rows cols width"],
    class_token: Float[Array, "width"],
    positions: Float[Array, "trained_tokens width"],
) -> Float[Array, "batch tokens width"]:
    """Prepends the class token and adds position embeddings, resized to the patch grid."""
    batch, rows, cols, width = patches.shape
    side = round((len(positions) - 1) ** 0.5)
    grid = positions[1:].reshape(side, side, width)
    grid = jnp.einsum("ri,cj,ijw->rcw", _bicubic(side, rows), _bicubic(side, cols), grid)
    grid = grid.astype(patches.dtype)
    first = jnp.broadcast_to(class_token + positions[0], (batch, 1, width))
    return jnp.concatenate([first, (patches + grid).reshape(batch, -1, width)], axis=1)


def _bicubic(source: int, target: int) -> Float[np.ndarray, "target source"]:
    """PyTorch's bicubic resize as a matrix. Its kernel has a = -0.75; `jax.image` uses -0.5."""
    position = (np.arange(target) + 0.5) * source / target - 0.5
    taps = np.floor(position)[:, None].astype(int) + np.arange(-1, 3)
    a, d = -0.75, np.abs(taps - position[:, None])
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((target, source), np.float32)
    np.add.at(matrix, (np.arange(target)[:, None], taps.clip(0, source - 1)), weights)
    return matrix
