"""Elementwise functions that XLA lacks.

Each is a primitive so that the host can use NumPy's own, and so that its derivative is exact at the points which
its expansion treats specially.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import FLOAT, INEXACT, INTEGER
from mini_jax._core.primitive import linear_in_first
from mini_jax._core.types import ShapedArray
from mini_jax._ops.families import Elementwise, binary, unary, unbroadcast

__all__ = [
    "bits_of", "exponent", "gcd", "hypot", "ldexp", "log2", "log10", "logaddexp", "logaddexp2", "mulhi",
    "pow_by_integers", "signbit", "with_sign_of", "wrapping_pow",
]  # fmt: skip

_LN2, _LN10 = math.log(2), math.log(10)


def _in_float32(fun: Callable) -> Callable:
    """Makes a function of floats work in at least 32 bits, so that it rounds only once."""

    def widened(*args: Array) -> Array:
        if dtypes.bits(dtype := args[0].dtype) >= 32:
            return fun(*args)
        out = fun(*[ops.convert(x, dtypes.float32) if x.aval.kind == "f" else x for x in args])
        return ops.convert(out, dtype) if out.aval.kind == "f" else out

    return widened


def bits_of(x: Array) -> Array:
    return ops.bitcast(x, dtypes.integer(dtypes.bits(x.dtype), True))


# Signs and exponents. These work on the bits, because XLA's arithmetic reads subnormal numbers as zero.


def _with_sign_of(x: Array, y: Array) -> Array:
    return ops.select(ops.ne(signbit(x), signbit(y)), ops.neg(x), x)


def _unpack(x: Array) -> tuple[Array, Array, Array]:
    """Returns whether `x` is finite and not 0, and its significand and biased exponent as if it were normal."""
    digits = int(dtypes.finfo(x.dtype).nmant)
    bits = bits_of(x)
    size = ops.and_(bits, ops.scalar(dtypes.extreme(bits.dtype, True), bits.dtype))
    shift = ops.max(ops.sub(ops.clz(size), dtypes.bits(x.dtype) - digits - 1), 0)
    size = ops.shift_left(size, shift)
    one = ops.scalar(1 << digits, bits.dtype)
    significand = ops.or_(ops.and_(size, ops.sub(one, 1)), one)
    return (
        ops.and_(ops.is_finite(x), ops.ne(size, 0)),
        significand,
        ops.sub(ops.shift_right_logical(size, digits), shift),
    )


def _exponent(x: Array) -> Array:
    ordinary, _, biased = _unpack(x)
    return ops.convert(ops.select(ordinary, ops.add(biased, int(dtypes.finfo(x.dtype).minexp)), 0), dtypes.int32)


def _ldexp(x: Array, n: Array) -> Array:
    digits, top = int(dtypes.finfo(x.dtype).nmant), 2 * int(dtypes.finfo(x.dtype).maxexp) - 1
    ordinary, significand, biased = _unpack(x)
    biased = ops.add(biased, ops.convert(ops.min(ops.max(n, -2 * top), 2 * top), biased.dtype))
    normal = ops.add(ops.shift_left(ops.sub(biased, 1), digits), significand)
    lost = ops.min(ops.sub(1, biased), digits + 2)
    # Adding just under a half, and the last bit that is kept, rounds ties to even.
    nudge = ops.add(
        ops.sub(ops.shift_left(1, ops.sub(lost, 1)), 1), ops.and_(ops.shift_right_logical(significand, lost), 1)
    )
    subnormal = ops.shift_right_logical(ops.add(significand, nudge), lost)
    size = ops.bitcast(ops.select(ops.gt(biased, 0), normal, subnormal), x.dtype)
    return ops.select(ordinary, with_sign_of(ops.select(ops.ge(biased, top), math.inf, size), x), x)


class _Ldexp(Elementwise):
    linear_in = linear_in_first

    def infer(self, x: ShapedArray, n: ShapedArray) -> ShapedArray:
        self.require(self.kinds, x)
        if n.dtype != dtypes.int32:
            raise TypeError(f"ldexp takes int32 exponents, not {n}.")
        return x.update(self.joint_shape([x, n]))

    def transpose(self, cotangent: Any, x: Any, n: Any) -> list[Any]:
        return [unbroadcast(ldexp(cotangent, n), x.aval), None]


class _Exponent(Elementwise):
    def infer(self, x: ShapedArray) -> ShapedArray:
        return super().infer(x).strip_weak_type()


# fmt: off
signbit = unary(
    "signbit", FLOAT, host=np.signbit, result=lambda _: dtypes.bool_,
    expand=lambda x: ops.lt(bits_of(x if dtypes.bits(x.dtype) >= 16 else ops.convert(x, dtypes.float32)), 0))
# `copysign` for a first operand whose sign is right unless it is zero, and so has the derivative 1.
with_sign_of = Elementwise("with_sign_of", FLOAT, host=np.copysign, expand=_with_sign_of, partials=[lambda t, *_: t])
# The e for which x / 2**e lies in [0.5, 1), or 0 for zeros, infinities and NaN.
exponent = _Exponent(
    "exponent", FLOAT, host=lambda x: np.where(np.isfinite(x), np.frexp(x)[1], 0), expand=_in_float32(_exponent),
    result=lambda _: dtypes.int32)
ldexp: Elementwise = _Ldexp(
    "ldexp", FLOAT, host=np.ldexp, expand=_in_float32(_ldexp), partials=[lambda t, x, n, y: ldexp(t, n)])
# fmt: on


# Logarithms and lengths.


def _scaled(x: Array, factor: float) -> Array:
    """`x * factor`, in which an infinite part of a complex number does not turn the other into NaN."""
    if x.aval.kind == "c":
        return ops.complex(ops.mul(ops.real(x), factor), ops.mul(ops.imag(x), factor))
    return ops.mul(x, factor)


def _logarithm(x: Array, log_of_base: float, coarse: float, fine: float) -> Array:
    """Takes out the power of 2 first, and rounds the sum once, so that a whole result is exact.

    The logarithm of 2 is `coarse + fine`, where the multiples of `coarse` are exact.
    """
    if x.aval.kind == "c":
        return _scaled(ops.log(x), 1 / log_of_base)
    info, bits = dtypes.finfo(x.dtype), bits_of(x)
    digits, root = int(info.nmant), ops.scalar(np.sqrt(0.5).astype(x.dtype).view(bits.dtype).item(), bits.dtype)
    power = ops.shift_right_arithmetic(ops.sub(bits, root), digits)  # It leaves a factor between √½ and √2.
    ordinary = ops.and_(ops.ge(x, float(info.tiny)), ops.is_finite(x))
    factor = ops.select(ordinary, ops.bitcast(ops.sub(bits, ops.shift_left(power, digits)), x.dtype), x)
    power = ops.convert(power, x.dtype)
    return ops.add(ops.mul(power, coarse), ops.add(ops.mul(power, fine), ops.mul(ops.log(factor), 1 / log_of_base)))


class _Logarithm(Elementwise):
    """On a large array it stays whole until the last pass, as a platform may have a quicker form."""

    def expansion(self, avals: Sequence[ShapedArray]) -> Callable | None:
        return self.expand if avals[0].small else None

    def legalize(self, out: ShapedArray, x: Array) -> Array:
        return self.expand(x)


def _gap(x: Array, y: Array) -> Array:
    """`x - y`, but 0 between equal infinities."""
    gap = ops.sub(x, y)
    return ops.select(ops.and_(ops.eq(x, y), ops.ne(gap, gap)), 0, gap)


def _logaddexp(unit: float, x: Array, y: Array) -> Array:
    high = ops.max(x, y)
    total = ops.add(high, _scaled(ops.log1p(ops.exp(_scaled(_gap(ops.min(x, y), high), unit))), 1 / unit))
    if x.aval.kind != "c":
        return total
    turn, phase = 2 * math.pi / unit, ops.imag(total)
    return ops.complex(ops.real(total), ops.sub(phase, ops.mul(turn, ops.round_even(ops.div(phase, turn)))))


class _LogAddExp(Elementwise):
    """The logarithm of a sum, to the base whose natural logarithm is `unit`."""

    def __init__(self, name: str, unit: float, host: np.ufunc) -> None:
        def term(t: Array, x: Array, y: Array) -> Array:
            return ops.mul(t, ops.logistic(_gap(x, y) if unit == 1 else _scaled(_gap(x, y), unit)))

        partials = [lambda t, x, y, z: term(t, x, y), lambda t, x, y, z: term(t, y, x)]
        expand = _in_float32(functools.partial(_logaddexp, unit))
        super().__init__(name, INEXACT, host=host, expand=expand, partials=partials)

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        return None if out.kind == "c" else super().host_kernel(avals, out, params)


def _hypot(x: Array, y: Array) -> Array:
    x, y = ops.abs(x), ops.abs(y)
    large, small = ops.max(x, y), ops.min(x, y)
    ratio = ops.div(small, ops.select(ops.eq(large, 0), 1, large))
    length = ops.mul(large, ops.sqrt(ops.add(1, ops.square(ratio))))
    return ops.select(ops.or_(ops.eq(x, math.inf), ops.eq(y, math.inf)), math.inf, length)


def _cosine(side: Array, length: Array) -> Array:
    """`side / length`, with its limit along an axis at infinity, and 0 at the origin."""
    ratio = ops.div(side, ops.select(ops.eq(length, 0), math.inf, length))
    return ops.select(ops.eq(ops.abs(side), math.inf), ops.sign(side), ratio)


# fmt: off
log2 = _Logarithm(
    "log2", INEXACT, host=np.log2, expand=_in_float32(lambda x: _logarithm(x, _LN2, 1, 0)),
    partials=[lambda t, x, y: ops.div(ops.div(t, _LN2), x)])
log10 = _Logarithm(
    "log10", INEXACT, expand=_in_float32(lambda x: _logarithm(x, _LN10, 1233 / 4096, 4.605038981195214e-06)),
    partials=[lambda t, x, y: ops.div(ops.div(t, _LN10), x)],
    host=lambda x: np.log10(x, dtype=np.promote_types(x.dtype, np.float64)))  # In float32 it misses whole results.
logaddexp, logaddexp2 = _LogAddExp("logaddexp", 1, np.logaddexp), _LogAddExp("logaddexp2", _LN2, np.logaddexp2)
hypot = binary(
    "hypot", FLOAT, host=np.hypot, expand=_in_float32(_hypot),
    slopes=[lambda x, y, z: _cosine(x, z), lambda x, y, z: _cosine(y, z)])
# fmt: on


# Integers.


def _is_odd(n: Array) -> Array:
    return ops.ne(ops.and_(n, 1), 0)


def _wrapping_pow(x: Array, n: Array) -> Array:
    result, square = ops.select(_is_odd(n), x, 1), x
    for bit in range(1, dtypes.bits(n.dtype)):
        square = ops.mul(square, square)
        result = ops.select(_is_odd(ops.shift_right_logical(n, bit)), ops.mul(result, square), result)
    # A negative power is a fraction that truncates to 0, except of 1 and -1.
    return result if x.aval.kind == "u" else ops.select(ops.and_(ops.lt(n, 0), ops.ne(ops.abs(x), 1)), 0, result)


def _host_wrapping_pow(x: np.ndarray, n: np.ndarray) -> np.ndarray:
    return np.where((n < 0) & (np.abs(x) != 1), 0, np.power(x, np.where(n < 0, n & 1, n)))


def pow_by_integers(x: Array, n: Array) -> Array:
    """Returns floats to integer powers, with the right sign even where a float cannot tell that a power is odd."""
    wide = x if dtypes.bits(x.dtype) >= 32 else ops.convert(x, dtypes.float32)
    powers = ops.convert(n, wide.dtype)
    result = ops.pow(wide, powers)
    if x.aval.kind == "f":
        lost_parity = ops.and_(_is_odd(n), ops.eq(ops.rem(powers, 2), 0))
        result = ops.select(ops.and_(lost_parity, signbit(x)), ops.neg(result), result)
    return ops.convert(result, x.dtype, x.weak_type and n.weak_type)


def _mulhi(x: Array, y: Array) -> Array:
    if (width := dtypes.bits(x.dtype)) < 64:
        wide = dtypes.integer(max(8, 2 * width), x.aval.kind == "i")
        return ops.convert(ops.shift_right_logical(ops.mul(ops.convert(x, wide), ops.convert(y, wide)), width), x.dtype)
    # Long multiplication of two digits in base 2³², of which the upper one carries the sign.
    upper = ops.shift_right_arithmetic if x.aval.kind == "i" else ops.shift_right_logical
    mask = ops.scalar(2**32 - 1, x.dtype)
    (x1, x0), (y1, y0) = ((upper(z, 32), ops.and_(z, mask)) for z in (x, y))
    first = ops.add(ops.mul(x1, y0), ops.shift_right_logical(ops.mul(x0, y0), 32))
    second = ops.add(ops.mul(x0, y1), ops.and_(first, mask))
    return ops.add(ops.mul(x1, y1), ops.add(upper(first, 32), upper(second, 32)))


class _Gcd(Elementwise):
    """Euclid's algorithm, run until every element has finished."""

    def legalize(self, out: ShapedArray, *operands: Array) -> Array:
        def step(x: Array, y: Array) -> list[Array]:
            done = ops.eq(y, 0)
            return [ops.select(done, x, y), ops.select(done, y, ops.rem(x, y))]

        start = [ops.broadcast_to(x, out.shape) for x in operands]
        divisor, _ = ops.loop_while(lambda x, y: ops.reduce_or(ops.ne(y, 0), range(y.ndim)), step, *start)
        return divisor if out.kind == "u" else ops.abs(divisor)


mulhi = binary("mulhi", INTEGER, expand=_mulhi)
wrapping_pow = binary("wrapping_pow", INTEGER, host=_host_wrapping_pow, expand=_wrapping_pow)
gcd = _Gcd("gcd", INTEGER, host=np.gcd)
