"""Reading and writing the elements that a parsed index names."""

import itertools
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, is_static, max_dim, without
from mini_jax._ops.index_parsing import Layout, Span
from mini_jax._ops.windows import GatherDimensionNumbers, Mode, ScatterDimensionNumbers, windows_shape

__all__ = ["as_positions", "index_table", "read_index", "wrapped_positions", "write_index"]


def as_positions(index: Any, dim: Any, dtype: Any = None, wraps: bool = True) -> Array:
    """Returns integers as positions along an axis of size `dim`, in an index dtype. What is outside stays so."""
    if not isinstance(index, Array):
        return ops.scalar(index + dim if wraps and index < 0 else index, dtype or ops.index_dtype(dim))
    dtype = dtype or ops.index_dtype(dim, starts=[index])
    if index.aval.kind != "u":
        wraps, index = wraps and index.aval.kind == "i", ops.convert(index, dtype)
        return ops.select(ops.lt(index, 0), ops.add(index, dim), index) if wraps else index
    overflows = dtypes.extreme(index.dtype, True) > dtypes.extreme(dtype, True)
    return ops.convert(ops.min(index, dim) if overflows else index, dtype)


def wrapped_positions(index: Array, dim: Any, dtype: Any = None) -> Array:
    """Returns integers modulo `dim`, in a signed dtype."""
    dtype = dtype or ops.index_dtype(dim, starts=[index])
    if dtypes.bits(index.dtype) < dtypes.bits(dtype):
        index = ops.convert(index, dtype)
    return as_positions(ops.rem(index, dim), dim, dtype)


def _positions(shape: Shape, layout: Layout, starts: Sequence[Any]) -> list[Array]:
    dtype, wraps = ops.index_dtype(*shape, starts=starts), layout.wraps and not layout.known
    return [
        as_positions(0 if start is None else start, dim, dtype, wraps and not (span and span.known))
        for start, dim, span in zip(starts, shape, layout.spans)
    ]


def _read_window(x: Array, layout: Layout, starts: Sequence[Any]) -> Array:
    """Reads by slicing, for an index without arrays."""
    spans = [span or Span(1) for span in layout.spans]
    cuts = [(dim, *span[:2]) for dim, span, start in zip(x.shape, spans, starts) if start is not None]
    if not is_static(*itertools.chain(*cuts), *starts):
        table, numbers, sizes = index_table(x.shape, layout, starts)  # A slice's bounds could not all be proved.
        if any(room := [int(max_dim(dim, size) != dim and size == 1) for dim, size in zip(x.shape, sizes)]):
            x = ops.pad(x, ops.zeros(x.aval.update(())), [(0, extra, 0) for extra in room])  # The axis may be empty.
        return ops.reshape(ops.gather(x, table, numbers, sizes, unique=True), layout.shape)
    reaches = [(span.size - 1) * abs(span.step) for span in spans]
    backwards = [axis for axis, span in enumerate(spans) if span.step < 0]
    if layout.known and not any(isinstance(start, Array) for start in starts):
        lows = [(start or 0) - reach * (span.step < 0) for start, reach, span in zip(starts, reaches, spans)]
    else:
        corner = _positions(x.shape, layout, starts)
        corner = [ops.sub(start, reaches[axis]) if axis in backwards else start for axis, start in enumerate(corner)]
        x, lows = ops.dynamic_slice(x, corner, [reach + 1 for reach in reaches]), [0] * x.ndim
    x = ops.slice(x, lows, [low + reach + 1 for low, reach in zip(lows, reaches)], [abs(span.step) for span in spans])
    return ops.reshape(ops.rev(x, backwards), layout.shape)


