"""The incomplete gamma and beta functions.

Each kernel computes the logarithm of whichever tail it can get accurately, and says whether that is the lower one.
"""

import functools
import math
from collections.abc import Callable

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._special import lgamma
from mini_jax.lax._special_logs import (
    beta_density_p,
    gamma_density_p,
    log1mexp,
    log1p_remainder,
    log_beta_density,
    log_gamma_density,
)
from mini_jax.lax._special_primitive import Kernel, Special, partial_derivative, slope_beside
from mini_jax.lax._special_series import continued_fraction, if_any, polynomial, series, where
from mini_jax.lax._vectorised.special import scaled_erfc

__all__ = [
    "betainc", "igamma", "igamma_grad_a", "igamma_grad_a_p", "igamma_p", "igammac", "igammac_p", "random_gamma_grad",
    "regularized_incomplete_beta_p",
]  # fmt: skip

Tail = tuple[Array, Array]

# The Taylor coefficients of c₀(η) to c₃(η) in Temme's expansion (DLMF 8.12).
_TEMME = [
    [-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515, -571 / 261273600, -281 / 151559100,
     163879 / 197522841600],
    [-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860, -1 / 2488320, -2743 / 151559100, 41969 / 5486745600],
    [25 / 6048, -139 / 51840, 1 / 1296, 1 / 497664, -6199 / 57736800],
    [101 / 155520, 571 / 2488320, -54179 / 115473600],
]  # fmt: skip
# ζ(2), ζ(3), ...
_ZETA = [1.6449340668482264, 1.2020569031595942, 1.0823232337111381, 1.03692775514337, 1.0173430619844492,
         1.008349277381923, 1.0040773561979444, 1.0020083928260821, 1.000994575127818, 1.0004941886041194]  # fmt: skip
EULER = 0.5772156649015329


def lgamma_series(t: Array, zero: int) -> Array:
    """log Γ(zero + t) for small `t`, where `zero` is 1 or 2."""
    return polynomial(-t, [0, *((zeta + 1 - zero) / k for k, zeta in enumerate([EULER, *_ZETA], 1))])


def _lgamma1p(a: Array) -> Array:
    return where(a < 0.04, lgamma_series(a, 1), lgamma(1 + a))


def _temme(a: Array, x: Array) -> Array:
    """The tail on the side of `x`, for a large `a` nearby, where series and continued fraction take √a steps."""
    t = (x - a) / a
    eta, side = t * ops.sqrt(2 * log1p_remainder(t)), where(x < a, -1, ops.full_like(x, 1))
    correction = polynomial(1 / a, [polynomial(eta, row) for row in _TEMME]) / ops.sqrt(math.tau * a)
    return ops.log(scaled_erfc(side * eta * ops.sqrt(a / 2)) / 2 + side * correction) - a * eta**2 / 2


def gamma_tail(a: Array, x: Array) -> Tail:
    inside = (a > 0) & (a < math.inf) & (x > 0) & (x < math.inf)
    small, central = x < 1.5, (a > 1000) & (abs(x - a) < 0.15 * a)
    is_lower, log_x = where(inside, small | (x < a), x < a), ops.log(x)
    # For small x the sum leaves out its leading 1, so that the upper tail survives when a is tiny.
    total = series(
        where(small, -x / (a + 1), 1 / a),
        lambda n: x / where(small, -(n + 1) * (1 + 1 / (a + n)), a + n),
        inside & is_lower & ~central,
    )
    fraction = continued_fraction(
        x - a + 1, lambda n: (n * (a - n), x - a + (2 * n + 1)), inside & ~is_lower & ~central
    )
    value = log_gamma_density(a, x) + log_x + ops.log(where(is_lower, total, fraction))
    value = where(small, a * log_x - _lgamma1p(a) + ops.log1p(a * total), value)
    return where(inside, if_any(central, lambda: _temme(a, x), value), -math.inf), is_lower


