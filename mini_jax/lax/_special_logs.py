"""Logarithms of the gamma and beta densities and their parts, arranged so that nothing large cancels."""

import functools
import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._ops.families import Elementwise, binary
from mini_jax.lax._special import ASYMPTOTIC, digamma, lgamma
from mini_jax.lax._special_primitive import Kernel, Special, partial_derivative
from mini_jax.lax._special_series import even_bernoulli, polynomial, where

LOG_TAU = math.log(math.tau)


def _times_log(name: str, log: Kernel, offset: int) -> Elementwise:
    """x log(offset + y), which is zero where x is."""

    def slope_in_y(x: Array, y: Array, z: Array) -> Array:
        return ops.div(x, where(ops.and_(ops.eq(x, 0), ops.eq(y, -offset)), 1, ops.add(y, offset)))

    return binary(
        name,
        INEXACT,
        expand=lambda x, y: where(ops.and_(ops.eq(x, 0), ops.eq(y, y)), 0, ops.mul(x, log(y))),
        slopes=[lambda x, y, z: log(y), slope_in_y],
    )


xlogy_p, xlog1py_p = _times_log("xlogy", ops.log, 0), _times_log("xlog1py", ops.log1p, 1)


def log1mexp(x: Array) -> Array:
    """log(1 - eˣ)."""
    return where(x > -math.log(2), ops.log(-ops.expm1(x)), ops.log1p(-ops.exp(x)))


def log_ratio(x: Array, y: Array) -> Array:
    """log(x / y), even if the quotient overflows."""
    return 2 * ops.log(ops.sqrt(x) / ops.sqrt(y))


def log1p_remainder(t: Array) -> Array:
    """(t - log(1 + t)) / t², for |t| ≤ 1/4."""
    r = 1 / (2 + t)
    return r - 2 * t * r**3 * polynomial((t * r) ** 2, [1 / k for k in range(3, 23, 2)])


def deviance(a: Array, x: Array, gap: Array) -> Array:
    """a log(a / x) + x - a, given `gap` = x - a."""
    t = gap / a
    return where(abs(t) < 0.25, gap * t * log1p_remainder(t), a * log_ratio(a, x) + gap)


def stirling_error(x: Array) -> Array:
    """log Γ(x) less Stirling's approximation to it, for x ≥ ASYMPTOTIC."""
    inverse = 1 / x
    return inverse * polynomial(inverse**2, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(even_bernoulli(8), 1)])


def log_rising(x: Array, m: Array) -> Array:
    """log Γ(x + m) - log Γ(x), for x and x + m ≥ ASYMPTOTIC."""
    return (x - 0.5) * ops.log1p(m / x) + m * (ops.log(x + m) - 1) + (stirling_error(x + m) - stirling_error(x))


def _log_beta(a: Array, b: Array) -> Array:
    low, high = ops.min(a, b), ops.max(a, b)
    # The larger argument is raised into the range of Stirling's series, by a factor of 1 + excess.
    excess = functools.reduce(lambda e, d: e + d * (1 + e), [low / (high + k) for k in range(ASYMPTOTIC)])
    value = lgamma(low) + (ops.log1p(excess) - log_rising(high + ASYMPTOTIC, low))
    return where((low == 1) | (high == math.inf), 0 - ops.log(high), value)


def _log_beta_slope(a: Array, b: Array) -> Array:
    """ψ(a) - ψ(a + b)."""
    far, error_slope = a + ASYMPTOTIC, partial_derivative(stirling_error, 0)
    steps = sum(b / (a + b + k) / (a + k) for k in range(ASYMPTOTIC))
    return error_slope(far) - error_slope(far + b) - b / (far + b) / (2 * far) - ops.log1p(b / far) - steps


def _log_gamma_density(a: Array, x: Array) -> Array:
    k = a - 1
    far = -deviance(k, x, x - k) - (LOG_TAU + ops.log(k)) / 2 - stirling_error(k)
    return where(x == math.inf, -x, where(k >= ASYMPTOTIC, far, xlogy_p(k, x) - x - lgamma(a)))


def _log_beta_density(a: Array, b: Array, x: Array, y: Array) -> Array:
    j, k, small = where(x < y, a, b) - 1, where(x < y, b, a) - 1, ops.min(x, y)
    near = xlogy_p(j, small) + k * ops.log1p(-small) - log_beta(a, b)
    n = j + k
    gap = n * small - j
    errors = stirling_error(n) - stirling_error(j) - stirling_error(k)
    scale = ops.log((n + 1) * ops.sqrt((1 / j + 1 / k) / math.tau))
    far = scale + errors - deviance(j, n * small, gap) - deviance(k, n * (1 - small), -gap)
    return where((j >= ASYMPTOTIC) & (k >= ASYMPTOTIC), far, near)


def _shape_slope(a: Array, b: Array, x: Array, y: Array) -> Array:
    return where(x < y, ops.log(x), ops.log1p(-y)) - _log_beta_slope(a, b)


def _power_slope(a: Array, x: Array) -> Array:
    return (a - 1) / where((a == 1) & (x == 0), 1, x)


# log B(a, b), for positive arguments.
log_beta = Special("log_beta", _log_beta, slopes={0: _log_beta_slope, 1: lambda a, b: _log_beta_slope(b, a)})
# The logarithm of xᵃ⁻¹ e⁻ˣ / Γ(a), as a function of `a, x`.
log_gamma_density = Special(
    "log_gamma_density",
    _log_gamma_density,
    slopes={0: lambda a, x: ops.log(x) - digamma(a), 1: lambda a, x: _power_slope(a, x) - 1},
)
# The logarithm of xᵃ⁻¹ yᵇ⁻¹ / B(a, b), as a function of `a, b, x, y`. The caller gives y = 1 - x, as it may know the
# smaller of them better.
log_beta_density = Special(
    "log_beta_density",
    _log_beta_density,
    slopes={
        0: _shape_slope,
        1: lambda a, b, x, y: _shape_slope(b, a, y, x),
        2: lambda a, b, x, y: _power_slope(a, x),
        3: lambda a, b, x, y: _power_slope(b, y),
    },
)

# At an end of the support the densities are written as powers, whose slopes are finite where the logarithms' are not.


def _gamma_density(a: Array, x: Array) -> Array:
    return where(x == 0, ops.pow(x, a - 1) * ops.exp(-x - lgamma(a)), ops.exp(log_gamma_density(a, x)))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    powers = ops.pow(x, a - 1) * ops.pow(1 - x, b - 1)
    at_end = powers * ops.exp(where(where(x == 0, a, b) < ASYMPTOTIC, -log_beta(a, b), 0))
    return where((x == 0) | (x == 1), at_end, ops.exp(log_beta_density(a, b, x, 1 - x)))


gamma_density_p = Special("gamma_density", _gamma_density)
beta_density_p = Special("beta_density", _beta_density)
