"""Cauchy's distribution."""

import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import where
from mini_jax.scipy.stats._family import Family
from mini_jax.scipy.stats._kernels import LOG_PI, log1p_square

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _logpdf(z: Array) -> Array:
    return -LOG_PI - log1p_square(z)


def _cdf(z: Array) -> Array:
    return ops.atan2(1, -z) / math.pi


def _logcdf(z: Array) -> Array:
    return where(z > 0, ops.log1p(-_cdf(-z)), ops.log(_cdf(z)))


def _ppf(q: Array) -> Array:
    return ops.sin(math.pi * (q - 0.5)) / ops.sin(math.pi * where(q < 0.5, q, 1 - q))


_logcdf_p = Special("cauchy_logcdf", _logcdf, slopes={0: lambda z: ops.exp(_logpdf(z) - _logcdf(z))})

_cauchy = Family("cauchy")
logpdf, pdf = _cauchy.density(_logpdf)
cdf = _cauchy.tail("cdf", _cdf)
sf = _cauchy.tail("sf", lambda z: _cdf(-z))
logcdf = _cauchy.tail("logcdf", _logcdf_p)
logsf = _cauchy.tail("logsf", lambda z: _logcdf_p(-z))
ppf = _cauchy.quantile("ppf", _ppf)
isf = _cauchy.quantile("isf", lambda q: -_ppf(q))