def beta_tail(a: Array, b: Array, x: Array, y: Array | None = None) -> Tail:
    """The continued fraction of DiDonato and Morris (1992). `y` is 1 - x."""
    y = 1 - x if y is None else y
    inside = (a > 0) & (a < math.inf) & (b > 0) & (b < math.inf) & (x > 0) & (y > 0)
    at_edge = (x == 0) | ((y > 0) & (a > b))
    is_lower = where(inside, (b + 1) * x < (a + 1) * y, at_edge)
    log_weight = log_beta_density(a, b, x, y) + ops.log(x * y)
    a, b, x, y = (where(is_lower, own, other) for own, other in ((a, b), (b, a), (x, y), (y, x)))
    gap = a * y - b * x + 1

    def terms(n: Array) -> tuple[Array, Array]:
        shared = n * (b - n) * x / (a + (2 * n - 1))
        numerator = (a + (n - 1)) / (a + (2 * n - 1)) * (a + b + (n - 1)) * x * shared
        return numerator, n + shared + (a + n) / (a + (2 * n + 1)) * (gap + n * (1 + y))

    fraction = continued_fraction(a / (a + 1) * gap, terms, inside)
    return where(inside, ops.min(log_weight + ops.log(fraction), 0), -math.inf), is_lower


def log_side(tail: Tail, lower: Array | bool) -> Array:
    """The logarithm of the lower or upper tail."""
    return where(tail[1] == lower, tail[0], log1mexp(tail[0]))


def _side(tail: Callable[..., Tail], lower: bool, *args: Array) -> Array:
    value, is_lower = tail(*args)
    return where(is_lower == lower, ops.exp(value), 0 - ops.expm1(value))


def gamma_domain(a: Array, x: Array) -> Array:
    return (a >= 0) & (x >= 0) & ((a != x) | ((a > 0) & (a < math.inf)))


def beta_domain(a: Array, b: Array, x: Array) -> Array:
    return (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ((a != b) | ((a > 0) & (a < math.inf)))


def _incomplete_gamma(name: str, lower: bool, scipy: str) -> Special:
    kernel = functools.partial(_side, gamma_tail, lower)
    slopes: dict[int, Kernel] = {
        0: slope_beside(kernel, 0, lambda a, x: a == 0),
        1: gamma_density_p if lower else lambda a, x: -gamma_density_p(a, x),
    }
    return Special(name, kernel, slopes=slopes, domain=gamma_domain, scipy=scipy)


def incomplete_beta(name: str, lower: bool, scipy: str) -> Special:
    kernel = functools.partial(_side, beta_tail, lower)
    slopes = {0: slope_beside(kernel, 0, lambda a, b, x: a == 0), 1: slope_beside(kernel, 1, lambda a, b, x: b == 0)}
    slopes[2] = beta_density_p if lower else lambda a, b, x: -beta_density_p(a, b, x)
    return Special(name, kernel, slopes=slopes, domain=beta_domain, scipy=scipy)


def _sample_slope(a: Array, x: Array) -> Array:
    """-(∂P/∂a) / (∂P/∂x), with both taken relative to the tail so that neither underflows."""
    value, is_lower = gamma_tail(a, x)
    slope = partial_derivative(lambda a: gamma_tail(a, x)[0], 0)(a)
    return where(x == 0, 0, where(is_lower, -slope, slope) * x * ops.exp(value - log_gamma_density(a, x) - ops.log(x)))


igamma_p = _incomplete_gamma("igamma", True, "gammainc")
igammac_p = _incomplete_gamma("igammac", False, "gammaincc")
igamma_grad_a_p = Special("igamma_grad_a", lambda a, x: igamma_p(a, x, wrt=(0,)))
_random_gamma_grad_p = Special("random_gamma_grad", _sample_slope, domain=lambda a, x: (a > 0) & (x >= 0))
regularized_incomplete_beta_p = incomplete_beta("regularized_incomplete_beta", True, "betainc")


def igamma(a: ArrayLike, x: ArrayLike) -> Array:
    """Returns the regularised lower incomplete gamma function, P(a, x)."""
    return igamma_p(a, x)


def igammac(a: ArrayLike, x: ArrayLike) -> Array:
    """Returns `1 - igamma(a, x)`, accurately when that is small too."""
    return igammac_p(a, x)


def igamma_grad_a(a: ArrayLike, x: ArrayLike) -> Array:
    """Returns the derivative of `igamma` in `a`."""
    return igamma_grad_a_p(a, x)


def random_gamma_grad(a: ArrayLike, x: ArrayLike) -> Array:
    """Returns how fast a sample `x` of the gamma distribution moves with the shape `a`, keeping its quantile."""
    return _random_gamma_grad_p(a, x)


def betainc(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """Returns the regularised incomplete beta function, which is differentiable in all three arguments."""
    return regularized_incomplete_beta_p(a, b, x)
