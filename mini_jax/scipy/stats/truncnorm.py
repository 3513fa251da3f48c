"""The normal distribution cut to between `loc + a * scale` and `loc + b * scale`."""

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax.lax._special_logs import LOG_TAU, log1mexp
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import where
from mini_jax.scipy import special
from mini_jax.scipy.stats._family import Family

__all__ = ["cdf", "isf", "logcdf", "logpdf", "logsf", "pdf", "ppf", "sf"]


def _log_mass(a: Array, b: Array) -> Array:
    """log(Φ(b) - Φ(a)), computed in the left tail, where Φ is accurate."""
    flip = a + b > 0
    low, high = special.log_ndtr(where(flip, -b, a)), special.log_ndtr(where(flip, -a, b))
    return high + log1mexp(low - high)


def _logpdf(z: Array, a: Array, b: Array) -> Array:
    return -(z / 2) * z - LOG_TAU / 2 - _log_mass_p(a, b)


def _pdf(z: Array, a: Array, b: Array) -> Array:
    return ops.exp(_logpdf(z, a, b))


def _logcdf(z: Array, a: Array, b: Array) -> Array:
    below, above = (_log_mass_p(*ends) - _log_mass_p(a, b) for ends in ((a, z), (z, b)))
    return where(below < above, below, log1mexp(above))


def _cdf(z: Array, a: Array, b: Array) -> Array:
    return ops.exp(_log_mass_p(a, z) - _log_mass_p(a, b))


def _ppf(p: Array, a: Array, b: Array) -> Array:
    """Inverts the logarithm of whichever tail of the whole normal distribution is the smaller at the quantile."""
    mass = _log_mass_p(a, b)
    left = jnp.logaddexp(special.log_ndtr(a), ops.log(p) + mass)
    right = jnp.logaddexp(special.log_ndtr(-b), ops.log1p(-p) + mass)
    x = where(left < right, 1, -1) * special.ndtri_exp(ops.min(left, right))
    return where(p == 0, a, where(p == 1, b, ops.clamp(a, x, b)))


def _shift_by_bound(bound: Array, p: Array, a: Array, b: Array) -> Array:
    """The density at a bound over that at the quantile."""
    x = _ppf_p(p, a, b)
    return where(ops.is_finite(bound) & ops.is_finite(x), ops.exp((x - bound) * (x + bound) / 2), 0)


_ppf_p: Special = Special(
    "truncnorm_ppf",
    _ppf,
    slopes={
        0: lambda p, a, b: 1 / _pdf(_ppf_p(p, a, b), a, b),
        1: lambda p, a, b: (1 - p) * _shift_by_bound(a, p, a, b),
        2: lambda p, a, b: p * _shift_by_bound(b, p, a, b),
    },
)
_log_mass_p = Special(
    "normal_log_mass", _log_mass, slopes={0: lambda a, b: -_pdf(a, a, b), 1: lambda a, b: _pdf(b, a, b)}
)
_logpdf_p = Special("truncnorm_logpdf", _logpdf)
_logcdf_p = Special("truncnorm_logcdf", _logcdf, slopes={0: lambda z, a, b: _pdf(z, a, z)})
_cdf_p = Special(
    "truncnorm_cdf",
    _cdf,
    slopes={
        0: _pdf,
        1: lambda z, a, b: -_pdf(a, a, b) * _cdf(-z, -b, -a),
        2: lambda z, a, b: -_pdf(b, a, b) * _cdf(z, a, b),
    },
)

_truncnorm = Family("truncnorm", "a", "b", support=lambda a, b: (a, b), valid=ops.lt)
logpdf, pdf = _truncnorm.density(_logpdf_p)
cdf = _truncnorm.tail("cdf", _cdf_p)
sf = _truncnorm.tail("sf", lambda z, a, b: _cdf_p(-z, -b, -a))
logcdf = _truncnorm.tail("logcdf", _logcdf_p)
logsf = _truncnorm.tail("logsf", lambda z, a, b: _logcdf_p(-z, -b, -a))
ppf = _truncnorm.quantile("ppf", _ppf_p)
isf = _truncnorm.quantile("isf", lambda q, a, b: -_ppf_p(q, -b, -a))
