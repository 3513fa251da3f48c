"""Taking floats apart and putting them together. XLA's conversions to integers test for overflow, which is slower."""

import math

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._ops import bits_of

_UNITS_LAST = 1.5 * 2.0**52  # Added to a float64, it leaves the units in the last bit.


def flipped_by(x: Array, sign: Array) -> Array:
    """Negates `x` where the first bit of `sign`, which is as wide, is set."""
    first = ops.and_(bits_of(sign), -(1 << (dtypes.bits(x.dtype) - 1)))
    return ops.bitcast(ops.xor(bits_of(x), first), x.dtype)


def low_bits(whole: Array) -> Array:
    """Returns the last 32 bits of a whole float64 below 2⁵¹."""
    return ops.convert(bits_of(whole + _UNITS_LAST), dtypes.int32)


def two_to_the(whole: Array) -> Array:
    """Returns 2ⁿ for a whole float64 n, which must give a normal number."""
    return ops.bitcast(ops.shift_left(bits_of(whole + (_UNITS_LAST + 1023)), 52), dtypes.float64)


def exponent_and_factor(x: Array) -> tuple[Array, Array]:
    """Writes a positive normal number as 2ᵏm, with m between √½ and √2. Returns k and m in the dtype of `x`."""
    bits, places = bits_of(x), int(np.finfo(x.dtype).nmant)
    k = ops.shift_right_arithmetic(bits - int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype)), places)
    return ops.convert(ops.convert(k, dtypes.int32), x.dtype), ops.bitcast(bits - ops.shift_left(k, places), x.dtype)
