"""Constant arrays and counters."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl, from_numpy
from mini_jax._core.types import ShapedArray, ShapeDtypeStruct, canonicalize_dim, canonicalize_shape
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.creation import iota_p
from mini_jax._ops.promotion import as_array
from mini_jax._sharding.mesh import AbstractMesh
from mini_jax._sharding.mesh_types import MeshType
from mini_jax._sharding.shardings import NamedSharding, as_sharding, unless_meshless
from mini_jax._staged.fused import fused

__all__ = ["broadcasted_iota", "empty", "full", "full_like", "iota", "iota_p", "shape_as_value"]


def fill_array(value: Any, dtype: Any, weak_type: bool, caller: str) -> Array:
    """Returns a user's fill value as an array of exactly `dtype`."""
    if dtypes.kind(dtype) in "x0":
        if getattr(value, "dtype", None) == dtype:
            return as_array(value, caller)
        if type(value) in dtypes.PYTHON_KINDS and value == 0:
            return ops.zeros(ShapedArray((), dtype))
        if type(value) is int and dtypes.issubdtype(dtype, dtypes.prng_key):
            return ops.from_storage(ops.full(dtype.storage_shape, value, dtype.storage_dtype), dtype)
        if type(value) is int and dtypes.kind(dtype) == "x":
            return ops.from_storage(ops.full(dtype.storage_shape, value, dtype.storage_dtype), dtype)
        raise ValueError(f"{caller}: an array of dtype {dtype} cannot be filled with {value!r}.")
    if type(value) is complex and dtypes.kind(dtype) in dtypes.REAL:
        raise TypeError(f"{caller}: an array of dtype {dtype} cannot hold {value}.")
    if type(value) in (int, bool) or (type(value) is float and dtypes.kind(dtype) in dtypes.INEXACT):
        return ops.scalar(value, dtype, weak_type)
    return ops.convert_with_warning(as_array(value, caller), dtype, weak_type)


def type_like(x: Any, caller: str) -> ShapedArray:
    """Returns the type of an array, a scalar, or anything that has a shape and a dtype."""
    if isinstance(x, Array):
        return x.aval
    if hasattr(x, "shape") and hasattr(x, "dtype"):
        return ShapedArray(x.shape, dtypes.type_of(x)[0], getattr(x, "weak_type", False), MeshType.of(x))
    return as_array(x, caller).aval


def filled_like(x: Any, value: Any, dtype: Any, shape: Any, device: Any, caller: str) -> Array:
    """Broadcasts `value` to the type and device of `x`, but for those that are given."""
    aval, is_reshaped = type_like(x, caller), shape is not None
    shape = aval.shape if shape is None else canonicalize_shape(shape, caller)
    dtype, weak_type = (aval.dtype, aval.weak_type) if dtype is None else (dtypes.requested(dtype, caller), False)
    if device is None and type(x) is ArrayImpl and x.committed:
        device = x.sharding if shape == aval.shape else x._placement.whole.sharding
    elif device is None and shape == aval.shape and not (is_reshaped and isinstance(x, Array)):
        stated = x.sharding if isinstance(x, ShapeDtypeStruct) and state.trace is state.eager else None
        device = aval.explicit if isinstance(getattr(stated, "mesh", None), AbstractMesh) else stated or aval.explicit
    return ops.pvary(filled(shape, fill_array(value, dtype, weak_type, caller), device, caller), aval.vma)


@fused("shape", "sharding", "caller")
def _filled_in_blocks(value: Array, shape: tuple, sharding: NamedSharding, caller: str) -> Array:
    """As one program, in which each device fills only its own block."""
    return ops.place(ops.broadcast_to(value, shape), sharding, caller)


def filled(shape: tuple, value: Array, device: Any, caller: str) -> Array:
    """Broadcasts `value` as NumPy does, on a user's `device`."""
    own = value.aval.shape
    if own and (len(own) > len(shape) or any(n not in (1, m) for n, m in zip(own[::-1], shape[::-1]))):
        raise ValueError(f"{caller}: {value.aval} cannot be broadcast to the shape {shape}.")
    if unless_meshless(device) is not None and isinstance(sharding := as_sharding(device, caller), NamedSharding):
        result = _filled_in_blocks(value, shape, sharding, caller)
        return ops.place(result, sharding, caller) if type(result) is ArrayImpl else result  # XLA drops axes of size 1.
    return ops.broadcast_to(ops.place(value, device, caller), shape)


def _require_scalar(value: Any, caller: str) -> None:
    if getattr(value, "ndim", 0):
        raise TypeError(f"lax.{caller} fills with a scalar, not an array of shape {value.shape}; jnp.{caller} can.")


def full(shape: Sequence[Any], fill_value: ArrayLike, dtype: DTypeLike | None = None, *, sharding: Any = None) -> Array:
    """Returns an array in which every element is the scalar `fill_value`."""
    _require_scalar(fill_value, "full")
    if dtype is None:
        value = as_array(fill_value, "full")
    else:
        value = fill_array(fill_value, dtypes.requested(dtype, "full"), False, "full")
    return filled(canonicalize_shape(shape, "full"), value, sharding, "full")


def full_like(
    x: Any,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    shape: Sequence[Any] | None = None,
    sharding: Any = None,
) -> Array:
    """`full`, taking from `x` the shape, dtype and device that are not given."""
    _require_scalar(fill_value, "full_like")
    return filled_like(x, fill_value, dtype, shape, sharding, "full_like")


def empty(shape: Sequence[Any], dtype: DTypeLike, *, out_sharding: Any = None) -> Array:
    """Returns an array whose values are not to be relied on. Today they are zeros."""
    zero = ops.zeros(ShapedArray((), dtypes.requested(dtype, "empty")))
    return filled(canonicalize_shape(shape, "empty"), zero, out_sharding, "empty")


def iota(dtype: DTypeLike, size: int) -> Array:
    """Returns 0, 1, ..., `size - 1`."""
    return ops.iota(dtypes.requested(dtype, "iota"), canonicalize_shape((size,), "iota"))


def broadcasted_iota(dtype: DTypeLike, shape: Sequence[Any], dimension: int, *, out_sharding: Any = None) -> Array:
    """Returns an array in which each element is its own index along `dimension`."""
    caller = "broadcasted_iota"
    dimension = canonicalize_dim(dimension, f"{caller}: the dimension")
    counter = ops.iota(dtypes.requested(dtype, caller), canonicalize_shape(shape, caller), dimension)
    return ops.place(counter, out_sharding, caller)


def shape_as_value(shape: Sequence[Any]) -> Array:
    """Returns a shape as a vector of integers."""
    return from_numpy(canonicalize_shape(shape, "shape_as_value"), dtypes.default("i"))
