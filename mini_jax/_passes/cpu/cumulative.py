"""Running folds as loops, which beat XLA's tree of windows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, is_static, reaches, replaced
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node
from mini_jax._staged.control_flow.while_loop import while_flat

_SHORTEST_LOOP = 32  # A shorter axis stays a window, which XLA can fuse.


def _counted(count: int, body: Callable, start: Sequence[Array]) -> list[Array]:
    """Returns the state after `for i in range(count): state = body(i, *state)`."""
    first = ops.scalar(0, dtypes.int64)
    return while_flat(lambda i, *_: ops.lt(i, count), lambda i, *xs: [ops.add(i, 1), *body(i, *xs)], [first, *start])[
        1:
    ]


def _compensated(item: Array, total: Array, lost: Array) -> list[Array]:
    """Doubles have no wider type, so their sum also carries what rounding has lost."""
    new = ops.add(total, item)
    added = ops.sub(new, total)
    lost = ops.add(lost, ops.add(ops.sub(total, ops.sub(new, added)), ops.sub(item, added)))
    return [ops.select(ops.eq(lost, lost), ops.add(new, lost), new), new, lost]


def _loop(fold: ops.Cumulative, x: Array, axis: int, reverse: bool) -> Array:
    size, layer, running = x.shape[axis], replaced(x.shape, axis, 1), fold.running_dtype(x.dtype)

    def body(count: Array, result: Array, total: Array, *lost: Array) -> list[Array]:
        corner = replaced([ops.scalar(0, count.dtype)] * x.ndim, axis, ops.sub(size - 1, count) if reverse else count)
        item = ops.convert(ops.dynamic_slice(x, corner, layer), running)
        shown, *state = _compensated(item, total, *lost) if lost else [fold.combine(total, item)] * 2
        return [ops.dynamic_update_slice(result, ops.convert(shown, x.dtype), corner), *state]

    is_compensated = fold is ops.cumsum and x.dtype in (dtypes.float64, dtypes.complex128)
    totals = [ops.full(layer, fold.identity(x.dtype), running)] * (2 if is_compensated else 1)
    return _counted(size, body, [ops.full(x.shape, 0, x.dtype), *totals])[0]


def _in_blocks(fold: ops.Cumulative, x: Array, block: int, reverse: bool) -> Array:
    """Along the last axis, a few rows at a time. The last block may overlap the one before it."""
    rows = ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))

    def body(count: Array, result: Array) -> list[Array]:
        corner = [ops.mul(count, block), ops.scalar(0, count.dtype)]
        done = _loop(fold, ops.dynamic_slice(rows, corner, (block, x.shape[-1])), 1, reverse)
        return [ops.dynamic_update_slice(result, done, corner)]

    return ops.reshape(_counted(-(-rows.shape[0] // block), body, [ops.full(rows.shape, 0, x.dtype)])[0], x.shape)


def _rows_at_once(x: ShapedArray, dtype: Any) -> int | None:
    """Returns how many rows to walk along together, if a column of them all would not stay in the cache."""
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    if length * dtype.itemsize % 1024 == 0:  # The elements of a column then compete for a few lines.
        return 4 if rows > 32 else None
    # Each long row is on a page of its own, and a core has the addresses of only so many at hand.
    return max(8, 4096 // length) if rows > 128 and rows * length >= 2**18 else None


@FASTER_FORMS.rule(ops.Cumulative)
def fold_by_loop(node: Node) -> Any:
    out, axis, reverse = node.out, node.params["axis"], node.params["reverse"]
    if out.size == 0 or not reaches(out.shape[axis], _SHORTEST_LOOP) or dtypes.bits(out.dtype) < 8:
        return None
    if node.scope.is_partitioned:  # Each step would gather the array, if it were split along the axis.
        return None
    dtype = ops.accumulator(out.dtype)  # XLA would convert a narrow float's whole array at each step.
    if axis == out.ndim - 1 and is_static(*out.shape) and (block := _rows_at_once(out, dtype)):
        walk = functools.partial(_in_blocks, block=block)
    else:
        walk = functools.partial(_loop, axis=axis)
    return lambda x: ops.convert(walk(node.primitive, ops.convert(x, dtype), reverse=reverse), out.dtype)
