"""Counting how many values fall in each bin."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.tracing import concrete, concrete_value
from mini_jax._core.types import canonicalize_dim, reaches, replaced
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.numpy._mixed_integers import would_wrap
from mini_jax.numpy._reductions import widened_integer

__all__ = ["bincount", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]


def _exact_up_to(dtype: Any) -> int:
    """Returns how far a dtype can count."""
    if dtypes.kind(dtype) in dtypes.INTEGER:
        return dtypes.extreme(dtype, True)
    return 2 ** (dtypes.finfo(dtype).nmant + 1)


@fused("length")
def _tally(bins: Array, weights: Array | None, length: int) -> Array:
    """Returns the count or the weight in each of `length` bins. Bins past those are dropped."""
    shares = ops.scalar(1, dtypes.default("i")) if weights is None else weights
    dtype = shares.dtype
    if shares.aval.kind == "b" or reaches(bins.size, _exact_up_to(dtype) + 1):
        dtype = ops.accumulator(widened_integer(dtype))
    shares = ops.convert(shares, ops.accumulator(dtype))
    return ops.convert(ops.full((length,), 0, shares.dtype).at[ops.max(bins, 0)].add(shares, mode="drop"), dtype)


def bincount(
    x: ArrayLike,
    weights: ArrayLike | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    out_sharding: Any = None,
) -> Array:
    """Returns how often each of 0, 1, 2, ... occurs in `x`, or the sum of its weights. Negative values count as 0.

    Under `jit`, give the result's `length`; values that reach it are dropped. Narrow weights are summed in 32 bits
    if there are more of them than their dtype can count.
    """
    (x,) = promote_dtypes("bincount", x, at_least=dtypes.NUMBER)
    weights = None if weights is None else as_array(weights, "bincount", 1)
    if x.aval.kind not in dtypes.INTEGER:
        raise TypeError(f"bincount counts integers, not {x.aval}; histogram counts floats.")
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ValueError(f"bincount takes a vector, and weights of its shape; ravel {x.aval}, or vmap over its rows.")
    if length is None:
        values = concrete(x, "bincount needs the largest value for the length of its result; give length= instead.")
        length = max(
            canonicalize_dim(minlength, "bincount: minlength"), int(values.max()) + 1 if x.size else 0, min(x.size, 1)
        )
    length = canonicalize_dim(concrete(length, "bincount needs its length; make that static."), "bincount: length")
    return ops.place(_tally(x, weights, length), out_sharding, "bincount")


@fused("count")
def _even_edges(x: Array, limits: Array | None, count: int) -> Array:
    if limits is None:
        limits = jnp.stack([jnp.min(x), jnp.max(x)]) if x.size else jnp.arange(2)
    low, high = ops.convert(limits, x.dtype)
    margin = ops.select(low == high, ops.scalar(0.5, low.dtype), 0)
    low, high = low - margin, high + margin
    # Data often lies on round edges, which must then be exact; XLA would multiply by a constant's rounded reciprocal.
    width = (high - low) / lax.optimization_barrier(ops.scalar(count, low.dtype))
    steps = ops.iota(low.dtype, (count,))
    edges = ops.select(ops.is_finite(width), low + width * steps, low * (1 - steps / count) + high * (steps / count))
    return ops.concatenate([edges, high[None]])


def _has_entries(bins: Any) -> bool:
    return isinstance(bins, Sequence) or getattr(bins, "ndim", 0) > 0


def _edges(caller: str, x: Array, bins: Any, limits: Any) -> Array:
    if isinstance(bins, str):
        raise TypeError(f"{caller}: bins={bins!r} would make the shape depend on the data; give a number or the edges.")
    if _has_entries(bins):
        if (edges := jnp.asarray(bins, x.dtype)).ndim != 1 or edges.size == 0:
            raise ValueError(f"{caller}: the edges must be a vector with an entry or more, not {edges.aval}.")
        return edges
    count = canonicalize_dim(concrete(bins, f"{caller} needs the number of bins; make that static."), f"{caller}: bins")
    if count < 1:
        raise ValueError(f"{caller} needs one bin or more, not {count}.")
    is_literal = isinstance(limits, Sequence) and all(isinstance(end, int | float) for end in limits)
    if is_literal and len(limits) == 2 and not limits[0] <= limits[1]:
        raise ValueError(f"{caller}: range={limits} must be the lowest edge and then the highest.")
    if limits is not None and (limits := jnp.asarray(limits, x.dtype)).shape != (2,):
        raise ValueError(f"{caller}: a range is a pair of numbers, not {limits.aval}.")
    return _even_edges(x, limits, count)


def _shown(edges: Array, dtype: Any, *given: Any) -> Array:
    """Returns edges in the data's dtype, unless they are too many for it, or those `given` are too large."""
    known = [np.max(np.abs(value), initial=0) for value in map(concrete_value, tree.leaves(given)) if value is not None]
    fits = not reaches(edges.size, _exact_up_to(dtype) + 2) and max(known, default=0) <= float(dtypes.finfo(dtype).max)
    return ops.convert(edges, dtype) if fits else edges


def _as_totals(counts: Array, dtype: Any, samples: int, density: Any) -> Array:
    """Returns counts in the data's dtype if that can count all the samples, and otherwise in one that can."""
    for each in (dtype, ops.accumulator(dtype)):
        if density or not reaches(samples, _exact_up_to(each) + 1):
            return ops.convert(counts, each)
    return counts


