"""`CSR` and `CSC`: one matrix with compressed rows or columns, and the functions of the first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax._core.array import Array
from mini_jax._core.tree_nodes import register_pytree_node_class
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._matrices import Matrix, times
from mini_jax.experimental.sparse.bcsr import BCSR, check_indptr

__all__ = ["CSC", "CSR", "csr_fromdense", "csr_matmat", "csr_matvec", "csr_todense"]


class _Compressed(Matrix):
    _buffers = "data", "indices", "indptr"
    indices: Array
    indptr: Array

    def __init__(self, args: tuple, *, shape: Sequence[int]) -> None:
        super().__init__(args, shape=shape)
        check_indptr(self.indptr, self.nse, type(self).__name__)


@register_pytree_node_class
class CSR(_Compressed):
    """A matrix whose row `i` has the entries from `indptr[i]` to `indptr[i + 1]`, in the columns `indices`."""

    def _last_length(self) -> int:
        return self.shape[0] + 1

    def _transposed(self) -> "CSC":
        return CSC.tree_unflatten((self.shape[::-1],), self.tree_flatten()[0])

    @classmethod
    def _from_matrix(cls, mat: BCOO) -> "CSR":
        return cls.tree_unflatten((mat.shape,), BCSR.from_bcoo(mat).tree_flatten()[0])

    def _as_bcsr(self) -> BCSR:
        return BCSR.tree_unflatten((self.shape, False, False), self.tree_flatten()[0])

    def _compressed_rows(self) -> tuple[Array, Array]:
        return self._as_bcsr()._compressed_rows()

    def to_bcoo(self) -> BCOO:
        return self._as_bcsr().to_bcoo()

    def to_scipy_sparse(self) -> Any:
        return super().to_scipy_sparse().tocsr()


@register_pytree_node_class
class CSC(_Compressed):
    """A matrix whose column `j` has the entries from `indptr[j]` to `indptr[j + 1]`, in the rows `indices`."""

    def _last_length(self) -> int:
        return self.shape[1] + 1

    def _transposed(self) -> CSR:
        return CSR.tree_unflatten((self.shape[::-1],), self.tree_flatten()[0])

    @classmethod
    def _from_matrix(cls, mat: BCOO) -> "CSC":
        return CSR._from_matrix(mat.T).T

    def to_bcoo(self) -> BCOO:
        return self.T.to_bcoo().T

    def to_scipy_sparse(self) -> Any:
        return super().to_scipy_sparse().tocsc()


def csr_fromdense(mat: Any, *, nse: int | None = None, index_dtype: Any = np.int32) -> CSR:
    """Returns the first `nse` non-zero entries. Under `jit` or `vmap`, `nse` must be given."""
    return CSR.fromdense(mat, nse=nse, index_dtype=index_dtype)


def csr_todense(mat: CSR) -> Array:
    """Returns the ordinary array."""
    return mat.todense()


def csr_matvec(mat: CSR, v: Any, transpose: bool = False) -> Array:
    """Returns the matrix, or its transpose, times a vector."""
    return times(mat, v, 1, transpose, "csr_matvec")


def csr_matmat(mat: CSR, B: Any, *, transpose: bool = False) -> Array:
    """Returns the matrix, or its transpose, times a dense matrix."""
    return times(mat, B, 2, transpose, "csr_matmat")
