"""The primitive behind a sparse matrix times a dense one, which a platform can compute in its own way."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op
from mini_jax._core.propagation import Correspondence, Types
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax._ops.families import Dims
from mini_jax._ops.scattering import total_dtype
from mini_jax._transforms.vmap import vmap
from mini_jax.experimental.sparse._entries import add_up, inside, masked, multiply, owners, take


def _positions(rows: Array, columns: Array, width: int, height: int, compressed: bool) -> tuple[Array, Array]:
    """Returns the row and the column of each entry. For padding both are -1."""
    if compressed:
        rows, columns = owners(rows, len(columns)), ops.as_positions(columns, width)
    stored = inside([rows, columns], (height, width))
    return masked(rows, stored, -1), masked(columns, stored, -1)


def scaled(x: Array, factors: Array) -> Array:
    """Multiplies each row by its factor."""
    return multiply(ops.expand_dims(factors, range(1, x.ndim)), x)


class _SparseProduct(Op):
    """Adds `data[k] * x[columns[k]]` to the row `rows[k]` of `height` zeros, unless either position is out of range.

    If `compressed`, `rows` holds instead where each row's entries start, and then where the last ends. The columns
    are then a user's own, and a negative one counts from the end.
    """

    def infer(
        self,
        data: ShapedArray,
        rows: ShapedArray,
        columns: ShapedArray,
        x: ShapedArray,
        *,
        height: int,
        compressed: bool,
    ) -> ShapedArray:
        self.require(dtypes.ANY, data, x)
        if data.ndim != 1 or columns.shape != data.shape or rows.shape != ((height + 1,) if compressed else data.shape):
            raise TypeError(f"{self.name}: {data}, {rows} and {columns} do not describe a matrix of {height} rows.")
        return ShapedArray((height, *x.shape[1:]), x.dtype)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return [None, *range(1, out.ndim)] if position == 3 else [None]

    def expand(self, data: Array, rows: Array, columns: Array, x: Array, *, height: int, compressed: bool) -> Array:
        rows, columns = _positions(rows, columns, len(x), height, compressed)
        return add_up(scaled(take(x, columns), data), rows, height)

    def expansion(self, avals: Sequence[ShapedArray]) -> Any:
        """A large product stays whole until the last pass."""
        return self.expand if avals[0].small and avals[3].small else None

    def legalize(self, out: ShapedArray, *operands: Array, **params: Any) -> Array:
        return self.expand(*operands, **params)

    def host(
        self, data: np.ndarray, rows: np.ndarray, columns: np.ndarray, x: np.ndarray, *, height: int, compressed: bool
    ) -> np.ndarray:
        if compressed:
            rows, columns = rows.searchsorted(np.arange(len(data)), "right") - 1, columns + len(x) * (columns < 0)
        kept = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < len(x))
        totals = np.zeros((height, *x.shape[1:]), total_dtype(x.dtype, len(data)))
        np.add.at(totals, rows[kept], (x[columns[kept]].T * data[kept]).T.astype(totals.dtype))
        return totals

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        (data, rows, columns, x), (data_tangent, _, _, x_tangent) = primals, tangents
        factors = [(a, b) for a, b in ((data_tangent, x), (data, x_tangent)) if is_nonzero(a) and is_nonzero(b)]
        terms = [self.bind(a, rows, columns, b, **params) for a, b in factors]
        return self.bind(*primals, **params), functools.reduce(ops.add, terms)

    def transpose(self, cotangent: Any, data: Any, rows: Any, columns: Any, x: Any, **params: Any) -> list[Any]:
        rows, columns = _positions(rows, columns, x.aval.shape[0], **params)
        if is_linear(x):
            return [None, None, None, sparse_product(data, columns, rows, cotangent, x.aval.shape[0])]
        terms = ops.mul(take(cotangent, rows), take(x, columns))
        return [ops.reduce_sum(terms, range(1, terms.ndim)), None, None, None]

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, int]:
        if dims[3] is None or any(dim is not None for dim in dims[:3]):
            return vmap(functools.partial(self.expand, **params), tuple(dims))(*args), 0
        return self.bind(*args[:3], ops.moveaxis(args[3], dims[3], -1), **params), args[3].ndim - 1


sparse_product_p = _SparseProduct("sparse_product")


def sparse_product(data: Array, rows: Array, columns: Array, x: Array, height: int, compressed: bool = False) -> Array:
    """Returns a sparse matrix times an array of its dtype. Positions are signed, and have 32 bits or more."""
    return sparse_product_p.bind(data, rows, columns, x, height=height, compressed=compressed)
