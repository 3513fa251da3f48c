"""Keeping updates of large bfloat16 and 8-bit float arrays in place on the CPU.

XLA's CPU backend converts the whole of such an array to float32 and back around each update, so a loop that fills one
takes quadratic time. Updates, loops and branches therefore handle its bits. XLA cancels the casts between them.
"""

from collections.abc import Sequence

import numpy as np

from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.types import ShapedArray

_LEAST_SIZE = 4096


def carrier(emit: Emitter, aval: ShapedArray) -> ShapedArray:
    """Returns the type in which to move an array that may be updated in place."""
    if getattr(aval, "kind", None) != "f" or emit.platform != "cpu" or aval.dtype == np.float16:
        return aval
    if type(aval.size) is not int or aval.size < _LEAST_SIZE or (bits := dtypes.bits(aval.dtype)) not in (8, 16):
        return aval
    return aval.update(dtype=dtypes.as_dtype(f"uint{bits}"))


def _cast(emit: Emitter, x: Value, aval: ShapedArray) -> Value:
    if x.aval is aval or x.aval.dtype == aval.dtype:
        return x
    result = emit.op("stablehlo.bitcast_convert", [x], x.aval.update(dtype=aval.dtype, weak_type=aval.weak_type))
    if aval.kind == "f":
        emit.module.cast_from[result.name] = x
    return result


def recast(emit: Emitter, values: Sequence[Value], avals: Sequence[ShapedArray]) -> list[Value]:
    """Returns the same bits with the dtypes of these types."""
    return [_cast(emit, x, aval) for x, aval in zip(values, avals)]


def emit_read(emit: Emitter, name: str, operands: Sequence[Value], out: ShapedArray, attributes: str) -> Value:
    """`emit.op`, for an operation that takes part of its first operand. It reads the bits if those are at hand."""
    if (bits := emit.module.cast_from.get(operands[0].name)) is None:
        return emit.op(name, operands, out, attributes)
    return _cast(emit, emit.op(name, [bits, *operands[1:]], out.update(dtype=bits.aval.dtype), attributes), out)


def carried(emit: Emitter, values: Sequence[Value]) -> list[Value]:
    return recast(emit, values, [carrier(emit, x.aval) for x in values])
