"""The modified Bessel functions of orders 0 and 1."""

import functools
import itertools
import math
import operator

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import polynomial, where

__all__ = ["bessel_i0e", "bessel_i0e_p", "bessel_i1e", "bessel_i1e_p"]

HANKEL = 20  # From here on, Hankel's expansion reaches full precision.


def hankel_sum(order: int, inverse: Array) -> Array:
    """The sum of aₖ(order) inverseᵏ, which all the Bessel functions share for large arguments (DLMF 10.17.1)."""
    ratios = [(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, 25)]
    return polynomial(inverse, itertools.accumulate(ratios, operator.mul, initial=1.0))


def _modified_bessel(order: int, scaled: bool, x: Array) -> Array:
    size = x * ops.sign(x)  # Unlike abs, it has no slope at zero, where the scaled functions have a corner.
    # In powers of (x / 16)², whose coefficients all fit in float32.
    near = polynomial(x * x / 256, [64**k / (math.factorial(k) * math.factorial(k + order)) for k in range(37)])
    far = hankel_sum(order, -1 / size) * ops.rsqrt(size) / math.sqrt(math.tau)
    if order:
        near, far = near * x / 2, far * ops.sign(x)
    if scaled:
        return where(size < HANKEL, near * ops.exp(-size), far)
    half = ops.exp(size / 2)
    return where(size < HANKEL, near, where(half == math.inf, half * (ops.sign(x) if order else 1), far * half * half))


def modified_bessel(name: str, order: int, scaled: bool) -> Special:
    return Special(name, functools.partial(_modified_bessel, order, scaled))


bessel_i0e_p, bessel_i1e_p = modified_bessel("bessel_i0e", 0, True), modified_bessel("bessel_i1e", 1, True)


def bessel_i0e(x: ArrayLike) -> Array:
    """Returns `exp(-|x|) I₀(x)`."""
    return bessel_i0e_p(x)


def bessel_i1e(x: ArrayLike) -> Array:
    """Returns `exp(-|x|) I₁(x)`."""
    return bessel_i1e_p(x)
