"""Exponentials, logarithms, roots, and the trigonometric and hyperbolic functions."""

import math

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import in_32_bits, no_weaker_than, promote
from mini_jax._staged.fused import fused
from mini_jax.numpy._tables import alias, binary, strong, unary
from mini_jax.numpy._ufunc import as_ufunc

__all__ = [
    "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "cbrt", "cos", "cosh", "deg2rad", "degrees", "exp", "exp2", "expm1", "hypot", "log", "log1p",
    "log2", "log10", "logaddexp", "logaddexp2", "rad2deg", "radians", "sin", "sinc", "sinh", "sqrt", "tan", "tanh",
]  # fmt: skip

exp = unary("exp", ops.exp, INEXACT, "e to the power of each element")
exp2 = unary("exp2", ops.exp2, INEXACT, "2 to the power of each element")
expm1 = unary("expm1", ops.expm1, INEXACT, "`exp(x) - 1`, accurately for small `x`")
log = unary("log", ops.log, INEXACT, "the natural logarithm of each element")
log2 = unary("log2", lambda x: ops.log2(strong(x)), INEXACT, "the logarithm to base 2, which is exact for powers of 2")
log10 = unary(
    "log10", lambda x: ops.log10(strong(x)), INEXACT, "the logarithm to base 10, which is exact for powers of 10"
)
log1p = unary("log1p", ops.log1p, INEXACT, "`log(1 + x)`, accurately for small `x`")
sqrt = unary("sqrt", ops.sqrt, INEXACT, "the square root of each element: NaN for a negative real one")
cbrt = unary("cbrt", ops.cbrt, INEXACT, "the real cube root of each element")

sin = unary("sin", ops.sin, INEXACT, "the sine of angles in radians")
cos = unary("cos", ops.cos, INEXACT, "the cosine of angles in radians")
tan = unary("tan", ops.tan, INEXACT, "the tangent of angles in radians")
arcsin = unary("arcsin", ops.asin, INEXACT, "the inverse sine, between -π/2 and π/2")
arccos = unary("arccos", ops.acos, INEXACT, "the inverse cosine, between 0 and π")
arctan = unary("arctan", ops.atan, INEXACT, "the inverse tangent, between -π/2 and π/2")
arctan2 = binary("arctan2", ops.atan2, INEXACT, "the angle of the point `(x2, x1)`, between -π and π")
deg2rad = unary("deg2rad", lambda x: ops.mul(x, math.pi / 180), INEXACT, "angles in degrees as radians")
rad2deg = unary("rad2deg", lambda x: ops.mul(x, 180 / math.pi), INEXACT, "angles in radians as degrees")

sinh = unary("sinh", ops.sinh, INEXACT, "the hyperbolic sine of each element")
cosh = unary("cosh", ops.cosh, INEXACT, "the hyperbolic cosine of each element")
tanh = unary("tanh", ops.tanh, INEXACT, "the hyperbolic tangent of each element")
arcsinh = unary("arcsinh", ops.asinh, INEXACT, "the inverse hyperbolic sine of each element")
arccosh = unary("arccosh", ops.acosh, INEXACT, "the inverse hyperbolic cosine: NaN for reals below 1")
arctanh = unary("arctanh", ops.atanh, INEXACT, "the inverse hyperbolic tangent: NaN for reals beyond ±1")


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `sqrt(x1² + x2²)`, without overflow in the squares. The derivative at the origin is 0."""
    x, y = promote("hypot", x1, x2, at_least=INEXACT)
    if x.aval.kind == "c":
        raise ValueError("hypot takes real numbers; pass abs(x) for a complex x.")
    return no_weaker_than(in_32_bits(ops.hypot, x, y), x1, x2)


@as_ufunc(identity=-math.inf, associative=True)
def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `log(exp(x1) + exp(x2))`, without overflow."""
    return ops.logaddexp(*promote("logaddexp", x1, x2, at_least=INEXACT))


@as_ufunc(identity=-math.inf, associative=True)
def logaddexp2(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `log2(2**x1 + 2**x2)`, without overflow."""
    return no_weaker_than(ops.logaddexp2(*promote("logaddexp2", x1, x2, at_least=INEXACT)), x1, x2)


# sin(y) / y in powers of y², highest first. For |y| < 1 the rest is below float64's rounding; float32 needs four fewer.
_SINC_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10, -1, -1)]


@fused()
def sinc(x: ArrayLike, /) -> Array:
    """Returns `sin(πx) / (πx)`, which is 1 at 0. Its derivatives are accurate at and near 0 too."""
    return in_32_bits(_sinc, *promote("sinc", x, at_least=INEXACT))


def _sinc(x: Array) -> Array:
    y = ops.mul(math.pi, x)
    is_near = ops.lt(ops.abs(y), 1)
    near, far = ops.square(ops.select(is_near, y, 0)), ops.select(is_near, 1, y)
    first, *rest = _SINC_SERIES[0 if dtypes.to_real(x.dtype) == dtypes.float64 else 4 :]
    series = ops.full_like(x, first, ())
    for coefficient in rest:
        series = ops.add(ops.mul(series, near), coefficient)
    return ops.select(is_near, series, ops.div(ops.sin(far), far))


acos = alias(arccos, "acos")
acosh = alias(arccosh, "acosh")
asin = alias(arcsin, "asin")
asinh = alias(arcsinh, "asinh")
atan = alias(arctan, "atan")
atan2 = alias(arctan2, "atan2")
atanh = alias(arctanh, "atanh")
degrees = alias(rad2deg, "degrees")
radians = alias(deg2rad, "radians")
