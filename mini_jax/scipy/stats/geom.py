"""The geometric distribution: the number of trials up to the first success."""

import math

from mini_jax import _ops as ops
from mini_jax.lax._special_logs import beta_density_p
from mini_jax.scipy import special
from mini_jax.scipy.stats._family import Family

__all__ = ["logpmf", "pmf"]

_geom = Family("geom", "p", support=(1, math.inf), valid=lambda p: (p > 0) & (p <= 1), placement=("loc",))
logpmf, pmf = _geom.density(
    lambda k, p: special.xlog1py(k - 1, -p) + ops.log(p), lambda k, p: beta_density_p(1, k, p) / k * p, kind="pmf"
)
