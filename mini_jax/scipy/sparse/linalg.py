"""Iterative solvers for linear systems, differentiated implicitly by solving another system."""

import functools
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._base import config
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, is_array_like
from mini_jax._core.tracing import concrete
from mini_jax._ops.promotion import as_arrays
from mini_jax._staged.jit.inspection import eval_shape
from mini_jax.flatten_util import ravel_pytree
from mini_jax.lax._length import length
from mini_jax.scipy.sparse import _krylov

__all__ = ["bicgstab", "cg", "gmres"]

# A guess is dropped if its residual is this many times that of zero. The solves behind derivatives share the guess,
# and their solutions can be so much smaller that its rounding errors would swamp them.
_WORST_GUESS = 100
_MOST_STEPS = 2**30  # That `info` reports.


def _as_function(operator: Any, caller: str) -> Callable:
    if callable(operator):
        return operator
    if not hasattr(operator, "__matmul__"):
        raise TypeError(f"{caller}: an operator is a function or a matrix, not a {type(operator).__name__}.")
    shape = getattr(operator, "shape", None)
    if shape is not None and (len(shape) != 2 or shape[0] != shape[1]):
        raise ValueError(f"{caller}: the matrix must be square, but has the shape {shape}.")
    return (
        functools.partial(jnp.matmul, operator, precision="highest") if is_array_like(operator) else operator.__matmul__
    )


def _leaves_like(b: Any, value: Any, what: str) -> list[Any]:
    """Returns the leaves of something that must have the structure and shapes of `b`."""
    (leaves, structure), (expected, expected_structure) = tree.flatten(value), tree.flatten(b)
    if structure != expected_structure or list(map(jnp.shape, leaves)) != list(map(jnp.shape, expected)):
        found, wanted = (tree.map(jnp.shape, x) for x in (value, b))
        raise ValueError(f"{what} must have the structure and shapes of b, {wanted}, but has {found}.")
    return leaves


def _info(residual: Array, target: Array, claimed: Array, tol: Any, atol: Any, limit: Any) -> Array:
    """Returns SciPy's `info`, given the true residual and whether the iteration `claimed` to have converged."""
    left, size = (length(ops.convert(v, ops.accumulator(v.dtype)), [0]) for v in (residual, target))
    # An updated residual drifts from the true one. That is forgiven as long as it looks like rounding.
    relative, absolute = (jnp.asarray(t, size.dtype) for t in (tol, atol))
    slack = float(jnp.finfo(target.dtype).eps) ** 0.5 * size
    converged = claimed & (left <= jnp.maximum(relative * size, absolute) + slack)
    spent = jnp.clip(limit, 1, _MOST_STEPS).astype(int) if isinstance(limit, Array) else min(max(limit, 1), _MOST_STEPS)
    info = jnp.where(jnp.isfinite(left), jnp.where(converged, 0, jnp.asarray(spent, int)), -1)
    return ops.convert(info, info.dtype, weak_type=True)


