"""Between arrays of bits and arrays of bytes."""

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axis, replaced
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.numpy._shapes import atleast_1d, ravel

__all__ = ["packbits", "unpackbits"]


def _bit_positions(bitorder: str, caller: str) -> Array:
    if bitorder not in ("big", "little"):
        raise ValueError(f"{caller}: bitorder is 'big' or 'little', not {bitorder!r}.")
    positions = ops.iota(np.uint8, (8,))
    return positions if bitorder == "little" else ops.sub(7, positions)


def _along_last(x: Array, axis: int | None, caller: str) -> tuple[Array, int]:
    x = ravel(x) if axis is None else atleast_1d(x)
    axis = canonicalize_axis(axis or 0, x.ndim, caller)
    return ops.moveaxis(x, axis, -1), axis


def _with_length(x: Array, length: int) -> Array:
    return ops.pad(x, 0, replaced([(0, 0, 0)] * x.ndim, x.ndim - 1, (0, length - x.shape[-1], 0)))


@fused("axis", "bitorder")
def packbits(a: ArrayLike, axis: int | None = None, bitorder: str = "big") -> Array:
    """Returns uint8s that each hold eight elements along an axis, a set bit standing for a non-zero element."""
    x = as_array(a, "packbits")
    if x.aval.kind not in dtypes.BITS:
        raise TypeError(f"packbits takes booleans or integers, not {x.aval}.")
    bits, axis = _along_last(ops.convert(ops.convert(x, dtypes.bool_), np.uint8), axis, "packbits")
    count = -(-bits.shape[-1] // 8)
    groups = ops.reshape(_with_length(bits, 8 * count), (*bits.shape[:-1], count, 8))
    packed = ops.reduce_sum(ops.shift_left(groups, _bit_positions(bitorder, "packbits")), (bits.ndim,))
    return ops.moveaxis(packed, -1, axis)


@fused("axis", "count", "bitorder")
def unpackbits(a: ArrayLike, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Array:
    """Returns the bits of uint8s along an axis: all, the first `count`, or all but the last `-count`."""
    x = as_array(a, "unpackbits")
    if x.dtype != np.uint8:
        raise TypeError(f"unpackbits takes uint8, not {x.aval}.")
    x, axis = _along_last(x, axis, "unpackbits")
    groups = ops.shift_right_logical(ops.expand_dims(x, [x.ndim]), _bit_positions(bitorder, "unpackbits"))
    total = 8 * x.shape[-1]
    bits = ops.reshape(ops.and_(groups, 1), (*x.shape[:-1], total))
    length = total if count is None else int(count) if count >= 0 else max(total + int(count), 0)
    return ops.moveaxis(_with_length(bits, length), -1, axis)
