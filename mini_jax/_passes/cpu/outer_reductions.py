"""Reductions that keep an inner axis, as a normalisation layer's do."""

import math
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import is_static, without
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node

_LEAST_SIZE = 2**15  # Below it, the gain is a few microseconds.
_SHORT = 16  # YNNPACK's vectors gain nothing along a last axis of about this length or less.
_FEWEST_ROWS = 16  # With fewer, the first step would leave too much for the second.


def _rows(node: Node) -> int:
    """Returns the number of terms of each result that do not lie side by side; or 0, if the operand is small."""
    (aval,), axes = node.avals, node.params["axes"]
    if not is_static(*aval.shape) or aval.size < _LEAST_SIZE:
        return 0
    kept = [axis for axis in without(range(aval.ndim), axes) if aval.shape[axis] > 1]
    return math.prod([aval.shape[axis] for axis in axes if axis < max(kept, default=0)])


@FASTER_FORMS.rule(ops.reduce_sum)
def sum_outer_axes_first(node: Node) -> Any:
    """For a sum over outer axes and a short last one, as in group normalisation."""
    (aval,), axes = node.avals, node.params["axes"]
    last = aval.ndim - 1
    if last not in axes or last - 1 in axes or aval.kind != "f" or _rows(node) < _FEWEST_ROWS:
        return None
    if not 1 < aval.shape[last] <= _SHORT or node.split(0)[last]:
        return None

    def total(x: Array) -> Array:
        flat = ops.reshape(ops.convert(x, ops.accumulator(x.dtype)), (*x.shape[:-2], math.prod(x.shape[-2:])))
        (partial,) = ops.optimization_barrier([ops.reduce_sum(flat, sorted(axes)[:-1])])
        sums = ops.reduce_sum(ops.reshape(partial, (*node.out.shape, x.shape[-1])), [node.out.ndim])
        return ops.convert(sums, x.dtype)

    return total


@FASTER_FORMS.rule(ops.reduce_or, ops.reduce_and)
def reduce_flags_as_bytes(node: Node) -> Any:
    """YNNPACK has an extreme of bytes. XLA's own loop would compute the flags one column at a time."""
    (aval,), axes = node.avals, node.params["axes"]
    if aval.kind != "b" or aval.ndim - 1 in axes or _rows(node) < _FEWEST_ROWS or aval.shape[-1] < _SHORT:
        return None
    extreme = ops.reduce_max if node.primitive is ops.reduce_or else ops.reduce_min
    return lambda x: ops.ne(extreme(ops.fence(ops.convert(x, np.dtype("uint8"))), axes), 0)
