"""Reading parts of a `BCOO`."""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, without
from mini_jax._ops import windows
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import (
    Entries,
    assemble,
    entries_of,
    inside,
    keeps_known_patterns,
    no_entries,
    rearranges,
    result_type,
    select_entries,
    split_shape,
    take,
    unravel,
)
from mini_jax.experimental.sparse._layout import denser, sparser
from mini_jax.experimental.sparse._matching import Matches, Side, match, pairs, room_for
from mini_jax.experimental.sparse._ordering import is_unique, merged, most_entries
from mini_jax.experimental.sparse._shapes import (
    bcoo_broadcast_in_dim,
    bcoo_rev,
    bcoo_squeeze,
)


def _cut(x: Array, starts: Sequence[Array], sizes: Sequence[int], strides: Sequence[int]) -> Array:
    reaches = [max((size - 1) * stride + 1, 0) for size, stride in zip(sizes, strides)]
    return ops.slice(ops.dynamic_slice(x, starts, reaches), [0] * x.ndim, reaches, strides)


@rearranges
def _window(mat: BCOO, starts: Sequence[Array], *, sizes: Shape, strides: Shape) -> BCOO:
    """Returns so many elements along each axis, from starts of one dtype that leave room for them."""
    (data, columns, stored), first, last = entries_of(mat), mat.n_batch, mat.n_batch + mat.n_sparse
    spans = list(zip(starts, sizes, strides))
    whole = ops.scalar(0, starts[0].dtype if starts else dtypes.int32), mat.nse, 1
    data = _cut(data, *zip(*spans[:first], whole, *spans[last:]))
    shared = [
        (whole[0], 1, 1) if own != size else span for span, own, size in zip(spans[:first], stored.shape, mat.shape)
    ]
    stored, *columns = [_cut(x, *zip(*shared, whole)) for x in (stored, *columns)]
    for i, (start, _, stride) in enumerate(spans[first:last]):
        offsets = ops.sub(columns[i], ops.convert(start, columns[i].dtype))
        stored, columns[i] = ops.and_(stored, ops.eq(ops.rem(offsets, stride), 0)), ops.div(offsets, stride)
    entries = Entries(data, columns, inside(columns, sizes[first:last], stored))
    part = assemble(entries, sizes[first:last], mat.indices.dtype, False, mat.unique_indices)
    return part if most_entries(part) == part.nse else merged(part, most_entries(part))


@keeps_known_patterns
def bcoo_slice(
    mat: BCOO, *, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int] | None = None
) -> BCOO:
    """`lax.slice`."""
    sizes = result_type(lambda x: lax.slice(x, start_indices, limit_indices, strides), mat).shape
    starts = [ops.scalar(int(start), ops.index_dtype(*mat.shape)) for start in start_indices]
    steps = [1] * mat.ndim if strides is None else strides
    return _window(mat, starts, sizes=sizes, strides=tuple([int(x) if n > 1 else 1 for x, n in zip(steps, sizes)]))


def _clamped(start: Any, dim: int, reach: int, dtype: Any, wraps: bool = True) -> Array:
    """Returns the nearest start from which `reach` elements lie inside the axis."""
    start = ops.as_positions(start, dim, wraps=wraps)
    return ops.convert(ops.min(ops.max(start, 0), dim - reach), dtype)


@keeps_known_patterns
def dynamic_slice(mat: BCOO, starts: Sequence[Any], sizes: Shape, wraps: bool) -> BCOO:
    dtype = ops.index_dtype(*mat.shape)
    corner = [_clamped(*span, dtype, wraps) for span in zip(starts, mat.shape, sizes)]
    return _window(mat, corner, sizes=sizes, strides=(1,) * mat.ndim)


def bcoo_dynamic_slice(mat: BCOO, start_indices: Sequence[Any], slice_sizes: Sequence[int]) -> BCOO:
    """`lax.dynamic_slice`: a negative start counts from the end, and a window that would stick out is moved inside."""
    starts = list(map(jnp.asarray, start_indices))
    sizes = result_type(lambda x, *at: lax.dynamic_slice(x, at, slice_sizes), mat, *starts).shape
    return dynamic_slice(mat, starts, sizes, wraps=True)


def _corners(shape: Shape, table: Array, numbers: Any, sizes: Shape, clips: bool) -> tuple[list[Array], Array]:
    """Returns where each of a gather's windows starts along each axis, and which windows are read."""
    rows, count = table.shape[:-1], math.prod(table.shape[:-1])
    nearest = windows.clipped(table, shape, numbers, sizes)
    is_inside = ops.reduce_and(ops.eq(windows.as_wide_indices(table, shape), nearest), [len(rows)])
    given = dict(zip(numbers.start_index_map, ops.unstack(nearest, len(rows))))
    for axis, row in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims):
        given[axis] = ops.iota(nearest.dtype, rows, row)
    corners = [ops.reshape(given.get(axis, ops.full(rows, 0, nearest.dtype)), [count]) for axis in range(len(shape))]
    corners = [ops.convert(corner, ops.index_dtype(size)) for corner, size in zip(corners, shape)]
    return corners, ops.reshape(ops.or_(is_inside, clips), [count])


@rearranges
def _gathered(
    mat: BCOO, corners: Sequence[Array], matches: Matches, *, count: int, rows: Shape, numbers: Any, sizes: Shape
) -> BCOO:
    which, places = pairs(matches, count)
    data, columns, stored = select_entries(entries_of(mat), places)
    offsets = [ops.sub(ops.convert(column, at.dtype), take(at, which)) for column, at in zip(columns, corners)]
    columns = unravel(which, rows)
    for position, axis in zip(numbers.offset_dims, windows.spanned_axes(mat.ndim, numbers)):
        columns.insert(position, offsets[axis])
    entries = Entries(data, columns, inside(offsets, sizes, stored))
    return assemble(entries, windows.windows_shape(rows, numbers, sizes), mat.indices.dtype, False, is_unique(mat))


