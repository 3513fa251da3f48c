"""Statistics of samples."""

import math
from typing import NamedTuple

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.scipy.special._arguments import inexact, rounded_once

_RANK_METHODS = ("average", "min", "max", "dense", "ordinal")


class ModeResult(NamedTuple):
    mode: Array
    count: Array  # type: ignore[assignment]


def _omits_nan(nan_policy: str, caller: str, cannot_raise: type[Exception] = NotImplementedError) -> bool:
    if nan_policy == "raise":
        raise cannot_raise(
            f"{caller}: nan_policy='raise' needs the values, which jit does not have. Test jnp.isnan first."
        )
    if nan_policy not in ("propagate", "omit"):
        raise ValueError(f"{caller}: nan_policy must be 'propagate' or 'omit', not {nan_policy!r}.")
    return nan_policy == "omit"


def _along_last(a: Array, axis: int | None) -> Array:
    return a.ravel() if axis is None else jnp.moveaxis(a, axis, -1)


def _runs(ordered: Array) -> tuple[Array, Array, Array]:
    """For each element of sorted rows: its position, whether a run of equals starts there, and where its run starts."""
    position = ops.iota(dtypes.default("i"), ordered.shape, ordered.ndim - 1)
    before = jnp.roll(ordered, 1, -1)
    starts = (position == 0) | ((ordered != before) & ((ordered == ordered) | (before == before)))
    return position, starts, lax.cummax(ops.select(starts, position, 0), ordered.ndim - 1)


@fused("axis", "nan_policy", "keepdims")
def mode(a: ArrayLike, axis: int | None = 0, nan_policy: str = "propagate", keepdims: bool = False) -> ModeResult:
    """Returns the commonest value along `axis`, the least one in a tie, and its count. NaNs count as one value."""
    omit, a = _omits_nan(nan_policy, "mode"), jnp.atleast_1d(as_array(a, "mode"))
    rows = jnp.sort(_along_last(a, axis))
    if rows.shape[-1] == 0:
        value, count = jnp.full(rows.shape[:-1], math.nan, float), jnp.zeros(rows.shape[:-1], int)
    else:
        position, _, first = _runs(rows)
        counts = ops.select(rows == rows, position - first + 1, 0) if omit else position - first + 1
        value, count = jnp.take_along_axis(rows, counts.argmax(-1, keepdims=True), -1)[..., 0], counts.max(-1)
    if keepdims:
        value, count = (jnp.expand_dims(x, tuple(range(a.ndim)) if axis is None else axis) for x in (value, count))
    return ModeResult(value, count)


@fused("method", "axis", "nan_policy")
def rankdata(a: ArrayLike, method: str = "average", *, axis: int | None = None, nan_policy: str = "propagate") -> Array:
    """Returns each element's rank along `axis`, from 1 and in floating point. `method` says how ties are ranked."""
    omit, a = _omits_nan(nan_policy, "rankdata"), as_array(a, "rankdata")
    if method not in _RANK_METHODS:
        raise ValueError(f"rankdata: method must be one of {_RANK_METHODS}, not {method!r}.")
    rows = _along_last(a, axis)
    order = jnp.argsort(rows)
    ordered = jnp.take_along_axis(rows, order, -1)
    position, starts, first = _runs(ordered)
    last = rows.shape[-1] - 1 - _runs(ordered[..., ::-1])[2][..., ::-1]
    low, high = first.astype(float), last.astype(float)
    ranks = {"average": (low + high) / 2, "min": low, "max": high, "dense": starts.cumsum(-1) - 1, "ordinal": position}
    result = jnp.take_along_axis(ranks[method].astype(float) + 1, jnp.argsort(order), -1)
    missing = rows != rows
    result = ops.select(missing if omit else missing.any(-1, keepdims=True), math.nan, result)
    return result if axis is None else jnp.moveaxis(result, -1, axis)


@fused("axis", "ddof", "nan_policy", "keepdims")
@rounded_once
def sem(
    a: ArrayLike, axis: int | None = 0, ddof: int = 1, nan_policy: str = "propagate", *, keepdims: bool = False
) -> Array:
    """Returns the standard error of the mean along `axis`."""
    omit, (a,) = _omits_nan(nan_policy, "sem", ValueError), inexact("sem", a)
    spread = (jnp.nanstd if omit else jnp.std)(a, axis, ddof=ddof, keepdims=keepdims)
    count = ((a == a) | (not omit)).sum(axis, keepdims=keepdims)
    return spread / jnp.sqrt(count.astype(spread.dtype))
