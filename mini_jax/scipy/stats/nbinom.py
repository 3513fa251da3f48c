"""The negative binomial distribution: the number of failures before the `n`-th success."""

import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax.lax._special_logs import beta_density_p, log_beta_density
from mini_jax.lax._special_primitive import Special
from mini_jax.scipy.stats._family import Family

__all__ = ["logpmf", "pmf"]


def _share(k: Array, n: Array) -> Array:
    """The mass, over the beta density with parameters n + 1 and k + 1."""
    return n / (n + k) / (n + k + 1)


_logpmf_p = Special(
    "nbinom_logpmf", lambda k, n, p: log_beta_density(n + 1, k + 1, p, 1 - p) + ops.log(_share(k, n)), is_delicate=True
)
_pmf_p = Special("nbinom_pmf", lambda k, n, p: beta_density_p(n + 1, k + 1, p) * _share(k, n))

_nbinom = Family(
    "nbinom", "n", "p", support=(0, math.inf), valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1), placement=("loc",)
)
logpmf, pmf = _nbinom.density(_logpmf_p, _pmf_p, kind="pmf")
