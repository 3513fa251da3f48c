"""Sorting by integers. XLA is several times faster on one integer operand than when it must call a comparator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import is_exotic
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import is_static, reaches
from mini_jax._ops.sorting import real_keys, take_sorted_p
from mini_jax._passes.cpu import sorting_network, sorting_radix
from mini_jax._passes.cpu.integer_folds import is_large_and_whole
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node
from mini_jax._staged.control_flow.cond import cond_p
from mini_jax._staged.control_flow.while_loop import while_flat

_LEAST_SIZE, _MOST_PASSES = 2048, 3
# Our own sorts take a third to a sixth of the time, but a few tenths of a second to compile.
_LEAST_OWN_SIZE = 2**16
_SHORTEST_RADIX = 2048  # In a shorter row, the bins cost more than the elements.
_FEWEST_NETWORK_ROWS = 64  # Fewer do not fill the vectors.
# One rank costs about an eighth of a sort, in a row that is long enough to vectorise.
_MOST_RANKS, _SHORTEST_SEARCH = 6, 128
_UINT64 = np.dtype("uint64")


def _rank(x: Array) -> Array:
    """Returns unsigned integers as wide as the real numbers `x`, which sort and tie as they do."""
    width = dtypes.bits(x.dtype)
    unsigned = dtypes.integer(width, False)
    if x.aval.kind in "bu":
        return ops.convert(x, unsigned)
    bits, middle = ops.bitcast(x, unsigned), ops.scalar(1 << (width - 1), unsigned)
    if x.aval.kind == "i":
        return ops.xor(bits, middle)
    is_negative = ops.and_(ops.ge(bits, middle), ops.eq(x, x))
    magnitude = ops.select(ops.eq(x, x), ops.and_(bits, ops.not_(middle)), ops.not_(middle))
    return ops.select(is_negative, ops.sub(middle, magnitude), ops.add(middle, magnitude))


def _float_of_rank(rank: Array, dtype: Any) -> Array:
    middle = ops.scalar(1 << (dtypes.bits(dtype) - 1), rank.dtype)
    return ops.bitcast(ops.select(ops.ge(rank, middle), ops.sub(rank, middle), ops.neg(rank)), dtype)


def _has_negative_zero(x: Array) -> Array:
    width = dtypes.bits(x.dtype)
    return ops.reduce_or(ops.eq(ops.bitcast(x, dtypes.integer(width, True)), -(1 << (width - 1))), range(x.ndim))


def _sort_by_digits(*operands: Array, dimension: int, num_keys: int) -> list[Array]:
    """A radix sort on 32-bit digits. Each pass sorts one integer that holds a digit above its element's position."""
    digits: list[Array] = []
    for rank in map(_rank, real_keys(operands[:num_keys])):
        wide = ops.convert(rank, _UINT64)
        digits += [ops.shift_right_logical(wide, 32), wide] if rank.dtype == _UINT64 else [wide]
    order, positions = None, ops.iota(_UINT64, operands[0].shape, dimension)
    for digit in reversed(digits):
        digit = digit if order is None else ops.take_along(digit, order, dimension)
        (packed,) = ops.sort([ops.or_(ops.shift_left(digit, 32), positions)], dimension, is_stable=False)
        moves = ops.convert(ops.and_(packed, (1 << 31) - 1), dtypes.int32)
        order = moves if order is None else ops.take_along(order, moves, dimension)
    assert order is not None
    return [ops.take_along(x, order, dimension) for x in operands]


def _sort_floats(x: Array, dimension: int) -> list[Array]:
    """A rank tells every float but the sign of a zero. Only where there is a -0 must the positions be tracked."""
    ways = (
        lambda x: [_float_of_rank(ops.sort([_rank(x)], dimension)[0], x.dtype)],
        functools.partial(_sort_by_digits, dimension=dimension, num_keys=1),
    )
    branches = tuple([trace_to_jaxpr(way, [x.aval]) for way in ways])
    return cond_p.bind(ops.convert(_has_negative_zero(x), dtypes.int32), x, branches=branches)


