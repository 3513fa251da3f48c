"""Dividing the scores of attention into blocks, and visiting those that count."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._ops.families import unbroadcast
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax._staged.control_flow.while_loop import while_flat
from mini_jax.nn._attention.plain import Form, Operands, cropped, padded, scores_from, seen_by, unseen_score

_SIDE = 512  # A block has up to its square of scores. Fewer leave the second core idle, and more leave the cache.


def _divided(length: int, side: int) -> tuple[int, int]:
    """Returns the count and the size of even blocks that cover a length. A size is a whole number of vectors."""
    count = -(-length // side)
    return count, length if count == 1 else -(-length // (16 * count)) * 16


class Grid:
    """The operands in whole blocks. A block lies at a `step`, which counts the rows of all heads, and a `column`."""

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
        *heads, _, width = like.shape
        whole = ops.reshape(blocks, (*heads, blocks.size // math.prod(heads) // width, width))
        return ops.convert(cropped(whole, like.shape), like.dtype)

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

    def _corner(self, x: Array, step: Array, row: Any, column: Any) -> list[Array]:
        """Returns where a block starts in an array that broadcasts to the scores."""
        strides = [self.rows * math.prod(self.heads[axis + 1 :]) for axis in range(len(self.heads))]
        starts = [ops.rem(ops.div(step, stride), size) for stride, size in zip(strides, self.heads)] + [row, column]
        return [ops.scalar(0, dtypes.int32) if size == 1 else start for size, start in zip(x.shape, starts)]

    def _origin(self, step: Array, column: Array) -> tuple[Array, Array]:
        return ops.mul(ops.rem(step, self.rows), self.height), ops.mul(column, self.width)

    def block_of(self, x: Array, step: Array, column: Array) -> Array:
        sizes = tuple(map(min, x.shape[-2:], (self.height, self.width)))
        corner = self._corner(x, step, *self._origin(step, column))
        return ops.reshape(ops.dynamic_slice(x, corner, (*[1] * len(self.heads), *sizes)), sizes)

    def with_share(self, x: Array, step: Array, column: Array, share: Array) -> Array:
        """Adds a block to an array that broadcasts to the scores."""
        old = self.block_of(x, step, column)
        new = ops.expand_dims(ops.add(old, unbroadcast(share, old.aval)), range(x.ndim - 2))
        return ops.dynamic_update_slice(x, new, self._corner(x, step, *self._origin(step, column)))

    def key_index(self, step: Array, column: Array) -> Array:
        served = self.heads[-1] // self.given.key.shape[-3]
        return ops.add(ops.mul(ops.div(step, self.rows * served), self.columns), column)

    def product(self, x: Array, y: Array, x_axis: int, y_axis: int) -> Array:
        return ops.dot_general(x, y, (((x_axis,), (y_axis,)), ((), ())), self.form.precision)

    def scores(self, products: Array, step: Array, column: Array) -> tuple[Array, Array | None]:
        """Returns a block's scores, and which are seen."""
        x = Operands(*self.terms[:3], *[y if y is None else self.block_of(y, step, column) for y in self.terms[3:]])
        top, left = self._origin(step, column)
        rows = ops.add(ops.iota(dtypes.int32, (self.height, 1), 0), top)
        columns = ops.add(ops.iota(dtypes.int32, (1, self.width), 1), left)
        scores, seen = scores_from(products, x, self.form, rows, columns)
        # The added keys get no weight, even from a query that sees nothing.
        if self.columns * self.width > self.sources:
            is_real = ops.lt(columns, self.sources)
            scores, seen = ops.select(is_real, scores, -math.inf), is_real if seen is None else ops.and_(seen, is_real)
        return scores, seen

    def is_idle(self, step: Array) -> Array:
        """Marks the queries of a block that lie beyond their sequence's length."""
        first, lengths = ops.scalar(0, dtypes.int32), self.terms.query_lengths
        rows = ops.add(ops.iota(dtypes.int32, (self.height, 1), 0), self._origin(step, first)[0])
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
        corner = self._corner(self.visible, step, ops.rem(step, self.rows), ops.scalar(0, dtypes.int32))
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
        return ops.iota(dtypes.int32, (len(self.query),), 0)
