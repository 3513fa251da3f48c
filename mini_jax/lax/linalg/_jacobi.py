"""Jacobi's method for Hermitian eigenproblems, with half as many rotations at once as there are rows."""

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax.lax._length import length, yardstick
from mini_jax.lax.linalg._matrices import (
    adjoint,
    block,
    cast,
    conj,
    diagonal,
    epsilon,
    for_each,
    identity,
    offsets,
    on_diagonal,
    phase,
    real,
)

_MOST_SWEEPS = 100


def _next_round(x: Array) -> Array:
    """Moves all columns but the first one seat round a table, at which each faces the one half the matrix away."""
    half = x.shape[1] // 2
    if half == 1:
        return x
    return ops.concatenate(
        [x[:, :1], x[:, half : half + 1], x[:, 1 : half - 1], x[:, half + 1 :], x[:, half - 1 : half]], 1
    )


def _round(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
    """Zeroes the element that couples each pair of facing columns."""
    a, v = state
    half = a.shape[0] // 2
    values, coupling = real(diagonal(a)), diagonal(a[:half, half:])
    ratio = (values[half:] - values[:half]) / (2 * ops.abs(coupling))
    tan = ops.select(ratio < 0, -1 / (ops.sqrt(1 + ratio * ratio) - ratio), 1 / (ops.sqrt(1 + ratio * ratio) + ratio))
    tan = ops.select(coupling == 0, 0, tan)
    cos = cast(ops.rsqrt(1 + tan * tan), a)[None]
    sin = cos * (cast(tan, a) * phase(coupling))[None]

    def rotated(x: Array) -> Array:
        left, right = x[:, :half], x[:, half:]
        return ops.concatenate([cos * left - conj(sin) * right, sin * left + cos * right], 1)

    a = ops.select(ops.abs(offsets(*a.shape)) == half, 0, rotated(adjoint(rotated(a))))
    return _next_round(adjoint(_next_round(a))), _next_round(rotated(v))


def diagonalize(a: Array) -> list[Array]:
    """Returns one matrix's eigenvectors, its ascending eigenvalues, and a status that is 0 if they converged."""
    n = a.shape[0]
    unit, even = yardstick(ops.reduce_max(ops.abs(a), [0, 1])), n + n % 2
    start = block(a / cast(unit, a), even, even)
    tolerance = length(start, [0, 1]) * epsilon(a)

    def unsettled(a: Array) -> Array:
        return length(ops.select(on_diagonal(a), 0, a), [0, 1]) > tolerance

    # After a sweep, every pair has met and every column is back in its seat.
    a, v, _ = lax.while_loop(
        lambda state: unsettled(state[0]) & (state[2] < _MOST_SWEEPS),
        lambda state: (*for_each(even - 1, _round, state[:2]), state[2] + 1),
        (start, identity(start), ops.scalar(0, dtypes.int32)),
    )
    values, order = lax.sort_key_val(real(diagonal(a))[:n], ops.iota(dtypes.int32, (n,)))
    return [v[:n, order], values * unit, ops.convert(unsettled(a), dtypes.int32)]
