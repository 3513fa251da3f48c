"""Finding a step that satisfies the strong Wolfe conditions (Nocedal and Wright, Numerical Optimization, 3.5)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import tree
from mini_jax._core.array import Array

_DECREASE, _CURVATURE = 1e-4, 0.9
_GROWTH = 4  # Of the step, until a minimum is enclosed.
_MARGIN = 0.05  # An interpolated step keeps this part of the interval's width from each end.

dot = functools.partial(jnp.dot, precision="highest")


class Point(NamedTuple):
    """The function at some step along a line."""

    step: Array
    value: Array
    slope: Array
    gradient: Array


def either(which: Array, first: Any, second: Any) -> Any:
    return tree.map(functools.partial(jnp.where, which), first, second)


def _between(best: Point, other: Point) -> Array:
    """Returns the minimum of the cubic through two points, or their middle if it has none."""
    width = other.step - best.step
    mean = best.slope + other.slope - 3 * (other.value - best.value) / width
    scale = jnp.abs(mean) + jnp.abs(best.slope) + jnp.abs(other.slope)
    root = jnp.sign(width) * scale * jnp.sqrt((mean / scale) ** 2 - (best.slope / scale) * (other.slope / scale))
    part = (root + mean - best.slope) / (other.slope - best.slope + 2 * root)
    return best.step + width * jnp.where(jnp.isfinite(part), jnp.clip(part, _MARGIN, 1 - _MARGIN), 0.5)


def line_search(
    evaluate: Callable, x: Array, direction: Array, origin: Point, step: Array, limit: Any
) -> tuple[Point, Array]:
    """Returns an acceptable point, or else the best one found, and the number of evaluations. `step` is tried first."""
    # Near a minimum, differences of values are lost in rounding, and only the slopes tell better from worse.
    noise = 4 * float(jnp.finfo(x.dtype).eps) * jnp.abs(origin.value)

    def attempt(state: tuple) -> tuple:
        count, _, step, best, other = state
        value, gradient = evaluate(x + step * direction)
        new = Point(step, value, dot(gradient, direction), gradient)
        ceiling = jnp.minimum(origin.value + _DECREASE * step * origin.slope, best.value)
        is_better = (value <= ceiling + noise) & jnp.isfinite(new.slope)
        done = is_better & (jnp.abs(new.slope) <= -_CURVATURE * origin.slope)
        # A minimum lies between `best` and `other`, which starts at infinity.
        other = either(is_better, either(new.slope * jnp.sign(other.step - best.step) >= 0, best, other), new)
        best = either(is_better, new, best)
        step = jnp.where(jnp.isinf(other.step), _GROWTH * step, _between(best, other))
        return count + 1, done, step, best, other

    start = 0, ~(origin.slope < 0), step, origin, origin._replace(step=jnp.full_like(step, jnp.inf))
    count, _, _, best, _ = lax.while_loop(lambda state: (state[0] < limit) & ~state[1], attempt, start)
    return best, count
