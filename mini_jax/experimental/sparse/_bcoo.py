"""`BCOO`: a batch of arrays, each stored as a list of coordinates and values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import numpy as jnp
from mini_jax.experimental import sparse
from mini_jax.experimental.sparse._base import Batched, as_indices, checked_index_dtype, checked_shape, register_batched


@register_batched
class BCOO(Batched):
    """A sparse array in which `data[*batch, k]` stands at `indices[*batch, k]`.

    Entries at one position add up, a negative index counts from the end, and an entry out of range is padding.
    `indices_sorted` and `unique_indices` are promises that save work.
    """

    _buffers = "data", "indices"

    def __init__(
        self, args: tuple[Any, Any], *, shape: Sequence[int], indices_sorted: bool = False, unique_indices: bool = False
    ) -> None:
        data, indices = args
        self.data, self.indices, shape = jnp.asarray(data), as_indices(indices, "BCOO"), checked_shape(shape, "BCOO")
        if self.indices.ndim < 2:
            raise ValueError(f"BCOO: indices must have the shape (*batch, nse, n_sparse), not {self.indices.shape}.")
        own_shapes = (self.nse, *shape[self.n_batch + self.n_sparse :]), (self.nse, self.n_sparse)
        self._settle(shape, own_shapes, indices_sorted, unique_indices)

    @property
    def n_batch(self) -> int:
        if self.indices.ndim < 2:
            raise ValueError(
                "This BCOO has been taken apart along an axis that is not a batch axis. See update_layout."
            )
        return self.indices.ndim - 2

    n_sparse = property(lambda self: self.indices.shape[-1])

    @classmethod
    def fromdense(
        cls, mat: Any, *, nse: int | None = None, index_dtype: Any = np.int32, n_dense: int = 0, n_batch: int = 0
    ) -> "BCOO":
        """Returns the first `nse` non-zero entries of each array. Under `jit` or `vmap`, `nse` must be given."""
        return sparse.bcoo_fromdense(mat, nse=nse, index_dtype=index_dtype, n_dense=n_dense, n_batch=n_batch)

    @classmethod
    def from_scipy_sparse(cls, mat: Any, *, index_dtype: Any = None, n_dense: int = 0, n_batch: int = 0) -> "BCOO":
        """Returns the entries of a SciPy sparse matrix or array."""
        coo = sparse._conversion.scipy_as(mat, "coo")
        dtype = checked_index_dtype(index_dtype or np.int32, coo.shape, "from_scipy_sparse")
        plain = cls((coo.data, np.stack(coo.coords, -1).astype(dtype)), shape=coo.shape)
        return plain.update_layout(n_batch=n_batch, n_dense=n_dense, on_inefficient=None)

    def to_bcoo(self) -> "BCOO":
        return self

    def sort_indices(self) -> "BCOO":
        """Returns the array with its entries in row-major order, and its padding last."""
        return sparse.bcoo_sort_indices(self)

    def sum_duplicates(self, nse: int | None = None, remove_zeros: bool = True) -> "BCOO":
        """Returns the array with one entry a position, in order. It keeps the first `nse`, which `jit` needs given."""
        return sparse._ordering.sum_duplicates(self, nse, remove_zeros)

    def update_layout(
        self, *, n_batch: int | None = None, n_dense: int | None = None, on_inefficient: str | None = "error"
    ) -> "BCOO":
        """Returns the same array with other numbers of batch and dense axes; see `bcoo_update_layout`."""
        return sparse.bcoo_update_layout(self, n_batch=n_batch, n_dense=n_dense, on_inefficient=on_inefficient)
