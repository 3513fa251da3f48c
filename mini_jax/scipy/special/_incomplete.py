"""The incomplete gamma and beta functions, and their inverses."""

import functools
import math
from collections.abc import Callable

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._special_incomplete import Tail, beta_tail, gamma_tail, log_side
from mini_jax.lax._special_logs import gamma_density_p, log_beta_density, log_gamma_density
from mini_jax.lax._special_primitive import Kernel, Special, partial_derivative
from mini_jax.lax._special_series import epsilon, iterate, where
from mini_jax.scipy.special._arguments import real

__all__ = ["betainc", "betaincinv", "gammainc", "gammaincc", "gammainccinv", "gammaincinv"]


def _solve(tail: Callable[[Array], Tail], log_density: Kernel, p: Array, q: Array, start: Array) -> Array:
    """Returns the `u` with probability `p` below it and `q` above it, or ±inf if exp(u) is out of range.

    This is Newton's method on the logarithm of the smaller tail. The density is log-concave in `u`, so that
    logarithm is concave and the steps approach the root from one side.
    """
    lower, bound = p < q, -math.log(np.finfo(p.dtype).tiny) - 1
    target = ops.log(ops.min(p, q))

    def step(n: Array, u: Array) -> tuple:
        value = log_side(tail(u), lower)
        change = where(lower, target - value, value - target) * ops.exp(value - log_density(u))
        new = ops.clamp(-bound, u + change, bound)
        close = abs(value - target) < epsilon(u) ** 0.6
        return close | ~(abs(new - u) > 4 * epsilon(u) * (1 + abs(u))), new

    (u,) = iterate(step, [ops.clamp(-bound, start, bound)], (p > 0) & (q > 0), 500)
    return where((p == 0) | (u == -bound), -math.inf, where((q == 0) | (u == bound), math.inf, u))


def _gamma_quantile(a: Array, p: Array, q: Array) -> Array:
    # The start is a bound on the quantile, on the far side from the centre.
    depth = -ops.log(ops.min(p, q))
    spread = ops.sqrt(2 * a * depth)
    below = ops.max((lax.lgamma(a + 1) - depth) / a, ops.log(ops.max(a - spread, 0)))
    start = where(p < 0.5, below, ops.log(a + spread + depth))
    log_x = _solve(lambda u: gamma_tail(a, ops.exp(u)), lambda u: log_gamma_density(a, ops.exp(u)) + u, p, q, start)
    return ops.exp(log_x)


def _odds_tail(a: Array, b: Array, u: Array) -> Tail:
    return beta_tail(a, b, ops.logistic(u), ops.logistic(-u))


def _odds_log_density(a: Array, b: Array, u: Array) -> Array:
    x, y = ops.logistic(u), ops.logistic(-u)
    return log_beta_density(a, b, x, y) + ops.log(x * y)


def _log_odds(a: Array, b: Array, p: Array, q: Array) -> Array:
    return _solve(lambda u: _odds_tail(a, b, u), lambda u: _odds_log_density(a, b, u), p, q, ops.log(a / b))


def _log_odds_slope(index: int, a: Array, b: Array, p: Array, q: Array) -> Array:
    """By the implicit function theorem. `q` is 1 - p, so that the slope in `p` stands for both."""
    u = beta_log_odds(a, b, p, q)
    if index == 2:
        return ops.exp(-_odds_log_density(a, b, u))
    shift = partial_derivative(lambda *args: log_side(_odds_tail(*args), p < q), index)(a, b, u)
    scale = ops.exp(ops.log(where(p < q, p, q)) - _odds_log_density(a, b, u))
    return where(ops.is_finite(u), where(p < q, -shift, shift) * scale, 0)


def _gammaincinv_slope(a: Array, p: Array) -> Array:
    return where(p == 1, 0, lax.random_gamma_grad(a, gammaincinv_p(a, p)))


def _betaincinv_slope(index: int, a: Array, b: Array, p: Array) -> Array:
    u = beta_log_odds(a, b, p, 1 - p)
    x, y = ops.logistic(u), ops.logistic(-u)
    if index == 2:
        return ops.exp(-log_beta_density(a, b, x, y))
    return x * y * beta_log_odds(a, b, p, 1 - p, wrt=(index,))


# logit(x), for the quantile x of the beta distribution `a, b` that has `p` below it and `q` above it.
beta_log_odds: Special = Special(
    "beta_log_odds", _log_odds, slopes={3: None} | {i: functools.partial(_log_odds_slope, i) for i in range(3)}
)
gammaincinv_p: Special = Special(
    "gammaincinv",
    lambda a, p: _gamma_quantile(a, p, 1 - p),
    slopes={0: _gammaincinv_slope, 1: lambda a, p: 1 / gamma_density_p(a, gammaincinv_p(a, p))},
    domain=lambda a, p: (a > 0) & (p >= 0) & (p <= 1),
    scipy=lambda scipy, a, p: scipy.gammaincinv(np.where(a > 0, a, np.nan), p),
)
_gammainccinv_p: Special = Special(
    "gammainccinv",
    lambda a, q: _gamma_quantile(a, 1 - q, q),
    slopes={
        0: lambda a, q: where(q == 0, 0, lax.random_gamma_grad(a, _gammainccinv_p(a, q))),
        1: lambda a, q: -1 / gamma_density_p(a, _gammainccinv_p(a, q)),
    },
    domain=lambda a, q: (a > 0) & (q >= 0) & (q <= 1),
    scipy=lambda scipy, a, q: scipy.gammainccinv(np.where(a > 0, a, np.nan), q),
)
betaincinv_p = Special(
    "betaincinv",
    lambda a, b, p: ops.logistic(beta_log_odds(a, b, p, 1 - p)),
    slopes={i: functools.partial(_betaincinv_slope, i) for i in range(3)},
    domain=lambda a, b, p: (a > 0) & (b > 0) & (p >= 0) & (p <= 1),
    scipy="betaincinv",
)


def gammainc(a: ArrayLike, x: ArrayLike) -> Array:
    """Returns the regularised lower incomplete gamma function."""
    return lax.igamma(*real("gammainc", a, x))


def gammaincc(a: ArrayLike, x: ArrayLike) -> Array:
    """Returns `1 - gammainc(a, x)`, accurately when that is small too."""
    return lax.igammac(*real("gammaincc", a, x))


def gammaincinv(a: ArrayLike, y: ArrayLike) -> Array:
    """Returns the `x` at which `gammainc(a, x)` is `y`."""
    return gammaincinv_p(*real("gammaincinv", a, y))


def gammainccinv(a: ArrayLike, y: ArrayLike) -> Array:
    """Returns the `x` at which `gammaincc(a, x)` is `y`."""
    return _gammainccinv_p(*real("gammainccinv", a, y))


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """Returns the regularised incomplete beta function, which is differentiable in all three arguments."""
    return lax.betainc(*real("betainc", a, b, x))


def betaincinv(a: ArrayLike, b: ArrayLike, y: ArrayLike) -> Array:
    """Returns the `x` at which `betainc(a, b, x)` is `y`."""
    return betaincinv_p(*real("betaincinv", a, b, y))