def _on_matrices(fun: Callable[..., list[Array]], operands: Sequence[Array], dimension: int) -> list[Array]:
    """Applies a function of matrices to the rows that run along an axis."""
    moved = [ops.moveaxis(x, dimension, -1) for x in operands]
    shape = moved[0].shape
    results = fun(*[ops.reshape(x, (x.size // shape[-1], shape[-1])) for x in moved])
    return [ops.moveaxis(ops.reshape(x, shape), -1, dimension) for x in results]


def _own_sort_length(node: Node) -> int:
    """Returns the rows' length, or 0 if no loop of ours should sort them. Each step would gather split arrays."""
    first = node.avals[0]
    if node.scope.is_partitioned or not is_static(*first.shape) or not _LEAST_OWN_SIZE <= first.size < 2**30:
        return 0
    return 0 if any(map(is_exotic, node.avals)) else first.shape[node.params["dimension"]]


@FASTER_FORMS.rule(ops.sort_p)
def sort_by_radix(node: Node) -> Any:
    num_keys = node.params["num_keys"]
    parts = sum(2 if key.kind == "c" else 1 for key in node.avals[:num_keys])
    if _own_sort_length(node) < _SHORTEST_RADIX or parts > _MOST_PASSES:
        return None

    def rank_of_part(part: int, matrices: Sequence[Array]) -> Array:
        return _rank(real_keys(matrices[:num_keys])[part])

    def sort(*matrices: Array) -> list[Array]:
        done = list(matrices)
        for part in reversed(range(parts)):
            done = sorting_radix.sort_rows(done, functools.partial(rank_of_part, part))
        return done

    return lambda *operands: _on_matrices(sort, operands, node.params["dimension"])


@FASTER_FORMS.rule(ops.sort_p)
def sort_by_network(node: Node) -> Any:
    (first, *others), length = node.avals, _own_sort_length(node)
    if others or first.kind not in dtypes.INTEGER or not 1 < length <= first.size // _FEWEST_NETWORK_ROWS:
        return None
    return lambda x: _on_matrices(lambda rows: [sorting_network.sort_rows(rows)], [x], node.params["dimension"])


@FASTER_FORMS.rule(ops.sort_p)
def sort_as_integers(node: Node) -> Any:
    dimension, num_keys, (first, *others) = node.params["dimension"], node.params["num_keys"], node.avals
    keys = node.avals[:num_keys]
    passes = sum(2 if key.dtype == dtypes.complex64 else -(-dtypes.bits(key.dtype) // 32) for key in keys)
    if not reaches(first.size, _LEAST_SIZE) or first.shape[dimension] >= 2**31 or passes > _MOST_PASSES:
        return None
    if any(map(is_exotic, keys)) or (not others and first.kind not in dtypes.INEXACT):
        return None
    if others or first.kind == "c":
        return functools.partial(_sort_by_digits, dimension=dimension, num_keys=num_keys)
    return functools.partial(_sort_floats, dimension=dimension)


def _search_by_counting(x: Array, places: Array) -> Array:
    """Settles each wanted rank from its highest bit down, by counting the elements below a trial value."""
    ranks, last = _rank(x), x.ndim - 1

    def settle(bit: Array, found: Array) -> list[Array]:
        trial = ops.or_(found, bit)
        is_below = ops.lt(ops.expand_dims(ranks, [last]), ops.expand_dims(trial, [last + 1]))
        count = ops.reduce_sum(ops.convert(is_below, places.dtype), [last + 1])
        return [ops.shift_right_logical(bit, 1), ops.select(ops.le(count, places), trial, found)]

    start = [ops.scalar(1 << (dtypes.bits(ranks.dtype) - 1), ranks.dtype), ops.full(places.shape, 0, ranks.dtype)]
    return _float_of_rank(while_flat(lambda bit, _: ops.ne(bit, 0), settle, start)[1], x.dtype)


@FASTER_FORMS.rule(take_sorted_p)
def select_without_sorting(node: Node) -> Any:
    x, places = node.avals
    if x.kind != "f" or node.scope.is_partitioned or not is_large_and_whole(node, ()) or not is_static(places.size):
        return None
    return _search_by_counting if x.shape[-1] >= _SHORTEST_SEARCH and places.shape[-1] <= _MOST_RANKS else None
