"""Padding the operations on windows: dynamic slices, gathers, scatters, convolutions and pooling."""

import functools
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax._core.types import Shape, inserted, max_dim, without
from mini_jax._ops import pooling, windows
from mini_jax._ops.convolution import Convolution, in_order
from mini_jax._ops.sizes.rooms import resized
from mini_jax._ops.sliding import Window, dilated
from mini_jax._passes.padding.interpreter import Padded, Padding, as_it_is, by_expansion, refusal, rule
from mini_jax._passes.padding.movement import with_edges
from mini_jax._passes.padding.reductions import identity_of


def _is_partial(padding: Padding, size: Any, dim: Any) -> bool:
    """Whether a window's padding may lie over an operand's elements."""
    return padding.varies(size) and size != dim


def _with_margin(padding: Padding, x: Padded, sizes: Shape) -> Array:
    """Returns the operand with so much room that XLA need not move a padded window back, wherever it starts."""
    rooms = zip(x.array.shape, padding.room(sizes), sizes, x.shape)
    return resized(
        x.array,
        tuple([own + room if _is_partial(padding, n, dim) else max_dim(own, room) for own, room, n, dim in rooms]),
    )


def _corner(padding: Padding, shape: Shape, sizes: Shape, starts: Sequence[Padded]) -> list[Array]:
    dtype, corner = ops.index_dtype(starts=[x.array for x in starts]), []
    for dim, size, start in zip(shape, sizes, starts):
        position = ops.as_positions(start.array, 2**31 - 1, dtype, wraps=False)
        if padding.varies([dim, size]):
            position = ops.min(position, ops.convert(padding.value(dim - size), dtype))
        corner.append(ops.scalar(0, dtype) if dim == size else position)
    return corner


@rule(ops.dynamic_slice_p)
def _dynamic_slice(padding: Padding, eqn: JaxprEqn, x: Padded, *starts: Padded) -> Array:
    sizes = eqn.params["slice_sizes"]
    corner = _corner(padding, x.shape, sizes, starts)
    return ops.dynamic_slice(_with_margin(padding, x, sizes), corner, padding.room(sizes))


@rule(ops.dynamic_update_slice_p)
def _dynamic_update(padding: Padding, eqn: JaxprEqn, x: Padded, update: Padded, *starts: Padded) -> Array:
    whole, corner = _with_margin(padding, x, update.shape), _corner(padding, x.shape, update.shape, starts)
    partial = [axis for axis, sizes in enumerate(zip(update.shape, x.shape)) if _is_partial(padding, *sizes)]
    new = update.array
    if (valid := padding.valid(update.shape, partial)) is not None:
        new = ops.select(valid, new, ops.dynamic_slice(whole, corner, new.shape))
    return ops.dynamic_update_slice(whole, new, corner)


def _true_starts(padding: Padding, table: Array, shape: Shape, sizes: Shape, numbers: Any, clips: bool) -> Array:
    """Returns starts that mean in the padded operand what these do in the true one. -1 stands for outside."""
    ends = [shape[axis] - sizes[axis] for axis in numbers[2]]
    if not padding.varies(ends) and not padding.varies([shape[axis] for axis in numbers[2]]):
        return table
    table = ops.as_positions(table, 2**31 - 1, wraps=False)
    last = ops.convert(ops.stack(list(map(padding.value, ends))), table.dtype)
    return ops.min(table, last) if clips else ops.select(ops.le(table, last), table, -1)


def _without_promises(params: dict[str, Any]) -> dict[str, Any]:
    return params | {"unique_indices": False, "indices_are_sorted": False}


