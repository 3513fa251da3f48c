"""Large sparse products on the CPU, where XLA's scatter takes one element at a time after every term has been stored.

For a wide operand, jaxlib has Eigen's kernel. That is slow for a vector, but a sum of a fixed number of gathered terms
is one vectorised kernel on all cores. So each row's first few entries are added up that way, and so is each aligned
group of the rest. Only the groups' sums are scattered.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._backend import syntax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._ops.scattering import MANY_UPDATES, total_dtype
from mini_jax._passes import cpu
from mini_jax._passes.cpu.sorting_radix import moved_to_bins
from mini_jax._passes.driver import Node
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax._xla import kernels
from mini_jax.experimental.sparse._entries import counting, inside, masked, owners, tally
from mini_jax.experimental.sparse._segments import scaled, sparse_product_p

_FEWEST_TERMS = 2**18  # Fewer take far less time than these forms take to compile.
_WIDE = 4  # Columns.
_GROUP, _LONG_GROUP = 8, 32  # Terms that are written out; the second in long rows.
_LONGEST_EVEN = 9  # Rows that all have at most so many entries, as a stencil's do, need no groups.
# Entries on average. Short rows gain nothing from groups, and long ones are quicker to search for than to count.
_SHORT_ROW, _LONG_ROW = 2, 32
_BLOCK = 2**15  # Elements of terms that stay in the core's own cache.
_SAMPLE_STEP = 127  # A prime, so that the sample does not fall in step with a pattern.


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


def _accurately(add_in: Callable[[Any], Array], dtype: Any, most: Array) -> Array:
    """Returns totals of up to `most` terms each, which a function adds in a given dtype: a wider one for many."""
    if (wide := total_dtype(dtype, MANY_UPDATES + 1)) == dtype:
        return add_in(dtype)
    return lax.cond(ops.le(most, MANY_UPDATES), lambda: add_in(dtype), lambda: ops.convert(add_in(wide), dtype))


def _longest_row(rows: Array, height: int) -> Array:
    """Estimates the most entries in one row from a sample. Rows that share a bin only raise the estimate."""
    sample = ops.slice_axis(rows, 0, len(rows), stride=_SAMPLE_STEP)
    bins = masked(ops.rem(sample, len(sample)), inside([sample], [height]), -1)
    counts = _added_to(ops.zeros(bins.aval), bins, ops.full_like(bins, _SAMPLE_STEP))
    return ops.reduce_max(counts, [0])


def _in_lanes(terms: Array, rows: Array, height: int) -> Array:
    """Adds each term to its row.

    A row may have several totals that take turns, so that a term need not wait for the one before it.
    """
    nse, row = len(terms), terms.shape[1:]
    lanes = 4 if nse >= _LONG_ROW * height else 2 if nse >= 2 * _SHORT_ROW * height else 1
    places = ops.add(ops.mul(rows, lanes), ops.and_(counting(rows.shape), lanes - 1))
    places, shape = masked(places, inside([rows], [height]), -1), (height * lanes, *row)
    most = _longest_row(places, shape[0])
    totals = _accurately(lambda dtype: _added_to(ops.full(shape, 0, dtype), places, terms), terms.dtype, most)
    return functools.reduce(ops.add, ops.unstack(ops.reshape(totals, (height, lanes, *row)), 1))


def _in_blocks(data: Array, rows: Array, columns: Array, x: Array, height: int) -> Array:
    """Returns the product by adding each term to its row. They are wide, and so are made a block at a time."""
    nse = len(data)
    count = min(max(_BLOCK // _width(x), 1), nse)

    def step(start: Array, totals: Array) -> list[Array]:
        """The last block overlaps the one before it, and adds nothing there."""
        first = ops.min(start, nse - count)
        values, places, sources = (ops.take_block(y, first, count) for y in (data, rows, columns))
        places = masked(places, ops.ge(counting([count]), ops.sub(start, first)), -1)
        return [ops.add(start, count), _added_to(totals, places, _terms(values, sources, x))]

    def add_in(dtype: Any) -> Array:
        start = [ops.scalar(0, dtypes.int32), ops.full((height, *x.shape[1:]), 0, dtype)]
        return scan_flat(step, start, [], -(-nse // count))[1]

    return _accurately(add_in, x.dtype, _longest_row(rows, height))


def _in_groups(terms: Array, starts: Array) -> Array:
    """Adds up narrow terms, whose rows are compressed."""
    height, nse = len(starts) - 1, len(terms)
    mean = -(-nse // height)
    group = 1 << max(min(mean + 1, _GROUP), min(mean // 3, _LONG_GROUP)).bit_length() - 1
    first, last = ops.slice_axis(starts, 0, height), ops.slice_axis(starts, 1, height + 1)
    longest, terms = ops.reduce_max(ops.sub(last, first), [0]), ops.fence(terms)

    def sums(items: Sequence[Array], lengths: Array) -> Array:
        """Adds up runs of these lengths, given the first term of each, the second, and so on."""
        return functools.reduce(ops.add, [masked(term, ops.gt(lengths, i)) for i, term in enumerate(items)])

    def heads(ends: Array, count: int) -> Array:
        return sums([_at(terms, ops.add(first, i)) for i in range(count)], ops.sub(ends, first))

    def with_groups() -> Array:
        """A group belongs to the row that its first entry lies in, as far as that row goes."""
        count, edges = nse // group, ops.div(ops.add(starts, group - 1), group)
        rows = owners(edges, count + 1)
        lengths = ops.fence(ops.sub(_at(last, rows), ops.mul(counting([count + 1]), group)))
        (rows, last_row), (lengths, last_length) = (ops.split(y, (count, 1), 0) for y in (rows, lengths))
        table, rest = ops.split(terms, (count * group, nse % group), 0)
        table = ops.reshape(table, (count, group, *terms.shape[1:]))
        groups = sums([ops.index_axis(table, i, 1) for i in range(group)], lengths)
        rest_rows = masked(last_row, ops.lt(counting([len(rest)]), last_length), -1)
        totals = heads(ops.min(last, ops.mul(ops.slice_axis(edges, 0, height), group)), group - 1)

        def add_in(dtype: Any) -> Array:
            return _added_to(_added_to(ops.convert(totals, dtype), rows, groups), rest_rows, rest)

        return _accurately(add_in, terms.dtype, ops.div(longest, group))

    def one_by_one() -> Array:
        return _in_lanes(terms, owners(starts, nse), height)

    uneven = with_groups if mean > _SHORT_ROW else one_by_one
    if mean > _LONGEST_EVEN or height > 2 * nse:
        return uneven()
    return lax.cond(ops.le(longest, mean), lambda: heads(last, mean), uneven)


def _by_eigen(data: Array, starts: Array, columns: Array, x: Array, wraps: bool) -> Array:
    """Returns the product of compressed rows and a wide array. The kernel checks nothing, so it gets no stray index."""
    height, nse = len(starts) - 1, len(data)
    first, last = ops.slice_axis(starts, 0, height), ops.slice_axis(starts, 1, height + 1)
    begin, end = ops.index_axis(starts, 0), ops.index_axis(starts, height)
    # Read as unsigned, a negative number is a huge one.
    farthest, longest = (
        ops.reduce_max(ops.bitcast(y, np.dtype("uint32")), [0])
        for y in (
            masked(columns, ops.lt(counting([nse]), end)),
            ops.select(ops.le(first, last), ops.sub(last, first), -1),
        )
    )
    faults = ops.ge(farthest, len(x)), ops.gt(longest, nse), ops.ne(begin, 0), ops.gt(end, nse)

    def multiply_in(dtype: Any) -> Array:
        operands = ops.convert(data, dtype), starts, columns, ops.convert(ops.reshape(x, (len(x), _width(x))), dtype)
        call = syntax.custom_call(kernels.SPARSE_PRODUCT, "{}", [[0], [0], [0], [1, 0]], [[1, 0]], (), False)
        (out,) = ops.stablehlo("custom_call", operands, [ShapedArray((height, _width(x)), dtype)], **call)
        return ops.reshape(out, (height, *x.shape[1:]))

    return lax.cond(
        functools.reduce(ops.or_, faults),
        lambda: _in_blocks(data, owners(starts, nse), ops.as_positions(columns, len(x), wraps=wraps), x, height),
        lambda: _accurately(multiply_in, x.dtype, longest),
    )


def _compressed(data: Array, rows: Array, columns: Array, height: int) -> tuple[Array, Array, Array]:
    """Returns the data, the rows' starts and the columns of entries that each name their row."""
    rows, nse = masked(rows, inside([rows], [height]), height), len(rows)
    is_sorted = ops.reduce_and(ops.le(ops.slice_axis(rows, 0, nse - 1), ops.slice_axis(rows, 1, nse)), [0])

    def as_given() -> tuple[Array, Array, Array]:
        if nse >= _LONG_ROW * height:
            return data, ops.searchsorted(rows, counting([height + 1]), False), columns
        return data, tally(ops.add(rows, 1), height + 1), columns

    def in_order() -> tuple[Array, Array, Array]:
        starts, (values, sources) = moved_to_bins(rows, height + 1, [data, columns])
        return values, starts, sources

    return lax.cond(is_sorted, as_given, in_order)