@rearranges
def _gathered_lists(mat: BCOO, corners: Sequence[Array], *, rows: Shape) -> BCOO:
    """Returns `mat[*corners]`, for leading batch axes."""
    batch, index = split_shape(mat)[0], tuple([ops.reshape(corner, rows) for corner in corners])
    return tree.map(lambda x: ops.broadcast_to(x, batch + x.shape[len(batch) :]).at[index].get(mode="clip"), mat)


@keeps_known_patterns
def gather(mat: BCOO, table: Array, numbers: Any, sizes: Shape, clips: bool, is_apart: bool) -> BCOO:
    """Returns a gather's windows. One that sticks out is moved inside if it `clips`, and is otherwise zero.

    The windows form a batch if they come first, and each can have room for all the entries at little cost.
    """
    rows, shape = table.shape[:-1], windows.windows_shape(table.shape[:-1], numbers, sizes)
    if 0 in shape:
        return no_entries(shape, mat.dtype, mat.indices.dtype)
    corners, is_read = _corners(mat.shape, table, numbers, sizes, clips)
    lead = tuple(range(len(numbers.collapsed_slice_dims)))
    is_by_list = numbers.collapsed_slice_dims == lead and 0 < len(lead) <= mat.n_batch and not numbers[3]
    is_in_front = numbers.offset_dims == tuple(range(len(rows), len(shape)))
    if clips and is_by_list and is_in_front and sizes[len(lead) :] == mat.shape[len(lead) :]:
        return _gathered_lists(mat, corners[: len(lead)], rows=rows)
    mat, picked = sparser(mat), [axis for axis, size in enumerate(sizes) if size == 1]
    _, columns, stored = entries_of(mat)
    sides = [Side([each[axis] for axis in picked], flags) for each, flags in ((corners, is_read), (columns, stored))]
    matches = match(sides[0], sides[1], [mat.shape[axis] for axis in picked])
    each = math.prod(sizes) if is_unique(mat) else mat.nse
    is_exact = all(size in (1, dim) for size, dim in zip(sizes, mat.shape))  # Whether every match lies in its window.
    bound = is_read.size * (min(each, mat.nse) if is_exact else mat.nse)
    advice = "Under jit they cannot be counted. Index a batch axis instead (see update_layout), or outside jit."
    matches, count = room_for(matches, min(bound, mat.nse) if is_apart and is_exact else bound, "Indexing", advice)
    found = _gathered(mat, corners, matches, count=count, rows=rows, numbers=numbers, sizes=sizes)
    if is_in_front and rows and is_read.size * (nse := min(mat.nse, math.prod(sizes))) <= matches.allowance:
        return denser(found, len(rows), 0, nse)
    return found


@keeps_known_patterns
def getitem(mat: BCOO, index: Any) -> BCOO:
    """Returns `mat[index]`. Slices and integers are applied first, so that no table of positions spells them out."""
    parsed = ops.parse_index(mat.shape, index)
    (spans, picked, picked_at, shape, *_), starts = parsed.layout, parsed.starts
    if parsed.outside is not None:
        axis, position = parsed.outside
        raise IndexError(f"The index {position} is out of bounds for axis {axis} of {mat!r}.")
    if 0 in shape:
        return no_entries(shape, mat.dtype, mat.indices.dtype)
    arrays = {axis: start for axis, start in enumerate(starts) if isinstance(start, Array) and start.ndim}
    sizes = tuple([span.size if span else mat.shape[axis] if axis in arrays else 1 for axis, span in enumerate(spans)])
    steps = [span.step if span else 1 for span in spans]
    if sizes != mat.shape:
        corner = []
        for axis, (start, dim, size, step) in enumerate(zip(starts, mat.shape, sizes, steps)):
            start, reach = 0 if start is None or axis in arrays else start, (size - 1) * abs(step)
            corner.append(_clamped(start - reach if step < 0 else start, dim, reach + 1, ops.index_dtype(*mat.shape)))
        mat = _window(mat, corner, sizes=sizes, strides=tuple(map(abs, steps)))
    if min(steps, default=1) < 0:
        mat = bcoo_rev(mat, [axis for axis, step in enumerate(steps) if step < 0])
    single = [axis for axis, span in enumerate(spans) if not span and axis not in arrays]
    mat = bcoo_squeeze(mat, dimensions=single) if single else mat
    if arrays:
        axes = tuple(map(without(range(len(spans)), single).index, arrays))
        columns = [ops.as_positions(x, mat.shape[axis]) for x, axis in zip(arrays.values(), axes)]
        dtype = ops.index_dtype(starts=columns)
        table = ops.stack([ops.broadcast_to(ops.convert(x, dtype), picked) for x in columns], len(picked))
        offsets = without(range(mat.ndim - len(axes) + len(picked)), range(picked_at, picked_at + len(picked)))
        window = tuple([1 if axis in axes else size for axis, size in enumerate(mat.shape)])
        mat = gather(mat, table, ops.GatherDimensionNumbers(offsets, axes, axes), window, True, False)
    return mat if mat.shape == shape else _with_new_axes(mat, shape)


def _with_new_axes(mat: BCOO, shape: Shape) -> BCOO:
    """Returns the array in a shape that has more axes of size 1, each as early as it can be."""
    places: list[int] = []
    free = len(shape)
    for size in reversed(mat.shape):
        free = max(axis for axis in range(free) if shape[axis] == size)
        places.insert(0, free)
    return bcoo_broadcast_in_dim(mat, shape=shape, broadcast_dimensions=tuple(places))
