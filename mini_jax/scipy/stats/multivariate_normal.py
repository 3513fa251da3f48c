"""The normal distribution of vectors."""

import math

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.lax._special_logs import LOG_TAU
from mini_jax.scipy.special._arguments import rounded_once

__all__ = ["logpdf", "pdf"]


@fused("allow_singular")
@rounded_once
def logpdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike, allow_singular: None = None) -> Array:
    """Returns the logarithm of the density of vectors along the last axis. The axes before it broadcast.

    A scalar `cov` is a multiple of the identity, and with a scalar `mean` each element of `x` is a sample. A `cov` that
    is not positive definite gives NaN.
    """
    if allow_singular:
        raise NotImplementedError(
            "multivariate_normal.logpdf does not take allow_singular; cov must be positive definite."
        )
    x, mean, cov = promote_dtypes("multivariate_normal.logpdf", x, mean, cov, at_least=INEXACT)
    offset = ops.sub(x, mean)
    if not mean.ndim:
        return ops.sub(ops.mul(offset, ops.rsqrt(cov)) ** 2 / -2, (LOG_TAU + ops.log(cov)) / 2)
    size = mean.shape[-1]
    if not cov.ndim:
        return -(((offset * ops.rsqrt(cov)) ** 2).sum(-1) + size * (LOG_TAU + ops.log(cov))) / 2
    if cov.shape[-2:] != (size, size):
        raise ValueError(
            f"multivariate_normal.logpdf: a mean of shape {mean.shape} needs a {size}x{size} cov, not {cov.shape}."
        )
    root = lax.linalg.cholesky(cov)
    log_norm = ops.log(jnp.diagonal(root, axis1=-2, axis2=-1)).sum(-1) + size * LOG_TAU / 2
    batch = jnp.broadcast_shapes(offset.shape[:-1], cov.shape[:-2])
    # Samples that share a matrix are solved together.
    own = batch[len(batch) - (cov.ndim - 2) :]
    shared = math.prod(batch[: len(batch) - len(own)])
    columns = jnp.moveaxis(ops.broadcast_to(offset, (*batch, size)).reshape(shared, *own, size), 0, -1)
    white = lax.linalg.triangular_solve(ops.broadcast_to(root, (*own, size, size)), columns, left_side=True, lower=True)
    return ops.sub(jnp.moveaxis((white * white).sum(-2), -1, 0).reshape(batch) / -2, log_norm)


@fused()
@rounded_once
def pdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> Array:
    """Returns the density; see `logpdf`."""
    return ops.exp(logpdf(x, mean, cov))
