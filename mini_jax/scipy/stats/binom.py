"""The binomial distribution: the number of successes in `n` trials."""

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax.lax._special_logs import beta_density_p, log_beta_density, xlog1py_p, xlogy_p
from mini_jax.lax._special_primitive import Special, partial_derivative
from mini_jax.lax._special_series import where
from mini_jax.scipy.stats._family import Family, is_probability

__all__ = ["logpmf", "pmf"]


def _by_beta(k: Array, n: Array, p: Array) -> Array:
    return log_beta_density(k + 1, n - k + 1, p, 1 - p) - ops.log1p(n)


def _logpmf(k: Array, n: Array, p: Array) -> Array:
    """At either end the mass may be nearly 1, and its logarithm below the rounding error of `_by_beta`."""
    return where((k == 0) | (k == n), xlogy_p(k, p) + xlog1py_p(n - k, -p), _by_beta(k, n, p))


_logpmf_p = Special("binom_logpmf", _logpmf, slopes={i: partial_derivative(_by_beta, i) for i in range(3)})
_pmf_p = Special("binom_pmf", lambda k, n, p: beta_density_p(k + 1, n - k + 1, p) / (n + 1))

_binom = Family(
    "binom", "n", "p", support=lambda n, p: (0, n), valid=lambda n, p: (n >= 0) & is_probability(p), placement=("loc",)
)
logpmf, pmf = _binom.density(_logpmf_p, _pmf_p, kind="pmf")
