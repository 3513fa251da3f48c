"""Sorting, partitioning and searching in sorted arrays."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axis
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._staged.fused import fused
from mini_jax.numpy._reductions import along

__all__ = ["argsort", "lexsort", "sort", "sort_complex"]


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
    """Returns the positions that sort the array along `axis`. If `stable`, ties keep their order in either direction."""
    x, axis = _sortable("argsort", a, axis, kind, order)
    dtype = dtypes.default("i") if dtype is None else dtypes.requested(dtype, "argsort")
    if dtypes.kind(dtype) not in dtypes.INTEGER or x.shape[axis] - 1 > dtypes.extreme(dtype, True):
        raise ValueError(f"argsort: dtype={dtype} cannot hold the positions along axis {axis} of {x.aval}.")
    if not descending:
        return ops.argsort([x], axis, dtype, bool(stable))
    backwards = ops.argsort([ops.rev(x, [axis])], axis, dtype, bool(stable))
    return ops.sub(ops.scalar(max(x.shape[axis] - 1, 0), dtype), ops.rev(backwards, [axis]))


@fused()
def sort_complex(a: ArrayLike) -> Array:
    """Returns the array as complex numbers, sorted along its last axis by real and then by imaginary part."""
    x = sort(as_array(a, "sort_complex"))
    return ops.convert(x, dtypes.to_complex(x.dtype))


def lexsort(keys: ArrayLike | Sequence[ArrayLike], axis: int = -1) -> Array:
    """Returns the positions that sort several keys of one shape along `axis`. The last key matters most."""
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
    return ops.argsort(arrays[::-1], canonicalize_axis(axis, arrays[0].ndim, "lexsort"), dtypes.default("i"))
