"""Systems of any shape and rank: pseudo-inverses, least squares and numerical rank."""

from typing import Any

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import max_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, promote_dtypes
from mini_jax._staged.custom.custom_jvp import custom_jvp, self_contained
from mini_jax._staged.fused import fused
from mini_jax.lax.linalg._matrices import (
    adjoint,
    as_column,
    cast,
    conj,
    epsilon,
    hermitian_part,
    inexact_matrices,
    product,
    real,
)
from mini_jax.numpy.linalg._factorizations import svd

__all__ = ["lstsq", "matrix_rank", "pinv"]


def _tolerance(caller: str, value: ArrayLike, s: Array) -> Array:
    """Returns a user's tolerance, which may differ over the batch, shaped to be compared with singular values."""
    return as_column(cast(ops.stop_gradient(as_array(value, caller)), s))


def _over_kept(x: Array, s: Array, dropped: Array) -> Array:
    """Divides each row by its singular value, or zeroes it if that value is dropped."""
    return ops.select(as_column(dropped), 0, x / cast(as_column(ops.select(dropped, 1, s)), x))


@self_contained
@custom_jvp
def _as_pseudoinverse(a: Array, p: Array) -> Array:
    """Marks `p` as the pseudo-inverse of `a`, for a derivative that holds even at equal singular values."""
    return p


@_as_pseudoinverse.defjvp
def _pseudoinverse_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    # Golub and Pereyra's formula, in an order that never forms a square matrix of the longer side.
    a, p, da = primals[0], _as_pseudoinverse(*primals), tangents[0]
    wide = a.shape[-2] < a.shape[-1]
    a, q, da = map(adjoint, (a, p, da)) if wide else (a, p, da)
    outside_range = product(q, adjoint(q), adjoint(da) - product(adjoint(da), a, q))
    turned = product(adjoint(da), adjoint(q))
    dq = outside_range + product(turned - product(q, a, turned) - product(q, da), q)
    return p, adjoint(dq) if wide else dq


@fused("hermitian")
def pinv(
    a: ArrayLike, rtol: ArrayLike | None = None, hermitian: bool = False, *, rcond: ArrayLike | None = None
) -> Array:
    """Returns the Moore-Penrose pseudo-inverse. Singular values up to `rtol` times the largest count as zero.

    `rtol`, also called `rcond`, is by default `10 * max(m, n) * eps`.
    """
    if rtol is not None and rcond is not None:
        raise ValueError("pinv: rcond is another name for rtol, so give just one of them.")
    (a,) = inexact_matrices("pinv", a, square=hermitian)
    a = hermitian_part(a) if hermitian else a
    u, s, vh = svd(ops.stop_gradient(a), full_matrices=False, hermitian=hermitian)
    ratio = next(x for x in (rtol, rcond, 10 * max_dim(*a.shape[-2:]) * epsilon(a)) if x is not None)
    dropped = s <= ops.mul(s[..., :1], _tolerance("pinv", ratio, s))
    return _as_pseudoinverse(a, product(adjoint(vh), _over_kept(adjoint(u), s, dropped)))


@self_contained
@custom_jvp
def _as_solution(a: Array, b: Array, p: Array, x: Array) -> Array:
    """Marks `x` as `p @ b` for the pseudo-inverse `p` of `a`, though it was computed in a more accurate order."""
    return x


@_as_solution.defjvp
def _solution_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (a, b, p, _), (da, db, _, _) = primals, tangents
    x, p = _as_solution(*primals), _as_pseudoinverse(a, p)
    turned = product(adjoint(da), product(adjoint(p), x))
    misfit = product(adjoint(p), product(adjoint(da), b - product(a, x)))
    return x, turned + product(p, db + misfit - product(da, x) - product(a, turned))


@fused()
def _least_squares(a: ArrayLike, b: ArrayLike, rcond: ArrayLike | None) -> tuple[Array, Array, Array, Array]:
    a, b = (ops.convert(x, x.dtype) for x in promote_dtypes("lstsq", a, b, at_least=dtypes.INEXACT))
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise TypeError(f"lstsq takes one matrix and a vector or matrix, not {a.aval} and {b.aval}; vmap does batches.")
    if a.shape[0] != b.shape[0]:
        raise ValueError(f"lstsq: b needs as many rows as a, but a is {a.aval} and b is {b.aval}.")
    columns = as_column(b) if b.ndim == 1 else b
    factors = svd(a, full_matrices=False)
    u, s, vh = map(ops.stop_gradient, factors)
    ratio = _tolerance("lstsq", epsilon(a) * max_dim(*a.shape) if rcond is None else rcond, s)
    dropped = (s == 0) | (s < s[:1] * ops.select(ratio < 0, epsilon(a), ratio))
    p, x = (product(adjoint(vh), _over_kept(y, s, dropped)) for y in (adjoint(u), product(adjoint(u), columns)))
    x = _as_solution(a, columns, p, ops.stop_gradient(x))
    misfit = columns - product(a, x)
    rank = ops.reduce_sum(ops.convert(~dropped, dtypes.default("i")), [0])
    return x[:, 0] if b.ndim == 1 else x, ops.reduce_sum(real(conj(misfit) * misfit), [0]), rank, factors.S


def lstsq(
    a: ArrayLike, b: ArrayLike, rcond: ArrayLike | None = None, *, numpy_resid: bool = False
) -> tuple[Array, Array, Array, Array]:
    """Returns `(x, residuals, rank, singular values)`, for the shortest `x` that minimises `|a @ x - b|`.

    Singular values below `rcond` times the largest count as zero. The squared residuals are always given; with
    `numpy_resid`, which does not work under `jit`, they are empty unless `a` is tall and of full rank, as in NumPy.
    """
    x, residuals, rank, s = _least_squares(a, b, rcond)
    if numpy_resid and (jnp.shape(a)[0] <= len(x) or rank < len(x)):
        residuals = residuals[:0]
    return x, residuals, rank, s


@fused("hermitian")
def matrix_rank(
    M: ArrayLike, rtol: ArrayLike | None = None, *, hermitian: bool = False, tol: ArrayLike | None = None
) -> Array:
    """Returns how many singular values exceed `tol`, or `rtol` (by default `max(m, n) * eps`) times the largest."""
    if rtol is not None and tol is not None:
        raise ValueError("matrix_rank takes a relative rtol or an absolute tol, but not both.")
    (M,) = promote_dtypes("matrix_rank", M, at_least=dtypes.INEXACT)
    if M.ndim < 2:
        return ops.convert(ops.reduce_or(M != 0, range(M.ndim)), dtypes.int32)
    s = svd(M, compute_uv=False, hermitian=hermitian)
    given: Any = next(x for x in (tol, rtol, max_dim(*M.shape[-2:]) * epsilon(M)) if x is not None)
    threshold = _tolerance("matrix_rank", given, s)
    kept = ops.gt(s, ops.mul(threshold, s[..., :1]) if tol is None else threshold)
    return ops.reduce_sum(ops.convert(kept, dtypes.default("i")), [kept.ndim - 1])
