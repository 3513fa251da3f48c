"""Rounding, and taking floating-point numbers apart."""

import math
import operator
from collections.abc import Callable

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import ANY, BITS, INEXACT
from mini_jax._core.tracing import concrete
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays, check_ranks, no_weaker_than, promote, refuse_out
from mini_jax._staged.fused import fused
from mini_jax.numpy._tables import alias, binary, strong, unary

__all__ = [
    "around", "ceil", "copysign", "floor", "frexp", "ldexp", "modf", "nan_to_num", "nextafter", "rint", "round",
    "signbit", "spacing", "trunc",
]  # fmt: skip


def _on_each_part(function: Callable[[Array], Array], x: Array) -> Array:
    return ops.complex(function(ops.real(x)), function(ops.imag(x))) if x.aval.kind == "c" else function(x)


def _real_float(caller: str, x: ArrayLike) -> Array:
    (x,) = promote(caller, x, at_least=INEXACT)
    if x.aval.kind == "c":
        raise TypeError(f"{caller} takes real numbers, not {x.dtype}.")
    return x


floor = unary("floor", lambda x: x if x.aval.kind in BITS else ops.floor(x), ANY, "each element rounded down")
ceil = unary("ceil", lambda x: x if x.aval.kind in BITS else ops.ceil(x), ANY, "each element rounded up")
nextafter = binary("nextafter", ops.nextafter, INEXACT, "the float next to `x1` in the direction of `x2`")


@fused()
def trunc(x: ArrayLike) -> Array:
    """Returns each element rounded towards zero."""
    x = as_array(x, "trunc")
    return x if x.aval.kind in BITS else ops.select(ops.lt(x, 0), ops.ceil(x), ops.floor(x))


def rint(x: ArrayLike, /) -> Array:
    """Returns the nearest whole numbers, as floats. Halves go to the even one."""
    x = as_array(x, "rint")
    return ops.convert(x, dtypes.default("f")) if x.aval.kind in BITS else _on_each_part(ops.round_even, x)


