"""The singular value decomposition."""

import enum
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, min_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._staged.fused import fused
from mini_jax.lax.linalg._eigh import EighImplementation, eigh
from mini_jax.lax.linalg._family import MatrixOp
from mini_jax.lax.linalg._kernels import STATUS, Result, like, native
from mini_jax.lax.linalg._matrices import (
    adjoint,
    as_column,
    as_row,
    block,
    cast,
    conj,
    diagonal,
    from_diagonal,
    identity,
    on_diagonal,
    phase,
    product,
    real,
)
from mini_jax.lax.linalg._qdwh import qdwh
from mini_jax.lax.linalg._qr import qr
from mini_jax.lax.linalg._spectral import guarded, index_range, over, over_gaps

__all__ = ["SvdAlgorithm", "svd", "svd_p"]

_LARGEST_FOR_JACOBI = 1024  # On a GPU, the QR iteration is quicker beyond this size.
_LARGEST_BATCHED_JACOBI = 32  # cuSOLVER's routine for such matrices computes only full factors.


class SvdAlgorithm(enum.Enum):
    """The algorithms of `svd`. A device that lacks one uses its own default."""

    DEFAULT = "default"
    QR = "QR"
    JACOBI = "Jacobi"
    POLAR = "polar"
    DIVIDE_AND_CONQUER = "divide_and_conquer"


def _factor_types(a: Any, full: bool) -> list[Result]:
    """Returns the types of `s`, `u` and `vh`."""
    m, n = a.shape[-2:]
    k = min_dim(m, n)
    return [((k,), dtypes.to_real(a.dtype)), ((m, m if full else k), a.dtype), ((n if full else k, n), a.dtype)]


def _by_polar(a: Array, full: bool, method: EighImplementation) -> list[Array]:
    """Decomposes a tall matrix through the eigenvectors of its polar factor (Nakatsukasa and Higham, 2013)."""
    m, n = a.shape[-2:]
    outer, r = qr(a, full_matrices=full)
    unitary, positive, _, _ = qdwh(block(r, n, n))
    v, w = eigh(positive, implementation=method)
    s, v = ops.rev(ops.max(w, 0), [w.ndim - 1]), ops.rev(v, [v.ndim - 1])
    # The columns that belong to vanishing singular values are not yet orthonormal.
    u, r = qr(product(unitary, v))
    u = product(block(outer, m, n), u * as_row(phase(diagonal(r))))
    return [s, ops.concatenate([u, outer[..., n:]], u.ndim - 1), adjoint(v), ops.scalar(0, dtypes.int32)]


def _as_tall(decompose: Any, a: Array) -> list[Array]:
    """Applies a method that takes no wide matrices."""
    if a.shape[-2] >= a.shape[-1]:
        return guarded(decompose, a)
    s, *vectors = guarded(decompose, adjoint(a))
    return [s, *map(adjoint, reversed(vectors))]


def _basis_tangent(basis: Array, spin: Array, moved: Array, inverse: Array) -> Array:
    """Returns the tangent of `u` (or `v`), given how it turns within its own span, and `moved = dA v` (or `dAᴴ u`)."""
    k = spin.shape[-1]
    thin, rest = basis[..., :k], basis[..., k:]
    tangent = product(thin, spin)
    if basis.shape[-2] > k:
        tangent = tangent + (moved - product(thin, product(adjoint(thin), moved))) * as_row(inverse)
    if not rest.shape[-1]:
        return tangent
    # The other columns are any basis of what is left, so they are taken to turn as little as they can.
    return ops.concatenate([tangent, -product(thin, product(adjoint(tangent), rest))], basis.ndim - 1)


