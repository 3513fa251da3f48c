"""The matrix exponential, by Padé approximation with scaling and squaring (Higham, 2005)."""

import functools
import math
from collections.abc import Callable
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
from mini_jax.lax.linalg._matrices import (
    as_column,
    as_row,
    cast,
    diagonal,
    for_each,
    identity,
    inexact_matrices,
    nan_unless,
    on_diagonal,
    per_matrix,
    product,
)
from mini_jax.numpy.linalg import matrix_norm

__all__ = ["expm", "expm_frechet"]

# By the width of the floats: for each degree, the 1-norm up to which its approximant is exact to rounding.
_REACH = {32: {3: 0.4258, 7: 3.9257}, 64: {3: 0.01495, 7: 0.9504, 13: 5.3719}}
_FEW = 8  # Squarings, which together multiply the rounding errors by up to 256.


def _reach(a: Array) -> dict[int, float]:
    return _REACH[dtypes.bits(dtypes.to_real(a.dtype))]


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


def _squarings(a: Array) -> Array:
    """Returns how often each matrix must be halved to come within reach of the approximant."""
    shrink = 2.0**-32  # So that the norm cannot overflow.
    norm = matrix_norm(ops.stop_gradient(a) * shrink, ord=1)
    return ops.max(ops.ceil(ops.log(norm / (max(_reach(a).values()) * shrink)) / math.log(2)), 0)


def _halved(a: Array, times: Array) -> Array:
    half = ops.floor(times / 2)  # The whole factor may be subnormal.
    return functools.reduce(ops.mul, [cast(per_matrix(ops.pow(0.5, n)), a) for n in (half, times - half)], a)


def _moderate(solve: Callable, a: Array, squarings: Array) -> Array:
    """Returns the exponential of matrices that need at most `_FEW` squarings."""
    reach, batch, scaled = _reach(a), range(a.ndim - 2), a * cast(per_matrix(ops.pow(0.5, squarings)), a)
    norm = matrix_norm(ops.stop_gradient(a), ord=1)
    largest = ops.reduce_max(ops.select(ops.is_finite(norm), norm, 0), batch)
    choice = sum(ops.convert(largest > limit, dtypes.int32) for limit in list(reach.values())[:-1])
    even, odd = lax.switch(choice, [functools.partial(_pade_parts, degree) for degree in reach], scaled)

    def square(k: Array, x: Array) -> Array:
        wanted = cast(k, squarings) < squarings
        needed = ops.reduce_or(wanted, batch)
        return lax.cond(needed, lambda: ops.select(per_matrix(wanted), product(x, x), x), lambda: x)

    return for_each(_FEW, square, solve(even - odd, even + odd))


def _stiff(solve: Callable, given: Array, squarings: Array) -> Array:
    """Returns the exponential of matrices of any norm. Each squaring doubles the rounding errors, so it uses 64 bits.

    Halving leaves a slow rate too small to be added to 1, so the diagonal is also kept as its `excess` over 1.
    """
    a = ops.convert(given, dtypes.complex128 if given.aval.kind == "c" else dtypes.float64)
    squarings = ops.convert(squarings, dtypes.float64)
    even, odd = _pade_parts(max(_reach(a)), _halved(a, squarings))
    change, most = solve(even - odd, odd * 2), ops.reduce_max(squarings, range(a.ndim - 2))

    def square(state: tuple) -> tuple:
        k, x, excess = state
        main, rest = diagonal(x), ops.select(on_diagonal(x), 0, x)
        paths = product(rest, rest)
        new = excess * (excess + 2) + diagonal(paths)
        new_main = ops.select(ops.abs(new) < 0.5, new + 1, main * main + diagonal(paths))
        squared = ops.select(on_diagonal(x), as_row(new_main), paths + rest * (as_row(main) + as_column(main)))
        wanted = k < squarings
        return k + 1, ops.select(per_matrix(wanted), squared, x), ops.select(as_column(wanted), new, excess)

    start = ops.scalar(0, dtypes.float64), change + identity(a), diagonal(change)
    return cast(lax.while_loop(lambda state: state[0] < most, square, start)[1], given)


@fused("upper_triangular", "max_squarings")
def expm(A: ArrayLike, *, upper_triangular: bool = False, max_squarings: int | None = None) -> Array:
    """Returns the exponential of a square matrix.

    If `max_squarings` is given, the result is NaN where the matrix's 1-norm exceeds about `8 * 2**max_squarings`.
    """
    (given,) = inexact_matrices("expm", A, square=True)
    limit = math.inf if max_squarings is None else canonicalize_dim(max_squarings, "expm: max_squarings")
    if not given.size:
        return given
    a = ops.convert(given, ops.accumulator(given.dtype))
    needed = _squarings(a)
    possible = ops.is_finite(needed) & (needed <= limit + 1)
    squarings = ops.select(possible, needed, 0)
    solve = functools.partial(triangular_solve, left_side=True) if upper_triangular else _lu.solve
    is_stiff = ops.reduce_or(squarings > _FEW, range(a.ndim - 2))
    result = lax.cond(is_stiff, functools.partial(_stiff, solve), functools.partial(_moderate, solve), a, squarings)
    return cast(nan_unless(possible, result), given)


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
