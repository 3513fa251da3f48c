"""The error, gamma and zeta functions."""

import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import FLOAT
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.families import unary
from mini_jax._ops.special import each_element
from mini_jax._ops.transcendental import AccuracyMode, Tolerance
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import alternating, even_bernoulli, if_any, is_whole, polynomial, sin_pi, where

__all__ = [
    "digamma", "digamma_p", "erf", "erf_inv", "erf_inv_p", "erf_p", "erfc", "erfc_p", "lgamma", "lgamma_p",
    "polygamma", "polygamma_p", "zeta", "zeta_p",
]  # fmt: skip

ASYMPTOTIC = 10  # From here on, Stirling's series and its relatives reach full precision.


def is_pole(x: Array) -> Array:
    """Whether Γ(x) is infinite."""
    return (x <= 0) & is_whole(x)


def _host_lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _digamma(x: Array) -> Array:
    positive = where(x < 0, 1 - x, x)
    far = positive + ASYMPTOTIC
    correction = polynomial(far**-2, [0, *(b / (2 * k) for k, b in enumerate(even_bernoulli(8), 1))])
    value = ops.log(far) - 0.5 / far - correction - sum(1 / (positive + k) for k in reversed(range(ASYMPTOTIC)))
    offset = x - ops.round_even(x)
    reflected = where(is_whole(x), math.nan, value - math.pi * sin_pi(0.5 - abs(offset)) / sin_pi(offset))
    return where(x < 0, reflected, where(x == 0, -1 / x, value))


def _trigamma(x: Array) -> Array:
    positive = where(x < 0, 1 - x, x)
    inverse = 1 / (positive + ASYMPTOTIC)
    far = inverse * (inverse / 2 + polynomial(inverse * inverse, [1, *even_bernoulli(8)]))
    value = sum(((1 / (positive + k)) ** 2 for k in reversed(range(ASYMPTOTIC))), far)
    return where(x < 0, (math.pi / sin_pi(x)) ** 2 - value, value)


def hurwitz_sum(s: Array, q: Array) -> Array:
    """ζ(s, q) for q > 0 and s > -1, by the Euler-Maclaurin formula."""
    far = q + ASYMPTOTIC
    tail, factor = 0.5 + far / (s - 1), s / (2 * far)
    for k, b in enumerate(even_bernoulli(10), 1):
        tail, factor = (
            tail + b * factor,
            factor * ((s + (2 * k - 1)) / far) * ((s + 2 * k) / far) / (4 * k * k + 6 * k + 2),
        )
    weight = ops.pow(far, -s)
    remainder = where(weight > 0, tail * weight, ops.pow(far, 1 - s) / (s - 1))
    return sum((ops.pow(q + k, -s) for k in reversed(range(ASYMPTOTIC))), remainder)


def _zeta(s: Array, q: Array) -> Array:
    fraction = where(q < 0, q - ops.floor(q), q)
    value = hurwitz_sum(s, fraction)
    value = if_any(
        q < 0, lambda: value + alternating(s) * (hurwitz_sum(s, ops.ceil(q) - q) - hurwitz_sum(s, 1 - q)), value
    )
    return where(is_pole(q) | (s == 1), math.inf, value)


def _polygamma(m: Array, x: Array) -> Array:
    return where(m == 0, digamma(x), -alternating(m) * ops.exp(lgamma(m + 1)) * zeta(m + 1, x))


erf_p, erfc_p, erf_inv_p = ops.erf, ops.erfc, ops.erf_inv
lgamma_p = unary("lgamma", FLOAT, hlo="chlo.lgamma", host=each_element(_host_lgamma), slope=lambda x, y: digamma(x))
digamma_p = Special("digamma", _digamma, slopes={0: _trigamma})
polygamma_p = Special(
    "polygamma",
    _polygamma,
    slopes={0: None, 1: lambda m, x: polygamma(m + 1, x)},
    domain=lambda m, x: (m >= 0) & is_whole(m),
)
zeta_p = Special(
    "zeta",
    _zeta,
    slopes={1: lambda s, q: -s * zeta(s + 1, q)},
    domain=lambda s, q: (s >= 1) & ((q > 0) | is_whole(q) | is_whole(s)),
)


def erf(x: ArrayLike) -> Array:
    """Returns the error function."""
    return erf_p(x)


def erfc(x: ArrayLike, *, accuracy: Tolerance | AccuracyMode | None = None) -> Array:
    """Returns `1 - erf(x)`, accurately for large `x` too. One implementation serves every `AccuracyMode`."""
    if not isinstance(accuracy, AccuracyMode | None):
        raise NotImplementedError(f"lax.erfc: accuracy is an AccuracyMode or None; it cannot promise {accuracy!r}.")
    return erfc_p(x)


def erf_inv(x: ArrayLike) -> Array:
    """Returns the inverse of `erf`."""
    return erf_inv_p(x)


def lgamma(x: ArrayLike) -> Array:
    """Returns `log|Γ(x)|`."""
    return lgamma_p(x)


def digamma(x: ArrayLike) -> Array:
    """Returns the derivative of `lgamma`."""
    return digamma_p(x)


def polygamma(m: ArrayLike, x: ArrayLike) -> Array:
    """Returns the `m`-th derivative of `digamma`. `m` holds whole numbers, in the dtype of `x`."""
    return polygamma_p(m, x)


def zeta(x: ArrayLike, q: ArrayLike) -> Array:
    """Returns Hurwitz's zeta function, the sum of `(q + k) ** -x` over k = 0, 1, 2, ..."""
    return zeta_p(x, q)
