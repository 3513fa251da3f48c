"""Exponentials, logarithms, roots, and the trigonometric and hyperbolic functions."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import FLOAT, INEXACT
from mini_jax._core.primitive import Target
from mini_jax._core.types import ShapedArray
from mini_jax._ops import complex_limits as edge
from mini_jax._ops.arithmetic import add, div, mul, neg, reciprocal, square, sub
from mini_jax._ops.families import Elementwise, times_slope

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "cos", "cosh", "exp", "exp2", "expm1", "log",
    "log1p", "logistic", "pow", "rsqrt", "sin", "sinh", "sqrt", "tan", "tanh",
]  # fmt: skip


class AccuracyMode(enum.Enum):
    """Asks for a device's most accurate implementation of a function, or for its usual one."""

    HIGHEST = 1
    DEFAULT = 2


class Tolerance:
    """Asks for an implementation of a function whose error is within these absolute, relative and last-place bounds."""

    def __init__(self, atol: float = 0.0, rtol: float = 0.0, ulps: int = 0) -> None:
        if min(atol, rtol, ulps) < 0 or not (atol or rtol or ulps):
            raise ValueError(f"Tolerance needs a positive bound and no negative one, not {atol=}, {rtol=}, {ulps=}.")
        self.atol, self.rtol, self.ulps = float(atol), float(rtol), int(ulps)

    def __repr__(self) -> str:
        return f"Tolerance(atol={self.atol}, rtol={self.rtol}, ulps={self.ulps})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tolerance) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.atol, self.rtol, self.ulps))


class _Function(Elementwise):
    """A function of one operand. It takes an optional `accuracy`, which the host's implementation ignores.

    Args:
        slope: Its derivative `slope(x, y)` at `y = f(x)`; or give `partial`.
        bounded: Whether that is finite for every real operand.
        careful_slope: A costlier derivative `careful_slope(x)`, for the highest accuracy.
        of_parts: Computes it from the parts of a complex number, where XLA's own form is inaccurate.
        signs: For the real and the imaginary part of a complex result, 1 if it has the sign of the operand's and -1
            if the opposite. That picks the side of a branch cut by the sign of a zero, which XLA ignores.
        limits: Mends XLA's complex result where a part is infinite or NaN; see `complex_limits.py`.
    """

    def __init__(
        self,
        name: str,
        kinds: str = INEXACT,
        *,
        slope: Any = None,
        bounded: bool = False,
        partial: Callable | None = None,
        careful_slope: Callable | None = None,
        of_parts: Any = None,
        signs: tuple[int, int] = (0, 0),
        limits: Any = None,
        **rules: Any,
    ) -> None:
        super().__init__(name, kinds, partials=[partial or times_slope(slope, bounded)], **rules)
        self.careful_slope, self.of_parts, self.signs, self.limits = careful_slope, of_parts, signs, limits

    def attributes(self, aval: ShapedArray, accuracy: Tolerance | AccuracyMode | None = None) -> dict[str, Any] | None:
        if accuracy is None:
            return None
        bounds, mode = "", getattr(accuracy, "name", "TOLERANCE")
        if isinstance(accuracy, Tolerance):
            bounds = f"atol = {accuracy.atol:.17e}, rtol = {accuracy.rtol:.17e}, ulps = {accuracy.ulps}, "
        mode = f"#stablehlo.result_accuracy_mode<{mode}>"
        return {"result_accuracy": f"#stablehlo.result_accuracy<{bounds}mode = {mode}>"}

    def expansion(self, avals: Sequence[ShapedArray]) -> Callable | None:
        if avals[0].kind == "c" and self.of_parts:
            return lambda z, accuracy=None: self.of_parts(ops.real(z), ops.imag(z))
        return self.expand

    def legalizer(self, target: Target, out: ShapedArray, x: ShapedArray, **params: Any) -> Callable | None:
        return self._mended if out.kind == "c" and (self.limits or any(self.signs)) else None

    def _mended(self, out: ShapedArray, z: Array, **params: Any) -> Array:
        given, found = ((ops.real(x), ops.imag(x)) for x in (z, self(z, **params)))

        def signed(part: Array, source: Array, sign: int) -> Array:
            return ops.with_sign_of(part, source if sign > 0 else neg(source)) if sign else part

        return ops.complex(*map(signed, self.limits(*given, *found) if self.limits else found, given, self.signs))

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        return super().host_kernel(avals, out, {})

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        if params and self.careful_slope and params["accuracy"] is AccuracyMode.HIGHEST:
            return self(*primals, **params), mul(tangents[0], self.careful_slope(*primals))
        return super().jvp(primals, tangents, **params)


