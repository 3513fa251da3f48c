"""What attention is, written with all of its scores at once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base.util import merge, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape
from mini_jax._core.zeros import UndefinedPrimal
from mini_jax._transforms.jvp import jvp, with_zeros
from mini_jax._transforms.transpose import transpose
from mini_jax.nn._logsumexp import kept_sum, shifted
from mini_jax.nn._normalization import softmax

Flags = tuple[bool, ...]


class Operands(NamedTuple):
    """Arrays of one rank, whose axes are a batch, the heads, and two more. Those after `value` may be None."""

    query: Any  # (..., N, T, H)
    key: Any  # (..., K, S, H)
    value: Any  # (..., K, S, D), in the dtype of the weights and of the result.
    scale: Any  # This and the rest broadcast to the scores, (..., N, T, S).
    bias: Any
    mask: Any
    query_lengths: Any
    key_lengths: Any

    @property
    def present(self) -> list[Array]:
        return [x for x in self if x is not None]

    @property
    def given(self) -> Flags:
        return tuple([x is not None for x in self])

    @property
    def shape(self) -> Shape:
        """That of the scores."""
        return (*self.query.shape[:-1], self.key.shape[-2])

    @property
    def wide(self) -> Any:
        """The dtype of the scores."""
        return dtypes.float64 if self.query.dtype == dtypes.float64 else dtypes.float32


class Form(NamedTuple):
    """All that is static about one attention."""

    given: Flags  # Which of the `Operands` are present.
    before: int | None  # How far a key may lie before its query, if that is limited.
    after: int | None
    precision: Any
    cudnn_scale: float | None  # The constant that takes the place of `scale`, if cuDNN is to do the work.

    def split(self, args: Sequence[Any]) -> tuple[Operands, Sequence[Any]]:
        """Returns the operands with which a flat list begins, and the rest of it."""
        return Operands(*merge(self.given, [None] * len(self.given), args)), args[sum(self.given) :]


def unseen_score(dtype: Any) -> float:
    """It is finite, so that a query that sees nothing gives no NaN."""
    return -0.7 * float(dtypes.finfo(dtype).max)


def positions(x: Operands, axis: int) -> Array:
    """Numbers the queries (axis -2) or the keys (axis -1), along that axis of the scores."""
    axis += len(shape := x.shape)
    return ops.iota(dtypes.int32, [size if i == axis else 1 for i, size in enumerate(shape)], axis)


def seen_by(x: Operands, form: Form, rows: Array, columns: Array) -> Array | None:
    """Marks which of the keys at `columns` the queries at `rows` see, unless nothing is hidden."""
    conditions = [] if x.mask is None else [x.mask]
    if form.before is not None:
        conditions.append(ops.ge(columns, ops.sub(rows, form.before)))
    if form.after is not None:
        conditions.append(ops.le(columns, ops.add(rows, form.after)))
    limits = (columns, x.key_lengths), (rows, x.query_lengths)
    conditions += [ops.lt(places, lengths) for places, lengths in limits if lengths is not None]
    return functools.reduce(ops.and_, conditions) if conditions else None


def seen(x: Operands, form: Form) -> Array | None:
    return seen_by(x, form, positions(x, -2), positions(x, -1))


def scores_from(products: Array, x: Operands, form: Form, rows: Array, columns: Array) -> tuple[Array, Array | None]:
    """Returns the scores of the queries at `rows` for the keys at `columns`, and which of them are seen."""
    scores, visible = ops.mul(products, x.scale), seen_by(x, form, rows, columns)
    if x.bias is not None:
        scores = ops.add(scores, ops.convert(x.bias, x.wide))
    return scores if visible is None else ops.select(visible, scores, unseen_score(x.wide)), visible


def _by_groups(x: Array, y: Array, axis: int, precision: Any, dtype: Any = None) -> Array:
    """Multiplies each head of `x` by the head of `y` that serves it, summing over an axis of that."""
    batch = tuple(range(y.ndim - 2))
    groups = ops.reshape(x, (*y.shape[:-2], x.shape[-3] // y.shape[-3], *x.shape[-2:]))
    product = ops.dot_general(groups, y, (((x.ndim,), (y.ndim + axis,)), (batch, batch)), precision, dtype)
    return ops.reshape(product, (*x.shape[:-1], product.shape[-1]))


def attend(x: Operands, form: Form) -> list[Array]:
    """Returns the result, and as constants each query's largest score and the sum that softmax divides by."""
    products = _by_groups(x.query, x.key, -1, form.precision, x.wide)
    scores = scores_from(products, x, form, positions(x, -2), positions(x, -1))[0]
    out = _by_groups(ops.convert(softmax(scores), x.value.dtype), x.value, -2, form.precision)
    exponents, peak = shifted(ops.stop_gradient(scores), last := (scores.ndim - 1,))
    return [out, peak, kept_sum(ops.exp(exponents), last)]


def push_forward(x: Operands, form: Form, varied: Flags, tangents: Sequence[Array]) -> Array:
    """Returns the result's tangent, given those of the operands that are `varied`."""
    primals = x.present
    return jvp(lambda *xs: attend(form.split(xs)[0], form)[:1], primals, with_zeros(varied, tangents, primals))[1][0]


def pull_back(x: Operands, form: Form, varied: Flags, cotangent: Array) -> list[Array]:
    """Returns the cotangents of the operands that are `varied`."""
    unknown = [UndefinedPrimal(operand.aval) for operand in pick(varied, x.present)]
    return list(
        map(ops.instantiate, transpose(lambda *ts: [push_forward(x, form, varied, ts)], unknown, [cotangent])[0])
    )


def padded(x: Array, sizes: Sequence[int], fill: Any = 0) -> Array:
    """Returns `x` with its last axes filled up to these sizes."""
    extra = np.subtract((*x.shape[: -len(sizes)], *sizes), x.shape).tolist()
    return ops.pad(x, ops.scalar(fill, x.dtype), [(0, size, 0) for size in extra]) if any(extra) else x


def cropped(x: Array, shape: Shape) -> Array:
    """Undoes `padded`."""
    return ops.slice(x, [0] * x.ndim, shape)
