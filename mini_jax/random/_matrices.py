"""Samplers that factorise a matrix."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_shape
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax.random._continuous import unrounded_normal
from mini_jax.random._sampler import sample_dtype, sample_shape, sampler, widened

__all__ = ["multivariate_normal", "orthogonal"]


def _square_root(cov: Array, method: str) -> Array:
    """Returns a matrix whose product with its own transpose is `cov`."""
    if method == "cholesky":
        return jnp.linalg.cholesky(cov)
    if method == "svd":
        axes, variances, _ = jnp.linalg.svd(cov)
    else:
        variances, axes = jnp.linalg.eigh(cov)
        # A singular matrix's zero eigenvalues may come out slightly negative. Truly negative ones still give NaN.
        rounding = 4 * cov.shape[-1] * float(dtypes.finfo(cov.dtype).eps) * variances[..., -1:]
        variances = ops.select((variances < 0) & (variances >= -rounding), 0, variances)
    return axes * ops.sqrt(variances)[..., None, :]


@sampler("method")
def multivariate_normal(
    key: Any,
    mean: ArrayLike,
    cov: ArrayLike,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    method: str = "cholesky",
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns normal vectors with a mean of shape `(..., n)` and a covariance of shape `(..., n, n)`.

    `shape` omits the last axis. A singular covariance gives NaN with `method="cholesky"`; "svd" and "eigh" take one.
    """
    if method not in ("cholesky", "svd", "eigh"):
        raise ValueError(f"multivariate_normal: method must be 'cholesky', 'svd' or 'eigh', not {method!r}.")
    mean, cov = promote_dtypes("multivariate_normal", mean, cov, at_least=dtypes.INEXACT)
    dtype = sample_dtype("multivariate_normal", mean.dtype if dtype is None else dtype)
    if not mean.ndim or cov.shape[-2:] != mean.shape[-1:] * 2:
        raise ValueError(
            f"multivariate_normal needs a mean of shape (..., n) and a covariance of shape (..., n, n), "
            f"but got {mean.shape} and {cov.shape}."
        )
    size = sample_shape("multivariate_normal", shape, mean.shape[:-1], cov.shape[:-2])
    root = _square_root(widened(cov), method)
    noise = ops.convert(unrounded_normal(key, (*size, mean.shape[-1]), dtype), root.dtype)
    root = ops.expand_dims(root, range(noise.ndim + 1 - root.ndim))
    x = ops.add(ops.convert(mean, root.dtype), jnp.einsum("...ij,...j->...i", root, noise))
    return ops.convert(x, root.dtype if root.aval.kind == "c" else dtype)


@sampler("n", "m")
def orthogonal(
    key: Any,
    n: int,
    shape: Sequence[int] = (),
    dtype: DTypeLike | None = None,
    m: int | None = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """Returns evenly distributed orthogonal matrices, or unitary ones for a complex dtype, of shape `(*shape, n, m)`.

    `m` is `n` by default. Otherwise the rows or the columns, whichever are fewer, are orthonormal.
    """
    dtype = sample_dtype("orthogonal", dtype, dtypes.INEXACT)
    n, m = canonicalize_shape((n, n if m is None else m), "orthogonal")
    q, r = jnp.linalg.qr(unrounded_normal(key, (*sample_shape("orthogonal", shape), max(n, m), min(n, m)), dtype))
    # QR fixes the signs by a convention, which would bias the result (Mezzadri, 2007).
    diagonal = jnp.diagonal(r, axis1=-2, axis2=-1)[..., None, :]
    q = ops.convert(q * ops.select(diagonal == 0, 1, ops.sign(diagonal)), dtype)
    return ops.moveaxis(q, -1, -2) if n < m else q
