"""The trigonometric functions and their inverses."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core.array import Array
from mini_jax._core.dtypes import bool_, float32, float64, int64
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node
from mini_jax.lax._special_series import polynomial, where
from mini_jax.lax._vectorised.bits import flipped_by, low_bits
from mini_jax.lax._vectorised.loops import formula, in_one_loop, is_worth_a_formula

_INVERSE_PI = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF  # Times 2²⁰⁰.
_HALF_PI = 0xC90FDAA22168C234C4C6628B80DC1CD129  # Times 2¹³⁵.
_EXPONENTS = (
    25,
    51,
    77,
    103,
)  # Where the ranges start that share a window on the digits of 1/π. The first has all below.

_SINE = [3.14159263308, -5.16770913774, 2.55005759469, -0.598157016975, 0.0773756815445]  # sin(πr) / r, in r².
# tan(πr/2) / r, as a quotient in r².
_TANGENT = [1.57079632685, -0.43169335087, 0.0102954950822], [1, -1.0972915505, 0.0972978622148]
# (atan(t) / t - 1) / t², in t², up to t = tan(π/8).
_ARCTANGENT = {
    float32: [-0.333333154232, 0.199984839789, -0.142437384108, 0.105951373073, -0.060811502789],
    float64: [-0.3333333333333333, 0.1999999999999548, -0.14285714284657894, 0.11111111014561013, -0.09090904549884611,
              0.07692182535116648, -0.06664502215671447, 0.058580687568615106, -0.05085030492810941,
              0.03921955253255129, -0.019162068915902577],
}  # fmt: skip


def _pieces(digits: int, point: int, ends: list[int]) -> list[float]:
    """Cuts `digits / 2**point` at some places after the point. A piece ends at each, and the last has the rest."""
    pieces = []
    for end in ends:
        head, digits = divmod(digits, 1 << (point - end))
        pieces.append(math.ldexp(head, -end))
    return [*pieces, math.ldexp(digits, -point)]


def _in_steps(size: Array, steps: int) -> tuple[Array, Array, Array]:
    """Measures a float32 angle in steps of π or π/2, less an even number of them.

    Returns a whole number, a part of moderate size, and a small correction. This is Payne and Hanek's reduction: the
    digits of 1/π that could only add even numbers are left out, and the products with the next 58 are exact.
    """
    windows = [
        _pieces(steps * _INVERSE_PI % (1 << (225 - start)), 200, [start + 4, start + 33]) for start in _EXPONENTS
    ]
    factors: list[Any] = [ops.scalar(piece, float64) for piece in windows[0]]
    wide = ops.convert(size, float64)
    for start, window in zip(_EXPONENTS[1:], windows[1:]):
        factors = [where(wide >= 2.0**start, piece, factor) for piece, factor in zip(window, factors)]
    head, middle, tail = (wide * factor for factor in factors)
    whole = ops.round_even(head)
    return whole, (head - whole) + middle, tail


def _sine_of_half_turns(whole: Array, rest: Array) -> Array:
    value = ops.convert(rest * polynomial(rest * rest, _SINE), float32)
    return flipped_by(value, ops.shift_left(low_bits(whole), 31))


@formula(ops.sin, float32)
def _sin(x: Array) -> Array:
    whole, part, tail = _in_steps(abs(x), 1)
    nearest = ops.round_even(part)
    return flipped_by(_sine_of_half_turns(whole + nearest, (part - nearest) + tail), x)


@formula(ops.cos, float32)
def _cos(x: Array) -> Array:
    whole, part, tail = _in_steps(abs(x), 1)
    below = ops.floor(part)
    return _sine_of_half_turns(whole + below, ((below + 0.5) - part) - tail)


@formula(ops.tan, float32)
def _tan(x: Array) -> Array:
    whole, part, tail = _in_steps(abs(x), 2)
    nearest = ops.round_even(part)
    rest, is_odd = (part - nearest) + tail, ops.and_(low_bits(whole + nearest), 1) == 1
    top, bottom = rest * polynomial(rest * rest, _TANGENT[0]), polynomial(rest * rest, _TANGENT[1])
    return flipped_by(ops.convert(where(is_odd, -bottom, top) / where(is_odd, top, bottom), float32), x)


_FAR = 2.0**26  # Below it, the number of quarter turns times 27 digits of π/2 is exact.


def _near_sine_and_cosine(x: Array) -> tuple[Array, Array]:
    """Both functions of a float64 angle below `_FAR`, by Cody and Waite's reduction and Taylor's series."""
    first, second, third, fourth = _pieces(_HALF_PI, 135, [26, 53, 80])
    turns = ops.round_even(abs(x) * (2 / math.pi))
    exact = (abs(x) - turns * first) - turns * second
    head = exact - turns * third
    tail = ((exact - head) - turns * third) - turns * fourth
    square = head * head
    odd, even = (
        square * polynomial(square, [(-1) ** (n // 2) / math.factorial(n) for n in range(start, 18, 2)])
        for start in (3, 2)
    )
    sine, cosine = head + (head * odd + tail * (1 + even)), 1 + (even - head * tail)
    quadrant = ops.convert(low_bits(turns), int64)
    is_odd = ops.and_(quadrant, 1) == 1
    return (
        flipped_by(flipped_by(where(is_odd, cosine, sine), ops.shift_left(quadrant, 62)), x),
        flipped_by(where(is_odd, sine, cosine), ops.shift_left(quadrant + 1, 62)),
    )


_NEAR = {
    ops.sin: lambda x: _near_sine_and_cosine(x)[0],
    ops.cos: lambda x: _near_sine_and_cosine(x)[1],
    ops.tan: lambda x: ops.div(*_near_sine_and_cosine(x)),
}


@FASTER_FORMS.rule(*_NEAR)
def turn_by_formula_if_near(node: Node) -> Any:
    """Any float64 would take a thousand digits of π, so an array with a huge angle is left to the library."""
    if node.out.dtype != float64 or not is_worth_a_formula(node) or node.scope.is_partitioned:
        return None
    return lambda x: lax.cond(
        ops.reduce_or(abs(x) >= _FAR, range(x.ndim)),
        lambda: ops.stablehlo(node.primitive.hlo, [x], [node.out])[0],
        lambda: in_one_loop(_NEAR[node.primitive], [x], node.out),
    )


def _angle(rise: Array, run: Array, is_behind: Array, dtype: Any) -> Array:
    """The angle from 0 to π of a point whose sizes are in float64, to the precision of `dtype`."""
    is_steep = rise > run
    low, high = where(is_steep, run, rise), where(is_steep, rise, run)
    is_diagonal = low > high * math.tan(math.pi / 8)
    if dtype == float64:  # Their sum must not overflow, nor their difference vanish.
        low, high = (size * where(high > 2, 0.5, ops.full_like(size, 2.0**60)) for size in (low, high))
    t = where(is_diagonal, low - high, low) / where(is_diagonal, low + high, high)
    eighths = where(is_diagonal, 1, where(is_steep, 2, ops.full_like(t, 0)))
    eighths, t = where(is_behind, 4 - eighths, eighths), where(is_steep != is_behind, -t, t)
    quarter, rest = _pieces(_HALF_PI, 136, [50])
    return eighths * quarter + (t + (t * (t * t) * polynomial(t * t, _ARCTANGENT[dtype]) + eighths * rest))


@formula(ops.atan2, float32, float64)
def _atan2(y: Array, x: Array) -> Array:
    are_infinite = (abs(x) == math.inf) & (abs(y) == math.inf)
    rise, run = where(are_infinite, 1, abs(y)), where(are_infinite | ((x == 0) & (y == 0)), 1, abs(x))
    angle = _angle(ops.convert(rise, float64), ops.convert(run, float64), ops.signbit(x), x.dtype)
    return flipped_by(ops.convert(angle, x.dtype), y)


@formula(ops.atan, float32, float64)
def _atan(x: Array) -> Array:
    return _atan2(x, ops.full_like(x, 1))


def _legs(x: Array) -> tuple[Array, Array]:
    """The legs, in float64, of the right triangle with hypotenuse 1 and one leg |x|."""
    size = ops.convert(abs(x), float64)
    return size, ops.sqrt(where(size < 0.5, 1 - size * size, (1 - size) * (1 + size)))


@formula(ops.asin, float32, float64)
def _asin(x: Array) -> Array:
    return flipped_by(ops.convert(_angle(*_legs(x), ops.scalar(False, bool_), x.dtype), x.dtype), x)


@formula(ops.acos, float32, float64)
def _acos(x: Array) -> Array:
    return ops.convert(_angle(*_legs(x)[::-1], x < 0, x.dtype), x.dtype)
