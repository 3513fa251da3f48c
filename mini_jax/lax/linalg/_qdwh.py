"""The polar decomposition by the dynamically weighted Halley iteration (Nakatsukasa, Bai and Gygi, 2010)."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.lax._length import length, yardstick
from mini_jax.lax.linalg._cholesky import cholesky
from mini_jax.lax.linalg._matrices import (
    adjoint,
    all_finite,
    cast,
    check_matrix,
    epsilon,
    hermitian_part,
    identity,
    over_batch,
    product,
)
from mini_jax.lax.linalg._qr import qr
from mini_jax.lax.linalg._triangular import triangular_solve

__all__ = ["qdwh"]

_LARGEST_CHOLESKY_WEIGHT = 100  # Beyond it, I + c XᴴX is too ill-conditioned to be formed.
_HALLEY = (3.0, 1.0, 3.0)


def _schedule(low: float, eps: float) -> Iterator[tuple[float, float, float]]:
    """Yields the weights of the maps `x (a + b x²) / (1 + c x²)` that soonest take [low, 1] to 1."""
    while low + 5 * eps < 1:
        d = (4 * (1 - low**2) / low**4) ** (1 / 3)
        a = math.sqrt(1 + d) + math.sqrt(2 - d + 2 * (2 - low**2) / (low**2 * math.sqrt(1 + d)))
        b = (a - 1) ** 2 / 4
        c = a + b - 1
        low *= (a + b * low**2) / (1 + c * low**2)
        yield a, b, c


def _damped_by_qr(x: Array, c: Array) -> Array:
    """Returns `X (I + c XᴴX)⁻¹`."""
    m, n = x.shape
    q, _ = qr(ops.concatenate([x * ops.sqrt(c), identity(x, n, n)]), full_matrices=False)
    return product(q[:m], adjoint(q[m:])) / ops.sqrt(c)


def _damped_by_cholesky(x: Array, c: Array) -> Array:
    gram = product(adjoint(x), x) * c
    factor = cholesky(gram + identity(gram), symmetrize_input=False)
    halfway = triangular_solve(factor, x, lower=True, transpose_a=True, conjugate_a=True)
    return triangular_solve(factor, halfway, lower=True)


def _iterate(a: Array, limit: int, eps: float) -> tuple[Array, Array, Array, Array]:
    sizes = ops.abs(a)
    roots = [ops.sqrt(ops.reduce_max(ops.reduce_sum(sizes, [axis]), [0])) for axis in (0, 1)]
    start = a / cast(yardstick(roots[0] * roots[1]), a)  # No singular value is now above 1.
    planned = list(_schedule(eps, max(eps, dtypes.finfo(dtypes.float64).eps)))
    stiff = sum(c > _LARGEST_CHOLESKY_WEIGHT for _, _, c in planned)
    table = ops.convert(as_array(np.array([(b / c, a - b / c, c) for a, b, c in [*planned, _HALLEY]]), "qdwh"), a.dtype)

    def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, count, _ = state
        weights = table[ops.min(count, len(planned))]
        new = x * weights[0] + lax.cond(count < stiff, _damped_by_qr, _damped_by_cholesky, x, weights[2]) * weights[1]
        moved = length(new - x, [0, 1]) > (4 * eps) ** (1 / 3)
        return new, count + 1, moved | (count + 1 < len(planned))

    state = start, ops.scalar(0, dtypes.int32), ops.scalar(True, dtypes.bool_)
    u, count, unsettled = lax.while_loop(lambda state: state[2] & (state[1] < limit), step, state)
    u = u * 1.5 - product(u, product(adjoint(u), u)) * 0.5  # One Newton-Schulz step removes the rounding errors.
    return u, hermitian_part(product(adjoint(u), a)), count, ~unsettled & all_finite(u)


@fused("is_hermitian", "max_iterations", "eps")
def qdwh(
    x: ArrayLike,
    *,
    is_hermitian: bool = False,
    max_iterations: int | None = None,
    eps: float | None = None,
    dynamic_shape: tuple[Any, Any] | None = None,
) -> tuple[Array, Array, Array, Array]:
    """Returns `(u, h, iterations, converged)`, where `x == u @ h` is the polar decomposition of a square or tall `x`.

    `u` has orthonormal columns if `x` has full rank. It stops at the precision `eps`, or after `max_iterations` (10).
    With `dynamic_shape=(m, n)`, what lies outside that corner is padding. `is_hermitian` changes nothing.
    """
    x = as_array(x, "qdwh")
    check_matrix("qdwh", x)
    if x.shape[-2] < x.shape[-1] or x.aval.kind not in dtypes.INEXACT:
        raise ValueError(f"qdwh takes a floating-point matrix with no more columns than rows, not {x.aval}.")
    eps = epsilon(x) if eps is None else float(eps)
    if not 1e-70 < eps < 1:
        raise ValueError(f"qdwh: eps must lie between 1e-70 and 1, but is {eps}.")
    if not x.size:
        return x, product(adjoint(x), x), ops.full(x.shape[:-2], 0, dtypes.int32), ops.full(x.shape[:-2], True, bool)
    for axis, size in enumerate(() if dynamic_shape is None else dynamic_shape):
        inside = ops.iota(dtypes.int32, x.shape[-2:], axis) < ops.convert(as_array(size, "qdwh"), dtypes.int32)
        x = ops.select(inside, x, 0)
    limit = 10 if max_iterations is None else max_iterations
    return over_batch("qdwh", lambda a: _iterate(a, limit, eps), [ops.convert(x, x.dtype)], [2])
