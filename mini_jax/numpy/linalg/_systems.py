"""Square systems: solutions, inverses, determinants and condition numbers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axes, canonicalize_dim, without
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays, in_32_bits
from mini_jax._staged.custom.custom_jvp import custom_jvp, self_contained
from mini_jax._staged.fused import fused
from mini_jax.lax.linalg import _lu
from mini_jax.lax.linalg._determinant import determinant, factors_of_determinant, sign_and_log
from mini_jax.lax.linalg._matrices import (
    as_column,
    cast,
    conj,
    diagonal,
    identity,
    inexact_matrices,
    matrix_axes,
    over_batch,
    real,
    transposed,
)
from mini_jax.lax.linalg._qr import packed_qr
from mini_jax.numpy.linalg._factorizations import svdvals
from mini_jax.numpy.linalg._norms import matrix_norm

__all__ = ["cond", "det", "inv", "slogdet", "solve", "tensorinv", "tensorsolve"]


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def check_right_side(caller: str, a: Array, b: Array) -> None:
    if not b.ndim or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(
            f"{caller}: for a of shape {a.shape}, b needs the shape ({a.shape[-1]},) or (..., {a.shape[-1]}, k), "
            f"not {b.shape}. For a batch of vectors, pass b[..., None] and take [..., 0] of the result."
        )


@fused()
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns the `x` for which `a @ x == b`. It holds infinities or NaNs if `a` is singular.

    `b` is one vector if it has one axis, and otherwise a stack of matrices whose batch broadcasts with that of `a`.
    """
    a, b = inexact_matrices("solve", a, b, square=True)
    check_right_side("solve", a, b)
    x = over_batch("solve", _lu.solve, [a, as_column(b) if b.ndim == 1 else b], (2, 2))
    return x[..., 0] if b.ndim == 1 else x


@fused()
def inv(a: ArrayLike) -> Array:
    """Returns the inverse of a square matrix. It holds infinities or NaNs if `a` is singular."""
    (a,) = inexact_matrices("inv", a, square=True)
    return _lu.solve(a, identity(a))


def det(a: ArrayLike) -> Array:
    """Returns the determinant of a square matrix. Its derivatives hold at singular matrices too."""
    return in_32_bits(determinant, *inexact_matrices("det", a, square=True))


@fused("method")
def _sign_and_log(a: Array, method: str) -> tuple[Array, Array]:
    if method == "lu":
        return sign_and_log(factors_of_determinant(*_lu.lu(a)[:2]))
    packed, taus = packed_qr(a)
    return sign_and_log(diagonal(packed) * ops.select(taus == 0, 1, -ops.sign(taus) / conj(ops.sign(taus))))


_slogdet = self_contained(custom_jvp(_sign_and_log, nondiff_argnums=(1,)))


@_slogdet.defjvp
def _slogdet_jvp(method: str, primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    (a,), (da,) = primals, tangents
    sign, log = _slogdet(a, method)
    change = ops.reduce_sum(transposed(inv(a)) * da, matrix_axes(a))
    turn = sign * (change - cast(real(change), change)) if a.aval.kind == "c" else ops.full_like(sign, 0)
    return (sign, log), (turn, real(change))


def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """Returns the determinant's sign and the logarithm of its magnitude. `method` is "lu" (the default) or "qr"."""
    if method not in (None, "lu", "qr"):
        raise ValueError(f"slogdet: method is 'lu' or 'qr', not {method!r}.")
    return SlogdetResult(*_slogdet(*inexact_matrices("slogdet", a, square=True), method or "lu"))


@fused("p")
def cond(x: ArrayLike, p: Any = None) -> Array:
    """Returns the condition number in the matrix norm of order `p`, by default 2. It is infinite if `x` is singular."""
    by_svd = p in (None, 2, -2)
    (x,) = inexact_matrices("cond" if by_svd else f"cond with p={p!r}", x, square=not by_svd)
    if 0 in x.shape[-2:]:
        raise ValueError(f"cond: a matrix of shape {x.shape} is empty, so it has no condition number.")
    if by_svd:
        s = svdvals(x)
        result = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        result = matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
    return ops.select((result != result) & ops.reduce_and(x == x, matrix_axes(x)), math.inf, result)


def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """Returns the inverse of `a` as a map from its last axes to its first `ind`, for use with `tensordot`."""
    a, ind = as_array(a, "tensorinv"), canonicalize_dim(ind, "tensorinv: ind")
    rows, columns = a.shape[:ind], a.shape[ind:]
    if ind <= 0 or (size := math.prod(rows)) != math.prod(columns):
        raise ValueError(f"tensorinv: ind={ind} must be positive and cut the shape {a.shape} into parts of equal size.")
    return ops.reshape(inv(ops.reshape(a, (size, size))), columns + rows)


def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """Returns the `x` for which `tensordot(a, x, x.ndim) == b`, after the `axes` of `a` are moved to its end."""
    a, b = as_arrays("tensorsolve", a, b)
    moved = () if axes is None else canonicalize_axes(axes, a.ndim, "tensorsolve")
    a = ops.transpose(a, without(range(a.ndim), moved) + moved)
    if a.shape[: b.ndim] != b.shape or math.prod(a.shape[b.ndim :]) != b.size:
        raise ValueError(f"tensorsolve: the shape {a.shape} must be that of b, {b.shape}, and then axes of equal size.")
    return ops.reshape(solve(ops.reshape(a, (b.size, b.size)), ops.reshape(b, (b.size,))), a.shape[b.ndim :])
