"""Cauchy's distribution wrapped round the circle from 0 to 2π."""

import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax.lax._special_logs import LOG_TAU
from mini_jax.scipy.stats._family import Family

__all__ = ["logpdf", "pdf"]


def _logpdf(x: Array, c: Array) -> Array:
    return ops.log((1 - c) * (1 + c) / ((1 - c) ** 2 + 4 * c * ops.sin(x / 2) ** 2)) - LOG_TAU


_wrapcauchy = Family("wrapcauchy", "c", support=(0, math.tau), valid=lambda c: (c >= 0) & (c < 1), placement=())
logpdf, pdf = _wrapcauchy.density(_logpdf)