@rule(ops.gather_p)
def _gather(padding: Padding, eqn: JaxprEqn, x: Padded, table: Padded) -> Array:
    params, numbers, sizes = eqn.params, eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    starts = _true_starts(padding, table.array, x.shape, sizes, numbers, params["mode"] is not ops.Mode.FILL_OR_DROP)
    operand = _with_margin(padding, x, sizes)
    result = ops.gather_p.bind(operand, starts, **_without_promises(params) | {"slice_sizes": padding.room(sizes)})
    if padding.careful and params["mode"] is ops.Mode.PROMISE_IN_BOUNDS and starts is not table.array:
        if result.aval.kind in dtypes.INEXACT:  # A read that was clipped has no gradient.
            kept = ops.reduce_and(ops.eq(starts, ops.convert(table.array, starts.dtype)), [starts.ndim - 1])
            kept = ops.broadcast_in_dim(kept, result.shape, without(range(result.ndim), numbers[0]))
            return ops.select(kept, result, ops.stop_gradient(result))
    return result


def _window_as_rows(x: Array, table: Array, updates: Array, *, primitive: Any, position: int, **params: Any) -> Array:
    """Scatters with one axis of the windows turned into an axis of the table. The starts are inside, or dropped."""
    window, collapsed, indexed, x_batch, table_batch = numbers = params["dimension_numbers"]
    sizes = windows.window_sizes(x.shape, updates.shape, numbers)
    axis, row = windows.spanned_axes(x.ndim, numbers)[window.index(position)], position - window.index(position)
    nearest, shape = windows.clipped(table, x.shape, numbers, sizes), inserted(table.shape[:-1], row, sizes[axis])
    kept = ops.reduce_and(ops.eq(nearest, ops.convert(table, nearest.dtype)), [table.ndim - 1])
    others = without(range(len(shape)), [row])
    starts = [ops.broadcast_in_dim(column, shape, others) for column in ops.unstack(nearest, table.ndim - 1)]
    columns = dict(zip(indexed, starts))
    columns[axis] = ops.add(columns.get(axis, 0), ops.iota(nearest.dtype, shape, row))
    if params["mode"] is not ops.Mode.CLIP:
        columns[axis] = ops.select(ops.broadcast_in_dim(kept, shape, others), columns[axis], -1)
    numbers = ops.ScatterDimensionNumbers(
        tuple([dim for dim in window if dim != position]),
        tuple(sorted([*collapsed, axis])),
        tuple(columns),
        x_batch,
        tuple([dim + (dim >= row) for dim in table_batch]),
    )
    return primitive(x, ops.stack(list(columns.values()), len(shape)), updates, numbers)


@rule(ops.Scatter)
def _scatter(padding: Padding, eqn: JaxprEqn, x: Padded, table: Padded, updates: Padded) -> Any:
    params, numbers = eqn.params, eqn.params["dimension_numbers"]
    sizes, spanned = windows.window_sizes(x.shape, updates.shape, numbers), windows.spanned_axes(len(x.shape), numbers)
    partial = [dim for dim, axis in zip(numbers[0], spanned) if _is_partial(padding, sizes[axis], x.shape[axis])]
    adds = eqn.primitive in (ops.scatter_add, ops.scatter_sub)
    if partial and not adds:
        by_rows = functools.partial(_window_as_rows, primitive=eqn.primitive, position=partial[0], **params)
        return padding.call(by_rows, [x, table, updates])
    starts, clips = table.array, params["mode"] is ops.Mode.CLIP
    valid = padding.valid(table.shape, without(range(starts.ndim - 1), numbers.scatter_indices_batching_dims))
    if valid is not None and not numbers[2]:
        raise refusal(eqn, " if its windows have no starts")
    operand = _with_margin(padding, x, sizes)
    starts = _true_starts(padding, starts, x.shape, sizes, numbers, clips)
    if clips:
        starts = windows.clipped(starts, operand.shape, numbers, padding.room(sizes))
    if valid is not None:
        starts = ops.select(valid, ops.as_positions(starts, 2**31 - 1, wraps=False), -1)
    params = _without_promises(params) | {"mode": ops.Mode.FILL_OR_DROP}
    return eqn.primitive.bind(operand, starts, padding.masked(updates, partial), **params)


