"""Between a `BCOO` and ordinary arrays, or SciPy's sparse ones."""

import math
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax.experimental.sparse._base import checked_index_dtype, with_own_buffers
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import (
    Entries,
    add_up,
    as_one_program,
    assemble,
    entries_of,
    is_nonzero,
    marked_places,
    masked,
    ravel,
    split_shape,
    take,
    total,
    unravel,
)
from mini_jax.experimental.sparse._layout import checked_layout, spread_entries
from mini_jax.experimental.sparse._ordering import checked_nse, first_at_position, is_unique, most_marked


def _listed(x: Array, n_batch: int, n_dense: int) -> Array:
    """Merges the axes that lie between the batch and the dense ones."""
    last = x.ndim - n_dense
    return ops.reshape(x, (*x.shape[:n_batch], math.prod(x.shape[n_batch:last]), *x.shape[last:]))


@as_one_program
def _nonzero_items(x: Array, n_batch: int, n_dense: int) -> Array:
    return is_nonzero(_listed(x, n_batch, n_dense), n_batch + 1)


@as_one_program
def _fromdense(x: Array, nse: int, n_batch: int, n_dense: int, index_dtype: Any) -> BCOO:
    sizes, places = x.shape[n_batch : x.ndim - n_dense], marked_places(_nonzero_items(x, n_batch, n_dense), nse)
    data, stored = take(_listed(x, n_batch, n_dense), places), ops.lt(places, math.prod(sizes))
    return assemble(Entries(data, unravel(places, sizes), stored), sizes, index_dtype, True, True)


def bcoo_fromdense(
    mat: Any, *, nse: int | None = None, n_batch: int = 0, n_dense: int = 0, index_dtype: Any = np.int32
) -> BCOO:
    """Returns the first `nse` non-zero entries of each array. Under `jit` or `vmap`, `nse` must be given."""
    x = jnp.asarray(mat)
    n_batch, n_dense = checked_layout(x.ndim, n_batch, n_dense, "fromdense")
    dtype = checked_index_dtype(index_dtype, x.shape[n_batch : x.ndim - n_dense], "fromdense")
    if nse is None:
        why = "fromdense counts the non-zero entries; give their number as nse=."
        nse = most_marked(_nonzero_items(x, n_batch, n_dense), why)
    return _fromdense(x, checked_nse(nse, "fromdense"), n_batch, n_dense, dtype)


@as_one_program
def bcoo_todense(mat: BCOO) -> Array:
    """Returns the ordinary array."""
    (data, columns, stored), sizes = entries_of(mat), split_shape(mat)[1]
    if not sizes:
        return total(data, [mat.n_batch])
    if mat.size * data.dtype.itemsize >= 2**40:
        raise MemoryError(f"As an ordinary array, {mat!r} would take {mat.size * data.dtype.itemsize / 1e12:.3g} TB.")
    return ops.reshape(add_up(data, ravel(columns, sizes, stored), math.prod(sizes)), mat.shape)


def dense_at_entries(x: Array, mat: BCOO, fill: int = 0) -> Array:
    """Returns what an array that broadcasts to `mat` has at each entry, and `fill` at padding. It may be shared."""
    _, columns, stored = entries_of(mat)
    x = ops.expand_dims(x, range(mat.ndim - x.ndim))
    sizes = x.shape[mat.n_batch : mat.ndim - mat.n_dense]
    columns = [ops.zeros(column.aval) if size == 1 else column for column, size in zip(columns, sizes)]
    items = _listed(x, mat.n_batch, mat.n_dense)
    return masked(items if items.shape[mat.n_batch] == 1 else take(items, ravel(columns, sizes, stored)), stored, fill)


@as_one_program
def _extract(mat: BCOO, x: Array, assume_unique: bool) -> Array:
    values = dense_at_entries(x, mat)
    return values if assume_unique else masked(values, first_at_position(mat))


def bcoo_extract(sparr: BCOO, arr: Any, *, assume_unique: bool | None = None) -> BCOO:
    """Returns the elements of `arr` at the positions of `sparr`'s entries.

    Of entries that share a position, only the first gets the value, unless `assume_unique` is True.
    """
    x = jnp.asarray(arr)
    if x.shape != sparr.shape:
        raise ValueError(f"extract: the positions of {sparr!r} cannot be read from {x.aval}, which has another shape.")
    return sparr._with_data(_extract(sparr, x, is_unique(sparr) if assume_unique is None else assume_unique))


def scipy_as(mat: Any, sparse_format: str) -> Any:
    import scipy.sparse  # It takes longer to import than all of this package.

    if not scipy.sparse.issparse(mat):
        raise TypeError(f"from_scipy_sparse takes a SciPy sparse matrix or array, not {type(mat).__name__}.")
    return mat.asformat(sparse_format)


def to_scipy(mat: BCOO) -> Any:
    import scipy.sparse

    data, columns, stored = spread_entries(with_own_buffers(mat))
    kept, values = np.asarray(stored), np.asarray(data)
    if data.aval.kind == "f" and values.itemsize < 4:  # SciPy has no narrower float.
        values = values.astype(np.float32)
    return scipy.sparse.coo_array((values[kept], tuple([np.asarray(x)[kept] for x in columns])), shape=mat.shape)
