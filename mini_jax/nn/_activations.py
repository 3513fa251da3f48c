"""Elementwise activations. Each, and its derivative, has its limit at huge and infinite arguments."""

import math
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.sharing import new_result
from mini_jax._core.types import canonicalize_axis
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, in_32_bits, promote
from mini_jax._staged.custom.custom_jvp import custom_jvp, self_contained
from mini_jax._staged.fused import fused
from mini_jax._transforms.derivatives import jvp

__all__ = [
    "celu", "elu", "gelu", "glu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "identity", "leaky_relu",
    "log1mexp", "log_sigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "soft_sign", "softplus",
    "sparse_plus", "sparse_sigmoid", "squareplus", "swish", "tanh",
]  # fmt: skip

Activation = Callable[[Array], Array]

# Beyond this, every gate is exactly 0 or 1.
_SATURATED = 1000


def _inexact(caller: str, x: Any) -> Array:
    return promote(caller, x, at_least=dtypes.INEXACT)[0]


def _number(caller: str, x: Any) -> Array:
    return promote(caller, x, at_least=dtypes.NUMBER)[0]


def _with_derivative(name: str, value: Activation, push: Callable[[Array, Array], Array]) -> Activation:
    """Returns the function `value`, whose tangent at `x` is `push(x, t)`."""
    value.__name__ = name
    fun = self_contained(custom_jvp(fused()(value)))
    fun.defjvp(lambda primals, tangents: (fun(*primals), push(*primals, *tangents)))
    return fun


def _with_slope(name: str, value: Activation, slope: Activation) -> Activation:
    fused_slope = fused()(slope)
    return _with_derivative(name, value, lambda x, t: ops.mul(t, fused_slope(x)))


def _widened(fun: Activation) -> Activation:
    """Computes floats of fewer than 32 bits in float32, so that they are rounded once."""
    return lambda x: in_32_bits(fun, x)


def _gated(name: str, gate: Activation) -> Activation:
    """Returns `x * gate(x)`, for a gate that rises from 0 to 1, with no product of 0 and infinity on the way."""

    def bounded(x: Array) -> Array:
        return x if x.aval.kind == "c" else ops.clamp(-_SATURATED, x, _SATURATED)

    def value(x: Array) -> Array:
        return ops.mul(x if x.aval.kind == "c" else ops.max(x, -_SATURATED), gate(bounded(x)))

    def slope(x: Array) -> Array:
        x = bounded(x)
        return ops.add(*jvp(gate, (x,), (x,)))

    return _with_slope(name, _widened(value), _widened(slope))


def _softplus_value(x: Array) -> Array:
    positive = ops.gt(ops.real(x) if x.aval.kind == "c" else x, 0)
    return ops.add(ops.select(positive, x, 0), ops.log1p(ops.exp(ops.select(positive, ops.neg(x), x))))


def _soft_sign_value(x: Array) -> Array:
    if x.aval.kind == "f":
        limit = min(1e30, float(dtypes.finfo(x.dtype).max))
        x = ops.clamp(-limit, x, limit)
    return ops.div(x, ops.convert(ops.add(ops.abs(x), 1), x.dtype, x.aval.weak_type))


def _log1mexp_value(x: Array) -> Array:
    # Mächler, "Accurately computing log(1 - exp(-|a|))" (2012).
    return ops.select(x < math.log(2), ops.log(-ops.expm1(-x)), ops.log1p(-ops.exp(-x)))


def _tanh_gelu_gate(x: Array) -> Array:
    """(1 + tanh(z)) / 2, as the sigmoid of 2z, which keeps the small values on the left."""
    factor = math.sqrt(8 / math.pi)
    return ops.logistic(ops.mul(x, ops.add(factor, ops.mul(0.044715 * factor, ops.square(x)))))


_relu = _with_derivative("relu", lambda x: ops.max(x, 0), lambda x, t: ops.select(ops.gt(x, 0), t, 0))
_relu6 = _with_derivative("relu6", lambda x: ops.clamp(0, x, 6), lambda x, t: ops.select((x > 0) & (x < 6), t, 0))
_softplus = _with_slope("softplus", _widened(_softplus_value), lambda x: ops.logistic(x))
_soft_sign = _with_slope("soft_sign", _soft_sign_value, lambda x: ops.square(1 / (1 + ops.abs(x))))
_log1mexp = _with_derivative("log1mexp", _log1mexp_value, lambda x, t: ops.div(t, ops.expm1(x)))
_silu = _gated("silu", ops.logistic)
_mish = _gated("mish", lambda x: ops.tanh(_softplus(x)))
_hard_silu = _gated("hard_silu", lambda x: _relu6(x + 3) / 6)
_tanh_gelu = _gated("gelu", _tanh_gelu_gate)
_exact_gelu = _gated("gelu", lambda x: ops.mul(0.5, lax.erfc(ops.mul(x, -math.sqrt(0.5)))))


@new_result
def identity(x: ArrayLike) -> Array:
    """Returns `x` as an array."""
    return as_array(x, "identity")


def relu(x: ArrayLike) -> Array:
    """Returns `max(x, 0)`. The derivative at 0 is 0."""
    return _relu(_number("relu", x))


def relu6(x: ArrayLike) -> Array:
    """Returns `x` clipped to [0, 6]. The derivative at 0 and at 6 is 0."""
    return _relu6(promote("relu6", x, 6.0)[0])


