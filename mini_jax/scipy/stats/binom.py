"""The binomial distribution: the number of successes in `n` trials."""

from mini_jax import _ops as ops
from mini_jax.lax._special_logs import beta_density_p, log_beta_density
from mini_jax.lax._special_primitive import Special
from mini_jax.scipy.stats._family import Family, is_probability

__all__ = ["logpmf", "pmf"]

_logpmf_p = Special("binom_logpmf", lambda k, n, p: log_beta_density(k + 1, n - k + 1, p, 1 - p) - ops.log1p(n))
_pmf_p = Special("binom_pmf", lambda k, n, p: beta_density_p(k + 1, n - k + 1, p) / (n + 1))

_binom = Family(
    "binom", "n", "p", support=lambda n, p: (0, n), valid=lambda n, p: (n >= 0) & is_probability(p), placement=("loc",)
)
logpmf, pmf = _binom.density(_logpmf_p, _pmf_p, kind="pmf")
