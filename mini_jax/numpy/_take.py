"""Taking and putting elements by position or by mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.types import Shape, broadcast_shapes, canonicalize_axis, replaced, without
from mini_jax._core.typing import ArrayLike
from mini_jax._debug.checks.bounds import check_windows
from mini_jax._debug.checks.detectors import Access
from mini_jax._ops.promotion import as_array, as_arrays, promote_dtypes, refuse_out
from mini_jax._ops.windows import GatherDimensionNumbers, Mode
from mini_jax._staged.fused import fused

__all__ = ["choose", "fill_diagonal", "place", "put", "put_along_axis", "take", "take_along_axis"]


def along(x: Array, axis: Any, caller: str) -> tuple[Array, int]:
    """Returns an array and a non-negative axis of it. For None, that is the flattened array and its only axis."""
    return (ops.reshape(x, [x.size]), 0) if axis is None else (x, canonicalize_axis(axis, x.ndim, caller))


def _refuse_inplace(caller: str, inplace: bool) -> None:
    if inplace:
        raise ValueError(f"{caller} cannot change an array, as arrays are immutable. Pass inplace=False to get a copy.")


def _cycled(values: Array, count: Any) -> Array:
    """Returns `count` of the flattened values, starting again when they run out."""
    rounds = -(-count // values.size)
    repeated = ops.broadcast_to(ops.reshape(values, [values.size]), (rounds, values.size))
    return ops.slice_axis(ops.reshape(repeated, [repeated.size]), 0, count)


def _from_empty_axis(caller: str, x: Array, shape: Shape) -> Array:
    if 0 not in shape:
        raise IndexError(f"{caller}: nothing can be taken along an empty axis of {x.aval}.")
    return ops.zeros(x.aval.update(shape))


def _check(x: Array, indices: Array, axis: int | None, mode: Any, wraps: bool = True) -> None:
    if mode is None and config.check_bounds.value:
        check_windows((x.size,) if axis is None else x.shape, [Access(indices, axis or 0, 1, wraps)])


def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: ArrayLike | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns the elements at `indices` along an axis, or of the flattened array.

    An index out of bounds raises nothing. By default ("fill") it gives `fill_value`: NaN, True, or the integer farthest
    from zero. "wrap" and "clip" are as in NumPy.
    """
    refuse_out("take", out)
    x, indices = as_arrays("take", a, indices)
    if mode == "raise":
        raise NotImplementedError("take: compiled code cannot raise, so use the mode 'fill', 'clip' or 'wrap'.")
    if mode not in (None, "fill", "clip", "wrap"):
        raise ValueError(f"take: mode must be 'fill', 'clip' or 'wrap', not {mode!r}.")
    if indices.aval.kind not in dtypes.BITS:
        raise ValueError(f"take: the indices must be integers, not {indices.aval}.")
    fill = None if fill_value is None else ops.as_fill(fill_value, x.aval)
    axis = None if axis is None else canonicalize_axis(axis, x.ndim, "take")
    _check(x, indices, axis, mode if fill_value is None else "fill")
    taken = _take(x, indices, fill, axis, mode or "fill", bool(unique_indices), bool(indices_are_sorted))
    return ops.place(taken, out_sharding, "take")


@fused("axis", "mode", "unique", "ordered")
def _take(x: Array, indices: Array, fill: Any, axis: Any, mode: str, unique: bool, ordered: bool) -> Array:
    x, axis = along(x, axis, "take")
    dim, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if dim == 0:
        return _from_empty_axis("take", x, shape)
    positions = (
        ops.wrapped_positions(indices, dim) if mode == "wrap" else ops.as_positions(indices, dim, None, mode == "fill")
    )
    numbers = GatherDimensionNumbers(without(range(len(shape)), range(axis, axis + indices.ndim)), (axis,), (axis,))
    table, sizes = ops.expand_dims(positions, [indices.ndim]), replaced(x.shape, axis, 1)
    handling = Mode.FILL_OR_DROP if mode == "fill" else Mode.CLIP
    return ops.gather(x, table, numbers, sizes, mode=handling, fill=fill, unique=unique, ordered=ordered)


