"""Reshaping, broadcasting, cutting and joining, at positions that are known while tracing."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import types
from mini_jax._core.array import Array
from mini_jax._core.sharing import new_result
from mini_jax._core.types import (
    canonicalize_axes,
    canonicalize_axis,
    canonicalize_dim,
    canonicalize_shape,
)
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._ops.slicing import concatenate_p, pad_p, slice_p, split_p, stack_p, unstack_p
from mini_jax._ops.sliding import shortfall
from mini_jax._ops.structural import broadcast_in_dim_p, reshape_p, rev_p, squeeze_p, tile_p, transpose_p
from mini_jax.lax._creation import filled, type_like

__all__ = [
    "broadcast", "broadcast_in_dim", "broadcast_in_dim_p", "broadcast_like", "broadcast_shapes", "broadcast_to_rank",
    "collapse", "concatenate", "concatenate_p", "expand_dims", "index_in_dim", "pad", "pad_p", "reshape", "reshape_p",
    "rev", "rev_p", "slice", "slice_in_dim", "slice_p", "split", "split_p", "squeeze", "squeeze_p", "stack", "stack_p",
    "tile", "tile_p", "transpose", "transpose_p", "unstack", "unstack_p",
]  # fmt: skip


def integers(values: Iterable[Any], what: str) -> tuple[int, ...]:
    """Returns a user's sequence of integers that must be known while tracing. `what` names one of them."""
    return tuple([n if type(n) is int else canonicalize_dim(n, what) for n in values])


def broadcast(operand: ArrayLike, sizes: Sequence[int], *, out_sharding: Any = None) -> Array:
    """Returns `operand` repeated along new leading axes of the given sizes."""
    x = as_array(operand, "broadcast")
    return filled(canonicalize_shape(sizes, "broadcast") + x.shape, x, out_sharding, "broadcast")


@new_result
def broadcast_in_dim(
    operand: ArrayLike, shape: Sequence[Any], broadcast_dimensions: Sequence[int], *, out_sharding: Any = None
) -> Array:
    """Returns `operand` broadcast to `shape`, its axis `i` becoming the axis `broadcast_dimensions[i]`."""
    caller = "broadcast_in_dim"
    x, dims = as_array(operand, caller), integers(broadcast_dimensions, "broadcast_in_dim: each dimension")
    if len(dims) == x.ndim and (ordered := tuple(sorted(dims))) != dims:
        x, dims = ops.transpose(x, sorted(range(x.ndim), key=dims.__getitem__)), ordered
    return ops.place(ops.broadcast_in_dim(x, canonicalize_shape(shape, caller), dims), out_sharding, caller)


def broadcast_like(arr: ArrayLike, like_arr: ArrayLike) -> Array:
    """Returns `arr` broadcast to the shape of `like_arr`."""
    aval = type_like(like_arr, "broadcast_like")
    return filled(aval.shape, as_array(arr, "broadcast_like"), aval.explicit, "broadcast_like")


def broadcast_to_rank(x: ArrayLike, rank: int) -> Array:
    """Returns `x` with enough leading axes of size 1 to have at least `rank` dimensions."""
    x = as_array(x, "broadcast_to_rank")
    return ops.expand_dims(x, range(rank - x.ndim))


def broadcast_shapes(*shapes: Any) -> tuple[Any, ...]:
    """Returns the shape to which NumPy's rules broadcast all of `shapes`."""
    return types.broadcast_shapes([canonicalize_shape(shape, "broadcast_shapes") for shape in shapes])


def reshape(
    operand: ArrayLike, new_sizes: Sequence[Any], dimensions: Sequence[int] | None = None, *, out_sharding: Any = None
) -> Array:
    """Returns the elements in a new shape, after transposing by `dimensions` if given. No size may be -1."""
    x = as_array(operand, "reshape") if dimensions is None else transpose(operand, dimensions)
    return ops.place(ops.reshape(x, canonicalize_shape(new_sizes, "reshape")), out_sharding, "reshape")


