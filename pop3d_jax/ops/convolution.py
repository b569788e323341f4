"""A convolution whose gradient is fast on a CPU too."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


def convolve(
    images: Float[Array, "batch h w c"],
    kernel: Float[Array, "kh kw c out"],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    **options: Any,
) -> Float[Array, "batch rows cols out"]:
    """Stands in for `lax.conv_general_dilated` in a Flax `Conv` without dilation or groups.

    On a CPU, XLA computes a kernel's gradient at a small fraction of its speed for matrix
    products, so there the convolution is one product for each tap.
    """
    geometry: dict[str, Any] = {"window_strides": strides, "padding": padding}
    return jax.lax.platform_dependent(
        images,
        kernel,
        cpu=functools.partial(_tap_by_tap, **geometry),
        default=functools.partial(jax.lax.conv_general_dilated, **geometry, **options),
    )


def _tap_by_tap(
    images: Float[Array, "batch h w c"],
    kernel: Float[Array, "kh kw c out"],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Float[Array, "batch rows cols out"]:
    padded = jnp.pad(images, ((0, 0), *padding, (0, 0)))
    rows, cols = np.subtract(padded.shape[1:3], kernel.shape[:2]) + 1
    down, across = window_strides
    products = [
        padded[:, y : y + rows : down, x : x + cols : across] @ kernel[y, x]
        for y, x in np.ndindex(kernel.shape[:2])
    ]
    return functools.reduce(jnp.add, products)
