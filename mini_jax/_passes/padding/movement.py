"""Padding the operations that make arrays, or move their elements to places that the sizes decide."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax._core.types import Shape, replaced, without
from mini_jax._ops import barriers, constraints, conversion, random_bits
from mini_jax._ops.families import Elementwise
from mini_jax._ops.sizes.dimensions import dimension_p
from mini_jax._ops.sizes.rooms import resized, widen_p
from mini_jax._ops.sliding import dilated
from mini_jax._passes.padding.interpreter import SIZE, Padded, Padding, as_it_is, refusal, rule
from mini_jax._staged.control_flow import lanes

rule(
    *(Elementwise, random_bits._Cipher, conversion.Identity, conversion._KeepsAxes, ops.convert_element_type_p),
    *(barriers._OptimizationBarrier, constraints._Annotation, lanes.borrow_p, lanes.coarsen_p),
    *(ops.transpose_p, ops.squeeze_p, ops.stack_p, ops.unstack_p),
)(as_it_is)


@rule(ops.psum_p, ops.pmax_p, ops.pmin_p)
def _between_lanes(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> Any:
    if padding.careful:
        raise refusal(eqn, ", since its size may differ along the named axis")
    return as_it_is(padding, eqn, *operands)


@rule(dimension_p)
def _size(padding: Padding, eqn: JaxprEqn) -> Array:
    return ops.convert(padding.value(eqn.params["size"]), eqn.params["dtype"], True)


@rule(widen_p)
def _widen(padding: Padding, eqn: JaxprEqn, x: Padded) -> Array:
    return padding.masked(x)


@rule(ops.iota_p, ops.broadcast_in_dim_p)
def _fill_the_room(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> Array:
    return eqn.primitive.bind(*[x.array for x in operands], **eqn.params | {"shape": padding.room(eqn.params["shape"])})


def take(x: Array, positions: Array, axis: int) -> Array:
    """NumPy's `take`, which clips."""
    kept = without(range(x.ndim + positions.ndim - 1), range(axis, axis + positions.ndim))
    numbers = ops.GatherDimensionNumbers(kept, (axis,), (axis,))
    table = ops.expand_dims(positions, [positions.ndim])
    return ops.gather(x, table, numbers, replaced(x.shape, axis, 1), mode=ops.Mode.CLIP)


def _count(size: Any) -> Array:
    return ops.iota(SIZE.dtype, [size])


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Yields the shortest runs of axes that a reshape turns into each other."""
    while old or new:
        ends = [(i, j) for i in range(len(old) + 1) for j in range(len(new) + 1) if i or j]
        i, j = min([(i, j) for i, j in ends if math.prod(old[:i]) == math.prod(new[:j])], key=sum)
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]


def _merged(padding: Padding, x: Array, axis: int, sizes: Shape) -> Array:
    """Makes one axis of those from `axis` on, with no padding between its elements."""
    rooms = padding.room(sizes)
    x = ops.reshape(x, (*x.shape[:axis], math.prod(rooms), *x.shape[axis + len(sizes) :]))
    if not padding.varies(sizes[1:]):
        return x
    rest, source = _count(padding.room(math.prod(sizes))), ops.scalar(0, SIZE.dtype)
    for i in reversed(range(1, len(sizes))):
        size = ops.max(padding.value(sizes[i]), 1)
        rest, source = ops.div(rest, size), ops.add(source, ops.mul(ops.rem(rest, size), math.prod(rooms[i + 1 :])))
    return take(x, ops.add(source, ops.mul(rest, math.prod(rooms[1:]))), axis)


def _divided(padding: Padding, x: Array, axis: int, sizes: Shape) -> Array:
    """Undoes `_merged`."""
    rooms = padding.room(sizes)
    if not padding.varies(sizes[1:]):
        x = resized(x, replaced(x.shape, axis, math.prod(rooms)))
        return ops.reshape(x, (*x.shape[:axis], *rooms, *x.shape[axis + 1 :]))
    source = ops.full(rooms, 0, SIZE.dtype)
    for i in range(len(sizes)):
        source = ops.add(source, ops.mul(padding.positions(rooms, i), padding.value(math.prod(sizes[i + 1 :]))))
    return take(x, source, axis)


@rule(ops.reshape_p)
def _reshape(padding: Padding, eqn: JaxprEqn, x: Padded) -> Array:
    out = eqn.outvars[0].aval
    if out.size == 0:
        return ops.zeros(padding.type(out))
    old, new = [tuple([size for size in shape if size != 1]) for shape in (x.shape, out.shape)]
    result, axis = ops.reshape(x.array, padding.room(old)), 0
    for sizes, new_sizes in _groups(old, new):
        if sizes != new_sizes:
            result = _divided(padding, _merged(padding, result, axis, sizes), axis, new_sizes)
        axis += len(new_sizes)
    return ops.reshape(result, padding.room(out.shape))


@rule(ops.rev_p)
def _rev(padding: Padding, eqn: JaxprEqn, x: Padded) -> Array:
    result = ops.rev(x.array, [axis for axis in eqn.params["dimensions"] if not padding.varies(x.shape[axis])])
    for axis in eqn.params["dimensions"]:
        if padding.varies(size := x.shape[axis]):
            result = take(result, ops.sub(padding.value(size - 1), _count(result.shape[axis])), axis)
    return result


@rule(ops.slice_p)
def _slice(padding: Padding, eqn: JaxprEqn, x: Padded) -> Array:
    result, params = x.array, eqn.params
    rooms = padding.room(eqn.outvars[0].aval.shape)
    for axis, (start, stride, room) in enumerate(zip(params["start_indices"], params["strides"], rooms)):
        if padding.varies(start) and room != 0:
            result = take(result, ops.add(ops.mul(_count(room), stride), padding.value(start)), axis)
        else:
            start = 0 if room == 0 else start
            limit = start + dilated(room, stride)
            result = ops.slice_axis(resized(result, replaced(result.shape, axis, limit)), start, limit, axis, stride)
    return result


def with_edges(padding: Padding, x: Padded, fill: Array, config: Sequence[tuple], rooms: Shape) -> Array:
    """Returns `ops.pad` of the true array, in so much room. All of that beyond its elements holds `fill`."""
    result = padding.masked(x, [axis for axis, edges in enumerate(config) if edges != (0, 0, 0)], fill)
    for axis, ((low, _, between), room) in enumerate(zip(config, rooms)):
        length, plain = dilated(result.shape[axis], between + 1), [(0, 0, 0)] * result.ndim
        if not padding.varies(low):
            result = ops.pad(result, fill, replaced(plain, axis, (low, room - low - length, between)))
        else:  # What is clipped lands on the fill at either end.
            result = ops.pad(result, fill, replaced(plain, axis, (1, 1, between)))
            result = take(result, ops.sub(_count(room), padding.value(low - 1)), axis)
    return result


@rule(ops.pad_p)
def _pad(padding: Padding, eqn: JaxprEqn, x: Padded, fill: Padded) -> Array:
    return with_edges(padding, x, fill.array, eqn.params["padding_config"], padding.room(eqn.outvars[0].aval.shape))


@rule(ops.concatenate_p)
def _concatenate(padding: Padding, eqn: JaxprEqn, *parts: Padded) -> Array:
    axis = eqn.params["dimension"]
    result, start = as_it_is(padding, eqn, *parts), 0
    for part in parts:
        if padding.varies(start):  # It moves up to the last part's true end.
            corner = replaced([padding.value(0)] * result.ndim, axis, padding.value(start))
            result = ops.dynamic_update_slice(result, part.array, corner)
        start += part.shape[axis]
    return result
