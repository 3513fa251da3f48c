"""Poisson's distribution of mean `mu`."""

import math

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._staged.fused import fused
from mini_jax.lax._special_logs import LOG_TAU, gamma_density_p, log_gamma_density
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import is_whole, iterate, negligible, polynomial, where
from mini_jax.scipy.special._arguments import real
from mini_jax.scipy.stats._family import Family

__all__ = ["cdf", "entropy", "logpmf", "pmf"]


def _entropy(mu: Array) -> Array:
    def add_term(k: Array, total: Array, log_mass: Array) -> tuple:
        log_mass = log_mass + ops.log(mu / k)
        term = -ops.exp(log_mass) * log_mass
        return negligible(term, total) & (k > mu), total + term, log_mass

    near, _ = iterate(add_term, [mu * ops.exp(-mu), -mu], (mu > 0) & (mu < 100))
    far = (LOG_TAU + 1 + ops.log(mu)) / 2 - polynomial(
        1 / mu, [0, 1 / 12, 1 / 24, 19 / 360, 9 / 80, 863 / 2520, 1375 / 1008]
    )
    return where(mu < 100, near, far)


_entropy_p = Special("poisson_entropy", _entropy, domain=lambda mu: mu >= 0)

_poisson = Family("poisson", "mu", support=(0, math.inf), valid=lambda mu: mu >= 0, placement=("loc",))
logpmf, pmf = _poisson.density(
    lambda k, mu: where(is_whole(k), log_gamma_density(k + 1, mu), -math.inf),
    lambda k, mu: where(is_whole(k), gamma_density_p(k + 1, mu), 0),
    kind="pmf",
)
cdf = _poisson.tail("cdf", lambda k, mu: lax.igammac(ops.floor(k) + 1, mu), first="k")


@fused()
def entropy(mu: ArrayLike, loc: ArrayLike = 0) -> Array:
    """Returns the entropy in nats. `loc` only broadcasts with `mu`."""
    mu, loc = real("poisson.entropy", mu, loc)
    return where(loc == loc, _entropy_p(mu), math.nan)
