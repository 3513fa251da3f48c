"""Powers, cube roots and remainders of float32 numbers, which float64 has the room to compute."""

import math
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import float32, float64
from mini_jax.lax._special_series import is_whole, polynomial, where
from mini_jax.lax._vectorised.bits import exponent_and_factor, flipped_by, two_to_the
from mini_jax.lax._vectorised.loops import formula

_TINY, _PLACES = float(np.finfo(float32).tiny), 23  # XLA takes smaller numbers for zero.
_LOG2 = [
    2.88539008179,
    0.96179667335,
    0.57708358324,
    0.4116728285,
    0.340727980774,
]  # log₂((1 + s) / (1 - s)) / s, in s².
_EXP2 = [1, 0.693147202855, 0.240226479136, 0.0555033247092, 0.00961843735894, 0.00133988744781, 0.000153533617185]
_BEYOND = 200  # A power of 2 that is out of float32's range either way.


def _wide(x: Array) -> Array:
    return ops.convert(x, float64)


def _power_of_size(size: Array, power: Array | float) -> Array:
    exponent, factor = exponent_and_factor(size)
    exponent = where(size < _TINY, -math.inf, where(size < math.inf, exponent, size))
    s = (_wide(factor) - 1) / (_wide(factor) + 1)
    t = (_wide(exponent) + s * polynomial(s * s, _LOG2)) * power
    t = where(t > _BEYOND, _BEYOND, where(t < -_BEYOND, -_BEYOND, t))
    whole = ops.round_even(t)
    return ops.convert(polynomial(t - whole, _EXP2) * two_to_the(whole), float32)


@formula(ops.pow, float32)
def _pow(x: Array, y: Array) -> Array:
    value = where((abs(x) == 1) | (y == 0), 1, _power_of_size(abs(x), _wide(y)))
    of_whole = where(is_whole(y * 0.5), value, flipped_by(value, x))
    return where(is_whole(y), of_whole, where((x < 0) & (x > -math.inf), math.nan, value))


@formula(ops.cbrt, float32)
def _cbrt(x: Array) -> Array:
    return flipped_by(_power_of_size(abs(x), 1 / 3), x)


def _float_of_fields(exponent: Any, fraction: Any) -> Array:
    """The float64 of the float32 with this biased exponent and these digits after the point."""
    return _wide(ops.bitcast(exponent * (1 << _PLACES) + fraction, float32))


@formula(ops.rem, float32)
def _rem(x: Array, y: Array) -> Array:
    """With |x| = 2ᵏm and |y| = n in units of y's last place, it finds 2ᵏ modulo n by squaring. Each step is exact."""
    (high, m), (low, n) = (
        (ops.bits_of(abs(v)) >> _PLACES, _float_of_fields(127 + _PLACES, ops.bits_of(v) & ((1 << _PLACES) - 1)))
        for v in (x, y)
    )
    k, inverse = high - low, 1 / n

    def reduced(whole: Array) -> Array:
        return whole - ops.round_even(whole * inverse) * n

    power = reduced(_float_of_fields(127 + (k >> 3), 0))
    for _ in range(3):
        power = reduced(power * power)
    rest = reduced(power * reduced(m * _float_of_fields(127 + (k & 7), 0)))
    size = abs(where(rest < 0, rest + n, rest)) * (_float_of_fields(low, 0) * 2.0**-_PLACES)
    value = where(abs(x) < abs(y), x, flipped_by(ops.convert(size, float32), x))
    return where((abs(x) < math.inf) & (abs(y) >= _TINY), value, math.nan)
