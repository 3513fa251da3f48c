"""Patterns: which inputs each element of a tangent may depend on."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from mini_jax._base import memory
from mini_jax._core.types import Shape, without

Matrix = Any  # A `scipy.sparse.csr_array` of booleans, whose sum is `or`. SciPy loads that package on first use.

_SAMPLES, _FEW = 64, 8
_BLAS_SPEEDUP = 64  # A term of a dense product takes this much less time than one of a sparse product.


class TooManyEntries(Exception):
    """A pattern would have about `args[0]` entries, which is past the limit."""


def most_entries() -> int:
    """Returns the limit on a pattern. An entry takes up to about 100 bytes until the result is planned."""
    return int(min(2**26, memory.capacity() / 128))


def check_entries(count: float) -> None:
    if count > most_entries():
        raise TooManyEntries(count)


def incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Matrix:
    """Returns the matrix that is true at these positions, which may repeat."""
    return scipy.sparse.csr_array((np.ones(rows.size, bool), (rows.ravel(), columns.ravel())), shape)


def diagonal(size: int, width: int, start: int = 0) -> Matrix:
    """Returns the rows of the identity matrix of this width from `start` on."""
    return scipy.sparse.eye_array(size, width, k=start, dtype=bool, format="csr") if size else empty(0, width)


def empty(size: int, width: int) -> Matrix:
    return scipy.sparse.csr_array((size, width), dtype=bool)


def stacked(parts: Sequence[Matrix]) -> Matrix:
    check_entries(sum(part.nnz for part in parts))
    return scipy.sparse.vstack(parts, "csr")


def lengths(matrix: Matrix) -> np.ndarray:
    """Returns the number of entries in each row."""
    return np.diff(matrix.indptr).astype(np.int64)


def product(a: Matrix, b: Matrix) -> Matrix:
    """Returns `a @ b`. If that may be too large, some of its rows are computed first to tell."""
    terms = np.concatenate([[0], np.cumsum(b.indptr[a.indices + 1] - b.indptr[a.indices], dtype=np.int64)])
    if terms[-1] > most_entries():
        bounds = np.minimum(np.diff(terms[a.indptr]), b.shape[1])
        sample = np.searchsorted(np.cumsum(bounds), (np.arange(_SAMPLES) + 0.5) / _SAMPLES * bounds.sum())
        check_entries(bounds.sum() * np.mean([(a[[row]] @ b).nnz / bounds[row] for row in sample]))
        fits = max(map(math.prod, [a.shape, b.shape, (a.shape[0], b.shape[1])])) <= most_entries()
        if fits and math.prod(a.shape) * b.shape[1] < _BLAS_SPEEDUP * terms[-1]:
            return scipy.sparse.csr_array(a.toarray().astype(np.float32) @ b.toarray().astype(np.float32) > 0)
    return a @ b


class Pattern(NamedTuple):
    """Each element names a row of `sets`, which marks its inputs. Row 0 is empty.

    Moving or repeating elements therefore copies no set.
    """

    rows: np.ndarray
    sets: Matrix

    @staticmethod
    def of(matrix: Matrix, shape: Shape) -> "Pattern":
        """Returns the pattern that has a row of `matrix` for each element."""
        parts = matrix.data, matrix.indices, np.insert(matrix.indptr, 0, 0)
        sets = scipy.sparse.csr_array(parts, (matrix.shape[0] + 1, matrix.shape[1]))
        return Pattern(np.arange(1, sets.shape[0], dtype=np.int32).reshape(shape), sets)

    @staticmethod
    def nothing(shape: Shape, width: int) -> "Pattern":
        return Pattern(np.broadcast_to(np.int32(0), shape), empty(1, width))

    def matrix(self) -> Matrix:
        check_entries(lengths(self.sets)[self.rows].sum())
        return self.sets[self.rows.ravel()]

    def at(self, rows: Any) -> "Pattern":
        """Returns the pattern with other rows of the same sets."""
        return Pattern(np.asarray(rows), self.sets)

    def collected(self, targets: np.ndarray, rows: np.ndarray, shape: Shape) -> "Pattern":
        """Returns the pattern in which the element at each flat target has that row's inputs among its own."""
        targets, rows = np.broadcast_arrays(targets, rows)
        if math.prod(shape) == 1 and rows.size <= _FEW:  # A loop over elements would spend its time in SciPy's checks.
            indices, starts = self.sets.indices, self.sets.indptr
            found = np.unique(np.concatenate([indices[:0], *[indices[starts[i] : starts[i + 1]] for i in rows.flat]]))
            parts = np.ones(len(found), bool), found, np.array([0, 0, len(found)], indices.dtype)
            return Pattern(np.ones(shape, np.int32), scipy.sparse.csr_array(parts, (2, self.sets.shape[1])))
        matters = rows != 0
        choices = incidence(targets[matters], rows[matters], (math.prod(shape), self.sets.shape[0]))
        return Pattern.of(product(choices, self.sets), shape)

    def merged(self, axes: Sequence[int]) -> "Pattern":
        """Returns the union along some axes, which are kept with size 1."""
        shape = tuple([1 if axis in axes else size for axis, size in enumerate(self.rows.shape)])
        return self.collected(np.arange(math.prod(shape)).reshape(shape), self.rows, shape)

    def reduced(self, axes: Sequence[int]) -> "Pattern":
        return self.merged(axes).reshaped(without(self.rows.shape, axes))

    def smeared(self, axes: Sequence[int]) -> "Pattern":
        """Returns the pattern in which each element has the inputs of all those along some axes."""
        return self.merged(axes).broadcast(self.rows.shape) if len(axes) else self

    def reshaped(self, shape: Shape) -> "Pattern":
        return self.at(self.rows.reshape(shape))

    def broadcast(self, shape: Shape) -> "Pattern":
        return self.at(np.broadcast_to(self.rows, shape))

    def _without_unused_sets(self) -> "Pattern":
        if self.sets.shape[0] <= 2 * self.rows.size + 1:
            return self
        used, rows = np.unique(np.append(self.rows, 0), return_inverse=True)
        return Pattern(rows[:-1].astype(np.int32).reshape(self.rows.shape), self.sets[used])


