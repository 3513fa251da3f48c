"""Choosing products from which every entry of a pattern can be read as it stands.

Columns of one colour share no row, so one forward product with the sum of their unit vectors holds them all. Rows and
reverse products are alike. See Gebremedhin, Manne and Pothen, "What color is your Jacobian?" (2005).
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mini_jax.experimental.sparse._derivatives.patterns import Matrix, lengths


class Colouring(NamedTuple):
    """A colour for each column and row, or -1 for one that is in no product."""

    columns: np.ndarray
    rows: np.ndarray
    by_row: np.ndarray  # For each entry, whether its row's product holds it rather than its column's.
    is_symmetric: bool = False  # Then a row's product is that of the column with its number.

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of forward and reverse products."""
        return _count(self.columns), 0 if self.is_symmetric else _count(self.rows)


def _count(colours: np.ndarray) -> int:
    return int(colours.max(initial=-1)) + 1


def _members(sets: Matrix, order: np.ndarray) -> Iterator[tuple[int, list[int]]]:
    starts, indices = sets.indptr.tolist(), sets.indices
    for i in order.tolist():
        yield i, indices[starts[i] : starts[i + 1]].tolist()


def _disjoint(sets: Matrix, order: np.ndarray) -> np.ndarray:
    """Gives each row in turn the first colour that no row which it meets has. Sets of colours are bits of integers."""
    colours, seen = np.full(sets.shape[0], -1), [0] * sets.shape[1]
    for i, members in _members(sets, order):
        taken = 0
        for member in members:
            taken |= seen[member]
        first = ~taken & (taken + 1)
        colours[i] = first.bit_length() - 1
        for member in members:
            seen[member] |= first
    return colours


def _star(graph: Matrix, order: np.ndarray) -> np.ndarray:
    """`_disjoint` for a symmetric pattern, in which two vertices may share a colour across one of a lower colour."""
    colours, own, seen = np.full(graph.shape[0], -1), [0] * graph.shape[0], [0] * graph.shape[0]
    for i, neighbours in _members(graph, order):
        taken = 0
        for other in neighbours:
            taken |= own[other] | seen[other] & (own[other] - 1)  # All that it has seen, while it has no colour.
        own[i] = first = ~taken & (taken + 1)
        colours[i] = first.bit_length() - 1
        for other in neighbours:
            seen[other] |= first
    return colours


def _greedy(colour: Callable, sets: Matrix, at_least: int) -> np.ndarray:
    """Colours the rows that have entries in their own order, which suits grids, and with the longest first."""
    sizes = lengths(sets)
    used = np.flatnonzero(sizes)
    if at_least == len(used):
        return np.where(sizes > 0, np.cumsum(sizes > 0) - 1, -1)
    found = colour(sets, used)
    if _count(found) <= at_least:
        return found
    return min(found, colour(sets, used[np.argsort(-sizes[used], kind="stable")]), key=_count)


def _only(pattern: Matrix, rows: np.ndarray) -> Matrix:
    kept = pattern.copy()
    kept.data &= np.repeat(rows, lengths(pattern))
    kept.eliminate_zeros()
    return kept


def _splits(pattern: Matrix) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yields choices of the longest rows, after the fewest colours that those and the other rows' columns can take."""
    sizes = lengths(pattern)
    longest = int(sizes.max(initial=0))
    limits = {int(sizes[sizes <= longest >> halvings].max(initial=0)) for halvings in range(longest.bit_length())}
    for limit in sorted(limits | {longest}, reverse=True):
        heavy = sizes > limit
        yield int(np.bincount(pattern[heavy].indices).max(initial=0)), limit, heavy


def colour_columns(pattern: Matrix) -> Colouring:
    columns = _greedy(_disjoint, pattern.T.tocsr(), int(lengths(pattern).max(initial=0)))
    return Colouring(columns, np.full(pattern.shape[0], -1), np.zeros(pattern.nnz, bool))


def colour_rows(pattern: Matrix) -> Colouring:
    rows, columns, by_column, _ = colour_columns(pattern.T.tocsr())
    return Colouring(columns, rows, ~by_column)


def colour(pattern: Matrix) -> Colouring:
    """Returns the fewest products that it finds: of columns, of rows, or of either with the longest others apart."""
    sides = [pattern, pattern.T.tocsr()]
    choices = [(side, *split) for side in range(2) for split in _splits(sides[side])]
    best, fewest = None, np.inf
    # Using both modes costs a pass more, and a reverse product is no cheaper than a forward one.
    for side, apart, together, heavy in sorted(choices, key=lambda x: x[1] + x[2]):
        extra = (apart > 0) + side / 2
        if apart + together + extra >= fewest:
            continue
        across = _greedy(_disjoint, _only(sides[side], ~heavy).T.tocsr(), together)
        along = _greedy(_disjoint, _only(sides[side], heavy), apart)
        if (cost := _count(across) + _count(along) + extra) < fewest:
            by_row = ~heavy[pattern.indices] if side else np.repeat(heavy, lengths(pattern))
            best, fewest = Colouring(along, across, by_row) if side else Colouring(across, along, by_row), cost
    assert best is not None
    return best


def colour_symmetric(pattern: Matrix) -> Colouring:
    """Reads each entry, or its mirror image, from the product of the lower of its row's and its column's colours."""
    used = int(np.count_nonzero(lengths(pattern)))
    colours = _greedy(_star, pattern, used if pattern.nnz == used**2 else 1)
    return Colouring(colours, colours, np.repeat(colours, lengths(pattern)) < colours[pattern.indices], True)
