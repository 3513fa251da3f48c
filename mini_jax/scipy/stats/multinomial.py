"""The multinomial distribution: how often each outcome occurs in `n` trials."""

import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INTEGER
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_arrays
from mini_jax._staged.fused import fused
from mini_jax.lax._special_logs import log_gamma_density
from mini_jax.lax._special_series import where
from mini_jax.scipy.special._arguments import real, rounded_once

__all__ = ["logpmf", "pmf"]


@fused()
@rounded_once
def logpmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """Returns the logarithm of the mass. The outcomes run along the last axis of the counts `x` and of `p`."""
    (x, n), (p,) = as_arrays("multinomial.logpmf", x, n), real("multinomial.logpmf", p)
    if x.aval.kind not in INTEGER or n.aval.kind not in INTEGER:
        raise ValueError(f"multinomial.logpmf: the counts x and n must be integers, not {x.dtype} and {n.dtype}.")
    total = x.sum(-1)
    outside = ops.or_((x < 0).any(-1), ops.ne(total, ops.convert(n, total.dtype)))
    x, n = ops.convert(x, p.dtype), ops.convert(n, p.dtype)
    # Independent Poisson counts, given their total: unlike the factorials, these logarithms stay small.
    size = ops.max(n, 1)
    counts = log_gamma_density(x + 1, ops.mul(size[..., None], p)).sum(-1)
    value = ops.add(ops.sub(counts, log_gamma_density(n + 1, size)), ops.mul(size, p.sum(-1) - 1))
    return where((p >= 0).all(-1), where(outside, -math.inf, value), math.nan)


@fused()
@rounded_once
def pmf(x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Array:
    """Returns the probability mass; see `logpmf`."""
    return ops.exp(logpmf(x, n, p))