class _SVD(MatrixOp):
    """Gives `s`, and with `compute_uv` also `u` and `vh`."""

    multiple_results = True

    def results(self, a: Any, *, full_matrices: bool, compute_uv: bool, algorithm: SvdAlgorithm) -> list[Result]:
        return _factor_types(a, full_matrices)[: 3 if compute_uv else 1]

    def empty(self, outs: Sequence[ShapedArray], a: Array, **params: Any) -> list[Array]:
        return [ops.zeros(outs[0]), *map(identity, outs[1:])]

    def cpu(self, a: Array, *, full_matrices: bool, compute_uv: bool, algorithm: SvdAlgorithm) -> list[Array]:
        if algorithm is SvdAlgorithm.POLAR:
            return self.portable(a, full_matrices=full_matrices, compute_uv=compute_uv)
        target = "lapack_?gesvd_ffi" if algorithm is SvdAlgorithm.QR else "lapack_?gesdd_ffi"
        mode = b"N" if not compute_uv else b"A" if full_matrices else b"S"
        results = [like(a), *_factor_types(a, full_matrices), STATUS]
        return guarded(lambda a: native(target, [a], results, mode=mode)[1:], a)[: 3 if compute_uv else 1]

    def cuda(self, a: Array, *, full_matrices: bool, compute_uv: bool, algorithm: SvdAlgorithm) -> list[Array]:
        def gesvd(a: Array) -> list[Array]:
            s, *vectors = _factor_types(a, full_matrices)
            results = [like(a), s, *(vectors if compute_uv else [(None, a.dtype)] * 2), STATUS]
            options: dict[str, Any] = {"full_matrices": full_matrices, "compute_uv": compute_uv, "transposed": False}
            _, values, u, vh, status = native("cusolver_gesvd_ffi", [a], results, **options)
            return [values, u, vh, status] if compute_uv else [values, status]

        def giving_v(target: str, full: bool) -> list[Array]:
            s, u, (shape, dtype) = _factor_types(a, full)
            results = [like(a), s, u, (shape[::-1], dtype), STATUS]
            options: dict[str, Any] = {"full_matrices": full, "compute_uv": compute_uv}
            values, left, right = guarded(lambda a: native(target, [a], results, **options)[1:], a)
            wanted = [shape for shape, _ in _factor_types(a, full_matrices)]
            return [values, block(left, *wanted[1]), block(adjoint(right), *wanted[2])] if compute_uv else [values]

        size = max(a.shape[-2:])
        if algorithm is SvdAlgorithm.POLAR:
            return giving_v("cusolver_gesvdp_ffi", full_matrices)
        if algorithm is SvdAlgorithm.JACOBI or (algorithm is not SvdAlgorithm.QR and size <= _LARGEST_FOR_JACOBI):
            return giving_v("cusolver_gesvdj_ffi", full_matrices or size <= _LARGEST_BATCHED_JACOBI)
        return _as_tall(gesvd, a)

    def portable(self, a: Array, *, full_matrices: bool, compute_uv: bool, **params: Any) -> list[Array]:
        return _as_tall(lambda a: _by_polar(a, full_matrices, EighImplementation.JACOBI), a)[: 3 if compute_uv else 1]

    def tpu(self, a: Array, *, full_matrices: bool, compute_uv: bool, algorithm: SvdAlgorithm) -> list[Array]:
        method = EighImplementation.JACOBI if algorithm is SvdAlgorithm.JACOBI else EighImplementation.QDWH
        return _as_tall(lambda a: _by_polar(a, full_matrices, method), a)[: 3 if compute_uv else 1]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, compute_uv: bool, **params: Any) -> Any:
        if not primals[0].size:
            return super().jvp(primals, tangents, compute_uv=compute_uv, **params)
        (s, u, vh), (da,) = self.bind(*primals, compute_uv=True, **params), tangents
        k, v = s.shape[-1], adjoint(vh)
        moved = product(da, v[..., :k])
        if not compute_uv:
            return [s], [ops.reduce_sum(real(conj(u) * moved), [u.ndim - 2])]
        coupling = product(adjoint(u[..., :k]), moved)
        inverse = cast(ops.select(s == 0, 0, 1 / ops.select(s == 0, 1, s)), u)
        # The coupling's Hermitian part turns u and v together, and its skew part turns them apart.
        skew, same = coupling - adjoint(coupling), on_diagonal(coupling)
        together = over_gaps(coupling + adjoint(coupling), s)
        apart = ops.select(same, 0, over(skew, cast(ops.select(same, 1, as_row(s) + as_column(s)), u)))
        phases = from_diagonal(diagonal(skew) * inverse)  # A pair's common phase is free: u takes all of the change.
        du = _basis_tangent(u, (together + apart + phases) * 0.5, moved, inverse)
        dv = _basis_tangent(v, (together - apart) * 0.5, product(adjoint(da), u[..., :k]), inverse)
        return [s, u, vh], [real(diagonal(coupling)), du, adjoint(dv)]


svd_p = _SVD("svd")


@fused("full_matrices", "compute_uv", "subset_by_index", "algorithm")
def svd(
    x: ArrayLike,
    *,
    full_matrices: bool = True,
    compute_uv: bool = True,
    subset_by_index: tuple[int, int] | None = None,
    algorithm: SvdAlgorithm | None = None,
) -> Any:
    """Returns `(u, s, vh)` such that `x == u @ diag(s) @ vh`, with `s` descending; or only `s`, unless `compute_uv`.

    `subset_by_index=(start, stop)` keeps a slice of the values and their vectors.
    """
    algorithm, full = SvdAlgorithm(algorithm or "default"), bool(full_matrices and compute_uv)
    s, *vectors = svd_p.bind(x, full_matrices=full, compute_uv=bool(compute_uv), algorithm=algorithm)
    wanted = index_range("svd", subset_by_index, s.shape[-1])
    if not compute_uv:
        return s[..., wanted]
    if wanted in (slice(None), slice(0, s.shape[-1])):
        return vectors[0], s, vectors[1]
    if full:
        raise ValueError("svd: a subset_by_index needs full_matrices=False.")
    return vectors[0][..., wanted], s[..., wanted], vectors[1][..., wanted, :]
