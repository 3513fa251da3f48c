"""Eigenvalues and eigenvectors of Hermitian matrices."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import is_static
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.lax._length import yardstick
from mini_jax.lax.linalg import _dividing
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

    def cpu(self, a: Array, *, vectors: bool, lower: bool, implementation: Any) -> list[Array]:
        if implementation is EighImplementation.JACOBI:
            return self.portable(a, vectors=vectors)
        target = "lapack_?heevd_ffi" if a.aval.kind == "c" else "lapack_?syevd_ffi"
        options: dict[str, Any] = {"mode": vectors_mode(vectors), "uplo": triangle(lower)}
        return guarded(lambda a: native(target, [a], [*self.results(a), STATUS], **options), a)[not vectors :]

    def cuda(self, a: Array, *, vectors: bool, lower: bool, implementation: Any) -> list[Array]:
        algorithm = _CUSOLVER_ALGORITHMS.get(implementation, b"\x00")
        options: dict[str, Any] = {"lower": lower, "algorithm": algorithm}

        def syevd(a: Array) -> list[Array]:  # The adjoint is the same matrix, and is stored by columns already.
            return native("cusolver_syevd_ffi", [adjoint(a)], [*self.results(a), STATUS], **options)

        # Without the barrier, the test for NaN would make the matrix Hermitian a second time.
        return guarded(syevd, *ops.optimization_barrier([a]))[not vectors :]

    def _jacobi(self, a: Array, is_sorted: bool) -> list[Array]:
        unit = yardstick(ops.reduce_max(ops.abs(a), [a.ndim - 2, a.ndim - 1]))  # XLA squares the elements.
        config = f"1,{is_sorted:d},100,1e-6"  # The lower triangle, sorting, the most sweeps, and the tolerance.
        v, w = rewritten("Eigh", [a / cast(unit, a)[..., None, None]], self.results(a), config)
        return [v, w * unit[..., None]]

    def _divided(self, a: Array) -> list[Array]:
        """Each matrix takes its own branches, so those of a batch are done in turn."""
        one = functools.partial(_dividing.divide_and_conquer, jacobi=functools.partial(self._jacobi, is_sorted=False))
        results = lax.map(one, ops.reshape(a, (math.prod(a.shape[:-2]), *a.shape[-2:])))
        return [ops.reshape(x, (*a.shape[:-2], *x.shape[1:])) for x in results]

    def tpu(self, a: Array, *, vectors: bool, lower: bool, implementation: Any) -> list[Array]:
        if dtypes.bits(dtypes.to_real(a.dtype)) > 32:
            return self.portable(a, vectors=vectors)
        size = a.shape[-1]
        if implementation is not EighImplementation.JACOBI and is_static(size) and size > _dividing.LARGEST_UNDIVIDED:
            return guarded(self._divided, a)[not vectors :]
        return guarded(lambda a: [*self._jacobi(a, True), ops.scalar(0, dtypes.int32)], a)[not vectors :]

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
