"""Elementwise arithmetic, rounding, complex parts and bit operations."""

import builtins
import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import ANY, BITS, COMPLEX, FLOAT, INTEGER, NUMBER, REAL
from mini_jax._core.primitive import Target, is_exotic
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import zero_for
from mini_jax._ops.complex_limits import is_unbounded
from mini_jax._ops.families import Elementwise, LinearElementwise, binary, unary

__all__ = [
    "abs", "add", "and_", "ceil", "clz", "complex", "conj", "div", "floor", "imag", "integer_pow", "integer_pow_p",
    "max", "min", "mul", "neg", "nextafter", "not_", "or_", "population_count", "real", "reciprocal", "rem",
    "round_away", "round_even", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "square",
    "steep_mul", "sub", "xor",
]  # fmt: skip


# NumPy forms of the operations whose edge cases XLA defines differently.


def _host_rem(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.fmod(x, y) if x.dtype.kind == "f" else np.where(y == 0, x, np.fmod(x, y))


def _host_div(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "fc":
        return np.true_divide(x, y)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _host_extreme(choose: np.ufunc, of_zeros: Callable) -> Callable:
    def extreme(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        result = choose(x, y)
        if x.dtype.kind == "f" and np.count_nonzero(result) < result.size:  # XLA holds that -0 is below 0.
            return np.where(x == y, np.where(x == 0, of_zeros(x, y), x), result)
        return result

    return extreme


def _host_sign(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind == "c":
        size = np.abs(x)
        return np.where(x == 0, 0, _host_complex(x.real / size, x.imag / size))
    return np.copysign(np.sign(x), x) if x.dtype.kind == "f" else np.sign(x)


def _host_complex(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    result = np.empty(np.broadcast_shapes(x.shape, y.shape), dtypes.to_complex(x.dtype))
    result.real, result.imag = x, y
    return result


def _viewed(kind: str, fun: Callable) -> Callable:
    """Applies `fun` to integers read as signed ("i") or unsigned ("u")."""
    return lambda *xs: np.asarray(fun(*[x.view(f"{kind}{x.itemsize}") for x in xs])).astype(xs[0].dtype)


def _host_clz(x: np.ndarray) -> np.ndarray:
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | (x >> shift)
    return 8 * x.itemsize - np.bitwise_count(x)


# Derivatives that take more than a line.


def _same(t: Any, *values: Any) -> Any:
    return t


def _negated(t: Any, *values: Any) -> Any:
    return neg(t)


def _winners_share(t: Array, x: Array, other: Array, z: Array) -> Array:
    """The tangent of max or min: all for the winner, and half each in a tie. Selecting keeps out a loser's NaN."""
    return ops.select(ops.eq(x, z), ops.select(ops.eq(other, z), mul(t, 0.5), t), 0)


def _divisors_share(t: Array, x: Array, y: Array, z: Array) -> Array:
    # The negation keeps XLA from turning (x / y) / y into x / y², in which the square can overflow.
    return steep_mul(t, div(neg(z), y))


def _modulus_share(t: Array, x: Array, y: Array, z: Array) -> Array:
    return mul(t, round_even(div(sub(z, x), y)))


def _abs_partial(t: Array, x: Array, y: Array) -> Array:
    if x.aval.kind == "c":
        return real(mul(t, conj(sign(x))))
    return mul(t, ops.select(ops.ge(x, 0), ops.scalar(1, x.dtype, True), -1))


def _lexicographic(beats: str) -> Callable:
    """max or min of complex numbers: by real part, and then by imaginary part."""

    def extreme(x: Array, y: Array) -> Array:
        wins = ops.ordered(getattr(ops, beats), x, y)
        return ops.select(or_(ops.ne(x, x), and_(wins, ops.eq(y, y))), x, y)

    return extreme


class _Extreme(Elementwise):
    def expansion(self, avals: Sequence[ShapedArray]) -> Callable | None:
        return _lexicographic("gt" if self.name == "max" else "lt") if avals[0].kind == "c" else None


class _Abs(Elementwise):
    def legalizer(self, target: Target, out: ShapedArray, x: ShapedArray) -> Callable | None:
        return self._infinite_beside_nan if x.kind == "c" else None

    def _infinite_beside_nan(self, out: ShapedArray, z: Array) -> Array:
        return ops.select(is_unbounded(real(z), imag(z)), np.inf, self(z))


class _Sign(Elementwise):
    def expansion(self, avals: Sequence[ShapedArray]) -> Callable | None:
        return (lambda x: min(x, 1)) if avals[0].kind == "u" else None  # StableHLO has no unsigned form.

    def legalizer(self, target: Target, out: ShapedArray, x: ShapedArray) -> Callable | None:
        return self._positive_at_zero if x.kind == "c" else None

    def _positive_at_zero(self, out: ShapedArray, z: Array) -> Array:
        return ops.select(ops.eq(z, 0), 0, self(z))

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        (x,), (t,) = primals, tangents
        out = sign(x)
        if x.aval.kind != "c":
            return out, zero_for(out)
        turn = div(imag(mul(t, conj(out))), ops.select(ops.eq(x, 0), 1, abs(x)))
        return out, mul(complex(0, turn), out)


def _complex_square(z: Array) -> Array:
    """Factors the real part, whose two squares may cancel or overflow."""
    a, b = real(z), imag(z)
    cancels = and_(ops.eq(abs(a), abs(b)), ops.is_finite(a))
    return complex(ops.select(cancels, 0, mul(sub(a, b), add(a, b))), mul(2, mul(a, b)))


class _Square(Elementwise):
    def expansion(self, avals: Sequence[ShapedArray]) -> Callable | None:
        return _complex_square if avals[0].kind == "c" else self.expand


class _NextAfter(Elementwise):
    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        return None if is_exotic(out) else np.nextafter  # Not through float32, whose steps are finer.


class _Complex(LinearElementwise):
    def infer(self, *avals: ShapedArray) -> ShapedArray:
        if avals[0].dtype not in (dtypes.float32, dtypes.float64):
            raise TypeError(f"complex takes float32 or float64 parts, not {avals[0]}.")
        return super().infer(*avals)


# fmt: off
add: Elementwise = LinearElementwise(
    "add", NUMBER, hlo="stablehlo.add", host=np.add, mask_role="carries",
    partials=[_same, _same], adjoints=[_same, _same])
sub = LinearElementwise(
    "sub", NUMBER, hlo="stablehlo.subtract", host=np.subtract, mask_role="carries",
    partials=[_same, _negated], adjoints=[_same, _negated])
neg = LinearElementwise(
    "neg", NUMBER, hlo="stablehlo.negate", host=np.negative, mask_role="carries",
    partials=[_negated], adjoints=[_negated])
mul: Elementwise = LinearElementwise(
    "mul", NUMBER, hlo="stablehlo.multiply", host=np.multiply, mask_role="scales",
    partials=[lambda t, x, y, z: mul(t, y), lambda t, x, y, z: mul(x, t)],
    adjoints=[lambda ct, x, y: mul(ct, y), lambda ct, x, y: mul(x, ct)])
# A tangent times a slope that can be infinite where the operand is finite; see `_transforms/masks.py`.
steep_mul: Elementwise = LinearElementwise(
    "steep_mul", NUMBER, expand=lambda x, y: mul(x, y), host=np.multiply, mask_role="scales",
    partials=[lambda t, x, y, z: steep_mul(t, y), lambda t, x, y, z: steep_mul(x, t)],
    adjoints=[lambda ct, x, y: mul(ct, y), lambda ct, x, y: mul(x, ct)])
div: Elementwise = LinearElementwise(
    "div", NUMBER, hlo="stablehlo.divide", host=_host_div, mask_role="scales",
    partials=[lambda t, x, y, z: div(t, y), _divisors_share],
    adjoints=[lambda ct, x, y: div(ct, y), None])
rem = Elementwise("rem", REAL, hlo="stablehlo.remainder", host=_host_rem, partials=[_same, _modulus_share])
square: Elementwise = _Square(
    "square", NUMBER, expand=lambda x: mul(x, x), host=np.square, partials=[lambda t, x, y: mul(t, mul(2, x))])

max: Elementwise = _Extreme(
    "max", ANY, hlo="stablehlo.maximum", host=_host_extreme(np.maximum, np.add),
    partials=[_winners_share, lambda t, x, y, z: _winners_share(t, y, x, z)])
min: Elementwise = _Extreme(
    "min", ANY, hlo="stablehlo.minimum", host=_host_extreme(np.minimum, lambda x, y: -(-x - y)),
    partials=max.partials)
abs = _Abs("abs", "ifc", hlo="stablehlo.abs", host=np.abs, result=dtypes.to_real, partials=[_abs_partial])
sign = _Sign("sign", NUMBER, hlo="stablehlo.sign", host=_host_sign)
floor = unary("floor", FLOAT, hlo="stablehlo.floor", host=np.floor)
ceil = unary("ceil", FLOAT, hlo="stablehlo.ceil", host=np.ceil)
nextafter = _NextAfter("nextafter", FLOAT, hlo="chlo.next_after", partials=[_same, None])

real: Elementwise = LinearElementwise(
    "real", COMPLEX, hlo="stablehlo.real", host=np.real, result=dtypes.to_real, mask_role="carries",
    partials=[lambda t, x, y: real(t)], adjoints=[lambda ct, x: complex(ct, 0)])
imag: Elementwise = LinearElementwise(
    "imag", COMPLEX, hlo="stablehlo.imag", host=np.imag, result=dtypes.to_real, mask_role="carries",
    partials=[lambda t, x, y: imag(t)], adjoints=[lambda ct, x: complex(0, neg(ct))])
complex: Elementwise = _Complex(
    "complex", FLOAT, hlo="stablehlo.complex", host=_host_complex, result=dtypes.to_complex, mask_role="carries",
    partials=[lambda t, x, y, z: complex(t, 0), lambda t, x, y, z: complex(0, t)],
    adjoints=[lambda ct, x, y: real(ct), lambda ct, x, y: neg(imag(ct))])
conj: Elementwise = LinearElementwise(
    "conj", COMPLEX, expand=lambda x: complex(real(x), neg(imag(x))), host=np.conj, mask_role="carries",
    partials=[lambda t, x, y: conj(t)], adjoints=[lambda ct, x: conj(ct)])

not_ = unary("not", BITS, hlo="stablehlo.not", host=np.invert)
and_: Elementwise = binary("and", BITS, hlo="stablehlo.and", host=np.bitwise_and)
or_: Elementwise = binary("or", BITS, hlo="stablehlo.or", host=np.bitwise_or)
xor: Elementwise = binary("xor", BITS, hlo="stablehlo.xor", host=np.bitwise_xor)
shift_left: Elementwise = binary("shift_left", INTEGER, hlo="stablehlo.shift_left", host=_viewed("u", np.left_shift))
shift_right_logical: Elementwise = binary(
    "shift_right_logical", INTEGER, hlo="stablehlo.shift_right_logical", host=_viewed("u", np.right_shift))
shift_right_arithmetic = binary(
    "shift_right_arithmetic", INTEGER, hlo="stablehlo.shift_right_arithmetic", host=_viewed("i", np.right_shift))
population_count = unary("population_count", INTEGER, hlo="stablehlo.popcnt", host=_viewed("u", np.bitwise_count))
clz = unary("clz", INTEGER, hlo="stablehlo.count_leading_zeros", host=_viewed("u", _host_clz))
# fmt: on


def reciprocal(x: Array) -> Array:
    return div(1, x)


class RoundingMethod(enum.IntEnum):
    """Where `lax.round` sends a value that lies halfway between two whole numbers."""

    AWAY_FROM_ZERO = 0
    TO_NEAREST_EVEN = 1


class _Round(Elementwise):
    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, rounding_method: RoundingMethod) -> Value:
        return emit.op(f"stablehlo.round_nearest_{'even' if rounding_method else 'afz'}", [x], out)

    def host(self, x: np.ndarray, *, rounding_method: RoundingMethod) -> np.ndarray:
        if rounding_method:
            return np.rint(x)
        whole = np.trunc(x)
        return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


round_p = _Round("round", FLOAT)


def round_even(x: Array) -> Array:
    return round_p(x, rounding_method=RoundingMethod.TO_NEAREST_EVEN)


def round_away(x: Array) -> Array:
    return round_p(x, rounding_method=RoundingMethod.AWAY_FROM_ZERO)


class _IntegerPow(Elementwise):
    def infer(self, x: ShapedArray, *, y: int) -> ShapedArray:
        if y < 0 and x.kind in INTEGER:
            raise TypeError(f"An integer array cannot be raised to the negative power {y}; convert it to float first.")
        return super().infer(x)

    def expand(self, x: Array, *, y: int) -> Array:
        result, remaining = None, builtins.abs(y)
        while remaining:
            if remaining & 1:
                result = x if result is None else mul(result, x)
            if remaining := remaining >> 1:
                x = mul(x, x)
        return ops.full_like(x, 1) if result is None else reciprocal(result) if y < 0 else result

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, y: int) -> tuple[Any, Any]:
        (x,), (t,) = primals, tangents
        out = integer_pow(x, y)
        return out, (steep_mul if y < 0 else mul)(t, mul(y, integer_pow(x, y - 1))) if y else zero_for(out)


integer_pow_p = _IntegerPow("integer_pow", NUMBER)


def integer_pow(x: Array, y: int) -> Array:
    """Returns `x` to a fixed whole power, by repeated multiplication."""
    return x if y == 1 else integer_pow_p(x, y=y)
