"""Workarounds for YNNPACK, to which XLA hands each large reduction with the operations around it.

That is many times faster than XLA's own loops, so it stays on.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, is_static, reaches
from mini_jax._ops.contraction import both_roles
from mini_jax._ops.pooling import LONGEST_CHAIN
from mini_jax._ops.sliding import Window
from mini_jax._passes.cpu.tables import FASTER_FORMS, WORKAROUNDS
from mini_jax._passes.driver import Apply, Node

SMALLEST_LIBRARY_REDUCTION = 4096  # Elements, below which XLA keeps a reduction for itself.
_MOST_AXES = 6
_LARGE = 2**18  # Elements, from which an array that is written leaves a core's own cache.


def _may_be_taken(*avals: ShapedArray) -> bool:
    return any(
        aval.kind == "f" and (not is_static(aval.size) or aval.size >= SMALLEST_LIBRARY_REDUCTION) for aval in avals
    )


def _with_nan_restored(result: Array, x: Array, add_up: Callable[[Array], Array]) -> Array:
    """Puts NaN wherever `add_up` meets one in `x`. A sum of squares is quick, and is NaN only then."""
    total = add_up(ops.square(ops.convert(x, ops.accumulator(x.dtype))))
    return ops.select(ops.eq(total, total), result, ops.convert(total, result.dtype))


@WORKAROUNDS.rule(ops.max, ops.min, before=(0, 12))
def keep_nan_in_extreme(node: Node) -> Any:
    """YNNPACK's maximum and minimum drop NaN. A clamp with one open end is the same, and XLA keeps it."""
    out, is_max = node.out, node.primitive is ops.max

    def clamp(*pair: Array) -> Array:
        x, y = (ops.broadcast_to(v, out.shape) for v in pair)
        end = ops.scalar(dtypes.extreme(out.dtype, is_max), out.dtype)
        return ops.stablehlo("clamp", [y, x, end] if is_max else [end, x, y], [out])[0]

    return clamp if out.kind == "f" else None


def _sum_of_maxima(x: Array, bound: Array, axes: tuple) -> Array:
    (maxima,) = ops.stablehlo("maximum", [x, ops.broadcast_to(bound, x.shape)], [x.aval])
    add_up = functools.partial(ops.reduce_sum, axes=axes)
    return _with_nan_restored(add_up(maxima), x, add_up)


@FASTER_FORMS.rule(ops.reduce_sum, before=(0, 12))
def restore_nan_after_sum(node: Node) -> Any:
    """A clamp is stored before it is summed. If its operand is stored anyway, reading that twice is quicker."""
    clamp = node.producer(0)
    if clamp is None or clamp.primitive is not ops.stablehlo_p("clamp") or not reaches(node.avals[0].size, _LARGE):
        return None
    spread, stored = clamp.producer(0), clamp.producer(1)
    if spread is None or clamp.literal(2) != math.inf or node.out.dtype not in (dtypes.float32, dtypes.float64):
        return None
    bound = spread.literal(0) if spread.primitive is ops.broadcast_in_dim_p else None
    if bound is None or bound != bound or (stored is not None and stored.primitive is not ops.fence_p):
        return None
    return Apply(_sum_of_maxima, [clamp.operands[1], spread.operands[0]], (node.params["axes"],))


@WORKAROUNDS.rule(ops.reduce_max, ops.reduce_min, before=(0, 12))
def keep_nan_in_reduction(node: Node) -> Any:
    add_up = functools.partial(ops.reduce_sum, axes=node.params["axes"])
    return (lambda x: _with_nan_restored(node.again(x), x, add_up)) if _may_be_taken(*node.avals) else None


@WORKAROUNDS.rule(ops.reduce_window_max, ops.reduce_window_min, before=(0, 12))
def keep_nan_in_pool(node: Node) -> Any:
    (aval,), window, reduction = node.avals, Window(**node.params), node.primitive.reduction
    if node.out.size == 0 or not _may_be_taken(ShapedArray([math.prod(window.padded_shape(aval.shape))], aval.dtype)):
        return None
    if is_static(window.size) and window.size <= LONGEST_CHAIN:
        return lambda x: functools.reduce(reduction.combine, window.taps(x, reduction.identity(x.dtype)))
    return lambda x: _with_nan_restored(node.again(x), x, lambda y: ops.reduce_window_sum(y, window))


@WORKAROUNDS.rule(ops.dot_general_p, before=(0, 12))
def multiply_stacks_of_matrices(node: Node) -> Any:
    """A product with eight axes aborts the process."""
    if max(aval.ndim for aval in (*node.avals, node.out)) <= _MOST_AXES:
        return None
    roles = both_roles(node.avals[0], node.avals[1], node.params["dimension_numbers"])

    def stacked(x: Array, groups: tuple) -> Array:
        sizes = [math.prod([x.shape[axis] for axis in axes]) for axes in groups]
        return ops.reshape(ops.transpose(x, sum(groups, ())), sizes)

    numbers = ((2,), (2,)), ((0,), (0,))
    return lambda *xs: ops.reshape(node.again(*map(stacked, xs, roles), dimension_numbers=numbers), node.out.shape)


_REDUCTIONS = ops.stablehlo_p("reduce"), ops.stablehlo_p("reduce_window")


@WORKAROUNDS.rule(*_REDUCTIONS, ops.reshape_p, before=(0, 11, 2))
def fence_off_high_rank(node: Node) -> Any:
    """A fusion that reads seven axes or more gives NaN, or kills the process."""
    if node.avals[0].ndim <= _MOST_AXES or not _may_be_taken(node.avals[0]):
        return None
    if node.primitive is not ops.reshape_p:
        return lambda x, *others: node.again(ops.fence(x), *others)
    return (lambda x: ops.fence(node.again(x))) if node.out.ndim <= _MOST_AXES else None


@WORKAROUNDS.rule(*_REDUCTIONS, ops.dot_general_p, ops.conv_general_dilated_p, before=(0, 11, 2))
def fence_result(node: Node) -> Any:
    """A fusion in which a product or a reduction feeds another reduction gives wrong rows."""
    outs = [var.aval for var in node.eqn.outvars]
    if len(outs) > 1 or node.scope.is_region or not _may_be_taken(*node.avals, *outs):
        return None
    if node.primitive.multiple_results:
        return lambda *operands: ops.fence(*node.again(*operands))
    return lambda *operands: ops.fence(node.again(*operands))
