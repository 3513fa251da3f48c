"""Vector quantisation."""

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._staged.fused import fused

__all__ = ["vq"]


@fused("check_finite")
def vq(obs: ArrayLike, code_book: ArrayLike, check_finite: bool = True) -> tuple[Array, Array]:
    """Returns, for each row of `obs`, the position of the nearest row of `code_book` and the distance to it.

    Nothing is checked for `check_finite`: a NaN gives a NaN distance.
    """
    points, codes = promote_dtypes("vq", obs, code_book, at_least=dtypes.INEXACT)
    if not 1 <= points.ndim == codes.ndim <= 2 or points.shape[1:] != codes.shape[1:] or len(codes) == 0:
        raise ValueError(f"vq takes two vectors, or two matrices of one width; got {points.aval} and {codes.aval}.")
    if points.ndim == 1:
        points, codes = points[:, None], codes[:, None]
    dtype = dtypes.to_real(points.dtype)
    points, codes = (ops.convert(x, ops.accumulator(x.dtype)) for x in (points, codes))  # Rounding would make ties.
    nearest = jnp.argmin(jnp.linalg.norm(points[:, None] - codes[None], axis=-1), 1)
    return nearest, ops.convert(jnp.linalg.norm(points - codes[nearest], axis=-1), dtype)
