"""Binary search in sorted rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._core.zeros import zero_for
from mini_jax._ops.sorting import RowQueries

__all__ = ["is_passed", "searchsorted"]


def is_passed(element: Array, query: Array, right: bool) -> Array:
    """Returns where a search for `query` goes past `element`. With `right` it also passes equal ones."""
    return ops.not_(ops.precedes([query], [element])) if right else ops.precedes([element], [query])


class _SearchSorted(RowQueries):
    def infer(self, rows: ShapedArray, queries: ShapedArray, *, right: bool, unrolled: bool) -> ShapedArray:
        self.require(dtypes.ANY, rows, queries)
        self.check_shapes(rows, queries)
        return ShapedArray(queries.shape, ops.index_dtype(rows.shape[-1]))

    def legalize(self, out: ShapedArray, rows: Array, queries: Array, *, right: bool, unrolled: bool) -> Array:
        size = rows.shape[-1]
        steps = size.bit_length() if is_static(size) else 31

        def settle_bit(bit: Array, count: Array, rows: Array, queries: Array) -> list[Array]:
            """The count is built from its highest bit down, so no sum can overflow."""
            trial = ops.or_(count, bit)
            last = ops.take_along(rows, ops.sub(ops.min(trial, size), 1), rows.ndim - 1)
            count = ops.select(ops.and_(ops.le(trial, size), is_passed(last, queries, right)), trial, count)
            return [ops.shift_right_logical(bit, 1), count, rows, queries]

        state = [ops.scalar(1 << steps >> 1, out.dtype), ops.zeros(out), rows, queries]
        if steps > 1 and not unrolled:
            return ops.loop_while(lambda bit, *_: ops.gt(bit, 0), settle_bit, *state)[1]
        for _ in range(steps):
            state = settle_bit(*state)
        return state[1]

    def host(self, rows: np.ndarray, queries: np.ndarray, *, right: bool, unrolled: bool) -> np.ndarray:
        if rows.dtype.kind == "c":  # NumPy puts a NaN imaginary part last; as a pair of fields it sorts as we do.
            pair = np.dtype([("real", rows.real.dtype), ("imag", rows.real.dtype)])
            rows, queries = rows.view(pair), queries.view(pair)
        counts = np.empty(queries.shape, np.intp)
        for row in np.ndindex(rows.shape[:-1]):
            counts[row] = rows[row].searchsorted(queries[row], "right" if right else "left")
        return counts

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        return out, zero_for(out)


_searchsorted_p = _SearchSorted("searchsorted")


def searchsorted(rows: Array, queries: Array, right: bool, unrolled: bool = False) -> Array:
    """Returns how many elements of its sorted row each query passes. Rows lie along the last axis of both."""
    return _searchsorted_p.bind(rows, queries, right=right, unrolled=unrolled)
