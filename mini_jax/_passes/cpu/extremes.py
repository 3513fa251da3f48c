"""Maxima and minima, their positions, and the few largest elements."""

import functools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import replaced
from mini_jax._passes.cpu.integer_folds import LONGEST_FUSED, block_count, is_large_and_whole, row_of
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node

_SHORTEST_ROW = 128  # In a shorter one, the elements left over from the vectors take most of the time.
_EXACT_IN_FLOAT32 = 2**24
_SPARSE = 256  # With so many elements for each that is wanted, it pays to pick blocks first.


def _mirrored(bits: Array) -> Array:
    """Turns a float's bits into an integer that rises with it, or back. Each NaN lies beyond its infinity."""
    sign = ops.shift_right_arithmetic(bits, dtypes.bits(bits.dtype) - 1)
    return ops.xor(bits, ops.and_(sign, dtypes.extreme(bits.dtype, True)))


def _has_bits_in_order(node: Node) -> bool:
    return node.avals[0].kind == "f" and node.avals[0].dtype.itemsize > 1


@FASTER_FORMS.rule(ops.reduce_max, ops.reduce_min)
def find_extreme_among_integers(node: Node) -> Any:
    """That takes one pass, where YNNPACK needs a second to look for NaN."""
    (aval,), axes = node.avals, node.params["axes"]
    if (
        not _has_bits_in_order(node)
        or not is_large_and_whole(node, axes)
        or row_of(aval.shape, axes)[1] < _SHORTEST_ROW
    ):
        return None
    # Adding this wraps the NaNs at the losing end round to the winning end.
    turn = ((1 << int(dtypes.finfo(aval.dtype).nmant)) - 1) * (1 if node.primitive is ops.reduce_min else -1)

    def extreme(x: Array) -> Array:
        found = node.again(ops.add(_mirrored(ops.bits_of(x)), turn))
        return ops.bitcast(_mirrored(ops.sub(found, turn)), aval.dtype)

    return extreme


def _blocks_at(blocks: Array, numbers: Array) -> Array:
    """Takes blocks, which lie along the last axis, by their numbers along the one before."""
    axis, batch = blocks.ndim - 2, tuple(range(blocks.ndim - 2))
    how = ops.GatherDimensionNumbers((axis + 1,), (axis,), (axis,), batch, batch)
    return ops.gather(blocks, ops.expand_dims(numbers, [axis + 1]), how, (1,) * (axis + 1) + blocks.shape[-1:])


def _position_by_matching(extreme: ops.Reduction, x: Array, axis: int, dtype: Any) -> Array:
    """Finds the extreme, and then the first element that equals it. If there is a NaN, none does but that."""
    matches = ops.or_(ops.eq(x, ops.expand_dims(extreme(x, [axis]), [axis])), ops.ne(x, x))
    length = x.shape[axis]
    if row_of(x.shape, (axis,))[1] > 1 or length > _EXACT_IN_FLOAT32:
        positions = ops.iota(ops.index_dtype(length), x.shape, axis)
        return ops.convert(ops.reduce_min(ops.select(matches, positions, length - 1), [axis]), dtype)
    earliness = ops.neg(ops.iota(dtypes.float32, x.shape, axis))  # Across rows, only floats are reduced quickly.
    return ops.convert(ops.neg(ops.reduce_peak(ops.select(matches, earliness, -math.inf), [axis])), dtype)


@FASTER_FORMS.rule(ops.argmax, ops.argmin)
def find_position_by_extreme(node: Node) -> Any:
    """XLA's loop over pairs of a value and a position does not vectorise."""
    (aval,), (axis,), dtype = node.avals, node.params["axes"], node.params["index_dtype"]
    if not is_large_and_whole(node, (axis,)) or (length := aval.shape[axis]) <= LONGEST_FUSED:
        return None
    extreme, last = ops.reduce_max if node.primitive.largest else ops.reduce_min, aval.ndim - 1
    if axis != last or (count := block_count(length)) == 1:
        return functools.partial(_position_by_matching, extreme, axis=axis, dtype=dtype)

    def by_blocks(x: Array) -> Array:
        blocks, index = ops.reshape(x, (*x.shape[:-1], count, length // count)), ops.index_dtype(length)
        best = node.primitive(extreme(blocks, [last + 1]), last, index)
        block = ops.squeeze(_blocks_at(blocks, ops.expand_dims(best, [last])), [last])
        within = _position_by_matching(extreme, block, last, index)
        return ops.convert(ops.add(ops.mul(best, length // count), within), dtype)

    return by_blocks


def _peaks(blocks: Array) -> Array:
    """The largest element of each block, in the order of `top_k`."""
    if blocks.aval.kind != "f":
        return ops.reduce_max(blocks, [blocks.ndim - 1])
    return ops.bitcast(_mirrored(_peaks(_mirrored(ops.bits_of(blocks)))), blocks.dtype)


@FASTER_FORMS.rule(ops.top_k_p)
def pick_blocks_first(node: Node) -> Any:
    """The k largest elements lie in the k blocks with the largest peaks, or after the last whole block."""
    (aval,), k, axis = node.avals, node.params["k"], node.params["axis"]
    if axis != aval.ndim - 1 or not is_large_and_whole(node, (axis,)) or not 0 < k <= aval.shape[axis] // _SPARSE:
        return None
    if aval.kind == "f" and not _has_bits_in_order(node):
        return None
    size, batch = LONGEST_FUSED, aval.shape[:-1]
    count, left = divmod(aval.shape[axis], size)

    def top(x: Array) -> list[Array]:
        whole, tail = ops.split(x, [count * size, left], axis)
        blocks = ops.reshape(whole, (*batch, count, size))
        (numbers,) = ops.sort([ops.top_k(_peaks(blocks), k)[1]], axis)  # In order, so that the earlier of ties wins.
        chosen = ops.reshape(_blocks_at(blocks, numbers), (*batch, k * size))
        values, places = ops.top_k(ops.concatenate([chosen, tail], axis), k)
        numbers = ops.concatenate([numbers, ops.full(replaced(x.shape, axis, 1), count, numbers.dtype)], axis)
        starts = ops.mul(ops.take_along(numbers, ops.div(places, size), axis), size)
        return [values, ops.add(starts, ops.rem(places, size))]

    return top
