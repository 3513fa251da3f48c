"""Gumbel's distribution of minima."""

from mini_jax import _ops as ops
from mini_jax.scipy.stats._family import Family
from mini_jax.scipy.stats._kernels import gumbel_cdf, gumbel_logpdf, gumbel_logsf, gumbel_sf

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_gumbel = Family("gumbel_l")
logpdf, pdf = _gumbel.density(lambda z: gumbel_logpdf(-z))
cdf = _gumbel.tail("cdf", lambda z: gumbel_sf(-z))
sf = _gumbel.tail("sf", lambda z: gumbel_cdf(-z))
logcdf = _gumbel.tail("logcdf", lambda z: gumbel_logsf(-z))
logsf = _gumbel.tail("logsf", lambda z: -ops.exp(z))
ppf = _gumbel.quantile("ppf", lambda p: ops.log(-ops.log1p(-p)), first="p")