@fused()
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """Returns `x` where it is not negative, and `negative_slope * x` elsewhere."""
    x, slope = promote("leaky_relu", x, negative_slope)
    return ops.select(ops.ge(x, 0), x, ops.mul(slope, x))


@fused()
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """Returns `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    x, alpha = promote("elu", x, alpha, at_least=dtypes.INEXACT)
    return ops.select(x > 0, x, alpha * ops.expm1(ops.select(x > 0, 0, x)))


@fused()
def celu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """Returns `x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere, which has no kink at 0."""
    x, alpha = promote("celu", x, alpha, at_least=dtypes.INEXACT)
    return ops.select(x > 0, x, alpha * ops.expm1(ops.select(x > 0, 0, x) / alpha))


@fused()
def selu(x: ArrayLike) -> Array:
    """Returns `elu` with the scale and `alpha` that keep a mean of 0 and a variance of 1 (Klambauer et al., 2017)."""
    x, alpha = promote("selu", x, 1.6732632423543772)
    return 1.0507009873554805 * elu(x, alpha)


def sigmoid(x: ArrayLike) -> Array:
    """Returns `1 / (1 + exp(-x))`."""
    return ops.logistic(_inexact("sigmoid", x))


def tanh(x: ArrayLike, /) -> Array:
    """Returns the hyperbolic tangent."""
    return ops.tanh(_inexact("tanh", x))


def softplus(x: ArrayLike) -> Array:
    """Returns `log(1 + exp(x))`."""
    return _softplus(_inexact("softplus", x))


@fused()
def log_sigmoid(x: ArrayLike) -> Array:
    """Returns `log(sigmoid(x))`, which stays finite for very negative `x`."""
    return ops.neg(_softplus(ops.neg(_inexact("log_sigmoid", x))))


def log1mexp(x: ArrayLike) -> Array:
    """Returns `log(1 - exp(-x))` for `x >= 0`, accurately at both ends."""
    return _log1mexp(_inexact("log1mexp", x))


def soft_sign(x: ArrayLike) -> Array:
    """Returns `x / (|x| + 1)`."""
    x = _inexact("soft_sign", x)
    return _soft_sign_value(x) if x.aval.kind == "c" else _soft_sign(x)


@fused()
def squareplus(x: ArrayLike, b: ArrayLike = 4) -> Array:
    """Returns `(x + sqrt(x**2 + b)) / 2`."""
    return in_32_bits(_squareplus, *promote("squareplus", x, b, at_least=dtypes.INEXACT))


def _squareplus(x: Array, b: Array) -> Array:
    size = ops.select(x >= 0, x, -x)
    size = ops.select(size == math.inf, float(dtypes.finfo(x.dtype).max), size)
    scale = ops.stop_gradient(ops.max(size, 1))  # Keeps the square from overflowing.
    root = scale * ops.sqrt(ops.square(size / scale) + b / scale / scale)
    # What it exceeds relu(x) by, written without the difference of nearly equal numbers.
    return ops.select(x >= 0, x, 0) + (b / 2) / ops.select(root == 0, 1, root + size)


@fused()
def sparse_plus(x: ArrayLike) -> Array:
    """Returns 0 below -1, `x` above 1, and the parabola `(x + 1)**2 / 4` between them."""
    x = _inexact("sparse_plus", x)
    return ops.select(x >= 1, x, ops.square(ops.clamp(-1, x, 1) + 1) / 4)


@fused()
def sparse_sigmoid(x: ArrayLike) -> Array:
    """Returns `(x + 1) / 2` clipped to [0, 1], which is the derivative of `sparse_plus`."""
    return 0.5 * ops.min(ops.max(_inexact("sparse_sigmoid", x) + 1, 0), 2)


@fused()
def hard_tanh(x: ArrayLike) -> Array:
    """Returns `x` clipped to [-1, 1]. The derivative at both ends is 1."""
    x = _number("hard_tanh", x)
    return ops.select(x > 1, 1, x if x.aval.kind == "u" else ops.select(x < -1, -1, x))


@fused()
def hard_sigmoid(x: ArrayLike) -> Array:
    """Returns `relu6(x + 3) / 6`."""
    return _relu6(_inexact("hard_sigmoid", x) + 3) / 6


def hard_silu(x: ArrayLike) -> Array:
    """Returns `x * hard_sigmoid(x)`. `hard_swish` is another name for it."""
    return _hard_silu(_inexact("hard_silu", x))


def silu(x: ArrayLike) -> Array:
    """Returns `x * sigmoid(x)`. `swish` is another name for it."""
    return _silu(_inexact("silu", x))


def mish(x: ArrayLike) -> Array:
    """Returns `x * tanh(softplus(x))`."""
    return _mish(_inexact("mish", x))


def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """Returns `x` times the normal distribution function at `x`, by default in the usual approximation with tanh."""
    x = _inexact("gelu", x)
    return (_tanh_gelu if approximate else _exact_gelu)(ops.convert(x, x.dtype))


@fused("axis")
def glu(x: ArrayLike, axis: int = -1) -> Array:
    """Returns the first half of `x` along an axis, times the sigmoid of the second half."""
    x = _inexact("glu", x)
    axis = canonicalize_axis(axis, x.ndim, "glu")
    if x.shape[axis] % 2:
        raise ValueError(f"glu cuts axis {axis} in half, but its size in {x.aval} is odd.")
    values, gates = ops.split(x, [x.shape[axis] // 2] * 2, axis)
    return ops.mul(values, ops.logistic(gates))


swish, hard_swish = silu, hard_silu
