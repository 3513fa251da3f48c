"""The entry point of the minimisers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.functions import check_callable
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._transforms.derivatives import grad, value_and_grad
from mini_jax.scipy.optimize._quasi_newton import bfgs, limited_bfgs
from mini_jax.scipy.sparse.linalg import cg

_METHODS: dict[str, Any] = {"bfgs": bfgs, "l-bfgs-experimental-do-not-rely-on-this": limited_bfgs}


class OptimizeResults(NamedTuple):
    """Where `minimize` ended (`x`, with the value `fun` and the gradient `jac`), why, and after how much work.

    `status` is 0 for convergence and 1 if `maxiter` was reached. From BFGS, 3 means that no better point was found,
    usually because `gtol` is below the rounding errors. L-BFGS gives 5 for that, 2 or 3 for reaching `maxfun` or
    `maxgrad`, and 4 for a relative gain below `ftol`; it has no `hess_inv`.
    """

    x: Array
    success: bool | Array
    status: int | Array
    fun: Array
    jac: Array
    hess_inv: Array | None
    nfev: int | Array
    njev: int | Array
    nit: int | Array


def minimize(
    fun: Callable,
    x0: ArrayLike,
    args: tuple = (),
    *,
    method: str,
    tol: float | None = None,
    options: Mapping[str, Any] | None = None,
) -> OptimizeResults:
    """Finds a local minimum of the real scalar `fun(x, *args)` from `x0`, using automatic gradients.

    `method` is "BFGS" or "l-bfgs-experimental-do-not-rely-on-this". Both take the `options` `maxiter`, `gtol` (by
    default `tol`, or 1e-5) and `norm`, and stop when that norm of the gradient is within `gtol`. The result's `x` and
    `fun` can be differentiated with respect to whatever `fun` depends on, as those of an exact minimum.
    """
    check_callable(fun, "minimize")
    if not isinstance(args, tuple):
        raise TypeError(f"minimize: args is a tuple of further arguments for the function, not {args!r:.60}.")
    if (run := _METHODS.get(str(method).lower())) is None:
        raise ValueError(f"minimize: method is {' or '.join(map(repr, _METHODS))}, not {method!r}.")
    settings = {**({} if tol is None else {"gtol": tol}), **(options or {})}
    if unknown := settings.keys() - run.__kwdefaults__.keys():
        raise TypeError(f"minimize: {method} takes the options {list(run.__kwdefaults__)}, not {sorted(unknown)}.")
    (start,) = promote_dtypes("minimize", x0, at_least=dtypes.INEXACT)
    is_complex = start.aval.kind == "c"

    def unflatten(v: Array) -> Array:
        return (lax.complex(*jnp.split(v, 2)) if is_complex else v).reshape(start.shape)

    def objective(v: Array) -> Array:
        value = jnp.asarray(fun(unflatten(v), *args))
        if value.ndim or value.aval.kind != "f":
            raise TypeError(f"minimize: the function must return one real number, not {value.aval}.")
        return ops.convert(value, v.dtype)

    def solve(_: Callable, guess: Array) -> tuple[Array, tuple]:
        state, status = run(value_and_grad(objective), guess, **settings)
        return state.x, (status, state.gradient, state.memory if run is bfgs else None, state.evaluations, state.steps)

    def solve_with_hessian(hessian: Callable, v: Array) -> Array:
        return cg(hessian, v, tol=10 * float(jnp.finfo(v.dtype).eps))[0]

    flat = jnp.concatenate([start.real.ravel(), start.imag.ravel()]) if is_complex else start.ravel()
    x, report = lax.custom_root(grad(objective), ops.convert(flat, flat.dtype), solve, solve_with_hessian, has_aux=True)
    status, gradient, inverse, evaluations, steps = report
    jac = unflatten(gradient).conj()  # The convention of `grad`.
    return OptimizeResults(
        unflatten(x), status == 0, status, objective(x), jac, inverse, evaluations, evaluations, steps
    )
