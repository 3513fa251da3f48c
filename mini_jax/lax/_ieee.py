"""Operations of IEEE 754 that round better than their definitions would: in units of π, in base 2, and fused."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.families import Elementwise, unary
from mini_jax.lax._elementwise import _binary, _operands, _unary
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import sin_pi, where

__all__ = [
    "acospi", "acospi_p", "asinpi", "asinpi_p", "atan2pi", "atan2pi_p", "atanpi", "atanpi_p", "cospi", "cospi_p",
    "exp2m1", "exp2m1_p", "fma", "fma_p", "log2p1", "log2p1_p", "one_minus_square", "one_minus_square_p", "sinpi",
    "sinpi_p", "tanpi", "tanpi_p",
]  # fmt: skip

_LN2 = math.log(2)


def _sinpi(x: Array) -> Array:
    value = sin_pi(x)
    return where(value == 0, ops.sign(x) * abs(value), value)  # A zero has the sign of x.


def _cospi(x: Array) -> Array:
    value = sin_pi(0.5 - abs(x - 2 * ops.round_even(x / 2)))
    return where(value == 0, abs(value), value)


sinpi_p: Special = Special("sinpi", _sinpi, slopes={0: lambda x: math.pi * cospi_p(x)})
cospi_p: Special = Special("cospi", _cospi, slopes={0: lambda x: -math.pi * sinpi_p(x)})
tanpi_p = Special("tanpi", lambda x: _sinpi(x) / _cospi(x), slopes={0: lambda x: math.pi / cospi_p(x) ** 2})
exp2m1_p = Special(
    "exp2m1",
    lambda x: where(abs(x) < 1, ops.expm1(x * _LN2), ops.exp2(x) - 1),
    slopes={0: lambda x: _LN2 * ops.exp2(x)},
)
log2p1_p = Special(
    "log2p1",
    lambda x: where(abs(x) < 0.5, ops.log1p(x) / _LN2, ops.log2(1 + x)),
    slopes={0: lambda x: 1 / (_LN2 * (1 + x))},
    domain=lambda x: x >= -1,
)
one_minus_square_p = unary(
    "one_minus_square", dtypes.NUMBER, expand=lambda x: (1 + x) * (1 - x), slope=lambda x, y: -2 * x
)


def _in_half_turns(name: str, angle: Any) -> Special:
    return Special(name, lambda x: angle(x) / math.pi)


asinpi_p, acospi_p = _in_half_turns("asinpi", ops.asin), _in_half_turns("acospi", ops.acos)
atanpi_p, atan2pi_p = _in_half_turns("atanpi", ops.atan), Special("atan2pi", lambda x, y: ops.atan2(x, y) / math.pi)

sinpi = _unary("sinpi", sinpi_p, "`sin(πx)`, which is exact at multiples of 1/2")
cospi = _unary("cospi", cospi_p, "`cos(πx)`, which is exact at multiples of 1/2")
tanpi = _unary("tanpi", tanpi_p, "`tan(πx)`, which is zero or infinite at multiples of 1/2")
asinpi = _unary("asinpi", asinpi_p, "`asin(x) / π`")
acospi = _unary("acospi", acospi_p, "`acos(x) / π`")
atanpi = _unary("atanpi", atanpi_p, "`atan(x) / π`")
atan2pi = _binary("atan2pi", atan2pi_p, "`atan2(x, y) / π`")
exp2m1 = _unary("exp2m1", exp2m1_p, "`2**x - 1`, accurately for small `x`")
log2p1 = _unary("log2p1", log2p1_p, "`log2(1 + x)`, accurately for small `x`")
one_minus_square = _unary(
    "one_minus_square", one_minus_square_p, "`1 - x * x`, accurately near ±1, and its slope near 0"
)


# A fused multiply-add from ordinary operations (Boldo and Melquiond, 2008). Every product here is exact, so it does
# not matter which of them XLA fuses with a sum.


def _two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """Returns the rounded sum, and what rounding has left out."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def _odd_sum(x: Array, y: Array) -> Array:
    """Adds, and rounds to the neighbour whose last bit is set, so that rounding again to fewer bits adds no error."""
    total, error = _two_sum(x, y)
    is_even = ops.bitcast(total, dtypes.integer(dtypes.bits(x.dtype), signed=False)) & 1 == 0
    return where(is_even & (abs(error) > 0), ops.nextafter(total, ops.sign(error) * math.inf), total)


def _halves(x: Array) -> tuple[Array, Array]:
    """Splits a float64 into two of 26 bits."""
    bits = ops.bitcast(x, dtypes.integer(64, signed=False))
    high = ops.bitcast((bits + 2**26) >> 27 << 27, x.dtype)
    return high, x - high


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype != dtypes.float64:
        wide = dtypes.float64 if a.dtype == dtypes.float32 else dtypes.float32
        x, y, z = (ops.convert(value, wide) for value in (a, b, c))
        return ops.convert(_odd_sum(x * y, z), a.dtype)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product, error = _two_sum(a_high * b_high, a_high * b_low + a_low * b_high)
    product, error = _two_sum(product, error + a_low * b_low)
    total, rest = _two_sum(c, product)
    result = total + _odd_sum(rest, error)
    return where(ops.is_finite(result) & (product != 0), result, a * b + c)


fma_p = Elementwise("fma", dtypes.FLOAT, expand=_fma, partials=ops.multiply_add.partials)


def fma(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """Returns `a * b + c`, rounded once. In float64 and bfloat16 the product must lie well within the dtype's range."""
    a, b = _operands("fma", a, b)
    return fma_p(a, b, _operands("fma", a if a.ndim else b, c)[1])
