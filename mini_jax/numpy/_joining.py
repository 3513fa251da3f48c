"""Joining arrays, and splitting them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array, is_array_like
from mini_jax._core.sharing import new_result
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_axis, is_static, max_dim, min_dim
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, as_arrays, promote_dtypes, refuse_out
from mini_jax.lax import _structural
from mini_jax.numpy._shapes import atleast_1d, atleast_2d, atleast_3d, ravel

__all__ = [
    "append", "array_split", "block", "column_stack", "concat", "concatenate", "dsplit", "dstack", "hsplit", "hstack",
    "split", "stack", "unstack", "vsplit", "vstack",
]  # fmt: skip

Parts = np.ndarray | Array | Sequence[ArrayLike]


def _parts(arrays: Any, dtype: Any, caller: str) -> Sequence[Array]:
    """Returns the items of a user's sequence as arrays of `dtype`, or by default of their common one."""
    if not hasattr(arrays, "__len__") or isinstance(arrays, dict | set):
        raise TypeError(f"{caller} takes its arrays in one list or tuple, not a {type(arrays).__name__}.")
    if not len(arrays):
        raise ValueError(f"{caller} needs at least one array.")
    if dtype is not None:
        dtype = dtypes.requested(dtype, caller)
        return [ops.convert_with_warning(x, dtype) for x in as_arrays(caller, *arrays)]
    first, *others = arrays
    if isinstance(first, Array) and all(isinstance(x, Array) and x.aval.dtype is first.aval.dtype for x in others):
        return [first, *others]
    return promote_dtypes(caller, first, *others)


def _stacked(arrays: Any, dtype: Any, caller: str) -> Array:
    """Returns an array that was given in place of the list of its rows."""
    x = as_array(arrays, caller)
    if not x.ndim or not x.shape[0]:
        raise ValueError(f"{caller} needs at least one array, and {x.aval} holds none.")
    return x if dtype is None else ops.convert_with_warning(x, dtypes.requested(dtype, caller))


def _is_one_array(arrays: Any) -> bool:
    return (
        not isinstance(arrays, list | tuple) and is_array_like(arrays) and getattr(arrays, "dtype", None) != np.object_
    )


def _concatenate(arrays: Any, axis: int | None, dtype: Any, caller: str, shaped: Callable | None = None) -> Array:
    if _is_one_array(arrays):  # Joining the rows of one array is a reshape, however many they are.
        x = _stacked(arrays, dtype, caller)
        if axis is None:
            return ravel(x)
        row = shaped(ops.index_axis(x, 0)).shape if shaped else x.shape[1:]
        axis = canonicalize_axis(axis, len(row), caller)
        return _structural.collapse(ops.moveaxis(ops.reshape(x, (x.shape[0], *row)), 0, axis), axis, axis + 2)
    parts = _parts(arrays, dtype, caller)
    if axis is None:
        axis, shaped = 0, ravel
    if shaped:
        parts = list(map(shaped, parts))
    if not parts[0].aval.ndim:
        raise ValueError(f"{caller} cannot join scalars, which have no axis; stack can.")
    return ops.concatenate(parts, canonicalize_axis(axis, parts[0].aval.ndim, caller))


def concatenate(arrays: Parts, axis: int | None = 0, dtype: DTypeLike | None = None) -> Array:
    """Returns the arrays joined along an existing axis; with `axis=None`, flattened and then joined."""
    return _concatenate(arrays, axis, dtype, "concatenate")


def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> Array:
    """Returns the arrays joined along an existing axis: the Array API's name for `concatenate`."""
    return _concatenate(arrays, axis, None, "concat")


@new_result
def stack(arrays: Parts, axis: int = 0, out: None = None, dtype: DTypeLike | None = None) -> Array:
    """Returns arrays of one shape joined along a new axis."""
    refuse_out("stack", out)
    if _is_one_array(arrays):
        x = _stacked(arrays, dtype, "stack")
        return ops.moveaxis(x, 0, canonicalize_axis(axis, x.ndim, "stack"))
    parts = _parts(arrays, dtype, "stack")
    return ops.stack(parts, canonicalize_axis(axis, parts[0].aval.ndim + 1, "stack"))


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """Returns the array at each position along an axis. It undoes `stack`."""
    return _structural.unstack(x, axis)


