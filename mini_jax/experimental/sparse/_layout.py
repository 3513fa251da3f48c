"""Changing which axes of a `BCOO` are batch, sparse and dense ones."""

import math
import warnings
from collections.abc import Sequence

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete_value
from mini_jax._core.types import canonicalize_dim
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import (
    Entries,
    add_up,
    assemble,
    entries_of,
    keeps_known_patterns,
    masked,
    ravel,
    rearranges,
    split_shape,
)
from mini_jax.experimental.sparse._ordering import bcoo_sort_indices, is_unique, ranks, run_starts
from mini_jax.experimental.sparse.util import SparseEfficiencyError, SparseEfficiencyWarning


def checked_layout(ndim: int, n_batch: int, n_dense: int, caller: str) -> tuple[int, int]:
    n_batch, n_dense = canonicalize_dim(n_batch, f"{caller}: n_batch"), canonicalize_dim(n_dense, f"{caller}: n_dense")
    if min(n_batch, n_dense) < 0 or n_batch + n_dense > ndim:
        raise ValueError(f"{caller}: an array with {ndim} axes cannot have n_batch={n_batch} and n_dense={n_dense}.")
    return n_batch, n_dense


def spread_entries(mat: BCOO, n_batch: int = 0, n_dense: int = 0) -> Entries:
    """Returns the entries with at most so many batch and dense axes. The others have become sparse ones."""
    data, columns, stored = entries = entries_of(mat)
    if (n_batch, n_dense) == (mat.n_batch, mat.n_dense):
        return entries
    end = data.ndim - n_dense
    grid = stored.shape[:n_batch] + data.shape[n_batch:end]
    count = math.prod(grid[n_batch:])

    def listed(x: Array) -> Array:
        return ops.reshape(ops.broadcast_in_dim(x, grid, range(x.ndim)), (*grid[:n_batch], count))

    def along(axes: range) -> list[Array]:
        return [ops.iota(ops.index_dtype(grid[axis]), grid, axis) for axis in axes]

    columns = [*along(range(n_batch, mat.n_batch)), *columns, *along(range(mat.n_batch + 1, end))]
    data = ops.reshape(data, (*data.shape[:n_batch], count, *data.shape[end:]))
    return Entries(data, list(map(listed, columns)), listed(stored))


@rearranges
def _sparser(mat: BCOO, n_batch: int, n_dense: int) -> BCOO:
    sizes = mat.shape[n_batch : mat.ndim - n_dense]
    return assemble(spread_entries(mat, n_batch, n_dense), sizes, mat.indices.dtype, False, is_unique(mat))


def sparser(mat: BCOO, n_batch: int = 0, n_dense: int = 0) -> BCOO:
    """Returns the same array with at most so many batch and dense axes."""
    n_batch, n_dense = min(n_batch, mat.n_batch), min(n_dense, mat.n_dense)
    return mat if (n_batch, n_dense) == (mat.n_batch, mat.n_dense) else _sparser(mat, n_batch, n_dense)


def in_one_layout(mats: Sequence[BCOO]) -> list[BCOO]:
    n_batch, n_dense = min(mat.n_batch for mat in mats), min(mat.n_dense for mat in mats)
    return [sparser(mat, n_batch, n_dense) for mat in mats]


def as_one_entry(x: Array) -> BCOO:
    """Returns an ordinary array as a `BCOO` whose axes are all dense."""
    return BCOO.tree_unflatten((x.shape, True, True), (ops.expand_dims(x, [0]), ops.full((1, 0), 0, dtypes.int32)))


@keeps_known_patterns
def denser(mat: BCOO, n_batch: int, n_dense: int, nse: int | None = None) -> BCOO:
    """Returns the same array with at least as many batch and dense axes. By default it has the least safe `nse`."""
    sizes = split_shape(mat)[1]
    first, last, axis = n_batch - mat.n_batch, len(sizes) - (n_dense - mat.n_dense), mat.n_batch
    lead, middle, tail = sizes[:first], sizes[first:last], sizes[last:]
    data, columns, stored = entries_of(bcoo_sort_indices(mat))
    is_new_list = run_starts([stored, *columns[:first]])
    is_new_entry = ops.and_(run_starts([stored, *columns[:last]]), stored)
    slots = ops.sub(ranks(is_new_entry), ops.cummax(masked(ranks(is_new_entry), is_new_list), axis))
    if nse is None:
        known = concrete_value(masked(slots, stored, -1))
        nse = min(mat.nse, math.prod(middle)) if known is None else int(known.max(initial=-1)) + 1

    def placed(x: Array, inner: Sequence[Array], inner_sizes: tuple) -> Array:
        grid = (*lead, nse, *inner_sizes)
        totals = add_up(x, ravel([*columns[:first], slots, *inner], grid, stored), math.prod(grid))
        return ops.reshape(totals, (*totals.shape[:axis], *grid, *x.shape[axis + 1 :]))

    kept = [placed(masked(column, is_new_entry), [], ()) for column in columns[first:last]]
    entries = Entries(placed(data, columns[last:], tail), kept, placed(is_new_entry, [], ()))
    return assemble(entries, middle, mat.indices.dtype, True, True)


def bcoo_update_layout(
    mat: BCOO, *, n_batch: int | None = None, n_dense: int | None = None, on_inefficient: str | None = "error"
) -> BCOO:
    """Returns the same array with other numbers of batch and dense axes.

    More of either can take far more memory, so that raises `SparseEfficiencyError` unless `on_inefficient` is "warn" or
    None.
    """
    if on_inefficient not in ("error", "warn", None):
        raise ValueError(f"update_layout: on_inefficient is 'error', 'warn' or None, not {on_inefficient!r}.")
    wanted = mat.n_batch if n_batch is None else n_batch, mat.n_dense if n_dense is None else n_dense
    n_batch, n_dense = checked_layout(mat.ndim, *wanted, "update_layout")
    grown = mat.shape[mat.n_batch : n_batch] + mat.shape[mat.ndim - n_dense : mat.ndim - mat.n_dense]
    if on_inefficient and any(size > 1 for size in grown):
        message = (
            f"With n_batch={n_batch} and n_dense={n_dense}, {mat!r} may have to store {math.prod(grown)} times as many "
            "values. Pass on_inefficient=None if that is meant."
        )
        if on_inefficient == "error":
            raise SparseEfficiencyError(message)
        warnings.warn(message, SparseEfficiencyWarning, stacklevel=2)
    mat = sparser(mat, n_batch, n_dense)
    return denser(mat, n_batch, n_dense) if grown else mat
