"""Slices whose position may be traced."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.sharing import distinct
from mini_jax._core.types import canonicalize_axis, canonicalize_dim, is_static, replaced
from mini_jax._core.typing import ArrayLike
from mini_jax._debug.checks.bounds import check_windows
from mini_jax._debug.checks.detectors import Access
from mini_jax._ops.dynamic_slices import dynamic_slice_p, dynamic_update_slice_p
from mini_jax._ops.promotion import as_array, as_arrays

__all__ = [
    "dynamic_index_in_dim", "dynamic_slice", "dynamic_slice_in_dim", "dynamic_slice_p", "dynamic_update_index_in_dim",
    "dynamic_update_slice", "dynamic_update_slice_in_dim", "dynamic_update_slice_p",
]  # fmt: skip


def _starts(caller: str, x: Array, given: Any, sizes: Sequence[Any], wraps: bool | Sequence[bool]) -> list[Array]:
    """Returns a user's starts as scalars of one dtype, counted from the front."""
    if not isinstance(given, Sequence):
        given = as_array(given, caller)
        if given.ndim != 1:
            error = ValueError if given.ndim else TypeError
            raise error(f"{caller}: the starts must be a sequence or a 1-d array, not {given.aval}.")
        given = [ops.index_axis(given, i) for i in range(len(given))]
    flags = wraps if isinstance(wraps, Sequence) else [wraps] * x.ndim
    if not len(given) == len(flags) == x.ndim:
        raise ValueError(f"{caller}: {x.aval} needs one start (and allow_negative_indices flag) for each axis.")
    starts: list[Any] = []
    for start, dim, flag in zip(given, x.shape, flags):
        if type(start) is int or isinstance(start, np.integer):
            if start < 0 and not flag:
                raise ValueError(f"{caller}: the start {start} is negative, but allow_negative_indices is False.")
            starts.append(max(-dim, min(int(start), dim)) if is_static(dim) else int(start))
        elif (start := as_array(start, caller)).aval.kind in dtypes.INTEGER:
            starts.append(start)
        else:
            raise TypeError(f"{caller}: the starts must be integers, not {start.aval}.")
    found = {dtype for dtype, weak in map(dtypes.type_of, given) if not weak}
    if len(found) > 1:
        raise TypeError(f"{caller}: the starts must have one dtype, but have {' and '.join(sorted(map(str, found)))}.")
    if config.check_bounds.value:
        check_windows(x.shape, list(map(Access, as_arrays(caller, *given), range(x.ndim), sizes, flags)))
    dtype = ops.index_dtype(*x.shape, starts=starts)
    if found == {dtypes.uint32} and dtype == dtypes.int32 and not any(getattr(s, "weak_type", False) for s in starts):
        dtype = dtypes.uint32  # Nothing is negative, so they can go to XLA as they are.
    return [ops.as_positions(start, dim, dtype, flag) for start, dim, flag in zip(starts, x.shape, flags)]


def dynamic_slice(
    operand: ArrayLike,
    start_indices: ArrayLike | Sequence[ArrayLike],
    slice_sizes: Sequence[int],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """Returns the window of shape `slice_sizes` at starts that may be traced.

    A negative start counts from the end; `allow_negative_indices=False`, for all axes or for each, saves that check.
    A window that would stick out is moved inside.
    """
    x = as_array(operand, "dynamic_slice")
    sizes = [canonicalize_dim(size, "dynamic_slice: each of slice_sizes") for size in slice_sizes]
    result = ops.dynamic_slice(x, _starts("dynamic_slice", x, start_indices, sizes, allow_negative_indices), sizes)
    return distinct(x) if result is x else result


def dynamic_update_slice(
    operand: ArrayLike,
    update: ArrayLike,
    start_indices: ArrayLike | Sequence[ArrayLike],
    *,
    allow_negative_indices: bool | Sequence[bool] = True,
) -> Array:
    """Returns `operand` with `update` written over the window that `dynamic_slice` would read."""
    x, update = as_arrays("dynamic_update_slice", operand, update)
    return ops.dynamic_update_slice(
        x, update, _starts("dynamic_update_slice", x, start_indices, update.shape, allow_negative_indices)
    )


def dynamic_slice_in_dim(
    operand: ArrayLike, start_index: ArrayLike, slice_size: int, axis: int = 0, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_slice` along one axis."""
    x = as_array(operand, "dynamic_slice_in_dim")
    axis = canonicalize_axis(axis, x.ndim, "dynamic_slice_in_dim")
    starts, sizes = replaced([0] * x.ndim, axis, start_index), replaced(x.shape, axis, slice_size)
    return dynamic_slice(x, starts, sizes, allow_negative_indices=allow_negative_indices)


def dynamic_index_in_dim(
    operand: ArrayLike, index: ArrayLike, axis: int = 0, keepdims: bool = True, *, allow_negative_indices: bool = True
) -> Array:
    """Returns the elements at one position along an axis, which is dropped unless `keepdims`."""
    result = dynamic_slice_in_dim(operand, index, 1, axis, allow_negative_indices=allow_negative_indices)
    return result if keepdims else ops.squeeze(result, [canonicalize_axis(axis, result.ndim)])


def dynamic_update_slice_in_dim(
    operand: ArrayLike, update: ArrayLike, start_index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """`dynamic_update_slice` along one axis."""
    x = as_array(operand, "dynamic_update_slice_in_dim")
    starts = replaced([0] * x.ndim, canonicalize_axis(axis, x.ndim, "dynamic_update_slice_in_dim"), start_index)
    return dynamic_update_slice(x, update, starts, allow_negative_indices=allow_negative_indices)


def dynamic_update_index_in_dim(
    operand: ArrayLike, update: ArrayLike, index: ArrayLike, axis: int, *, allow_negative_indices: bool = True
) -> Array:
    """Returns `operand` with `update` at one position along an axis. `update` may lack that axis."""
    x, update = as_arrays("dynamic_update_index_in_dim", operand, update)
    if update.ndim < x.ndim:
        update = ops.expand_dims(update, [canonicalize_axis(axis, x.ndim, "dynamic_update_index_in_dim")])
    return dynamic_update_slice_in_dim(x, update, index, axis, allow_negative_indices=allow_negative_indices)