def _paired(caller: str, arr: ArrayLike, indices: ArrayLike, axis: int | None) -> tuple[Array, Array, int, Shape]:
    """Checks the operands of the `_along_axis` functions. Returns them, the axis, and the shape of what is named."""
    x, indices = as_arrays(caller, arr, indices)
    if indices.aval.kind not in dtypes.INTEGER:
        raise TypeError(f"{caller}: the indices must be integers, not {indices.aval}.")
    if indices.ndim != (ndim := 1 if axis is None else x.ndim):
        raise ValueError(f"{caller}: the indices must have {ndim} dimensions here, but are {indices.aval}.")
    x, axis = along(x, axis, caller)
    return x, indices, axis, broadcast_shapes([replaced(x.shape, axis, 1), indices.shape], caller)


def take_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    axis: int | None = -1,
    mode: str | Mode | None = None,
    fill_value: ArrayLike | None = None,
    *,
    wrap_negative_indices: bool | None = None,
    out_sharding: Any = None,
) -> Array:
    """Returns, from each line along an axis, the elements at the matching line of `indices`. Other axes broadcast.

    `mode` and `fill_value` are as for `x.at[i].get`, but the default is "fill". Negative indices count from the end,
    unless `wrap_negative_indices` is False.
    """
    x, indices, axis, shape = _paired("take_along_axis", arr, indices, axis)
    _check(x, indices, axis, mode if fill_value is None else "fill", wrap_negative_indices is not False)
    mode = Mode.from_any(mode)
    wraps = wrap_negative_indices is None or bool(wrap_negative_indices)
    fill = None if fill_value is None else ops.as_fill(fill_value, x.aval)
    if 0 in shape or x.size == 0:
        taken = ops.broadcast_to(ops.as_fill(fill if mode is Mode.FILL_OR_DROP else 0, x.aval), shape)
    else:
        taken = _take_along_axis(x, indices, fill, axis, shape, mode, wraps)
    return ops.place(taken, out_sharding, "take_along_axis")


@fused("axis", "shape", "mode", "wraps")
def _take_along_axis(x: Array, indices: Array, fill: Any, axis: int, shape: Shape, mode: Mode, wraps: bool) -> Array:
    # Along each other axis, either windows span the array, or it is paired with the indices, or it has size 1.
    others = without(range(x.ndim), [axis])
    spanned = tuple([i for i in others if indices.shape[i] == 1])
    paired = tuple([i for i in others if indices.shape[i] == x.shape[i] != 1])
    rows = without(range(x.ndim), spanned)
    numbers = GatherDimensionNumbers(
        spanned, without(range(x.ndim), spanned + paired), (axis,), paired, tuple(map(rows.index, paired))
    )
    table = ops.reshape(ops.as_positions(indices, x.shape[axis], None, wraps), (*without(indices.shape, spanned), 1))
    return ops.gather(x, table, numbers, [shape[i] if i in spanned else 1 for i in range(x.ndim)], mode=mode, fill=fill)


def put_along_axis(
    arr: ArrayLike,
    indices: ArrayLike,
    values: ArrayLike,
    axis: int | None,
    inplace: bool = True,
    *,
    mode: str | None = None,
) -> Array:
    """Returns a copy with `values` where `take_along_axis` would read. It needs `inplace=False`.

    `mode` is as for `x.at[i].set`.
    """
    _refuse_inplace("put_along_axis", inplace)
    original, values = as_arrays("put_along_axis", arr, values)
    x, indices, axis, shape = _paired("put_along_axis", original, indices, axis)
    _check(x, indices, axis, mode)
    lines = [ops.iota(ops.index_dtype(dim), replaced((1,) * x.ndim, i, dim), i) for i, dim in enumerate(x.shape)]
    return ops.reshape(x.at[replaced(lines, axis, indices)].set(values, mode=mode or "drop"), original.shape)


def put(a: ArrayLike, ind: ArrayLike, v: ArrayLike, mode: str | None = None, *, inplace: bool = True) -> Array:
    """Returns a copy with the values `v`, repeated if too few, at the flat positions `ind`. It needs `inplace=False`.

    Positions out of bounds are skipped, unless `mode` is "clip" or "wrap".
    """
    x, indices, values = as_arrays("put", a, ind, v)
    _refuse_inplace("put", inplace)
    if mode not in (None, "clip", "wrap"):
        raise ValueError(f"put: mode must be None, 'clip' or 'wrap', not {mode!r}.")
    if indices.aval.kind not in dtypes.INTEGER:
        raise TypeError(f"put: the positions must be integers, not {indices.aval}.")
    if 0 in (x.size, indices.size, values.size):
        return x
    _check(x, indices, None, mode)
    indices = ops.reshape(ops.wrapped_positions(indices, x.size) if mode == "wrap" else indices, [indices.size])
    selection = ops.reshape(x, [x.size]).at[indices]
    result = selection.set(
        _cycled(values, indices.size), mode="clip" if mode else "drop", wrap_negative_indices=mode is None
    )
    return ops.reshape(result, x.shape)


