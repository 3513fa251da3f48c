"""Attention by cuDNN's fused kernels, which XLA's CUDA compiler builds from a custom call."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._base.util import pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Target
from mini_jax._core.types import ShapedArray, broadcast_shapes, is_static
from mini_jax._ops.families import unbroadcast
from mini_jax.nn._attention.plain import Flags, Form, Operands, cropped, padded, positions, seen, unseen_score

_ELEMENT_TYPES = {"bfloat16": "BF16", "float16": "F16"}
_WIDEST_HEAD = 256
# The bias that hides a key. It fits float16, and is small enough that the kernels' float32 sums keep their digits.
_HIDING = -(2.0**15)

# The products of each pass, as XLA names them: the axis that each operand sums over, and its axes of batch and heads.
# Scores are (batch, heads, T, S), and all else is (batch, length, heads, width).
_SCORES, _ROWS = (0, 1), (0, 2)
_FORWARD_PRODUCTS = {"bmm1": (3, 3, _ROWS, _ROWS), "bmm2": (3, 1, _SCORES, _ROWS)}
_BACKWARD_PRODUCTS = {
    "bmm1_grad_gemm1": (2, 1, _SCORES, _ROWS),
    "bmm1_grad_gemm2": (3, 1, _SCORES, _ROWS),
    "bmm2_grad_gemm1": (2, 1, _SCORES, _ROWS),
    "bmm2_grad_gemm2": (3, 3, _ROWS, _ROWS),
}
# What XLA is told of every call: each sequence has a row of the batch to itself, and the engine has its usual settings.
_ENGINE = {
    "is_cudnn_frontend": True,
    "workspace_size": 0,
    "math_type": "TENSOR_OP_MATH",
    "tuning_knobs": {17: 1, 24: 0},
}
_FIXED_FIELDS: dict[str, Any] = {"is_flash_attention": True, "max_seg_per_batch": 1, "algorithm": _ENGINE}


def refusal(reason: str) -> NotImplementedError:
    return NotImplementedError(f"dot_product_attention: implementation='cudnn' {reason}. Use implementation='xla'.")


def check_target(target: Target, query: ShapedArray) -> None:
    """Raises for what is known only when a program is lowered."""
    if target.platform != "cuda":
        raise refusal(f"needs an NVIDIA GPU, but this program is for the platform {target.platform!r}")
    if not is_static(query.size) or query.size == 0:
        raise refusal(f"cannot be mapped over an empty or symbolic axis, as in {query}")


def check(query: Array, key: Array, value: Array) -> None:
    if query.dtype.name not in _ELEMENT_TYPES:
        raise refusal(f"takes float16 or bfloat16, not {query.dtype}")
    if not is_static(*query.shape, *key.shape, *value.shape):
        raise refusal(f"takes no symbolic sizes, but the query is {query.aval} and the value {value.aval}")
    for width in query.shape[-1], value.shape[-1]:
        if width % 8 or width > _WIDEST_HEAD:
            raise refusal(f"needs a head size that is a multiple of 8 and at most {_WIDEST_HEAD}, not {width}")


def _stacked(x: Array, batch: Sequence[int]) -> Array:
    """Returns an operand with a single axis of batch, which has size 1 if all of the batch shares the operand."""
    whole = x if math.prod(x.shape[:-3]) == 1 else ops.broadcast_to(x, (*batch, *x.shape[-3:]))
    return ops.reshape(whole, (math.prod(whole.shape[:-3]), *x.shape[-3:]))


def _config(x: Operands, form: Form, products: dict[str, tuple]) -> dict[str, Any]:
    """Returns XLA's `CudnnfMHABackendConfig`."""
    masks = ["PADDING"] * (x.key_lengths is not None) + ["CAUSAL"] * (form.after is not None)
    fields = [f"{side}_{role}_dimensions" for role in ("contracting", "batch") for side in ("lhs", "rhs")]
    scores: dict[str, Any] = {
        "dimensions": [math.prod(x.shape[:-3]), *x.shape[-3:]],
        "is_dynamic_dimension": [False] * 4,
    }
    scores |= {"element_type": _ELEMENT_TYPES[x.query.dtype.name], "layout": {"minor_to_major": [3, 2, 1, 0]}}
    config = _FIXED_FIELDS | {
        "mask_type": "_".join(masks) or "NO_MASK",
        "sliding_window_length": 0 if form.before is None else form.before + 1,
        "intermediate_tensor_shape": scores,
        "fmha_scale": form.cudnn_scale,
    }
    for name, (left, right, *batches) in products.items():
        config[f"{name}_dot_dimension_numbers"] = dict(zip(fields, ([left], [right], *batches)))
    return config


