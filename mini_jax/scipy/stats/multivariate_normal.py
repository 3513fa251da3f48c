"""The normal distribution of vectors."""

import functools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._staged.custom.custom_jvp import SymbolicZero, custom_jvp, self_contained
from mini_jax._staged.fused import fused
from mini_jax.lax._special_logs import LOG_TAU
from mini_jax.lax.linalg._cholesky import inverse_from_factor
from mini_jax.lax.linalg._matrices import diagonal, product
from mini_jax.scipy.special._arguments import rounded_once

__all__ = ["logpdf", "pdf"]


def _solved(root: Array, columns: Array, transpose: bool = False) -> Array:
    root = ops.broadcast_to(root, (*columns.shape[:-1], root.shape[-1]))
    return lax.linalg.triangular_solve(root, columns, left_side=True, lower=True, transpose_a=transpose)


def _from_whitened(root: Array, white: Array) -> Array:
    return ops.sub((white * white).sum(-2) / -2, ops.log(diagonal(root)).sum(-1, keepdims=True))


@self_contained
@custom_jvp
def _log_kernel(cov: Array, columns: Array) -> Array:
    """Returns the logarithm of the density of each column about zero, without its constant term."""
    root = lax.linalg.cholesky(cov)
    return _from_whitened(root, _solved(root, columns))


def _log_kernel_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """With `a = K⁻¹ x` it is `aᵀ dK a / 2 - tr(K⁻¹ dK) / 2 - aᵀ dx`, which needs no derivative of the factor."""
    (cov, columns), (d_cov, d_columns) = primals, tangents
    root = lax.linalg.cholesky(cov)
    white = _solved(root, columns)
    out, weights = _from_whitened(root, white), _solved(root, white, transpose=True)
    terms = [] if isinstance(d_columns, SymbolicZero) else [(d_columns * -weights).sum(-2)]
    if not isinstance(d_cov, SymbolicZero):
        moved = product(ops.broadcast_to(d_cov, (*columns.shape[:-1], cov.shape[-1])), weights)
        trace = (d_cov * inverse_from_factor(root)).sum((-2, -1))
        terms.append(ops.sub((moved * weights).sum(-2), trace[..., None]) / 2)
    return out, functools.reduce(ops.add, terms)


_log_kernel.defjvp(_log_kernel_jvp, symbolic_zeros=True)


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
    batch = jnp.broadcast_shapes(offset.shape[:-1], cov.shape[:-2])
    # Samples that share a matrix are solved together.
    own = batch[len(batch) - (cov.ndim - 2) :]
    shared = math.prod(batch[: len(batch) - len(own)])
    columns = jnp.moveaxis(ops.broadcast_to(offset, (*batch, size)).reshape(shared, *own, size), 0, -1)
    kernel = (_log_kernel.fun if cov.aval.kind == "c" else _log_kernel)(cov, columns)
    return jnp.moveaxis(kernel, -1, 0).reshape(batch) - size * LOG_TAU / 2


@fused()
@rounded_once
def pdf(x: ArrayLike, mean: ArrayLike, cov: ArrayLike) -> Array:
    """Returns the density; see `logpdf`."""
    return ops.exp(logpdf(x, mean, cov))
