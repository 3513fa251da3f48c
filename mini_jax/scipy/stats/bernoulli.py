"""Bernoulli's distribution. The mass is interpolated between 0 and 1, which suits soft labels."""

from mini_jax import _ops as ops
from mini_jax.lax._special_series import where
from mini_jax.scipy import special
from mini_jax.scipy.stats._family import Family, is_probability

__all__ = ["cdf", "logpmf", "pmf", "ppf"]

logpmf, pmf = Family("bernoulli", "p", support=(0, 1), valid=is_probability, placement=("loc",)).density(
    lambda k, p: special.xlogy(k, p) + special.xlog1py(1 - k, -p),
    lambda k, p: ops.pow(p, k) * ops.pow(1 - p, 1 - k),
    kind="pmf",
)

_unplaced = Family("bernoulli", "p", support=(0, 1), valid=is_probability, placement=())
cdf = _unplaced.tail("cdf", lambda k, p: where(k < 1, 1 - p, 1), first="k")
ppf = _unplaced.quantile("ppf", lambda q, p: ops.convert(q > 1 - p, p.dtype, p.aval.weak_type))
