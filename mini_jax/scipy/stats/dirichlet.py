"""Dirichlet's distribution on the simplex."""

import math

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.lax._special_logs import log_gamma_density
from mini_jax.lax._special_series import where
from mini_jax.scipy.special._arguments import rounded_once

__all__ = ["logpdf", "pdf"]


@fused()
@rounded_once
def logpdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    """Returns the logarithm of the density. Coordinates run along the first axis of `x`; the last is optional."""
    x, alpha = promote_dtypes("dirichlet.logpdf", x, alpha, at_least=INEXACT)
    if alpha.ndim != 1 or x.shape[:1] not in (alpha.shape, (alpha.size - 1,)):
        raise ValueError(
            "dirichlet.logpdf: alpha must be a vector, and the first axis of x as long or one shorter, "
            f"but their shapes are {alpha.shape} and {x.shape}."
        )
    if x.shape[0] < alpha.size:
        x = jnp.concatenate([x, 1 - x.sum(0, keepdims=True)])
    # Independent gamma variables, given their total: unlike log Γ(alpha), these logarithms stay small.
    total = ops.stop_gradient(alpha.sum())
    parts = log_gamma_density(ops.expand_dims(alpha, range(1, x.ndim)), x * total).sum(0)
    value = parts - log_gamma_density(alpha.sum(), total) + (alpha.size - 1) * ops.log(total)
    excess = total * x.sum(0)
    value += excess - ops.stop_gradient(excess)  # The slope across the simplex is that of the product of powers.
    outside = (x < 0).any(0) | (abs(x.sum(0) - 1) > max(1e-6, 8 * float(jnp.finfo(x.dtype).eps)))
    return where((alpha > 0).all() & (x == x).all(0), where(outside, -math.inf, value), math.nan)


@fused()
@rounded_once
def pdf(x: ArrayLike, alpha: ArrayLike) -> Array:
    """Returns the density; see `logpdf`."""
    return ops.exp(logpdf(x, alpha))
