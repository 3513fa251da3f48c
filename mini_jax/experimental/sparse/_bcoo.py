"""`BCOO`: a batch of arrays, each stored as a list of coordinates and values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mini_jax import numpy as jnp
from mini_jax._core.array import Array, is_array_like
from mini_jax._core.tracing import concrete
from mini_jax._core.tree_nodes import register_pytree_node_class
from mini_jax._core.types import canonicalize_axes, canonicalize_dim, canonicalize_shape, without
from mini_jax._transforms.vmap import vmap
from mini_jax.experimental.sparse._base import JAXSparse


def _over_batch(fun: Callable, n_batch: int) -> Callable:
    for _ in range(n_batch):
        fun = vmap(fun)
    return fun


def _refuse_dense_axes(n_dense: int) -> None:
    if n_dense:
        raise NotImplementedError("BCOO supports batch and sparse axes, but not trailing dense ones (n_dense).")


@register_pytree_node_class
class BCOO(JAXSparse):
    """A sparse array: `data[..., k]` stands at `indices[..., k, :]`. It is a pytree, so it passes through `jit`.

    Entries at one position add up, and those out of range are padding. Leading axes of `data` and `indices` are batch
    axes, which `vmap` adds and removes. Every operation takes memory in proportion to the entries and its result.
    """

    __array_ufunc__ = None  # Makes NumPy's operators defer to ours.

    def __init__(
        self, args: tuple[Any, Any], *, shape: Sequence[int], indices_sorted: bool = False, unique_indices: bool = False
    ) -> None:
        self.data, self.indices = map(jnp.asarray, args)
        shape, indices = canonicalize_shape(shape, "BCOO"), self.indices
        if indices.ndim < 2 or not jnp.issubdtype(indices.dtype, np.integer):
            raise ValueError(
                f"BCOO: indices must be integers of shape (*batch, entries, sparse axes), not {indices.aval}."
            )
        _refuse_dense_axes(max(self.data.ndim - indices.ndim + 1, 0))
        if (
            self.data.shape != indices.shape[:-1]
            or shape[: len(shape) - indices.shape[-1]] != indices.shape[:-2]
            or len(shape) < indices.shape[-1]
        ):
            raise ValueError(
                f"BCOO: data {self.data.aval} and indices {indices.aval} do not describe an array of shape {shape}."
            )
        self._sparse_shape = shape[self.n_batch :]
        self.indices_sorted, self.unique_indices = indices_sorted, unique_indices

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if shape := vars(self).pop("shape", None):  # JAX's pickles have it.
            self._sparse_shape = shape[self.n_batch :]

    @classmethod
    def fromdense(
        cls, mat: Any, *, nse: int | None = None, index_dtype: Any = np.int32, n_dense: int = 0, n_batch: int = 0
    ) -> "BCOO":
        """Returns the first `nse` non-zero entries of each array. Under `jit` or `vmap`, `nse` must be given."""
        _refuse_dense_axes(n_dense)
        mat = jnp.asarray(mat)
        if not 0 <= n_batch < mat.ndim:
            raise ValueError(f"BCOO.fromdense: n_batch={n_batch} leaves no sparse axis in {mat.aval}.")
        shape = mat.shape[n_batch:]
        if max(shape) > jnp.iinfo(index_dtype).max:
            raise ValueError(f"BCOO.fromdense: positions in {mat.aval} do not fit in {np.dtype(index_dtype)}.")
        if nse is None:
            nonzero = concrete(mat, "BCOO.fromdense counts the non-zero entries; give their number as nse=.") != 0
            nse = int(nonzero.sum(tuple(range(n_batch, mat.ndim))).max(initial=0))
        count = canonicalize_dim(nse, "BCOO.fromdense: nse")

        def entries(dense: Array) -> tuple[Array, Array]:
            where = jnp.nonzero(dense, size=count, fill_value=shape)
            return dense.at[where].get(mode="fill", fill_value=0), jnp.stack(where, -1).astype(index_dtype)

        return cls(_over_batch(entries, n_batch)(mat), shape=mat.shape, indices_sorted=True, unique_indices=True)

    @classmethod
    def from_scipy_sparse(cls, mat: Any, *, index_dtype: Any = None, n_dense: int = 0, n_batch: int = 0) -> "BCOO":
        """Returns the entries of a SciPy sparse matrix."""
        if n_dense or n_batch:
            raise NotImplementedError("BCOO.from_scipy_sparse gives only sparse axes.")
        coo, dtype = mat.tocoo(), index_dtype or np.int32
        if max(mat.shape) > jnp.iinfo(dtype).max:
            raise ValueError(
                f"BCOO.from_scipy_sparse: positions in the shape {mat.shape} do not fit in {np.dtype(dtype)}."
            )
        return cls((coo.data, np.stack(coo.coords, -1).astype(dtype)), shape=mat.shape)

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.data, self.indices), (self._sparse_shape, self.indices_sorted, self.unique_indices)

    @classmethod
    def tree_unflatten(cls, static: tuple, children: Sequence[Any]) -> "BCOO":
        self = object.__new__(cls)
        self.data, self.indices = children
        self._sparse_shape, self.indices_sorted, self.unique_indices = static
        return self

    n_dense = 0
    shape = property(lambda self: self.indices.shape[:-2] + self._sparse_shape)
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    dtype = property(lambda self: self.data.dtype)
    nse = property(lambda self: self.indices.shape[-2], doc="The number of stored entries in each array.")
    n_batch = property(lambda self: self.indices.ndim - 2)
    n_sparse = property(lambda self: self.indices.shape[-1])
    T = property(lambda self: self.transpose())

    def __repr__(self) -> str:
        return (
            f"BCOO({self.dtype}{list(self.shape)}, nse={self.nse}{f', n_batch={self.n_batch}' if self.n_batch else ''})"
        )

    def _with_data(self, data: Array) -> "BCOO":
        return self.tree_unflatten(self.tree_flatten()[1], (data, self.indices))

    def _in_range(self, indices: Array) -> Array:
        limits = jnp.broadcast_to(np.array(self._sparse_shape), indices.shape)
        wide = indices.astype(limits.dtype)
        return ((wide >= -limits) & (wide < limits)).all(-1)

    def _scatter(self, values: Array, indices: Array, kept: Sequence[int]) -> Array:
        """Adds up one array's `values`, with any trailing axes, over the sparse axes that are not kept."""
        inside = jnp.expand_dims(self._in_range(indices), tuple(range(1, values.ndim)))
        values = jnp.where(inside, values, jnp.zeros((), values.dtype))
        if not kept:
            return values.sum(0, dtype=values.dtype)
        total = jnp.zeros((*(self._sparse_shape[axis] for axis in kept), *values.shape[1:]), values.dtype)
        return total.at[tuple(indices[:, axis] for axis in kept)].add(values, mode="drop")

    def todense(self) -> Array:
        """Returns the ordinary array."""
        return _over_batch(partial(self._scatter, kept=range(self.n_sparse)), self.n_batch)(self.data, self.indices)

    def astype(self, dtype: Any) -> "BCOO":
        """Returns the array with another dtype."""
        return self._with_data(self.data.astype(dtype))

    def block_until_ready(self) -> "BCOO":
        """Waits until the array has been computed, and returns it."""
        self.data.block_until_ready()
        self.indices.block_until_ready()
        return self

    def transpose(self, axes: Sequence[int] | None = None) -> "BCOO":
        """Returns the array with its axes in another order, by default reversed. Batch axes must stay in front."""
        order = canonicalize_axes(range(self.ndim)[::-1] if axes is None else axes, self.ndim, "BCOO.transpose")
        count = self.n_batch
        if len(order) != self.ndim:
            raise TypeError(f"BCOO.transpose: {order} must name each of the {self.ndim} axes.")
        if any(axis >= count for axis in order[:count]):
            raise NotImplementedError("BCOO.transpose cannot exchange a batch axis with a sparse one.")
        indices = self.indices.transpose(*order[:count], count, count + 1)[..., np.array(order[count:]) - count]
        parts = self.data.transpose(*order[:count], count), indices
        return BCOO(parts, shape=[self.shape[axis] for axis in order], unique_indices=self.unique_indices)

    def sum(self, axis: Any = None) -> Any:
        """Returns the sum over some axes: sparse while a sparse axis remains, and otherwise an ordinary array."""
        axes, count = canonicalize_axes(axis, self.ndim, "BCOO.sum"), self.n_batch
        data = jnp.where(self._in_range(self.indices), self.data, jnp.zeros((), self.dtype))
        batch_axes, kept = [a for a in axes if a < count], without(range(self.n_sparse), [a - count for a in axes])
        if not kept:
            return data.sum((*batch_axes, count))
        # The entries of the arrays that are summed join one list.
        behind, batch = range(count - len(batch_axes), count), without(self.shape[:count], batch_axes)
        entries = self.nse * math.prod(self.shape[a] for a in batch_axes)
        data = jnp.moveaxis(data, batch_axes, behind).reshape(*batch, entries)
        indices = jnp.moveaxis(self.indices[..., np.array(kept)], batch_axes, behind).reshape(
            *batch, entries, len(kept)
        )
        return BCOO((data.astype(int) if self.dtype == bool else data, indices), shape=without(self.shape, axes))

    def _at_entries(self, dense: Any, operation: str) -> Array:
        """Returns a dense operand's value at each entry, without broadcasting it."""
        dense = jnp.asarray(dense)
        if not dense.ndim:
            return dense
        if jnp.broadcast_shapes(dense.shape, self.shape) != self.shape:
            raise NotImplementedError(f"{self!r} {operation} {dense.aval} would have to broadcast the sparse array.")
        dense = jnp.expand_dims(dense, tuple(range(self.ndim - dense.ndim)))
        dense = jnp.broadcast_to(dense, self.shape[: self.n_batch] + dense.shape[self.n_batch :])

        def read(values: Array, indices: Array) -> Array:
            return values.at[tuple(indices.T)].get(mode="clip")

        return _over_batch(read, self.n_batch)(dense, self.indices)

    def __mul__(self, other: Any) -> "BCOO":
        return self._with_data(self.data * self._at_entries(other, "*")) if is_array_like(other) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "BCOO":
        return self._with_data(self.data / self._at_entries(other, "/")) if is_array_like(other) else NotImplemented

    def __neg__(self) -> "BCOO":
        return self._with_data(-self.data)

    def __matmul__(self, other: Any) -> Array:
        if not is_array_like(other):
            return NotImplemented
        dense, batch = jnp.asarray(other), self.shape[: self.n_batch]
        if not dense.ndim or not self.ndim or dense.shape[max(dense.ndim - 2, 0)] != self.shape[-1]:
            raise TypeError(
                f"The product of {self!r} and {dense.aval} needs equal sizes along the axes that it sums over."
            )
        if self.n_sparse == 0 or (dense.ndim > 2 and (self.n_sparse != 2 or dense.shape[:-2] != batch)):
            raise NotImplementedError(
                f"{self!r} @ {dense.aval} needs a vector, a matrix, or a matrix for each batch element."
            )

        def product(data: Array, indices: Array, right: Array = dense) -> Array:
            rows = right.at[indices[:, -1]].get(mode="fill", fill_value=0)
            return self._scatter(
                jnp.expand_dims(data, tuple(range(1, rows.ndim))) * rows, indices, range(self.n_sparse - 1)
            )

        return _over_batch(product, self.n_batch)(self.data, self.indices, *[dense] * (dense.ndim > 2))

    def __rmatmul__(self, other: Any) -> Array:
        if not is_array_like(other):
            return NotImplemented
        dense = jnp.asarray(other)
        if dense.ndim > 2 and not self.n_batch:
            flat = dense.reshape(math.prod(dense.shape[:-1]), dense.shape[-1]) @ self
            return flat.reshape(*dense.shape[:-1], *flat.shape[1:])
        flipped = self if self.ndim < 2 else self.transpose((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))
        result = flipped @ (dense if dense.ndim < 2 else dense.mT)
        return result.mT if min(self.ndim, dense.ndim) >= 2 else result