def histogram_bin_edges(
    a: ArrayLike, bins: ArrayLike = 10, range: Any = None, weights: ArrayLike | None = None
) -> Array:
    """Returns the edges that `histogram` would use. They never depend on `weights`."""
    x, _, dtype = _weighed("histogram_bin_edges", a, None)
    return _shown(_edges("histogram_bin_edges", x, bins, range), dtype, bins, range)


@fused("density")
def _count_in_cells(weights: Array | None, density: bool, *columns_and_edges: Array) -> Array:
    columns, all_edges = columns_and_edges[::2], columns_and_edges[1::2]
    shape = tuple(edges.size - 1 for edges in all_edges)
    cells = math.prod(shape)
    cell, inside = ops.scalar(0, ops.index_dtype(cells)), ops.scalar(True, dtypes.bool_)
    for x, edges, count in zip(columns, all_edges, shape):
        found = ops.select(x == edges[-1], count, jnp.searchsorted(edges, x, "right"))  # The last bin is closed.
        cell, inside = cell * count + ops.convert(found - 1, cell.dtype), inside & (found > 0) & (found <= count)
    counts = ops.reshape(_tally(ops.select(inside, cell, cells), weights, cells), shape)
    if not density:
        return counts
    counts = ops.convert(counts, all_edges[0].dtype)
    counts = counts / jnp.sum(counts)
    for axis, edges in enumerate(all_edges):
        counts /= ops.reshape(
            jnp.diff(ops.convert(edges, counts.dtype)), replaced((1,) * len(shape), axis, shape[axis])
        )
    return counts


def _weighed(caller: str, sample: ArrayLike, weights: ArrayLike | None) -> tuple[Array, Array | None, Any]:
    """Returns the sample and its weights in at least 32 bits, and their own common floating-point dtype."""
    given = as_arrays(caller, sample, *([] if weights is None else [weights]))
    dtype = promote_dtypes(caller, *given, at_least=INEXACT)[0].dtype
    x, *rest = (ops.convert(each, ops.accumulator(dtype)) for each in given)
    return x, rest[0] if rest else None, dtype


def histogram(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: Any = None,
    weights: ArrayLike | None = None,
    density: bool | None = None,
    out_sharding: Any = None,
) -> tuple[Array, Array]:
    """Returns the count in each bin, and the bins' edges. `bins` is their number or their edges.

    Counts have the data's floating-point dtype. With more samples than that can count they are float32, or integers.
    """
    x, weights, dtype = _weighed("histogram", a, weights)
    if weights is not None and weights.shape != x.shape:
        raise ValueError(f"histogram: {x.aval} needs one weight for each element, not {weights.aval}.")
    edges = _edges("histogram", x, bins, range)
    counts = _count_in_cells(None if weights is None else jnp.ravel(weights), bool(density), jnp.ravel(x), edges)
    totals = ops.place(_as_totals(counts, dtype, x.size, density), out_sharding, "histogram")
    return totals, _shown(edges, dtype, bins, range)


def _grid(
    caller: str, sample: ArrayLike, bins: Any, limits: Any, weights: Any, density: Any
) -> tuple[Array, list[Array]]:
    x, weights, dtype = _weighed(caller, sample, weights)
    x = ops.expand_dims(x, [1]) if x.ndim == 1 else x
    if x.ndim != 2 or x.shape[1] == 0 or (weights is not None and weights.shape != x.shape[:1]):
        raise ValueError(f"{caller} takes a matrix with one point in each row, and one weight for each; got {x.aval}.")
    rank = x.shape[1]
    bins = bins if _has_entries(bins) else [bins] * rank
    limits = [None] * rank if limits is None else limits
    if len(bins) != rank or len(limits) != rank:
        raise ValueError(f"{caller}: bins and range need one entry for each of the {rank} coordinates.")
    columns = [x[:, i] for i in range(rank)]
    edges = [_edges(caller, *each) for each in zip(columns, bins, limits)]
    counts = _count_in_cells(weights, bool(density), *[item for pair in zip(columns, edges) for item in pair])
    counts = counts if counts.aval.kind in dtypes.INTEGER else _as_totals(counts, dtype, len(x), density)
    return counts, [_shown(each, dtype, *given) for each, *given in zip(edges, bins, limits)]


def histogramdd(
    sample: ArrayLike, bins: Any = 10, range: Any = None, weights: ArrayLike | None = None, density: bool | None = None
) -> tuple[Array, list[Array]]:
    """Returns how many rows of `sample` fall in each cell of a grid, and the edges along each coordinate."""
    return _grid("histogramdd", sample, bins, range, weights, density)


def histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    bins: Any = 10,
    range: Any = None,
    weights: ArrayLike | None = None,
    density: bool | None = None,
) -> tuple[Array, Array, Array]:
    """Returns how many points fall in each cell of a grid, with `x` along the first axis; and the two sets of edges."""
    x, y = promote_dtypes("histogram2d", x, y, at_least=INEXACT if would_wrap(x, y) else dtypes.ANY)
    if x.ndim != 1 or x.shape != y.shape:
        raise ValueError(f"histogram2d takes two vectors of one length, not {x.aval} and {y.aval}.")
    if _has_entries(bins) and len(bins) > 2:
        bins = [bins, bins]
    counts, edges = _grid("histogram2d", ops.stack([x, y], 1), bins, range, weights, density)
    return counts, edges[0], edges[1]
