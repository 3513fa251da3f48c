"""Complex functions where a part is infinite or NaN, as C99 and the array API standard define them and XLA does not.

Each `*_limits` function takes the parts of the operand, a + ib, and of XLA's result, x + iy, and mends the latter.
"""

import math
from collections.abc import Callable

from mini_jax import _ops as ops
from mini_jax._core.array import Array

Parts = tuple[Array, Array]


def _is_infinite(x: Array) -> Array:
    return ops.eq(ops.abs(x), math.inf)


def _signed(size: float, x: Array) -> Array:
    return ops.with_sign_of(ops.full_like(x, size), x)


def is_unbounded(a: Array, b: Array) -> Array:
    return ops.or_(_is_infinite(a), _is_infinite(b))


def _turned(a: Array, b: Array, first: Array, second: Array) -> Parts:
    """`first cos b` and `second sin b`, for two hyperbolic functions of `a`."""
    lost, sine = ops.not_(ops.is_finite(b)), ops.sin(b)
    # Without an angle, a zero stays, and so does one infinite part.
    stays = ops.and_(lost, ops.or_(ops.eq(first, 0), _is_infinite(a)))
    along = ops.select(stays, ops.abs(first), ops.mul(first, ops.cos(b)))
    across = ops.mul(sine, ops.select(ops.eq(sine, 0), _signed(1, second), second))  # Even beside infinity or NaN.
    return along, ops.select(ops.and_(lost, ops.eq(second, 0)), 0, across)


def complex_sinh(a: Array, b: Array) -> Array:
    return ops.complex(*_turned(a, b, ops.sinh(a), ops.cosh(a)))


def complex_cosh(a: Array, b: Array) -> Array:
    return ops.complex(*_turned(a, b, ops.cosh(a), ops.sinh(a)))


def complex_sin(a: Array, b: Array) -> Array:
    return ops.complex(*reversed(_turned(b, a, ops.sinh(b), ops.cosh(b))))


def complex_cos(a: Array, b: Array) -> Array:
    return complex_cosh(ops.neg(b), a)


def exp_limits(a: Array, b: Array, x: Array, y: Array) -> Parts:
    lost = ops.not_(ops.is_finite(b))
    vanishes, grows = ops.and_(lost, ops.eq(a, -math.inf)), ops.and_(lost, ops.eq(a, math.inf))
    y = ops.select(ops.or_(vanishes, ops.eq(b, 0)), _signed(0, b), y)
    return ops.select(vanishes, 0, ops.select(grows, a, x)), y


def expm1_limits(a: Array, b: Array, x: Array, y: Array) -> Parts:
    x, y = exp_limits(a, b, x, y)
    return ops.select(ops.eq(a, -math.inf), -1, x), y


def log_limits(a: Array, b: Array, x: Array, y: Array) -> Parts:
    return ops.select(is_unbounded(a, b), math.inf, x), y


def sqrt_limits(a: Array, b: Array, x: Array, y: Array) -> Parts:
    x = ops.select(ops.or_(_is_infinite(b), ops.eq(a, math.inf)), math.inf, x)
    return x, ops.select(ops.or_(_is_infinite(b), ops.eq(a, -math.inf)), math.inf, y)


def tanh_limits(a: Array, b: Array, x: Array, y: Array) -> Parts:
    far = _is_infinite(a)
    return ops.select(ops.or_(far, ops.eq(a, 0)), ops.sign(a), x), ops.select(
        ops.or_(far, ops.eq(b, 0)), _signed(0, b), y
    )


def asinh_limits(a: Array, b: Array, x: Array, y: Array) -> Parts:
    return x, ops.select(ops.eq(b, 0), b, y)


def acos_limits(a: Array, b: Array, x: Array, y: Array) -> Parts:
    return ops.select(ops.eq(a, 0), math.pi / 2, x), y


def acosh_limits(a: Array, b: Array, x: Array, y: Array) -> Parts:
    return x, ops.select(ops.eq(a, 0), math.pi / 2, ops.select(ops.ne(b, b), b, y))


def atanh_limits(a: Array, b: Array, x: Array, y: Array) -> Parts:
    is_unknown = ops.or_(ops.ne(b, b), ops.and_(ops.ne(a, a), ops.is_finite(b)))
    return ops.select(ops.eq(a, 0), a, x), ops.select(is_unknown, math.nan, y)


def circular(limits: Callable[..., Parts]) -> Callable[..., Parts]:
    """Returns the limits of -i f(iz), given those of an odd hyperbolic function f."""

    def swapped(a: Array, b: Array, x: Array, y: Array) -> Parts:
        y, x = limits(b, a, y, x)
        return x, y

    return swapped
