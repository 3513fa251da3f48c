"""The chi-squared distribution with `df` degrees of freedom."""

import math

from mini_jax import lax
from mini_jax.lax._special_logs import gamma_density_p, log_gamma_density
from mini_jax.scipy import special
from mini_jax.scipy.stats._family import Family
from mini_jax.scipy.stats._kernels import LOG_2, log_igamma_p, log_igammac_p

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_chi2 = Family("chi2", "df", support=(0, math.inf))
logpdf, pdf = _chi2.density(
    lambda z, df: log_gamma_density(df / 2, z / 2) - LOG_2, lambda z, df: gamma_density_p(df / 2, z / 2) / 2
)
cdf = _chi2.tail("cdf", lambda z, df: lax.igamma(df / 2, z / 2))
sf = _chi2.tail("sf", lambda z, df: lax.igammac(df / 2, z / 2))
logcdf = _chi2.tail("logcdf", lambda z, df: log_igamma_p(df / 2, z / 2))
logsf = _chi2.tail("logsf", lambda z, df: log_igammac_p(df / 2, z / 2))
ppf = _chi2.quantile("ppf", lambda q, df: 2 * special.gammaincinv(df / 2, q))
