"""Rearranging the axes of a `BCOO`, summing over them, and joining arrays along one."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, broadcast_shapes, canonicalize_axes, canonicalize_axis, replaced, without
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import (
    Entries,
    assemble,
    entries_of,
    no_entries,
    ravel,
    rearranges,
    result_type,
    split_shape,
    unravel,
)
from mini_jax.experimental.sparse._layout import in_one_layout, sparser
from mini_jax.experimental.sparse._ordering import is_unique, without_duplicates


def refuse_sharding(sharding: Any, caller: str) -> None:
    if sharding is not None:
        raise NotImplementedError(f"{caller} cannot give a sparse result a sharding. Place its buffers instead.")


def data_axes(mat: BCOO, axes: Sequence[int]) -> list[int]:
    """Returns the axes of the data for the batch and dense ones among `axes`."""
    first, last = mat.n_batch, mat.n_batch + mat.n_sparse
    return [axis if axis < first else axis - mat.n_sparse + 1 for axis in axes if not first <= axis < last]


@rearranges
def bcoo_transpose(mat: BCOO, *, permutation: Sequence[int]) -> BCOO:
    """Returns the array with its axes in another order. Batch and dense axes that leave their part become sparse."""
    order = canonicalize_axes(permutation, mat.ndim, "transpose")
    if len(order) != mat.ndim:
        raise TypeError(f"transpose: {order} must name each of the {mat.ndim} axes.")
    cuts = [cut for cut in range(mat.ndim + 1) if max(order[:cut], default=-1) < cut]
    first, last = max(c for c in cuts if c <= mat.n_batch), min(c for c in cuts if c >= mat.ndim - mat.n_dense)
    mat = sparser(mat, first, mat.ndim - last)
    data, columns, stored = entries_of(mat)
    lists, middle = (*order[:first], first), order[first:last]
    entries = Entries(
        ops.transpose(data, (*lists, *data_axes(mat, order[last:]))),
        [ops.transpose(columns[axis - first], lists) for axis in middle],
        ops.transpose(stored, lists),
    )
    is_sorted = mat.indices_sorted and list(middle) == sorted(middle)
    return assemble(entries, [mat.shape[axis] for axis in middle], mat.indices.dtype, is_sorted, mat.unique_indices)


def _regrouped(columns: Sequence[Array], old: Shape, new: Shape, stored: Array) -> list[Array]:
    """Returns positions in another shape. Only axes that merge or split are numbered together, lest that overflow."""
    if not old or not new:
        return [ops.full(stored.shape, 0, dtypes.int32)] * len(new)
    pairs = itertools.product(range(1, len(old) + 1), range(1, len(new) + 1))
    i, j = next(((i, j) for i, j in pairs if math.prod(old[:i]) == math.prod(new[:j])), (len(old), len(new)))
    return unravel(ravel(columns[:i], old[:i], stored), new[:j]) + _regrouped(columns[i:], old[i:], new[j:], stored)


def _reshaped(mat: BCOO, shape: Shape, n_batch: int, n_dense: int) -> BCOO:
    """Reshapes the batch, the sparse and the dense axes, each among themselves."""
    (batch, old, _), (data, columns, stored) = split_shape(mat), entries_of(mat)
    lists, sizes = (*shape[:n_batch], mat.nse), shape[n_batch : len(shape) - n_dense]

    def listed(x: Array) -> Array:
        if x.size == mat.nse:  # It stays shared.
            return ops.reshape(x, (*[1] * n_batch, mat.nse))
        return ops.reshape(ops.broadcast_to(x, (*batch, mat.nse)), lists)

    columns, data = _regrouped(columns, old, sizes, stored), ops.reshape(data, lists + shape[len(shape) - n_dense :])
    entries = Entries(data, list(map(listed, columns)), listed(stored))
    return assemble(entries, sizes, mat.indices.dtype, mat.indices_sorted, is_unique(mat))


@rearranges
def bcoo_reshape(
    mat: BCOO, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None = None, sharding: Any = None
) -> BCOO:
    """`lax.reshape`. Batch and dense axes that merge with sparse ones become sparse."""
    refuse_sharding(sharding, "reshape")
    mat = mat if dimensions is None else bcoo_transpose(mat, permutation=dimensions)
    shape = result_type(lambda x: lax.reshape(x, new_sizes), mat).shape
    if not mat.size:
        return no_entries(shape, mat.dtype, mat.indices.dtype)
    new_cuts = {math.prod(shape[:cut]): cut for cut in range(len(shape) + 1)}
    cuts = {cut: new_cuts[size] for cut in range(mat.ndim + 1) if (size := math.prod(mat.shape[:cut])) in new_cuts}
    first, last = max(c for c in cuts if c <= mat.n_batch), min(c for c in cuts if c >= mat.ndim - mat.n_dense)
    return _reshaped(sparser(mat, first, mat.ndim - last), shape, cuts[first], len(shape) - cuts[last])


@rearranges
def bcoo_squeeze(arr: BCOO, *, dimensions: Sequence[int]) -> BCOO:
    """Returns the array without some axes of size 1."""
    axes = canonicalize_axes(dimensions, arr.ndim, "squeeze")
    shape = result_type(lambda x: lax.squeeze(x, axes), arr).shape
    kept = without(range(arr.ndim), axes)
    return _reshaped(arr, shape, sum(a < arr.n_batch for a in kept), sum(a >= arr.ndim - arr.n_dense for a in kept))


def _repeated(mat: BCOO, shape: Shape) -> BCOO:
    """Broadcasts to a shape of the same rank. Along a sparse axis that takes a copy of each entry."""
    (data, columns, stored), old, axis = entries_of(mat), split_shape(mat)[1], mat.n_batch
    sizes = shape[axis : axis + mat.n_sparse]
    grown = [size if size != before else 1 for size, before in zip(sizes, old)]
    if (copies := math.prod(grown)) * mat.nse >= 2**31:
        raise ValueError(f"Broadcast to the shape {shape}, {mat!r} would have {copies * mat.nse} entries.")

    def copied(x: Array) -> Array:
        spread = (*x.shape[:axis], copies, *x.shape[axis:])
        x = ops.broadcast_in_dim(x, spread, without(range(len(spread)), [axis]))
        return ops.reshape(x, (*spread[:axis], copies * mat.nse, *spread[axis + 2 :]))

    stored = copied(stored)
    copy = ops.div(ops.iota(dtypes.int32, stored.shape, axis), mat.nse or 1)
    columns = [new if n > 1 else copied(own) for own, new, n in zip(columns, unravel(copy, grown), grown)]
    data = ops.broadcast_to(copied(data), (*shape[:axis], copies * mat.nse, *shape[axis + mat.n_sparse :]))
    is_sorted = mat.indices_sorted and copies == 1
    return assemble(Entries(data, columns, stored), sizes, mat.indices.dtype, is_sorted, mat.unique_indices)


@rearranges
def bcoo_broadcast_in_dim(
    mat: BCOO, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], sharding: Any = None
) -> BCOO:
    """`lax.broadcast_in_dim`. New axes in front of the sparse ones are batch axes."""
    refuse_sharding(sharding, "broadcast_in_dim")
    shape = result_type(lambda x: lax.broadcast_in_dim(x, shape, broadcast_dimensions), mat).shape
    if (places := sorted(map(int, broadcast_dimensions))) != list(broadcast_dimensions):
        mat = bcoo_transpose(mat, permutation=[list(broadcast_dimensions).index(place) for place in places])
    sizes, edges = dict(zip(places, mat.shape)), [*places, len(shape)]
    ranked = tuple([sizes.get(axis, 1) for axis in range(len(shape))])
    mat = _reshaped(mat, ranked, edges[mat.n_batch], len(shape) - edges[mat.ndim - mat.n_dense])
    return mat if ranked == shape else _repeated(mat, shape)


def broadcast_to(mat: BCOO, shape: Shape) -> BCOO:
    if mat.shape == shape:
        return mat
    return bcoo_broadcast_in_dim(mat, shape=shape, broadcast_dimensions=range(len(shape) - mat.ndim, len(shape)))


@rearranges
def bcoo_rev(operand: BCOO, dimensions: Sequence[int]) -> BCOO:
    """Returns the array with the order of the elements along some axes reversed."""
    axes, first = canonicalize_axes(dimensions, operand.ndim, "rev"), operand.n_batch
    (data, columns, stored), sizes = entries_of(operand), split_shape(operand)[1]
    columns = [ops.sub(sizes[i] - 1, x) if first + i in axes else x for i, x in enumerate(columns)]
    *columns, stored = [ops.rev(x, [axis for axis in axes if axis < first]) for x in (*columns, stored)]
    entries = Entries(ops.rev(data, data_axes(operand, axes)), columns, stored)
    return assemble(entries, sizes, operand.indices.dtype, False, operand.unique_indices)


@rearranges
def bcoo_reduce_sum(mat: BCOO, *, axes: Sequence[int]) -> BCOO:
    """Returns the sum over some axes. Entries that then share a position are kept apart."""
    axes, first = canonicalize_axes(axes, mat.ndim, "sum"), mat.n_batch
    if mat.dtype == bool:
        mat = without_duplicates(mat)
        mat = mat._with_data(mat.data.astype(int))
    (data, columns, stored), (batch, sizes, _) = entries_of(mat), split_shape(mat)
    data = ops.reduce_sum(data, [axis for axis in data_axes(mat, axes) if axis > first])
    summed = [axis for axis in axes if axis < first]
    count = mat.nse * math.prod(batch[axis] for axis in summed)

    def pooled(x: Array) -> Array:
        """The lists that are summed become one."""
        x = ops.broadcast_to(x, tuple([batch[axis] if axis in summed else size for axis, size in enumerate(x.shape)]))
        x = ops.transpose(x, (*without(range(first), summed), *summed, *range(first, x.ndim)))
        return ops.reshape(x, (*x.shape[: first - len(summed)], count, *x.shape[first + 1 :]))

    kept = [i for i in range(mat.n_sparse) if first + i not in axes]
    entries = Entries(pooled(data), [pooled(columns[i]) for i in kept], pooled(stored))
    return assemble(entries, [sizes[i] for i in kept], mat.indices.dtype)


def joined(parts: Sequence[Entries], axis: int) -> Entries:
    """Concatenates lists of entries along one of their batch axes, or end to end."""

    def join(*arrays: Array) -> Array:
        others = broadcast_shapes([replaced(x.shape, axis, 1) for x in arrays])
        dtype = max((x.dtype for x in arrays), key=dtypes.bits)
        sized = [ops.broadcast_to(x, replaced(others, axis, p.data.shape[axis])) for x, p in zip(arrays, parts)]
        return ops.concatenate([x if x.dtype == dtype else ops.convert(x, dtype) for x in sized], axis)

    data, columns, stored = zip(*parts)
    return Entries(join(*data), list(map(join, *columns)), join(*stored))


def _padded(x: Array, axis: int, before: int, after: int) -> Array:
    return ops.pad(x, ops.scalar(0, x.dtype, x.weak_type), replaced([(0, 0, 0)] * x.ndim, axis, (before, after, 0)))


@rearranges
def bcoo_concatenate(operands: Sequence[BCOO], *, dimension: int) -> BCOO:
    """Joins arrays along an axis. The result has as few batch and dense axes as any of them."""
    shape = result_type(lambda *xs: lax.concatenate(xs, dimension), *operands).shape
    axis, mats = canonicalize_axis(dimension, len(shape), "concatenate"), in_one_layout(operands)
    first, last, nse = mats[0].n_batch, len(shape) - mats[0].n_dense, max(mat.nse for mat in mats)
    parts = []
    for mat, start in zip(mats, itertools.accumulate([mat.shape[axis] for mat in mats], initial=0)):
        data, columns, stored = entries_of(mat)
        if axis < first:
            data, *columns, stored = [_padded(x, first, 0, nse - mat.nse) for x in (data, *columns, stored)]
        elif axis < last:
            columns[axis - first] = ops.add(ops.convert(columns[axis - first], ops.index_dtype(shape[axis])), start)
        else:
            data = _padded(data, data_axes(mat, [axis])[0], start, shape[axis] - start - mat.shape[axis])
        parts.append(Entries(data, columns, stored))
    unique = axis < last and all(map(is_unique, mats))
    return assemble(joined(parts, min(axis, first)), shape[first:last], mats[0].indices.dtype, False, unique)
