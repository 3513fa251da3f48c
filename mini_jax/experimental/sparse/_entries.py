"""A `BCOO` taken apart into lists of entries, and the arithmetic of positions.

Every list has the batch axes in front, of size 1 where it is shared. Positions are computed with `ops`, which keeps
64-bit integers whether or not the user has enabled them.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from mini_jax import _ops as ops
from mini_jax._backend.eager import ensure_compile_time_eval
from mini_jax._base.context import state
from mini_jax._base.util import merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.tracing import concrete_value
from mini_jax._core.types import Shape, ShapedArray, broadcast_shapes
from mini_jax._staged.fused import fused
from mini_jax.experimental.sparse._base import checked_shape, dense_type, is_sparse, with_own_buffers
from mini_jax.experimental.sparse._bcoo import BCOO

F = TypeVar("F", bound=Callable)


def as_one_program(fun: F) -> F:
    """`fused`, for a function of sparse arrays. Only those, and the arrays among positional arguments, are traced."""

    @fused("structure", "fixed")
    def flat(structure: Any, fixed: tuple, *arrays: Array) -> Any:
        is_array, others, options = fixed
        args, kwargs = structure.unflatten(merge(is_array, others, arrays))
        return fun(*args, **kwargs, **dict(options))

    flat.__wrapped__.__name__ = fun.__name__  # type: ignore[attr-defined]

    @functools.wraps(fun)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_own_buffers((args, kwargs))
        options = tuple([item for item in kwargs.items() if not is_sparse(item[1])])
        leaves, structure = tree.flatten((args, {name: x for name, x in kwargs.items() if is_sparse(x)}))
        is_array = tuple([isinstance(x, Array) for x in leaves])
        return flat(structure, (is_array, tuple(omit(is_array, leaves)), options), *pick(is_array, leaves))

    return cast(F, call)


def keeps_known_patterns(fun: F) -> F:
    """Where a function's sparse arguments have constant indices under `jit`, works on those while tracing.

    The result's indices are then constants too, so that later operations can count its entries.
    """

    @functools.wraps(fun)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_own_buffers((args, kwargs))
        if state.trace.stages:
            mats = filter(is_sparse, tree.leaves((args, kwargs), is_leaf=is_sparse))
            if all(concrete_value(x) is not None for mat in mats for x in tree.leaves(mat)[1:]):
                with ensure_compile_time_eval():
                    return getattr(fun, "__wrapped__", fun)(*args, **kwargs)
        return fun(*args, **kwargs)

    return cast(F, call)


def rearranges(fun: F) -> F:
    """Decorates a function that makes one pattern of entries from others."""
    return keeps_known_patterns(as_one_program(fun))


def result_type(fun: Callable, *args: Any) -> ShapedArray:
    """Returns the type that a function gives for dense arrays like these. It raises if they do not suit it."""
    return trace_to_jaxpr(lambda *xs: [fun(*xs)], list(map(dense_type, args))).out_avals[0]


class Entries(NamedTuple):
    data: Array  # (*batch, nse, *dense)
    columns: list[Array]  # For each sparse axis, the positions along it: (*batch, nse).
    stored: Array  # False for padding, whose positions mean nothing.


def split_shape(mat: Any) -> tuple[Shape, Shape, Shape]:
    """Returns the sizes of the batch, the sparse and the dense axes."""
    shape, first, last = mat.shape, mat.n_batch, mat.n_batch + mat.n_sparse
    return shape[:first], shape[first:last], shape[last:]


def inside(columns: Sequence[Array], sizes: Sequence[int], stored: Array | None = None) -> Array:
    """Marks the entries, among those that are `stored`, whose positions lie in axes of these sizes."""
    stored = ops.scalar(True, dtypes.bool_) if stored is None else stored
    for column, size in zip(columns, sizes):
        stored = ops.and_(stored, ops.and_(ops.ge(column, 0), ops.lt(column, size)))
    return stored


def masked(data: Array, stored: Array, fill: int = 0) -> Array:
    """Returns the values of the entries that are marked, and `fill` for the others."""
    flags = ops.expand_dims(stored, range(stored.ndim, data.ndim))
    return ops.select(flags, data, ops.scalar(fill, data.dtype, data.weak_type))


def entries_of(mat: BCOO) -> Entries:
    """Returns the entries with positions from 0, and with zeros for padding. Their data is never shared."""
    if not isinstance(mat, BCOO):
        raise TypeError(f"This function takes a BCOO, not {type(mat).__name__}. See .to_bcoo() and BCOO.fromdense.")
    sizes, axis = split_shape(mat)[1], mat.n_batch + 1
    columns = [ops.squeeze(ops.slice_axis(mat.indices, i, i + 1, axis), [axis]) for i in range(mat.n_sparse)]
    columns = list(map(ops.as_positions, columns, sizes))
    stored = inside(columns, sizes, ops.full(mat.indices.shape[:-1], True, dtypes.bool_))
    return Entries(masked(mat.data, stored), columns, stored)


def widened_for(dtype: Any, sizes: Sequence[int]) -> Any:
    """Returns a dtype of indices, or a wider one if it cannot hold these sizes."""
    if max(sizes, default=0) <= dtypes.extreme(dtype, True):
        return dtype
    return ops.index_dtype(*checked_shape(sizes, "A sparse array"))


def assemble(
    entries: Entries, sizes: Sequence[int], index_dtype: Any, is_sorted: bool = False, is_unique: bool = False
) -> BCOO:
    """Returns the array whose sparse axes have these sizes. Its padding holds zeros, just past the end of each axis."""
    data, columns, stored = entries
    rows, dtype = broadcast_shapes([x.shape for x in (stored, *columns)]), widened_for(index_dtype, sizes)
    columns = [
        ops.broadcast_to(ops.select(stored, ops.convert(column, dtype), ops.scalar(size, dtype)), rows)
        for column, size in zip(columns, sizes, strict=True)
    ]
    indices = ops.stack(columns, len(rows)) if columns else ops.full((*rows, 0), 0, dtype)
    static = (*sizes, *data.shape[len(rows) :]), is_sorted, is_unique
    return BCOO.tree_unflatten(static, (masked(data, stored), indices))


def no_entries(shape: Shape, dtype: Any, index_dtype: Any, n_batch: int = 0, n_dense: int = 0, nse: int = 0) -> BCOO:
    """Returns an array of zeros, whose `nse` entries are all padding."""
    lists, sizes = (*shape[:n_batch], nse), shape[n_batch : len(shape) - n_dense]
    data, stored = ops.full(lists + shape[len(shape) - n_dense :], 0, dtype), ops.full(lists, False, dtypes.bool_)
    return assemble(Entries(data, [counting(lists)] * len(sizes), stored), sizes, index_dtype, True, True)


def ravel(columns: Sequence[Array], sizes: Sequence[int], stored: Array) -> Array:
    """Returns each entry's place in row-major order. That of padding is the number of places."""
    if (count := math.prod(sizes)) >= 2**63:
        raise ValueError(f"The positions along axes of sizes {tuple(sizes)} cannot be numbered in 64 bits.")
    dtype = ops.index_dtype(count)
    places = ops.convert(columns[0], dtype) if columns and count else ops.full(stored.shape, 0, dtype)
    for column, size in zip(columns[1:], sizes[1:] if count else ()):
        places = ops.add(ops.mul(places, ops.scalar(size, dtype)), ops.convert(column, dtype))
    return ops.select(stored, places, ops.scalar(count, dtype))


