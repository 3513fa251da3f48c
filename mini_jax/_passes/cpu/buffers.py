"""Turning a loop's passes over a whole buffer, of which only a window changes, into updates in place."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import reaches
from mini_jax._ops.scattering import read_back
from mini_jax._passes.cpu.tables import PATTERNS
from mini_jax._passes.cpu.write_order import SMALLEST_BUFFER, is_small_window
from mini_jax._passes.driver import Apply, Node

_MOST_TERMS = 64  # Windows, and sums and reshapes of them, that are followed.


def _is_window(node: Node, position: int) -> bool:
    return is_small_window(node.avals[position], node.out)


def _is_zero(node: Node, position: int) -> bool:
    if (value := node.literal(position)) is not None:
        return bool(value == 0)
    inner = node.producer(position)
    return inner is not None and inner.primitive in (ops.broadcast_in_dim_p, ops.pvary_p) and _is_zero(inner, 0)


def _is_one_window(node: Node) -> bool:
    if node.primitive is ops.dynamic_update_slice_p:
        return _is_zero(node, 0) and _is_window(node, 1)
    if node.primitive is ops.scatter_add:
        return _is_zero(node, 0) and _is_window(node, 2)
    if node.primitive is ops.pad_p:
        is_plain = all([low >= 0 and high >= 0 and not gap for low, high, gap in node.params["padding_config"]])
        return is_plain and _is_zero(node, 1) and _is_window(node, 0)
    return False


def _is_sparse(node: Node, position: int) -> bool:
    """Whether an operand of full size is zero outside a few windows, as the cotangent of what is indexed is."""
    pending = [node.producer(position)]
    for _ in range(_MOST_TERMS):
        if (inner := pending.pop()) is None or inner.primitive.multiple_results or inner.out.size != node.out.size:
            return False
        if inner.primitive in (ops.add, ops.reshape_p):
            pending += map(inner.producer, range(len(inner.operands)))
        elif not _is_one_window(inner):
            return False
        if not pending:
            return True
    return False


def _is_buffer(node: Node) -> bool:
    """Reading a window of a sharded array could gather it."""
    return node.scope.is_in_loop and not node.scope.is_partitioned and reaches(node.out.size, SMALLEST_BUFFER)


def add_window(x: Array, window: Array, starts: Sequence[Array]) -> Array:
    return ops.dynamic_update_slice(x, ops.add(ops.dynamic_slice(x, starts, window.shape), window), starts)


def _add_into(x: Array, *args: Any) -> Array:
    """Returns the sum of `x` and a sparse array, given the operands, primitive and parameters that make it."""
    *operands, primitive, items = args
    if primitive is ops.add:
        return ops.add(ops.add(x, operands[0]), operands[1])
    if primitive is ops.reshape_p:
        return ops.reshape(ops.add(ops.reshape(x, operands[0].shape), operands[0]), x.shape)
    if primitive is ops.scatter_add:
        return primitive.bind(x, *operands[1:], **dict(items))
    if primitive is ops.pad_p:
        starts = [ops.scalar(low, ops.index_dtype(*x.shape)) for low, _, _ in dict(items)["padding_config"]]
        return add_window(x, operands[0], starts)
    return add_window(x, operands[1], operands[2:])


@PATTERNS.rule(ops.add)
def add_windows_in_place(node: Node) -> Any:
    if not _is_buffer(node):
        return None
    first, second = _is_sparse(node, 0), _is_sparse(node, 1)
    if first == second or not node.avals[0].matches(node.avals[1]):
        return None
    sparse: Any = node.producer(int(second))
    return Apply(_add_into, [node.operands[first], *sparse.operands], (sparse.primitive, tuple(sparse.params.items())))


def _write_if(which: Array, x: Array, *args: Any) -> Array:
    """Returns what is written to `x` where `which` is `when`, and elsewhere `x`."""
    *operands, primitive, items, when = args
    which, params = ops.broadcast_to(which if when else ops.not_(which), x.shape), dict(items)
    if primitive is ops.dynamic_update_slice_p:
        new, *starts = operands
        wanted, old = (ops.dynamic_slice(y, starts, new.shape) for y in (which, x))
        return ops.dynamic_update_slice(x, ops.select(wanted, new, old), starts)
    indices, new = operands
    old = read_back(x, indices, new.shape, params) if primitive is ops.scatter else ops.neg(ops.zeros(new.aval))
    return primitive.bind(x, indices, ops.select(read_back(which, indices, new.shape, params), new, old), **params)


@PATTERNS.rule(ops.select_n_p)
def choose_before_writing(node: Node) -> Any:
    """Turns `where(p, x.at[i].set(y), x)`, which a `cond` or a `while_loop` under `vmap` also makes, inside out."""
    if not _is_buffer(node):
        return None
    if node.avals[0].kind != "b" or node.out.kind not in "fiu" or len(node.operands) != 3:
        return None
    for when in (0, 1):
        write, old = node.producer(1 + when), node.operands[2 - when]
        if write is None or write.primitive not in (ops.dynamic_update_slice_p, ops.scatter, ops.scatter_add):
            continue
        is_small = _is_window(write, 1 if write.primitive is ops.dynamic_update_slice_p else 2)
        if write.operands[0] is old and old.aval.shape == node.out.shape and is_small:
            static = write.primitive, tuple(write.params.items()), when
            return Apply(_write_if, [node.operands[0], *write.operands], static)
    return None
