"""Adding many updates into wider totals, without a widened copy of them all."""

from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import Atom
from mini_jax._core.types import is_static, replaced, without
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Apply, Node
from mini_jax._staged.control_flow.scan import scan_flat

_CHUNK = 2**15  # Elements that are widened at a time, and stay in the core's own cache.
_FEWEST_CHUNKS = 16


def _before_wrapping(node: Node) -> tuple[Atom, int | None]:
    """Returns the scatter's indices; or those that indexing made them from, and the size added to negative ones."""
    column = node.producer(1)
    if column is not None and column.primitive is ops.broadcast_in_dim_p:
        choice = column.producer(0) if column.out.shape == (*column.avals[0].shape, 1) else None
        if choice is not None and choice.primitive is ops.select_n_p and len(choice.operands) == 3:
            test, raw, wrapped = choice.producer(0), choice.operands[1], choice.producer(2)
            if test and wrapped and (test.primitive, wrapped.primitive) == (ops.lt, ops.add) and test.literal(1) == 0:
                if test.operands[0] is raw is wrapped.operands[0] and (size := wrapped.literal(1)) is not None:
                    return raw, int(size)
    return node.operands[1], None


def _in_chunks(
    totals: Array, indices: Array, updates: Array, size: int | None, axes: tuple, count: int, params: tuple
) -> Array:
    """Takes `count` at a time along an axis of the indices, and the corresponding one of the updates."""
    length = indices.shape[axes[0]]

    def step(start: Array, totals: Array) -> list[Array]:
        # The last chunk overlaps the one before it, and adds nothing there.
        first, zero = ops.min(start, length - count), ops.full_like(start, 0)
        at, new = (
            ops.dynamic_slice(x, replaced([zero] * x.ndim, axis, first), replaced(x.shape, axis, count))
            for x, axis in zip((indices, updates), axes)
        )
        if size is not None:
            at = ops.expand_dims(ops.select(ops.lt(at, 0), ops.add(at, size), at), [at.ndim])
        if length % count:
            new = ops.select(ops.ge(ops.iota(start.dtype, new.shape, axes[1]), ops.sub(start, first)), new, -0.0)
        return [ops.add(start, count), ops.scatter_add.bind(totals, at, ops.convert(new, totals.dtype), **dict(params))]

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
    length, fewest = updates.shape[axes[1]], updates.size // _CHUNK
    if length < fewest:
        return None
    count = length // next((chunks for chunks in range(fewest, 2 * fewest) if length % chunks == 0), fewest)
    (indices, size), params = _before_wrapping(node), tuple(node.params.items())
    return Apply(_in_chunks, [node.operands[0], indices, *widening.operands], (size, axes, count, params))
