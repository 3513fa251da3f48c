"""The binomial distribution whose probability of success is itself drawn from a beta distribution."""

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax.lax._special_logs import log_beta_density
from mini_jax.lax._special_primitive import Special
from mini_jax.scipy.stats._family import Family

__all__ = ["logpmf", "pmf"]


def _logpmf(k: Array, n: Array, a: Array, b: Array) -> Array:
    """Bayes's rule, likelihood times prior over posterior, which holds at any probability; the mean is safest."""
    successes, failures = k + a, n - k + b
    p, q = ops.stop_gradient(successes / (n + a + b)), ops.stop_gradient(failures / (n + a + b))
    likelihood = log_beta_density(k + 1, n - k + 1, p, q) - ops.log1p(n)
    return likelihood + (log_beta_density(a, b, p, q) - log_beta_density(successes, failures, p, q))


_betabinom = Family(
    "betabinom",
    "n",
    "a",
    "b",
    support=lambda n, a, b: (0, n),
    valid=lambda n, a, b: (n >= 0) & (a > 0) & (b > 0),
    placement=("loc",),
)
logpmf, pmf = _betabinom.density(Special("betabinom_logpmf", _logpmf, is_delicate=True), kind="pmf")
