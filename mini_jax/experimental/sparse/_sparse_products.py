"""Products and convolutions whose results are sparse."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete_value
from mini_jax._core.types import Shape, ShapedArray, without
from mini_jax._ops.contraction import multiplied_in
from mini_jax._staged.control_flow.while_loop import while_flat
from mini_jax.experimental.sparse._base import dense_type
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import (
    Entries,
    add_up,
    assemble,
    counting,
    entries_of,
    inside,
    keeps_known_patterns,
    multiply,
    ravel,
    rearranges,
    select_entries,
    split_shape,
    unravel,
)
from mini_jax.experimental.sparse._layout import sparser
from mini_jax.experimental.sparse._matching import FEW_PAIRS, Matches, Side, known_total, match, pairs, room_for
from mini_jax.experimental.sparse._ordering import (
    bcoo_sum_duplicates,
    is_unique,
    merged,
    most_entries,
    without_duplicates,
)
from mini_jax.experimental.sparse._shapes import bcoo_broadcast_in_dim, bcoo_transpose

_ADVICE = "Under jit the indices cannot be counted, so give that number or more as nse= to bcoo_dot_general."


def _products(lhs: BCOO, rhs: BCOO, matches: Matches, count: int, dtype: Any, start: Any = 0) -> Entries:
    """Returns the product of each of `count` pairs, with the positions of both its factors."""
    left, right = map(select_entries, map(entries_of, (lhs, rhs)), pairs(matches, count, start))
    data = multiply(ops.convert(left.data, dtype), ops.convert(right.data, dtype))
    return Entries(data, [*left.columns, *right.columns], left.stored)


def _terms(lhs: BCOO, rhs: BCOO, matches: Matches, count: int, dtype: Any, kept: tuple, start: Any = 0) -> Entries:
    terms = _products(lhs, rhs, matches, count, dtype, start)
    return terms._replace(columns=[terms.columns[i] for i in kept])


@rearranges
def _all_at_once(lhs: BCOO, rhs: BCOO, matches: Matches, *, count: int, dtype: Any, kept: tuple, sizes: Shape) -> BCOO:
    return assemble(_terms(lhs, rhs, matches, count, dtype, kept), sizes, lhs.indices.dtype)


@rearranges
def _part_by_part(lhs: BCOO, rhs: BCOO, matches: Matches, *, dtype: Any, kept: tuple, sizes: Shape) -> BCOO:
    """Adds the pairs into a total for every position, however many they are."""
    count, size, total = matches.allowance, math.prod(sizes), matches.total

    def step(start: Array, totals: Array, reached: Array) -> list[Array]:
        data, columns, stored = _terms(lhs, rhs, matches, count, dtype, kept, start)
        places = ravel(columns, sizes, stored)
        totals = (ops.or_ if dtype == dtypes.bool_ else ops.add)(totals, add_up(data, places, size))
        return [ops.add(start, count), totals, ops.or_(reached, add_up(stored, places, size))]

    lists = (*matches.counts.shape[:-1], size)
    state = [ops.scalar(0, total.dtype), ops.full((*lhs.shape[: lhs.n_batch], size), 0, dtype)]
    _, totals, reached = while_flat(lambda at, *_: ops.lt(at, total), step, [*state, ops.full(lists, 0, dtypes.bool_)])
    return assemble(Entries(totals, unravel(counting(lists), sizes), reached), sizes, lhs.indices.dtype)


@rearranges
def _matched(lhs: BCOO, rhs: BCOO, left: tuple, right: tuple) -> Matches:
    """Matches entries along these sparse axes, counted among the sparse ones."""
    sides = [Side([x.columns[i] for i in own], x.stored) for x, own in zip(map(entries_of, (lhs, rhs)), (left, right))]
    return match(sides[0], sides[1], [split_shape(lhs)[1][i] for i in left])


def _compacted(mat: BCOO, dtype: Any, bound: int) -> BCOO:
    """Adds up a result's terms, of which there could have been `bound`. Padding is left out if those were counted."""
    is_known = concrete_value(mat.indices) is not None and bound > FEW_PAIRS
    mat = bcoo_sum_duplicates(mat) if is_known else merged(mat, most_entries(mat))
    return mat._with_data(ops.convert(mat.data, dtype))


def summing_dtype(lhs: Any, rhs: Any, dtype: Any) -> Any:
    return ops.accumulator(multiplied_in(dense_type(lhs), dense_type(rhs), ShapedArray((), dtype))[2])


def _with_roles_in_order(lhs: BCOO, rhs: BCOO, numbers: Any) -> tuple[BCOO, BCOO, int]:
    """Returns both with their batch, free and contracted axes in that order, and how many of the first are paired.

    They have the same batch axes, as many as can stay in front of the result, and no dense ones.
    """
    orders = [
        (*batch, *without(range(x.ndim), summed + batch), *summed) for x, summed, batch in zip((lhs, rhs), *numbers)
    ]
    lhs, rhs = (bcoo_transpose(x, permutation=order) for x, order in zip((lhs, rhs), orders))
    paired, n_summed = len(numbers[1][0]), len(numbers[0][0])
    if rhs.n_batch >= paired and (extra := min(lhs.n_batch, lhs.ndim - n_summed) - paired) > 0:
        shape = lhs.shape[: paired + extra] + rhs.shape[paired:]
        places = without(range(len(shape)), range(paired, paired + extra))
        rhs, paired = bcoo_broadcast_in_dim(rhs, shape=shape, broadcast_dimensions=places), paired + extra
    n_batch = min(paired, lhs.n_batch, rhs.n_batch)
    return sparser(lhs, n_batch), sparser(rhs, n_batch), paired


