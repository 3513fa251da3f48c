"""The Schur decomposition, and the column-by-column solves that triangular factors allow."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._length import length
from mini_jax.lax.linalg._eig import eig
from mini_jax.lax.linalg._family import MatrixOp
from mini_jax.lax.linalg._kernels import STATUS, Result, like, native, vectors_mode
from mini_jax.lax.linalg._matrices import (
    adjoint,
    cast,
    conj,
    diagonal,
    epsilon,
    for_each,
    identity,
    offsets,
    on_diagonal,
    over_batch,
    product,
    real,
    transposed,
    triu,
)
from mini_jax.lax.linalg._spectral import guarded
from mini_jax.lax.linalg._triangular import triangular_solve

__all__ = ["schur", "schur_p"]


def by_columns(like: Array, column: Callable[[Array, Array], Array]) -> Array:
    """Builds a matrix from left to right. `column(j, matrix)` sees zeros from column `j` on, and gives that column."""
    return for_each(like.shape[1], lambda j, x: x.at[:, j].set(column(j, x)), ops.full(like.shape, 0, like.dtype))


def times_column(x: Array, y: Array, j: Array) -> Array:
    return product(x, y[:, j][:, None])[:, 0]


def solve_shifted(t: Array, pivots: Array, b: Array, rows: Array) -> Array:
    """Solves for a vector that is zero outside `rows`, with an upper triangular `t` whose diagonal is replaced."""
    matrix = ops.select(rows[:, None], ops.select(on_diagonal(t), pivots[None], t), identity(t))
    return triangular_solve(matrix, ops.select(rows, b, 0), left_side=True)


def split_blocks(t: Array, z: Array) -> tuple[Array, Array]:
    """Turns one real Schur form into a complex one, by rotating each 2 by 2 block of the diagonal to a triangle."""
    t, z = (ops.convert(x, dtypes.to_complex(t.dtype)) for x in (t, z))
    n = t.shape[0]
    positions, zero = ops.iota(dtypes.int32, (n,)), ops.scalar(0, dtypes.int32)

    def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (t, z), k = state, n - 2 - i
        corner = ops.dynamic_slice(t, [k, k], (2, 2))
        coupled = ops.abs(corner[1, 0]) > (ops.abs(corner[0, 0]) + ops.abs(corner[1, 1])) * epsilon(t)
        (values,) = eig(corner, compute_left_eigenvectors=False, compute_right_eigenvectors=False)
        vector = ops.select(coupled, ops.stack([values[0] - corner[1, 1], corner[1, 0]]), identity(corner)[0])
        cos, sin = vector / cast(length(vector, [0]), t)
        rotation = ops.stack([ops.stack([conj(cos), sin]), ops.stack([-sin, cos])])
        rows = ops.dynamic_slice(t, [k, zero], (2, n))
        t = ops.dynamic_update_slice(t, ops.select(positions >= k, product(rotation, rows), rows), [k, zero])

        def turned(x: Array, where: Array) -> Array:
            columns = ops.dynamic_slice(x, [zero, k], (n, 2))
            new = ops.select(where[:, None], product(columns, adjoint(rotation)), columns)
            return ops.dynamic_update_slice(x, new, [zero, k])

        return turned(t, positions <= k + 1).at[k + 1, k].set(0), turned(z, positions < n)

    return for_each(n - 1, step, (t, z))


def complex_schur(a: Array) -> tuple[Array, Array]:
    """Returns a triangular Schur form of one matrix. The real eigenvalues of a real matrix stay exactly real."""
    t, z = schur(a)
    return (t, z) if a.aval.kind == "c" else split_blocks(t, z)


def _untilt(t: Array, change: Array) -> Array:
    """Returns the strictly lower triangular `L` that makes `change + T L - L T` upper triangular, as `T` is."""
    values, positions = diagonal(t), ops.iota(dtypes.int32, t.shape[:1])
    return by_columns(
        t, lambda j, x: solve_shifted(t, values - values[j], times_column(x, t, j) - change[:, j], positions > j)
    )


def _schur_tangents(t: Array, z: Array, da: Array) -> list[Array]:
    change, above = product(adjoint(z), da, z), offsets(*t.shape)
    if t.aval.kind == "c":  # The phases of the vectors are free, and are held still.
        lower = _untilt(t, change)
        spin = lower - adjoint(lower)
        return [triu(change + product(t, spin) - product(spin, t)), product(z, spin)]
    triangle, g = split_blocks(t, identity(t))
    lower = real(product(g, _untilt(triangle, product(adjoint(g), cast(change, g), g)), adjoint(g)))
    in_block = (above == -1) & (t != 0)
    lower = ops.select((above < 0) & ~in_block, lower, 0)

    def moved(lower: Array) -> tuple[Array, Array]:
        spin = lower - transposed(lower)
        return change + product(t, spin) - product(spin, t), spin

    # Each 2 by 2 block also turns in its own plane, so that its two diagonal elements stay equal.
    drift = diagonal(moved(lower)[0])
    angles = (drift[:, None] - drift[None]) / ops.select(in_block, (t + transposed(t)) * 2, 1)
    dt, spin = moved(ops.select(in_block, angles, lower))
    return [ops.select((above >= 0) | in_block, dt, 0), product(z, spin)]


class _Schur(MatrixOp):
    multiple_results, square = True, True

    def results(self, a: Any, *, vectors: bool) -> list[Result]:
        return [like(a)] * (1 + vectors)

    def cpu(self, a: Array, *, vectors: bool) -> list[Array]:
        values = [(a.shape[-1:], a.dtype)] * (1 if a.aval.kind == "c" else 2)
        results, mode = [like(a), like(a), *values, STATUS, STATUS], vectors_mode(vectors)

        def gees(a: Array) -> list[Array]:
            t, z, *_, status = native("lapack_?gees_ffi", [a], results, mode=mode, sort=b"N")
            return [t, z, status]

        return guarded(gees, a)[: 1 + vectors]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, vectors: bool) -> tuple[Any, Any]:
        if not primals[0].size:
            return super().jvp(primals, tangents, vectors=vectors)
        out = self.bind(*primals, vectors=True)
        return out[: 1 + vectors], over_batch(self.name, _schur_tangents, [*out, *tangents], (2, 2, 2))[: 1 + vectors]


schur_p = _Schur("schur")


def schur(
    x: ArrayLike,
    *,
    compute_schur_vectors: bool = True,
    sort_eig_vals: bool = False,
    select_callable: Callable[..., Any] | None = None,
) -> list[Array]:
    """Returns `[t, z]` such that `x == z @ t @ z.conj().mT`, with `z` unitary; or `[t]` without the vectors.

    `t` is upper triangular, but for a 2 by 2 block for each complex pair of a real `x`. It runs on the host.
    """
    if sort_eig_vals or select_callable is not None:
        raise NotImplementedError("schur cannot reorder the eigenvalues: leave out sort_eig_vals and select_callable.")
    return schur_p.bind(x, vectors=bool(compute_schur_vectors))
