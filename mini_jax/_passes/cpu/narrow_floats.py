"""Keeping updates of large bfloat16 and 8-bit float arrays in place.

In every jaxlib from 0.10.2 to 0.12, XLA converts the whole of such an array to float32 and back around each update,
so a loop that fills one takes quadratic time. Updates, loops and branches therefore handle its bits.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray, reaches
from mini_jax._passes.cpu.tables import WORKAROUNDS
from mini_jax._passes.driver import Apply, Node
from mini_jax._staged.call import fused_call
from mini_jax._staged.control_flow.cond import cond_p
from mini_jax._staged.control_flow.while_loop import while_p

_LEAST_SIZE = 4096


def _carrier(aval: ShapedArray) -> Any:
    """Returns the dtype in which to move an array that may be updated in place."""
    if aval.kind != "f" or aval.dtype == np.float16 or not reaches(aval.size, _LEAST_SIZE):
        return aval.dtype
    return dtypes.integer(bits, False) if (bits := dtypes.bits(aval.dtype)) in (8, 16) else aval.dtype


def _cast(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else ops.bitcast(x, dtype)


def _as_bits(arrays: Sequence[Array]) -> list[Array]:
    return [_cast(x, _carrier(x.aval)) for x in arrays]


def _as_floats(arrays: Sequence[Array], avals: Sequence[ShapedArray]) -> list[Array]:
    return [_cast(x, aval.dtype) for x, aval in zip(arrays, avals)]


def _on_bits(program: ClosedJaxpr) -> ClosedJaxpr:
    def run(*args: Array) -> list[Array]:
        return _as_bits(fused_call(program, _as_floats(args, program.in_avals), "body"))

    return trace_to_jaxpr(run, [aval.update(dtype=_carrier(aval)) for aval in program.in_avals])


@WORKAROUNDS.rule(while_p, cond_p)
def carry_bits(node: Node) -> Any:
    if all(_carrier(aval) == aval.dtype for aval in node.avals + node.out):
        return None

    def run(*operands: Array) -> list[Array]:
        params = node.primitive.map_programs(_on_bits, node.params)
        return _as_floats(node.primitive.bind(*_as_bits(operands), **params), node.out)

    return run


@WORKAROUNDS.rule(ops.dynamic_update_slice_p)
def update_bits(node: Node) -> Any:
    if (bits := _carrier(node.out)) == node.out.dtype:
        return None
    return lambda x, update, *starts: _cast(node.again(_cast(x, bits), _cast(update, bits), *starts), x.dtype)


@WORKAROUNDS.rule(ops.Scatter)
def scatter_bits(node: Node) -> Any:
    scatter, dtype = node.primitive, node.out.dtype
    if (bits := _carrier(node.out)) == dtype:
        return None

    def combine(old: Array, new: Array) -> Array:
        return _cast(scatter.combine(_cast(old, dtype), _cast(new, dtype)), bits)

    fold = functools.partial(scatter.folding, scatter.combine if scatter is ops.scatter else combine, **node.params)
    return lambda x, indices, updates: _cast(fold(_cast(x, bits), indices, _cast(updates, bits)), dtype)


def _bits_behind(node: Node) -> Any:
    """Returns the integers of which the first operand is a bitcast, if it is one."""
    earlier = node.producer(0)
    while earlier is not None and earlier.primitive in (ops.copy_p, ops.reshard_p):
        if earlier.primitive is ops.reshard_p and earlier.out is not earlier.avals[0]:
            return None
        earlier = earlier.producer(0)
    if earlier is None or earlier.primitive is not ops.bitcast_convert_type_p or earlier.out.kind != "f":
        return None
    return earlier.operands[0] if earlier.avals[0].dtype == _carrier(earlier.out) != earlier.out.dtype else None


def _read(*args: Any) -> Array:
    *operands, primitive, params, dtype = args
    return ops.bitcast(primitive.bind(*operands, **dict(params)), dtype)


@WORKAROUNDS.rule(ops.slice_p, ops.dynamic_slice_p, ops.gather_p, ops.bitcast_convert_type_p)
def read_bits(node: Node) -> Any:
    if (bits := _bits_behind(node)) is None or node.params.get("mode") is ops.Mode.FILL_OR_DROP:
        return None
    if node.primitive is ops.bitcast_convert_type_p:
        return [bits] if node.out.dtype == bits.aval.dtype else None
    return Apply(_read, [bits, *node.operands[1:]], (node.primitive, tuple(node.params.items()), node.out.dtype))
