"""Eigenvalues and eigenvectors of Hermitian matrices."""

import enum
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.lax._length import yardstick
from mini_jax.lax.linalg._family import MatrixOp
from mini_jax.lax.linalg._jacobi import diagonalize
from mini_jax.lax.linalg._kernels import STATUS, Result, like, native, rewritten, triangle, vectors_mode
from mini_jax.lax.linalg._matrices import (
    adjoint,
    cast,
    conj,
    diagonal,
    hermitian_part,
    mirrored,
    over_batch,
    product,
    real,
)
from mini_jax.lax.linalg._spectral import guarded, index_range, over_gaps

__all__ = ["EighImplementation", "eigh", "eigh_p"]


class EighImplementation(enum.Enum):
    """The algorithms of `eigh`. A device that lacks one uses its own default."""

    QR = "qr"
    JACOBI = "jacobi"
    QDWH = "qdwh"


_CUSOLVER_ALGORITHMS = {EighImplementation.QR: b"\x01", EighImplementation.JACOBI: b"\x02"}


class _Eigh(MatrixOp):
    """Takes a whole Hermitian matrix. It gives the vectors, if they are wanted, and then the values."""

    multiple_results, square = True, True

    def results(self, a: Any, *, vectors: bool = True, **params: Any) -> list[Result]:
        return [like(a), (a.shape[-1:], dtypes.to_real(a.dtype))][not vectors :]

    def _syevd(self, target: str, a: Array, vectors: bool, **options: Any) -> list[Array]:
        return guarded(lambda a: native(target, [a], [*self.results(a), STATUS], **options), a)[not vectors :]

    def cpu(self, a: Array, *, vectors: bool, lower: bool, implementation: Any) -> list[Array]:
        if implementation is EighImplementation.JACOBI:
            return self.portable(a, vectors=vectors)
        target = "lapack_?heevd_ffi" if a.aval.kind == "c" else "lapack_?syevd_ffi"
        return self._syevd(target, a, vectors, mode=vectors_mode(vectors), uplo=triangle(lower))

    def cuda(self, a: Array, *, vectors: bool, lower: bool, implementation: Any) -> list[Array]:
        algorithm = _CUSOLVER_ALGORITHMS.get(implementation, b"\x00")
        return self._syevd("cusolver_syevd_ffi", a, vectors, lower=lower, algorithm=algorithm)

    def tpu(self, a: Array, *, vectors: bool, **params: Any) -> list[Array]:
        if dtypes.bits(dtypes.to_real(a.dtype)) > 32:
            return self.portable(a, vectors=vectors)

        def jacobi(a: Array) -> list[Array]:
            unit = yardstick(ops.reduce_max(ops.abs(a), [a.ndim - 2, a.ndim - 1]))  # XLA squares the elements.
            # The lower triangle, sorted values, at most 100 sweeps, and the tolerance.
            v, w = rewritten("Eigh", [a / cast(unit, a)[..., None, None]], self.results(a), "1,1,100,1e-6")
            return [v, w * unit[..., None], ops.scalar(0, dtypes.int32)]

        return guarded(jacobi, a)[not vectors :]

    def portable(self, a: Array, *, vectors: bool, **params: Any) -> list[Array]:
        return guarded(lambda a: over_batch(self.name, diagonalize, [a], self.ranks), a)[not vectors :]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, vectors: bool, **params: Any) -> tuple[Any, Any]:
        v, w = self.bind(*primals, vectors=True, **params)
        moved = product(tangents[0], v)
        if not vectors:
            return [w], [ops.reduce_sum(real(conj(v) * moved), [v.ndim - 2])]
        coupling = product(adjoint(v), moved)
        return [v, w], [product(v, over_gaps(coupling, w)), real(diagonal(coupling))]


eigh_p = _Eigh("eigh")


def decompose_hermitian(
    x: ArrayLike, lower: bool = True, symmetrize: bool = True, vectors: bool = True, implementation: Any = None
) -> list[Array]:
    """Returns the vectors, if they are wanted, and then the values."""
    x = as_array(x, "eigh")
    eigh_p.infer(x.aval)
    x = hermitian_part(x) if symmetrize else mirrored(x, lower)
    implementation = implementation and EighImplementation(implementation)
    return eigh_p.bind(x, vectors=vectors, lower=bool(lower), implementation=implementation)


@fused("lower", "symmetrize_input", "sort_eigenvalues", "subset_by_index", "implementation")
def eigh(
    x: ArrayLike,
    *,
    lower: bool = True,
    symmetrize_input: bool = True,
    sort_eigenvalues: bool = True,
    subset_by_index: tuple[int, int] | None = None,
    implementation: EighImplementation | None = None,
) -> tuple[Array, Array]:
    """Returns `(v, w)`: the eigenvectors of a Hermitian matrix as columns, and its eigenvalues, always ascending.

    `x` is first averaged with its adjoint; without `symmetrize_input`, only the triangle that `lower` names is read.
    `subset_by_index=(start, stop)` keeps a slice of both.
    """
    v, w = decompose_hermitian(x, lower, symmetrize_input, True, implementation)
    wanted = index_range("eigh", subset_by_index, w.shape[-1])
    return v[..., wanted], w[..., wanted]
