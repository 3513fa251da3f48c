"""Polynomials, series and continued fractions, from which the special functions' kernels are built."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.zeros import zero_for
from mini_jax._ops.families import Elementwise, unary

where = ops.select


def epsilon(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def is_whole(x: Array) -> Array:
    return x == ops.floor(x)


def _less_even(x: Array) -> Array:
    """x less the nearest even number. `rem` would call a library."""
    return x - 2 * ops.round_even(x / 2)


def alternating(n: Array) -> Array:
    """(-1)ⁿ for a whole number."""
    return 1 - 2 * abs(_less_even(ops.stop_gradient(n)))


def _sine_series(x: Array) -> Array:
    return x * polynomial(x * x, [(-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in range(1, 23, 2)])


# sin(πx) for |x| ≤ 1/2, where a polynomial is many times quicker than XLA's sine.
_central_sine: Elementwise = unary(
    "central_sine",
    dtypes.FLOAT,
    expand=_sine_series,
    host=lambda x: np.sin(math.pi * x),
    slope=lambda x, y: math.pi * _central_sine(0.5 - abs(x)),
)


def sin_pi(x: Array) -> Array:
    """sin(πx), which is exactly zero at whole numbers."""
    nearest = ops.round_even(x)
    return alternating(nearest) * _central_sine(x - nearest)


def cos_pi(x: Array) -> Array:
    return sin_pi(0.5 - _less_even(x))


def polynomial(x: Any, coefficients: Iterable[Any]) -> Array:
    """c₀ + c₁x + c₂x² + ..."""
    return functools.reduce(lambda total, c: total * x + c, reversed(list(coefficients)))


def nested(x: Any, ratios: Iterable[Any]) -> Array:
    """1 + r₁x + r₁r₂x² + ..., for a polynomial whose coefficients alone would underflow."""
    total: Any = 1
    for ratio in reversed(list(ratios)):
        total = 1 + total * x * ratio
    return total


@functools.cache
def even_bernoulli(count: int) -> list[float]:
    """The Bernoulli numbers B₂, B₄, ..., from the tangent numbers, which are integers."""
    tangent = [math.factorial(k) for k in range(count)]
    for k in range(1, count):
        for j in range(k, count):
            tangent[j] = (j - k) * tangent[j - 1] + (j - k + 2) * tangent[j]
    return [(-1) ** (k + 1) * 2 * k * t / (16**k - 4**k) for k, t in enumerate(tangent, 1)]


def if_any(condition: Array, compute: Callable[[], Array], otherwise: Array) -> Array:
    """`where`, for a costly case that is skipped when no element needs it."""
    return lax.cond(_any(condition), lambda: where(condition, compute(), otherwise), lambda: otherwise)


def _any(flags: Array) -> Array:
    return ops.reduce_or(flags, tuple(range(flags.ndim)))


class _Negligible(Elementwise):
    """Whether adding `change` leaves `total` as it is, and beneath `jvp` its tangent too.

    A series may stop at a whole parameter while its derivative goes on. This is for kernels only, as a value that
    depends on tangents cannot be differentiated in reverse.
    """

    def expand(self, change: Array, total: Array) -> Array:
        return ~(abs(change) > abs(total) * (epsilon(total) / 8))

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        out = self(*primals) & self(*map(ops.instantiate, tangents))
        return out, zero_for(out)


negligible = _Negligible("negligible", dtypes.INEXACT, result=lambda _: dtypes.bool_)


def iterate(step: Callable, state: Sequence[Array], active: Array, limit: int = 100_000) -> list[Array]:
    """Repeats `done, *state = step(n, *state)` for n = 1, 2, ... on each active element until it is done.

    An element that is not done after `limit` steps becomes NaN. The others keep the state that they ended with, so
    that no result depends on its neighbours.
    """

    def advance(carry: tuple) -> tuple:
        n, running, old = carry
        done, *new = step(n, *old)
        return n + 1, running & ~done, [where(running, x, y) for x, y in zip(new, old)]

    start = ops.scalar(1, dtypes.to_real(state[0].dtype)), active, list(state)
    _, running, final = lax.while_loop(lambda carry: _any(carry[1]) & (carry[0] <= limit), advance, start)
    return [x * where(running, math.nan, ops.full_like(x, 1)) for x in final]


def series(first: Array, ratio: Callable[[Array], Array], active: Array, limit: int = 100_000) -> Array:
    """The sum of t₀ = `first` and tₙ = tₙ₋₁ ratio(n)."""

    def step(n: Array, total: Array, term: Array) -> tuple:
        term = term * ratio(n)
        return negligible(term, total), total + term, term

    return iterate(step, [first, first], active, limit)[0]


def continued_fraction(b0: Array, terms: Callable[[Array], tuple[Array, Array]], active: Array) -> Array:
    """1 / (b₀ + a₁ / (b₁ + a₂ / ...)) for `aₙ, bₙ = terms(n)`, summed as the differences of its convergents."""

    def step(n: Array, total: Array, change: Array, ratio: Array) -> tuple:
        a, b = terms(n)
        following = 1 / (b + a * ratio)
        change = -(a * ratio) * following * change
        return negligible(change, total), total + change, change, following

    return iterate(step, [1 / b0] * 3, active)[0]
