"""Operations that make, repeat and move the elements of values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.types import Shape, ShapedArray, replaced
from mini_jax.experimental.pallas._triton import forms
from mini_jax.experimental.pallas._triton.bounds import Bounds, hull
from mini_jax.experimental.pallas._triton.rules import apply, rule
from mini_jax.experimental.pallas._triton.writer import Value, Writer, held_shape, held_size


def convert(w: Writer, x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else apply(w, ops.convert_element_type_p, x, new_dtype=dtype, weak_type=False)


def _moved(w: Writer, text: str, x: Value, shape: Shape) -> Value:
    result = x.replace(shape=tuple(shape))
    return w.op(f"{text} : {x.type} -> {result.type}", result.shape, x.dtype, x.bounds)


def broadcast(w: Writer, x: Value, shape: Shape, dims: Sequence[int] | None = None) -> Value:
    """Repeats a value, whose axes become `dims`: by default the last."""
    dims = range(len(shape) - len(x.shape), len(shape)) if dims is None else dims
    moves = {axis - len(x.shape): dim - len(shape) for axis, dim in enumerate(dims)}
    known = tuple([form.along(moves) for form in forms.of(x)]) if x.aval.kind in dtypes.BITS else None
    if shape and not x.shape:
        return _moved(w, f"tt.splat {x.name}", x, shape).replace(forms=known)
    x = transpose(w, x, np.argsort(dims).tolist())
    for axis in range(len(shape)):
        if axis not in dims:
            x = _moved(w, f"tt.expand_dims {x.name} {{axis = {axis} : i32}}", x, (*x.shape[:axis], 1, *x.shape[axis:]))
    return (x if x.shape == tuple(shape) else _moved(w, f"tt.broadcast {x.name}", x, shape)).replace(forms=known)


def transpose(w: Writer, x: Value, order: Sequence[int]) -> Value:
    if list(order) == sorted(order):
        return x
    w.demand("exchange", x)
    text = f"tt.trans {x.name} {{order = array<i32: {', '.join(map(str, order))}>}}"
    return _moved(w, text, x, tuple([x.shape[axis] for axis in order]))


def long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _runs(shape: Shape) -> list[int]:
    """Returns the lengths of the stretches of elements between spare lanes, from the innermost."""
    runs = [1]
    for size in reversed(shape):
        runs[-1] *= size
        runs += [1] * (size != held_size(size))
    return runs


def reshape(w: Writer, x: Value, shape: Shape) -> Value:
    if x.shape == (shape := tuple(shape)):
        return x
    if not shape:
        return apply(w, ops.reduce_max, reshape(w, x, (1,)), axes=(0,)).replace(bounds=x.bounds)
    if not x.shape or x.shape == tuple([shape[axis] for axis in long_axes(shape)]):
        return broadcast(w, x, shape, long_axes(shape))
    if _runs(x.shape) != _runs(shape):
        return _rearranged(w, x, shape)
    w.demand("exchange", x)
    return _moved(w, f"tt.reshape {x.name}", x, shape)


def renumbered(w: Writer, positions: Sequence[Value], old: Shape, new: Shape) -> list[Value]:
    """Returns where the elements at some positions in one shape are after a reshape to another."""
    flat = w.constant(0, dtypes.int32)
    for position, size in zip(positions, old):
        flat = apply(w, ops.add, apply(w, ops.mul, flat, size), position)
    rows = [apply(w, ops.div, flat, math.prod(new[axis + 1 :])) for axis in range(len(new))]
    return [row if row.bounds.within(0, size - 1) else apply(w, ops.rem, row, size) for row, size in zip(rows, new)]


def _rearranged(w: Writer, x: Value, shape: Shape) -> Value:
    """A reshape that moves the spare lanes. Both sides count those as their own, and are flattened."""
    old, new = held_shape(x.shape), held_shape(shape)
    count, row = math.prod(new), reshape(w, w.fresh(x.replace(shape=old), x.name), (math.prod(old),))
    targets = renumbered(w, [counting(w, (count,), 0)], (count,), new)
    (sources,) = renumbered(w, renumbered(w, targets, shape, x.shape), old, row.shape)
    return w.fresh(x.replace(shape=shape), reshape(w, take(w, row, 0, sources, count), new).name)


def counting(w: Writer, shape: Shape, axis: int, spare: bool = False) -> Value:
    """Returns the positions along an axis, to be broadcast to `shape`. With `spare`, the bounds cover spare lanes."""
    size = shape[axis]
    if size == 1:
        return w.constant(0, dtypes.int32)
    text = f"tt.make_range {{end = {held_size(size)} : i32, start = 0 : i32}} : tensor<{held_size(size)}xi32>"
    line = w.op(text, (size,), dtypes.int32, Bounds(0.0, (held_size(size) if spare else size) - 1.0))
    line = line.replace(forms=(forms.Form({forms.Symbol("position", (-1,), size): 1}),))
    return broadcast(w, line, replaced((1,) * len(shape), axis, size), [axis])


def real_lanes(w: Writer, shape: Shape, axes: Sequence[int]) -> Value:
    """Returns a mask that is false in the spare lanes along some axes."""
    mask = w.constant(True, dtypes.bool_)
    for axis in axes:
        if shape[axis] != held_size(shape[axis]):
            mask = apply(w, ops.and_, mask, apply(w, ops.lt, counting(w, shape, axis, spare=True), shape[axis]))
    return mask


def filled(w: Writer, x: Value, axes: Sequence[int], fill: Any) -> Value:
    """Returns a value with `fill` in its spare lanes along some axes, which then count as its own."""
    whole = tuple([held_size(size) if axis in axes else size for axis, size in enumerate(x.shape)])
    if whole == x.shape:
        return x
    mask, fill = broadcast(w, real_lanes(w, x.shape, axes), x.shape), w.constant(fill, x.dtype)
    return apply(
        w, ops.select_n_p, w.fresh(mask.replace(shape=whole), mask.name), fill, w.fresh(x.replace(shape=whole), x.name)
    )


def take(w: Writer, x: Value, axis: int, positions: Value, size: int) -> Value:
    """Returns `size` elements along an axis, from positions that are moved inside it."""
    shape = replaced(x.shape, axis, size)
    if x.shape[axis] == 1:
        return broadcast(w, x, shape)
    if x.aval.kind == "b":
        return convert(w, take(w, convert(w, x, dtypes.int32), axis, positions, size), x.dtype)
    if held_shape(shape) != shape:  # Spare lanes read too.
        positions = w.fresh(positions, positions.name)
    positions = broadcast(w, apply(w, ops.clamp, 0, positions, x.shape[axis] - 1), shape)
    w.demand("exchange", x)
    text = f"tt.gather {x.name}[{positions.name}] {{axis = {axis} : i32}} : ({x.type}, {positions.type})"
    return w.op(f"{text} -> {x.replace(shape=shape).type}", shape, x.dtype, x.bounds)


def _window(w: Writer, x: Value, axis: int, start: Any, size: int, step: int = 1) -> Value:
    if size == x.shape[axis] and step == 1:
        return x
    offsets = apply(w, ops.mul, counting(w, replaced(x.shape, axis, size), axis), step)
    return take(w, x, axis, apply(w, ops.add, start, offsets), size)


def flip(w: Writer, x: Value, axis: int) -> Value:
    return _window(w, x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def _placed(w: Writer, whole: Value, part: Value, starts: Sequence[Any], steps: Sequence[int]) -> Value:
    """Returns `whole` with `part` laid over it, less what falls outside."""
    covered = w.constant(True, dtypes.bool_)
    for axis, (start, step, size) in enumerate(zip(starts, steps, part.shape)):
        if size == whole.shape[axis] and step == 1 and (start.bounds.constant if type(start) is Value else start) == 0:
            continue
        offsets = apply(w, ops.sub, counting(w, whole.shape, axis), start)
        for test, left, right in (
            (ops.ge, offsets, 0),
            (ops.le, offsets, (size - 1) * step),
            (ops.eq, apply(w, ops.rem, offsets, step), 0),
        ):
            covered = apply(w, ops.and_, covered, apply(w, test, left, right))
        part = take(w, part, axis, apply(w, ops.div, offsets, step), whole.shape[axis])
    return apply(w, ops.select_n_p, covered, whole, part).replace(bounds=hull([whole.bounds, part.bounds]))


def clamped(w: Writer, position: Value, last: int) -> Value:
    """Returns a position of any integer dtype as an int32 between 0 and `last`."""
    inside = apply(w, ops.clamp, 0, position, min(last, dtypes.extreme(position.dtype, True)))
    return convert(w, inside, dtypes.int32)


@rule(ops.broadcast_in_dim_p)
def _broadcast_in_dim(w: Writer, _: Any, out: Any, x: Value, *, shape: Shape, broadcast_dimensions: tuple) -> Value:
    return broadcast(w, x, shape, broadcast_dimensions)


@rule(ops.reshape_p)
def _reshape(w: Writer, _: Any, out: Any, x: Value, *, new_sizes: Shape) -> Value:
    return reshape(w, x, w.fresh(out).shape)


@rule(ops.transpose_p)
def _transpose(w: Writer, _: Any, out: Any, x: Value, *, permutation: tuple) -> Value:
    return transpose(w, x, permutation)


@rule(ops.iota_p)
def _iota(w: Writer, _: Any, out: ShapedArray, *, dtype: Any, shape: Shape, dimension: int) -> Value:
    return broadcast(w, convert(w, counting(w, w.fresh(out).shape, dimension), dtype), shape)


@rule(ops.rev_p)
def _rev(w: Writer, _: Any, out: Any, x: Value, *, dimensions: tuple) -> Value:
    for axis in dimensions:
        x = flip(w, x, axis)
    return x


@rule(ops.slice_p)
def _slice(w: Writer, _: Any, out: Any, x: Value, *, start_indices: tuple, limit_indices: Any, strides: tuple) -> Value:
    for axis, (start, size, step) in enumerate(zip(start_indices, w.fresh(out).shape, strides)):
        x = _window(w, x, axis, start, size, step)
    return x


@rule(ops.dynamic_slice_p)
def _dynamic_slice(w: Writer, _: Any, out: Any, x: Value, *starts: Value, slice_sizes: Shape) -> Value:
    for axis, (start, size) in enumerate(zip(starts, w.fresh(out).shape)):
        x = _window(w, x, axis, clamped(w, start, x.shape[axis] - size), size)
    return x


@rule(ops.dynamic_update_slice_p)
def _dynamic_update_slice(w: Writer, _: Any, out: Any, x: Value, update: Value, *starts: Value) -> Value:
    corner = [clamped(w, start, dim - size) for start, dim, size in zip(starts, x.shape, update.shape)]
    return _placed(w, x, update, corner, [1] * len(corner))


@rule(ops.pad_p)
def _pad(w: Writer, _: Any, out: Any, x: Value, fill: Value, *, padding_config: Any) -> Value:
    starts, steps = [low for low, _, _ in padding_config], [between + 1 for _, _, between in padding_config]
    return _placed(w, broadcast(w, fill, out.shape), x, starts, steps)


@rule(ops.concatenate_p)
def _concatenate(w: Writer, _: Any, out: Any, *parts: Value, dimension: int) -> Value:
    whole, start = broadcast(w, w.constant(0, out.dtype), out.shape), 0
    for part in parts:
        whole = _placed(w, whole, part, replaced((0,) * out.ndim, dimension, start), [1] * out.ndim)
        start += part.shape[dimension]
    return whole
