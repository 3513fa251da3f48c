"""Reducing integers and booleans in one vectorised loop, which also computes them.

XLA stores the operand of such a reduction and folds it by a tree of windows, one element at a time.
"""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import is_exotic
from mini_jax._core.types import is_static
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node

LEAST_SIZE = 2**15  # Below it, these forms and those built on them gain a few microseconds.
LONGEST_FUSED = 32  # XLA makes a plain loop of a reduction up to this length.
_LONG_ROW = 2**14  # From this length a row is cut into blocks, so that threads can share it.


def is_large_and_whole(node: Node, axes: tuple) -> bool:
    """Whether the first operand is large, of a known shape and a usual dtype, and not split along these axes."""
    aval = node.avals[0]
    if not is_static(*aval.shape) or aval.size < LEAST_SIZE or is_exotic(aval):
        return False
    return not any(node.split(0)[axis] for axis in axes)


def row_of(shape: tuple, axes: tuple) -> tuple[int, int]:
    """Returns where the run of reduced axes that ends the shape starts, and how many elements it has."""
    start = max([axis + 1 for axis, size in enumerate(shape) if axis not in axes and size > 1], default=0)
    return start, math.prod(shape[start:])


def block_count(length: int) -> int:
    """Returns the number of equal blocks in which to work through a row."""
    return max(n for n in range(1, LONGEST_FUSED + 1) if length % n == 0) if length >= _LONG_ROW else 1


def fold_last(fold: ops.Reduction, x: Array) -> Array:
    """XLA leaves a reduction of two operands as one loop. The second holds only the identity, and must be used."""
    start, out = fold.start(x.dtype), x.aval.update(x.shape[:-1])
    region = ops.scalar_region(lambda a, b, c, d: [fold.combine(a, c), fold.combine(b, d)], *[x.dtype] * 4)
    operands = [x, ops.broadcast_to(start, x.shape), start, start]
    return fold.combine(*ops.stablehlo("reduce", operands, [out, out], region, dimensions=(x.ndim - 1,)))


@FASTER_FORMS.rule(ops.reduce_sum, ops.reduce_max, ops.reduce_min, ops.reduce_and, ops.reduce_or, ops.reduce_xor)
def fold_integers_in_one_loop(node: Node) -> Any:
    (aval,), axes = node.avals, node.params["axes"]
    if aval.kind not in dtypes.BITS or not is_large_and_whole(node, axes):
        return None
    start, length = row_of(aval.shape, axes)
    if length <= LONGEST_FUSED:
        return None
    if aval.shape[-1] > LONGEST_FUSED and length > aval.shape[-1]:  # Joining axes could cost each element a division.
        shape, rest = aval.shape, [axis for axis in axes if axis < aval.ndim - 1]
    else:
        count = block_count(length)
        shape, rest = (*aval.shape[:start], count, length // count), [*[axis for axis in axes if axis < start], start]

    def fold(x: Array) -> Array:
        partial = fold_last(node.primitive, ops.reshape(x, shape))
        return ops.reshape(node.primitive(partial, rest), node.out.shape)

    return fold
