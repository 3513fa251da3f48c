"""Gumbel's distribution of maxima."""

from mini_jax import _ops as ops
from mini_jax.scipy.stats._family import Family
from mini_jax.scipy.stats._kernels import gumbel_cdf, gumbel_logpdf, gumbel_logsf, gumbel_sf

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_gumbel = Family("gumbel_r")
logpdf, pdf = _gumbel.density(gumbel_logpdf)
cdf = _gumbel.tail("cdf", gumbel_cdf)
sf = _gumbel.tail("sf", gumbel_sf)
logcdf = _gumbel.tail("logcdf", lambda z: -ops.exp(-z))
logsf = _gumbel.tail("logsf", gumbel_logsf)
ppf = _gumbel.quantile("ppf", lambda p: -ops.log(-ops.log(p)), first="p")
