"""Factorisations into triangular, orthogonal and positive factors."""

from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._staged.custom.custom_jvp import custom_jvp, self_contained
from mini_jax._staged.fused import fused
from mini_jax.lax import linalg as lax_linalg
from mini_jax.lax.linalg._matrices import (
    adjoint,
    as_column,
    as_row,
    block,
    cast,
    conj,
    epsilon,
    hermitian_part,
    identity,
    inexact_matrices,
    over_batch,
    product,
    tril,
    triu,
)
from mini_jax.lax.linalg._qr import packed_qr
from mini_jax.lax.linalg._schur import split_blocks
from mini_jax.numpy import linalg as np_linalg

__all__ = [
    "cho_factor", "cholesky", "hessenberg", "lu", "lu_factor", "polar", "qr", "qr_multiply", "rsf2csf", "schur", "svd",
]  # fmt: skip


def cholesky(a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """Returns the upper Cholesky factor, or the lower. Only that triangle of `a` is read."""
    return np_linalg.cholesky(a, upper=not lower, symmetrize_input=False)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, bool]:
    """Returns `(cholesky(a, lower), lower)`, which `cho_solve` takes."""
    return cholesky(a, lower), lower


def lu_factor(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Array, Array]:
    """Returns the LU factors packed in one matrix and the row swaps, which `lu_solve` takes."""
    packed, pivots, _ = lax_linalg.lu(*inexact_matrices("lu_factor", a))
    return packed, pivots


@fused("permute_l", "overwrite_a", "check_finite")
def lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Array, ...]:
    """Returns `(p, l, u)`, a permutation matrix and two triangular ones whose product is `a`; or `(p @ l, u)`."""
    packed, _, order = lax_linalg.lu(*inexact_matrices("lu", a))
    m, n = packed.shape[-2:]
    k = min(m, n)
    p = cast(ops.eq(ops.iota(dtypes.int32, (m, 1)), as_row(order)), packed)
    lower, upper = tril(block(packed, m, k), -1) + identity(packed, m, k), triu(block(packed, k, n))
    return (product(p, lower), upper) if permute_l else (p, lower, upper)


def qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Array, ...]:
    """Returns `(q, r)`, with a square `q` unless `mode` is "economic"; "r" gives `(r,)`.

    With `pivoting`, the order `p` of the columns follows, and `q @ r == a[:, p]`.
    """
    if mode not in ("full", "r", "economic"):
        raise ValueError(f"qr: mode is 'full', 'economic' or 'r', not {mode!r}.")
    return lax_linalg.qr(*inexact_matrices("qr", a), pivoting=pivoting, full_matrices=mode != "economic")[mode == "r" :]


@fused("mode", "pivoting", "conjugate", "overwrite_a", "overwrite_c")
def qr_multiply(
    a: ArrayLike,
    c: ArrayLike,
    mode: str = "right",
    pivoting: bool = False,
    conjugate: bool = False,
    overwrite_a: bool = False,
    overwrite_c: bool = False,
) -> tuple[Array, ...]:
    """Returns `(c @ q, r)`, or `(q @ c, r)` if `mode` is "left", for the economic QR of `a`, without forming `q`.

    `conjugate` conjugates `q`. With `pivoting`, the order of the columns follows.
    """
    if mode not in ("left", "right"):
        raise ValueError(f"qr_multiply: mode is 'left' or 'right', not {mode!r}.")
    a, c = inexact_matrices("qr_multiply", a, c)
    (m, n), left = a.shape[-2:], mode == "left"
    k, given = min(m, n), c if c.ndim != 1 else as_column(c) if left else as_row(c)
    if not c.ndim or given.shape[-2 if left else -1] != (k if left else m):
        wanted = f"{k} rows" if left else f"{m} columns"
        raise ValueError(f"qr_multiply: for a of shape {a.shape}, c needs {wanted}, but has the shape {c.shape}.")

    def multiply(a: Array, c: Array) -> tuple[Array, ...]:
        packed, taus, *order = packed_qr(a, bool(pivoting))
        c = conj(c) if conjugate else c
        out = lax_linalg.ormqr(packed, taus, block(c, m, c.shape[1]) if left else c, left=left)
        out = out if left else out[:, :k]
        return conj(out) if conjugate else out, triu(packed[:k]), *order

    out, *rest = over_batch("qr_multiply", multiply, [a, given], (2, 2))
    return out if c.ndim > 1 else out[..., 0] if left else out[..., 0, :], *rest


def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    """Returns `(u, s, vh)` such that `a == u @ diag(s) @ vh`; or only `s`, unless `compute_uv`."""
    if lapack_driver not in ("gesdd", "gesvd"):
        raise ValueError(f"svd: lapack_driver is 'gesdd' or 'gesvd', not {lapack_driver!r}.")
    (a,) = inexact_matrices("svd", a)
    algorithm = lax_linalg.SvdAlgorithm.QR if lapack_driver == "gesvd" else None
    return lax_linalg.svd(a, full_matrices=full_matrices, compute_uv=compute_uv, algorithm=algorithm)


