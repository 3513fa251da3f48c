"""Functions that serve every format."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape
from mini_jax.experimental.sparse._base import JAXSparse, checked_index_dtype, checked_shape, is_sparse
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import Entries, assemble, counting, no_entries, rearranges
from mini_jax.experimental.sparse._layout import checked_layout, denser
from mini_jax.experimental.sparse._ordering import checked_nse
from mini_jax.experimental.sparse.bcsr import BCSR
from mini_jax.experimental.sparse.coo import COO
from mini_jax.experimental.sparse.csr import CSC, CSR

__all__ = ["empty", "eye", "todense"]

_FORMATS: dict[str, Any] = {"bcoo": BCOO, "bcsr": BCSR, "coo": COO, "csr": CSR, "csc": CSC}

# Marks in a program where `sparsify` must make an array dense.
todense_p = ops.Identity("todense")


def todense(arr: Any) -> Array:
    """Returns a sparse array as an ordinary one, also inside `sparsify`. An ordinary array stays as it is."""
    return arr.todense() if is_sparse(arr) else todense_p.bind(jnp.asarray(arr))


def _in_format(mat: BCOO, sparse_format: str, caller: str) -> JAXSparse:
    if sparse_format not in _FORMATS:
        raise ValueError(f"{caller}: sparse_format is one of {tuple(_FORMATS)}, not {sparse_format!r}.")
    return mat if sparse_format == "bcoo" else _FORMATS[sparse_format].from_bcoo(mat)


def _dtype(dtype: Any) -> np.dtype:
    return jnp.zeros((), dtype).dtype


def empty(
    shape: Sequence[int],
    dtype: Any = None,
    index_dtype: Any = "int32",
    sparse_format: str = "bcoo",
    *,
    n_batch: int = 0,
    n_dense: int = 0,
    nse: int = 0,
) -> JAXSparse:
    """Returns a sparse array of zeros, with room for `nse` entries."""
    shape = checked_shape(shape, "empty")
    n_batch, n_dense = checked_layout(len(shape), n_batch, n_dense, "empty")
    index_dtype = checked_index_dtype(index_dtype, shape[n_batch : len(shape) - n_dense], "empty")
    zeros = no_entries(shape, _dtype(dtype), index_dtype, n_batch, n_dense, checked_nse(nse, "empty"))
    return _in_format(zeros, sparse_format, "empty")


@rearranges
def _diagonal(*, shape: Shape, k: int, dtype: Any, index_dtype: Any) -> BCOO:
    row, column = min(max(-k, 0), shape[0]), min(max(k, 0), shape[1])
    steps = ops.convert(counting([min(shape[0] - row, shape[1] - column)]), ops.index_dtype(*shape))
    ones, stored = ops.full(steps.shape, 1, dtype), ops.full(steps.shape, True, dtypes.bool_)
    return assemble(
        Entries(ones, [ops.add(steps, row), ops.add(steps, column)], stored), shape, index_dtype, True, True
    )


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = None,
    index_dtype: Any = "int32",
    sparse_format: str = "bcoo",
    *,
    n_batch: int = 0,
    n_dense: int = 0,
) -> JAXSparse:
    """Returns a sparse matrix with ones on the `k`th diagonal above the main one."""
    shape = checked_shape((N, N if M is None else M), "eye")
    index_dtype, (n_batch, n_dense) = (
        checked_index_dtype(index_dtype, shape, "eye"),
        checked_layout(2, n_batch, n_dense, "eye"),
    )
    mat = _diagonal(shape=shape, k=operator.index(k), dtype=_dtype(dtype), index_dtype=index_dtype)
    return _in_format(denser(mat, n_batch, n_dense) if n_batch or n_dense else mat, sparse_format, "eye")
