"""What `COO`, `CSR` and `CSC` share: each is one matrix, in three vectors."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axes
from mini_jax.experimental.sparse._base import JAXSparse, as_indices
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._layout import sparser
from mini_jax.experimental.sparse._products import bcoo_dot_general


class Matrix(JAXSparse):
    _buffers: tuple[str, str, str]
    _static: tuple[str, ...] = ("shape",)

    def __init__(self, args: tuple, *, shape: Sequence[int]) -> None:
        super().__init__(args, shape=shape)
        (data, first, second), name = args, type(self).__name__
        buffers = jnp.asarray(data), as_indices(first, name), as_indices(second, name)
        vars(self).update(zip(self._buffers, buffers))
        shapes = [x.shape for x in buffers]
        if self.ndim != 2 or len(shapes[0]) != 1 or shapes[1:] != [shapes[0], (self._last_length(),)]:
            given = ", ".join(f"{name} {x.aval}" for name, x in zip(self._buffers, buffers))
            raise ValueError(f"{name}: {given} do not describe a matrix of shape {self.shape}.")

    def _last_length(self) -> int:
        """Returns how long the last buffer must be."""
        raise NotImplementedError

    def _transposed(self) -> "Matrix":
        raise NotImplementedError

    @classmethod
    def _from_matrix(cls, mat: BCOO) -> Self:
        """Converts a `BCOO` with two axes, both sparse."""
        raise NotImplementedError

    def tree_flatten(self) -> tuple[list, tuple]:
        return [getattr(self, name) for name in self._buffers], tuple([getattr(self, name) for name in self._static])

    @classmethod
    def tree_unflatten(cls, aux_data: tuple, children: Sequence[Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(zip(cls._buffers + cls._static, (*children, *aux_data)))
        return self

    @classmethod
    def from_bcoo(cls, arr: BCOO) -> Self:
        """Returns a `BCOO` with two axes in this format."""
        if arr.ndim != 2:
            raise ValueError(f"A {cls.__name__} is a matrix, but this array has the shape {arr.shape}. Use a BCOO.")
        return cls._from_matrix(sparser(arr))

    @classmethod
    def _holding(cls, mat: BCOO) -> JAXSparse:
        return cls.from_bcoo(mat) if mat.ndim == 2 else mat

    @classmethod
    def fromdense(cls, mat: Any, *, nse: int | None = None, index_dtype: Any = np.int32) -> Self:
        """Returns the first `nse` non-zero entries, by rows. Under `jit` or `vmap`, `nse` must be given."""
        return cls.from_bcoo(BCOO.fromdense(mat, nse=nse, index_dtype=index_dtype))

    @classmethod
    def from_scipy_sparse(cls, mat: Any, *, index_dtype: Any = None) -> Self:
        """Returns the entries of a SciPy sparse matrix or array."""
        return cls.from_bcoo(BCOO.from_scipy_sparse(mat, index_dtype=index_dtype))

    def transpose(self, axes: Sequence[int] | None = None) -> Any:
        """Returns the transposed matrix, which shares the buffers."""
        if (order := canonicalize_axes((1, 0) if axes is None else axes, 2, "transpose")) not in ((0, 1), (1, 0)):
            raise TypeError(f"transpose: {order} must name both axes of {self!r}.")
        return self._transposed() if order[0] else self


def times(mat: Matrix, operand: Any, ndim: int, transpose: bool, caller: str) -> Array:
    """Returns a matrix, or its transpose, times a dense array with `ndim` axes."""
    if (x := jnp.asarray(operand)).ndim != ndim:
        raise ValueError(f"{caller} multiplies by a {'vector' if ndim == 1 else 'matrix'}, not by {x.aval}.")
    return bcoo_dot_general(mat, x, dimension_numbers=(((0 if transpose else 1,), (0,)), ((), ())))
