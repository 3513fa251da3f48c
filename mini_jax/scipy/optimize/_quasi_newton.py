"""BFGS and its limited-memory form, on a vector of reals."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax.scipy.optimize._line_search import Point, dot, either, line_search

_RUNNING, _CONVERGED, _OUT_OF_STEPS = -1, 0, 1


class State(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    memory: Any  # What the method knows of the curvature.
    drop: Array  # How much the last step lowered the value.
    steps: Any
    evaluations: Any
    stuck: Any  # Whether the last line search found nothing better.


def _descend(
    evaluate: Callable, x: Array, memory: Any, propose: Callable, learn: Callable, status: Callable, search_limit: Any
) -> tuple[State, Array]:
    """Takes steps while `status` allows. `propose` gives a direction and a first step; `learn` updates the memory."""

    def advance(state: State) -> State:
        direction, step = propose(state)
        origin = Point(jnp.zeros_like(state.value), state.value, dot(state.gradient, direction), state.gradient)
        point, count = line_search(evaluate, state.x, direction, origin, step, search_limit)
        s, y = jnp.where(point.step == 0, 0, point.step * direction), point.gradient - state.gradient
        # Only a step along which the function curves upwards keeps the estimate positive definite.
        memory = either((dot(s, y) > 0) & jnp.isfinite(1 / dot(s, y)), learn(state.memory, s, y), state.memory)
        x, drop = state.x + s, state.value - point.value
        stuck = jnp.all(x == state.x)
        return State(x, point.value, point.gradient, memory, drop, state.steps + 1, state.evaluations + count, stuck)

    value, gradient = evaluate(x)
    # As in SciPy, the first step is to move about one unit.
    start = State(x, value, gradient, memory, _length(gradient) / 2, 0, 1, False)
    final = lax.while_loop(lambda state: status(state) == _RUNNING, advance, start)
    return final, status(final)


def _length(v: Array) -> Array:
    largest = jnp.max(jnp.abs(v))
    return largest * jnp.linalg.norm(v / largest)


def _first_that_holds(conditions: dict[int, Any]) -> Array:
    status: Any = _RUNNING
    for code, holds in reversed(conditions.items()):
        status = jnp.where(holds, code, status)
    return status


def _is_flat(state: State, norm: Any, gtol: Any) -> Array:
    return (jnp.linalg.norm(state.gradient, norm) <= gtol) & jnp.isfinite(state.value)


def bfgs(
    evaluate: Callable,
    x: Array,
    *,
    maxiter: Any = None,
    norm: Any = jnp.inf,
    gtol: Any = 1e-5,
    line_search_maxiter: Any = 30,
) -> tuple[State, Array]:
    """Its memory is the estimate of the inverse Hessian."""
    identity = jnp.eye(x.size, dtype=x.dtype)

    def propose(state: State) -> tuple[Array, Array]:
        direction = -dot(state.memory, state.gradient)
        step = -2.02 * state.drop / dot(state.gradient, direction)  # Where a parabola would drop as much again.
        return direction, jnp.where(step > 0, jnp.minimum(step, 1), 1)

    def learn(inverse: Array, s: Array, y: Array) -> Array:
        # The projections are applied one after the other: multiplied out, their terms would cancel.
        scaled = s / dot(s, y)
        half = inverse - jnp.outer(dot(inverse, y), scaled)
        inverse = half - jnp.outer(scaled, dot(y, half)) + jnp.outer(scaled, s)
        # The update maps y to s. If rounding has undone even that, the estimate's scale was far off: start afresh.
        is_sound = jnp.abs(dot(y, dot(inverse, y)) / dot(s, y) - 1) < 0.1
        return jnp.where(is_sound, inverse, dot(s, y / _length(y)) / _length(y) * identity)

    def status(state: State) -> Array:
        exhausted = state.steps >= (200 * x.size if maxiter is None else maxiter)
        return _first_that_holds({_CONVERGED: _is_flat(state, norm, gtol), 3: state.stuck, _OUT_OF_STEPS: exhausted})

    return _descend(evaluate, x, identity, propose, learn, status, line_search_maxiter)


def limited_bfgs(
    evaluate: Callable,
    x: Array,
    *,
    maxiter: Any = None,
    norm: Any = jnp.inf,
    maxcor: int = 10,
    ftol: Any = 2.220446049250313e-09,
    gtol: Any = 1e-5,
    maxfun: Any = None,
    maxgrad: Any = None,
    maxls: Any = 20,
) -> tuple[State, Array]:
    """Its memory is the last `maxcor` steps, the changes of gradient, and their reciprocal products; zero if unused."""
    if maxiter is None and maxfun is None and maxgrad is None:
        maxiter = 200 * x.size

    def newest_first(q: Array, entry: tuple) -> tuple[Array, Array]:
        s, y, rho = entry
        share = rho * dot(s, q)
        return q - share * y, share

    def oldest_first(q: Array, entry: tuple) -> tuple[Array, None]:
        s, y, rho, share = entry
        return q + (share - rho * dot(y, q)) * s, None

    def propose(state: State) -> tuple[Array, Array]:
        _, y, rho = state.memory
        q, shares = lax.scan(newest_first, -state.gradient, state.memory, reverse=True)
        scale = 1 / jnp.where(rho[-1] == 0, _length(state.gradient), rho[-1] * dot(y[-1], y[-1]))
        return lax.scan(oldest_first, scale * q, (*state.memory, shares))[0], jnp.ones_like(scale)

    def learn(memory: tuple, s: Array, y: Array) -> tuple:
        return tuple(jnp.concatenate([old[1:], new[None]]) for old, new in zip(memory, (s, y, 1 / dot(s, y))))

    def status(state: State) -> Array:
        budgets = {
            _OUT_OF_STEPS: (state.steps, maxiter),
            2: (state.evaluations, maxfun),
            3: (state.evaluations, maxgrad),
        }
        spent = {code: used >= budget for code, (used, budget) in budgets.items() if budget is not None}
        slow = (state.steps > 0) & (state.drop < ftol * jnp.abs(state.value))
        return _first_that_holds({_CONVERGED: _is_flat(state, norm, gtol), 5: state.stuck, **spent, 4: slow})

    history = jnp.zeros((maxcor, x.size), x.dtype)
    return _descend(evaluate, x, (history, history, history[:, 0]), propose, learn, status, maxls)
