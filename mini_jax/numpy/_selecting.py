"""Finding, keeping, deleting and inserting elements: the functions whose result's size can depend on values."""

from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array, from_numpy
from mini_jax._core.tracing import concrete, concrete_value
from mini_jax._core.types import canonicalize_dim, max_dim, min_dim, replaced
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays, refuse_out
from mini_jax._ops.sizes import declared
from mini_jax._staged.fused import fused
from mini_jax.numpy._take import along, take

__all__ = ["argwhere", "compress", "delete", "extract", "flatnonzero", "insert", "nonzero"]


def _truth(x: Array) -> Array:
    return x if x.aval.kind == "b" else ops.ne(x, 0)


def _size(size: Any, caller: str) -> Any:
    size = canonicalize_dim(concrete(size, f"{caller} needs size= to be known."), f"{caller}: size")
    if size < 0:
        raise ValueError(f"{caller}: size cannot be negative, but is {size}.")
    return size


_first_true = fused("size")(declared.first_true)


def nonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
    """Returns the positions of the elements that are not zero, as one array for each axis.

    Given a `size`, further positions are cut off, and missing ones are `fill_value`: a scalar or one for each axis, by
    default 0.
    """
    x, dtype = as_array(a, "nonzero"), dtypes.default("i")
    if x.ndim == 0:
        raise ValueError("nonzero needs at least one dimension; use jnp.atleast_1d(x).")
    fills = fill_value if isinstance(fill_value, tuple) else (0 if fill_value is None else fill_value,) * x.ndim
    if len(fills) != x.ndim or any(np.shape(fill) for fill in fills):
        raise ValueError(f"nonzero: fill_value must be a scalar or a tuple of {x.ndim}, not {fill_value!r}.")
    if size is None and (value := concrete_value(x)) is not None:
        return tuple([from_numpy(positions, dtype) for positions in np.nonzero(np.asarray(value).astype(bool))])
    if size is None:
        return tuple([ops.convert(positions, dtype) for positions in declared.true_positions(_truth(x))])
    return _padded_nonzero(x, _size(size, "nonzero"), *fills)


@fused("size")
def _padded_nonzero(x: Array, size: int, *fills: ArrayLike) -> tuple[Array, ...]:
    flat = _first_true(_truth(x), size)
    found, positions = ops.lt(flat, x.size), jnp.unravel_index(flat, [max_dim(dim, 1) for dim in x.shape])
    return tuple([jnp.where(found, ops.convert(p, dtypes.default("i")), fill) for p, fill in zip(positions, fills)])


def flatnonzero(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """`nonzero` of the flattened array."""
    x = as_array(a, "flatnonzero")
    return nonzero(ops.reshape(x, [x.size]), size=size, fill_value=fill_value)[0]


def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: Any = None) -> Array:
    """`nonzero` as a matrix, with a row for each element that is found."""
    x = as_array(a, "argwhere")
    rows = ops.stack(nonzero(ops.reshape(x, x.shape or [1]), size=size, fill_value=fill_value), 1)
    return ops.slice_axis(rows, 0, x.ndim, 1)


def compress(
    condition: ArrayLike,
    a: ArrayLike,
    axis: int | None = None,
    *,
    size: int | None = None,
    fill_value: ArrayLike = 0,
    out: None = None,
) -> Array:
    """Returns the slices along an axis, or the elements of the flattened array, where a 1-d `condition` is true.

    Given a `size`, the result is cut to that, or padded with `fill_value`. What a traced condition has beyond the axis
    is ignored.
    """
    refuse_out("compress", out)
    mask, x, fill = as_arrays("compress", condition, a, fill_value)
    if mask.ndim != 1:
        raise ValueError(f"compress: the condition must have one dimension, but is {mask.aval}.")
    x, axis = along(x, axis, "compress")
    dim = x.shape[axis]
    if size is None and (value := concrete_value(mask)) is not None:
        chosen = np.flatnonzero(np.asarray(value).astype(bool))
        if chosen.size and chosen[-1] >= dim:
            raise ValueError(f"compress: the condition is true at {chosen[-1]}, beyond an axis of size {dim}.")
        return take(x, chosen, axis, mode="clip", unique_indices=True, indices_are_sorted=True)
    mask = ops.slice_axis(_truth(mask), 0, min_dim(dim, mask.size))
    if size is None:
        return take(x, declared.true_positions(mask)[0], axis, mode="clip")
    positions = _first_true(mask, _size(size, "compress"))
    kept = ops.moveaxis(x, axis, 0).at[positions].get(mode="clip" if dim else "fill")
    found = ops.expand_dims(ops.lt(positions, mask.size), range(1, x.ndim))
    return ops.moveaxis(ops.select(found, kept, ops.convert(fill, x.dtype, x.weak_type)), 0, axis)


