"""The QR factorisation."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, min_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._core.zeros import zero_for
from mini_jax.lax._length import length
from mini_jax.lax.linalg._family import MatrixOp
from mini_jax.lax.linalg._householder import householder_product, reflect_column
from mini_jax.lax.linalg._kernels import Result, like, magma_mode, native, rewritten
from mini_jax.lax.linalg._lu import in_order, solve, swapped, unmoved
from mini_jax.lax.linalg._matrices import (
    adjoint,
    all_finite,
    block,
    for_each,
    identity,
    on_diagonal,
    over_batch,
    per_matrix,
    product,
    transposed,
    tril,
    triu,
)
from mini_jax.lax.linalg._triangular import triangular_solve

__all__ = ["qr", "qr_p"]


def _triangularize(a: Array, pivoting: bool) -> list[Array]:
    """Reflects the columns of one matrix in turn. With `pivoting`, the longest of those left goes first."""
    rows, columns = (ops.iota(dtypes.int32, (size,)) for size in a.shape)

    def step(k: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, taus, order = state
        if pivoting:
            lengths = length(ops.select((rows >= k)[:, None], a, 0), [0])
            choice = ops.argmax(ops.select(columns >= k, lengths, -1), 0, dtypes.int32)
            a, order = transposed(swapped(transposed(a), k, choice)), swapped(order, k, choice)
        a, _, tau = reflect_column(a, k, k)
        return a, taus.at[k].set(tau), order

    return list(for_each(min(a.shape), step, (a, ops.full((min(a.shape),), 0, a.dtype), columns)))[: 2 + pivoting]


class _PackedQR(MatrixOp):
    """Gives `r` with the reflections packed below it, their `taus`, and with `pivoting` the order of the columns."""

    multiple_results = True

    def results(self, a: Any, *, pivoting: bool, use_magma: bool | None = None) -> list[Result]:
        return [like(a), ((min_dim(*a.shape[-2:]),), a.dtype), (a.shape[-1:], dtypes.int32)][: 2 + pivoting]

    def empty(self, outs: Sequence[ShapedArray], a: Array, **params: Any) -> list[Array]:
        return [a, ops.zeros(outs[1]), *map(unmoved, outs[2:])]

    def _pivoted(self, target: str, a: Array, **options: Any) -> list[Array]:
        packed, taus, order = self.results(a, pivoting=True)
        all_free = ops.full((*a.shape[:-2], a.shape[-1]), 0, dtypes.int32)
        reflections, from_one, factors = native(
            target, [a, all_free], [packed, order, taus], in_place=[0, 1], **options
        )
        return [reflections, factors, from_one - 1]

    def cpu(self, a: Array, *, pivoting: bool, use_magma: bool | None) -> list[Array]:
        if pivoting:
            return self._pivoted("lapack_?geqp3_ffi", a)
        return native("lapack_?geqrf_ffi", [a], self.results(a, pivoting=False))

    def cuda(self, a: Array, *, pivoting: bool, use_magma: bool | None) -> list[Array]:
        if pivoting:
            return self._pivoted("cuhybrid_geqp3", a, magma=magma_mode(use_magma))
        return native("cusolver_geqrf_ffi", [a], self.results(a, pivoting=False))

    def tpu(self, a: Array, *, pivoting: bool, use_magma: bool | None) -> list[Array]:
        if pivoting:
            return self.portable(a, pivoting=True)
        return rewritten("Qr", [a], self.results(a, pivoting=False))

    def portable(self, a: Array, *, pivoting: bool, use_magma: bool | None = None) -> list[Array]:
        return over_batch(self.name, lambda a: _triangularize(a, pivoting), [a], self.ranks)


def _complement_tangent(q: Array, spin: Array) -> Array:
    """Returns the tangent of the columns that complete a tall `Q₁` to `q`, given `spin = qᴴ dQ₁`."""
    n = spin.shape[-1]
    within, across = spin[..., :n, :], spin[..., n:, :]
    # A product of n reflections leaves the columns of [-Z; I] fixed, which decides how the complement turns.
    # There is no Z if LAPACK skipped a reflection; the complement then jumps, and any choice is as good.
    z = solve(q[..., :n, :n] - identity(within), q[..., :n, n:])
    z = ops.select(per_matrix(all_finite(z)), z, 0)
    half = product(across - product(adjoint(z), within) * 0.5, z)
    return product(q, ops.concatenate([-adjoint(across), half - adjoint(half)], q.ndim - 2))


class _QR(MatrixOp):
    multiple_results = True

    def results(self, a: Any, *, pivoting: bool, full_matrices: bool, use_magma: bool | None) -> list[Result]:
        m, n = a.shape[-2:]
        k = m if full_matrices else min_dim(m, n)
        return [((m, k), a.dtype), ((k, n), a.dtype), ((n,), dtypes.int32)][: 2 + pivoting]

    def empty(self, outs: Sequence[ShapedArray], a: Array, **params: Any) -> list[Array]:
        return [identity(outs[0]), ops.zeros(outs[1]), *map(unmoved, outs[2:])]

    def portable(self, a: Array, *, full_matrices: bool, **params: Any) -> list[Array]:
        m, n = a.shape[-2:]
        k = m if full_matrices else min_dim(m, n)
        packed, taus, *order = packed_qr_p.bind(a, **params)
        return [householder_product(block(packed, m, k), taus), triu(block(packed, k, n)), *order]

    def tangents(self, out: Sequence[Array], primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        (q, r, *order), (da,) = out, tangents
        m, n = da.shape[-2:]
        k = min(m, n)
        da = transposed(in_order(transposed(da), order[0])) if order else da
        q1, r1 = block(q, m, k), block(r, k, n)
        # Qᴴ dA R⁻¹ = Qᴴ dQ + dR R⁻¹: skew-Hermitian plus upper triangular with a real diagonal.
        scaled = triangular_solve(block(r, k, k), block(da, m, k))
        both = product(adjoint(q1), scaled)
        lower = ops.select(on_diagonal(both), both * 0.5, tril(both))
        spin = lower - adjoint(lower)
        dq = product(q1, spin) if m == k else product(q1, spin - both) + scaled
        dr = product(both - spin, r1) if n == k else product(adjoint(q1), da) - product(spin, r1)
        if q.shape[-1] > k:
            dq = ops.concatenate([dq, _complement_tangent(q, product(adjoint(q), dq))], q.ndim - 1)
        return [dq, block(triu(dr), *r.shape[-2:]), *map(zero_for, order)]


packed_qr_p, qr_p = _PackedQR("packed_qr"), _QR("qr")


def packed_qr(a: Array, pivoting: bool = False) -> list[Array]:
    return packed_qr_p.bind(a, pivoting=pivoting, use_magma=None)


def qr(
    x: ArrayLike, *, pivoting: bool = False, full_matrices: bool = True, use_magma: bool | None = None
) -> tuple[Array, ...]:
    """Returns `(q, r)`: orthonormal columns and an upper triangular matrix whose product is `x`.

    With `pivoting` it returns `(q, r, p)`, where `q @ r == x[:, p]` and the diagonal of `r` falls in magnitude.
    `use_magma` chooses between MAGMA and the host's LAPACK for pivoting on a GPU.
    """
    return tuple(qr_p.bind(x, pivoting=bool(pivoting), full_matrices=bool(full_matrices), use_magma=use_magma))
