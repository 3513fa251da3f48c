"""Sorting by integers. XLA is several times faster on one integer operand than when it must call a comparator."""

import functools
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import is_exotic
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import reaches
from mini_jax._ops.sorting import real_keys
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node
from mini_jax._staged.control_flow.cond import cond_p

_LEAST_SIZE, _MOST_PASSES = 2048, 3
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
