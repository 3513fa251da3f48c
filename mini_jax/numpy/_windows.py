"""Tapering windows for signal processing."""

import math
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused

__all__ = ["bartlett", "blackman", "hamming", "hanning", "kaiser"]


@fused("profile", "size")
def _sampled(profile: Callable[..., Array], size: int, *parameters: Any) -> Array:
    dtype = dtypes.default("f")
    if size <= 1:
        return ops.full((max(size, 0),), 1, dtype)
    return profile((2 * ops.iota(dtype, (size,)) - (size - 1)) / (size - 1), *parameters)


def _window(profile: Callable[..., Array], M: Any, caller: str, *parameters: Any) -> Array:
    """Returns `profile` at `M` evenly spaced points from -1 to 1."""
    return _sampled(profile, int(concrete(M, f"{caller} needs M, as it decides the length.")), *parameters)


def _cosines(x: Array, *weights: float) -> Array:
    return sum((weight * ops.cos(k * math.pi * x) for k, weight in enumerate(weights)), ops.full_like(x, 0))


def _triangle(x: Array) -> Array:
    return 1 - ops.abs(x)


def _bessel_ratio(x: Array, beta: Array) -> Array:
    beta = ops.abs(ops.convert(beta, x.dtype))
    argument = beta * ops.sqrt(ops.max((1 - x) * (1 + x), 0))
    return lax.bessel_i0e(argument) / lax.bessel_i0e(beta) * ops.exp(argument - beta)


def bartlett(M: int) -> Array:
    """Returns the triangular window of `M` points."""
    return _window(_triangle, M, "bartlett")


def blackman(M: int) -> Array:
    """Returns the Blackman window of `M` points, a sum of three cosines."""
    return _window(_cosines, M, "blackman", 0.42, 0.5, 0.08)


def hamming(M: int) -> Array:
    """Returns the Hamming window of `M` points, a raised cosine that ends at 0.08."""
    return _window(_cosines, M, "hamming", 0.54, 0.46)


def hanning(M: int) -> Array:
    """Returns the Hann window of `M` points, a raised cosine that ends at zero."""
    return _window(_cosines, M, "hanning", 0.5, 0.5)


def kaiser(M: int, beta: ArrayLike) -> Array:
    """Returns the Kaiser window of `M` points, which narrows as `beta` grows."""
    return _window(_bessel_ratio, M, "kaiser", as_array(beta, "kaiser", 1))
