"""Pairing the entries of two lists that agree in some positions, as a database joins tables.

How many pairs there are depends on the indices' values, but a program's shapes cannot. `room_for` decides that.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete_value
from mini_jax._core.types import ShapedArray, broadcast_shapes
from mini_jax._staged.callbacks import pure_callback
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import (
    as_one_program,
    counting,
    entries_of,
    masked,
    owners,
    rearranges,
    split_shape,
    take,
)
from mini_jax.experimental.sparse._ordering import single_key, without_duplicates

FEW_PAIRS = 2**14  # Room for so many is not worth counting, so results have the same shape with and without `jit`.
_LEAST_ALLOWANCE, _ALLOWANCE_PER_ENTRY = 2**20, 8


class Side(NamedTuple):
    """The positions by which the items of a list are paired."""

    columns: Sequence[Array]
    stored: Array


class Matches(NamedTuple):
    order: Array  # The right list's places, sorted by position.
    first: Array  # For each item on the left, where its partners begin in that order.
    counts: Array  # And how many they are, in 64 bits.

    @property
    def total(self) -> Array:
        """The most pairs that one list has."""
        totals = ops.reduce_sum(self.counts, [self.counts.ndim - 1])
        return ops.reduce_max(totals, range(totals.ndim)) if totals.size else ops.scalar(0, totals.dtype)

    @property
    def allowance(self) -> int:
        """How many pairs are provided for when they cannot be counted."""
        return max(_LEAST_ALLOWANCE, _ALLOWANCE_PER_ENTRY * (self.order.shape[-1] + self.first.shape[-1]))


@as_one_program
def match(left: Side, right: Side, sizes: Sequence[int]) -> Matches:
    """Finds for each item on the left those on the right with the same positions, along axes of these sizes."""
    batch = broadcast_shapes([left.stored.shape[:-1], right.stored.shape[:-1]])
    axis, lengths = len(batch), (left.stored.shape[-1], right.stored.shape[-1])
    if 0 in lengths:
        return Matches(*[ops.full((*batch, lengths[side]), 0, dtypes.int64) for side in (1, 0, 0)])

    def together(dtype: np.dtype, *pair: Array) -> Array:
        return ops.concatenate([ops.broadcast_to(ops.convert(x, dtype), (*batch, x.shape[-1])) for x in pair], axis)

    columns = list(map(together, map(ops.index_dtype, sizes), left.columns, right.columns))
    wanted, keys = ops.split(single_key(columns, sizes, together(dtypes.bool_, left[1], right[1])), lengths, axis)
    keys, order = ops.sort([keys, counting(keys.shape)], axis)
    first, last = ops.searchsorted(keys, wanted, False), ops.searchsorted(keys, wanted, True)
    return Matches(order, first, ops.convert(masked(ops.sub(last, first), left.stored), dtypes.int64))


def pairs(matches: Matches, count: int, start: Array | int = 0) -> tuple[Array, Array]:
    """Returns the places on both sides of `count` pairs, from the pair `start` on. Past the last, they are -1."""
    axis = matches.counts.ndim - 1
    starts = ops.sub(ops.sub(ops.cumsum(matches.counts, axis), matches.counts), start)
    left = owners(starts, count)
    offsets = ops.sub(ops.iota(dtypes.int64, left.shape, axis), take(starts, left))
    exists = ops.lt(offsets, take(matches.counts, left))
    right = take(matches.order, ops.add(take(matches.first, left), ops.convert(offsets, matches.first.dtype)))
    return masked(left, exists, -1), masked(right, exists, -1)


def known_total(matches: Matches) -> int | None:
    return (
        None if (counts := concrete_value(matches.counts)) is None else int(np.asarray(counts).sum(-1).max(initial=0))
    )


def _refuse(caller: str, advice: str, room: int, total: Array | int) -> None:
    raise ValueError(f"{caller} pairs up {int(total)} entries, but has room for {room}. {advice}")


def room_for(matches: Matches, bound: int, caller: str, advice: str, given: int | None = None) -> tuple[Matches, int]:
    """Returns how many pairs to provide for, of `bound` at most, with matches that raise if there are more."""
    if given is None and bound <= FEW_PAIRS:
        return matches, bound
    if (total := known_total(matches)) is not None:
        if total > (room := 2**31 - 1 if given is None else given):
            _refuse(caller, "" if given is None else advice, room, total)
        return matches, total if given is None else given
    if bound <= (room := matches.allowance if given is None else given):
        return matches, bound if given is None else given
    needed = ops.convert(ops.min(matches.total, 2**31 - 1), dtypes.int32)
    refuse = functools.partial(pure_callback, functools.partial(_refuse, caller, advice, room), ShapedArray((), bool))
    fits = lax.cond(ops.le(needed, room), lambda _: True, refuse, needed)
    return matches._replace(counts=ops.select(fits, matches.counts, 0)), room


@rearranges
def sparse_at_entries(source: BCOO, mat: BCOO) -> Array:
    """Returns what a sparse array has at each entry of another of the same shape and layout."""
    wanted, own = entries_of(mat), entries_of(without_duplicates(source))
    order, first, counts = match(
        Side(wanted.columns, wanted.stored), Side(own.columns, own.stored), split_shape(mat)[1]
    )
    return take(own.data, masked(take(order, first), ops.gt(counts, 0), -1))
