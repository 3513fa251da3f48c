"""Factorisations and solves of many tiny matrices, element by element so that they vectorise over the batch."""

import functools
import math

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import is_static, reaches

Rows = list[list[Array]]  # Each element has the batch's shape.


def pays_off(a: Array) -> bool:
    """Whether a call of LAPACK for each matrix would cost enough to be worth a longer compilation."""
    return (
        a.dtype in (dtypes.float32, dtypes.float64)
        and reaches(math.prod(a.shape[:-2]), 256)
        and is_static(*a.shape)
        and max(a.shape[-2:]) <= 4
    )


def elements(a: Array) -> Rows:
    axis = a.ndim - 2
    rows = [ops.index_axis(a, i, axis) for i in range(a.shape[-2])]
    return [[ops.index_axis(row, j, axis) for j in range(a.shape[-1])] for row in rows]


def assemble(rows: Rows) -> Array:
    batch = rows[0][0].shape
    return ops.reshape(ops.stack([x for row in rows for x in row], len(batch)), (*batch, len(rows), len(rows[0])))


def raise_pivot(rows: Rows, k: int) -> Array:
    """Swaps row `k` with the one at or below it that is largest in column `k`, and returns which that was."""
    top, best = rows[k], ops.abs(rows[k][k])
    choice = ops.full(best.shape, k, dtypes.int32)
    for i in range(k + 1, len(rows)):
        size = ops.abs(rows[i][k])
        choice, best = ops.select(size > best, i, choice), ops.max(size, best)
    for i in range(k + 1, len(rows)):
        chosen = choice == i
        rows[k] = [ops.select(chosen, x, y) for x, y in zip(rows[i], rows[k])]
        rows[i] = [ops.select(chosen, x, y) for x, y in zip(top, rows[i])]
    return choice


def eliminate(rows: Rows, steps: int, width: int) -> list[Array]:
    """Turns the first `width` columns into packed LU factors, and returns the pivots. The rest are only swapped."""
    pivots = []
    for k in range(steps):
        pivots.append(raise_pivot(rows, k))
        top = rows[k]
        for row in rows[k + 1 :]:
            row[k] = row[k] / ops.select(top[k] == 0, 1, top[k])
            row[k + 1 : width] = [x - row[k] * y for x, y in zip(row[k + 1 : width], top[k + 1 :])]
    return pivots


def lu(a: Array) -> list[Array]:
    """Returns the packed factors, the pivots and the permutation."""
    *batch, m, n = a.shape
    rows = [[*row, ops.full(batch, i, dtypes.int32)] for i, row in enumerate(elements(a))]
    pivots = eliminate(rows, min(m, n), n)
    order = [row.pop() for row in rows]
    return [assemble(rows), ops.stack(pivots, len(batch)), ops.stack(order, len(batch))]


def solve(a: Array, b: Array) -> Array:
    n = a.shape[-1]
    rows = [left + right for left, right in zip(elements(a), elements(b))]
    eliminate(rows, n, len(rows[0]))
    for k in reversed(range(n)):
        rows[k][n:] = [x / rows[k][k] for x in rows[k][n:]]
        for row in rows[:k]:
            row[n:] = [x - row[k] * y for x, y in zip(row[n:], rows[k][n:])]
    return assemble([row[n:] for row in rows])


def cholesky(a: Array) -> Array:
    """Reads the lower triangle. Where a matrix is not positive definite, all of that triangle becomes NaN."""
    rows = elements(a)
    for i, row in enumerate(rows):
        for j in range(i + 1):
            rest = functools.reduce(ops.sub, map(ops.mul, row[:j], rows[j]), row[j])
            row[j] = ops.sqrt(rest) if i == j else rest / rows[j][j]
    works = functools.reduce(ops.and_, [row[i] > 0 for i, row in enumerate(rows)])
    zero = ops.zeros(rows[0][0].aval)
    return assemble(
        [[ops.select(works, x, math.nan) if j <= i else zero for j, x in enumerate(row)] for i, row in enumerate(rows)]
    )


def substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """Solves `a @ x == b` for a triangular `a`."""
    triangle, rows = elements(a), elements(b)
    order = list(range(len(rows)))[:: 1 if lower else -1]
    for done, k in enumerate(order, 1):
        rows[k] = rows[k] if unit_diagonal else [x / triangle[k][k] for x in rows[k]]
        for i in order[done:]:
            rows[i] = [x - triangle[i][k] * y for x, y in zip(rows[i], rows[k])]
    return assemble(rows)
