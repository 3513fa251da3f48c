"""`COO`: one matrix as lists of rows, columns and values, and its functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.tree_nodes import register_pytree_node_class
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._entries import Entries, assemble, inside, rearranges
from mini_jax.experimental.sparse._matrices import Matrix, times

__all__ = ["COO", "coo_fromdense", "coo_matmat", "coo_matvec", "coo_todense"]


@register_pytree_node_class
class COO(Matrix):
    """A matrix in which `data[k]` stands at `row[k], col[k]`. Duplicates add up, and those out of range are padding."""

    _buffers, _static = ("data", "row", "col"), ("shape", "_rows_sorted", "_cols_sorted")
    row: Array
    col: Array

    def __init__(
        self, args: tuple, *, shape: Sequence[int], rows_sorted: bool = False, cols_sorted: bool = False
    ) -> None:
        super().__init__(args, shape=shape)
        self._rows_sorted, self._cols_sorted = rows_sorted, cols_sorted

    def _last_length(self) -> int:
        return self.nse

    def _transposed(self) -> "COO":
        static = self.shape[::-1], self._cols_sorted, self._rows_sorted
        return COO.tree_unflatten(static, (self.data, self.col, self.row))

    @classmethod
    def _from_matrix(cls, mat: BCOO) -> "COO":
        return _from_bcoo(mat)

    def to_bcoo(self) -> BCOO:
        return _to_bcoo(self)


@rearranges
def _from_bcoo(mat: BCOO) -> COO:
    return COO.tree_unflatten((mat.shape, mat.indices_sorted, False), (mat.data, *ops.unstack(mat.indices, 1)))


@rearranges
def _to_bcoo(mat: COO) -> BCOO:
    columns = list(map(ops.as_positions, (mat.row, mat.col), mat.shape))
    entries = Entries(mat.data, columns, inside(columns, mat.shape))
    return assemble(entries, mat.shape, mat.row.dtype)


def coo_fromdense(mat: Any, *, nse: int | None = None, index_dtype: Any = np.int32) -> COO:
    """Returns the first `nse` non-zero entries. Under `jit` or `vmap`, `nse` must be given."""
    return COO.fromdense(mat, nse=nse, index_dtype=index_dtype)


def coo_todense(mat: COO) -> Array:
    """Returns the ordinary array."""
    return mat.todense()


def coo_matvec(mat: COO, v: Any, transpose: bool = False) -> Array:
    """Returns the matrix, or its transpose, times a vector."""
    return times(mat, v, 1, transpose, "coo_matvec")


def coo_matmat(mat: COO, B: Any, *, transpose: bool = False) -> Array:
    """Returns the matrix, or its transpose, times a dense matrix."""
    return times(mat, B, 2, transpose, "coo_matmat")