def _exp2(x: Array, accuracy: Any = None) -> Array:
    """Makes the whole part of the power from bits, so that it is exact. `pow` would be too, but is much slower."""
    if dtypes.bits(x.dtype) < 32:
        return ops.convert(_exp2(ops.convert(x, dtypes.float32)), x.dtype)
    info, integer = dtypes.finfo(x.dtype), dtypes.integer(dtypes.bits(x.dtype), True)
    limit = 2.0 * (info.maxexp - 2)
    whole = ops.round_even(ops.clamp(-limit, x, limit))
    count = ops.convert(whole, integer)
    first = ops.shift_right_arithmetic(count, 1)  # In two steps, as the whole part alone may overflow.
    result = exp(mul(sub(x, whole), math.log(2)))
    for power in (first, sub(count, first)):
        result = mul(result, ops.bitcast(ops.shift_left(add(power, int(info.maxexp) - 1), int(info.nmant)), x.dtype))
    return result


def _complex_exp2(a: Array, b: Array) -> Array:
    return exp(ops.complex(mul(a, math.log(2)), mul(b, math.log(2))))


def _bell(x: Array) -> Array:
    """The slope of the logistic function, without cancellation in the tail."""
    return mul(logistic(x), logistic(neg(x)))


def _one_minus_square(x: Array) -> Array:
    """1 - x², without the cancellation near ±1."""
    return mul(sub(1, x), add(1, x))


def _asin_slope(x: Array, y: Array) -> Array:
    return mul(rsqrt(sub(1, x)), rsqrt(add(1, x))) if x.aval.kind == "c" else rsqrt(_one_minus_square(x))


def _asinh_slope(x: Array, y: Array) -> Array:
    if x.aval.kind == "c":
        return _asin_slope(mul(1j, x), y)
    scale = _size(x, ops.full_like(x, 1, ()))  # Keeps x² from overflowing.
    return div(rsqrt(add(square(reciprocal(scale)), square(div(x, scale)))), scale)


def _size(x: Array, y: Array) -> Array:
    """A finite, positive constant near the larger magnitude, by which to scale both."""
    size = ops.stop_gradient(ops.max(ops.abs(x), ops.abs(y)))
    return ops.select(ops.and_(ops.is_finite(size), ops.gt(size, 0)), size, 1)


def _over_squared_norm(numerator: Array, x: Array, y: Array) -> Array:
    """numerator / (x² + y²), without the squares overflowing or vanishing."""
    if x.aval.kind == "c":
        return div(numerator, add(square(x), square(y)))
    scale = _size(x, y)
    numerator = ops.select(ops.eq(ops.abs(numerator), math.inf), 0, numerator)
    # Not a quotient of quotients, whose divisors XLA would multiply together.
    return mul(div(numerator, scale), reciprocal(mul(add(square(div(x, scale)), square(div(y, scale))), scale)))


def _pow_slope_in_base(x: Array, y: Array, z: Array) -> Array:
    # Only 0⁰ is patched, so that the mixed second derivative stays right elsewhere on y = 0.
    base = ops.select(ops.and_(ops.eq(x, 0), ops.eq(y, 0)), 1, x)
    return mul(y, pow(base, sub(y, 1)))


def _pow_slope_in_exponent(x: Array, y: Array, z: Array) -> Array:
    return mul(log(ops.select(ops.or_(ops.eq(x, 0), ops.eq(z, 0)), 1, x)), z)


