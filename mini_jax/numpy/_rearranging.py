"""Repeating, reversing, rotating and trimming elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.sharing import new_result
from mini_jax._core.tracing import Tracer, concrete
from mini_jax._core.types import (
    canonicalize_axes,
    canonicalize_axis,
    canonicalize_dim,
    inserted,
    is_static,
    replaced,
    without,
)
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.numpy._shapes import one_or_more, ravel, swapaxes

__all__ = ["flip", "fliplr", "flipud", "repeat", "resize", "roll", "rot90", "tile", "trim_zeros"]


def _counts(value: Any, what: str) -> tuple[int, ...]:
    counts = one_or_more(value, what)
    if any(count < 0 for count in counts):
        raise ValueError(f"{what} must be zero or more, but they are {counts}.")
    return counts


@new_result
def tile(A: ArrayLike, reps: int | Sequence[int]) -> Array:
    """Returns copies of the whole of `A` side by side. The counts belong to the last axes, and may add axes."""
    counts = _counts(reps, "tile: each count")
    x = lax.broadcast_to_rank(as_array(A, "tile"), len(counts))
    return ops.tile(x, (1,) * (x.ndim - len(counts)) + counts)


@new_result
def resize(a: ArrayLike, new_shape: Any) -> Array:
    """Returns an array of any shape, filled by going through the elements of `a` as often as it takes."""
    x, shape = ravel(as_array(a, "resize")), _counts(new_shape, "resize: each size")
    if not x.size:
        return ops.zeros(x.aval.update(shape))
    size = math.prod(shape)
    return ops.reshape(ops.slice_axis(ops.tile(x, [-(-size // x.size)]), 0, size), shape)


@fused("count", "axis")
def _repeat_each(x: Array, count: int, axis: int) -> Array:
    copies = ops.broadcast_in_dim(x, inserted(x.shape, axis + 1, count), without(range(x.ndim + 1), [axis + 1]))
    return ops.reshape(copies, replaced(x.shape, axis, x.shape[axis] * count))


@fused("total", "axis")
def _repeat_counted(x: Array, counts: Array, total: int, axis: int) -> Array:
    if total == 0 or x.shape[axis] == 0:
        return ops.zeros(x.aval.update(replaced(x.shape, axis, total)))
    index = dtypes.default("i")
    ends = jnp.cumsum(ops.clamp(0, ops.broadcast_to(ops.convert(counts, index), (x.shape[axis],)), total))
    # Each position takes the element whose number is how many runs have ended by then.
    sources = jnp.cumsum(ops.full((total,), 0, index).at[ends].add(1, mode="drop"))
    return jnp.take(x, sources, axis, mode="clip")


def repeat(
    a: ArrayLike,
    repeats: Any,
    axis: int | None = None,
    *,
    total_repeat_length: int | None = None,
    out_sharding: Any = None,
) -> Array:
    """Returns `a` with each element repeated along an axis, one number of times or its own.

    `repeats` may be traced if `total_repeat_length` is given; the result is cut to that length, or filled to it with
    the last element.
    """
    x = as_array(a, "repeat")
    x, axis = (ravel(x), 0) if axis is None else (x, canonicalize_axis(axis, x.ndim, "repeat"))
    if (type(repeats) is int or not is_static(repeats)) and repeats >= 0 and total_repeat_length is None:
        return ops.place(_repeat_each(x, repeats, axis), out_sharding, "repeat")
    counts, size = as_array(repeats, "repeat", 1), x.shape[axis]
    if counts.aval.kind not in dtypes.BITS and counts.size:
        raise TypeError(f"repeat: the counts must be integers, not {counts.aval}.")
    if counts.shape not in ((), (1,), (size,)):
        raise ValueError(f"repeat takes one count, or one for each of the {size} elements, not {counts.aval}.")
    if total_repeat_length is not None:
        (total,) = _counts(total_repeat_length, "repeat: total_repeat_length")
        return ops.place(_repeat_counted(x, counts, total, axis), out_sharding, "repeat")
    known = concrete(counts, "repeat needs the counts, as they decide the shape; or give it total_repeat_length=.")
    if (known < 0).any():
        raise ValueError(f"repeat: no count may be negative, as {known.min()} is.")
    if known.size == 1:
        return ops.place(_repeat_each(x, int(known.item()), axis), out_sharding, "repeat")
    return ops.place(_repeat_counted(x, counts, int(known.sum()), axis), out_sharding, "repeat")


def _flip(m: ArrayLike, axis: Any, caller: str) -> Array:
    x = as_array(m, caller)
    return ops.rev(x, canonicalize_axes(axis, x.aval.ndim, caller))


@new_result
def flip(m: ArrayLike, axis: int | Sequence[int] | None = None) -> Array:
    """Returns `m` with its elements in reverse order along some axes, or by default all."""
    return _flip(m, axis, "flip")


def fliplr(m: ArrayLike) -> Array:
    """Returns `m[:, ::-1]`."""
    return _flip(m, 1, "fliplr")


def flipud(m: ArrayLike) -> Array:
    """Returns `m[::-1]`."""
    return _flip(m, 0, "flipud")


@new_result
def rot90(m: ArrayLike, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Array:
    """Returns `m` after `k` quarter turns, each from the first of `axes` towards the second."""
    x = as_array(m, "rot90")
    if len(axes) != 2:
        raise ValueError(f"rot90 turns in the plane of two axes, not {axes}.")
    first, second = canonicalize_axes(axes, x.ndim, "rot90")
    turns = canonicalize_dim(k, "rot90: k") % 4
    flipped = ops.rev(x, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


@fused("shift", "axis")
def _roll_known(x: Array, shift: int, axis: int) -> Array:
    head, tail = ops.split(x, [x.shape[axis] - shift, shift], axis)
    return ops.concatenate([tail, head], axis)


@fused("axis")
def _roll_traced(x: Array, shift: Array, axis: int) -> Array:
    size = x.shape[axis]
    shift = shift if dtypes.bits(shift.dtype) >= 32 and shift.aval.kind != "f" else ops.convert(shift, dtypes.int32)
    return lax.dynamic_slice_in_dim(ops.concatenate([x, x], axis), size - shift % size, size, axis)


@new_result
def roll(a: ArrayLike, shift: Any, axis: int | Sequence[int] | None = None) -> Array:
    """Returns `a` shifted along some axes, with what leaves one end entering at the other. Shifts may be traced."""
    x = as_array(a, "roll")
    if axis is None:
        return ops.reshape(roll(ravel(x), shift, 0), x.shape)
    axes = [canonicalize_axis(i, x.ndim, "roll") for i in one_or_more(axis, "roll: each axis")]
    if hasattr(shift, "__jax_array__"):
        shift = as_array(shift, "roll")
    if type(shift) is int:
        shifts: list[Any] = [shift]
    else:
        values = jnp.asarray(shift) if any(isinstance(s, Tracer) for s in tree.leaves(shift)) else np.asarray(shift)
        if values.ndim > 1:
            raise ValueError(f"roll takes one shift or a list of them, not an array of shape {values.shape}.")
        shifts = list(values.reshape(-1))
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: {len(shifts)} shifts do not pair up with the axes {axis}.")
    for amount, i in zip(shifts * len(axes), axes * len(shifts) if len(axes) == 1 else axes):
        if not is_static(x.shape[i]):
            x = _roll_traced(x, as_array(amount, "roll"), i)
        elif x.shape[i] > 1 and isinstance(amount, Tracer):
            x = _roll_traced(x, amount, i)
        elif x.shape[i] > 1 and (amount := int(amount) % x.shape[i]):
            x = _roll_known(x, amount, i)
    return x


def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: int | Sequence[int] | None = None) -> Array:
    """Returns `filt` without the zeros at the front ("f") and back ("b") of some axes. It needs known values."""
    x, ends = as_array(filt, "trim_zeros"), set(trim.lower())
    if not ends <= {"f", "b"}:
        raise ValueError(f"trim_zeros: trim is made of 'f' for front and 'b' for back, and cannot be {trim!r}.")
    nonzero = concrete(x, "trim_zeros needs the values, as they decide the shape.") != 0
    for i in canonicalize_axes(axis, x.ndim, "trim_zeros"):
        (kept,) = np.nonzero(nonzero.any(without(range(x.ndim), [i])))
        if kept.size:
            x = ops.slice_axis(x, int(kept[0]) * ("f" in ends), int(kept[-1]) + 1 if "b" in ends else x.shape[i], i)
        elif ends:
            x = ops.slice_axis(x, 0, 0, i)
    return x
