"""Elementwise arithmetic, and the parts of complex numbers."""

import math
import operator
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import ANY, INEXACT, INTEGER, NUMBER
from mini_jax._core.sharing import distinct
from mini_jax._core.tracing import Tracer, untraced
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays, in_32_bits, no_weaker_than, promote
from mini_jax._staged.fused import fused
from mini_jax.numpy._mixed_integers import magnitudes, promote_in_order
from mini_jax.numpy._tables import alias, binary, scales_widely, unary, wraps_last
from mini_jax.numpy._ufunc import as_ufunc

__all__ = [
    "abs", "absolute", "add", "angle", "conj", "conjugate", "divide", "divmod", "fabs", "float_power", "floor_divide",
    "fmax", "fmin", "fmod", "gcd", "heaviside", "imag", "lcm", "maximum", "minimum", "mod", "multiply", "negative",
    "positive", "pow", "power", "real", "reciprocal", "remainder", "sign", "square", "subtract", "true_divide",
]  # fmt: skip


@as_ufunc(identity=0, reduce="sum", accumulate="cumsum", at="add")
def add(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns `x + y`, which for booleans is `x | y`."""
    x, y = promote("add", x, y)
    return ops.or_(x, y) if x.aval.kind == "b" else ops.add(x, y)


@as_ufunc(identity=1, reduce="prod", accumulate="cumprod", at="multiply")
@scales_widely
def multiply(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns `x * y`, which for booleans is `x & y`."""
    x, y = promote("multiply", x, y)
    return ops.and_(x, y) if x.aval.kind == "b" else ops.mul(x, y)


@as_ufunc(at="subtract")
def subtract(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns `x - y`."""
    return ops.sub(*promote("subtract", x, y))


@as_ufunc()
def negative(x: ArrayLike, /) -> Array:
    """Returns `-x`. Unsigned integers wrap around."""
    return ops.neg(*promote("negative", x))


@as_ufunc(reduce="max", at="max", associative=True)
def maximum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns the larger of each pair, or NaN if either is. In a tie each gets half of the derivative."""
    return ops.max(*promote_in_order("maximum", x, y))


@as_ufunc(reduce="min", at="min", associative=True)
def minimum(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns the smaller of each pair, or NaN if either is. In a tie each gets half of the derivative."""
    return ops.min(*promote_in_order("minimum", x, y))


def _abs(x: Array) -> Array:
    return x if x.aval.kind in "bu" else ops.abs(x)


def real(val: ArrayLike, /) -> Array:
    """Returns the real part of each element."""
    x = as_array(val, "real")
    return ops.real(x) if x.aval.kind == "c" else distinct(x)


def imag(val: ArrayLike, /) -> Array:
    """Returns the imaginary part of each element."""
    x = as_array(val, "imag")
    return ops.imag(x) if x.aval.kind == "c" else ops.full_like(x, 0)


def _fabs(x: Array) -> Array:
    if x.aval.kind == "c":
        raise TypeError("fabs takes real numbers; abs gives the magnitude of complex ones.")
    return ops.abs(x)


def _fmod(x: Array, y: Array) -> Array:
    return ops.rem(x, _nonzero_divisor(y))


def _nonzero_divisor(y: Array) -> Array:
    """Replaces an integer 0 by 1, so that the remainder is 0 as in NumPy."""
    return ops.select(ops.eq(y, 0), 1, y) if y.aval.kind in INTEGER else y


# fmt: off
positive = unary("positive", lambda x: x, ANY, "`+x`, which is `x` as an array")
absolute = unary("absolute", _abs, ANY, "the magnitude of each element. The derivative at 0 is 1")
fabs = unary("fabs", _fabs, INEXACT, "the magnitude of each real element, as a float")
sign = unary("sign", ops.sign, ANY, "-1, 0 or 1 by the sign of each element, and `x / abs(x)` for complex numbers")
square = unary("square", ops.square, NUMBER, "`x * x`")
reciprocal = unary("reciprocal", ops.reciprocal, INEXACT, "`1 / x`, in floating point even for integers")
conjugate = unary("conjugate", lambda x: ops.conj(x) if x.aval.kind == "c" else x, ANY, "the complex conjugate")
true_divide = scales_widely(binary("true_divide", ops.div, INEXACT, "`x1 / x2`, in floating point"))
float_power = binary("float_power", ops.pow, INEXACT, "`x1 ** x2` in floating point, of the operands' own width")
# fmt: on


@fused("deg")
def angle(z: ArrayLike, deg: bool = False) -> Array:
    """Returns the angle of each complex number from the positive real axis, in radians unless `deg` is set."""
    z = as_array(z, "angle")
    z = ops.convert(z, z.dtype if z.aval.kind in INEXACT else dtypes.default("f"))
    radians = ops.atan2(imag(z), real(z))
    return ops.mul(radians, 180 / math.pi) if deg else radians


def _real_operands(caller: str, x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Array]:
    x, y = promote(caller, x1, x2, at_least=NUMBER)
    if x.aval.kind == "c":
        raise TypeError(f"{caller} is not defined for complex numbers.")
    return x, y


def _overshoots(rest: Array, y: Array) -> Array:
    """Whether division towards zero, which left `rest`, ended above the floor."""
    return ops.and_(ops.ne(rest, 0), ops.ne(ops.lt(rest, 0), ops.lt(y, 0)))


def _mixed_division(caller: str, x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Array] | None:
    """Returns the quotient and remainder of a signed and an unsigned integer, if promotion would wrap the latter."""
    if (sizes := magnitudes(caller, x1, x2)) is None:
        return None
    quotient, rest = ops.div(*sizes), _fmod(*sizes)
    x_negative, y_negative = (ops.lt(z, 0) for z in as_arrays(caller, x1, x2))
    is_negative = ops.or_(x_negative, y_negative)
    if caller != "fmod":
        overshoots = ops.and_(is_negative, ops.ne(rest, 0))
        quotient = ops.select(overshoots, ops.add(quotient, 1), quotient)
        rest = ops.select(overshoots, ops.sub(sizes[1], rest), rest)
    quotient, rest = (ops.convert(z, dtypes.integer(dtypes.bits(z.dtype), True)) for z in (quotient, rest))
    rest_negative = x_negative if caller == "fmod" else y_negative
    return ops.select(is_negative, ops.neg(quotient), quotient), ops.select(rest_negative, ops.neg(rest), rest)


@wraps_last
def fmod(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns the remainder of `x1 / x2` that has the sign of `x1`."""
    mixed = _mixed_division("fmod", x1, x2)
    return mixed[1] if mixed else _fmod(*promote("fmod", x1, x2, at_least=NUMBER))


@wraps_last
@fused()
def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `x1 % x2`, which has the sign of `x2`. An integer modulo 0 is 0."""
    if mixed := _mixed_division("remainder", x1, x2):
        return mixed[1]
    x, y = _real_operands("remainder", x1, x2)
    rest = _fmod(x, y)
    if x.aval.kind == "u":
        return rest
    rest = ops.select(_overshoots(rest, y), ops.add(rest, y), rest)
    if x.aval.kind == "i":
        return rest
    # A zero takes the sign of y too, by arithmetic that keeps its derivative.
    return ops.with_sign_of(rest, y)


@wraps_last
@fused()
def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `x1 // x2`. Dividing an integer by 0 raises nothing, and gives a value of no meaning."""
    mixed = _mixed_division("floor_divide", x1, x2)
    return mixed[0] if mixed else in_32_bits(_floored_quotient, *_real_operands("floor_divide", x1, x2))


def _floored_quotient(x: Array, y: Array) -> Array:
    if x.aval.kind == "u":
        return ops.div(x, y)
    rest = ops.rem(x, y)
    quotient = ops.div(x if x.aval.kind == "i" else ops.sub(x, rest), y)
    quotient = ops.select(_overshoots(rest, y), ops.sub(quotient, 1), quotient)
    if x.aval.kind == "i":
        return quotient
    # The plain quotient has the right sign for a zero, and is the limit where it or `y` is infinite.
    plain = ops.div(x, y)
    is_ordinary = ops.and_(ops.is_finite(plain), ops.is_finite(y))
    return ops.with_sign_of(ops.round_away(ops.select(is_ordinary, quotient, plain)), plain)


@wraps_last
@fused()
def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    """Returns `(x1 // x2, x1 % x2)`."""
    _real_operands("divmod", x1, x2)  # For errors in this function's name.
    return floor_divide(x1, x2), remainder(x1, x2)


def _fixed_exponent(x: Any) -> int | None:
    """Returns the value of an integer scalar that is known while tracing."""
    if isinstance(x, Array | np.ndarray):
        is_fixed = not isinstance(untraced(x), Tracer) and not x.ndim and dtypes.issubdtype(x.dtype, np.integer)
        return int(x) if is_fixed else None
    return operator.index(x) if isinstance(x, int | np.integer) else None


def power(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `x1 ** x2`.

    A fixed integer exponent is multiplied out, and keeps the dtype of `x1`. Integers wrap around on overflow.
    """
    if (exponent := _fixed_exponent(x2)) is not None:
        result = ops.integer_pow(promote("power", x1, at_least=NUMBER)[0], exponent)
        return distinct(result) if result is x1 else result
    x, y = promote("power", x1, x2, at_least=NUMBER)
    if x.aval.kind in INTEGER:
        return ops.wrapping_pow(x, y)
    if type(x2) is not float and (counts := as_array(x2, "power", 1)).aval.kind in INTEGER:
        return ops.pow_by_integers(x, counts)
    return ops.pow(x, y)


@fused()
def fmax(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Like `maximum`, but a NaN loses to any number."""
    x, y = promote_in_order("fmax", x1, x2)
    return ops.select(ops.or_(ops.ordered(ops.gt, x, y), ops.ne(y, y)), x, y)


@fused()
def fmin(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Like `minimum`, but a NaN loses to any number."""
    x, y = promote_in_order("fmin", x1, x2)
    return ops.select(ops.or_(ops.ordered(ops.lt, x, y), ops.ne(y, y)), x, y)


@fused()
def heaviside(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns 0 where `x1` is negative, 1 where it is positive, and `x2` where it is zero."""
    x, at_zero = promote("heaviside", x1, x2, at_least=INEXACT)
    return no_weaker_than(ops.select(ops.eq(x, 0), at_zero, ops.select(ops.lt(x, 0), 0, ops.sign(x))), x1)


def _integer_operands(caller: str, x1: ArrayLike, x2: ArrayLike) -> tuple[Array, Array]:
    x, y = promote(caller, x1, x2)
    if x.aval.kind not in INTEGER:
        raise ValueError(f"{caller} takes integers, not {x.dtype}.")
    return x, y


def gcd(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Returns the greatest common divisor of each pair of integers."""
    x, y = _integer_operands("gcd", x1, x2)
    sizes = magnitudes("gcd", x1, x2)
    return ops.convert(ops.gcd(*sizes), x.dtype) if sizes else no_weaker_than(ops.gcd(x, y), x1, x2)


@fused()
def lcm(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Returns the least common multiple of each pair of integers."""
    x, y = _integer_operands("lcm", x1, x2)
    return no_weaker_than(ops.mul(_abs(x), _abs(ops.div(y, _nonzero_divisor(ops.gcd(x, y))))), x1, x2)


abs = alias(absolute, "abs")
conj = alias(conjugate, "conj")
divide = alias(true_divide, "divide")
mod = alias(remainder, "mod")
pow = alias(power, "pow")
