"""Logarithms and the inverse hyperbolic functions."""

import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import float32, float64
from mini_jax.lax._special_series import polynomial, where
from mini_jax.lax._vectorised.bits import exponent_and_factor, flipped_by
from mini_jax.lax._vectorised.loops import formula

# log 2 as a head, whose product with an exponent is exact, and the rest.
_LOG_2 = {float32: (0.693145751953125, 1.428606820309e-06), float64: (0.6931471803691238, 1.9082149292705877e-10)}
_LOG10_2 = 1233 / 4096, 4.605038981195214e-06
# (2 atanh(s) / s - 2) / s², in s².
_ATANH = {float32: [0.666667763823, 0.39977541509, 0.298717292635], float64: [2 / n for n in range(3, 23, 2)]}
_HUGE = 2.0**28  # From here on, 1 is lost beside the square.


def _shortfall(f: Array) -> Array:
    """f - log(1 + f), for 1 + f between √½ and √2."""
    s = f / (2 + f)  # log(1 + f) = 2 atanh(s)
    return s * (f - s * s * polynomial(s * s, _ATANH[f.dtype]))


def _with_ends(x: Array, value: Array) -> Array:
    return where(x > 0, where(x == math.inf, x, value), where(x == 0, -math.inf, ops.full_like(x, math.nan)))


@formula(ops.log, float64)  # XLA's own vectorises in float32, and YNNPACK can take it into a sum.
def _log(x: Array, less_one: Array | None = None) -> Array:
    """`less_one` is x - 1, if the caller knows that better."""
    exponent, factor = exponent_and_factor(x)
    f, (head, rest) = factor - 1, _LOG_2[x.dtype]
    if less_one is not None:
        scale = ops.bitcast(ops.bits_of(factor) - ops.bits_of(x) + ops.bits_of(ops.full_like(x, 1)), x.dtype)
        f = where(x < _HUGE, less_one * scale + (scale - 1), f)  # The scale is factor / x.
    return _with_ends(x, exponent * head + (f - (_shortfall(f) - exponent * rest)))


@formula(ops.log2, float32, float64)
def _log2(x: Array) -> Array:
    exponent, factor = exponent_and_factor(x)
    return _with_ends(x, exponent + ((factor - 1) - _shortfall(factor - 1)) * (1 / math.log(2)))


@formula(ops.log10, float32, float64)
def _log10(x: Array) -> Array:
    """The sum is rounded once, so that a whole result is exact."""
    (exponent, factor), (head, rest) = exponent_and_factor(x), _LOG10_2
    of_factor = ((factor - 1) - _shortfall(factor - 1)) * (1 / math.log(10))
    return _with_ends(x, exponent * head + (exponent * rest + of_factor))


@formula(ops.log1p, float32, float64)
def _log1p(x: Array) -> Array:
    return where(x == 0, x, _log(1 + x, x))


def _log_of_sum(size: Array, less_one: Array) -> Array:
    """log(1 + less_one), for a sum that is twice `size` if that is huge, and may then have overflowed."""
    is_huge = size > _HUGE
    return _log1p(where(is_huge, size - 1, less_one)) + where(is_huge, math.log(2), ops.full_like(size, 0))


@formula(ops.asinh, float32, float64)
def _asinh(x: Array) -> Array:
    return flipped_by(_log_of_sum(abs(x), abs(x) + x * x / (1 + ops.sqrt(1 + x * x))), x)


@formula(ops.acosh, float32, float64)
def _acosh(x: Array) -> Array:
    return where(x < 1, math.nan, _log_of_sum(x, (x - 1) + ops.sqrt((x - 1) * (x + 1))))


@formula(ops.atanh, float32, float64)
def _atanh(x: Array) -> Array:
    return where(abs(x) > 1, math.nan, flipped_by(_log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x))
