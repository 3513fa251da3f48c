"""Adding many updates into wider totals, without a widened copy of them all."""

from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import is_static, replaced, without
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Apply, Node
from mini_jax._staged.control_flow.scan import scan_flat

_CHUNK = 2**16  # Elements that are widened at a time, and stay in the core's own cache.
_FEWEST_CHUNKS = 8


def _in_chunks(totals: Array, indices: Array, updates: Array, axes: tuple, count: int, params: tuple) -> Array:
    """Takes `count` at a time along an axis of the indices, and the corresponding one of the updates."""
    length = indices.shape[axes[0]]

    def step(start: Array, totals: Array) -> list[Array]:
        # The last chunk overlaps the one before it, and adds nothing there.
        first, zero = ops.min(start, length - count), ops.full_like(start, 0)
        at, new = (
            ops.dynamic_slice(x, replaced([zero] * x.ndim, axis, first), replaced(x.shape, axis, count))
            for x, axis in zip((indices, updates), axes)
        )
        is_new = ops.ge(ops.iota(start.dtype, new.shape, axes[1]), ops.sub(start, first))
        new = ops.select(is_new, ops.convert(new, totals.dtype), -0.0)
        return [ops.add(start, count), ops.scatter_add.bind(totals, at, new, **dict(params))]

    return scan_flat(step, [ops.scalar(0, ops.index_dtype(2 * length)), totals], [], -(-length // count))[1]


@FASTER_FORMS.rule(ops.scatter_add)
def widen_updates_in_chunks(node: Node) -> Any:
    widening, updates, numbers = node.producer(2), node.avals[2], node.params["dimension_numbers"]
    if widening is None or widening.primitive is not ops.convert_element_type_p or updates.dtype != dtypes.float64:
        return None
    if node.scope.is_partitioned or not is_static(*updates.shape) or updates.size < _FEWEST_CHUNKS * _CHUNK:
        return None
    pairs = list(enumerate(without(range(updates.ndim), numbers.update_window_dims)))
    if not (free := without(pairs, numbers.scatter_indices_batching_dims)):
        return None
    axes = max(free, key=lambda pair: updates.shape[pair[1]])
    if (count := _CHUNK * updates.shape[axes[1]] // updates.size) == 0:
        return None
    return Apply(_in_chunks, [*node.operands[:2], *widening.operands], (axes, count, tuple(node.params.items())))
