"""Elementwise operations, which promote nothing: operands have one dtype, and one rank unless they are scalars."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import errors
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, from_numpy, to_array
from mini_jax._core.sharing import new_result
from mini_jax._core.tracing import concrete
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.arithmetic import RoundingMethod, round_p
from mini_jax._ops.families import with_scalars_adopted
from mini_jax._ops.promotion import as_array
from mini_jax._ops.transcendental import AccuracyMode, Tolerance

__all__ = [
    "AccuracyMode", "RoundingMethod", "Tolerance", "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2",
    "atanh", "bitcast_convert_type", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "cbrt", "ceil", "clamp",
    "clz", "complex", "conj", "convert_element_type", "cos", "cosh", "div", "dtype", "eq", "exp", "exp2", "expm1",
    "floor", "ge", "gt", "imag", "integer_pow", "is_finite", "le", "log", "log1p", "log2", "logistic", "lt", "max",
    "min", "mul", "mulhi", "ne", "neg", "nextafter", "population_count", "pow", "real", "reciprocal", "rem", "round",
    "rsqrt", "select", "select_n", "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh",
    "sqrt", "square", "stop_gradient", "sub", "tan", "tanh",
]  # fmt: skip


def _named(function: Callable, name: str, doc: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "mini_jax.lax", doc
    return function


def _operands(caller: str, x: Any, y: Any) -> tuple[Array, Array]:
    if not (isinstance(x, Array) and isinstance(y, Array)):
        x, y = with_scalars_adopted(
            [a if type(a) in dtypes.PYTHON_KINDS else as_array(a, caller) for a in (x, y)], caller
        )
    if x.aval.ndim != y.aval.ndim and x.aval.ndim and y.aval.ndim:
        message = f"lax.{caller}: {x.aval} and {y.aval} differ in rank. Add axes, or use jnp, which broadcasts."
        raise errors.located(TypeError(message))
    return x, y


def _unary(name: str, op: Callable, returns: str) -> Callable[[ArrayLike], Array]:
    def function(x: ArrayLike) -> Array:
        return op(x)

    return _named(function, name, f"Returns {returns}.")


def _tunable(name: str, op: Callable, returns: str) -> Callable[..., Array]:
    def function(x: ArrayLike, *, accuracy: Tolerance | AccuracyMode | None = None) -> Array:
        if accuracy is None:
            return op(x)
        if not isinstance(accuracy, Tolerance | AccuracyMode):
            raise TypeError(f"lax.{name}: accuracy must be a Tolerance, an AccuracyMode or None, not {accuracy!r}.")
        return op(x, accuracy=accuracy)

    return _named(function, name, f"Returns {returns}. `accuracy` chooses among the device's implementations.")


def _binary(name: str, op: Callable, returns: str) -> Callable[[ArrayLike, ArrayLike], Array]:
    def function(x: ArrayLike, y: ArrayLike) -> Array:
        return op(*_operands(name, x, y))

    return _named(function, name, f"Returns {returns}.")


def _log2(x: ArrayLike, **accuracy: Any) -> Array:
    return ops.div(ops.log(x, **accuracy), math.log(2)) if accuracy else ops.log2(x)


add = _binary("add", ops.add, "`x + y`")
sub = _binary("sub", ops.sub, "`x - y`")
div = _binary("div", ops.div, "`x / y`, which for integers is rounded towards zero")
rem = _binary("rem", ops.rem, "the remainder of `x / y` that has the sign of `x`")
max = _binary("max", ops.max, "the larger of each pair, or NaN if either is")
min = _binary("min", ops.min, "the smaller of each pair, or NaN if either is")
neg = _unary("neg", ops.neg, "`-x`")
abs = _unary("abs", ops.abs, "the magnitude of each element, which is real for complex ones")
sign = _unary("sign", ops.sign, "-1, 0 or 1 by the sign of each element. NaN and -0.0 stay as they are")
square = _unary("square", ops.square, "`x * x`")
reciprocal = _unary("reciprocal", lambda x: ops.reciprocal(as_array(x, "reciprocal")), "`1 / x`")
floor = _unary("floor", ops.floor, "floats rounded down")
ceil = _unary("ceil", ops.ceil, "floats rounded up")
real = _unary("real", ops.real, "the real parts of complex numbers")
imag = _unary("imag", ops.imag, "the imaginary parts of complex numbers")
complex = _binary("complex", ops.complex, "`x + iy`, for float32 or float64 parts")

exp = _tunable("exp", ops.exp, "e to the power of each element")
exp2 = _tunable("exp2", ops.exp2, "2 to the power of each element")
expm1 = _tunable("expm1", ops.expm1, "`exp(x) - 1`, accurately for small `x`")
log = _tunable("log", ops.log, "the natural logarithm of each element")
log2 = _tunable("log2", _log2, "the base-2 logarithm of each element")
log1p = _tunable("log1p", ops.log1p, "`log(1 + x)`, accurately for small `x`")
logistic = _tunable("logistic", ops.logistic, "`1 / (1 + exp(-x))`")
sqrt = _tunable("sqrt", ops.sqrt, "the square root of each element")
rsqrt = _tunable("rsqrt", ops.rsqrt, "`1 / sqrt(x)`")
cbrt = _tunable("cbrt", ops.cbrt, "the real cube root of each element")
sin = _tunable("sin", ops.sin, "the sine of angles in radians")
cos = _tunable("cos", ops.cos, "the cosine of angles in radians")
tan = _tunable("tan", ops.tan, "the tangent of angles in radians")
tanh = _tunable("tanh", ops.tanh, "the hyperbolic tangent of each element")
sinh = _unary("sinh", ops.sinh, "the hyperbolic sine of each element")
cosh = _unary("cosh", ops.cosh, "the hyperbolic cosine of each element")
asin = _unary("asin", ops.asin, "the inverse sine of each element")
acos = _unary("acos", ops.acos, "the inverse cosine of each element")
atan = _unary("atan", ops.atan, "the inverse tangent of each element")
atan2 = _binary("atan2", ops.atan2, "the angle of the point `(y, x)`, between -π and π")
asinh = _unary("asinh", ops.asinh, "the inverse hyperbolic sine of each element")
acosh = _unary("acosh", ops.acosh, "the inverse hyperbolic cosine of each element")
atanh = _unary("atanh", ops.atanh, "the inverse hyperbolic tangent of each element")

eq = _binary("eq", ops.eq, "`x == y`")
ne = _binary("ne", ops.ne, "`x != y`")
lt = _binary("lt", ops.lt, "`x < y`")
le = _binary("le", ops.le, "`x <= y`")
gt = _binary("gt", ops.gt, "`x > y`")
ge = _binary("ge", ops.ge, "`x >= y`")
is_finite = _unary("is_finite", ops.is_finite, "whether each float is neither infinite nor NaN")

bitwise_not = _unary("bitwise_not", ops.not_, "`~x`")
bitwise_and = _binary("bitwise_and", ops.and_, "`x & y`")
bitwise_or = _binary("bitwise_or", ops.or_, "`x | y`")
bitwise_xor = _binary("bitwise_xor", ops.xor, "`x ^ y`")
shift_left = _binary("shift_left", ops.shift_left, "`x << y`")
shift_right_logical = _binary("shift_right_logical", ops.shift_right_logical, "`x >> y`, shifting in zeros")
shift_right_arithmetic = _binary(
    "shift_right_arithmetic", ops.shift_right_arithmetic, "`x >> y`, repeating the top bit"
)
population_count = _unary("population_count", ops.population_count, "the number of 1 bits in each integer")
clz = _unary("clz", ops.clz, "the number of 0 bits above each integer's highest 1")


def conj(x: ArrayLike) -> Array:
    """Returns the complex conjugate, which has a complex dtype even for floats."""
    x = as_array(x, "conj")
    return ops.complex(x, 0) if x.aval.kind == "f" else ops.conj(x)


def mul(x: ArrayLike, y: ArrayLike, *, out_dtype: DTypeLike | None = None) -> Array:
    """Returns `x * y`. With `out_dtype`, both are converted to that first."""
    if out_dtype is not None:
        x, y = convert_element_type(x, out_dtype), convert_element_type(y, out_dtype)
    return ops.mul(*_operands("mul", x, y))


def mulhi(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns the upper half of each double-width product of integers, of which `mul` gives the lower."""
    return ops.mulhi(*_operands("mulhi", x, y))


