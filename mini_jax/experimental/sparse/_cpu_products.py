"""Large sparse products on the CPU.

XLA's scatter takes one element at a time, after every term has been stored. A sum of a fixed number of gathered rows is
instead one vectorised kernel on all cores. So each row's first few entries are added up that way, and so is each
aligned group of the rest. Only the groups' sums are scattered.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import is_static
from mini_jax._ops.scattering import MANY_UPDATES, total_dtype
from mini_jax._passes import cpu
from mini_jax._passes.cpu.sorting_radix import moved_to_bins
from mini_jax._passes.driver import Node
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax.experimental.sparse._entries import counting, inside, masked, owners, tally
from mini_jax.experimental.sparse._segments import scaled, sparse_product_p

_FEWEST_TERMS = 2**18  # Fewer take far less time than these forms take to compile.
_WIDE = 4  # Columns. With fewer, the terms are quicker to store once than to look up through their columns.
_LONGEST_HEAD, _LONGEST_GROUP = 9, 8  # Terms that are written out.
_LONG_ROW = 32  # Entries on average, from which searching for the rows' starts is quicker than counting.
_BLOCK = 2**15  # Elements of terms that stay in the core's own cache.
_LARGEST_CACHED = 2**19  # Elements of a result. A scatter at random into a larger one waits for memory.
_LANES, _SAMPLE_STEP = 4, 127


def _at(x: Array, places: Array) -> Array:
    """Returns rows of an array. A place outside it gives the nearest, which costs no test."""
    numbers = ops.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    return ops.gather(x, ops.expand_dims(places, [1]), numbers, (1, *x.shape[1:]))


def _width(x: Any) -> int:
    return math.prod(x.shape[1:])


def _terms(data: Array, columns: Array, x: Array) -> Array:
    return masked(scaled(_at(x, columns), data), inside([columns], [len(x)]))


def _added_to(totals: Array, rows: Array, terms: Array) -> Array:
    """Adds terms to rows in the dtype of `totals`, which the passes would widen."""
    numbers = ops.ScatterDimensionNumbers(tuple(range(1, terms.ndim)), (0,), (0,))
    params = {"unique_indices": False, "indices_are_sorted": False, "mode": ops.Mode.FILL_OR_DROP}
    table, terms = ops.expand_dims(rows, [1]), ops.convert(terms, totals.dtype)
    return ops.scatter_add.folding(ops.add, totals, table, terms, dimension_numbers=numbers, **params)


def _accurately(add: Callable[[Array], Array], totals: Array, most: Array) -> Array:
    """Applies a function that adds up to `most` terms to one row, in a wider dtype if they are many."""
    if (dtype := total_dtype(totals.dtype, MANY_UPDATES + 1)) == totals.dtype:
        return add(totals)
    return lax.cond(ops.le(most, MANY_UPDATES), add, lambda x: ops.convert(add(ops.convert(x, dtype)), x.dtype), totals)


def _by_rows(data: Array, starts: Array, columns: Array, x: Array) -> Array:
    """Returns the product with a matrix whose rows are compressed."""
    height, nse = len(starts) - 1, len(data)
    head = -(-nse // height)
    group = min(1 << (head + 1).bit_length() - 1, _LONGEST_GROUP)
    first, last = ops.slice_axis(starts, 0, height), ops.slice_axis(starts, 1, height + 1)
    longest = ops.reduce_max(ops.sub(last, first), [0])
    lists = [ops.fence(_terms(data, columns, x))] if _width(x) < _WIDE else [data, columns]

    def sums(begins: Array, ends: Array, count: int) -> Array:
        """Adds up each of some runs of at most `count` entries."""
        terms = []
        for places in [ops.add(begins, i) for i in range(count)]:
            items = [_at(y, places) for y in lists]
            terms.append(masked(items[0] if len(items) == 1 else _terms(items[0], items[1], x), ops.lt(places, ends)))
        return functools.reduce(ops.add, terms)

    def with_groups() -> Array:
        """A group belongs to the row that its first entry lies in, as far as that row goes."""
        count, edges = -(-nse // group), ops.div(ops.add(starts, group - 1), group)
        rows = owners(edges, count)
        groups = sums(ops.mul(counting([count]), group), ops.fence(_at(last, rows)), group)
        heads = sums(first, ops.min(last, ops.mul(ops.slice_axis(edges, 0, height), group)), group - 1)
        return _accurately(lambda totals: _added_to(totals, rows, groups), heads, ops.div(longest, group))

    if head > _LONGEST_HEAD:
        return with_groups()
    return lax.cond(ops.le(longest, head), lambda: sums(first, last, head), with_groups)


def _longest_row(rows: Array, height: int) -> Array:
    """Estimates the most entries in one row from a sample. Rows that share a bin only raise the estimate."""
    sample = ops.slice_axis(rows, 0, len(rows), stride=_SAMPLE_STEP)
    bins = masked(ops.rem(sample, len(sample)), inside([sample], [height]), -1)
    counts = _added_to(ops.zeros(bins.aval), bins, ops.full_like(bins, _SAMPLE_STEP))
    return ops.reduce_max(counts, [0])


def _in_lanes(data: Array, rows: Array, columns: Array, x: Array, height: int) -> Array:
    """Returns the product by adding each term to its row.

    A long row has several totals that take turns, so that a term need not wait for the one before it.
    """
    lanes, terms = _LANES if len(data) >= 2 * _LANES * height else 1, _terms(data, columns, x)
    places = ops.add(ops.mul(rows, lanes), ops.and_(counting(rows.shape), lanes - 1))
    places, zeros = masked(places, inside([rows], [height]), -1), ops.full((height * lanes, *x.shape[1:]), 0, x.dtype)
    totals = _accurately(lambda totals: _added_to(totals, places, terms), zeros, _longest_row(places, len(zeros)))
    return functools.reduce(ops.add, ops.unstack(ops.reshape(totals, (height, lanes, *x.shape[1:])), 1))


def _in_blocks(data: Array, rows: Array, columns: Array, x: Array, height: int) -> Array:
    """The same for wide terms, which are made a block at a time."""
    nse, zeros = len(data), ops.full((height, *x.shape[1:]), 0, x.dtype)
    count = min(max(_BLOCK // _width(x), 1), nse)

    def step(start: Array, totals: Array) -> list[Array]:
        """The last block overlaps the one before it, and adds nothing there."""
        first = ops.min(start, nse - count)
        values, places, sources = (ops.take_block(y, first, count) for y in (data, rows, columns))
        places = masked(places, ops.ge(counting([count]), ops.sub(start, first)), -1)
        return [ops.add(start, count), _added_to(totals, places, _terms(values, sources, x))]

    def add(totals: Array) -> Array:
        return scan_flat(step, [ops.scalar(0, dtypes.int32), totals], [], -(-nse // count))[1]

    return _accurately(add, zeros, _longest_row(rows, height))


def _by_coordinates(data: Array, rows: Array, columns: Array, x: Array, height: int) -> Array:
    """Returns the product with a matrix whose entries each name their row. It compresses those where that pays."""
    if _width(x) < _WIDE:
        return _in_lanes(data, rows, columns, x, height)
    if height > 2 * (nse := len(data)):
        return _in_blocks(data, rows, columns, x, height)
    rows = masked(rows, inside([rows], [height]), height)
    is_sorted = ops.reduce_and(ops.le(ops.slice_axis(rows, 0, nse - 1), ops.slice_axis(rows, 1, nse)), [0])

    def as_given() -> tuple[Array, Array, Array]:
        if nse >= _LONG_ROW * height:
            return data, ops.searchsorted(rows, counting([height + 1]), False), columns
        return data, tally(ops.add(rows, 1), height + 1), columns

    def in_order() -> tuple[Array, Array, Array]:
        starts, (values, sources) = moved_to_bins(rows, height + 1, [data, columns])
        return values, starts, sources

    if height * _width(x) > _LARGEST_CACHED:
        values, starts, sources = lax.cond(is_sorted, as_given, in_order)
        return _by_rows(values, starts, sources, x)
    return lax.cond(is_sorted, lambda: _by_rows(*as_given(), x), lambda: _in_blocks(data, rows, columns, x, height))


def _in_32_bits(places: Array, size: int) -> Array:
    """What is out of range stays so."""
    return places if places.dtype == dtypes.int32 else ops.convert(ops.min(ops.max(places, -1), size), dtypes.int32)


def _product(data: Array, rows: Array, columns: Array, x: Array, *, height: int, compressed: bool) -> Array:
    rows, columns = _in_32_bits(rows, len(data) if compressed else height), _in_32_bits(columns, len(x))
    if compressed and height <= 2 * len(data):
        return _by_rows(data, rows, columns, x)
    return _by_coordinates(data, owners(rows, len(data)) if compressed else rows, columns, x, height)


@cpu.FASTER_FORMS.rule(sparse_product_p)
def add_up_rows_in_groups(node: Node) -> Callable | None:
    data, _, _, x = node.avals
    sizes = data.size, x.shape[0], node.params["height"]
    if node.scope.is_partitioned or x.kind == "b" or not is_static(*sizes, x.size):
        return None
    is_worthwhile = data.size * _width(x) >= _FEWEST_TERMS and 1 < min(sizes) and max(sizes) < 2**30
    return functools.partial(_product, **node.params) if is_worthwhile else None
