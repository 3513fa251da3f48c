"""The normal distribution."""

from mini_jax.lax._special_logs import LOG_TAU
from mini_jax.scipy import special
from mini_jax.scipy.stats._family import Family

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_norm = Family("norm")
logpdf, pdf = _norm.density(lambda z: -(z / 2) * z - LOG_TAU / 2)
cdf = _norm.tail("cdf", special.ndtr)
sf = _norm.tail("sf", lambda z: special.ndtr(-z))
logcdf = _norm.tail("logcdf", special.log_ndtr)
logsf = _norm.tail("logsf", lambda z: special.log_ndtr(-z))
ppf = _norm.quantile("ppf", special.ndtri)
isf = _norm.quantile("isf", lambda q: -special.ndtri(q))
