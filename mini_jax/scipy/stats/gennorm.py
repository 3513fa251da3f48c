"""The generalised normal distribution, whose density falls as `exp(-|x| ** beta)`."""

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core.array import Array
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import where
from mini_jax.scipy.stats._family import Family
from mini_jax.scipy.stats._kernels import LOG_2

__all__ = ["cdf", "logpdf", "pdf"]


def _log_peak(beta: Array) -> Array:
    return -LOG_2 - lax.lgamma(1 + 1 / beta)


def _cdf(x: Array, beta: Array) -> Array:
    power = ops.pow(abs(x), beta)
    tail = lax.igammac(1 / beta, power) / 2
    # Where the density is flat, the power may underflow, and the chain rule would multiply zero by inf.
    return where(power < 1e-17, 0.5 + x * ops.exp(_log_peak(beta)), where(x < 0, tail, 1 - tail))


_logpdf_p = Special("gennorm_logpdf", lambda x, beta: _log_peak(beta) - ops.pow(abs(x), beta))

_gennorm = Family("gennorm", "beta", placement=())
logpdf, pdf = _gennorm.density(_logpdf_p)
cdf = _gennorm.tail("cdf", Special("gennorm_cdf", _cdf))
