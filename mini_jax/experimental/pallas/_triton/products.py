"""Matrix products."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.types import ShapedArray
from mini_jax._ops.contraction import both_roles, multiplied_in
from mini_jax._ops.precision import DotAlgorithmPreset, Precision
from mini_jax.experimental.pallas._triton.rules import apply, rule
from mini_jax.experimental.pallas._triton.shapes import broadcast, convert, filled, reshape, transpose
from mini_jax.experimental.pallas._triton.writer import Value, Writer, held_size

_SHORTEST = 16  # Tensor cores take no smaller matrices, and twice as long a sum of bytes.


def _float32_mode(precision: Any) -> str:
    """Returns how float32 is multiplied. As in XLA's own products, that is in TensorFloat-32 by default."""
    if precision is None or (type(precision) is tuple and Precision.HIGHEST not in precision):
        return "tf32"
    modes = {DotAlgorithmPreset.TF32_TF32_F32: "tf32", DotAlgorithmPreset.TF32_TF32_F32_X3: "tf32x3"}
    return modes.get(precision, "ieee")


def _matrices(w: Writer, x: Value, groups: tuple[tuple, ...]) -> Value:
    """Returns a value with one axis for each group of its own; but none for the first, the batch, if that is empty."""
    sizes = [math.prod(x.shape[axis] for axis in axes) for axes in groups]
    return reshape(w, transpose(w, x, sum(groups, ())), tuple(sizes[not groups[0] :]))


def _by_elements(w: Writer, x: Value, y: Value) -> Value:
    x, y = reshape(w, x, (*x.shape, 1)), reshape(w, y, (*y.shape[:-2], 1, *y.shape[-2:]))
    times, total = (ops.and_, ops.reduce_or) if x.aval.kind == "b" else (ops.mul, ops.reduce_sum)
    return apply(w, total, apply(w, times, x, y), axes=(len(x.shape) - 2,))


def _dot(w: Writer, x: Value, y: Value, dtype: Any, mode: str) -> Value:
    zeros = broadcast(w, w.constant(0, dtype), (*x.shape[:-1], y.shape[-1]))
    for factor in (x, y):  # In three passes, each is held as two parts.
        w.demand("factor", factor.replace(shape=(2, *factor.shape)) if mode == "tf32x3" else factor)
    text = f"tt.dot {x.name}, {y.name}, {zeros.name}, inputPrecision = {mode} : {x.type} * {y.type} -> {zeros.type}"
    w.demand("result", product := w.op(text, zeros.shape, dtype))
    return product


@rule(ops.dot_general_p)
def _dot_general(
    w: Writer, _: Any, out: ShapedArray, x: Value, y: Value, *, dimension_numbers: Any, precision: Any, **params: Any
) -> Value:
    x_dtype, y_dtype, total = multiplied_in(x.aval, y.aval, out, precision)
    (x_batch, x_free, x_sum), (y_batch, y_free, y_sum) = both_roles(x.aval, y.aval, dimension_numbers)
    x = _matrices(w, filled(w, convert(w, x, x_dtype), x_sum, 0), (x_batch, x_free, x_sum))
    y = _matrices(w, filled(w, convert(w, y, y_dtype), y_sum, 0), (y_batch, y_sum, y_free))
    total, (rows, terms), columns = ops.accumulator(total), x.shape[-2:], y.shape[-1]
    suits_cores = x.dtype == y.dtype and min(held_size(rows), terms, held_size(columns)) >= _SHORTEST
    if suits_cores and total == dtypes.float32:
        product = _dot(w, x, y, total, _float32_mode(precision) if x.dtype == total else "tf32")
    elif suits_cores and x.dtype.name == "int8" and total.itemsize <= 4 and terms >= 2 * _SHORTEST:
        product = _dot(w, x, y, dtypes.int32, "tf32")
    elif total == dtypes.float32 and min(rows, terms, columns) > 1:
        product = _dot(w, convert(w, x, total), convert(w, y, total), total, "ieee")
    else:
        product = _by_elements(w, convert(w, x, total), convert(w, y, total))
    return reshape(w, convert(w, product, out.dtype), out.shape)