def unravel(places: Array, sizes: Sequence[int]) -> list[Array]:
    """Undoes `ravel`."""
    columns: list[Array] = []
    places = ops.convert(places, ops.index_dtype(*sizes, starts=[places]))
    for size in reversed(sizes[1:]):
        divisor = ops.scalar(size or 1, places.dtype)
        columns, places = [ops.rem(places, divisor), *columns], ops.div(places, divisor)
    return [places, *columns] if sizes else []


def counting(shape: Sequence[int]) -> Array:
    """Returns 0, 1, 2, ... along the last axis."""
    return ops.iota(ops.index_dtype(shape[-1]), shape, len(shape) - 1)


def _paired(x: Array, places: Array) -> tuple[Array, Array, tuple]:
    """Returns both with one batch shape, the places as a table, and the dimension numbers of `x[*batch, places]`."""
    axis = places.ndim - 1
    batch, axes = broadcast_shapes([x.shape[:axis], places.shape[:axis]]), tuple(range(axis))
    table = ops.expand_dims(ops.broadcast_to(places, (*batch, places.shape[axis])), [axis + 1])
    numbers = tuple(range(axis + 1, x.ndim)), (axis,), (axis,), axes, axes
    return ops.broadcast_to(x, batch + x.shape[axis:]), table, numbers


