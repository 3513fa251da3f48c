"""Eigenvalues and eigenvectors of general matrices."""

import enum
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax.linalg._family import MatrixOp
from mini_jax.lax.linalg._kernels import STATUS, Result, magma_mode, native, vectors_mode
from mini_jax.lax.linalg._lu import solve
from mini_jax.lax.linalg._matrices import (
    adjoint,
    as_column,
    as_row,
    cast,
    conj,
    diagonal,
    matrix_axes,
    nan_unless,
    per_matrix,
    product,
)
from mini_jax.lax.linalg._spectral import over_gaps

__all__ = ["EigImplementation", "eig", "eig_p"]


class EigImplementation(enum.Enum):
    """Who computes `eig` for a GPU: MAGMA if it is named, and otherwise LAPACK on the host."""

    CUSOLVER = "cusolver"
    MAGMA = "magma"
    LAPACK = "lapack"


def _perturb(w: Array, v: Array, da: Array) -> tuple[Array, Array]:
    """Returns the tangents of eigenvalues and right eigenvectors."""
    coupling = solve(v, product(da, v))
    dv = product(v, over_gaps(coupling, w))
    # LAPACK keeps each vector's length at 1, and its largest element real.
    rows = v.ndim - 2
    largest = ops.iota(dtypes.int32, v.shape, rows) == as_row(ops.argmax(ops.abs(v), rows, dtypes.int32))
    stretch = ops.reduce_sum(ops.real(conj(v) * dv), [rows])
    turn, head = (ops.reduce_sum(ops.select(largest, x, 0), [rows]) for x in (ops.imag(dv), ops.real(v)))
    return diagonal(coupling), dv - v * as_row(ops.complex(stretch, turn / head))


def _excess_scale(a: Array) -> Array:
    """Returns the power of two by which each matrix is huge or tiny, which is 1 for an ordinary one.

    LAPACK would scale such a matrix itself, but some of its builds then leave the eigenvalues in the wrong unit.
    """
    largest = ops.reduce_max(ops.abs(a), matrix_axes(a))
    exponent, limit = ops.exponent(largest), int(dtypes.finfo(largest.dtype).maxexp) // 4
    return ops.ldexp(ops.full_like(largest, 1), exponent - ops.clamp(-limit, exponent, limit))


class _Eig(MatrixOp):
    multiple_results, square = True, True

    def results(self, a: Any, *, left: bool, right: bool, use_magma: bool | None = None) -> list[Result]:
        dtype = dtypes.to_complex(a.dtype)
        return [(a.shape[-1:], dtype), *[(a.shape[-2:], dtype)] * (left + right)]

    def _geev(self, target: str, a: Array, wanted: tuple[bool, bool], **options: Any) -> list[Array]:
        parts = [(a.shape[-1:], a.dtype)] * (1 if a.aval.kind == "c" else 2)
        results = [*parts, *self.results(a, left=True, right=True)[1:], STATUS]
        unit = _excess_scale(a)
        *w, left, right, status = native(target, [a / cast(per_matrix(unit), a)], results, in_place=(), **options)
        w = [part * cast(as_column(unit), part) for part in w]
        vectors = [v for v, flag in zip((left, right), wanted) if flag]
        return [nan_unless(status == 0, x) for x in (ops.complex(*w) if len(w) == 2 else w[0], *vectors)]

    def cpu(self, a: Array, *, left: bool, right: bool, use_magma: bool | None) -> list[Array]:
        modes = {"compute_left": vectors_mode(left), "compute_right": vectors_mode(right)}
        return self._geev("lapack_?geev_ffi", a, (left, right), **modes)

    def cuda(self, a: Array, *, left: bool, right: bool, use_magma: bool | None) -> list[Array]:
        target = "cuhybrid_eig_comp" if a.aval.kind == "c" else "cuhybrid_eig_real"
        return self._geev(target, a, (left, right), left=left, right=right, magma=magma_mode(use_magma))

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, left: bool, right: bool, **params: Any) -> Any:
        if not primals[0].size:
            return super().jvp(primals, tangents, left=left, right=right, **params)
        w, *vectors = self.bind(*primals, left=left, right=True, **params)
        da = cast(tangents[0], w)
        dw, dv = _perturb(w, vectors[-1], da)
        changes = [_perturb(conj(w), vectors[0], adjoint(da))[1], dv] if left else [dv]
        return [w, *vectors[: left + right]], [dw, *changes[: left + right]]


eig_p = _Eig("eig")


def eig(
    x: ArrayLike,
    *,
    compute_left_eigenvectors: bool = True,
    compute_right_eigenvectors: bool = True,
    enable_eigvec_derivs: bool = False,
    implementation: EigImplementation | None = None,
    use_magma: bool | None = None,
) -> list[Array]:
    """Returns the eigenvalues, then the left and the right eigenvectors if they are asked for, all complex.

    Each vector is a column of length 1 whose largest element is real. The vectors of distinct eigenvalues can be
    differentiated whatever `enable_eigvec_derivs` says. An accelerator hands it to the host.
    """
    if implementation is not None:
        use_magma = EigImplementation(implementation) is EigImplementation.MAGMA
    left, right = bool(compute_left_eigenvectors), bool(compute_right_eigenvectors)
    return eig_p.bind(x, left=left, right=right, use_magma=use_magma)
