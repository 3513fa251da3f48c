"""Laplace's distribution."""

from mini_jax import _ops as ops
from mini_jax.lax._special_series import where
from mini_jax.scipy.stats._family import Family
from mini_jax.scipy.stats._kernels import LOG_2

__all__ = ["cdf", "logpdf", "pdf"]

_laplace = Family("laplace")
logpdf, pdf = _laplace.density(lambda z: -abs(z) - LOG_2)
cdf = _laplace.tail("cdf", lambda z: where(z < 0, ops.exp(z) / 2, 1 - ops.exp(-z) / 2))
