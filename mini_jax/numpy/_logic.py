"""Comparisons, logic and operations on bits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import ANY, INEXACT, INTEGER, NUMBER
from mini_jax._core.types import broadcast_shapes
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays, check_ranks, promote, refuse_out, widened
from mini_jax._ops.sizes.dimensions import are_equal
from mini_jax._staged.fused import fused
from mini_jax.numpy._conversion import asarray
from mini_jax.numpy._mixed_integers import comparable, difference, would_wrap
from mini_jax.numpy._tables import alias, binary, is_beyond, named, unary
from mini_jax.numpy._ufunc import as_ufunc

__all__ = [
    "allclose", "array_equal", "array_equiv", "bitwise_and", "bitwise_count", "bitwise_invert", "bitwise_left_shift",
    "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "equal", "greater", "greater_equal", "invert",
    "isclose", "iscomplex", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal", "left_shift", "less",
    "less_equal", "logical_and", "logical_not", "logical_or", "logical_xor", "not_equal", "right_shift",
]  # fmt: skip


def _comparison(name: str, op: Any, symbol: str) -> Callable[[ArrayLike, ArrayLike], Array]:
    def compare(x: Any, y: Any, /) -> Array:
        # An integer beyond the range compares with every element as it does with 0, and must not wrap around.
        if type(y) is int and type(x) is not int and is_beyond(y, x := as_array(x, name, 0)):
            return ops.full(x.shape, op.host(0, 1 if y > 0 else -1), dtypes.bool_)
        if type(x) is int and type(y) is not int and is_beyond(x, y := as_array(y, name, 1)):
            return ops.full(y.shape, op.host(1 if x > 0 else -1, 0), dtypes.bool_)
        if op in (ops.eq, ops.ne) and all(getattr(z, "dtype", None) is dtypes.float0 for z in (x, y)):
            return ops.full(np.broadcast_shapes(x.shape, y.shape), op is ops.eq, dtypes.bool_)  # It has one value.
        x, y = promote(name, *comparable(name, x, y))
        return op(x, y) if op in (ops.eq, ops.ne) else ops.ordered(op, x, y)

    order = "" if op in (ops.eq, ops.ne) else " Complex numbers are ordered by real part, then imaginary part."
    return named(compare, name, f"Returns `x {symbol} y` for each pair of elements.{order}")


equal, not_equal = _comparison("equal", ops.eq, "=="), _comparison("not_equal", ops.ne, "!=")
less, less_equal = _comparison("less", ops.lt, "<"), _comparison("less_equal", ops.le, "<=")
greater, greater_equal = _comparison("greater", ops.gt, ">"), _comparison("greater_equal", ops.ge, ">=")


def truth(x: Array) -> Array:
    """Returns whether each element is not zero."""
    return x if x.aval.kind == "b" else ops.ne(x, 0)


def _truths(caller: str, x: ArrayLike, y: ArrayLike) -> list[Array]:
    arrays = as_arrays(caller, x, y)
    check_ranks(caller, arrays)
    return list(map(truth, arrays))


@as_ufunc(identity=True, associative=True)
def logical_and(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns whether both of each pair are non-zero."""
    return ops.and_(*_truths("logical_and", x, y))


