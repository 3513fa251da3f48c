"""Attention on the CPU, a block of one head's scores at a time, so that memory is linear in the length.

Forwards, each block of queries runs over blocks of keys with a running largest score. Backwards, the weights are
computed again. A block in which nothing is seen is skipped, unless that could change a result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.util import pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import is_static
from mini_jax._ops.families import unbroadcast
from mini_jax._passes.cpu.score_regions import are_long
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax._staged.control_flow.while_loop import while_flat
from mini_jax.nn._attention.plain import Flags, Form, Operands, cropped, padded, scores_from, seen_by, unseen_score
from mini_jax.nn._attention.primitives import attention_p, gradient_p
from mini_jax.nn._logsumexp import kept_sum

_SIDE = 512  # A block has up to its square of scores. Fewer leave the second core idle, and more leave the cache.
_LEAST_SCORES = 2**22  # Of all heads. For fewer the plain form is as fast, and compiles in half the time.


def may_serve(x: Operands) -> bool:
    """Whether each head has many scores. How many heads there are is known only after every `vmap`."""
    sizes = (*x.query.shape, *x.value.shape)
    return is_static(*sizes) and all(sizes) and x.query.aval.kind == "f" and are_long(*x.shape[-2:])


def _divided(length: int, side: int) -> tuple[int, int]:
    """Returns the count and the size of even blocks that cover a length. A size is a whole number of vectors."""
    count = -(-length // side)
    return count, length if count == 1 else -(-length // (16 * count)) * 16


def _all_finite(*arrays: Array) -> Array:
    return ops.is_finite(ops.reduce_sum(ops.stack([ops.reduce_sum(x, range(x.ndim)) for x in arrays], 0), [0]))


class _Grid:
    """The operands, padded to whole blocks. A `place` is a position along the batch and heads, a row and a column."""

    def __init__(self, x: Operands, form: Form) -> None:
        self.form, self.given, (*self.heads, self.targets, self.sources) = form, x, x.shape
        self.rows, self.height = _divided(self.targets, max(_SIDE, _SIDE**2 // self.sources))
        self.columns, self.width = _divided(self.sources, max(_SIDE, _SIDE**2 // self.targets))
        self.query, self.key, self.value = self.by_row(x.query), self.by_column(x.key), self.by_column(x.value)
        whole = self.rows * self.height, self.columns * self.width
        if whole[0] > self.targets:  # The added queries see nothing.
            limit = ops.full((1,) * len(x.shape), self.targets, dtypes.int32)
            x = x._replace(query_lengths=limit if x.query_lengths is None else ops.min(x.query_lengths, limit))
        self.terms = Operands(
            *x[:3],
            *[y if y is None else padded(y, [m if m == 1 else n for m, n in zip(y.shape[-2:], whole)]) for y in x[3:]],
        )
        self.visible = self._visible_blocks()

    def _cut_up(self, x: Array, count: int, size: int) -> Array:
        x = padded(ops.convert(x, self.given.wide), [count * size, x.shape[-1]])
        return ops.reshape(x, (math.prod(x.shape[:-2]) * count, size, x.shape[-1]))

    def by_row(self, x: Array) -> Array:
        return self._cut_up(x, self.rows, self.height)

    def by_column(self, x: Array) -> Array:
        return self._cut_up(x, self.columns, self.width)

    def joined(self, blocks: Array, like: Any) -> Array:
        """Undoes `by_row` or `by_column`, for a result of the given type."""
        length = blocks.size // math.prod((*like.shape[:-2], like.shape[-1]))
        return ops.convert(
            cropped(ops.reshape(blocks, (*like.shape[:-2], length, like.shape[-1])), like.shape), like.dtype
        )

    def _visible_blocks(self) -> Array | None:
        """Marks the blocks in which something may be seen, on axes like those of the scores."""
        x, form, ndim = self.terms, self.form, len(self.given.shape)
        if x.mask is not None:
            sides = [
                (1, 1) if n == 1 else pair
                for n, pair in zip(x.mask.shape[-2:], [(self.rows, self.height), (self.columns, self.width)])
            ]
            blocks = ops.reshape(x.mask, (*x.mask.shape[:-2], *sides[0], *sides[1]))
            x = x._replace(mask=ops.reduce_or(blocks, [ndim - 1, ndim + 1]))
        # A block's first query and first key stand for it, so the band is widened to its corners.
        before = None if form.before is None else form.before + self.width - 1
        after = None if form.after is None else form.after + self.height - 1
        firsts = [
            ops.mul(ops.iota(dtypes.int32, (*[1] * (ndim - 2), self.rows, self.columns), axis), size)
            for axis, size in ((ndim - 2, self.height), (ndim - 1, self.width))
        ]
        visible = seen_by(x, form._replace(before=before, after=after), *firsts)
        return visible if visible is None else ops.broadcast_to(visible, (*visible.shape[:-2], self.rows, self.columns))

    def corner(self, x: Array, step: Array, row: Any, column: Any) -> list[Array]:
        """Returns where a block starts in an array that broadcasts to the scores."""
        strides = [self.rows * math.prod(self.heads[axis + 1 :]) for axis in range(len(self.heads))]
        starts = [ops.rem(ops.div(step, stride), size) for stride, size in zip(strides, self.heads)] + [row, column]
        return [ops.scalar(0, dtypes.int32) if size == 1 else start for size, start in zip(x.shape, starts)]

    def origin(self, step: Array, column: Array) -> tuple[Array, Array]:
        return ops.mul(ops.rem(step, self.rows), self.height), ops.mul(column, self.width)

    def block_of(self, x: Array, step: Array, column: Array) -> Array:
        sizes = tuple(map(min, x.shape[-2:], (self.height, self.width)))
        block = ops.dynamic_slice(x, self.corner(x, step, *self.origin(step, column)), (*[1] * len(self.heads), *sizes))
        return ops.reshape(block, sizes)

    def key_index(self, step: Array, column: Array) -> Array:
        served = self.heads[-1] // self.given.key.shape[-3]
        return ops.add(ops.mul(ops.div(step, self.rows * served), self.columns), column)

    def product(self, x: Array, y: Array, x_axis: int, y_axis: int) -> Array:
        return ops.dot_general(x, y, (((x_axis,), (y_axis,)), ((), ())), self.form.precision)

    def scores(self, products: Array, step: Array, column: Array) -> tuple[Array, Array | None]:
        """Returns a block's scores, and which are seen."""
        x = Operands(*self.terms[:3], *[y if y is None else self.block_of(y, step, column) for y in self.terms[3:]])
        top, left = self.origin(step, column)
        rows = ops.add(ops.iota(dtypes.int32, (self.height, 1), 0), top)
        columns = ops.add(ops.iota(dtypes.int32, (1, self.width), 1), left)
        scores, seen = scores_from(products, x, self.form, rows, columns)
        if (
            self.columns * self.width > self.sources
        ):  # The added keys get no weight, even from a query that sees nothing.
            is_real = ops.lt(columns, self.sources)
            scores, seen = ops.select(is_real, scores, -math.inf), is_real if seen is None else ops.and_(seen, is_real)
        return scores, seen

    def is_idle(self, step: Array) -> Array:
        """Marks the queries of a block that lie beyond their sequence's length."""
        first, lengths = ops.scalar(0, dtypes.int32), self.terms.query_lengths
        rows = ops.add(ops.iota(dtypes.int32, (self.height, 1), 0), self.origin(step, first)[0])
        return ops.ge(rows, self.targets if lengths is None else self.block_of(lengths, step, first))

    def sweep(
        self, step: Array, visit: Callable, state: Sequence[Array], peak_of: Callable, is_finite: Array
    ) -> list[Array]:
        """Has `visit(column, *state)` update the state for the blocks of one row.

        Those in which nothing is seen come last. They add exactly 0, and are left out, if what they would be multiplied
        by `is_finite` and each query has a score that outweighs theirs.
        """
        count, turns = self.columns, ops.iota(dtypes.int32, (self.columns,), 0)
        if self.visible is None:
            return scan_flat(lambda *xs: visit(xs[-1], *xs[:-1]), state, [turns], count)
        corner = self.corner(self.visible, step, ops.rem(step, self.rows), ops.scalar(0, dtypes.int32))
        visible = ops.dynamic_slice(self.visible, corner, (*[1] * (len(corner) - 1), count))
        turns = ops.select(ops.reshape(visible, (count,)), turns, ops.add(turns, count))
        is_idle = self.is_idle(step)

        def goes_on(turn: Array, *state: Array) -> Array:
            outweighs = ops.or_(is_idle, ops.gt(peak_of(*state), unseen_score(self.given.wide)))
            may_stop = ops.and_(is_finite, ops.reduce_and(outweighs, [0, 1]))
            return ops.lt(turn, ops.select(may_stop, ops.scalar(count, dtypes.int32), 2 * count))

        def advance(turn: Array, *state: Array) -> list[Array]:
            following = ops.reduce_min(ops.select(ops.gt(turns, turn), turns, 2 * count), [0])
            return [following, *visit(ops.rem(turn, count), *state)]

        return while_flat(goes_on, advance, [ops.reduce_min(turns, [0]), *state])[1:]

    def steps(self) -> Array:
        """Numbers the rows of blocks of all heads."""
        return ops.iota(dtypes.int32, (len(self.query),), 0)


