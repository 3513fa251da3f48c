"""Reductions to Hessenberg and tridiagonal form, which keep a matrix's eigenvalues."""

from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax.linalg._family import MatrixOp
from mini_jax.lax.linalg._householder import reflect_column
from mini_jax.lax.linalg._kernels import STATUS, Result, like, native, triangle
from mini_jax.lax.linalg._matrices import (
    adjoint,
    diagonal,
    for_each,
    matrix_axes,
    mirrored,
    nan_unless,
    offsets,
    over_batch,
    product,
    real,
)

__all__ = ["hessenberg", "hessenberg_p", "tridiagonal", "tridiagonal_p"]


def _reflect_both_sides(a: Array) -> list[Array]:
    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, v, tau = reflect_column(state[0], k, k + 1)
        return a - product(a, v) * tau * adjoint(v), state[1].at[k].set(tau)

    count = a.shape[0] - 1
    return list(for_each(count, step, (a, ops.full((count,), 0, a.dtype))))


class _Hessenberg(MatrixOp):
    multiple_results, square = True, True

    def results(self, a: Any) -> list[Result]:
        return [like(a), ((max(a.shape[-1] - 1, 0),), a.dtype)]

    def cpu(self, a: Array) -> list[Array]:
        *results, status = native("lapack_?gehrd_ffi", [a], [*self.results(a), STATUS], low=1, high=a.shape[-1])
        return [nan_unless(status == 0, x) for x in results]

    def portable(self, a: Array) -> list[Array]:
        return over_batch(self.name, _reflect_both_sides, [a], self.ranks)


class _Tridiagonal(MatrixOp):
    multiple_results, square = True, True

    def results(self, a: Any, *, lower: bool = True) -> list[Result]:
        n, real_dtype = a.shape[-1], dtypes.to_real(a.dtype)
        return [like(a), ((n,), real_dtype), ((max(n - 1, 0),), real_dtype), ((max(n - 1, 0),), a.dtype)]

    def _sytrd(self, target: str, a: Array, **options: Any) -> list[Array]:
        *results, status = native(target, [a], [*self.results(a), STATUS], **options)
        return [nan_unless(status == 0, x) for x in results]

    def cpu(self, a: Array, *, lower: bool) -> list[Array]:
        return self._sytrd("lapack_?hetrd_ffi" if a.aval.kind == "c" else "lapack_?sytrd_ffi", a, uplo=triangle(lower))

    def cuda(self, a: Array, *, lower: bool) -> list[Array]:
        return self._sytrd("cusolver_sytrd_ffi", a, lower=lower)

    def portable(self, a: Array, *, lower: bool) -> list[Array]:
        if not lower:  # The same steps, from the opposite corner.
            results = self.portable(ops.rev(a, matrix_axes(a)), lower=True)
            return [ops.rev(x, range(a.ndim - 2, x.ndim)) for x in results]
        packed, taus = hessenberg_p.portable(mirrored(a))
        packed = ops.select(offsets(*a.shape[-2:]) <= 0, packed, a)
        return [packed, real(diagonal(packed)), real(diagonal(packed[..., 1:, :])), taus]


hessenberg_p, tridiagonal_p = _Hessenberg("hessenberg"), _Tridiagonal("tridiagonal")


def hessenberg(a: ArrayLike) -> tuple[Array, Array]:
    """Returns `(packed, taus)`: the Hessenberg form of `a`, with the reflections that gave it below the subdiagonal."""
    return tuple(hessenberg_p.bind(a))


def tridiagonal(a: ArrayLike, *, lower: bool = True) -> tuple[Array, Array, Array, Array]:
    """Returns `(packed, d, e, taus)`: the real diagonal `d` and off-diagonal `e` of a Hermitian `a`'s tridiagonal form.

    Only the triangle that `lower` names is read, and in `packed` it holds the form and the reflections that gave it.
    """
    return tuple(tridiagonal_p.bind(a, lower=bool(lower)))
