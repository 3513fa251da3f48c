"""Solving with a tridiagonal matrix, in linear time."""

import functools
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray
from mini_jax._core.typing import ArrayLike
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax.lax.linalg._family import Solver
from mini_jax.lax.linalg._kernels import STATUS, Result, like, native
from mini_jax.lax.linalg._matrices import as_column, cast, epsilon, nan_unless, over_batch, phase

__all__ = ["tridiagonal_solve", "tridiagonal_solve_p"]


def _ahead(x: Array, steps: int, axis: int) -> Array:
    """Returns `x[i + steps]` at each `i` along an axis, and zero where there is none."""
    return ops.pad(x, 0, [(-steps, steps, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)])


def _eliminate(dl: Array, d: Array, du: Array, b: Array, perturb: bool) -> Array:
    """Solves one system with row swaps. A row is its three elements from the diagonal on, then its part of `b`."""
    du = du.at[-1].set(0)

    def forward(row: Array, below: Array) -> tuple[Array, Array]:
        swap = ops.abs(below[0]) > ops.abs(row[0])
        top, rest = ops.select(swap, below, row), ops.select(swap, row, below)
        rest = rest - top * (rest[0] / ops.select(top[0] == 0, 1, top[0]))
        return ops.concatenate([_ahead(rest[:3], 1, 0), rest[3:]]), top

    rows = ops.concatenate([ops.stack([dl, d, du], 1), b], 1)
    last, upper = lax.scan(forward, ops.concatenate([_ahead(rows[0, :3], 1, 0), b[0]]), rows[1:])
    upper = ops.concatenate([upper, last[None]])
    if perturb:
        largest = ops.reduce_max(ops.abs(upper[:, :3]), [0, 1])
        least, pivots = ops.select(largest == 0, 1, largest) * epsilon(d), upper[:, 0]
        upper = upper.at[:, 0].set(ops.select(ops.abs(pivots) < least, phase(pivots) * cast(least, d), pivots))

    def backward(later: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        x = (row[3:] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return (x, later[0]), x

    return lax.scan(backward, (ops.full(b.shape[1:], 0, b.dtype),) * 2, upper, reverse=True)[1]


class _TridiagonalSolve(Solver):
    ranks = (1, 1, 1, 2)

    def results(self, *avals: ShapedArray, perturb_singular: bool) -> list[Result]:
        *diagonals, b = avals
        if any(x.shape[-1] != b.shape[-2] for x in diagonals):
            raise ValueError(
                "tridiagonal_solve: each of the three diagonals needs one element for each row of b, "
                f"but they are {', '.join(map(str, diagonals))} and b is {b}."
            )
        return [like(b)]

    def cpu(self, dl: Array, d: Array, du: Array, b: Array, *, perturb_singular: bool) -> Array:
        if perturb_singular:
            return native("tridiagonal_solve_perturbed_ffi", [dl, d, du, b], [like(b)], rank=1, in_place=())[0]
        results = [*[like(d, 1)] * 3, like(b), STATUS]
        *_, x, status = native("lapack_?gtsv_ffi", [dl, d, du, b], results, rank=1, in_place=range(4))
        return nan_unless(status == 0, x)

    def cuda(self, dl: Array, d: Array, du: Array, b: Array, *, perturb_singular: bool) -> Array:
        if perturb_singular:
            return native("cu_tridiagonal_solve_perturbed", [dl, d, du, b], [like(b)], rank=1, in_place=())[0]
        if d.shape[-1] < 3:  # Too small for cuSPARSE.
            return self.portable(dl, d, du, b, perturb_singular=False)
        rows = ops.iota(dtypes.int32, d.shape, d.ndim - 1)  # cuSPARSE wants zeros in the two unused places.
        operands = [ops.select(rows > 0, dl, 0), d, ops.select(rows < d.shape[-1] - 1, du, 0), b]
        return native("cusparse_gtsv2_ffi", operands, [like(b)], rank=1, in_place=[3])[0]

    def portable(self, *args: Array, perturb_singular: bool) -> Array:
        return over_batch(self.name, functools.partial(_eliminate, perturb=perturb_singular), args, self.ranks)

    def tangents(self, x: Array, primals: Sequence[Array], tangents: Sequence[Any], **params: bool) -> Array:
        change = tangents[-1]
        for steps, tangent in zip((-1, 0, 1), tangents):
            if is_nonzero(tangent):
                change = ops.add_tangents(change, as_column(tangent) * _ahead(-x, steps, x.ndim - 2))
        return self.bind(*primals[:3], change, **params)

    def transpose(self, cotangent: Any, dl: Any, d: Any, du: Any, b: Any, **params: bool) -> list[Any]:
        if any(map(is_linear, (dl, d, du))):
            raise NotImplementedError("tridiagonal_solve is not linear in its matrix, so it cannot be transposed.")
        axis = d.ndim - 1
        return [None, None, None, self.bind(_ahead(du, -1, axis), d, _ahead(dl, 1, axis), cotangent, **params)]


tridiagonal_solve_p = _TridiagonalSolve("tridiagonal_solve")


def tridiagonal_solve(
    dl: ArrayLike, d: ArrayLike, du: ArrayLike, b: ArrayLike, *, perturb_singular: bool = False
) -> Array:
    """Returns the matrix `x` for which `dl[i] * x[i-1] + d[i] * x[i] + du[i] * x[i+1] == b[i]`.

    `dl[0]` and `du[-1]` are ignored. `perturb_singular` enlarges tiny pivots, so that the result is always finite.
    """
    return tridiagonal_solve_p.bind(dl, d, du, b, perturb_singular=bool(perturb_singular))
