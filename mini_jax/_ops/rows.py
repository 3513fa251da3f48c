"""Reading and writing one row of an array at a traced position, as loops and collectives do."""

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import replaced

__all__ = ["put_row", "take_block", "take_row"]


def _row_start(x: Array, index: Array) -> list[Array]:
    return [index] + [ops.scalar(0, index.dtype)] * (x.ndim - 1)


def take_row(x: Array, index: Array) -> Array:
    """Returns `x[index]` for a traced, non-negative index."""
    return ops.squeeze(ops.dynamic_slice(x, _row_start(x, index), (1, *x.shape[1:])), [0])


def take_block(x: Array, start: Array, length: int, axis: int = 0) -> Array:
    """Returns `length` positions along an axis, from a traced, non-negative one."""
    corner = replaced([ops.scalar(0, start.dtype)] * x.ndim, axis, start)
    return ops.dynamic_slice(x, corner, replaced(x.shape, axis, length))


def put_row(x: Array, index: Array, row: Array) -> Array:
    """Returns `x` with `row` at a traced, non-negative index."""
    return ops.dynamic_update_slice(x, ops.expand_dims(row, [0]), _row_start(x, index))