def collapse(operand: Array, start_dimension: int, stop_dimension: int | None = None) -> Array:
    """Returns `operand` with the axes `start_dimension:stop_dimension` merged into one."""
    x = as_array(operand, "collapse")
    start, stop = (len(x.shape[:bound]) for bound in (start_dimension, stop_dimension))
    if stop < start:
        raise ValueError(f"collapse: the axes {start_dimension}:{stop_dimension} of {x.aval} run backwards.")
    return ops.reshape(x, (*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


def squeeze(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Returns `array` without the given axes, which must have size 1."""
    x = as_array(array, "squeeze")
    axes = canonicalize_axes(dimensions, x.aval.ndim, "squeeze")
    return squeeze_p.bind(x, dimensions=axes) if axes else x


@new_result
def expand_dims(array: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Returns `array` with axes of size 1 at the given positions of the result."""
    x, dimensions = as_array(array, "expand_dims"), tuple(dimensions)
    return ops.expand_dims(x, canonicalize_axes(dimensions, x.aval.ndim + len(dimensions), "expand_dims"))


def transpose(operand: ArrayLike, permutation: Sequence[int]) -> Array:
    """Returns an array whose axis `i` is the operand's axis `permutation[i]`."""
    return ops.transpose(as_array(operand, "transpose"), integers(permutation, "transpose: each axis"))


@new_result
def rev(operand: ArrayLike, dimensions: Sequence[int]) -> Array:
    """Returns `operand` with its elements in reverse order along the given non-negative axes."""
    return ops.rev(as_array(operand, "rev"), integers(dimensions, "rev: each axis"))


@new_result
def tile(operand: ArrayLike, reps: Sequence[int]) -> Array:
    """Returns `reps[i]` copies of `operand` side by side along each axis `i`."""
    return ops.tile(as_array(operand, "tile"), integers(reps, "tile: each count"))


@new_result
def slice(
    operand: ArrayLike, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int] | None = None
) -> Array:
    """Returns `operand[start:limit:stride, ...]`, for non-negative bounds that lie inside it."""
    starts, limits = (integers(bounds, "slice: each bound") for bounds in (start_indices, limit_indices))
    strides = None if strides is None else integers(strides, "slice: each stride")
    return ops.slice(as_array(operand, "slice"), starts, limits, strides)


@new_result
def slice_in_dim(
    operand: ArrayLike, start_index: int | None, limit_index: int | None, stride: int = 1, axis: int = 0
) -> Array:
    """`slice` along one axis. Here a bound may be negative, to count from the end, or None."""
    x = as_array(operand, "slice_in_dim")
    size = x.shape[axis := canonicalize_axis(axis, x.aval.ndim, "slice_in_dim")]
    given = 0 if start_index is None else start_index, size if limit_index is None else limit_index, stride
    start, limit, stride = integers(given, "slice_in_dim: each bound and the stride")
    return ops.slice_axis(x, start + size * (start < 0), limit + size * (limit < 0), axis, stride)


@new_result
def index_in_dim(operand: ArrayLike, index: int, axis: int = 0, keepdims: bool = True) -> Array:
    """Returns the elements at one position along an axis."""
    x, index = as_array(operand, "index_in_dim"), canonicalize_dim(index, "index_in_dim: the index")
    size = x.shape[axis := canonicalize_axis(axis, x.aval.ndim, "index_in_dim")]
    if not -size <= index < size:
        raise IndexError(f"index_in_dim: axis {axis} of {x.aval} has no position {index}.")
    index %= size
    return ops.slice_axis(x, index, index + 1, axis) if keepdims else ops.index_axis(x, index, axis)


@new_result
def pad(operand: ArrayLike, padding_value: ArrayLike, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    """Returns `operand` with `(before, after, between)` copies of a scalar along each axis. Negative edges cut."""
    config = [integers(amounts, "pad: each amount") for amounts in padding_config]
    if any(len(amounts) != 3 for amounts in config):
        raise ValueError(f"pad takes (before, after, between) for each axis, not {config}.")
    x = as_array(operand, "pad")
    if len(config) == x.ndim:
        config = [(low, high + shortfall(size, gap + 1), gap) for (low, high, gap), size in zip(config, x.shape)]
    return ops.pad(x, padding_value, config)


def _parts(operands: Sequence[ArrayLike], caller: str) -> list[Array]:
    if not len(operands):
        raise ValueError(f"{caller} needs at least one array.")
    return as_arrays(caller, *operands)


def concatenate(operands: Sequence[ArrayLike], dimension: int) -> Array:
    """Returns arrays of one dtype joined along an existing, non-negative axis."""
    parts, dimension = _parts(operands, "concatenate"), canonicalize_dim(dimension, "concatenate: the axis")
    concatenate_p.result_type(parts, {"dimension": dimension})  # A lone array is not bound, but is checked.
    return ops.concatenate(parts, dimension)


def stack(operands: Sequence[ArrayLike], axis: int = 0) -> Array:
    """Returns arrays of one shape and dtype joined along a new axis."""
    parts = _parts(operands, "stack")
    return ops.stack(parts, canonicalize_axis(axis, parts[0].ndim + 1, "stack"))


def split(operand: ArrayLike, sizes: Sequence[int], axis: int = 0) -> Sequence[Array]:
    """Returns consecutive pieces of the given sizes, which must add up to the length of the axis."""
    x = as_array(operand, "split")
    return ops.split(x, integers(sizes, "split: each size"), canonicalize_axis(axis, x.aval.ndim, "split"))


def unstack(x: ArrayLike, axis: int = 0) -> tuple[Array, ...]:
    """Returns the array at each position along an axis. It undoes `stack`."""
    x = as_array(x, "unstack")
    return tuple(ops.unstack(x, canonicalize_axis(axis, x.aval.ndim, "unstack")))