def _in_32_bits(places: Array, size: int) -> Array:
    """What is out of range stays so."""
    return (
        places if places.dtype == dtypes.int32 else ops.convert(ops.min(ops.max(places, -size - 1), size), dtypes.int32)
    )


def _product(
    data: Array, rows: Array, columns: Array, x: Array, *, height: int, compressed: bool, has_kernel: bool
) -> Array:
    rows, columns = _in_32_bits(rows, len(data) if compressed else height), _in_32_bits(columns, len(x))
    if has_kernel and _width(x) >= _WIDE:
        data, rows, columns = (data, rows, columns) if compressed else _compressed(data, rows, columns, height)
        return _by_eigen(data, rows, columns, x, wraps=compressed)
    columns = ops.as_positions(columns, len(x), wraps=compressed)
    if _width(x) >= _WIDE:
        return _in_blocks(data, owners(rows, len(data)) if compressed else rows, columns, x, height)
    terms = _terms(data, columns, x)
    return _in_groups(terms, rows) if compressed else _in_lanes(terms, rows, height)


@cpu.FASTER_FORMS.rule(sparse_product_p)
def add_up_rows_in_groups(node: Node) -> Callable | None:
    data, _, _, x = node.avals
    sizes = data.size, x.shape[0], node.params["height"]
    if node.scope.is_partitioned or x.kind == "b" or not is_static(*sizes, x.size):
        return None
    if data.size * _width(x) < _FEWEST_TERMS or min(sizes) <= 1 or max(sizes) >= 2**30:
        return None
    # Eigen finds its way with the indices' 32 bits.
    if has_kernel := x.kind in dtypes.INEXACT and not node.target.is_portable and max(x.size, node.out.size) < 2**31:
        kernels.prepare(kernels.SPARSE_PRODUCT)
    return functools.partial(_product, **node.params, has_kernel=has_kernel)
