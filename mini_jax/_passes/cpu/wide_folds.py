"""Reducing across wide rows by combining slabs of them."""

import functools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import replaced
from mini_jax._passes.cpu.integer_folds import is_large_and_whole
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node

_WIDEST_ROW = 2**16  # In bytes. Beyond it, YNNPACK takes 20 to 100 times as long for each element.
_SLABS = 16  # That one kernel combines.


def _fold_axis(fold: ops.Reduction, x: Array, axis: int) -> Array:
    """Reduces an axis to length 1."""
    while (length := x.shape[axis]) > 1:
        depth = -(-length // _SLABS)
        slabs = [ops.slice_axis(x, start, min(start + depth, length), axis) for start in range(0, length, depth)]
        if short := -length % depth:
            slabs[-1] = ops.pad(slabs[-1], fold.start(x.dtype), replaced([(0, 0, 0)] * x.ndim, axis, (0, short, 0)))
        x = functools.reduce(fold.combine, slabs)
        x = ops.fence(x) if depth > 1 else x
    return x


@FASTER_FORMS.rule(ops.reduce_sum, ops.reduce_max, ops.reduce_min, ops.reduce_peak, before=(0, 12))
def fold_wide_rows_by_slabs(node: Node) -> Any:
    (aval,), axes = node.avals, node.params["axes"]
    if aval.kind != "f" or not is_large_and_whole(node, axes):
        return None
    dtype = ops.accumulator(aval.dtype)
    if math.prod(aval.shape[max(axes) + 1 :]) * dtype.itemsize <= _WIDEST_ROW:
        return None

    def fold(x: Array) -> Array:
        x = functools.reduce(functools.partial(_fold_axis, node.primitive), axes, ops.convert(x, dtype))
        return ops.convert(ops.squeeze(x, axes), aval.dtype)

    return fold