def _solve(caller: str, method: Callable, A: Any, b: Any, x0: Any, tol: Any, atol: Any, maxiter: Any, M: Any) -> Any:
    """Runs `method` on the system as one flat vector, and returns the solution in the structure of `b`, and `info`."""
    apply, (leaves, structure) = _as_function(A, caller), tree.flatten(b)
    arrays = as_arrays(caller, *leaves)
    arrays = [ops.convert(x, dtypes.to_inexact(x.dtype), x.weak_type) for x in arrays]
    b = structure.unflatten(arrays)
    types = _leaves_like(b, eval_shape(lambda x: apply(x), b), f"{caller}: A(x)")

    def flatten(value: Any, what: str) -> tuple[Array, Callable]:
        parts = as_arrays(caller, *_leaves_like(b, value, f"{caller}: {what}"))
        with config.numpy_dtype_promotion("standard"):
            return ravel_pytree(structure.unflatten([ops.convert(x, t.dtype) for x, t in zip(parts, types)]))

    target, unflatten = flatten(b, "b")
    guess = None if x0 is None else flatten(x0, "x0")[0]

    def on_vectors(fun: Callable, what: str) -> Callable:
        return lambda v: flatten(fun(unflatten(v)), what)[0]

    precondition = (lambda v: v) if M is None else on_vectors(_as_function(M, caller), "M(x)")
    limit = 10 * target.size if maxiter is None else maxiter

    def widely(fun: Callable) -> Callable:
        """In 16 bits, inner products overflow and small updates are lost, so only the operators work in those."""
        return lambda v: ops.convert(fun(ops.convert(v, target.dtype)), v.dtype)

    def solve(matvec: Callable, rhs: Array) -> tuple[Array, Array]:
        matvec, rhs = widely(matvec), ops.convert(rhs, ops.accumulator(rhs.dtype))
        # Scaling by a power of two changes no digit, and keeps the squares in the inner products within range.
        largest = jnp.max(jnp.abs(rhs), initial=0)
        scale = jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1] - 1)
        unit = ops.convert(scale, rhs.dtype)
        rhs = ops.div(rhs, unit)
        size, x, residual = _krylov.norm(rhs), jnp.zeros_like(rhs), rhs
        if guess is not None:
            start = ops.convert(guess, rhs.dtype) / unit
            left = rhs - matvec(start)
            helps = _krylov.norm(left) <= _WORST_GUESS * size
            x, residual = jnp.where(helps, start, x), jnp.where(helps, left, rhs)
        relative, absolute = (jnp.asarray(t, size.dtype) for t in (tol, atol))
        enough = jnp.maximum(relative * size, absolute / scale)
        x, remaining = method(matvec, widely(precondition), rhs, x, residual, enough, limit)
        return ops.convert(jnp.where(jnp.isfinite(size), x * unit, jnp.nan), target.dtype), remaining <= enough

    symmetric = method is _krylov.conjugate_gradient and target.aval.kind != "c"
    product = on_vectors(apply, "A(x)")
    solution, claimed = lax.custom_linear_solve(product, target, solve, solve, symmetric, has_aux=True)
    residual = ops.select(jnp.isfinite(solution), target - product(ops.stop_gradient(solution)), jnp.nan)
    info = _info(ops.stop_gradient(residual), ops.stop_gradient(target), claimed, tol, atol, limit)
    parts = zip(tree.leaves(unflatten(solution)), arrays)
    return structure.unflatten([ops.convert(x, x.dtype, like.weak_type) for x, like in parts]), info


def cg(
    A: Any, b: Any, x0: Any = None, *, tol: float = 1e-5, atol: float = 0.0, maxiter: int | None = None, M: Any = None
) -> tuple[Any, Array]:
    """Solves `A x = b` by conjugate gradients, for a Hermitian positive definite `A`. Returns `(x, info)`.

    `A` and the preconditioner `M`, which approximates its inverse, are matrices or linear functions of a pytree like
    `b`. Iteration stops once `|b - A x| <= max(tol * |b|, atol)`, or after `maxiter` steps (ten for each unknown by
    default). `info` is 0 if it converged, `maxiter` if it did not, and -1 if it broke down or met a NaN or an infinity.
    Derivatives are accurate only if their own solves converge too.
    """
    return _solve("cg", _krylov.conjugate_gradient, A, b, x0, tol, atol, maxiter, M)


def bicgstab(
    A: Any, b: Any, x0: Any = None, *, tol: float = 1e-5, atol: float = 0.0, maxiter: int | None = None, M: Any = None
) -> tuple[Any, Array]:
    """Solves `A x = b` by stabilised biconjugate gradients, for any invertible `A`. The rest is as in `cg`."""
    return _solve("bicgstab", _krylov.stabilised_biconjugate_gradient, A, b, x0, tol, atol, maxiter, M)


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    tol: float = 1e-5,
    atol: float = 0.0,
    restart: int = 20,
    maxiter: int | None = None,
    M: Any = None,
    solve_method: str = "batched",
) -> tuple[Any, Array]:
    """Solves `A x = b` by restarted GMRES, for any invertible `A`. Returns `(x, info)`.

    Each of at most `maxiter` rounds minimises the residual over `restart` directions. With `solve_method="incremental"`
    a round ends as soon as the tolerance is met; with "batched" it uses them all. The rest is as in `cg`.
    """
    if solve_method not in ("batched", "incremental"):
        raise ValueError(f"gmres: solve_method is 'batched' or 'incremental', not {solve_method!r}.")
    if concrete(restart, "gmres: restart sets the size of an array.") < 1:
        raise ValueError(f"gmres: restart must be at least 1, not {restart}.")
    method = functools.partial(
        _krylov.minimal_residual, restart=int(restart), stops_early=solve_method == "incremental"
    )
    return _solve("gmres", method, A, b, x0, tol, atol, maxiter, M)
