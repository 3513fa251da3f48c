"""Exponentials, logarithms, roots, and the trigonometric and hyperbolic functions."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import FLOAT, INEXACT
from mini_jax._core.types import ShapedArray
from mini_jax._ops.arithmetic import add, div, mul, neg, reciprocal, square, sub
from mini_jax._ops.families import Elementwise, binary, unary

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


class _Tunable(Elementwise):
    """A function of one operand that takes an optional `accuracy`, which the host's implementation ignores.

    `slope(x, y)` is its derivative, or give `partial`. `careful_slope` is a costlier one for the highest accuracy.
    """

    def __init__(
        self,
        name: str,
        kinds: str = INEXACT,
        *,
        slope: Any = None,
        partial: Callable | None = None,
        careful_slope: Callable | None = None,
        **rules: Any,
    ) -> None:
        super().__init__(name, kinds, partials=[partial or (lambda t, x, y: mul(t, slope(x, y)))], **rules)
        self.careful_slope = careful_slope

    def attributes(self, aval: ShapedArray, accuracy: Tolerance | AccuracyMode | None = None) -> str:
        if accuracy is None:
            return ""
        bounds, mode = "", getattr(accuracy, "name", "TOLERANCE")
        if isinstance(accuracy, Tolerance):
            bounds = f"atol = {accuracy.atol:.17e}, rtol = {accuracy.rtol:.17e}, ulps = {accuracy.ulps}, "
        return f"result_accuracy = #stablehlo.result_accuracy<{bounds}mode = #stablehlo.result_accuracy_mode<{mode}>>"

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        return super().host_kernel(avals, out, {})

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        if params and self.careful_slope and params["accuracy"] is AccuracyMode.HIGHEST:
            return self(*primals, **params), mul(tangents[0], self.careful_slope(*primals))
        return super().jvp(primals, tangents, **params)


def _bell(x: Array) -> Array:
    """The slope of the logistic function, without cancellation in the tail."""
    return mul(logistic(x), logistic(neg(x)))


def _one_minus_square(x: Array) -> Array:
    """1 - x², without the cancellation near ±1."""
    return mul(sub(1, x), add(1, x))


def _asinh_slope(x: Array, y: Array) -> Array:
    if x.aval.kind == "c":
        return rsqrt(add(1, square(x)))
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
    return div(div(div(numerator, scale), add(square(div(x, scale)), square(div(y, scale)))), scale)


def _pow_slope_in_base(x: Array, y: Array, z: Array) -> Array:
    # Only 0⁰ is patched, so that the mixed second derivative stays right elsewhere on y = 0.
    base = ops.select(ops.and_(ops.eq(x, 0), ops.eq(y, 0)), 1, x)
    return mul(y, pow(base, sub(y, 1)))


def _pow_slope_in_exponent(x: Array, y: Array, z: Array) -> Array:
    return mul(log(ops.select(ops.eq(x, 0), 1, x)), z)


def _host_log1p(x: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy adds 1 first for complex numbers, which loses the small ones.
    a, b = x.real.astype(np.float64), x.imag.astype(np.float64)
    near_zero = np.log1p(a * (2 + a) + b * b) / 2 + 1j * np.arctan2(b, 1 + a)
    return np.where(np.abs(x) < 0.5, near_zero, np.log1p(x))


def _host_pow(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    # With a scalar exponent NumPy may take a square root instead, which differs at -0 and -inf.
    return np.power(x, np.broadcast_to(y, x.shape).copy() if y.size == 1 <= x.size and y.ndim <= x.ndim else y)


class _Atan2(Elementwise):
    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        return None if out.kind == "c" else super().host_kernel(avals, out, params)


# fmt: off
exp: Elementwise = _Tunable("exp", hlo="stablehlo.exponential", host=np.exp, slope=lambda x, y: y)
expm1 = _Tunable("expm1", hlo="stablehlo.exponential_minus_one", host=np.expm1, slope=lambda x, y: exp(x))
exp2 = _Tunable("exp2", expand=lambda x, accuracy=None: pow(2, x), host=np.exp2, slope=lambda x, y: mul(math.log(2), y))
log: Elementwise = _Tunable("log", hlo="stablehlo.log", host=np.log, partial=lambda t, x, y: div(t, x))
log1p = _Tunable("log1p", hlo="stablehlo.log_plus_one", host=_host_log1p, partial=lambda t, x, y: div(t, add(x, 1)))
logistic: Elementwise = _Tunable(
    "logistic", expand=lambda x, **accuracy: reciprocal(add(1, exp(neg(x), **accuracy))),
    host=lambda x: 1 / (1 + np.exp(-x)), slope=lambda x, y: mul(y, sub(1, y)), careful_slope=_bell)

sqrt = _Tunable("sqrt", hlo="stablehlo.sqrt", host=np.sqrt, slope=lambda x, y: div(0.5, y))
rsqrt: Elementwise = _Tunable(
    "rsqrt", hlo="stablehlo.rsqrt", host=lambda x: 1 / np.sqrt(x), slope=lambda x, y: mul(-0.5, div(y, x)))
cbrt = _Tunable("cbrt", FLOAT, hlo="stablehlo.cbrt", host=np.cbrt, slope=lambda x, y: div(1 / 3, square(y)))
pow: Elementwise = binary(
    "pow", INEXACT, hlo="stablehlo.power", host=_host_pow, slopes=[_pow_slope_in_base, _pow_slope_in_exponent])

sin: Elementwise = _Tunable("sin", hlo="stablehlo.sine", host=np.sin, slope=lambda x, y: cos(x))
cos: Elementwise = _Tunable("cos", hlo="stablehlo.cosine", host=np.cos, slope=lambda x, y: neg(sin(x)))
tan = _Tunable("tan", hlo="stablehlo.tan", host=np.tan, slope=lambda x, y: add(1, square(y)))
asin = unary("asin", INEXACT, hlo="chlo.asin", host=np.arcsin, slope=lambda x, y: rsqrt(_one_minus_square(x)))
acos = unary("acos", INEXACT, hlo="chlo.acos", host=np.arccos, slope=lambda x, y: neg(rsqrt(_one_minus_square(x))))
atan = unary("atan", INEXACT, hlo="chlo.atan", host=np.arctan, slope=lambda x, y: reciprocal(add(1, square(x))))
atan2 = _Atan2(
    "atan2", INEXACT, hlo="stablehlo.atan2", host=np.arctan2,
    partials=[lambda t, x, y, z: mul(t, _over_squared_norm(y, x, y)),
              lambda t, x, y, z: mul(t, _over_squared_norm(neg(x), x, y))])

sinh: Elementwise = unary("sinh", INEXACT, hlo="chlo.sinh", host=np.sinh, slope=lambda x, y: cosh(x))
cosh: Elementwise = unary("cosh", INEXACT, hlo="chlo.cosh", host=np.cosh, slope=lambda x, y: sinh(x))
tanh = _Tunable(
    "tanh", hlo="stablehlo.tanh", host=np.tanh, slope=lambda x, y: _one_minus_square(y),
    careful_slope=lambda x: mul(4, _bell(mul(2, x))))
asinh = unary("asinh", INEXACT, hlo="chlo.asinh", host=np.arcsinh, slope=_asinh_slope)
acosh = unary(
    "acosh", INEXACT, hlo="chlo.acosh", host=np.arccosh, slope=lambda x, y: mul(rsqrt(sub(x, 1)), rsqrt(add(x, 1))))
atanh = unary("atanh", INEXACT, hlo="chlo.atanh", host=np.arctanh, slope=lambda x, y: reciprocal(_one_minus_square(x)))
# fmt: on
