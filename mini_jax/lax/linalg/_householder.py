"""Householder reflections `I - tau v vᴴ`, packed as in LAPACK: each `v` lies below a diagonal, less its leading 1."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_arrays
from mini_jax.lax._length import length
from mini_jax.lax.linalg._family import MatrixOp
from mini_jax.lax.linalg._kernels import Result, like, native, rewritten
from mini_jax.lax.linalg._matrices import (
    adjoint,
    as_column,
    block,
    cast,
    conj,
    from_diagonal,
    identity,
    product,
    real,
    tril,
)
from mini_jax.lax.linalg._triangular import triangular_solve

__all__ = ["householder_product", "householder_product_p", "ormqr", "ormqr_p"]


def reflect_column(a: Array, column: Array, top: Array) -> tuple[Array, Array, Array]:
    """Reflects one matrix's later columns so as to zero a column below the row `top`, and packs `v` there.

    Returns the matrix, `v` as a column, and `tau`.
    """
    rows, columns = (ops.iota(dtypes.int32, (size,)) for size in a.shape)
    x = a[:, column]
    head, tail = x[top], ops.select(rows > top, x, 0)
    idle = ops.reduce_and(tail == 0, [0]) & (head == cast(real(head), a))
    size = length(ops.select(rows >= top, x, 0), [0])
    # The new head has the sign opposite to the old, so that their difference does not cancel.
    new_head = cast(ops.select(idle, real(head), ops.select(real(head) < 0, size, -size)), a)
    tau = ops.select(idle, 0, (new_head - head) / ops.select(idle, 1, new_head))
    tail = tail / ops.select(idle, 1, head - new_head)
    v = as_column(ops.select(rows == top, 1, tail))
    a = ops.select((columns > column)[None], a - v * conj(tau) * product(adjoint(v), a), a)
    return a.at[:, column].set(ops.select(rows > top, tail, x).at[top].set(new_head)), v, tau


def _apply(a: Array, taus: Array, c: Array, left: bool, transpose: bool) -> Array:
    """Multiplies `c` by the product of all the reflections at once, which is `I - V T Vᴴ` for a triangular `T`."""
    m, k = a.shape[-2], taus.shape[-1]
    v = tril(block(a, m, k), -1) + identity(a, m, k)
    overlaps = as_column(taus) * product(adjoint(v), v)
    t = triangular_solve(overlaps, from_diagonal(taus), left_side=True, unit_diagonal=True)
    t = adjoint(t) if transpose else t
    return c - (product(v, product(t, product(adjoint(v), c))) if left else product(c, v, t, adjoint(v)))


class _HouseholderProduct(MatrixOp):
    ranks = (2, 1)

    def results(self, a: ShapedArray, taus: ShapedArray) -> list[Result]:
        if not a.shape[-2] >= a.shape[-1] >= taus.shape[-1]:
            raise ValueError(f"householder_product needs rows >= columns >= reflections, but got {a} and {taus}.")
        return [like(a)]

    def empty(self, outs: Sequence[ShapedArray], a: Array, taus: Array) -> list[Array]:
        return [identity(a)]

    def cpu(self, a: Array, taus: Array) -> Array:
        return native("lapack_?ungqr_ffi" if a.aval.kind == "c" else "lapack_?orgqr_ffi", [a, taus], [like(a)])[0]

    def cuda(self, a: Array, taus: Array) -> Array:
        return native("cusolver_orgqr_ffi", [a, taus], [like(a)])[0]

    def tpu(self, a: Array, taus: Array) -> Array:
        return rewritten("ProductOfElementaryHouseholderReflectors", [a, taus], [like(a)])[0]

    def portable(self, a: Array, taus: Array) -> Array:
        return _apply(a, taus, identity(a), True, False)


class _Ormqr(MatrixOp):
    ranks = (2, 1, 2)

    def results(
        self, a: ShapedArray, taus: ShapedArray, c: ShapedArray, *, left: bool, transpose: bool
    ) -> list[Result]:
        if c.shape[-2 if left else -1] != a.shape[-2] or taus.shape[-1] > min(a.shape[-2:]):
            raise ValueError(
                f"ormqr: {a} takes at most {min(a.shape[-2:])} taus and a c with {a.shape[-2]} "
                f"{'rows' if left else 'columns'}, but got {taus} and {c}."
            )
        return [like(c)]

    def cpu(self, a: Array, taus: Array, c: Array, **flags: Any) -> Array:
        target = "lapack_?unmqr_ffi" if a.aval.kind == "c" else "lapack_?ormqr_ffi"
        return native(target, [a, taus, c], [like(c)], in_place=[2], **flags)[0]

    def cuda(self, a: Array, taus: Array, c: Array, **flags: Any) -> Array:
        return native("cusolver_ormqr_ffi", [a, taus, c], [like(c)], in_place=[2], **flags)[0]

    def portable(self, a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> Array:
        return _apply(a, taus, c, left, transpose)


householder_product_p, ormqr_p = _HouseholderProduct("householder_product"), _Ormqr("ormqr")


def householder_product(a: ArrayLike, taus: ArrayLike) -> Array:
    """Returns the first columns, as many as `a` has, of the product of the reflections packed in `a` and `taus`."""
    return householder_product_p.bind(a, taus)


def ormqr(a: ArrayLike, taus: ArrayLike, c: ArrayLike, *, left: bool = True, transpose: bool = False) -> Array:
    """Returns `q @ c`, or `c @ q` unless `left`, without forming the product `q` of the reflections in `a` and `taus`.

    With `transpose`, the adjoint of `q` is used.
    """
    a, taus, c = as_arrays("ormqr", a, taus, c)
    out = ormqr_p.bind(a, taus, c, left=bool(left), transpose=bool(transpose))
    return out if taus.size else c
