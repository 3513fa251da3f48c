"""The gamma distribution of shape `a`."""

import math

from mini_jax import lax
from mini_jax.lax._special_logs import gamma_density_p, log_gamma_density
from mini_jax.scipy import special
from mini_jax.scipy.stats._family import Family
from mini_jax.scipy.stats._kernels import log_igamma_p, log_igammac_p

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_gamma = Family("gamma", "a", support=(0, math.inf))
logpdf, pdf = _gamma.density(lambda z, a: log_gamma_density(a, z), lambda z, a: gamma_density_p(a, z))
cdf = _gamma.tail("cdf", lambda z, a: lax.igamma(a, z))
sf = _gamma.tail("sf", lambda z, a: lax.igammac(a, z))
logcdf = _gamma.tail("logcdf", lambda z, a: log_igamma_p(a, z))
logsf = _gamma.tail("logsf", lambda z, a: log_igammac_p(a, z))
ppf = _gamma.quantile("ppf", lambda q, a: special.gammaincinv(a, q))
