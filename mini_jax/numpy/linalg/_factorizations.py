"""The Cholesky, QR, eigenvalue and singular value decompositions."""

from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._staged.fused import fused
from mini_jax.lax import linalg as lax_linalg
from mini_jax.lax.linalg._eigh import decompose_hermitian
from mini_jax.lax.linalg._matrices import adjoint, as_row, cast, inexact_matrices, phase, transposed
from mini_jax.lax.linalg._qr import packed_qr
from mini_jax.lax.linalg._spectral import index_range

__all__ = ["cholesky", "eig", "eigh", "eigvals", "eigvalsh", "qr", "svd", "svdvals"]


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


@fused("upper", "symmetrize_input")
def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """Returns the lower Cholesky factor, or its adjoint if `upper`. It is NaN unless `a` is positive definite.

    `a` is first averaged with its adjoint; without `symmetrize_input`, only the factor's own triangle is read.
    """
    (a,) = inexact_matrices("cholesky", a, square=True)
    if upper:
        return transposed(lax_linalg.cholesky(transposed(a), symmetrize_input=symmetrize_input))
    return lax_linalg.cholesky(a, symmetrize_input=symmetrize_input)


@fused("mode")
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    """Returns `(Q, R)`, with a square `Q` if `mode` is "complete". "r" gives `R` alone, and "raw" a packed form."""
    (a,) = inexact_matrices("qr", a)
    if mode == "raw":
        packed, taus = packed_qr(a)
        return QRResult(transposed(packed), taus)
    if mode not in ("reduced", "full", "complete", "r"):
        raise ValueError(f"qr: mode is 'reduced', 'complete', 'r' or 'raw', not {mode!r}.")
    q, r = lax_linalg.qr(a, full_matrices=mode == "complete")
    return r if mode == "r" else QRResult(q, r)


@fused()
def eig(a: ArrayLike) -> EigResult:
    """Returns the eigenvalues of a square matrix and, as columns, its right eigenvectors. Both are always complex."""
    return EigResult(*lax_linalg.eig(*inexact_matrices("eig", a, square=True), compute_left_eigenvectors=False))


@fused()
def eigvals(a: ArrayLike) -> Array:
    """Returns the eigenvalues of a square matrix, which are always complex."""
    (a,) = inexact_matrices("eigvals", a, square=True)
    return lax_linalg.eig(a, compute_left_eigenvectors=False, compute_right_eigenvectors=False)[0]


def _hermitian(caller: str, a: ArrayLike, uplo: str | None, symmetrize: bool, vectors: bool) -> list[Array]:
    if uplo not in (None, "L", "U", "l", "u"):
        raise ValueError(f"{caller}: UPLO is 'L' or 'U', not {uplo!r}.")
    (a,) = inexact_matrices(caller, a, square=True)
    return decompose_hermitian(a, uplo not in ("U", "u"), symmetrize, vectors)


@fused("UPLO", "symmetrize_input")
def eigh(a: ArrayLike, UPLO: str | None = None, symmetrize_input: bool = True) -> EighResult:
    """Returns the ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    `a` is first averaged with its adjoint; without `symmetrize_input`, only the triangle that `UPLO` names is read.
    """
    return EighResult(*reversed(_hermitian("eigh", a, UPLO, symmetrize_input, True)))


@fused("UPLO", "symmetrize_input")
def eigvalsh(a: ArrayLike, UPLO: str | None = "L", *, symmetrize_input: bool = True) -> Array:
    """Returns the eigenvalues that `eigh` would, at less cost."""
    return _hermitian("eigvalsh", a, UPLO, symmetrize_input, False)[0]


def _hermitian_svd(a: ArrayLike, compute_uv: bool, subset_by_index: Any) -> Any:
    *vectors, w = _hermitian("svd with hermitian=True", a, None, True, compute_uv)
    order = jnp.argsort(ops.abs(w), axis=-1)[..., ::-1][..., index_range("svd", subset_by_index, w.shape[-1])]
    w = jnp.take_along_axis(w, order, -1)
    if not compute_uv:
        return ops.abs(w)
    u = jnp.take_along_axis(vectors[0], as_row(order), -1)
    return SVDResult(u, ops.abs(w), adjoint(u * cast(as_row(phase(w)), u)))


@fused("full_matrices", "compute_uv", "hermitian", "subset_by_index")
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    hermitian: bool = False,
    subset_by_index: tuple[int, int] | None = None,
) -> Any:
    """Returns `(U, S, Vh)` such that `a == U @ diag(S) @ Vh`, with `S` descending; or only `S`, unless `compute_uv`.

    `subset_by_index=(start, stop)` keeps a slice of the values and their vectors.
    """
    if hermitian:
        return _hermitian_svd(a, compute_uv, subset_by_index)
    (a,) = inexact_matrices("svd", a)
    result = lax_linalg.svd(a, full_matrices=full_matrices, compute_uv=compute_uv, subset_by_index=subset_by_index)
    return SVDResult(*result) if compute_uv else result


def svdvals(x: ArrayLike, /) -> Array:
    """Returns the singular values, in descending order."""
    return svd(x, compute_uv=False)