@new_result
def vstack(tup: Parts, dtype: DTypeLike | None = None) -> Array:
    """Returns the arrays joined along their first axis, a vector counting as one row."""
    return _concatenate(tup, 0, dtype, "vstack", atleast_2d)


@new_result
def hstack(tup: Parts, dtype: DTypeLike | None = None) -> Array:
    """Returns the arrays joined along their second axis, or end to end if they are vectors."""
    if _is_one_array(tup):
        rank = as_array(tup, "hstack").ndim - 1
    else:
        rank = (tup := _parts(tup, dtype, "hstack"))[0].ndim
    return _concatenate(tup, int(rank > 1), dtype, "hstack", atleast_1d)


@new_result
def dstack(tup: Parts, dtype: DTypeLike | None = None) -> Array:
    """Returns the arrays joined along their third axis, after `atleast_3d`."""
    return _concatenate(tup, 2, dtype, "dstack", atleast_3d)


def column_stack(tup: Parts) -> Array:
    """Returns the arrays joined along their second axis, a vector counting as one column."""
    return _concatenate(tup, 1, None, "column_stack", lambda x: x if x.ndim > 1 else ops.reshape(x, (x.size, 1)))


def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Array:
    """Returns `values` joined to the end of `arr`. Without an axis, both are flattened first."""
    return _concatenate([arr, values], axis, None, "append")


def _block(arrays: Any) -> tuple[Array, int]:
    """Returns the assembled array, and how deeply its lists were nested."""
    if isinstance(arrays, tuple):
        raise ValueError("block arranges arrays by nested lists, and takes no tuples.")
    if not isinstance(arrays, list):
        return as_array(arrays, "block"), 0
    if not arrays:
        raise ValueError("block: no list may be empty.")
    parts, depths = zip(*map(_block, arrays))
    if len(set(depths)) > 1:
        raise ValueError(f"block: the items of a list must be nested equally deep, but their depths are {depths}.")
    depth = depths[0] + 1
    rank = max(depth, *[x.ndim for x in parts])
    return _concatenate(parts, -depth, None, "block", lambda x: _structural.broadcast_to_rank(x, rank)), depth


@new_result
def block(arrays: Any) -> Array:
    """Returns the array laid out by nested lists: the innermost are joined along the last axis, and so on outwards."""
    return _block(arrays)[0]


def _split(ary: ArrayLike, cuts: Any, axis: int, caller: str) -> list[Array]:
    x, why = as_array(ary, caller), f"{caller} needs its indices or sections, as they decide the shapes."
    size = x.shape[axis := canonicalize_axis(axis, x.aval.ndim, caller)]
    if type(cuts) is not int:
        cuts = concrete(cuts, why)
        if np.iterable(cuts):
            given = [int(concrete(point, why)) if is_static(point) else point for point in cuts]
            points = [0, *[min_dim(n, size) if n >= 0 else max_dim(n + size, 0) for n in given], size]
            lengths = [max_dim(stop - start, 0) for start, stop in itertools.pairwise(points)]
            if sum(lengths) == size:
                return ops.split(x, lengths, axis)
            return [ops.slice_axis(x, start, start + length, axis) for start, length in zip(points, lengths)]
        cuts = int(cuts)
    if cuts <= 0:
        raise ValueError(f"{caller}: the number of sections must be positive, not {cuts}.")
    each, extra = divmod(size, cuts)
    if extra != 0 and caller != "array_split":
        raise ValueError(f"{caller}: axis {axis} of {x.aval} has no {cuts} equal sections; array_split allows unequal.")
    if not is_static(extra):
        return _split(x, [i * each + min_dim(i, extra) for i in range(1, cuts)], axis, caller)
    return ops.split(x, [each + 1] * extra + [each] * (cuts - extra), axis)


def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """Returns a number of equal pieces of `ary`, or the pieces between the given indices."""
    return _split(ary, indices_or_sections, axis, "split")


def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    """`split`, except that where sections cannot be equal the first ones are longer by one."""
    return _split(ary, indices_or_sections, axis, "array_split")


def vsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along the first axis."""
    return _split(ary, indices_or_sections, 0, "vsplit")


def hsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along the second axis, or along the only one of a vector."""
    x = as_array(ary, "hsplit")
    return _split(x, indices_or_sections, int(x.ndim > 1), "hsplit")


def dsplit(ary: ArrayLike, indices_or_sections: Any) -> list[Array]:
    """`split` along the third axis."""
    return _split(ary, indices_or_sections, 2, "dsplit")
