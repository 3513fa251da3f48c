"""Sums of exponentials, shifted by the largest exponent so that nothing overflows."""

import functools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import broadcast_shapes, canonicalize_axes
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, in_32_bits, promote, widened
from mini_jax._staged.custom.custom_jvp import custom_jvp, self_contained
from mini_jax._staged.fused import fused

__all__ = ["logmeanexp", "logsumexp"]

Axes = tuple[int, ...]


def as_mask(caller: str, where: Any) -> Array:
    where = as_array(where, caller)
    if where.aval.kind != "b":
        raise ValueError(f"{caller}: where must be a boolean array, not {where.aval}.")
    return where


def masked(caller: str, x: Array, where: Any) -> Array:
    """Returns `x` with -inf, which adds nothing to a sum of exponentials, wherever `where` is false."""
    x = ops.convert(x, x.dtype)  # The results of sums are never weakly typed.
    if where is None:
        return x
    broadcast_shapes([x.shape, (where := as_mask(caller, where)).shape], caller)
    return ops.select(where, x, -math.inf)


def kept_sum(x: Array, axes: Axes) -> Array:
    return ops.expand_dims(ops.reduce_sum(x, axes), axes)


def _peak(x: Array, axes: Axes) -> Array:
    """Returns the largest real part as a constant, with the axes kept; or 0 if there is nothing above -inf."""
    real = ops.stop_gradient(ops.real(x) if x.aval.kind == "c" else x)
    top = (ops.reduce_sum if x.size == 0 else ops.reduce_peak)(real, axes)
    return ops.convert(ops.expand_dims(ops.select(ops.eq(top, -math.inf), 0, top), axes), x.dtype, x.aval.weak_type)


def _finite_peak(x: Array, axes: Axes) -> Array:
    top = _peak(x, axes)
    return ops.select(ops.eq(top, math.inf), 0, top)


def shifted(x: Array, axes: Axes) -> tuple[Array, Array]:
    """Returns `x` less its peak along the axes, and that peak. An infinite peak becomes 0 too, and the rest -inf."""
    top = _peak(x, axes)
    # With +0, a GPU would share one stored array of zeros between this and a scatter in the backward pass.
    return ops.select(ops.eq(x, math.inf), -0.0, ops.sub(x, top)), top


@fused("axes")
def _shares(x: Array, axes: Axes) -> Array:
    """Returns each term's share of the sum, or 0 where the sum is 0."""
    terms = ops.exp(shifted(x, axes)[0])
    total = kept_sum(terms, axes)
    return ops.div(terms, ops.select(ops.eq(total, 0), 1, total))


@self_contained
@functools.partial(custom_jvp, nondiff_argnums=(1,))
def _log_sum(x: Array, axes: Axes) -> Array:
    top = _finite_peak(x, axes)
    return ops.add(ops.log(kept_sum(ops.exp(ops.sub(x, top)), axes)), top)


@_log_sum.defjvp
def _log_sum_jvp(axes: Axes, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _log_sum(*primals, axes), kept_sum(ops.mul(tangents[0], _shares(primals[0], axes)), axes)


def _weighted_sum(x: Array, weights: Array, axes: Axes) -> tuple[Array, Array]:
    """Returns the sum of `weights * exp(x - peak)`, and the peak, which ignores the terms of weight 0."""
    counts = ops.ne(weights, 0)
    top = _finite_peak(ops.select(counts, x, -math.inf), axes)
    exponents = ops.sub(x, top)
    # A term of weight 0 stays in the sum, for the derivative in its weight, unless it would turn the sum into NaN.
    real = ops.real(exponents) if x.aval.kind == "c" else exponents
    harmless = ops.lt(real, math.log(float(dtypes.finfo(x.dtype).max)) - 1)
    return kept_sum(ops.mul(weights, ops.exp(ops.select(ops.or_(counts, harmless), exponents, 0))), axes), top


@fused("axis", "keepdims", "return_sign")
def logsumexp(
    a: ArrayLike,
    axis: Any = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Any:
    """Returns `log(sum(b * exp(a)))` over the elements that `where` selects, without overflow.

    A negative sum gives NaN, unless `return_sign` asks for the pair `(log(|sum|), sign(sum))`. Where every term is 0,
    the result is -inf and its derivative in `a` is 0.
    """
    x, *weights = promote("logsumexp", *([a] if b is None else [a, b]), at_least=dtypes.INEXACT)
    dtype, x, weights = x.dtype, masked("logsumexp", widened(x), where), list(map(widened, weights))
    x = ops.broadcast_to(x, broadcast_shapes([array.shape for array in (x, *weights)], "logsumexp"))
    axes = canonicalize_axes(axis, x.ndim, "logsumexp")
    if not weights and x.aval.kind == "f":
        result = _log_sum(x, axes)
        sign = ops.select(ops.ne(result, result), result, ops.convert(ops.ne(result, -math.inf), x.dtype))
    else:
        weight = weights[0] if weights else ops.full_like(x, 1, ())
        total, top = _weighted_sum(x, weight if where is None else ops.select(where, weight, 0), axes)
        sign, is_zero = ops.sign(total), ops.eq(total, 0)
        if return_sign:
            total, top = ops.abs(total), ops.convert(top, dtypes.to_real(top.dtype), top.weak_type)
        result = ops.select(is_zero, -math.inf, ops.add(ops.log(ops.select(is_zero, 1, total)), top))
    if dtype != x.dtype:
        result, sign = ops.convert(result, dtype), ops.convert(sign, dtype)
    if not keepdims:
        result, sign = ops.squeeze(result, axes), ops.squeeze(sign, axes)
    return (result, sign) if return_sign else result


@fused("axis", "keepdims")
def logmeanexp(x: ArrayLike, axis: Any = None, where: ArrayLike | None = None, keepdims: bool = False) -> Array:
    """Returns `log(mean(exp(x)))` over the elements that `where` selects, without overflow."""
    x = masked("logmeanexp", promote("logmeanexp", x, at_least=dtypes.INEXACT)[0], where)
    axes = canonicalize_axes(axis, x.ndim, "logmeanexp")
    chosen = ops.broadcast_to(as_mask("logmeanexp", True if where is None else where), x.shape)
    counts = kept_sum(ops.convert(chosen, ops.accumulator(dtypes.to_real(x.dtype))), axes)
    result = in_32_bits(lambda x: ops.sub(logsumexp(x, axes, keepdims=True), ops.convert(ops.log(counts), x.dtype)), x)
    return result if keepdims else ops.squeeze(result, axes)