def identities(shapes: Sequence[Shape]) -> list[Pattern]:
    """Returns the patterns of arrays whose elements are the inputs, in order."""
    width = sum(map(math.prod, shapes))
    check_entries(width)
    return pieces(Pattern.of(diagonal(width, width), (width,)), shapes)


def pieces(whole: Pattern, shapes: Sequence[Shape]) -> list[Pattern]:
    """Cuts the last axis of a pattern into arrays of these shapes."""
    parts = np.split(whole.rows, np.cumsum([math.prod(shape) for shape in shapes], dtype=int), -1)
    return [whole.at(part.reshape(part.shape[:-1] + shape)) for part, shape in zip(parts, shapes)]


def with_common_sets(patterns: Sequence[Pattern]) -> list[Pattern]:
    if all(pattern.sets is patterns[0].sets for pattern in patterns):
        return list(patterns)
    patterns = [pattern._without_unused_sets() for pattern in patterns]
    tables = {id(pattern.sets): pattern.sets for pattern in patterns}
    starts = dict(zip(tables, np.cumsum([0, *[sets.shape[0] for sets in tables.values()]], dtype=np.int32)))
    sets = stacked(list(tables.values()))
    return [Pattern(np.where(rows != 0, rows + starts[id(own)], rows), sets) for rows, own in patterns]


def joined(patterns: Sequence[Pattern], leading: Shape = ()) -> Pattern:
    """Undoes `pieces`, for at least one pattern. They all begin with the `leading` axes."""
    patterns = with_common_sets(patterns)
    sizes = [math.prod(x.rows.shape[len(leading) :]) for x in patterns]
    return patterns[0].at(np.concatenate([x.rows.reshape(*leading, n) for x, n in zip(patterns, sizes)], -1))


def union(patterns: Sequence[Pattern], shape: Shape) -> Pattern:
    """Returns the pattern of an elementwise function of at least one array."""
    total, *others = patterns
    for other in others:
        total, other = with_common_sets([total, other])
        first, second = np.broadcast_arrays(total.rows, other.rows)
        if not ((first != second) & (first != 0) & (second != 0)).any():
            total = total.at(np.maximum(first, second))
            continue
        count = total.sets.shape[0]
        pairs, rows = np.unique(first.astype(np.int64) * count + second, return_inverse=True)
        sums = total.collected(np.arange(len(pairs)), np.stack(np.divmod(pairs, count)), pairs.shape)
        total = sums.at((sums.rows * (pairs != 0))[rows].reshape(first.shape))
    return total.broadcast(shape)