def _round_integers(x: Array, step: int) -> Array:
    if step // 2 > dtypes.extreme(x.dtype, True):
        return ops.full_like(x, 0)
    # Counting in half steps, since a whole one need not fit in the dtype.
    half = ops.scalar(step // 2, x.dtype, True)
    halves, rest = ops.div(x, half), ops.rem(x, half)
    odd = ops.rem(halves, 2)
    goes_out = ops.or_(ops.ne(rest, 0), ops.ne(ops.rem(ops.div(halves, 2), 2), 0))
    return ops.mul(ops.select(goes_out, ops.add(halves, odd), ops.sub(halves, odd)), half)


def _round_floats(x: Array, decimals: int) -> Array:
    wide = ops.convert(x, dtypes.float32) if dtypes.bits(x.dtype) < 32 else x
    if abs(decimals) > math.log10(dtypes.finfo(wide.dtype).max):
        return ops.stop_gradient(x) if decimals > 0 else ops.select(ops.is_finite(x), 0, ops.stop_gradient(x))
    there, back = (ops.mul, ops.div) if decimals > 0 else (ops.div, ops.mul)
    scale = 10.0 ** abs(decimals)
    scaled = ops.round_even(there(wide, scale))
    # What overflows when it is scaled has no such digits to lose.
    rounded = ops.select(ops.is_finite(scaled), back(scaled, scale), ops.stop_gradient(wide))
    return ops.convert(rounded, x.dtype, x.weak_type)


@fused("decimals")
def _round(x: Array, decimals: int) -> Array:
    if x.aval.kind in dtypes.INTEGER:
        return x if decimals >= 0 else _round_integers(x, 10 ** min(-decimals, 21))
    if x.aval.kind not in INEXACT:
        raise ValueError(f"round takes numbers, not {x.dtype}.")
    return _on_each_part(lambda part: _round_floats(part, decimals) if decimals else ops.round_even(part), x)


def round(a: ArrayLike, decimals: int = 0, out: None = None) -> Array:
    """Returns `a` rounded to a number of decimals, which may be negative. Halves go to the even neighbour."""
    refuse_out("round", out)
    return _round(as_array(a, "round"), operator.index(concrete(decimals, "round needs one for `decimals`.")))


@fused()
def modf(x: ArrayLike, /, out: None = None) -> tuple[Array, Array]:
    """Returns the fractional and the whole part of each element, both with its sign."""
    refuse_out("modf", out)
    whole = trunc(x := _real_float("modf", x))
    return ops.with_sign_of(ops.select(ops.eq(ops.abs(x), math.inf), 0, ops.sub(x, whole)), x), whole


def signbit(x: ArrayLike, /) -> Array:
    """Returns whether each element has its sign bit set, as negative numbers and -0.0 do."""
    x = as_array(x, "signbit")
    if x.aval.kind == "c":
        raise ValueError("signbit takes real numbers, as complex ones have no sign.")
    return ops.signbit(x) if x.aval.kind == "f" else ops.lt(x, ops.full_like(x, 0, ()))


@fused()
def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns the magnitude of `x1` with the sign of `x2`, as a float."""
    x, y = promote("copysign", x1, x2, at_least=INEXACT)
    x = _real_float("copysign", x)
    return no_weaker_than(ops.select(ops.ne(ops.signbit(x), ops.signbit(y)), ops.neg(x), x), y)


@fused()
def spacing(x: ArrayLike, /) -> Array:
    """Returns the step from each element to the next float away from zero; for float16 it is upwards, as in NumPy."""
    (x,) = promote("spacing", x, at_least=INEXACT)
    if x.aval.kind == "c":
        raise ValueError("spacing takes real numbers, as complex ones have no next.")
    x = ops.stop_gradient(strong(x))
    top = ops.full_like(x, dtypes.extreme(x.dtype, True), ())
    outwards = top if x.dtype == np.float16 else copysign(top, x)
    step = ops.select(ops.lt(ops.abs(x), top), ops.sub(ops.nextafter(x, outwards), x), math.nan)
    # XLA flushes a subnormal difference to zero.
    return ops.select(ops.eq(step, 0), ops.nextafter(ops.full_like(x, 0, ()), outwards), step)


def frexp(x: ArrayLike, /) -> tuple[Array, Array]:
    """Returns `(m, e)` with `x == m * 2**e`, where `0.5 <= abs(m) < 1` and `e` is int32."""
    x = strong(_real_float("frexp", x))
    exponent = ops.exponent(x)
    return ops.ldexp(x, ops.neg(exponent)), exponent


def ldexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `x1 * 2**x2` for integers `x2`, even where the power alone would overflow."""
    x, exponent = as_arrays("ldexp", x1, x2)
    if x.aval.kind == "c" or exponent.aval.kind not in BITS:
        raise ValueError(f"ldexp takes real numbers and integer exponents, not {x.dtype} and {exponent.dtype}.")
    check_ranks("ldexp", [x, exponent])
    if dtypes.bits(exponent.dtype) >= 32 and exponent.dtype != dtypes.int32:
        exponent = ops.min(exponent if exponent.aval.kind == "u" else ops.max(exponent, -(2**15)), 2**15)
    return ops.ldexp(strong(_real_float("ldexp", x)), ops.convert(exponent, dtypes.int32))


@fused("copy")
def nan_to_num(
    x: ArrayLike,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> Array:
    """Returns `x` with NaN and the infinities replaced, by default by 0 and the largest floats. `x` never changes."""
    x = as_array(x, "nan_to_num")
    if x.aval.kind not in INEXACT:
        return x
    limits = dtypes.finfo(x.dtype)
    stand_ins = nan, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf

    def replace(part: Array) -> Array:
        result = part
        places = ops.ne(part, part), ops.eq(part, math.inf), ops.eq(part, -math.inf)
        for place, value in zip(places, as_arrays("nan_to_num", *stand_ins)):
            result = ops.select(place, ops.convert(value, part.dtype), result)
        return result

    return _on_each_part(replace, x)


around = alias(round, "around")