def take(x: Array, places: Array) -> Array:
    """Returns the items of each list at some places, and zeros for places outside it."""
    axis, (x, table, numbers) = places.ndim - 1, _paired(x, places)
    if x.size == 0:
        return ops.zeros(x.aval.update(table.shape[:-1] + x.shape[axis + 1 :]))
    sizes = (1,) * (axis + 1) + x.shape[axis + 1 :]
    return ops.gather(x, table, ops.GatherDimensionNumbers(*numbers), sizes, mode=ops.Mode.FILL_OR_DROP, fill=0)


def add_up(x: Array, places: Array, length: int) -> Array:
    """Returns lists of `length` totals, to which the items go by their places. Those outside are dropped."""
    axis, (x, table, numbers) = places.ndim - 1, _paired(x, places)
    totals = ops.zeros(x.aval.update((*x.shape[:axis], length, *x.shape[axis + 1 :])))
    return ops.scatter_add(totals, table, x, ops.ScatterDimensionNumbers(*numbers)) if totals.size else totals


def select_entries(entries: Entries, places: Array) -> Entries:
    """Returns the entries at some places. A place outside the list gives padding."""
    return tree.map(lambda x: take(x, places), entries)


def tally(places: Array, length: int) -> Array:
    """Returns for each of `length` places how many of the given ones are at most that."""
    counts = add_up(ops.full(places.shape, 1, ops.index_dtype(places.shape[-1])), places, length)
    return ops.cumsum(counts, places.ndim - 1)


def owners(starts: Array, length: int) -> Array:
    """Returns for each of `length` items the last run that starts at or before it, or -1. `starts` must not fall."""
    return ops.sub(tally(ops.max(starts, 0), length), 1)


def marked_places(flags: Array, count: int) -> Array:
    """Returns the places of the first `count` true flags in each list, and the list's length where they run out."""
    axis = flags.ndim - 1
    if not flags.shape[axis]:
        return ops.full((*flags.shape[:axis], count), 0, dtypes.int32)
    seen = ops.cumsum(ops.convert(flags, ops.index_dtype(flags.shape[axis])), axis)
    return ops.searchsorted(seen, ops.iota(seen.dtype, (*flags.shape[:axis], count), axis), True)


def is_nonzero(data: Array, n_lead: int) -> Array:
    """Marks the items, along the first `n_lead` axes, that hold anything but zeros."""
    return ops.reduce_or(ops.ne(data, ops.scalar(0, data.dtype)), range(n_lead, data.ndim))


def multiply(x: Array, y: Array) -> Array:
    return (ops.and_ if x.aval.kind == "b" else ops.mul)(x, y)


def total(x: Array, axes: Iterable[int]) -> Array:
    """Returns a sum in the operand's dtype, as a product takes it. Booleans add up by `or`."""
    return (ops.reduce_or if x.aval.kind == "b" else ops.reduce_sum)(x, axes)
