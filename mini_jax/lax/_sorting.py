"""Sorting, and picking the largest or smallest elements."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axis, canonicalize_dim, is_static
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax.lax._approximate_top import Search, approx_top_k_p, candidate_count

__all__ = ["approx_max_k", "approx_min_k", "sort", "sort_key_val", "sort_p", "top_k", "top_k_p"]

sort_p, top_k_p = ops.sort_p, ops.top_k_p


def sort(
    operand: ArrayLike | Sequence[ArrayLike], dimension: int = -1, is_stable: bool = True, num_keys: int = 1
) -> Any:
    """Returns an array sorted along `dimension`; or, given several, a tuple of them sorted by the first `num_keys`.

    NaN sorts last, -0 ties with 0, and complex numbers sort by real part and then by imaginary part.
    """
    arrays = as_arrays("sort", *(operand if isinstance(operand, Sequence) else [operand]))
    if not arrays:
        raise TypeError("sort was given an empty list of arrays.")
    axis = canonicalize_axis(dimension, arrays[0].ndim, "sort")
    results = ops.sort(arrays, axis, canonicalize_dim(num_keys, "sort: num_keys"), bool(is_stable))
    return tuple(results) if isinstance(operand, Sequence) else results[0]


def sort_key_val(
    keys: ArrayLike, values: ArrayLike, dimension: int = -1, is_stable: bool = True
) -> tuple[Array, Array]:
    """Returns `keys` sorted along `dimension`, and `values` moved with them."""
    return sort((keys, values), dimension, is_stable)


def top_k(operand: ArrayLike, k: int, *, axis: int = -1, is_stable: bool = True) -> list[Array]:
    """Returns the `k` largest elements along `axis` in falling order, and their positions.

    Ties go to the first, which `is_stable=False` allows too.
    """
    x = as_array(operand, "top_k")
    return ops.top_k(x, canonicalize_dim(k, "top_k: k"), canonicalize_axis(axis, x.ndim, "top_k"))


def _approximate(caller: str, x: Array, k: int, axis: int, recall: float, whole_size: int, only_k: bool) -> list[Array]:
    axis, k = canonicalize_axis(axis, x.ndim, caller), canonicalize_dim(k, f"{caller}: k")
    size = x.shape[axis]
    if x.aval.kind != "f" or not 0 < k <= size:
        raise ValueError(f"{caller} takes floats and a k from 1 to the axis's length, but got {x} and k={k}.")
    if not 0 < recall <= 1 or (whole_size >= 0 and whole_size < size):
        raise ValueError(f"{caller}: recall_target must lie in (0, 1], and a size override be at least {size}.")
    count = k if only_k else candidate_count(size, x.ndim, k, recall, size if whole_size < 0 else whole_size)
    if recall == 1 or not is_static(*x.shape, k):
        return ops.top_k(x, count, axis)
    return approx_top_k_p.bind(x, k=count, axis=axis, search=Search(k, float(recall), int(whole_size), bool(only_k)))


def approx_max_k(
    operand: ArrayLike,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> list[Array]:
    """Returns the `k` largest floats along an axis, and their positions.

    A TPU finds about the share `recall_target` of them, and fills up with smaller ones. Elsewhere the search is exact.
    Without `aggregate_to_topk` it returns more candidates, whose number follows from `recall_target` and from the
    axis's length, or from `reduction_input_size_override` if the operand is one shard of a longer axis.
    """
    options = reduction_dimension, recall_target, reduction_input_size_override, aggregate_to_topk
    return _approximate("approx_max_k", as_array(operand, "approx_max_k"), k, *options)


def approx_min_k(
    operand: ArrayLike,
    k: int,
    reduction_dimension: int = -1,
    recall_target: float = 0.95,
    reduction_input_size_override: int = -1,
    aggregate_to_topk: bool = True,
) -> list[Array]:
    """Like `approx_max_k`, for the smallest floats."""
    options = reduction_dimension, recall_target, reduction_input_size_override, aggregate_to_topk
    values, positions = _approximate("approx_min_k", ops.order_reversed(as_array(operand, "approx_min_k")), k, *options)
    return [ops.order_reversed(values), positions]
