"""Norms of vectors and matrices."""

import math
import numbers
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_axes, without
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import in_32_bits, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.lax import linalg as lax_linalg
from mini_jax.lax._length import length, yardstick

__all__ = ["matrix_norm", "norm", "vector_norm"]

Axes = int | tuple[int, ...] | None


def _largest(sizes: Array, axes: tuple[int, ...]) -> Array:
    if any(sizes.shape[axis] == 0 for axis in axes):
        return ops.full_like(sizes, 0, without(sizes.shape, axes))
    return ops.reduce_max(sizes, axes)


def _of_vectors(x: Array, ord: Any, axes: tuple[int, ...]) -> Array:
    if ord is None or ord == 2:
        return length(x, axes)
    if not isinstance(ord, numbers.Real):
        hint = f" Write {ord.replace('inf', 'jnp.inf')}, without quotes." if ord in ("inf", "-inf") else ""
        raise ValueError(f"norm: the order of a vector norm is a number, not {ord!r}.{hint}")
    sizes, ord = ops.abs(x), float(ord)
    if ord == 0:
        return ops.reduce_sum(ops.convert(ops.ne(sizes, 0), sizes.dtype), axes)
    if ord == 1:
        return ops.reduce_sum(sizes, axes)
    extreme = _largest if ord > 0 else ops.reduce_min
    if math.isinf(ord):
        return extreme(sizes, axes)
    # In units of the element that dominates the sum, no power overflows.
    unit = yardstick((extreme if sizes.size else _largest)(sizes, axes))
    powers = ops.pow(ops.div(sizes, ops.expand_dims(unit, axes)), ord)
    return ops.mul(ops.pow(ops.reduce_sum(powers, axes), 1 / ord), unit)


def _of_matrices(x: Array, ord: Any, axes: tuple[int, ...]) -> Array:
    if ord in (None, "f", "fro"):
        return length(x, axes)
    if ord not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"norm: the order of a matrix norm is 'fro', 'nuc', ±1, ±2 or ±jnp.inf, not {ord!r}.")
    x, last = ops.transpose(x, without(range(x.ndim), axes) + axes), x.ndim - 2
    if ord in ("nuc", 2, -2):
        sizes = lax_linalg.svd(x, compute_uv=False)
    else:
        sizes = ops.reduce_sum(ops.abs(x), [last if abs(ord) == 1 else last + 1])
    return (ops.reduce_sum if ord == "nuc" else _largest if ord > 0 else ops.reduce_min)(sizes, (last,))


@fused("ord", "axis", "keepdims", "of_vectors")
def _norm(x: ArrayLike, ord: Any, axis: Axes, keepdims: bool, of_vectors: bool) -> Array:
    (x,) = promote_dtypes("norm", x, at_least=dtypes.INEXACT)
    x, axes = ops.convert(x, x.dtype), canonicalize_axes(axis, x.ndim, "norm")
    if of_vectors or len(axes) == 1 or (axis is None and ord is None):
        result = in_32_bits(lambda x: _of_vectors(x, ord, axes), x)
    elif len(axes) == 2:
        result = in_32_bits(lambda x: _of_matrices(x, ord, axes), x)
    else:
        raise ValueError(f"norm takes one axis for vectors or two for matrices, but got {axes} of {x.aval}.")
    return ops.expand_dims(result, axes) if keepdims else result


def _order(ord: Any) -> Any:
    return concrete(ord, "The order of a norm must be known while tracing.").item() if hasattr(ord, "shape") else ord


def norm(x: ArrayLike, ord: int | float | str | None = None, axis: Axes = None, keepdims: bool = False) -> Array:
    """Returns the norm of the vectors along one axis, or of the matrices along two.

    By default it is the Euclidean length of the whole array, whose gradient at zero is zero.
    """
    return _norm(x, _order(ord), axis, keepdims, False)


def vector_norm(x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: int | float | str = 2) -> Array:
    """Returns the vector norm of the elements along any number of axes."""
    return _norm(x, _order(ord), axis, keepdims, True)


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: int | float | str = "fro") -> Array:
    """Returns the norm of each matrix along the last two axes."""
    return _norm(x, _order(ord), (-2, -1), keepdims, False)
