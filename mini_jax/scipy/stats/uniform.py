"""The uniform distribution from `loc` to `loc + scale`."""

from mini_jax import _ops as ops
from mini_jax.scipy.stats._family import Family

__all__ = ["cdf", "logpdf", "pdf", "ppf"]

_uniform = Family("uniform", support=(0, 1))
logpdf, pdf = _uniform.density(lambda z: ops.full_like(z, 0), lambda z: ops.full_like(z, 1))
cdf = _uniform.tail("cdf", lambda z: z)
ppf = _uniform.quantile("ppf", lambda q: q)
