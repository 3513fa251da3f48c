"""The formats that compute by way of `BCOO`."""

from collections.abc import Sequence
from typing import Any

from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.tree_nodes import register_pytree_node_class
from mini_jax.experimental.sparse._base import JAXSparse
from mini_jax.experimental.sparse._bcoo import BCOO


class _Matrix(JAXSparse):
    _fields = ("data", "indices", "indptr")
    indices: Array
    indptr: Array

    def __init__(self, args: tuple, *, shape: Sequence[int]) -> None:
        super().__init__(args, shape=shape)
        vars(self).update(zip(self._fields, map(jnp.asarray, args), strict=True))
        if self.ndim != 2 or self.data.ndim != 1:
            raise NotImplementedError(f"{type(self).__name__} holds one matrix, not an array of shape {self.shape}.")

    nse = property(lambda self: len(self.data))

    def tree_flatten(self) -> tuple[list, tuple]:
        return [getattr(self, name) for name in self._fields], self.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple, children: Sequence[Any]) -> Any:
        self = object.__new__(cls)
        vars(self).update(zip(cls._fields, children), shape=shape)
        return self

    def _expanded(self) -> Array:
        return jnp.searchsorted(self.indptr[1:], jnp.arange(self.nse), side="right")


@register_pytree_node_class
class COO(_Matrix):
    """A matrix in which `data[k]` stands at `row[k], col[k]`."""

    _fields = ("data", "row", "col")
    row: Array
    col: Array

    def to_bcoo(self) -> BCOO:
        return BCOO((self.data, jnp.stack([self.row, self.col], -1)), shape=self.shape)


@register_pytree_node_class
class CSR(_Matrix):
    """A matrix whose row `i` has the entries from `indptr[i]` to `indptr[i + 1]`, in the columns `indices`."""

    def to_bcoo(self) -> BCOO:
        return BCOO((self.data, jnp.stack([self._expanded(), self.indices], -1)), shape=self.shape)


@register_pytree_node_class
class CSC(_Matrix):
    """A matrix whose column `j` has the entries from `indptr[j]` to `indptr[j + 1]`, in the rows `indices`."""

    def to_bcoo(self) -> BCOO:
        return BCOO((self.data, jnp.stack([self.indices, self._expanded()], -1)), shape=self.shape)


@register_pytree_node_class
class BCSR(_Matrix):
    """A matrix with compressed rows, as `CSR`."""

    def to_bcoo(self) -> BCOO:
        return BCOO((self.data, jnp.stack([self._expanded(), self.indices], -1)), shape=self.shape)
