"""Sparse arrays that are as awkward as the formats allow."""

import numpy as np
from support import data

import mini_jax as jax
from mini_jax.experimental import sparse


def messy(shape, n_batch=0, n_dense=0, nse=7, seed=0, dtype="float32", shared=False):
    """Returns a `BCOO` with unsorted, repeated and negative indices and padding that holds NaN, and its dense form."""
    batch, sizes, dense = shape[:n_batch], shape[n_batch : len(shape) - n_dense], shape[len(shape) - n_dense :]
    rng, limits = np.random.default_rng(seed), np.array(sizes, int)
    indices = rng.integers(-limits, limits, (*([1] * n_batch if shared else batch), nse, len(sizes)), np.int32)
    values = data(*batch, nse, *dense, dtype=dtype, seed=seed)
    indices[..., 3, :] = indices[..., 0, :]
    full = np.zeros(shape, dtype)
    for at in np.ndindex(*batch, nse):
        if not sizes or at[-1] not in (1, 4):
            full[(*at[:-1], *np.broadcast_to(indices, (*batch, nse, len(sizes)))[at])] += values[at]
        elif values.dtype.kind in "fc":
            values[at] = np.nan
    if sizes:
        indices[..., 1, 0], indices[..., 4, -1] = sizes[0], -sizes[-1] - 1
    return sparse.BCOO((values, indices), shape=shape), full


def densely(values):
    return jax.tree.map(sparse.todense, values, is_leaf=lambda x: isinstance(x, sparse.JAXSparse))


def with_data(mat, values):
    return jax.tree.unflatten(jax.tree.structure(mat), [values, *jax.tree.leaves(mat)[1:]])
