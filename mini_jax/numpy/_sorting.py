"""Sorting, partitioning and searching in sorted arrays."""

import math
from collections.abc import Callable, Sequence

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axis, canonicalize_dim, max_dim, reaches
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, as_arrays, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.numpy._mixed_integers import comparable
from mini_jax.numpy._reductions import along
from mini_jax.numpy._take import take_along_axis

__all__ = [
    "argpartition", "argsort", "digitize", "lexsort", "partition", "searchsorted", "sort", "sort_complex", "top_k",
]  # fmt: skip


def _sortable(caller: str, a: ArrayLike, axis: int | None, kind: None, order: None) -> tuple[Array, int]:
    if kind is not None:
        raise TypeError(f"{caller}: XLA chooses the algorithm, so write stable=True or stable=False in place of kind=.")
    if order is not None:
        raise TypeError(f"{caller}: arrays have no fields for order= to name; lexsort sorts by several keys.")
    return along(caller, as_array(a, caller), axis)


@fused("axis", "kind", "order", "stable", "descending")
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> Array:
    """Returns the array sorted along `axis`, with NaN at the high end."""
    x, axis = _sortable("sort", a, axis, kind, order)
    return ops.rev(ops.sort([x], axis, is_stable=bool(stable))[0], [axis] if descending else [])


