"""The matrix exponential, by Padé approximation with scaling and squaring (Higham, 2005)."""

import functools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._staged.fused import fused
from mini_jax._transforms.derivatives import jvp
from mini_jax.lax.linalg import _lu, triangular_solve
from mini_jax.lax.linalg._matrices import cast, for_each, identity, inexact_matrices, nan_unless, per_matrix, product
from mini_jax.numpy.linalg import matrix_norm

__all__ = ["expm", "expm_frechet"]

# By the width of the floats: for each degree, the 1-norm up to which its approximant is exact to rounding.
_REACH = {32: {3: 0.4258, 7: 3.9257}, 64: {3: 0.01495, 7: 0.9504, 13: 5.3719}}


def _pade_parts(degree: int, a: Array) -> tuple[Array, Array]:
    """Returns the even and odd parts of the numerator. The denominator is their difference."""
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    powers = [identity(a), product(a, a)]
    while len(powers) < min(4, len(weights) // 2):
        powers.append(product(powers[-1], powers[1]))

    def in_squares(weights: list[float]) -> Array:
        low, high = (
            [power * w for power, w in pairs] for pairs in (zip(powers, weights), zip(powers[1:], weights[4:]))
        )
        if high:
            low.append(product(powers[3], functools.reduce(ops.add, high)))
        return functools.reduce(ops.add, reversed(low))

    return in_squares(weights[::2]), product(a, in_squares(weights[1::2]))


@fused("upper_triangular", "max_squarings")
def expm(A: ArrayLike, *, upper_triangular: bool = False, max_squarings: int = 16) -> Array:
    """Returns the exponential of a square matrix.

    It is NaN if the matrix's 1-norm exceeds about `8 * 2**max_squarings`.
    """
    (a,) = inexact_matrices("expm", A, square=True)
    max_squarings = canonicalize_dim(max_squarings, "expm: max_squarings")
    if not a.size:
        return a
    reach, batch = _REACH[max(32, dtypes.bits(dtypes.to_real(a.dtype)))], range(a.ndim - 2)
    norm = matrix_norm(ops.stop_gradient(a), ord=1)
    needed = ops.max(ops.ceil(ops.log(norm / max(reach.values())) / math.log(2)), 0)
    possible = needed <= max_squarings + 1
    squarings = ops.select(possible, ops.min(needed, max_squarings), 0)
    scaled = a * cast(per_matrix(ops.pow(0.5, squarings)), a)

    largest = ops.reduce_max(ops.select(possible, norm, 0), batch)
    choice = sum(ops.convert(largest > limit, dtypes.int32) for limit in list(reach.values())[:-1])
    even, odd = lax.switch(choice, [functools.partial(_pade_parts, degree) for degree in reach], scaled)
    solve = functools.partial(triangular_solve, left_side=True) if upper_triangular else _lu.solve

    def square(k: Array, x: Array) -> Array:
        wanted = cast(k, squarings) < squarings
        needed = ops.reduce_or(wanted, batch)
        return lax.cond(needed, lambda: ops.select(per_matrix(wanted), product(x, x), x), lambda: x)

    return nan_unless(possible, for_each(max_squarings, square, solve(even - odd, even + odd)))


@fused("method", "compute_expm")
def expm_frechet(A: ArrayLike, E: ArrayLike, *, method: str | None = None, compute_expm: bool = True) -> Any:
    """Returns `expm(A)` and its derivative in the direction `E`; or only the latter, unless `compute_expm`.

    There is one algorithm, whatever `method` says.
    """
    a, e = inexact_matrices("expm_frechet", A, E, square=True)
    if a.shape != e.shape:
        raise ValueError(f"expm_frechet: A and E must have one shape, but have {a.shape} and {e.shape}.")
    value, change = jvp(expm, (a,), (e,))
    return (value, change) if compute_expm else change
