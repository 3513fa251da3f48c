"""The modified Bessel functions of orders 0 and 1."""

import functools
import itertools
import math
import operator

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._special_primitive import Kernel, Special
from mini_jax.lax._special_series import polynomial, where

__all__ = ["bessel_i0e", "bessel_i0e_p", "bessel_i1e", "bessel_i1e_p"]

HANKEL = 20  # From here on, Hankel's expansion reaches full precision.
# For float32, minimax fits in (x - 4) / (x + 4): of i0e(x) √(x + 4), and of i1e(x) √(x + 4) (x + 4) / x.
_SHORT = [
    [0.585489788686, -0.346503878196, 0.330017074011, -0.357157473323, 0.340601958623, -0.180938759533,
     -0.0657738536052, 0.144236072803, 0.0138550478125, -0.102022633862, -0.00914402455972, 0.0631962332709,
     0.00607889973341, -0.0265876400605, -0.00165387525205, 0.00524930238582],
    [1.01116753223, -1.2494224605, 1.14036971225, -0.727104007023, 0.145842975721, 0.247182910946, -0.167466641808,
     -0.119608573981, 0.113515057612, 0.0842536041573, -0.0650809796732, -0.0534325784097, 0.0263266611886,
     0.021348161201, -0.00520346784998, -0.00374567838822],
]  # fmt: skip
# The same of (i0e(x) - i1e(x)) √(x + 4)³.
_SHORT_SLOPE = [
    0.639249053484, -1.17977327342, 1.89644327929, -2.61324685398, 2.43983561678, -0.590207331077, -1.4655683282,
    0.913456584848, 1.19021590424, -0.718657340683, -1.23625305083, 0.42694165443, 1.13905850662, -0.182583226021,
    -0.742425215787, 0.0514004306339, 0.288682855019, -0.00759579575752, -0.049502364469,
]  # fmt: skip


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


def _short_modified_bessel(order: int, scaled: bool, x: Array) -> Array:
    size = abs(x)
    inverse = 1 / (size + 4)
    value = polynomial(1 - 8 * inverse, _SHORT[order]) * ops.rsqrt(size + 4)
    value = value * where(size > 1e30, ops.sign(x), x * inverse) if order else value
    if scaled:
        return value
    half = ops.exp(size / 2)
    return where(size == math.inf, x if order else size, value * half * half)


def _short_slope_of_i0e(x: Array) -> Array:
    inverse = 1 / (abs(x) + 4)
    return -ops.sign(x) * polynomial(1 - 8 * inverse, _SHORT_SLOPE) * inverse * ops.sqrt(inverse)


def modified_bessel(name: str, order: int, scaled: bool) -> Special:
    short: dict[tuple, Kernel] = {(): functools.partial(_short_modified_bessel, order, scaled)}
    if scaled and not order:
        short[0,] = _short_slope_of_i0e
    return Special(name, functools.partial(_modified_bessel, order, scaled), in_float32=short)


bessel_i0e_p, bessel_i1e_p = modified_bessel("bessel_i0e", 0, True), modified_bessel("bessel_i1e", 1, True)


def bessel_i0e(x: ArrayLike) -> Array:
    """Returns `exp(-|x|) I₀(x)`."""
    return bessel_i0e_p(x)


def bessel_i1e(x: ArrayLike) -> Array:
    """Returns `exp(-|x|) I₁(x)`."""
    return bessel_i1e_p(x)