def index_table(shape: Shape, layout: Layout, starts: Sequence[Any]) -> tuple[Array, GatherDimensionNumbers, Shape]:
    """Returns an index as gather's table of starts, dimension numbers and window sizes.

    The windows together hold the result's elements in order. Unit steps are window axes; other steps become rows.
    """
    spans, positions = layout.spans, _positions(shape, layout, starts)
    dtype = ops.index_dtype(*shape, starts=starts)
    # For each axis of the result: the operand's axis that it spans (None if it is picked), and its size.
    sources: list[tuple[int | None, Any]] = [(axis, span.size) for axis, span in enumerate(spans) if span]
    sources[layout.picked_at : layout.picked_at] = [(None, size) for size in layout.picked]
    unit = [axis for axis, span in enumerate(spans) if span and span.step == 1]
    window = tuple([i for i, (axis, _) in enumerate(sources) if axis in unit])
    row_sources = [axis for axis, _ in without(sources, window)]
    rows = tuple([size for _, size in without(sources, window)])
    picked_rows = [i for i, axis in enumerate(row_sources) if axis is None]
    indexed, columns = tuple([axis for axis, start in enumerate(starts) if start is not None]), []
    for axis in indexed:
        span, column = spans[axis], positions[axis]
        if span and span.step != 1:
            column = ops.add(column, ops.mul(ops.iota(dtype, (*rows, 1), row_sources.index(axis)), span.step))
        else:
            column = ops.broadcast_in_dim(column, (*rows, 1), picked_rows[len(picked_rows) - column.ndim :])
        columns.append(column)
    table = ops.concatenate(columns, len(rows)) if columns else ops.full((*rows, 0), 0, dtype)
    sizes = tuple([span.size if span and axis in unit else 1 for axis, span in enumerate(spans)])
    return table, GatherDimensionNumbers(window, without(range(len(shape)), unit), indexed), sizes


def _is_ordered(layout: Layout, promised: bool) -> bool:
    """A promise about one array holds for the table only if that array is all that varies in it."""
    return promised and all(span is None or span.step == 1 for span in layout.spans)


def read_index(
    x: Array,
    layout: Layout,
    starts: Sequence[Any],
    mode: Mode = Mode.PROMISE_IN_BOUNDS,
    fill: Any = None,
    unique: bool = False,
    ordered: bool = False,
) -> Array:
    """Returns `x[index]`. Any integer among the starts may have been replaced by an array that holds it."""
    if 0 in layout.shape:
        return ops.reshape(ops.slice_axis(ops.reshape(x, [x.size]), 0, 0), layout.shape)
    if x.size == 0:
        if mode is not Mode.FILL_OR_DROP:
            raise IndexError(f"Every index is out of bounds for {x.aval}, which is empty.")
        return ops.broadcast_to(ops.as_fill(fill, x.aval), layout.shape)
    if layout.known or (not layout.picked and layout.unique and mode in (Mode.CLIP, Mode.PROMISE_IN_BOUNDS)):
        return _read_window(x, layout, starts)
    table, numbers, sizes = index_table(x.shape, layout, starts)
    unique, ordered = unique or layout.unique, _is_ordered(layout, ordered)
    found = ops.gather(x, table, numbers, sizes, mode=mode, fill=fill, unique=unique, ordered=ordered)
    return ops.reshape(found, layout.shape)


def write_index(
    x: Array,
    layout: Layout,
    starts: Sequence[Any],
    values: Array,
    scatter: Any,
    mode: Mode = Mode.FILL_OR_DROP,
    unique: bool = False,
    ordered: bool = False,
) -> Array:
    """Returns `x` with `values`, which broadcast to `x[index]`, put there by one of the scatter operations."""
    if 0 in layout.shape or x.size == 0:
        return x
    values = ops.broadcast_to(values, layout.shape)
    clamped = mode is Mode.CLIP and not layout.picked and layout.unique
    if (layout.known or clamped) and all(span is None or span.step == 1 for span in layout.spans):
        values = ops.reshape(values, [span.size if span else 1 for span in layout.spans])
        corner = _positions(x.shape, layout, starts)
        if scatter is not ops.scatter:
            values = scatter.combine(ops.dynamic_slice(x, corner, values.shape), values)
        return ops.dynamic_update_slice(x, values, corner)
    table, numbers, sizes = index_table(x.shape, layout, starts)
    values = ops.reshape(values, windows_shape(table.shape[:-1], numbers, sizes))
    unique, ordered = unique or layout.unique, _is_ordered(layout, ordered)
    return scatter(x, table, values, ScatterDimensionNumbers(*numbers), mode=mode, unique=unique, ordered=ordered)
