"""The beta distribution."""

from mini_jax import lax
from mini_jax.lax._special_incomplete import beta_tail, incomplete_beta
from mini_jax.lax._special_logs import beta_density_p, log_beta_density
from mini_jax.lax._special_primitive import Special
from mini_jax.scipy import special
from mini_jax.scipy.stats._family import Family
from mini_jax.scipy.stats._kernels import log_tail

__all__ = ["cdf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]

_log_density_p = Special("beta_logpdf", lambda a, b, x: log_beta_density(a, b, x, 1 - x))
_sf_p = incomplete_beta("betaincc", False, "betaincc")
_logcdf_p = log_tail("log_betainc", beta_tail, True, _log_density_p, 2)
_logsf_p = log_tail("log_betaincc", beta_tail, False, _log_density_p, 2)

_beta = Family("beta", "a", "b", support=(0, 1))
logpdf, pdf = _beta.density(lambda z, a, b: _log_density_p(a, b, z), lambda z, a, b: beta_density_p(a, b, z))
cdf = _beta.tail("cdf", lambda z, a, b: lax.betainc(a, b, z))
sf = _beta.tail("sf", lambda z, a, b: _sf_p(a, b, z))
logcdf = _beta.tail("logcdf", lambda z, a, b: _logcdf_p(a, b, z))
logsf = _beta.tail("logsf", lambda z, a, b: _logsf_p(a, b, z))
ppf = _beta.quantile("ppf", lambda q, a, b: special.betaincinv(a, b, q))
