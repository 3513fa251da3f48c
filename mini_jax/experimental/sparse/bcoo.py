"""`BCOO` and its functions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from mini_jax import lax
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._conversion import bcoo_extract, bcoo_fromdense, bcoo_todense
from mini_jax.experimental.sparse._elementwise import bcoo_multiply_dense, bcoo_multiply_sparse
from mini_jax.experimental.sparse._indexing import bcoo_dynamic_slice, bcoo_slice
from mini_jax.experimental.sparse._layout import bcoo_update_layout
from mini_jax.experimental.sparse._ordering import bcoo_sort_indices, bcoo_sum_duplicates
from mini_jax.experimental.sparse._products import bcoo_dot_general, bcoo_dot_general_sampled
from mini_jax.experimental.sparse._shapes import (
    bcoo_broadcast_in_dim,
    bcoo_concatenate,
    bcoo_reduce_sum,
    bcoo_reshape,
    bcoo_rev,
    bcoo_squeeze,
    bcoo_transpose,
    refuse_sharding,
)
from mini_jax.experimental.sparse.transform import sparsify

__all__ = [
    "BCOO", "bcoo_broadcast_in_dim", "bcoo_concatenate", "bcoo_conv_general_dilated", "bcoo_dot_general",
    "bcoo_dot_general_sampled", "bcoo_dynamic_slice", "bcoo_extract", "bcoo_fromdense", "bcoo_gather",
    "bcoo_multiply_dense", "bcoo_multiply_sparse", "bcoo_reduce_sum", "bcoo_reshape", "bcoo_rev", "bcoo_slice",
    "bcoo_sort_indices", "bcoo_squeeze", "bcoo_sum_duplicates", "bcoo_todense", "bcoo_transpose", "bcoo_update_layout",
]  # fmt: skip


def bcoo_gather(
    operand: BCOO,
    start_indices: Any,
    dimension_numbers: Any,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: Any = None,
    fill_value: Any = None,
) -> BCOO:
    """`lax.gather`. With `mode="fill"`, the value must be 0."""
    options = {"unique_indices": unique_indices, "indices_are_sorted": indices_are_sorted, "fill_value": fill_value}
    gather = sparsify(partial(lax.gather, mode=mode, **options), use_tracer=True)
    return gather(operand, start_indices, dimension_numbers, slice_sizes)


def bcoo_conv_general_dilated(
    lhs: Any,
    rhs: Any,
    *,
    window_strides: Sequence[int],
    padding: Any,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> BCOO:
    """`lax.conv_general_dilated`, where either operand is sparse. It always has the full precision of its dtype."""
    refuse_sharding(out_sharding, "bcoo_conv_general_dilated")
    window = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    options = feature_group_count, batch_group_count, precision, preferred_element_type
    return sparsify(lambda x, y: lax.conv_general_dilated(x, y, *window, *options), use_tracer=True)(lhs, rhs)
