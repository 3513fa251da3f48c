"""Pareto's distribution, which starts at `loc + scale`."""

import math

from mini_jax import _ops as ops
from mini_jax.lax._special_logs import log1mexp
from mini_jax.scipy.stats._family import Family

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_pareto = Family("pareto", "b", support=(1, math.inf))
logpdf, pdf = _pareto.density(lambda z, b: ops.log(b) - (b + 1) * ops.log(z))
cdf = _pareto.tail("cdf", lambda z, b: -ops.expm1(-b * ops.log(z)))
sf = _pareto.tail("sf", lambda z, b: ops.pow(z, -b))
logcdf = _pareto.tail("logcdf", lambda z, b: log1mexp(-b * ops.log(z)))
logsf = _pareto.tail("logsf", lambda z, b: -b * ops.log(z))
ppf = _pareto.quantile("ppf", lambda q, b: ops.exp(-ops.log1p(-q) / b))