def _call(target: str, config: dict[str, Any], operands: Sequence[Array], out: Sequence[tuple]) -> list[Array]:
    """Calls a kernel. Each result is given as a type and a layout. XLA finds the size of the workspace, a last one."""
    avals, layouts = zip(*out, (ShapedArray((0,), dtypes.integer(8, False)), (0,)))
    text = syntax.string(json.dumps({"cudnn_fmha_backend_config": config}))
    attributes = syntax.custom_call(target, text, [range(x.ndim)[::-1] for x in operands], layouts, (), False, 2)
    return ops.stablehlo("custom_call", operands, avals, **attributes)[:-1]


class _Arguments:
    """Operands as the kernels take them."""

    def __init__(self, x: Operands) -> None:
        self.batch = x.shape[:-3]
        self.qkv = list(map(self.by_position, x[:3]))
        self.bias = [] if x.bias is None else [_stacked(x.bias, self.batch)]
        given = [] if x.key_lengths is None else [x.query_lengths, x.key_lengths]
        self.lengths = [
            ops.reshape(ops.broadcast_to(n, (*self.batch, 1, 1, 1)), (math.prod(self.batch),)) for n in given
        ]
        self.target = "__cudnn$fmhaScaleBiasSoftmax" if self.bias else "__cudnn$fmhaSoftmax"

    def by_position(self, x: Array) -> Array:
        return ops.transpose(_stacked(x, self.batch), (0, 2, 1, 3))

    def result(self, like: Array) -> tuple:
        """A result has its heads before its positions, but is stored as the operands are."""
        return ShapedArray((math.prod(self.batch), *like.shape[-3:]), like.dtype), (3, 1, 2, 0)


def attend(x: Operands, form: Form) -> list[Array]:
    """Lowers `attention_p`, for operands that `through_kernels` has prepared."""
    args, rows = _Arguments(x), x.shape[:-1]
    results = [args.result(x.query), (ShapedArray((math.prod(args.batch), *rows[-2:]), x.wide), (2, 1, 0))]
    out, log_sum = _call(args.target, _config(x, form, _FORWARD_PRODUCTS), args.qkv + args.bias + args.lengths, results)
    log_sum = ops.reshape(log_sum, (*rows, 1))
    return [ops.reshape(out, x.query.shape), log_sum, ops.full_like(log_sum, 1)]


def pull_back(*operands: Array, form: Form, varied: Flags) -> list[Array]:
    """Lowers `gradient_p`."""
    x, (out, log_sum, _, cotangent) = form.split(operands)
    args, wants_bias = _Arguments(x), form.split(varied)[0].bias
    log_sum = ops.reshape(log_sum, (math.prod(args.batch), *x.shape[-3:-1]))
    inputs = [*args.qkv, log_sum, args.by_position(cotangent), *args.bias, args.by_position(out), *args.lengths]
    results = [
        *map(args.result, x[:3]),
        *[(ShapedArray(b.shape, b.dtype), (3, 2, 1, 0)) for b in args.bias if wants_bias],
    ]
    found = _call(f"{args.target}Backward", _config(x, form, _BACKWARD_PRODUCTS), inputs, results)
    found = [ops.reshape(y, (*(args.batch if len(y) > 1 else [1] * len(args.batch)), *y.shape[1:])) for y in found]
    if args.lengths:  # The kernel need not write what lies beyond them.
        for i, lengths in enumerate([x.query_lengths, x.key_lengths, x.key_lengths]):
            places = ops.iota(dtypes.int32, found[i].shape, len(x.shape) - 2)
            found[i] = ops.select(ops.lt(places, lengths), found[i], 0)
    return pick(varied, [unbroadcast(y, operand.aval) for y, operand in zip(found, x.present)])


