"""Medians, quantiles and percentiles."""

import math
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.tracing import untraced
from mini_jax._core.types import without
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, promote_dtypes, refuse_out
from mini_jax._staged.fused import fused
from mini_jax.numpy._calculus import blend
from mini_jax.numpy._moments import spread_weights
from mini_jax.numpy._reductions import Axis, axes_of

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]

# Hyndman and Fan's plotting positions: the k-th of n values stands at (k - alpha) / (n + 1 - alpha - beta).
_CONTINUOUS = {
    "linear": (1, 1),
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
# What is taken from n before it is multiplied by q; and, from that product, the one or two ranks to average.
_STEPPED: dict[str, tuple[int, Any]] = {
    "lower": (1, lambda at: [ops.floor(at)]),
    "higher": (1, lambda at: [ops.ceil(at)]),
    "nearest": (1, lambda at: [ops.ceil(at - 0.5)]),
    "midpoint": (1, lambda at: [ops.floor(at), ops.ceil(at)]),
    "inverted_cdf": (0, lambda at: [ops.ceil(at) - 1]),
    "averaged_inverted_cdf": (0, lambda at: [ops.ceil(at) - 1, ops.floor(at)]),
    "closest_observation": (0, lambda at: [ops.round_even(at) - 1]),
}


def _ranks(method: str, q: Array, count: Array) -> tuple[list[Array], Array]:
    """Returns where a quantile lies among `count` sorted values: one rank, or two and the share of the second."""
    if method == "median":  # In integers, which stay exact where float32 cannot count.
        return [ops.div(count - 1, 2), ops.div(count, 2)], q
    n = ops.convert(count, q.dtype)
    if method in _CONTINUOUS:
        alpha, beta = _CONTINUOUS[method]
        at = ops.mul(q, n + (1 - alpha - beta)) + (alpha - 1)
        return [ops.floor(at), ops.floor(at) + 1], at - ops.floor(at)
    fewer, choose = _STEPPED[method]
    at = ops.mul(q, n - fewer)
    step = ops.round_even(2 * at) / 2  # 30% of 10 is to be 3, however 0.3 was rounded.
    return choose(ops.select(ops.abs(at - step) <= float(dtypes.finfo(q.dtype).eps) * at, step, at)), ops.full_like(
        q, 0.5
    )


def _weighted_rank(weights: Array, q: Array) -> tuple[Array, Array]:
    """Returns the first rank at which the share `q` of the weight is reached, and where there is no such rank."""
    last = weights.ndim - 1
    running = ops.cumsum(weights, last)
    total = running[..., -1:]
    target = ops.mul(q, total) * (1 - float(dtypes.finfo(q.dtype).eps))
    rank = ops.searchsorted(running, ops.max(target, float(dtypes.finfo(q.dtype).tiny)), False)
    return rank, jnp.any(weights < 0, last, keepdims=True) | ~(total > 0) | jnp.isinf(total)


@fused("caller", "axis", "method", "keepdims")
def _quantile(caller: str, a: ArrayLike, q: Array, axis: Axis, method: str, keepdims: bool, weights: Any) -> Array:
    (x,) = promote_dtypes(caller, a, at_least=dtypes.INEXACT)
    if "c" in (x.aval.kind, q.aval.kind):
        raise ValueError(f"{caller}: complex numbers have no order; pass their real parts or magnitudes.")
    axes = axes_of(caller, x, axis)
    kept = without(range(x.ndim), axes)
    batch, size = without(x.shape, axes), math.prod(x.shape[dim] for dim in axes)
    shape = q.shape + (tuple(1 if dim in axes else n for dim, n in enumerate(x.shape)) if keepdims else batch)
    if size == 0:
        return ops.full(shape, math.nan, x.dtype)
    real = dtypes.float64 if dtypes.float64 in (x.dtype, q.dtype) else dtypes.float32
    q = ops.convert(ops.reshape(q, (1,) * len(batch) + (q.size,)), real) / (100 if "percent" in caller else 1)
    q, columns = ops.select(q < 0, 0, ops.select(q > 1, 1, q)), [x]
    if weights is not None:
        columns.append(spread_weights(caller, ops.convert(as_array(weights, caller), real), x, axis))
    last = len(batch)
    columns = [ops.reshape(ops.transpose(column, kept + axes), (*batch, size)) for column in columns]
    rows, *weights = columns if weights is None else ops.sort(columns, last)
    is_number = ops.eq(rows, rows)
    count = jnp.sum(is_number, last, ops.index_dtype(size), keepdims=True)
    undefined = ops.or_(count == 0 if caller.startswith("nan") else count < size, ops.ne(q, q))
    if weights:
        rank, unreachable = _weighted_rank(ops.select(is_number, weights[0], 0), q)
        ranks, undefined = [rank], ops.or_(undefined, unreachable)
    else:
        ranks, share = _ranks(method, q, count)
    places = [ops.max(ops.min(ops.convert(rank, count.dtype), count - 1), 0) for rank in ranks]
    joined = ops.concatenate(places, last)
    found = ops.take_along(rows, joined, last) if weights else ops.take_sorted(rows, joined)
    picked = ops.split(ops.convert(found, real), [place.shape[last] for place in places], last)
    result = ops.select(undefined, math.nan, picked[0] if len(picked) == 1 else blend(picked[0], picked[1], share))
    return ops.convert(ops.reshape(ops.moveaxis(result, last, 0), shape), x.dtype)


def _checked(caller: str, a: Any, q: Any, axis: Axis, out: None, method: str, keepdims: bool, weights: Any) -> Array:
    refuse_out(caller, out, ValueError)
    q, whole = as_array(q, caller, 1), 100 if "percent" in caller else 1
    if method not in _CONTINUOUS and method not in _STEPPED:
        raise ValueError(f"{caller}: method is one of {[*_CONTINUOUS, *_STEPPED]}, not {method!r}.")
    if weights is not None and method != "inverted_cdf":
        raise NotImplementedError(f"{caller}: weights need method='inverted_cdf'; {method!r} has no weighted form.")
    if (
        type(q := untraced(q)) is ArrayImpl
        and q.aval.kind in dtypes.REAL
        and np.any((np.asarray(q) < 0) | (np.asarray(q) > whole))
    ):
        raise ValueError(f"{caller}: q must lie between 0 and {whole}, but is {q}.")
    return _quantile(caller, a, q, axis, method, keepdims, weights)


def _member(name: str, doc: str) -> Any:
    def function(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axis = None,
        out: None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: ArrayLike | None = None,
        out_sharding: Any = None,
    ) -> Array:
        return ops.place(_checked(name, a, q, axis, out, method, keepdims, weights), out_sharding, name)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return function


quantile = _member(
    "quantile",
    """Returns the values below which the shares `q` of the elements over `axis` lie, with the axes of `q` first.

    The methods are NumPy's, but "nearest" breaks a tie downwards. A slice that is empty, holds a NaN or has a negative
    weight gives NaN. A traced `q` is clipped to [0, 1]. The input is never overwritten.
    """,
)
nanquantile = _member("nanquantile", "Like `quantile`, of the elements that are not NaN.")
nanpercentile = _member("nanpercentile", "Like `percentile`, of the elements that are not NaN.")
percentile = _member("percentile", "Like `quantile`, with `q` from 0 to 100.")


def median(
    a: ArrayLike, axis: Axis = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """Returns the middle value over `axis`, or the mean of the middle two. An empty slice gives NaN."""
    refuse_out("median", out, ValueError)
    return _quantile("median", a, ops.scalar(0.5, dtypes.float32), axis, "median", keepdims, None)


def nanmedian(
    a: ArrayLike, axis: Axis = None, out: None = None, overwrite_input: bool = False, keepdims: bool = False
) -> Array:
    """Like `median`, of the elements that are not NaN."""
    refuse_out("nanmedian", out, ValueError)
    return _quantile("nanmedian", a, ops.scalar(0.5, dtypes.float32), axis, "median", keepdims, None)
