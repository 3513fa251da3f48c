"""Constants, zeros and ranges."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._base import config
from mini_jax._base.context import QUIET
from mini_jax._core import dtypes, transfers
from mini_jax._core.array import Array, from_host, from_numpy
from mini_jax._core.primitive import Op
from mini_jax._core.types import ShapedArray, SymbolicDim, replaced
from mini_jax._core.zeros import Zero
from mini_jax._sharding.devices import default_placement
from mini_jax._sharding.mesh_types import WHOLE

__all__ = ["add_tangents", "full", "full_like", "instantiate", "iota", "iota_p", "scalar", "zeros"]


@functools.cache
def _scalar_type(dtype: Any, weak_type: bool) -> ShapedArray:
    return ShapedArray((), dtype, weak_type)


def _stored_scalar(value: Any, dtype: Any) -> np.ndarray:
    try:
        return np.array(value, dtype)
    except (OverflowError, ValueError, TypeError):
        # As in JAX, an integer that fits the default dtype wraps around in a narrower one.
        if type(value) is int and not np.can_cast(np.min_scalar_type(-abs(value)), dtypes.default("i")):
            raise OverflowError(f"The Python integer {value} does not fit in {dtype}.") from None
        return np.array(value).astype(dtype)


def scalar(value: Any, dtype: Any, weak_type: bool = False) -> Array:
    """Returns a Python or NumPy scalar as a 0-d array of exactly `dtype`."""
    if isinstance(value, SymbolicDim):
        return value.as_array(dtype, weak_type)
    aval = _scalar_type(dtype, weak_type)
    if config.transfer_guard_host_to_device.value:
        transfers.check("host_to_device", aval)
    return from_host(aval, QUIET.copy().run(_stored_scalar, value, aval.dtype), default_placement())


def full(shape: Sequence[Any], value: Any, dtype: Any, weak_type: bool = False) -> Array:
    return ops.broadcast_to(scalar(value, dtype, weak_type), tuple(shape))


def full_like(x: Any, value: Any, shape: Sequence[Any] | None = None) -> Array:
    """Returns an array of `value` with the dtype and weakness of `x`, and by default its shape."""
    return full(x.aval.shape if shape is None else shape, value, x.aval.dtype, x.aval.weak_type)


def zeros(aval: ShapedArray) -> Array:
    """Returns zeros of any type, float0 and extended dtypes included."""
    if aval.kind == "x":
        zero = ops.from_storage(from_numpy(aval.dtype.zero(), aval.dtype.storage_dtype), aval.dtype)
    else:
        zero = from_numpy(0, aval.dtype, aval.weak_type)
    result = ops.broadcast_to(zero, aval.shape)
    return result if aval.mesh_type is WHOLE else ops.typed_like(result, aval)


def instantiate(tangent: Any) -> Array:
    """Returns a tangent as an array, even if it is a symbolic `Zero`."""
    return zeros(tangent.aval) if type(tangent) is Zero else tangent


def add_tangents(x: Any, y: Any) -> Any:
    """Returns the sum of two tangents or cotangents of one type, either of which may be `Zero`."""
    if type(x) is Zero or type(y) is Zero:
        return y if type(x) is Zero else x
    if x.aval.kind in "x0b":
        return x.dtype.add(x, y) if x.aval.kind == "x" else ops.or_(x, y) if x.aval.kind == "b" else x
    return ops.add(x, y)


class _Iota(Op):
    def infer(self, *, dtype: Any, shape: tuple, dimension: int) -> ShapedArray:
        out = ShapedArray(shape, dtype)
        self.require(dtypes.NUMBER, out)
        if not 0 <= dimension < len(shape):
            raise ValueError(f"iota: dimension {dimension} does not exist in the shape {shape}.")
        return out

    def lower(self, emit: Emitter, out: ShapedArray, *, dtype: Any, shape: tuple, dimension: int) -> Value:
        return emit.op("stablehlo.iota", [], out, {"iota_dimension": dimension})

    def host(self, *, dtype: Any, shape: tuple, dimension: int) -> np.ndarray:
        size = shape[dimension]
        result = np.empty(shape, dtype)
        if result.size:
            result[...] = np.arange(size).reshape(replaced((1,) * len(shape), dimension, size))
        return result


iota_p = _Iota("iota")


def iota(dtype: Any, shape: Sequence[Any], dimension: int = 0) -> Array:
    """Returns an array that counts 0, 1, 2, ... along one dimension."""
    return iota_p.bind(dtype=dtypes.as_dtype(dtype), shape=tuple(shape), dimension=dimension)
