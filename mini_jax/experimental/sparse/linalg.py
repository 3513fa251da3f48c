"""Solving sparse systems, and finding the largest eigenvalues of a linear map."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._staged.callbacks import pure_callback
from mini_jax.experimental.sparse._base import is_sparse
from mini_jax.experimental.sparse.csr import CSR

__all__ = ["lobpcg_standard", "spsolve"]

_ORDERINGS = "NATURAL", "COLAMD", "MMD_AT_PLUS_A", "MMD_ATA"


def _solve_one(buffers: list[np.ndarray], rights: np.ndarray, tol: float, ordering: str, trans: str) -> np.ndarray:
    """Solves for each column of `rights` with one factorisation, in double precision."""
    import scipy.sparse.linalg

    size, dtype = len(rights), np.promote_types(rights.dtype, np.float64)
    values, columns = (x[buffers[2][0] : buffers[2][-1]] for x in buffers[:2])
    if len(stray := columns[((columns < -size) | (columns >= size)) & (values != 0)]):
        raise ValueError(f"spsolve: an entry stands in column {stray[0]}, but the matrix has {size} columns.")
    matrix = CSR(tuple(buffers), shape=(size, size)).to_scipy_sparse().astype(dtype)
    matrix, rights = scipy.sparse.csc_array(matrix if trans == "N" else matrix.T), rights.astype(dtype)
    if not np.isfinite(matrix.data).all():
        return np.full_like(rights, np.nan)
    try:
        factors = scipy.sparse.linalg.splu(matrix, ordering)
    except RuntimeError as error:
        raise np.linalg.LinAlgError(f"spsolve: the matrix is singular ({error}).") from None
    solutions = factors.solve(rights)
    with np.errstate(invalid="ignore"):
        corrections = factors.solve(rights - matrix @ solutions)
        if (abs(corrections).max(0) > math.sqrt(tol) * abs(solutions).max(0)).any():
            raise np.linalg.LinAlgError(
                "spsolve: the matrix is singular, or so nearly that rounding decides the solution."
            )
        return np.where(np.isfinite(corrections), solutions + corrections, solutions)


def _solve_on_host(tol: float, ordering: str, trans: str, *arrays: Array) -> np.ndarray:
    """Solves a batch of systems. Right-hand sides that share a matrix share its factors."""
    *buffers, b = map(np.asarray, arrays)
    matrices = np.broadcast_shapes(*[x.shape[:-1] for x in buffers])
    buffers = [np.broadcast_to(x, (*matrices, x.shape[-1])) for x in buffers]
    results = np.array(np.broadcast_to(b, (*np.broadcast_shapes(matrices, b.shape[:-1]), b.shape[-1])))
    for at in np.ndindex(matrices) if results.size else ():
        part = results[tuple([slice(None) if size == 1 else i for i, size in zip(at, matrices)])]
        rights = part.reshape(-1, part.shape[-1]).T
        part[...] = _solve_one([x[at] for x in buffers], rights, tol, ordering, trans).T.reshape(part.shape)
    return results


def spsolve(data: Any, indices: Any, indptr: Any, b: Any, tol: float = 1e-6, reorder: int = 1) -> Array:
    """Returns the vector `x` with `A @ x == b`, for a square matrix in CSR form. A singular one raises an error.

    SciPy's SuperLU factorises it on the host, in double precision.

    Args:
        tol: The matrix counts as singular if refining the solution changes it by more than `sqrt(tol)` of its size.
        reorder: How the columns are ordered to save fill: 0 not at all, 1 by COLAMD, and 2 or 3 by minimum degree on
            `A + A.T` or `A.T @ A`.
    """
    data, b = promote_dtypes("spsolve", jnp.asarray(data), jnp.asarray(b), at_least=dtypes.INEXACT)
    if b.ndim != 1 or np.shape(indptr) != (len(b) + 1,):
        raise ValueError(
            f"spsolve: b must be a vector with one element fewer than indptr {np.shape(indptr)}, not {b.aval}."
        )
    if reorder not in range(len(_ORDERINGS)) or not tol >= 0:
        raise ValueError(f"spsolve: reorder is 0, 1, 2 or 3, and tol is not negative; they are {reorder} and {tol}.")
    matrix = CSR((data, indices, indptr), shape=(len(b), len(b)))

    if state.trace is state.eager:  # Nothing need be compiled, and an error keeps its class.
        solution = _solve_on_host(tol, _ORDERINGS[reorder], "N", matrix.data, matrix.indices, matrix.indptr, b)
        return ops.device_put(solution, b.sharding) if b.committed else jnp.asarray(solution)

    def solve(trans: str, _: Callable, right: Array) -> Array:
        on_host = functools.partial(_solve_on_host, tol, _ORDERINGS[reorder], trans)
        operands = lax.stop_gradient(matrix.data), matrix.indices, matrix.indptr, right
        return pure_callback(on_host, ShapedArray(right.shape, right.dtype), *operands, vmap_method="expand_dims")

    return lax.custom_linear_solve(matrix.__matmul__, b, functools.partial(solve, "N"), functools.partial(solve, "T"))


def _inner(x: Array, y: Array) -> Array:
    return jnp.matmul(x.conj().T, y, precision="highest")


def lobpcg_standard(A: Any, X: Any, m: int = 100, tol: Any = None) -> tuple[Array, Array, Array]:
    """Returns the `k` largest eigenvalues of a Hermitian map in falling order, their vectors, and the iterations taken.

    If it took all `m` iterations, it may not have converged.

    Args:
        A: A dense or sparse matrix of shape `(n, n)`, or a function that applies one to the columns of a matrix.
        X: The `k` columns to start from, where `0 < 5 * k < n`.
        tol: A pair has converged once `|A v - λ v| <= 10 * n * tol * (|λ| + |A v|)`. By default `n * tol` is the
            dtype's precision times `sqrt(n)`.
    """
    (start,) = promote_dtypes("lobpcg_standard", jnp.asarray(X), at_least=dtypes.INEXACT)
    if start.ndim != 2 or not 0 < 5 * start.shape[1] < len(start):
        raise ValueError(f"lobpcg_standard: X must have a shape (n, k) with 0 < 5 * k < n, not {start.shape}.")
    n, k = start.shape
    apply = (
        A if callable(A) else A.__matmul__ if is_sparse(A) else functools.partial(jnp.matmul, A, precision="highest")
    )
    if not callable(A) and np.shape(A) != (n, n):
        raise ValueError(f"lobpcg_standard: A must have the shape {(n, n)} to go with X, not {np.shape(A)}.")
    limit = 10 * (math.sqrt(n) * float(jnp.finfo(start.dtype).eps) if tol is None else n * tol)

    def best_in(directions: Array) -> tuple[Array, ...]:
        """Returns the Ritz pairs in a span, their residuals, and their parts outside its first `k` directions.

        Householder's basis is orthonormal even where the directions have become dependent, as they do on converging.
        """
        basis = jnp.linalg.qr(directions)[0]
        if (images := apply(basis)).shape != basis.shape or images.dtype != basis.dtype:
            raise ValueError(
                f"lobpcg_standard: A must keep the shape and dtype of {basis.aval}, but gives {images.aval}."
            )
        values, weights = jnp.linalg.eigh(_inner(basis, images))
        values, weights = values[::-1][:k], weights[:, ::-1][:, :k]
        vectors, images, steps = (
            jnp.matmul(x[:, cut:], weights[cut:], precision="highest")
            for x, cut in ((basis, 0), (images, 0), (basis, k))
        )
        residuals = images - vectors * values[None].astype(vectors.dtype)
        sizes = jnp.abs(values) + jnp.linalg.norm(images, axis=0)
        return values, vectors, residuals, steps, (jnp.linalg.norm(residuals, axis=0) > limit * sizes).any()

    def step(carry: tuple) -> tuple:
        count, (_, vectors, residuals, steps, _) = carry
        return count + 1, best_in(jnp.concatenate([vectors, residuals, steps], 1))

    count, (values, vectors, *_) = lax.while_loop(
        lambda carry: (carry[0] < m) & carry[1][-1], step, (0, best_in(start))
    )
    return values, vectors, count
