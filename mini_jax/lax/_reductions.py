"""Reductions with a fixed operation, and their running forms."""

import functools
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axes, canonicalize_axis, canonicalize_dim
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, require_free_order
from mini_jax._staged.spmd.axis_types import summed_at

__all__ = [
    "argmax", "argmax_p", "argmin", "argmin_p", "cumlogsumexp", "cumlogsumexp_p", "cummax", "cummax_p", "cummin",
    "cummin_p", "cumprod", "cumprod_p", "cumsum", "cumsum_p", "reduce_and", "reduce_and_p", "reduce_max",
    "reduce_max_p", "reduce_min", "reduce_min_p", "reduce_or", "reduce_or_p", "reduce_prod", "reduce_prod_p",
    "reduce_sum", "reduce_sum_p", "reduce_xor", "reduce_xor_p",
]  # fmt: skip

argmax_p, argmin_p = ops.argmax, ops.argmin
cumsum_p, cumprod_p, cumlogsumexp_p = ops.cumsum, ops.cumprod, ops.cumlogsumexp
cummax_p, cummin_p = ops.cummax, ops.cummin
reduce_sum_p, reduce_prod_p, reduce_max_p, reduce_min_p = (
    ops.reduce_sum,
    ops.reduce_prod,
    ops.reduce_max,
    ops.reduce_min,
)
reduce_and_p, reduce_or_p, reduce_xor_p = ops.reduce_and, ops.reduce_or, ops.reduce_xor


def _over_axes(op: ops.Reduction, operand: ArrayLike, axes: Sequence[int]) -> Array:
    x = as_array(operand, op.name)
    return op.bind(x, axes=canonicalize_axes(tuple(axes), x.ndim, op.name))


def reduce_sum(
    operand: ArrayLike, axes: Sequence[int], *, out_sharding: Any = None, reduction_order: str | None = None
) -> Array:
    """Returns the sum over `axes`, in the operand's own dtype."""
    require_free_order("reduce_sum", reduction_order)
    return summed_at(functools.partial(_over_axes, ops.reduce_sum, operand, axes), out_sharding, "reduce_sum")


def reduce_prod(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Returns the product over `axes`, in the operand's own dtype."""
    return _over_axes(ops.reduce_prod, operand, axes)


def reduce_max(
    operand: ArrayLike, axes: Sequence[int], *, out_sharding: Any = None, reduction_order: str | None = None
) -> Array:
    """Returns the largest element over `axes`, or NaN if there is one."""
    require_free_order("reduce_max", reduction_order)
    return ops.place(_over_axes(ops.reduce_max, operand, axes), out_sharding, "reduce_max")


def reduce_min(operand: ArrayLike, axes: Sequence[int], *, out_sharding: Any = None) -> Array:
    """Returns the smallest element over `axes`, or NaN if there is one."""
    return ops.place(_over_axes(ops.reduce_min, operand, axes), out_sharding, "reduce_min")


def reduce_and(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Returns the bits that are set in every element over `axes`."""
    return _over_axes(ops.reduce_and, operand, axes)


def reduce_or(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Returns the bits that are set in some element over `axes`."""
    return _over_axes(ops.reduce_or, operand, axes)


def reduce_xor(operand: ArrayLike, axes: Sequence[int]) -> Array:
    """Returns the bits that are set in an odd number of the elements over `axes`."""
    return _over_axes(ops.reduce_xor, operand, axes)


def _position(op: Any, operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    axis = canonicalize_dim(axis, f"{op.name}: An axis")
    return op(as_array(operand, op.name), axis, dtypes.allowed(index_dtype, op.name))


def _running(op: ops.Cumulative, operand: ArrayLike, axis: int, reverse: bool) -> Array:
    x = as_array(operand, op.name)
    return op(x, canonicalize_axis(axis, x.ndim, op.name), bool(reverse))


def argmax(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """Returns the position of the first NaN along `axis`, or else of the first largest element."""
    return _position(ops.argmax, operand, axis, index_dtype)


def argmin(operand: ArrayLike, axis: int, index_dtype: DTypeLike) -> Array:
    """Returns the position of the first NaN along `axis`, or else of the first smallest element."""
    return _position(ops.argmin, operand, axis, index_dtype)


def cumsum(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """Returns the running sum along `axis`, from its far end if `reverse`."""
    return _running(ops.cumsum, operand, axis, reverse)


def cumprod(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """Returns the running product along `axis`, from its far end if `reverse`."""
    return _running(ops.cumprod, operand, axis, reverse)


def cummax(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """Returns the running maximum along `axis`, from its far end if `reverse`."""
    return _running(ops.cummax, operand, axis, reverse)


def cummin(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """Returns the running minimum along `axis`, from its far end if `reverse`."""
    return _running(ops.cummin, operand, axis, reverse)


def cumlogsumexp(operand: ArrayLike, axis: int = 0, reverse: bool = False) -> Array:
    """Returns `log(cumsum(exp(operand)))` without overflow, from the far end of `axis` if `reverse`."""
    return _running(ops.cumlogsumexp, operand, axis, reverse)
