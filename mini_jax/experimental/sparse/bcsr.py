"""`BCSR`: a batch of matrices with compressed rows, and its functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete_value
from mini_jax.experimental.sparse._base import (
    Batched,
    JAXSparse,
    as_indices,
    checked_index_dtype,
    checked_shape,
    register_batched,
)
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._conversion import bcoo_extract, bcoo_fromdense, scipy_as
from mini_jax.experimental.sparse._entries import (
    Entries,
    assemble,
    entries_of,
    inside,
    masked,
    owners,
    rearranges,
    split_shape,
    tally,
    widened_for,
)
from mini_jax.experimental.sparse._layout import sparser
from mini_jax.experimental.sparse._ordering import bcoo_sort_indices, bcoo_sum_duplicates
from mini_jax.experimental.sparse._products import bcoo_dot_general
from mini_jax.experimental.sparse._shapes import bcoo_broadcast_in_dim, bcoo_concatenate

__all__ = [
    "BCSR", "bcsr_broadcast_in_dim", "bcsr_concatenate", "bcsr_dot_general", "bcsr_extract", "bcsr_fromdense",
    "bcsr_sum_duplicates", "bcsr_todense",
]  # fmt: skip


def check_indptr(indptr: Array, nse: int, caller: str) -> None:
    """Raises unless the rows follow one another within the entries, where that can be seen."""
    if (known := concrete_value(indptr)) is not None:
        starts = np.asarray(known)
        if (starts[..., 1:] < starts[..., :-1]).any() or starts.min(initial=0) < 0 or starts.max(initial=0) > nse:
            raise ValueError(f"{caller}: indptr must not decrease, and must lie between 0 and the {nse} entries.")


@register_batched
class BCSR(Batched):
    """A batch of matrices whose row `i` has the entries from `indptr[i]` to `indptr[i + 1]`, in the columns `indices`.

    Entries at one position add up. Those in no row, or in a column out of range, are padding.
    """

    _buffers = "data", "indices", "indptr"

    def __init__(
        self, args: tuple, *, shape: Sequence[int], indices_sorted: bool = False, unique_indices: bool = False
    ) -> None:
        (data, indices, indptr), shape = args, checked_shape(shape, "BCSR")
        self.data, self.indices, self.indptr = (
            jnp.asarray(data),
            as_indices(indices, "BCSR"),
            as_indices(indptr, "BCSR"),
        )
        if not 0 <= self.n_batch <= len(shape) - 2:
            raise ValueError(f"BCSR: indices {self.indices.aval} leave no two sparse axes in the shape {shape}.")
        own_shapes = (self.nse, *shape[self.n_batch + 2 :]), (self.nse,), (shape[self.n_batch] + 1,)
        self._settle(shape, own_shapes, indices_sorted, unique_indices)
        check_indptr(self.indptr, self.nse, "BCSR")

    n_batch = property(lambda self: self.indices.ndim - 1)
    n_sparse = 2

    @classmethod
    def fromdense(
        cls, mat: Any, *, nse: int | None = None, index_dtype: Any = np.int32, n_dense: int = 0, n_batch: int = 0
    ) -> "BCSR":
        """Returns the first `nse` non-zero entries of each matrix. Under `jit` or `vmap`, `nse` must be given."""
        return bcsr_fromdense(mat, nse=nse, index_dtype=index_dtype, n_dense=n_dense, n_batch=n_batch)

    @classmethod
    def from_bcoo(cls, arr: BCOO) -> "BCSR":
        """Returns a `BCOO` with two sparse axes in this format."""
        return _compressed(bcoo_sort_indices(arr))

    @classmethod
    def from_scipy_sparse(cls, mat: Any, *, index_dtype: Any = None, n_dense: int = 0, n_batch: int = 0) -> "BCSR":
        """Returns the entries of a SciPy sparse matrix or array."""
        if n_dense or n_batch or getattr(mat, "ndim", 2) != 2:
            return cls.from_bcoo(BCOO.from_scipy_sparse(mat, index_dtype=index_dtype, n_dense=n_dense, n_batch=n_batch))
        csr = scipy_as(mat, "csr")
        dtype = checked_index_dtype(index_dtype or np.int32, (csr.shape[1], csr.nnz), "from_scipy_sparse")
        return cls((csr.data, csr.indices.astype(dtype), csr.indptr.astype(dtype)), shape=csr.shape)

    @classmethod
    def _holding(cls, mat: BCOO) -> JAXSparse:
        if mat.n_sparse < 2 <= mat.n_batch + mat.n_sparse:  # A row or a column of size 1 has become a batch axis.
            mat = sparser(mat, mat.n_batch + mat.n_sparse - 2, mat.n_dense)
        return cls.from_bcoo(mat) if mat.n_sparse == 2 else mat

    def _compressed_rows(self) -> tuple[Array, Array]:
        starts = ops.as_positions(self.indptr, self.nse, wraps=False)
        return starts, ops.as_positions(self.indices, self.shape[self.n_batch + 1], wraps=False)

    def to_bcoo(self) -> BCOO:
        return _expanded(self)

    def to_scipy_sparse(self) -> Any:
        coo = super().to_scipy_sparse()
        return coo.tocsr() if self.ndim == 2 else coo

    def transpose(self, axes: Sequence[int] | None = None) -> BCOO:
        """Returns the array with its axes in another order, as a `BCOO`: compressing it again would take a sort."""
        return self.to_bcoo().transpose(axes)

    def sum_duplicates(self, nse: int | None = None, remove_zeros: bool = True) -> "BCSR":
        """Returns the array with one entry a position, in order. It keeps the first `nse`, which `jit` needs given."""
        return _compressed(self.to_bcoo().sum_duplicates(nse, remove_zeros))


@rearranges
def _expanded(mat: BCSR) -> BCOO:
    (starts, columns), sizes = mat._compressed_rows(), split_shape(mat)[1]
    positions = [owners(starts, mat.nse), ops.as_positions(columns, sizes[1])]
    entries = Entries(mat.data, positions, inside(positions, sizes))
    return assemble(entries, sizes, mat.indices.dtype, mat.indices_sorted, mat.unique_indices)


@rearranges
def _compressed(mat: BCOO) -> BCSR:
    """Compresses entries that are in order, with their padding last."""
    if mat.n_sparse != 2:
        raise ValueError(f"A BCSR has two sparse axes, but {mat!r} has {mat.n_sparse}. Choose n_batch and n_dense so.")
    (data, (rows, columns), stored), (height, width) = entries_of(mat), split_shape(mat)[1]
    starts = tally(masked(ops.add(rows, 1), stored, -1), height + 1)
    dtype = widened_for(mat.indices.dtype, [mat.nse])
    buffers = data, ops.convert(masked(columns, stored, width), dtype), ops.convert(starts, dtype)
    return BCSR.tree_unflatten((mat.shape[mat.n_batch :], True, mat.unique_indices), buffers)


def bcsr_fromdense(
    mat: Any, *, nse: int | None = None, n_batch: int = 0, n_dense: int = 0, index_dtype: Any = np.int32
) -> BCSR:
    """Returns the first `nse` non-zero entries of each matrix. Under `jit` or `vmap`, `nse` must be given."""
    return _compressed(bcoo_fromdense(mat, nse=nse, n_batch=n_batch, n_dense=n_dense, index_dtype=index_dtype))


def bcsr_todense(mat: BCSR) -> Array:
    """Returns the ordinary array."""
    return mat.todense()


def bcsr_extract(indices: Any, indptr: Any, mat: Any) -> Array:
    """Returns the data of the `BCSR` that has the elements of `mat` at these positions."""
    x, indices = jnp.asarray(mat), as_indices(indices, "bcsr_extract")
    blank = jnp.zeros(indices.shape + x.shape[indices.ndim + 1 :], bool)
    return bcoo_extract(BCSR((blank, indices, indptr), shape=x.shape).to_bcoo(), x, assume_unique=True).data


def bcsr_sum_duplicates(mat: BCSR, nse: int | None = None) -> BCSR:
    """Returns the array with one entry a position, in order. It keeps the first `nse`, which `jit` needs given."""
    return _compressed(bcoo_sum_duplicates(mat.to_bcoo(), nse))


def bcsr_dot_general(
    lhs: Any,
    rhs: Any,
    *,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Any:
    """`lax.dot_general` for sparse operands. The result is sparse if both are, and an ordinary array otherwise."""
    options = {"precision": precision, "preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    product = bcoo_dot_general(lhs, rhs, dimension_numbers=dimension_numbers, **options)
    return BCSR._holding(product) if isinstance(product, BCOO) else product


def bcsr_broadcast_in_dim(
    mat: BCSR, *, shape: Sequence[int], broadcast_dimensions: Sequence[int], sharding: Any = None
) -> BCSR:
    """`lax.broadcast_in_dim`, for new axes in front of the sparse ones."""
    options: dict[str, Any] = {"shape": shape, "broadcast_dimensions": broadcast_dimensions, "sharding": sharding}
    return BCSR.from_bcoo(bcoo_broadcast_in_dim(mat.to_bcoo(), **options))


def bcsr_concatenate(operands: Sequence[BCSR], *, dimension: int) -> BCSR:
    """Joins arrays along an axis."""
    return BCSR.from_bcoo(bcoo_concatenate([mat.to_bcoo() for mat in operands], dimension=dimension))
