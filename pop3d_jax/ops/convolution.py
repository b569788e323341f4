"""A convolution that is fast on a CPU too, where XLA's own has three slow cases."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class _Geometry(NamedTuple):
    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    rhs_dilation: tuple[int, ...]


def convolve(
    images: Float[Array, "batch h w c"],
    kernel: Float[Array, "kh kw c out"],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] = (1, 1),
    **_: Any,
) -> Float[Array, "batch rows cols out"]:
    """Stands in for `lax.conv_general_dilated` in a Flax `Conv` without groups.

    A 1×1 kernel is one matrix product. A larger one's gradient is, on a CPU, one for each tap.
    """
    geometry = _Geometry(tuple(strides), tuple(padding), tuple(rhs_dilation))
    if kernel.shape[:2] != (1, 1):
        return _convolve(geometry, images, kernel)
    if geometry.window_strides == (1, 1):
        return _tap_by_tap(geometry, images, kernel)
    # XLA's GPU compiler aborts on the products of some strided slices.
    return _tap_by_tap_on_cpu(geometry, images, kernel)


def _xla(geometry: _Geometry, images: Array, kernel: Array, axes: str = "HWIO") -> Array:
    layout = "NHWC", axes, "NHWC"
    return jax.lax.conv_general_dilated(
        images, kernel, **geometry._asdict(), dimension_numbers=layout
    )


def _tap_by_tap(geometry: _Geometry, images: Array, kernel: Array) -> Array:
    (down, across), padding, dilation = geometry
    padded = jnp.pad(images, ((0, 0), *padding, (0, 0))) if np.any(padding) else images
    rows, cols = padded.shape[1:3] - np.subtract(kernel.shape[:2], 1) * dilation
    products = []
    for tap in np.ndindex(kernel.shape[:2]):
        y, x = np.multiply(tap, dilation)
        window = jax.lax.slice_in_dim(padded, y, y + rows, down, axis=1)
        products.append(jax.lax.slice_in_dim(window, x, x + cols, across, axis=2) @ kernel[tap])
    return functools.reduce(jnp.add, products)


def _tap_by_tap_on_cpu(geometry: _Geometry, images: Array, kernel: Array) -> Array:
    xla, taps = functools.partial(_xla, geometry), functools.partial(_tap_by_tap, geometry)
    return jax.lax.platform_dependent(images, kernel, cpu=taps, default=xla)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _convolve(geometry: _Geometry, images: Array, kernel: Array) -> Array:
    return _xla(geometry, images, kernel)


@_convolve.defjvp
def _convolve_jvp(
    geometry: _Geometry, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (images, kernel), (d_images, d_kernel) = primals, tangents
    # Transposing this gives HWIO. Inside a loop, a CPU takes 30 times as long for any other order.
    by_images = _xla(geometry, d_images, kernel.swapaxes(2, 3), "HWOI")
    by_kernel = _tap_by_tap_on_cpu(geometry, images, d_kernel)
    return _xla(geometry, images, kernel), by_images + by_kernel