def _sliding(padding: Padding, x: Padded, fill: Any, window: Window, axes: Sequence[int]) -> tuple[Array, Window]:
    """Returns an array and a window with fixed edges, which give the padded results of sliding along some axes."""
    counts = padding.room(window.out_shape(in_order(x.shape, axes)))
    fixed = window._replace(window_dimensions=padding.room(window.window_dimensions))
    needs = [
        dilated(count, stride) + span - 1 for count, stride, span in zip(counts, fixed.window_strides, fixed.spans)
    ]
    if padding.varies([low for low, _ in window.padding]):
        config, rooms = [(0, 0, 0)] * len(x.shape), list(x.array.shape)
        for axis, edges, need in zip(axes, window.pad_config, needs):
            config[axis], rooms[axis] = edges, need
        fill = ops.zeros(x.array.aval.update(())) if fill is None else fill
        plain = fixed._replace(padding=((0, 0),) * len(axes), base_dilation=(1,) * len(axes))
        return with_edges(padding, x, fill, config, tuple(rooms)), plain
    lengths = map(dilated, in_order(x.array.shape, axes), window.base_dilation)
    edges = tuple([(low, need - low - length) for (low, _), need, length in zip(window.padding, needs, lengths)])
    return padding.masked(x, axes, fill), fixed._replace(padding=edges)


@rule(ops.conv_general_dilated_p)
def _convolution(padding: Padding, eqn: JaxprEqn, x: Padded, kernel: Padded) -> Array:
    conv = Convolution(**eqn.params)
    lhs, rhs, _ = conv.dimension_numbers
    grouped = [x.shape[lhs[1]] if conv.feature_group_count != 1 else x.shape[lhs[0]], kernel.shape[rhs[0]]]
    if conv.groups != 1 and padding.varies([conv.groups, grouped]):
        raise refusal(eqn, " along its groups")
    x = Padded(padding.masked(x, [lhs[1]]), x.shape)
    array, window = _sliding(padding, x, None, conv.window(kernel.shape), lhs[2:])
    groups = conv.feature_group_count, conv.batch_group_count
    return conv.with_window(window, conv.dimension_numbers, groups)(array, padding.masked(kernel, rhs[1:]))


def sliding_over_all(padding: Padding, eqn: JaxprEqn, x: Padded, fill: Any) -> tuple[Array, dict[str, Any]]:
    """Returns the operand and the parameters of a padded pooling."""
    window = Window(**{name: eqn.params[name] for name in Window._fields})
    if padding.varies(window.window_dimensions):
        raise refusal(eqn, " if the size of its window varies")
    array, fixed = _sliding(padding, x, fill, window, range(len(x.shape)))
    return array, eqn.params | fixed._asdict()


@rule(pooling.Pool)
def _pool(padding: Padding, eqn: JaxprEqn, x: Padded) -> Array:
    array, params = sliding_over_all(padding, eqn, x, identity_of(eqn.primitive.reduction, x.array.dtype))  # type: ignore[attr-defined]
    return eqn.primitive.bind(array, **params)


def _slides_along_padding(padding: Padding, eqn: JaxprEqn, shape: Shape) -> bool:
    fields = zip(*[eqn.params[name] for name in Window._fields])
    return any(padding.varies([size, own]) and own != (1, 1, (0, 0), 1, 1) for size, own in zip(shape, fields))


@rule(pooling.select_and_gather_p, pooling.select_and_scatter_p)
def _through_winners(padding: Padding, eqn: JaxprEqn, values: Padded, x: Padded) -> Any:
    if not _slides_along_padding(padding, eqn, x.shape):
        return as_it_is(padding, eqn, values, x)
    if padding.varies(eqn.params["window_dimensions"]):
        raise refusal(eqn, " if the size of its window varies")
    if eqn.primitive is pooling.select_and_gather_p:
        return by_expansion(padding, eqn, values, x)
    return padding.call(functools.partial(pooling.scatter_by_patches, **eqn.params), [values, x])