@as_ufunc(identity=False, associative=True)
def logical_or(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns whether either of each pair is non-zero."""
    return ops.or_(*_truths("logical_or", x, y))


@as_ufunc(identity=False, associative=True)
def logical_xor(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns whether exactly one of each pair is non-zero."""
    return ops.xor(*_truths("logical_xor", x, y))


@as_ufunc(identity=-1, associative=True)
def bitwise_and(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns `x & y`, for integers or booleans."""
    return ops.and_(*promote("bitwise_and", x, y))


@as_ufunc(identity=0, associative=True)
def bitwise_or(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns `x | y`, for integers or booleans."""
    return ops.or_(*promote("bitwise_or", x, y))


@as_ufunc(identity=0, associative=True)
def bitwise_xor(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns `x ^ y`, for integers or booleans."""
    return ops.xor(*promote("bitwise_xor", x, y))


def right_shift(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `x1 >> x2`, which keeps the sign of a signed integer."""
    x, y = promote("right_shift", x1, x2, at_least=NUMBER)
    is_unsigned = x.aval.kind == "u" or (would_wrap(x1, x2) and as_array(x1, "right_shift").aval.kind == "u")
    return (ops.shift_right_logical if is_unsigned else ops.shift_right_arithmetic)(x, y)


def _count_bits(x: Array) -> Array:
    return ops.convert(ops.population_count(ops.abs(x) if x.aval.kind == "i" else x), dtypes.integer(8, False))


def _on_parts(test: Callable, combine: Callable, of_integers: bool, x: Array) -> Array:
    """Applies a test of floats to an array of any dtype."""
    if x.aval.kind == "c":
        return combine(test(ops.real(x)), test(ops.imag(x)))
    return test(x) if x.aval.kind == "f" else ops.full(x.shape, of_integers, dtypes.bool_)


def _has_imaginary_part(x: Array) -> Array:
    return ops.ne(ops.imag(x), 0) if x.aval.kind == "c" else ops.full(x.shape, False, dtypes.bool_)


# fmt: off
logical_not = unary("logical_not", lambda x: ops.not_(truth(x)), ANY, "whether each element is zero")
invert = unary("invert", ops.not_, ANY, "`~x`, for integers or booleans")
left_shift = binary(
    "left_shift", ops.shift_left, NUMBER, "`x1 << x2`. A shift by the width or more, or a negative one, gives 0")
bitwise_count = unary("bitwise_count", _count_bits, NUMBER, "the number of 1 bits in each magnitude, as uint8")

isnan = unary("isnan", lambda x: ops.ne(x, x), ANY, "whether each element, or either part of a complex one, is NaN")
# fmt: on


def isfinite(x: ArrayLike, /) -> Array:
    """Returns whether each element is neither infinite nor NaN."""
    return _on_parts(ops.is_finite, ops.and_, True, as_array(x, "isfinite"))


def isinf(x: ArrayLike, /) -> Array:
    """Returns whether each element, or either part of a complex one, is infinite."""
    return _on_parts(lambda part: ops.eq(ops.abs(part), math.inf), ops.or_, False, as_array(x, "isinf"))


def iscomplex(x: ArrayLike) -> Array:
    """Returns whether each element has a non-zero imaginary part."""
    return _has_imaginary_part(as_array(x, "iscomplex"))


def isreal(x: ArrayLike) -> Array:
    """Returns whether each element has a zero imaginary part."""
    return ops.not_(_has_imaginary_part(as_array(x, "isreal")))


def _is_infinity(caller: str, x: ArrayLike, infinity: float, out: None) -> Array:
    refuse_out(caller, out)
    if (x := as_array(x, caller)).aval.kind == "c":
        raise ValueError(f"{caller}: a complex infinity has no sign. Test the real and imaginary parts.")
    return ops.eq(x, infinity) if x.aval.kind == "f" else ops.full(x.shape, False, dtypes.bool_)


def isposinf(x: ArrayLike, /, out: None = None) -> Array:
    """Returns whether each element is +inf."""
    return _is_infinity("isposinf", x, math.inf, out)


def isneginf(x: ArrayLike, /, out: None = None) -> Array:
    """Returns whether each element is -inf."""
    return _is_infinity("isneginf", x, -math.inf, out)


def _all(x: Array) -> Array:
    return ops.reduce_and(x, tuple(range(x.ndim)))


@fused("equal_nan")
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> Array:
    """Returns whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    is_mixed = would_wrap(a, b)
    a, b = promote("isclose", *comparable("isclose", a, b))
    if a.aval.kind == "x":
        return ops.eq(a, b)
    if is_mixed:
        distance, size = (ops.abs(ops.add(ops.real(z), ops.imag(z))) for z in (ops.sub(a, b), b))
    elif a.aval.kind in INTEGER:
        real = dtypes.to_inexact(a.dtype)
        distance, size = ops.abs(difference(a, b, real)), ops.abs(ops.convert(b, real))
    else:
        a, b = map(widened, promote("isclose", a, b, at_least=INEXACT))
        distance, size = ops.abs(ops.sub(a, b)), ops.abs(b)
    rtol, atol = (ops.convert(x, size.dtype) for x in as_arrays("isclose", a, b, rtol, atol)[2:])
    within = ops.le(distance, ops.add(atol, ops.mul(rtol, size)))
    close = ops.or_(ops.eq(a, b), ops.and_(within, ops.and_(isfinite(a), isfinite(b))))
    return ops.or_(close, ops.and_(isnan(a), isnan(b))) if equal_nan else close


def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-05, atol: ArrayLike = 1e-08, equal_nan: bool = False
) -> Array:
    """Returns whether `isclose` holds everywhere, as a 0-d array."""
    return _all(isclose(as_array(a, "allclose", 0), as_array(b, "allclose", 1), rtol, atol, equal_nan))


def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Array:
    """Returns whether two arrays have the same shape and elements, as a 0-d array."""
    x, y = asarray(a1), asarray(a2)
    if x.shape != y.shape:
        if x.ndim == y.ndim and not any(answer is False for answer in map(are_equal, x.shape, y.shape)):
            raise ValueError(f"array_equal: the shapes {x.shape} and {y.shape} are equal only for some sizes.")
        return ops.scalar(False, dtypes.bool_)
    same = equal(x, y)
    return _all(ops.or_(same, ops.and_(isnan(x), isnan(y))) if equal_nan else same)


def array_equiv(a1: ArrayLike, a2: ArrayLike) -> Array:
    """Returns whether two arrays broadcast together and are then equal, as a 0-d array."""
    x, y = asarray(a1), asarray(a2)
    try:
        broadcast_shapes([x.shape, y.shape])
    except ValueError:
        return ops.scalar(False, dtypes.bool_)
    return _all(equal(x, y))


bitwise_invert = alias(invert, "bitwise_invert")
bitwise_left_shift = alias(left_shift, "bitwise_left_shift")
bitwise_not = alias(invert, "bitwise_not")
bitwise_right_shift = alias(right_shift, "bitwise_right_shift")
