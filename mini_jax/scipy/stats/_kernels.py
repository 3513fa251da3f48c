"""The functions that several distributions are made of."""

import math
from collections.abc import Callable

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import FLOAT
from mini_jax._ops.families import unary
from mini_jax.lax._special_incomplete import Tail, gamma_tail, log_side
from mini_jax.lax._special_logs import log1mexp, log_gamma_density
from mini_jax.lax._special_primitive import Kernel, Special
from mini_jax.lax._special_series import where

LOG_2, LOG_PI = math.log(2), math.log(math.pi)


def log_tail(name: str, tail: Callable[..., Tail], lower: bool, log_density: Kernel, count: int) -> Special:
    """The logarithm of a tail, as a function of `count` shape parameters and then the variable."""

    def slope(*args: Array) -> Array:
        return ops.exp(log_density(*args) - primitive(*args)) * (1 if lower else -1)

    primitive = Special(name, lambda *args: log_side(tail(*args), lower), slopes={count: slope})
    return primitive


log_igamma_p = log_tail("log_igamma", gamma_tail, True, log_gamma_density, 1)
log_igammac_p = log_tail("log_igammac", gamma_tail, False, log_gamma_density, 1)


def log1p_square(z: Array) -> Array:
    """log(1 + z²), without overflow."""
    large = abs(z) > 100
    return ops.log1p(where(large, 1 / z, z) ** 2) + where(large, 2 * ops.log(abs(z)), 0)


gumbel_logpdf = unary("gumbel_logpdf", FLOAT, expand=lambda z: -z - ops.exp(-z), slope=lambda z, y: ops.expm1(-z))


def _gumbel_exponent(z: Array) -> Array:
    """-exp(-z), held finite where its exponential is zero anyway, so that slopes are not 0 times inf."""
    return -ops.exp(-ops.max(z, -10))


def gumbel_cdf(z: Array) -> Array:
    return ops.exp(_gumbel_exponent(z))


def gumbel_sf(z: Array) -> Array:
    return -ops.expm1(_gumbel_exponent(z))


def gumbel_logsf(z: Array) -> Array:
    return where(z > 40, -z, log1mexp(_gumbel_exponent(z)))
