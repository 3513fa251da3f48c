"""Arrays as sets: their distinct values, membership, and the four ways to combine two."""

import functools
import math
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_dim, reaches
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, promote_dtypes
from mini_jax._ops.sizes import declared
from mini_jax._staged.fused import fused
from mini_jax.numpy._mixed_integers import comparable
from mini_jax.numpy._reductions import along

__all__ = [
    "intersect1d", "isin", "setdiff1d", "setxor1d", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip


@fused("equal_nan")
def _runs(x: Array, equal_nan: bool = True) -> tuple[Array, Array]:
    """Returns the positions that sort `x` along its first axis, and where in that order a new value starts."""
    size, width = x.shape[0], math.prod(x.shape[1:])
    rows = ops.reshape(ops.stop_gradient(x), (size, width))
    if equal_nan and x.aval.kind == "c":
        rows = ops.select(rows == rows, rows, math.nan)
    order = jnp.lexsort([rows[:, i] for i in reversed(range(width))]) if width else jnp.arange(size)
    rows = rows[order]
    earlier, later = ops.pad(rows, ops.zeros(rows.aval.update(())), [(1, -1, 0), (0, 0, 0)]), rows
    differs = (earlier != later) & ((earlier == earlier) | (later == later)) if equal_nan else earlier != later
    return order, jnp.any(differs, 1) | (jnp.arange(size) == 0)


def _result_size(caller: str, keep: Array, size: int | None) -> int:
    if size is None:
        return declared.count_of(keep)
    size = canonicalize_dim(concrete(size, f"{caller} needs its size; make that static."), f"{caller}: size")
    if size < 0:
        raise ValueError(f"{caller}: size={size} is negative.")
    return size


@fused("size")
def _kept(x: Array, keep: Array, fill: Array | None, size: int) -> Array:
    """Returns the first `size` items of `x` that `keep` marks. The rest are `fill`, or by default the first item."""
    blank = ops.zeros(x.aval.update((1, *x.shape[1:])))
    items = ops.concatenate([x, blank])[jnp.flatnonzero(keep, size=size, fill_value=x.shape[0])]
    is_real = ops.lt(ops.iota(dtypes.default("i"), items.shape), jnp.sum(keep))
    return (
        items
        if size == 0
        else ops.select(is_real, items, items[0] if fill is None else jnp.broadcast_to(fill, x.shape[1:]))
    )


def _compressed(caller: str, x: Array, keep: Array, size: int | None, fill_value: Any) -> Array:
    fill = None if fill_value is None else ops.convert(jnp.asarray(fill_value), x.dtype)
    return _kept(x, keep, fill, _result_size(caller, keep, size))


def _unique(caller: str, ar: Any, wanted: Any, axis: int | None, equal_nan: bool, size: Any, fill: Any) -> list[Array]:
    whole = as_array(ar, caller)
    x, dim = along(caller, whole, axis)
    x = ops.moveaxis(x, dim, 0)
    order, starts = _runs(x, bool(equal_nan))
    size = _result_size(caller, starts, size)
    if size and x.shape[0] == 0 and fill is None:
        raise ValueError(f"{caller}: {whole.aval} has no value to repeat up to size={size}; give a fill_value.")
    results = [ops.moveaxis(_compressed(caller, x[order], starts, size, fill), 0, dim)]
    with_index, with_inverse, with_counts = wanted
    if with_index:
        results.append(_kept(order, starts, None, size))
    if with_inverse:
        inverse = jnp.zeros_like(order).at[order].set(jnp.cumsum(starts) - 1, unique_indices=True)
        results.append(ops.reshape(inverse, whole.shape) if axis is None else inverse)
    if with_counts:
        results.append(jnp.diff(jnp.flatnonzero(starts, size=size + 1, fill_value=x.shape[0])))
    return results


def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
    sorted: bool = True,
) -> Any:
    """Returns the distinct values, or slices along `axis`, always sorted; and whichever of the three tables is asked.

    Given a `size`, the result is cut to that, or padded with `fill_value`, by default the smallest value;
    padding has the count 0.
    """
    results = _unique("unique", ar, (return_index, return_inverse, return_counts), axis, equal_nan, size, fill_value)
    return tuple(results) if len(results) > 1 else results[0]


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def unique_all(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None) -> UniqueAllResult:
    """Like `unique` with all three tables, as named fields. Each NaN is distinct."""
    return UniqueAllResult(*_unique("unique_all", x, (True, True, True), None, False, size, fill_value))