def nextafter(x1: ArrayLike, x2: ArrayLike) -> Array:
    """Returns the float next to `x1` in the direction of `x2`."""
    return ops.nextafter(*_operands("nextafter", x1, x2))


def pow(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `x ** y` for floating-point or complex `x`. The exponents have the same dtype, or are integers."""
    x, y = _operands("pow", x, y)
    by_integers = x.aval.kind in dtypes.INEXACT and y.aval.kind in dtypes.INTEGER
    return ops.pow_by_integers(x, y) if by_integers else ops.pow(x, y)


@new_result
def integer_pow(x: ArrayLike, y: int) -> Array:
    """Returns `x` to a fixed whole power, by repeated multiplication."""
    known = concrete(y, "integer_pow needs one for the exponent; lax.pow does not.")
    exponent = int(known) if isinstance(known, float) and known.is_integer() else operator.index(known)
    return ops.integer_pow(as_array(x, "integer_pow"), exponent)


def round(x: ArrayLike, rounding_method: RoundingMethod = RoundingMethod.AWAY_FROM_ZERO) -> Array:
    """Returns floats rounded to whole numbers. By default halves go away from zero, unlike in `jnp.round`."""
    return round_p(x, rounding_method=RoundingMethod(rounding_method))


def _require_scalar_or_shape(caller: str, what: str, x: Array, shape: tuple) -> None:
    if x.aval.shape not in ((), shape):
        raise errors.located(TypeError(f"lax.{caller}: {what} must be a scalar or have shape {shape}, not {x.shape}."))


def clamp(min: ArrayLike, x: ArrayLike, max: ArrayLike) -> Array:
    """Returns `x` limited to the bounds, each a scalar or of its shape. On a bound the derivative is 0."""
    x, low, high = with_scalars_adopted([x, min, max], "clamp")
    _require_scalar_or_shape("clamp", "min", low, x.shape)
    _require_scalar_or_shape("clamp", "max", high, x.shape)
    return ops.clamp(low, x, high)


def _choose(caller: str, which: Any, cases: Any) -> Array:
    which, cases = as_array(which, caller, 0), with_scalars_adopted(cases, caller)
    if any(case.aval.shape != cases[0].aval.shape for case in cases):
        shapes = " and ".join(str(case.shape) for case in cases)
        raise errors.located(
            TypeError(f"lax.{caller}: the cases must have one shape, not {shapes}. jnp.where broadcasts.")
        )
    _require_scalar_or_shape(caller, "the choice", which, cases[0].aval.shape)
    return ops.select_n(which, *cases)


def select(pred: ArrayLike, on_true: ArrayLike, on_false: ArrayLike) -> Array:
    """Returns `on_true` where `pred` holds and `on_false` elsewhere. They have one shape; `pred` may be a scalar."""
    return _choose("select", pred, [on_false, on_true])


def select_n(which: ArrayLike, *cases: ArrayLike) -> Array:
    """Takes each element from the case that `which` numbers, False being 0. A number out of range is clamped."""
    if not cases:
        raise ValueError("select_n needs at least one case to choose from.")
    return _choose("select_n", which, cases)


def convert_element_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """Returns `operand` with another dtype. Floats that become integers are truncated, and stop at its limits."""
    if new_dtype is None:
        raise ValueError("convert_element_type needs a dtype, not None.")
    new_dtype = dtypes.requested(new_dtype, "convert_element_type")
    if type(operand) is int and dtypes.kind(new_dtype) in dtypes.ANY:  # It need not fit in the default integer.
        return from_numpy(np.asarray(operand), new_dtype)
    return ops.convert_with_warning(as_array(operand, "convert_element_type"), new_dtype)


def bitcast_convert_type(operand: ArrayLike, new_dtype: DTypeLike) -> Array:
    """Reads the bits of `operand` as another dtype. A narrower one adds a last axis, and a wider one removes it."""
    return ops.bitcast(as_array(operand, "bitcast_convert_type"), dtypes.allowed(new_dtype, "bitcast_convert_type"))


def stop_gradient(x: Any) -> Any:
    """Returns a pytree of arrays unchanged, but as constants for differentiation."""

    def stop(leaf: Any) -> Array:
        leaf = to_array(leaf, "stop_gradient: each leaf")
        return leaf if leaf.aval.kind in dtypes.BITS else ops.stop_gradient(leaf)

    return tree.map(stop, x)


def dtype(x: Any) -> np.dtype:
    """Returns the dtype that a value has as an array."""
    return dtypes.type_of(x)[0]
