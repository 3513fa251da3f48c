"""Sorting many short rows of integers side by side, with the same comparisons in each."""

from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array, to_array
from mini_jax._staged.control_flow.scan import scan_flat

_ROWS = ops.GatherDimensionNumbers((1,), (0,), (0,))


def _masks(length: int) -> np.ndarray:
    """Batcher's bitonic network, two stages a row. In each, position `i` meets `i ^ mask` and the lesser goes first."""
    runs = range(1, (length - 1).bit_length() + 1)
    masks = [mask for run in runs for mask in [2**run - 1, *[2**bit for bit in reversed(range(run - 1))]]]
    return np.array(masks + [0] * (len(masks) % 2), np.int32).reshape(-1, 2)


def _stage(columns: Array, mask: Array) -> Array:
    length, width = columns.shape
    own = ops.iota(dtypes.int32, (length, 1))
    partner = ops.select(ops.lt(ops.xor(own, mask), length), ops.xor(own, mask), own)
    others = ops.gather(columns, partner, _ROWS, (1, width))
    return ops.select(ops.gt(partner, own), ops.min(columns, others), ops.max(columns, others))


def sort_rows(rows: Array) -> Array:
    def two_stages(columns: Array, masks: Array) -> list[Any]:
        """The second writes where the first has read, so that the loop needs no copy."""
        return [_stage(ops.fence(_stage(columns, ops.index_axis(masks, 0))), ops.index_axis(masks, 1))]

    masks = _masks(rows.shape[1])
    (columns,) = scan_flat(two_stages, [ops.transpose(rows, (1, 0))], [to_array(masks)], len(masks))
    return ops.transpose(columns, (1, 0))
