"""Putting entries in order, and adding up those that share a position."""

import functools
import math
from collections.abc import Sequence

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_dim
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import (
    Entries,
    add_up,
    as_one_program,
    assemble,
    counting,
    entries_of,
    is_nonzero,
    keeps_known_patterns,
    marked_places,
    masked,
    ravel,
    rearranges,
    select_entries,
    split_shape,
    take,
)


def sort_keys(columns: Sequence[Array], sizes: Sequence[int], stored: Array) -> list[Array]:
    """Returns as few integers as can put entries in row-major order, with padding last."""
    count = next(count for count in range(len(sizes), -1, -1) if math.prod(sizes[:count]) < 2**63)
    first = ravel(columns[:count], sizes[:count], stored)
    return [first, *sort_keys(columns[count:], sizes[count:], stored)] if columns[count:] else [first]


def run_starts(keys: Sequence[Array]) -> Array:
    """Marks the items of sorted lists that differ from the one before."""
    places = counting(keys[0].shape)
    differences = [ops.ne(key, take(key, ops.sub(places, 1))) for key in keys]
    return functools.reduce(ops.or_, differences, ops.eq(places, 0))


@as_one_program
def sorting(keys: Sequence[Array]) -> tuple[Array, Array]:
    """Returns the places that sort lists stably, and which of those start a run of equal keys."""
    *keys, order = ops.sort([*keys, counting(keys[0].shape)], keys[0].ndim - 1, len(keys))
    return order, run_starts(keys)


def ranks(starts: Array) -> Array:
    """Returns the number of each item's run."""
    return ops.sub(ops.cumsum(ops.convert(starts, ops.index_dtype(starts.shape[-1])), starts.ndim - 1), 1)


def _sorted(mat: BCOO) -> tuple[Entries, Array, Array]:
    entries = entries_of(mat)
    order, starts = sorting(sort_keys(entries.columns, split_shape(mat)[1], entries.stored))
    return select_entries(entries, order), order, starts


@rearranges
def bcoo_sort_indices(mat: BCOO) -> BCOO:
    """Returns the array with its entries in row-major order, and its padding last."""
    return assemble(_sorted(mat)[0], split_shape(mat)[1], mat.indices.dtype, True, mat.unique_indices)


def first_at_position(mat: BCOO) -> Array:
    """Marks the entries that no earlier one shares a position with."""
    _, order, starts = _sorted(mat)
    return add_up(starts, order, mat.nse)


@rearranges
def merged(mat: BCOO, nse: int) -> BCOO:
    """Returns the first `nse` positions in order, each with the sum of its entries."""
    (data, columns, stored), _, starts = _sorted(mat)
    slots, starts = ranks(starts), ops.and_(starts, stored)
    columns = [add_up(masked(column, starts), slots, nse) for column in columns]
    entries = Entries(add_up(data, slots, nse), columns, add_up(starts, slots, nse))
    return assemble(entries, split_shape(mat)[1], mat.indices.dtype, True, True)


def is_unique(mat: BCOO) -> bool:
    """Whether entries are known not to share positions. Without a sparse axis, padding cannot stand apart."""
    return mat.nse <= 1 or (mat.unique_indices and mat.n_sparse > 0)


def most_entries(mat: BCOO) -> int:
    """Returns how many positions the entries can take at most."""
    return min(mat.nse, math.prod(split_shape(mat)[1]))


def without_duplicates(mat: BCOO) -> BCOO:
    return mat if is_unique(mat) else merged(mat, most_entries(mat))


def checked_nse(nse: int, caller: str) -> int:
    if (nse := canonicalize_dim(concrete(nse, f"{caller}: nse decides a shape."), f"{caller}: nse")) < 0:
        raise ValueError(f"{caller}: nse cannot be negative, but is {nse}.")
    return nse


def most_marked(flags: Array, why: str) -> int:
    """Returns the largest number of true flags in a list. `why` is the message if they are traced."""
    return int(concrete(flags, why).sum(-1).max(initial=0))


@as_one_program
def _worth_keeping(mat: BCOO, remove_zeros: bool) -> Array:
    data, _, stored = entries_of(mat)
    return is_nonzero(data, stored.ndim) if remove_zeros else stored


@rearranges
def _kept(mat: BCOO, flags: Array, nse: int) -> BCOO:
    entries = select_entries(entries_of(mat), marked_places(flags, nse))
    return assemble(entries, split_shape(mat)[1], mat.indices.dtype, True, True)


@keeps_known_patterns
def sum_duplicates(mat: BCOO, nse: int | None, remove_zeros: bool) -> BCOO:
    nse = None if nse is None else checked_nse(nse, "sum_duplicates")
    if nse is not None and not remove_zeros:
        return merged(mat, nse)
    mat = merged(mat, most_entries(mat))
    flags = _worth_keeping(mat, remove_zeros)
    if nse is None:
        nse = most_marked(flags, "sum_duplicates counts the entries that remain; give their number as nse=.")
    return _kept(mat, flags, nse)


def bcoo_sum_duplicates(mat: BCOO, nse: int | None = None) -> BCOO:
    """Returns the array with one entry a position, in order. It keeps the first `nse`, which `jit` needs given."""
    return sum_duplicates(mat, nse, remove_zeros=False)


def single_key(columns: Sequence[Array], sizes: Sequence[int], stored: Array) -> Array:
    """Returns one integer an entry, in row-major order with padding last, however many positions there are."""
    if len(keys := sort_keys(columns, sizes, stored)) == 1:
        return keys[0]
    order, starts = sorting(keys)
    return ops.convert(add_up(ranks(starts), order, order.shape[-1]), dtypes.int64)