@fused("axis", "kind", "order", "stable", "descending", "dtype")
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Returns the positions that sort the array along `axis`. If `stable`, ties keep their order either way."""
    x, axis = _sortable("argsort", a, axis, kind, order)
    dtype = dtypes.default("i") if dtype is None else dtypes.requested(dtype, "argsort")
    if dtypes.kind(dtype) not in dtypes.INTEGER or reaches(x.shape[axis], dtypes.extreme(dtype, True) + 2):
        raise ValueError(f"argsort: dtype={dtype} cannot hold the positions along axis {axis} of {x.aval}.")
    if not descending:
        return ops.argsort([x], axis, dtype, bool(stable))
    backwards = ops.argsort([ops.rev(x, [axis])], axis, dtype, bool(stable))
    return ops.sub(ops.scalar(max_dim(x.shape[axis] - 1, 0), dtype), ops.rev(backwards, [axis]))


@fused()
def sort_complex(a: ArrayLike) -> Array:
    """Returns the array as complex numbers, sorted along its last axis by real and then by imaginary part."""
    x = sort(as_array(a, "sort_complex"))
    return ops.convert(x, dtypes.to_complex(x.dtype))


def lexsort(keys: ArrayLike | Sequence[ArrayLike], axis: int = -1, *, batch_size: int = 16) -> Array:
    """Returns the positions that sort several keys of one shape along `axis`. The last key matters most.

    One sort compares at most `batch_size` keys, since its compile time grows with them.
    """
    if isinstance(keys, Sequence):
        arrays = as_arrays("lexsort", *keys)
    else:
        stacked = as_array(keys, "lexsort")
        arrays = [ops.index_axis(stacked, i) for i in range(len(stacked))]
    if not arrays:
        raise TypeError("lexsort was given no keys.")
    if len(shapes := {key.shape for key in arrays}) > 1:
        raise ValueError(f"lexsort: the keys must have one shape, but have {' and '.join(map(str, shapes))}.")
    if arrays[0].ndim == 0:
        return ops.scalar(0, dtypes.default("i"))
    if (batch_size := canonicalize_dim(batch_size, "lexsort: batch_size")) < 1:
        raise ValueError(f"lexsort: batch_size must be at least 1, not {batch_size}.")
    axis = canonicalize_axis(axis, arrays[0].ndim, "lexsort")
    order = ops.argsort(arrays[:batch_size][::-1], axis, dtypes.default("i"))
    for start in range(
        batch_size, len(arrays), batch_size
    ):  # Each sort is stable, so it keeps the order so far in ties.
        batch = [take_along_axis(key, order, axis) for key in arrays[start : start + batch_size]]
        order = take_along_axis(order, ops.argsort(batch[::-1], axis, order.dtype), axis)
    return order


def top_k(
    a: ArrayLike, k: int, /, *, axis: int = -1, mode: str = "largest", sorted: bool = True
) -> tuple[Array, Array]:
    """Returns the `k` largest or smallest elements along `axis`, and their positions.

    They are always in order, which `sorted=False` allows too. NaN counts as the largest.
    """
    x, k = as_array(a, "top_k"), canonicalize_dim(k, "top_k: k")
    axis = canonicalize_axis(axis, x.ndim, "top_k")
    if mode not in ("largest", "smallest"):
        raise ValueError(f"top_k: mode is 'largest' or 'smallest', not {mode!r}.")
    if x.aval.kind == "c":
        raise ValueError(f"top_k: complex numbers have no order, but the array is {x.aval}.")
    keys = ops.select(ops.ne(x, x), math.nan, x) if x.aval.kind == "f" else x  # XLA orders NaNs by their sign.
    positions = ops.top_k(keys if mode == "largest" else ops.order_reversed(keys), k, axis)[1]
    return take_along_axis(x, positions, axis), positions


def _split_after(caller: str, x: Array, kth: int | Sequence[int], axis: int) -> list[Array]:
    """Cuts an axis after the last of the positions `kth`."""
    size = x.shape[axis]
    cuts = [canonicalize_dim(k, f"{caller}: kth") for k in (kth if isinstance(kth, Sequence) else [kth])]
    if not cuts or not all(-size <= k < size for k in cuts):
        raise ValueError(f"{caller}: kth={kth} is not a position along an axis of length {size}.")
    count = max(k % size for k in cuts) + 1
    return ops.split(x, [count, size - count], axis)


@fused("kth", "axis")
def partition(a: ArrayLike, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    """Returns the array with its smallest elements, up to position `kth`, in rising order; the rest follow, falling."""
    x, axis = along("partition", as_array(a, "partition"), axis)
    low, high = _split_after("partition", sort(x, axis), kth, axis)
    return ops.concatenate([low, ops.rev(high, [axis])], axis)


@fused("kth", "axis")
def argpartition(a: ArrayLike, kth: int | Sequence[int], axis: int | None = -1) -> Array:
    """Returns the positions of the smallest elements, up to rank `kth`, by rank; and then all the other positions."""
    x, axis = along("argpartition", as_array(a, "argpartition"), axis)
    low, high = _split_after("argpartition", ops.argsort([x], axis, ops.index_dtype(x.shape[axis])), kth, axis)
    return ops.concatenate([low, sort(high, axis)], axis)


def _count_by_comparing(a: Array, v: Array, right: bool) -> Array:
    return ops.reduce_sum(ops.convert(ops.is_passed(ops.expand_dims(a, [1]), v, right), ops.index_dtype(a.size)), [0])


def _count_by_sorting(a: Array, v: Array, right: bool) -> Array:
    dtype = ops.index_dtype(a.size + v.size)

    def places(x: Array) -> Array:
        return ops.argsort([ops.argsort([x], 0, dtype)], 0, dtype)

    first = a.size if right else 0  # The sort is stable, so whichever comes first wins ties.
    among_all = ops.slice_axis(places(ops.concatenate([a, v] if right else [v, a])), first, first + v.size)
    return ops.sub(among_all, places(v))


_SEARCHES: dict[str, Callable] = {
    "scan": ops.searchsorted,
    "scan_unrolled": lambda a, v, right: ops.searchsorted(a, v, right, unrolled=True),
    "sort": _count_by_sorting,
    "compare_all": _count_by_comparing,
}


@fused("side", "method")
def searchsorted(
    a: ArrayLike, v: ArrayLike, side: str = "left", sorter: ArrayLike | None = None, *, method: str = "scan"
) -> Array:
    """Returns where each of `v` would go in the sorted vector `a`, as int32 unless `a` is too long for that.

    `method` changes only the speed: "scan" is a binary search, which suits a CPU; "scan_unrolled" is the same without a
    loop; "sort" suits many queries on an accelerator, and "compare_all" a short `a`.
    """
    a, v = promote_dtypes("searchsorted", *comparable("searchsorted", a, v))
    if side not in ("left", "right") or method not in _SEARCHES:
        raise ValueError(
            f"searchsorted: side is 'left' or 'right', method one of {list(_SEARCHES)}; got {side!r} and {method!r}."
        )
    if a.ndim != 1:
        raise ValueError(f"searchsorted looks in a vector, not in {a.aval}; vmap it to search in each row.")
    if sorter is not None:
        if (order := as_array(sorter, "searchsorted")).shape != a.shape:
            raise ValueError(f"searchsorted: sorter must hold one position for each of {a.aval}, not {order.aval}.")
        a = a[order]
    return ops.reshape(_SEARCHES[method](a, ops.reshape(v, (v.size,)), side == "right"), v.shape)


@fused("right", "method")
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False, *, method: str | None = None) -> Array:
    """Returns the bin of each element, among edges that rise or fall. `method` is that of `searchsorted`."""
    x, bins = promote_dtypes("digitize", *comparable("digitize", x, bins))
    if bins.ndim != 1:
        raise ValueError(f"digitize: the edges must be a vector, not {bins.aval}.")
    rising = ops.not_(ops.precedes([bins[-1]], [bins[0]])) if bins.size else True
    edges = ops.select(rising, bins, ops.rev(bins, [0]))
    found = searchsorted(edges, x, "left" if right else "right", method=method or "scan")
    return ops.select(rising, found, ops.sub(bins.size, found))