def _attend(x: Operands, form: Form, out: Sequence[Any]) -> list[Array]:
    grid = _Grid(x, form)
    is_finite = _all_finite(grid.value)

    def row_of_blocks(step: Array, query: Array) -> list[Array]:
        def visit(column: Array, sums: Array, old: Array, total: Array) -> list[Array]:
            key, value = (ops.take_row(y, grid.key_index(step, column)) for y in (grid.key, grid.value))
            scores = grid.scores(grid.product(query, key, 1, 1), step, column)[0]
            peak = ops.max(old, ops.expand_dims(ops.reduce_peak(scores, [1]), [1]))
            kept = ops.select(ops.eq(old, peak), 1, ops.exp(ops.sub(old, peak)))
            terms = _terms(scores, _finite_below(peak))
            sums = ops.add(ops.mul(sums, kept), grid.product(terms, value, 1, 0))
            return [sums, peak, ops.add(ops.mul(total, kept), kept_sum(terms, (1,)))]

        widths = [(x.value.shape[-1], 0), (1, -math.inf), (1, 0)]
        start = [ops.full((grid.height, width), fill, x.wide) for width, fill in widths]
        sums, peak, total = grid.sweep(step, visit, start, lambda *state: state[1], is_finite)
        total = ops.select(ops.and_(grid.is_idle(step), ops.eq(total, 0)), 1, total)
        return [ops.div(sums, total), _finite_below(peak), total]

    return list(map(grid.joined, scan_flat(row_of_blocks, [], [grid.steps(), grid.query], len(grid.query)), out))