def unique_counts(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> UniqueCountsResult:
    """Like `unique` with `return_counts`, as named fields. Each NaN is distinct."""
    return UniqueCountsResult(*_unique("unique_counts", x, (False, False, True), None, False, size, fill_value))


def unique_inverse(
    x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None
) -> UniqueInverseResult:
    """Like `unique` with `return_inverse`, as named fields. Each NaN is distinct."""
    return UniqueInverseResult(*_unique("unique_inverse", x, (False, True, False), None, False, size, fill_value))


def unique_values(x: ArrayLike, /, *, size: int | None = None, fill_value: ArrayLike | None = None) -> Array:
    """Like `unique`, but each NaN is distinct."""
    return _unique("unique_values", x, (False, False, False), None, False, size, fill_value)[0]


# Up to this many values, comparing with each is quicker than searching among them.
_MOST_TO_COMPARE = 32
_SEARCH_FOR = {"binary_search": "scan", "sort": "sort"}


@fused("assume_unique", "invert", "method")
def isin(
    element: ArrayLike,
    test_elements: ArrayLike,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    method: str = "auto",
) -> Array:
    """Returns where `element` equals one of `test_elements`.

    `method` changes only the speed: "compare_all", "binary_search", "sort", or "auto" to choose by size.
    """
    x, members = promote_dtypes("isin", *comparable("isin", element, test_elements))
    if method not in ("auto", "compare_all", *_SEARCH_FOR):
        raise ValueError(f"isin: method is 'auto', 'compare_all', 'binary_search' or 'sort', not {method!r}.")
    members = jnp.ravel(members)
    if method == "auto":
        method = "binary_search" if all(reaches(y.size, _MOST_TO_COMPARE + 1) for y in (x, members)) else "compare_all"
    if method == "compare_all" or members.size == 0:
        found = jnp.any(ops.eq(x[..., None], members), -1)
    else:
        members = jnp.sort(members)
        found = members[ops.min(jnp.searchsorted(members, x, method=_SEARCH_FOR[method]), members.size - 1)] == x
    return ~found if invert else found


def _flat(caller: str, ar1: ArrayLike, ar2: ArrayLike) -> list[Array]:
    return [jnp.ravel(x) for x in promote_dtypes(caller, ar1, ar2)]


def union1d(ar1: ArrayLike, ar2: ArrayLike, *, size: int | None = None, fill_value: ArrayLike | None = None) -> Array:
    """Returns the sorted values that are in either array. `size` and `fill_value` work as in `unique`."""
    both = ops.concatenate(_flat("union1d", ar1, ar2))
    return _unique("union1d", both, (False, False, False), None, True, size, fill_value)[0]


def intersect1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    return_indices: bool = False,
    *,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
) -> Any:
    """Returns the sorted values that are in both arrays, and with `return_indices` where each first occurs in them.

    `size` and `fill_value` work as in `unique`. Positions are padded with the arrays' sizes, which are out of bounds.
    """
    common, (x, y) = _flat("intersect1d", ar1, ar2)[0], _flat("intersect1d", *comparable("intersect1d", ar1, ar2))
    order, starts = _runs(x)
    keep = starts & isin(x[order], y)
    compress = functools.partial(_compressed, "intersect1d", keep=keep, size=_result_size("intersect1d", keep, size))
    values = compress(common[order], fill_value=fill_value)
    if not return_indices:
        return values
    other_order = jnp.argsort(y)
    in_other = ops.pad(other_order, y.size, [(0, 1, 0)])[jnp.searchsorted(y[other_order], x[order])]
    return values, compress(order, fill_value=x.size), compress(in_other, fill_value=y.size)


def setdiff1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """Returns the values of `ar1` that are not in `ar2`, sorted unless `assume_unique`.

    Given a `size`, the result is cut to that, or padded with `fill_value`, by default 0.
    """
    x, y = jnp.ravel(as_array(ar1, "setdiff1d", 0)), as_array(ar2, "setdiff1d", 1)
    if assume_unique:
        keep = isin(x, y, invert=True)
    else:
        order, starts = _runs(x)
        x = x[order]
        keep = starts & isin(x, y, invert=True)
    return _compressed("setdiff1d", x, keep, size, 0 if fill_value is None else fill_value)


def setxor1d(
    ar1: ArrayLike,
    ar2: ArrayLike,
    assume_unique: bool = False,
    *,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
) -> Array:
    """Returns the sorted values that are in exactly one of the arrays. `size` and `fill_value` work as in `unique`."""
    x, y = _flat("setxor1d", ar1, ar2)
    both = ops.concatenate([x, y])
    order, starts = _runs(both, not assume_unique)
    values, from_y = both[order], order >= x.size
    if assume_unique:
        keep = starts & jnp.roll(starts, -1)
    else:  # Each array may keep a NaN of its own, since that equals nothing in the other.
        keep = (starts | (from_y != jnp.roll(from_y, 1))) & ~(isin(values, x) & isin(values, y))
    return _compressed("setxor1d", values, keep, size, fill_value)
