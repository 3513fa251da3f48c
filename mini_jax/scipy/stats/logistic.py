"""The logistic distribution."""

from mini_jax import _ops as ops
from mini_jax._core.dtypes import FLOAT
from mini_jax._ops.families import unary
from mini_jax.scipy import special
from mini_jax.scipy.stats._family import Family

__all__ = ["cdf", "isf", "logpdf", "pdf", "ppf", "sf"]

_logpdf_p = unary(
    "logistic_logpdf",
    FLOAT,
    expand=lambda z: -abs(z) - 2 * ops.log1p(ops.exp(-abs(z))),
    slope=lambda z, y: -ops.tanh(z / 2),
)

_logistic = Family("logistic")
logpdf, pdf = _logistic.density(_logpdf_p)
cdf = _logistic.tail("cdf", special.expit)
sf = _logistic.tail("sf", lambda z: special.expit(-z))
ppf = _logistic.quantile("ppf", special.logit, first="x")
isf = _logistic.quantile("isf", lambda q: -special.logit(q), first="x")