def _with_lengths(x: Operands, form: Form) -> tuple[Operands, Array | None]:
    """Returns operands with both lengths or none, within which every query sees a key; and which queries really do."""
    targets, sources = x.shape[-2:]
    if x.query_lengths is None and x.key_lengths is None and (form.before is None or targets <= sources):
        return x, None
    queries, keys = (
        ops.full((1,) * len(x.shape), size, dtypes.int32) if lengths is None else ops.min(lengths, size)
        for lengths, size in ((x.query_lengths, targets), (x.key_lengths, sources))
    )
    if form.before is not None:
        queries = ops.min(queries, ops.add(keys, form.before))
    sees = ops.and_(ops.lt(positions(x, -2), queries), ops.gt(keys, 0))
    return x._replace(query_lengths=ops.max(queries, 1), key_lengths=ops.max(keys, 1)), sees


def _with_bias_alone(x: Operands, form: Form) -> tuple[Operands, Array]:
    """Returns operands whose bias hides all that is unseen, but no query's every key; and which queries see a key.

    The backward kernel takes a bias only if both lengths are even.
    """
    bias = ops.scalar(0, x.wide) if x.bias is None else ops.convert(x.bias, x.wide)
    visible = ops.not_(ops.le(bias, _HIDING / 2))
    if (others := seen(x, form)) is not None:
        visible = ops.and_(visible, others)
    visible = ops.broadcast_to(visible, broadcast_shapes([visible.shape, (1,) * (len(x.shape) - 2) + x.shape[-2:]]))
    sees = ops.expand_dims(ops.reduce_or(visible, [visible.ndim - 1]), [visible.ndim - 1])
    bias = ops.select(visible, bias, ops.select(sees, ops.scalar(_HIDING, x.wide), 0))
    targets, sources = (size + size % 2 for size in x.shape[-2:])
    bias = padded(padded(ops.convert(bias, x.query.dtype), [sources], _HIDING), [targets, sources])
    query, key, value = (padded(y, [size, y.shape[-1]]) for y, size in zip(x, (targets, sources, sources)))
    return Operands(query, key, value, None, bias, None, None, None), sees


def through_kernels(x: Operands, form: Form, bind: Callable[..., Sequence[Array]]) -> list[Array]:
    """Returns what `plain.attend` does, by giving `bind` only such operands as the kernels serve.

    They know causal masks, windows that end at the query, and lengths. Anything else becomes a bias.
    """
    is_band = form.after is None or (form.after == 0 and (form.before or 0) >= 0)
    if x.bias is None and x.mask is None and is_band and x.shape[-1] > 1:
        given, sees = _with_lengths(x, form)
    else:
        given, sees = _with_bias_alone(x, form)
        form = form._replace(before=None, after=0 if form.after == 0 else None)
    width = max(x.query.shape[-1], x.value.shape[-1])  # Few GPUs take two different ones.
    given = Operands._make([*[padded(y, [width]) for y in given[:3]], *given[3:]])
    results = bind(*given.present, form=form._replace(given=given.given))
    out, peak, total = (cropped(y, (*x.shape[:-1], n)) for y, n in zip(results, (x.value.shape[-1], 1, 1)))
    if sees is None:
        return [out, peak, total]
    *batch, groups, sources, _ = x.value.shape
    mean = ops.div(ops.reduce_sum(ops.convert(x.value, x.wide), [len(batch) + 1]), sources)
    by_group = (*batch, groups, x.shape[-3] // groups, out.shape[-1])
    mean = ops.broadcast_to(ops.expand_dims(ops.convert(mean, out.dtype), [len(batch) + 1]), by_group)
    mean = ops.reshape(mean, (*x.shape[:-2], 1, out.shape[-1]))
    return [ops.select(sees, out, mean), ops.select(sees, peak, unseen_score(x.wide)), total]