def place(arr: ArrayLike, mask: ArrayLike, vals: ArrayLike, *, inplace: bool = True) -> Array:
    """Returns a copy with `vals`, in order and repeated if too few, where `mask` is true. It needs `inplace=False`."""
    x, mask, values = as_arrays("place", arr, mask, vals)
    _refuse_inplace("place", inplace)
    if x.size != mask.size:
        raise ValueError(f"place: the array {x.aval} and the mask {mask.aval} must have as many elements.")
    if values.size == 0:
        raise ValueError("place needs at least one value.")
    if x.size == 0:
        return x
    (positions,) = jnp.nonzero(ops.reshape(mask, [x.size]), size=x.size, fill_value=x.size)
    return ops.reshape(ops.reshape(x, [x.size]).at[positions].set(_cycled(values, x.size), mode="drop"), x.shape)


def fill_diagonal(a: ArrayLike, val: ArrayLike, wrap: bool = False, *, inplace: bool = True) -> Array:
    """Returns a copy with `val`, repeated if too few, along the main diagonal. It needs `inplace=False`.

    With `wrap`, the diagonal of a tall matrix starts again after one skipped row.
    """
    if inplace:
        raise NotImplementedError("fill_diagonal cannot change an immutable array. Pass inplace=False to get a copy.")
    x, values = as_arrays("fill_diagonal", a, val)
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        raise ValueError(f"fill_diagonal takes a matrix, or a higher array whose axes have one size, not {x.aval}.")
    if x.size == 0 or values.size == 0:
        return x
    step = sum(x.shape[-1] ** power for power in range(x.ndim))
    count = -(-x.size // step) if wrap else min(x.shape)
    return ops.reshape(ops.reshape(x, [x.size]).at[: count * step : step].set(_cycled(values, count)), x.shape)


def within(caller: str, indices: Array, size: Any, mode: str, dtype: Any = None) -> Array:
    """Returns integers as positions below `size`, by NumPy's mode "raise", "wrap" or "clip"."""
    if mode == "wrap":
        return ops.wrapped_positions(indices, size, dtype)
    if mode == "raise":
        value = np.asarray(concrete(indices, f"{caller} checks it in the mode 'raise'; use 'wrap' or 'clip' instead."))
        if value.size and not 0 <= int(value.min()) <= int(value.max()) < size:
            # Programs recognise this error by NumPy's opening words.
            raise ValueError(f"invalid entry for {caller}: an index is outside 0 to {size - 1}. Use 'wrap' or 'clip'.")
    elif mode != "clip":
        raise ValueError(f"{caller}: mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    return ops.min(ops.max(ops.as_positions(indices, size, dtype, False), 0), size - 1)


def choose(
    a: ArrayLike, choices: Array | np.ndarray | Sequence[ArrayLike], out: None = None, mode: str = "raise"
) -> Array:
    """Returns, at each position, the element of the choice that `a` numbers there. All of them broadcast.

    The mode "raise" needs the values of `a`, so under `jit` use "wrap" or "clip".
    """
    refuse_out("choose", out)
    which = as_array(a, "choose")
    if which.aval.kind not in dtypes.INTEGER:
        raise ValueError(f"choose: the first argument must hold integers, not {which.aval}.")
    if len(choices) == 0:
        raise ValueError("choose needs at least one choice.")
    which = within("choose", which, len(choices), mode)
    if isinstance(choices, Sequence):
        cases = promote_dtypes("choose", *choices)
        common = broadcast_shapes([case.shape for case in cases], "choose")
        choices = ops.stack([ops.broadcast_to(ops.convert(case, case.dtype), common) for case in cases])
    table = as_array(choices, "choose")
    ndim = len(shape := broadcast_shapes([which.shape, table.shape[1:]], "choose"))
    table = ops.expand_dims(table, range(1, 2 + ndim - table.ndim))
    which = ops.broadcast_to(which, (1, *shape))
    return ops.reshape(take_along_axis(table, which, 0, "promise_in_bounds", wrap_negative_indices=False), shape)
