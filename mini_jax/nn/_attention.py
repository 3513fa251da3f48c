"""Scaled dot-product attention."""

import functools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._staged.fused import fused
from mini_jax.nn._logsumexp import logsumexp
from mini_jax.nn._normalization import softmax

__all__ = ["dot_product_attention"]

_NAME = "dot_product_attention"


def _check_operands(query: Array, key: Array, value: Array) -> None:
    q, k, v = (((1, 1, 1, 1) + x.shape)[-max(4, x.ndim) :] for x in (query, key, value))
    if not (len(q) == len(k) == len(v) == 4 and q[::3] == k[::3] and k[:3] == v[:3] and k[2] and q[2] % k[2] == 0):
        raise ValueError(
            f"{_NAME} needs a query (batch, T, N, H), a key (batch, S, K, H) and a value (batch, S, K, D), with N a "
            f"multiple of K, but got {query.shape}, {key.shape} and {value.shape}. The batch axis may be left out."
        )
    if not query.dtype == key.dtype == value.dtype or query.aval.kind not in dtypes.REAL:
        raise ValueError(
            f"{_NAME}: query, key and value need one real dtype, but have {query.dtype}, {key.dtype} and {value.dtype}."
        )


def _per_score(name: str, x: Any, shape: Shape) -> Array:
    x = as_array(x, _NAME)
    if x.ndim > 4 or any(dim not in (1, size) for dim, size in zip(x.shape[::-1], shape[::-1])):
        raise ValueError(f"{_NAME}: {name} must broadcast to (batch, N, T, S) = {shape}, but has shape {x.shape}.")
    return x


def _within(name: str, lengths: Any, batch: Any, size: Any, axis: int) -> Array:
    """Marks, along one of four axes, the positions that lie within each sequence."""
    lengths = as_array(lengths, _NAME)
    if lengths.aval.kind not in dtypes.INTEGER or lengths.ndim > 1 or lengths.size != batch:
        raise ValueError(f"{_NAME}: {name} needs an integer for each of {batch} sequences, but is {lengths.aval}.")
    positions = ops.iota(dtypes.int32, [size if i == axis else 1 for i in range(4)], axis)
    return ops.lt(positions, ops.reshape(ops.convert(lengths, dtypes.int32), (batch, 1, 1, 1)))


def _band(shape: Shape, is_causal: bool, window: Any) -> list[Array]:
    """Returns the conditions on how far a key may lie before or after a query."""
    ahead = ops.sub(ops.iota(dtypes.int32, shape, 1), ops.iota(dtypes.int32, shape, 0))
    conditions = [ops.le(ahead, 0)] if is_causal else []
    if window is not None:
        before, after = window if isinstance(window, tuple | list) else (window, window)
        conditions += [ahead >= -before, ahead <= after]
    return conditions


@fused("is_causal", "local_window_size", "implementation", "return_residual")
def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """Returns `softmax(scale * query @ key.T + bias) @ value` for each head, with scores of at least 32 bits.

    Args:
        query: Shape `(batch, T, N, H)`. The batch axis may be left out of it, `key` and `value`.
        key, value: Shape `(batch, S, K, H)`. Each of the `K` heads serves `N / K` consecutive heads of the query.
        bias, mask: Broadcast to `(batch, N, T, S)`. A query sees the keys where `mask` is true; one that sees none
            weighs all alike.
        scale: `1 / sqrt(H)` by default.
        is_causal: Lets query `i` see only the keys up to `i`.
        query_seq_lengths, key_value_seq_lengths: Each sequence's length. Queries beyond it give 0, and keys are unseen.
        local_window_size: How many keys before and after its own position a query sees, as a pair or one number.
        implementation: None or "xla". "cudnn" is accepted, and is also compiled by XLA.
        return_residual: Also returns the `logsumexp` of the scores, of shape `(batch, T, N)`, as a constant.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"{_NAME}: implementation must be None, 'xla' or 'cudnn', not {implementation!r}.")
    operands = as_arrays(_NAME, query, key, value)
    _check_operands(*operands)
    q, k, v = (ops.expand_dims(x, range(4 - x.ndim)) for x in operands)
    (batch, targets, heads, width), (_, sources, groups, _) = q.shape, k.shape
    shape, wide = (batch, heads, targets, sources), dtypes.float64 if q.dtype == dtypes.float64 else dtypes.float32

    q = ops.reshape(q, (batch, targets, groups, heads // groups, width))
    scores = ops.reshape(jnp.einsum("btkgh,bskh->bkgts", q, k, preferred_element_type=wide), shape)
    scores = ops.mul(scores, jnp.asarray(1 / math.sqrt(width) if scale is None else scale, wide))
    if bias is not None:
        scores = ops.add(scores, ops.convert(_per_score("bias", bias, shape), wide))

    seen = _band(shape[2:], is_causal, local_window_size)
    if mask is not None:
        seen.append(_per_score("mask", mask, shape))
        if seen[-1].aval.kind != "b":
            raise ValueError(f"{_NAME}: mask must be boolean, not {seen[-1].aval}. Pass numbers to add as bias.")
    if key_value_seq_lengths is not None:
        seen.append(_within("key_value_seq_lengths", key_value_seq_lengths, batch, sources, 3))
    if query_seq_lengths is not None:
        seen.append(_within("query_seq_lengths", query_seq_lengths, batch, targets, 2))
    if seen:  # A finite score, so that a query that sees nothing gives no NaN.
        scores = ops.select(functools.reduce(ops.and_, seen), scores, -0.7 * float(dtypes.finfo(wide).max))

    # The weights of many keys underflow, and their gradients overflow, in a dtype with less range than float32.
    dtype = dtypes.to_inexact(v.dtype)
    v = ops.convert(v, dtype if dtypes.finfo(dtype).maxexp >= dtypes.finfo(dtypes.float32).maxexp else wide)
    weights = ops.reshape(ops.convert(softmax(scores), v.dtype), (batch, groups, heads // groups, targets, sources))
    out = ops.reshape(jnp.einsum("bkgts,bskh->btkgh", weights, v), (batch, targets, heads, v.shape[-1]))
    out = ops.convert(out, dtype)
    if query_seq_lengths is not None:
        out = ops.select(ops.moveaxis(seen[-1], 2, 1), out, 0)
    absent = range(4 - operands[0].ndim)
    if not return_residual:
        return ops.squeeze(out, absent)
    residual = ops.convert(ops.moveaxis(logsumexp(ops.stop_gradient(scores), 3), 2, 1), dtype)
    return ops.squeeze(out, absent), ops.squeeze(residual, absent)
