"""Krylov iterations on flat vectors.

Each takes the operator, a preconditioner, the right-hand side, a guess, its residual, the norm of a residual that is
small enough, and a limit on the number of steps. It returns the solution and its own idea of the last residual's norm.
"""

import functools
from collections.abc import Callable
from typing import Any

from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core.array import Array

_dot = functools.partial(jnp.vdot, precision="highest")
_matmul = functools.partial(jnp.matmul, precision="highest")


def norm(v: Array) -> Array:
    return jnp.sqrt(_dot(v, v).real)


def _ratio(x: Array, y: Array) -> Array:
    """Returns `x / y`, or zero where `y` is."""
    return jnp.where(y == 0, 0, x / y.astype(x.dtype))


def conjugate_gradient(A: Callable, M: Callable, b: Array, x: Array, r: Array, enough: Array, limit: Any) -> tuple:
    def step(state: tuple) -> tuple:
        count, x, r, direction, previous = state
        z = M(r)
        rho = _dot(r, z).real.astype(b.dtype)
        direction = z + _ratio(rho, previous) * direction
        image = A(direction)
        alpha = rho / _dot(direction, image).real.astype(b.dtype)
        return count + 1, x + alpha * direction, r - alpha * image, direction, rho

    start = 0, x, r, jnp.zeros_like(b), jnp.zeros((), b.dtype)
    _, x, r, *_ = lax.while_loop(lambda state: (state[0] < limit) & (norm(state[2]) > enough), step, start)
    return x, norm(r)


def stabilised_biconjugate_gradient(
    A: Callable, M: Callable, b: Array, x: Array, r: Array, enough: Array, limit: Any
) -> tuple:
    def step(state: tuple) -> tuple:
        count, x, r, shadow, carried, weight = state
        # The recurrence breaks down when an inner product vanishes. It then starts afresh from the current residual.
        afresh = (weight == 0) | (_dot(shadow, r) == 0)
        shadow = jnp.where(afresh, r, shadow)
        rho = _dot(shadow, r)
        direction = r + jnp.where(afresh, 0, rho * weight) * carried
        first = M(direction)
        first_image = A(first)
        alpha = _ratio(rho, _dot(shadow, first_image))
        halfway = r - alpha * first_image
        second = M(halfway)
        second_image = A(second)
        omega = jnp.where(
            norm(halfway) <= enough, 0, _ratio(_dot(second_image, halfway), _dot(second_image, second_image))
        )
        x, r = x + alpha * first + omega * second, halfway - omega * second_image
        return count + 1, x, r, shadow, direction - omega * first_image, _ratio(alpha, rho * omega)

    start = 0, x, r, r, jnp.zeros_like(b), jnp.zeros((), b.dtype)
    _, x, r, *_ = lax.while_loop(lambda state: (state[0] < limit) & (norm(state[2]) > enough), step, start)
    return x, norm(r)


def _least_residual(A: Callable, r: Array, size: int, reduction: Any) -> Array:
    """Returns the `x` that minimises `|r - A x|` over at most `size` Krylov directions.

    It stops once the residual has shrunk by the factor `reduction`. Givens rotations, gathered in `rotation`, keep the
    Arnoldi relation triangular.
    """
    length, eps = norm(r), float(jnp.finfo(r.dtype).eps)

    def extend(state: tuple) -> tuple:
        k, basis, triangle, rotation = state
        v, column = A(basis[k]), jnp.zeros(size + 1, r.dtype)
        before = norm(v)
        for _ in range(2):  # Gram-Schmidt against all vectors at once is stable when it is done twice.
            shares = _matmul(basis.conj(), v)
            v, column = v - _matmul(shares, basis), column + shares
        rest = jnp.where(norm(v) <= eps * before, 0, norm(v))
        column = _matmul(rotation, column)
        pivot = jnp.hypot(jnp.abs(column[k]), rest)
        cosine, sine = _ratio(column[k], pivot), _ratio(rest, pivot).astype(r.dtype)
        upper, lower = rotation[k], rotation[k + 1]
        rotation = rotation.at[k].set(cosine.conj() * upper + sine * lower).at[k + 1].set(cosine * lower - sine * upper)
        triangle = triangle.at[:, k].set(column.at[k].set(pivot.astype(r.dtype))[:size])
        return k + 1, basis.at[k + 1].set(_ratio(v, rest)), triangle, rotation

    def unfinished(state: tuple) -> Array:
        k, _, _, rotation = state
        return (k < size) & (jnp.abs(rotation[k, 0]) > reduction)

    basis = jnp.zeros((size + 1, r.size), r.dtype).at[0].set(_ratio(r, length))
    start = 0, basis, jnp.zeros((size, size), r.dtype), jnp.eye(size + 1, dtype=r.dtype)
    _, basis, triangle, rotation = lax.while_loop(unfinished, extend, start)
    unused = jnp.diagonal(triangle) == 0
    target = jnp.where(unused, 0, rotation[:size, 0] * length.astype(r.dtype))
    weights = lax.linalg.triangular_solve(triangle + jnp.diag(unused.astype(r.dtype)), target[:, None], left_side=True)
    return _matmul(weights[:, 0], basis[:size])


def minimal_residual(
    A: Callable, M: Callable, b: Array, x: Array, r: Array, enough: Array, limit: Any, restart: int, stops_early: bool
) -> tuple:
    def improve(state: tuple) -> tuple:
        count, x, left, z, _ = state
        x = x + _least_residual(lambda v: M(A(v)), z, min(restart, b.size), enough / left if stops_early else 0)
        r = b - A(x)
        after = M(r)
        # No round raises the preconditioned residual, so one that fails to lower it has met the rounding errors.
        return count + 1, x, norm(r), after, norm(after) < norm(z)

    start = 0, x, norm(r), M(r), True
    return lax.while_loop(lambda state: (state[0] < limit) & (state[2] > enough) & state[4], improve, start)[1:3]