def extract(condition: ArrayLike, arr: ArrayLike, *, size: int | None = None, fill_value: ArrayLike = 0) -> Array:
    """`compress`, with both the condition and the array flattened."""
    mask, x = as_arrays("extract", condition, arr)
    return compress(ops.reshape(mask, [mask.size]), x, size=size, fill_value=fill_value)


def delete(
    arr: ArrayLike, obj: ArrayLike | slice, axis: int | None = None, *, assume_unique_indices: bool = False
) -> Array:
    """Returns the array without the slices along an axis that `obj` names: an integer, a slice, integers or a mask.

    `assume_unique_indices` promises that traced integers are distinct and in bounds, which fixes the result's size.
    """
    x, axis = along(as_array(arr, "delete"), axis, "delete")
    dim = x.shape[axis]
    if not isinstance(obj, slice):
        if not isinstance(obj, np.ndarray | np.generic | int):
            obj = as_array(obj, "delete", 1)
        kind = dtypes.kind(dtypes.type_of(obj)[0])
        if kind not in dtypes.BITS:
            raise ValueError(f"delete: the positions must be integers or a mask, not {dtypes.type_of(obj)[0]}.")
        if kind == "b" and np.shape(obj) != (dim,):
            raise ValueError(f"delete: a mask for an axis of size {dim} cannot have the shape {np.shape(obj)}.")
        if kind != "b" and concrete_value(obj) is None and (assume_unique_indices or np.size(obj) == 1):
            left = ops.full([dim], True, bool).at[obj].set(False, mode="clip")
            return take(x, _first_true(left, _size(dim - np.size(obj), "delete")), axis, mode="clip")
        if concrete_value(obj) is None:
            return compress(ops.full([dim], True, bool).at[obj].set(False), x, axis)
        obj = concrete(obj, "")
        if np.ndim(obj) == 0:
            if not -dim <= (position := int(obj)) < dim:  # type: ignore[arg-type]
                raise np.exceptions.AxisError(f"delete: the index {position} is out of bounds for a size of {dim}.")
            before, _, after = ops.split(x, [position % dim, 1, dim - position % dim - 1], axis)
            return ops.concatenate([before, after], axis)
    keep = np.ones(dim, bool)
    keep[obj] = False
    return take(x, np.flatnonzero(keep), axis, mode="clip", unique_indices=True, indices_are_sorted=True)


def insert(arr: ArrayLike, obj: ArrayLike | slice, values: ArrayLike, axis: int | None = None) -> Array:
    """Returns the array with `values` put in before the positions `obj` along an axis, or of the flattened array.

    The positions may be traced. One that is out of bounds stands for the nearer end.
    """
    x, values = as_arrays("insert", arr, values)
    x, axis = along(x, axis, "insert")
    dim = x.shape[axis]
    given = as_array(np.arange(*obj.indices(dim)) if isinstance(obj, slice) else obj, "insert", 1)
    if given.ndim > 1 or (given.size and given.aval.kind not in dtypes.INTEGER):
        raise ValueError(f"insert: the positions must be a slice, an integer or a 1-d array of them, not {given.aval}.")
    values = ops.expand_dims(ops.convert(values, x.dtype, x.weak_type), range(x.ndim - values.ndim))
    if given.size == 0:
        return x
    places = ops.reshape(ops.min(ops.max(ops.as_positions(given, dim), 0), dim), [given.size])
    if given.size == 1:  # All the values go in at that one place.
        values = ops.moveaxis(values, 0, axis) if given.ndim == 0 else values
        places = ops.add(places, ops.iota(places.dtype, [values.shape[axis]]))
    else:  # Each is pushed along by those that go in before it.
        ranks = ops.full_like(places, 0).at[jnp.argsort(places)].set(ops.iota(places.dtype, places.shape))
        places = ops.add(places, ranks)
    leading, total = (slice(None),) * axis, dim + places.size
    old_places = _first_true(ops.full([total], True, bool).at[places].set(False), dim)
    result = ops.zeros(x.aval.update(replaced(x.shape, axis, total)))
    result = result.at[(*leading, places)].set(values, unique_indices=True)
    return result.at[(*leading, old_places)].set(x, unique_indices=True, indices_are_sorted=True)
