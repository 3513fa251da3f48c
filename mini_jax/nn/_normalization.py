"""Turning scores into probabilities, labels into indicators, and features into standard scores."""

import functools
import math
from collections.abc import Hashable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._base import errors
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_axes, canonicalize_axis, canonicalize_dim, inserted
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, in_32_bits, promote, widened
from mini_jax._staged.custom.custom_jvp import custom_jvp, self_contained
from mini_jax._staged.fused import fused
from mini_jax.nn._logsumexp import Axes, kept_sum, masked, shifted
from mini_jax.numpy._moments import centred

__all__ = ["log_softmax", "one_hot", "softmax", "standardize"]


def _scores(caller: str, x: Any, axis: Any, where: Any) -> tuple[Array, Axes]:
    x = masked(caller, promote(caller, x, at_least=dtypes.INEXACT)[0], where)
    axes = canonicalize_axes(axis, x.ndim, caller)
    if where is not None:  # A slice with nothing selected is dropped afterwards, but must give no NaN derivative.
        chosen = ops.broadcast_to(as_array(where, caller), x.shape)
        x = ops.select(ops.expand_dims(ops.reduce_or(chosen, axes), axes), x, 0)
    return x, axes


@self_contained
@functools.partial(custom_jvp, nondiff_argnums=(1,))
def _softmax(x: Array, axes: Axes) -> Array:
    terms = ops.exp(shifted(x, axes)[0])
    return ops.div(terms, kept_sum(terms, axes))


@_softmax.defjvp
def _softmax_jvp(axes: Axes, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Written with the result alone, so that reverse mode keeps one array.
    y, (t,) = _softmax(*primals, axes), tangents
    return y, ops.mul(y, ops.sub(t, kept_sum(ops.mul(y, t), axes)))


@self_contained
@functools.partial(custom_jvp, nondiff_argnums=(1,))
def _log_softmax(x: Array, axes: Axes) -> Array:
    exponents = shifted(x, axes)[0]
    return ops.sub(exponents, ops.log(kept_sum(ops.exp(exponents), axes)))


@_log_softmax.defjvp
def _log_softmax_jvp(axes: Axes, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    y, (t,) = _log_softmax(*primals, axes), tangents  # With the result alone, a GPU makes one kernel of it all.
    return y, ops.sub(t, kept_sum(ops.mul(ops.exp(y), t), axes))


@fused("axis")
def softmax(x: ArrayLike, axis: Any = -1, where: ArrayLike | None = None) -> Array:
    """Returns `exp(x)` scaled to sum to 1 along the axes, and 0 wherever `where` is false.

    Scores of +inf share all of the weight. A slice whose scores are all -inf gives NaN.
    """
    x, axes = _scores("softmax", x, axis, where)
    result = in_32_bits(lambda x: _softmax(x, axes), x)
    return result if where is None else ops.select(where, result, 0)


@fused("axis")
def log_softmax(x: ArrayLike, axis: Any = -1, where: ArrayLike | None = None) -> Array:
    """Returns the logarithm of `softmax`, which stays finite where that would round to 0."""
    x, axes = _scores("log_softmax", x, axis, where)
    result = in_32_bits(lambda x: _log_softmax(x, axes), x)
    return result if where is None else ops.select(where, result, -math.inf)


@fused("axis", "algorithm")
def standardize(
    x: ArrayLike,
    axis: Any = -1,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
    *,
    algorithm: str = "fast",
) -> Array:
    """Returns `(x - mean) / sqrt(variance + epsilon)`. A statistic that is not given is taken along the axes.

    `algorithm` matters only with a `mean` and no `variance`. Then "fast" takes `mean(x**2) - mean**2` and "stable"
    takes `mean((x - mean)**2)`; otherwise the second is used, which a large mean does not spoil.
    """
    if algorithm not in ("fast", "stable"):
        raise ValueError(f"standardize: algorithm must be 'fast' or 'stable', not {algorithm!r}.")
    data, (x,) = as_array(x, "standardize"), promote("standardize", x, at_least=dtypes.INEXACT)
    mean, variance = (None if given is None else as_array(given, "standardize") for given in (mean, variance))
    dtype = dtypes.result_type(x, *[given for given in (mean, variance, epsilon) if given is not None])
    average = functools.partial(jnp.mean, axis=axis, keepdims=True, where=where)
    if mean is None:
        deviations = centred(data, average)
    else:
        rounding = 4 * float(dtypes.finfo(widened(x).dtype).eps) + float(dtypes.finfo(x.dtype).eps)
        deviations = jnp.subtract(widened(x), mean := widened(mean))
    spread = average(jnp.square(deviations)) if variance is None else widened(variance)
    if variance is None and mean is not None and algorithm == "fast":
        # This term makes it `mean(x**2) - mean**2`. What is only the rounding of the data's own mean must not count.
        bias = average(deviations)
        bias = jnp.where(jnp.abs(bias) <= rounding * jnp.abs(mean), bias - ops.stop_gradient(bias), bias)
        spread = jnp.maximum(spread + 2 * mean * bias, 0)
    (spread,) = promote("standardize", spread + widened(as_array(epsilon, "standardize")), at_least=dtypes.INEXACT)
    result = deviations * ops.rsqrt(spread)
    return result if result.dtype == dtype else ops.convert(result, dtype)


@fused("num_classes", "dtype", "axis")
def _indicators(labels: Array, num_classes: Any, dtype: Any, axis: Any) -> Array:
    axis = canonicalize_axis(axis, labels.ndim + 1, "one_hot")
    if dtypes.bits(labels.dtype) < 32:  # Or the classes could not all be told apart.
        labels = ops.convert(labels, dtypes.float32 if labels.aval.kind == "f" else dtypes.int32)
    classes = ops.iota(labels.dtype, inserted((1,) * labels.ndim, axis, num_classes), axis)
    return ops.convert(ops.eq(ops.expand_dims(labels, [axis]), classes), dtype)


def one_hot(
    x: Any, num_classes: int, *, dtype: DTypeLike | None = None, axis: int | Hashable = -1, out_sharding: Any = None
) -> Array:
    """Returns, along a new axis of size `num_classes`, 1 at the position `x` and 0 elsewhere; by default as floats.

    A label that is negative or too large gives only zeros. `axis` may also name a mapped axis of that size.
    """
    labels = jnp.asarray(x)
    num_classes = canonicalize_dim(concrete(num_classes, "one_hot needs num_classes."), "one_hot: num_classes")
    if labels.aval.kind in dtypes.INEXACT:
        errors.warn(f"one_hot: labels should be integers, not {labels.dtype}; convert them.", DeprecationWarning)
    dtype = dtypes.requested(float if dtype is None else dtype, "one_hot")
    if hasattr(axis, "__index__"):
        return ops.place(_indicators(labels, num_classes, dtype, axis), out_sharding, "one_hot")
    if (size := lax.axis_size(axis)) != num_classes:
        raise ValueError(f"one_hot: the axis {axis!r} has size {size}, but num_classes is {num_classes}.")
    is_here = ops.eq(ops.convert(labels, dtypes.int32), lax.axis_index(axis))
    return ops.place(ops.convert(is_here, dtype), out_sharding, "one_hot")