def _finite_below(peak: Array) -> Array:
    return ops.select(ops.eq(peak, -math.inf), 0, peak)


def _terms(scores: Array, peak: Array) -> Array:
    return ops.exp(ops.select(ops.eq(scores, math.inf), 0, ops.sub(scores, peak)))


def _pull_back(
    x: Operands, form: Form, varied: Flags, out: Array, peak: Array, total: Array, cotangent: Array
) -> list[Array]:
    grid, wanted = _Grid(x, form), form.split(varied)[0]
    # The weights' common divisor goes into the cotangent, which is smaller than they are.
    cotangent = ops.div(ops.convert(cotangent, x.wide), total)
    mean = kept_sum(ops.mul(cotangent, ops.convert(out, x.wide)), (out.ndim - 1,))
    is_finite = _all_finite(grid.query, grid.key, mean)

    def added(whole: Array, corner: Sequence[Array], block: Array) -> Array:
        block = ops.expand_dims(block, range(whole.ndim - 2))
        return ops.dynamic_update_slice(whole, ops.add(ops.dynamic_slice(whole, corner, block.shape), block), corner)

    def row_of_blocks(*args: Array) -> list[Array]:
        *sums, step, query, cotangent, peak, mean = args
        query_t, cotangent_t = ops.transpose(query, (1, 0)), ops.transpose(cotangent, (1, 0))

        def visit(column: Array, of_query: Array, of_keys: Array, of_values: Array, *of_terms: Array) -> list[Array]:
            index, zero = grid.key_index(step, column), ops.scalar(0, dtypes.int32)
            key, value = ops.take_row(grid.key, index), ops.take_row(grid.value, index)
            products = grid.product(query, key, 1, 1)
            scores, seen = grid.scores(products, step, column)
            terms = _terms(scores, peak)
            slopes = ops.mul(terms, ops.sub(grid.product(cotangent, value, 1, 1), mean))
            slopes = slopes if seen is None else ops.select(seen, slopes, 0)
            scaled = ops.mul(slopes, grid.block_of(grid.terms.scale, step, column))
            shares = pick(
                wanted[3:5], [ops.mul(slopes, products if seen is None else ops.select(seen, products, 0)), slopes]
            )
            return [
                ops.add(of_query, grid.product(scaled, key, 1, 0)),
                added(of_keys, [index, zero, zero], grid.product(query_t, scaled, 1, 0)),
                added(of_values, [index, zero, zero], grid.product(cotangent_t, terms, 1, 0)),
                *[
                    added(
                        whole,
                        grid.corner(whole, step, *grid.origin(step, column)),
                        unbroadcast(share, grid.block_of(whole, step, column).aval),
                    )
                    for whole, share in zip(of_terms, shares)
                ],
            ]

        of_query, *sums = grid.sweep(step, visit, [ops.full_like(query, 0), *sums], lambda *_: peak, is_finite)
        return [*sums, of_query]

    start = [ops.full((len(y), y.shape[2], y.shape[1]), 0, x.wide) for y in (grid.key, grid.value)]
    start += [ops.full(y.shape, 0, x.wide) for y in pick(wanted[3:5], grid.terms[3:5])]
    rows = [grid.steps(), grid.query, *map(grid.by_row, (cotangent, peak, mean))]
    of_keys, of_values, *of_terms, of_query = scan_flat(row_of_blocks, start, rows, len(grid.query))
    found = map(grid.joined, [of_query, *[ops.transpose(y, (0, 2, 1)) for y in (of_keys, of_values)]], x)
    return pick(wanted, found) + [
        ops.convert(cropped(y, like.shape), like.dtype) for y, like in zip(of_terms, pick(wanted[3:5], x[3:5]))
    ]


@FASTER_FORMS.rule(attention_p, gradient_p)
def attend_in_blocks(node: Node) -> Any:
    form = node.params["form"]
    x = form.split(node.avals)[0]
    if form.cudnn_scale is not None or node.scope.is_partitioned:
        return None
    if not is_static(*x.shape) or math.prod(x.shape) < _LEAST_SCORES:
        return None
    if node.primitive is attention_p:
        return lambda *args: _attend(form.split(args)[0], form, node.out)
    return lambda *args: _pull_back(form.split(args)[0], form, node.params["varied"], *form.split(args)[1])