@fused("output")
def schur(a: ArrayLike, output: str = "real") -> list[Array]:
    """Returns `[t, z]` such that `a == z @ t @ z.conj().T`, with `z` unitary. It runs on the host.

    `t` is upper triangular, but for 2 by 2 blocks on its diagonal if both `a` and `output` are real.
    """
    if output not in ("real", "complex", "r", "c"):
        raise ValueError(f"schur: output is 'real' or 'complex', not {output!r}.")
    (a,) = inexact_matrices("schur", a, square=True)
    return lax_linalg.schur(ops.convert(a, dtypes.to_complex(a.dtype)) if output[0] == "c" else a)


@fused("check_finite")
def rsf2csf(T: ArrayLike, Z: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """Returns the complex Schur form `(t, z)`, whose `t` is triangular, of a real one."""
    T, Z = inexact_matrices("rsf2csf", T, Z, square=True)
    if Z.shape[-2:] != T.shape[-2:]:
        raise ValueError(f"rsf2csf: T and Z must be of one size, but have the shapes {T.shape} and {Z.shape}.")
    return over_batch("rsf2csf", split_blocks, [T, Z], (2, 2))


@fused("calc_q", "overwrite_a", "check_finite")
def hessenberg(a: ArrayLike, *, calc_q: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """Returns `h`, zero below its subdiagonal, or `(h, q)` with the unitary `q` for which `a == q @ h @ q.conj().T`."""
    (a,) = inexact_matrices("hessenberg", a, square=True)
    if a.shape[-1] <= 2:
        return (a, identity(a)) if calc_q else a
    packed, taus = lax_linalg.hessenberg(a)
    if not calc_q:
        return triu(packed, -1)
    inner = lax_linalg.householder_product(packed[..., 1:, :-1], taus)
    return triu(packed, -1), identity(a).at[..., 1:, 1:].set(inner)


def _polar_by_svd(a: Array) -> Array:
    u, _, vh = lax_linalg.svd(a, full_matrices=False)
    return product(u, vh)


def _completed(a: Array, u: Array) -> Array:
    """Returns `u`, unless `a` is singular, which leaves the iteration's columns short of orthonormal."""
    gram = product(adjoint(u), u)
    sound = ops.reduce_and(ops.abs(gram - identity(gram)) < epsilon(u) ** 0.5, range(u.ndim))
    return lax.cond(sound, lambda: u, lambda: _polar_by_svd(a))


@self_contained
@custom_jvp
def _as_polar_factor(a: Array, u: Array) -> Array:
    """Marks `u` as the orthonormal factor of a tall `a`, for a derivative that holds at equal singular values."""
    return u


@_as_polar_factor.defjvp
def _polar_factor_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    a, u, da = primals[0], _as_polar_factor(*primals), tangents[0]
    h, within = hermitian_part(product(adjoint(u), a)), product(adjoint(u), da)
    v, w = lax_linalg.eigh(ops.stop_gradient(h))
    sums = cast(as_row(w) + as_column(w), v)

    def lyapunov(basis: Array) -> Any:
        return lambda _, c: product(basis, product(adjoint(basis), c, basis) / sums, adjoint(basis))

    # The spin uᴴ du is the skew-Hermitian solution of H X + X H = uᴴ dA - dAᴴ u.
    spin = lax.custom_linear_solve(
        lambda x: product(h, x) + product(x, h), within - adjoint(within), lyapunov(v), lyapunov(conj(v))
    )
    if a.shape[-2] == a.shape[-1]:
        return u, product(u, spin)
    return u, product(u, spin) + product(da - product(u, within), np_linalg.inv(h))


@fused("side", "method", "eps", "max_iterations")
def polar(
    a: ArrayLike,
    side: str = "right",
    *,
    method: str = "qdwh",
    eps: float | None = None,
    max_iterations: int | None = None,
) -> tuple[Array, Array]:
    """Returns `(u, p)` with `a == u @ p`, or `p @ u` if `side` is "left": `u` is orthonormal and `p` semi-definite.

    `method` is "svd", or "qdwh", an iteration that `eps` and `max_iterations` may stop early.
    """
    if side not in ("left", "right") or method not in ("qdwh", "svd"):
        raise ValueError(f"polar: side is 'left' or 'right' and method 'qdwh' or 'svd', not {side!r} and {method!r}.")
    (a,) = inexact_matrices("polar", a)
    wide = a.shape[-2] < a.shape[-1]
    tall = adjoint(a) if wide else a
    fixed = ops.stop_gradient(tall)
    u = _polar_by_svd(fixed) if method == "svd" else lax_linalg.qdwh(fixed, eps=eps, max_iterations=max_iterations)[0]
    if method == "qdwh" and eps is None and max_iterations is None:
        u = _completed(fixed, u)
    u = adjoint(_as_polar_factor(tall, u)) if wide else _as_polar_factor(tall, u)
    return u, hermitian_part(product(adjoint(u), a) if side == "right" else product(a, adjoint(u)))
