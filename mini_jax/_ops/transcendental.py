"""Exponentials, logarithms, roots, and the trigonometric and hyperbolic functions."""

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
exp = unary("exp", INEXACT, hlo="stablehlo.exponential", host=np.exp, slope=lambda x, y: y)
expm1 = unary("expm1", INEXACT, hlo="stablehlo.exponential_minus_one", host=np.expm1, slope=lambda x, y: exp(x))
exp2 = unary("exp2", INEXACT, expand=lambda x: pow(2, x), host=np.exp2, slope=lambda x, y: mul(math.log(2), y))
log = Elementwise("log", INEXACT, hlo="stablehlo.log", host=np.log, partials=[lambda t, x, y: div(t, x)])
log1p = Elementwise(
    "log1p", INEXACT, hlo="stablehlo.log_plus_one", host=_host_log1p, partials=[lambda t, x, y: div(t, add(x, 1))])
logistic = unary(
    "logistic", INEXACT, expand=lambda x: reciprocal(add(1, exp(neg(x)))), host=lambda x: 1 / (1 + np.exp(-x)),
    slope=lambda x, y: mul(y, sub(1, y)))

sqrt = unary("sqrt", INEXACT, hlo="stablehlo.sqrt", host=np.sqrt, slope=lambda x, y: div(0.5, y))
rsqrt = unary(
    "rsqrt", INEXACT, hlo="stablehlo.rsqrt", host=lambda x: 1 / np.sqrt(x), slope=lambda x, y: mul(-0.5, div(y, x)))
cbrt = unary("cbrt", FLOAT, hlo="stablehlo.cbrt", host=np.cbrt, slope=lambda x, y: div(1 / 3, square(y)))
pow: Elementwise = binary(
    "pow", INEXACT, hlo="stablehlo.power", host=_host_pow, slopes=[_pow_slope_in_base, _pow_slope_in_exponent])

sin: Elementwise = unary("sin", INEXACT, hlo="stablehlo.sine", host=np.sin, slope=lambda x, y: cos(x))
cos: Elementwise = unary("cos", INEXACT, hlo="stablehlo.cosine", host=np.cos, slope=lambda x, y: neg(sin(x)))
tan = unary("tan", INEXACT, hlo="stablehlo.tan", host=np.tan, slope=lambda x, y: add(1, square(y)))
asin = unary("asin", INEXACT, hlo="chlo.asin", host=np.arcsin, slope=lambda x, y: rsqrt(_one_minus_square(x)))
acos = unary("acos", INEXACT, hlo="chlo.acos", host=np.arccos, slope=lambda x, y: neg(rsqrt(_one_minus_square(x))))
atan = unary("atan", INEXACT, hlo="chlo.atan", host=np.arctan, slope=lambda x, y: reciprocal(add(1, square(x))))
atan2 = _Atan2(
    "atan2", INEXACT, hlo="stablehlo.atan2", host=np.arctan2,
    partials=[lambda t, x, y, z: mul(t, _over_squared_norm(y, x, y)),
              lambda t, x, y, z: mul(t, _over_squared_norm(neg(x), x, y))])

sinh: Elementwise = unary("sinh", INEXACT, hlo="chlo.sinh", host=np.sinh, slope=lambda x, y: cosh(x))
cosh: Elementwise = unary("cosh", INEXACT, hlo="chlo.cosh", host=np.cosh, slope=lambda x, y: sinh(x))
tanh = unary("tanh", INEXACT, hlo="stablehlo.tanh", host=np.tanh, slope=lambda x, y: _one_minus_square(y))
asinh = unary("asinh", INEXACT, hlo="chlo.asinh", host=np.arcsinh, slope=_asinh_slope)
acosh = unary(
    "acosh", INEXACT, hlo="chlo.acosh", host=np.arccosh, slope=lambda x, y: mul(rsqrt(sub(x, 1)), rsqrt(add(x, 1))))
atanh = unary("atanh", INEXACT, hlo="chlo.atanh", host=np.arctanh, slope=lambda x, y: reciprocal(_one_minus_square(x)))
# fmt: on
