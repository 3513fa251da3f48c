"""Scaled dot-product attention."""

import math
import numbers
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.precision import canonical_precision
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._staged.fused import fused
from mini_jax.nn._attention import blocks, cudnn, plain
from mini_jax.nn._attention.plain import Form, Operands
from mini_jax.nn._attention.primitives import attention_p

__all__ = ["dot_product_attention"]

_NAME = "dot_product_attention"
_FARTHEST = 2**30  # A wider window hides nothing, and could overflow a position.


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


def _per_score(name: str, x: Any, shape: Shape) -> Array | None:
    if x is None:
        return None
    x = as_array(x, _NAME)
    if x.ndim > 4 or any(dim not in (1, size) for dim, size in zip(x.shape[::-1], shape[::-1])):
        raise ValueError(f"{_NAME}: {name} must broadcast to (batch, N, T, S) = {shape}, but has shape {x.shape}.")
    return ops.expand_dims(x, range(4 - x.ndim))


def _lengths(name: str, lengths: Any, batch: Any) -> Array | None:
    if lengths is None:
        return None
    lengths = as_array(lengths, _NAME)
    if lengths.aval.kind not in dtypes.INTEGER or lengths.ndim > 1 or lengths.size != batch:
        raise ValueError(f"{_NAME}: {name} needs an integer for each of {batch} sequences, but is {lengths.aval}.")
    return ops.reshape(ops.convert(lengths, dtypes.int32), (batch, 1, 1, 1))


def _with_band(x: Operands, is_causal: bool, window: Any) -> tuple[Operands, Form]:
    """Returns the form that says how far a key may lie from its query. A window that is traced becomes a mask."""
    form = Form((), None, 0 if is_causal else None, canonical_precision(None), None)
    if window is None:
        return x, form
    before, after = window if isinstance(window, tuple | list) else (window, window)
    if isinstance(before, numbers.Integral) and isinstance(after, numbers.Integral):
        before, after = (max(-_FARTHEST, min(int(size), _FARTHEST)) for size in (before, after))
        return x, form._replace(before=before, after=min(after, 0) if is_causal else after)
    ahead = ops.sub(plain.positions(x, -1), plain.positions(x, -2))
    inside = (ahead >= -before) & (ahead <= after)
    return x._replace(mask=inside if x.mask is None else inside & x.mask), form


def _by_cudnn(x: Operands, form: Form, scale: float) -> list[Array]:
    """The kernels take their scale as a constant, so one that is an array goes into the query."""
    if x.scale is not None:
        if x.scale.shape[-1] != 1:
            raise cudnn.refusal("takes no scale that differs from key to key")
        x, scale = x._replace(query=ops.convert(ops.mul(ops.convert(x.query, x.wide), x.scale), x.query.dtype)), 1.0
    return cudnn.through_kernels(x._replace(scale=None), form._replace(cudnn_scale=scale), attention_p.bind)


def _by_xla(x: Operands, form: Form, scale: float) -> list[Array]:
    # The weights of many keys underflow, and their gradients overflow, in a dtype with less range than float32.
    dtype = dtypes.to_inexact(x.value.dtype)
    has_range = dtypes.finfo(dtype).maxexp >= dtypes.finfo(dtypes.float32).maxexp
    x = x._replace(
        value=ops.convert(x.value, dtype if has_range else x.wide),
        scale=ops.full((1, 1, 1, 1), scale, x.wide) if x.scale is None else x.scale,
    )
    if blocks.may_serve(x):
        return attention_p.bind(*x.present, form=form._replace(given=x.given))
    return plain.attend(x, form)


@fused("is_causal", "window", "is_cudnn", "constant_scale", "return_residual")
def _attention(
    query: Any,
    key: Any,
    value: Any,
    scale: Any,
    bias: Any,
    mask: Any,
    query_lengths: Any,
    key_lengths: Any,
    is_causal: bool,
    window: Any,
    is_cudnn: bool,
    constant_scale: Any,
    return_residual: bool,
) -> Any:
    given = as_arrays(_NAME, query, key, value)
    _check_operands(*given)
    q, k, v = (ops.moveaxis(ops.expand_dims(y, range(4 - y.ndim)), 2, 1) for y in given)
    shape, dtype = (*q.shape[:3], k.shape[2]), dtypes.to_inexact(v.dtype)
    x = Operands(
        *(q, k, v),
        _per_score("scale", scale, shape),
        _per_score("bias", bias, shape),
        _per_score("mask", mask, shape),
        _lengths("query_seq_lengths", query_lengths, shape[0]),
        _lengths("key_value_seq_lengths", key_lengths, shape[0]),
    )
    if x.mask is not None and x.mask.aval.kind != "b":
        raise ValueError(f"{_NAME}: mask must be boolean, not {x.mask.dtype}. Pass numbers to add as bias.")
    if x.scale is not None:
        x = x._replace(scale=ops.convert(x.scale, x.wide))
    elif constant_scale is None:
        constant_scale = 1 / math.sqrt(q.shape[3])
    if is_cudnn:
        cudnn.check(q, k, v)
    method = _by_cudnn if is_cudnn and q.size and v.size else _by_xla
    out, peak, total = method(*_with_band(x, is_causal, window), constant_scale)

    results = [out, ops.add(peak, ops.log(total))][: 1 + bool(return_residual)]
    if x.query_lengths is not None:
        within = ops.lt(plain.positions(x, -2), x.query_lengths)
        results = [ops.select(within, y, fill) for y, fill in zip(results, (0, plain.unseen_score(x.wide)))]
    out, *residual = (ops.squeeze(ops.moveaxis(ops.convert(y, dtype), 2, 1), range(4 - given[0].ndim)) for y in results)
    return (out, ops.squeeze(residual[0], [out.ndim - 1])) if residual else out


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
        implementation: None or "xla", or "cudnn" for the fused kernels of an NVIDIA GPU. Those take float16 or
            bfloat16 and head sizes that are multiples of 8 up to 256, and have gradients but no other derivatives.
            They store no scores; but a bias, a mask or a window that goes beyond its query becomes a 16-bit array of
            `T` by `S`, and a bias of -16,384 or less hides its key.
        return_residual: Also returns the `logsumexp` of the scores, of shape `(batch, T, N)`, as a constant.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"{_NAME}: implementation must be None, 'xla' or 'cudnn', not {implementation!r}.")
    is_cudnn, constant = implementation == "cudnn", None
    if is_cudnn and isinstance(scale, numbers.Real):
        scale, constant = None, float(scale)
    arrays = query, key, value, scale, bias, mask, query_seq_lengths, key_value_seq_lengths
    return _attention(*arrays, is_causal, local_window_size, is_cudnn, constant, return_residual)