@keeps_known_patterns
def sparse_dot_general(lhs: BCOO, rhs: BCOO, numbers: Any, dtype: Any, nse: int | None = None) -> BCOO:
    """Returns the product of two sparse arrays, whose shapes are known to agree. `nse` is the room for its terms."""
    lhs, rhs, paired = _with_roles_in_order(lhs, rhs, numbers)
    n_paired, n_summed, every_pair = paired - lhs.n_batch, len(numbers[0][0]), lhs.nse * rhs.nse
    free = [range(n_paired, x.n_sparse - n_summed) for x in (lhs, rhs)]
    kept = (*range(n_paired), *free[0], *[lhs.n_sparse + i for i in free[1]])
    sizes = tuple([(split_shape(lhs)[1] + split_shape(rhs)[1])[i] for i in kept])
    # An entry meets at most one of each row of the other operand, if that has no duplicates.
    widths = [math.prod(split_shape(x)[1][i] for i in axes) for x, axes in zip((lhs, rhs), free)]
    lhs, rhs = (without_duplicates(x) if width == 1 else x for x, width in zip((lhs, rhs), widths))
    bound = min(x.nse * min(y.nse, n if is_unique(y) else y.nse) for x, y, n in zip((rhs, lhs), (lhs, rhs), widths))
    matches = _matched(lhs, rhs, *[without(range(x.n_sparse), axes) for x, axes in zip((lhs, rhs), free)])
    options = {"dtype": summing_dtype(lhs, rhs, dtype), "kept": kept, "sizes": sizes}
    most = bound if (total := known_total(matches)) is None else total
    if nse is None and most > matches.allowance >= math.prod(sizes):
        return _compacted(_part_by_part(lhs, rhs, matches, **options), dtype, bound)
    bound = every_pair if every_pair <= FEW_PAIRS else bound  # Then the result has JAX's nse.
    matches, count = room_for(matches, bound, "A product of sparse arrays", _ADVICE, nse)
    return _compacted(_all_at_once(lhs, rhs, matches, count=count, **options), dtype, bound)


def _in_group(column: Array, size: int, groups: int) -> tuple[Array, Array]:
    """Divides an axis into equal groups. Returns each position's group, and its place in that."""
    group, place = unravel(column, (groups, size // groups))
    return group, place


@keeps_known_patterns
def convolve(lhs: BCOO, rhs: BCOO, out: ShapedArray, **params: Any) -> BCOO:
    """Returns the convolution with the parameters of the primitive. Each entry meets each of the kernel's for it."""
    x_spec, kernel_spec, out_spec = params["dimension_numbers"]
    lhs, rhs = bcoo_transpose(sparser(lhs), permutation=x_spec), bcoo_transpose(sparser(rhs), permutation=kernel_spec)
    x, kernel = entries_of(lhs), entries_of(rhs)
    by_batch, by_feature = params["batch_group_count"], params["feature_group_count"]
    batch_group = _in_group(x.columns[0], lhs.shape[0], by_batch)[0]
    left = Side([batch_group, *_in_group(x.columns[1], lhs.shape[1], by_feature)], x.stored)
    groups = [_in_group(kernel.columns[0], rhs.shape[0], count)[0] for count in (by_batch, by_feature)]
    matches = match(left, Side([*groups, kernel.columns[1]], kernel.stored), (by_batch, by_feature, rhs.shape[1]))
    each = min(rhs.nse, rhs.size // max(rhs.shape[1] * by_batch * by_feature, 1)) if is_unique(rhs) else rhs.nse
    matches, count = room_for(
        matches, lhs.nse * each, "A sparse convolution", "Run it outside jit, which can count them."
    )
    data, columns, stored = _products(lhs, rhs, matches, count, summing_dtype(lhs, rhs, out.dtype))
    placed = [_in_group(columns[0], lhs.shape[0], by_batch)[1], columns[lhs.ndim]]
    windows = [params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")]
    for at, tap, stride, (before, _), x_step, tap_step in zip(columns[2 : lhs.ndim], columns[lhs.ndim + 2 :], *windows):
        at, tap = ops.convert(at, dtypes.int64), ops.convert(tap, dtypes.int64)
        start = ops.sub(ops.add(ops.mul(at, x_step), before), ops.mul(tap, tap_step))
        stored = ops.and_(stored, ops.eq(ops.rem(start, stride), 0))
        placed.append(ops.div(start, stride))
    columns = [placed[out_spec.index(axis)] for axis in range(out.ndim)]
    terms = assemble(Entries(data, columns, inside(columns, out.shape, stored)), out.shape, lhs.indices.dtype)
    return _compacted(terms, out.dtype, lhs.nse * each)
