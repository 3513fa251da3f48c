"""The exponential distribution, whose mean is `loc + scale`."""

import math

from mini_jax import _ops as ops
from mini_jax.lax._special_logs import log1mexp
from mini_jax.scipy.stats._family import Family

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_expon = Family("expon", support=(0, math.inf))
logpdf, pdf = _expon.density(ops.neg)
cdf = _expon.tail("cdf", lambda z: -ops.expm1(-z))
sf = _expon.tail("sf", lambda z: ops.exp(-z))
logcdf = _expon.tail("logcdf", lambda z: log1mexp(-z))
logsf = _expon.tail("logsf", ops.neg)
ppf = _expon.quantile("ppf", lambda q: -ops.log1p(-q))