def _host_log1p(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy adds 1 first for complex numbers, which loses the small ones.
    a, b = x.real.astype(np.float64), x.imag.astype(np.float64)
    result = np.empty_like(x)
    result.real = np.where(np.abs(x) < 0.5, np.log1p(a * (2 + a) + b * b) / 2, np.log(np.hypot(1 + a, b)))
    result.imag = np.arctan2(b, 1 + a)
    return result


def _host_expm1(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.expm1(x)
    # NumPy's has NaN for a part that overflows or is infinite. Nothing cancels there, and -0 gives +0.
    result = np.expm1(x)
    return np.where(np.isfinite(result) & (x != 0), result, np.exp(x) - 1)


def _host_tanh(x: np.ndarray) -> np.ndarray:
    result = np.tanh(x)
    if x.dtype.kind != "c":
        return result
    # At infinity, the C library signs the zero as it would sin 2b, and the array API standard as b.
    return np.where(np.isinf(x.real) & (np.signbit(result.imag) != np.signbit(x.imag)), np.conj(result), result)


def _host_pow(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # With a scalar exponent NumPy may take a square root instead, which differs at -0 and -inf.
    return np.power(x, np.broadcast_to(y, x.shape).copy() if y.size == 1 <= x.size and y.ndim <= x.ndim else y)


class _Pow(Elementwise):
    def legalizer(self, target: Target, out: ShapedArray, x: ShapedArray, y: ShapedArray) -> Callable | None:
        return self._zero_at_zero if out.kind == "c" else None

    def _zero_at_zero(self, out: ShapedArray, x: Array, y: Array) -> Array:
        """XLA gives NaN for 0 to a power that is not real."""
        return ops.select(ops.and_(ops.eq(x, 0), ops.gt(ops.real(y), 0)), 0, self(x, y))


class _Atan2(Elementwise):
    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        return None if out.kind == "c" else super().host_kernel(avals, out, params)


# fmt: off
exp: Elementwise = _Function(
    "exp", hlo="stablehlo.exponential", host=np.exp, slope=lambda x, y: y, limits=edge.exp_limits)
expm1 = _Function(
    "expm1", hlo="stablehlo.exponential_minus_one", host=_host_expm1, slope=lambda x, y: exp(x),
    limits=edge.expm1_limits)
exp2 = _Function(
    "exp2", expand=_exp2, slope=lambda x, y: mul(math.log(2), y), of_parts=_complex_exp2,
    host=lambda x: np.exp2(x, dtype=np.float64))  # In float32 it misses a whole power.
log: Elementwise = _Function(
    "log", hlo="stablehlo.log", host=np.log, partial=lambda t, x, y: div(t, x), limits=edge.log_limits)
log1p = _Function(
    "log1p", hlo="stablehlo.log_plus_one", host=_host_log1p, partial=lambda t, x, y: div(t, add(x, 1)),
    limits=edge.log_limits)
logistic: Elementwise = _Function(
    "logistic", expand=lambda x, **accuracy: reciprocal(add(1, exp(neg(x), **accuracy))),
    host=lambda x: 1 / (1 + np.exp(-x)), slope=lambda x, y: mul(y, sub(1, y)), careful_slope=_bell, bounded=True)

sqrt = _Function(
    "sqrt", hlo="stablehlo.sqrt", host=np.sqrt, slope=lambda x, y: div(0.5, y), signs=(0, 1), limits=edge.sqrt_limits)
rsqrt: Elementwise = _Function(
    "rsqrt", hlo="stablehlo.rsqrt", host=lambda x: 1 / np.sqrt(x), slope=lambda x, y: mul(-0.5, div(y, x)),
    signs=(0, -1))
cbrt = _Function("cbrt", FLOAT, hlo="stablehlo.cbrt", host=np.cbrt, slope=lambda x, y: div(1 / 3, square(y)))
pow: Elementwise = _Pow(
    "pow", INEXACT, hlo="stablehlo.power", host=_host_pow,
    partials=[times_slope(_pow_slope_in_base), times_slope(_pow_slope_in_exponent)])

sin: Elementwise = _Function(
    "sin", hlo="stablehlo.sine", host=np.sin, bounded=True, slope=lambda x, y: cos(x), of_parts=edge.complex_sin)
cos: Elementwise = _Function(
    "cos", hlo="stablehlo.cosine", host=np.cos, bounded=True, slope=lambda x, y: neg(sin(x)),
    of_parts=edge.complex_cos)
tan = _Function(
    "tan", hlo="stablehlo.tan", host=np.tan, slope=lambda x, y: add(1, square(y)),
    limits=edge.circular(edge.tanh_limits))
asin = _Function(
    "asin", hlo="chlo.asin", host=np.arcsin, slope=_asin_slope, signs=(1, 1), limits=edge.circular(edge.asinh_limits))
acos = _Function(
    "acos", hlo="chlo.acos", host=np.arccos, slope=lambda x, y: neg(_asin_slope(x, y)), signs=(0, -1),
    limits=edge.acos_limits)
atan = _Function(
    "atan", hlo="chlo.atan", host=np.arctan, slope=lambda x, y: reciprocal(add(1, square(x))), signs=(1, 1),
    limits=edge.circular(edge.atanh_limits))
atan2 = _Atan2(
    "atan2", INEXACT, hlo="stablehlo.atan2", host=np.arctan2,
    partials=[times_slope(lambda x, y, z: _over_squared_norm(y, x, y)),
              times_slope(lambda x, y, z: _over_squared_norm(neg(x), x, y))])

sinh: Elementwise = _Function(
    "sinh", hlo="chlo.sinh", host=np.sinh, slope=lambda x, y: cosh(x), of_parts=edge.complex_sinh)
cosh: Elementwise = _Function(
    "cosh", hlo="chlo.cosh", host=np.cosh, slope=lambda x, y: sinh(x), of_parts=edge.complex_cosh)
tanh = _Function(
    "tanh", hlo="stablehlo.tanh", host=_host_tanh, bounded=True, slope=lambda x, y: _one_minus_square(y),
    careful_slope=lambda x: mul(4, _bell(mul(2, x))), limits=edge.tanh_limits)
asinh = _Function(
    "asinh", hlo="chlo.asinh", host=np.arcsinh, slope=_asinh_slope, signs=(1, 1), limits=edge.asinh_limits)
acosh = _Function(
    "acosh", hlo="chlo.acosh", host=np.arccosh, slope=lambda x, y: mul(rsqrt(sub(x, 1)), rsqrt(add(x, 1))),
    signs=(0, 1), limits=edge.acosh_limits)
atanh = _Function(
    "atanh", hlo="chlo.atanh", host=np.arctanh, slope=lambda x, y: reciprocal(_one_minus_square(x)), signs=(1, 1),
    limits=edge.atanh_limits)
# fmt: on
