"""Keeping a scatter's running totals wide enough, and its derivative's memory small."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import is_static, without
from mini_jax._ops.pooling import LONGEST_CHAIN, select_and_gather_p, select_and_scatter_p
from mini_jax._ops.scattering import depth, total_dtype
from mini_jax._ops.sliding import Window
from mini_jax._passes.driver import Node, Rules
from mini_jax._transforms.derivatives import linear_transpose

ACCUMULATION = Rules("accumulation")

# An operand with this many times the updates' elements is not converted: in a loop that would take quadratic time.
_SPARSE = 64


def is_sparse(node: Node, ratio: int) -> bool:
    """Whether a scatter's operand has over `ratio` times its updates' elements, and `combined_first` can serve."""
    (x, indices, updates), numbers = node.avals, node.params["dimension_numbers"]
    is_plain = indices.shape[-1] and not numbers.operand_batching_dims
    return is_plain and is_static(x.size, updates.size) and x.size > ratio * updates.size > 0


def as_rows(node: Node, indices: Array, updates: Array) -> tuple[Array, Array, dict[str, Any]]:
    """Returns a scatter's indices, updates and parameters such that one leading axis counts the windows."""
    numbers = node.params["dimension_numbers"]
    window, count = numbers.update_window_dims, math.prod(indices.shape[:-1])
    updates = ops.transpose(updates, without(range(updates.ndim), window) + window)
    updates = ops.reshape(updates, (count, *updates.shape[indices.ndim - 1 :]))
    params = node.params | {"dimension_numbers": numbers._replace(update_window_dims=tuple(range(1, updates.ndim)))}
    return ops.reshape(indices, (count, indices.shape[-1])), updates, params


def combined_first(node: Node, dtype: Any, x: Array, indices: Array, updates: Array) -> Array:
    """Combines the updates that have one start among themselves, so that only one of them changes the operand."""
    indices, updates, params = as_rows(node, indices, updates)
    scatter, count, starts = node.primitive, len(indices), ops.unstack(indices, 1)
    *starts, order = ops.sort([*starts, ops.iota(dtypes.int32, [count])], 0, len(starts))
    table = ops.stack(starts, 1)
    differs = ops.reduce_or(ops.ne(ops.slice_axis(table, 1, count), ops.slice_axis(table, 0, count - 1)), [1])
    leader = ops.cummax(ops.select(ops.pad(differs, True, [(1, 0, 0)]), ops.iota(dtypes.int32, [count]), 0), 0)
    rows = ops.ScatterDimensionNumbers(tuple(range(1, updates.ndim)), (0,), (0,))
    leaders = ops.scatter(
        leader, ops.expand_dims(order, [1]), leader, rows._replace(update_window_dims=()), unique=True
    )
    combine, neutral = (scatter, 1) if scatter is ops.scatter_mul else (ops.scatter_add, -0.0)
    totals = combine(
        ops.full(updates.shape, neutral, dtype), ops.expand_dims(leaders, [1]), ops.convert(updates, dtype), rows
    )
    return scatter.folding(scatter.combine, x, table, ops.convert(totals, x.dtype), **params)


@ACCUMULATION.rule(lambda primitive: isinstance(primitive, ops.Scatter) and primitive.accumulates)
def accumulate_widely(node: Node) -> Any:
    """A scatter adds its terms one after another, so a long sum in its own dtype loses digits or stops growing."""
    x, indices, _ = node.avals
    dtype = total_dtype(x.dtype, depth(indices, node.params))
    if node.target.platform == "tpu" and dtypes.bits(dtypes.to_real(x.dtype)) < 64:
        dtype = x.dtype if dtype == x.dtype else ops.accumulator(x.dtype)
    if dtype == x.dtype:
        return None
    if is_sparse(node, _SPARSE):
        return lambda *operands: combined_first(node, dtype, *operands)
    return lambda x, at, new: ops.convert(node.again(ops.convert(x, dtype), at, ops.convert(new, dtype)), x.dtype)


@ACCUMULATION.rule(select_and_scatter_p)
def spread_through_shared_runs(node: Node) -> Any:
    """XLA has no operation for a dilated window, and a copy of the array for each of its elements is too much."""
    window = Window(*[node.params[name] for name in Window._fields])
    if window.spans == window.window_dimensions or window.size <= LONGEST_CHAIN or node.avals[0].size == 0:
        return None

    def spread(values: Array, x: Array) -> Array:
        (gathered,) = linear_transpose(lambda t: select_and_gather_p.expand(t, x, **node.params), x)(values)
        return gathered

    return spread
