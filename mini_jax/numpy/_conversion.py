"""Making arrays from other data, and changing their dtype."""

from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import errors
from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import (
    Array,
    ArrayImpl,
    for_numpy,
    from_numpy,
    is_foreign,
    refuse_masked,
    to_array,
    warn_if_too_wide,
)
from mini_jax._core.tracing import ConstantTracer, untraced
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.conversion import convert_with_warning
from mini_jax._ops.promotion import as_array
from mini_jax._sharding.devices import committed_to, default_placement
from mini_jax.numpy._dlpack import import_array

__all__ = ["array", "asarray", "astype", "copy"]


def _leaf_types(data: list | tuple, found: set[tuple[Any, bool]], dtype: Any, caller: str, depth: int = 0) -> bool:
    """Collects the types of a nested list's items, and returns whether NumPy can assemble it."""
    if depth > 64:
        raise ValueError(f"{caller}: the lists are nested more than 64 deep, or contain themselves.")
    classes = set(map(type, data))
    found.update(map(dtypes.type_of, classes & dtypes.PYTHON_KINDS.keys()))
    plain = True
    for item in () if classes <= dtypes.PYTHON_KINDS.keys() else data:
        if isinstance(item, list | tuple):
            plain &= _leaf_types(item, found, dtype, caller, depth + 1)
        elif item is None:
            raise ValueError(f"{caller}: None is not a number; write jnp.nan for a missing value.")
        elif isinstance(item, Array) or hasattr(item, "__jax_array__"):
            found.add(dtypes.type_of(item))
            plain &= (
                type(untraced(item)) is ArrayImpl and item.aval.small and item.aval.kind != "x" and not item.committed
            )
        elif type(item) not in dtypes.PYTHON_KINDS:
            found.add(dtypes.type_of(value := _numeric(item, dtype, caller)))
            if dtype is None:
                warn_if_too_wide(value)
    return plain


def _numeric(data: Any, dtype: Any, caller: str) -> np.ndarray:
    refuse_masked(data, f"{caller}: the data")
    value = np.asarray(memoryview(data) if isinstance(data, bytes) else data)
    if value.dtype.kind in "OSU" and dtype is not None:  # Text and objects are read as numbers only on request.
        return value.astype(dtype)
    if value.dtype.kind in "OSUMm" or (value.dtype.names and value.dtype != dtypes.float0):
        shown = f"dtype {value.dtype}" if value.ndim else f"{data!r:.60}"
        raise TypeError(f"{caller}: arrays hold only booleans and numbers, not {shown}.")
    return value


def _from_lists(data: list | tuple, dtype: Any, caller: str) -> Array:
    found: set[tuple[Any, bool]] = set()
    plain = _leaf_types(data, found, dtype, caller)
    if dtype is None:
        dtype = dtypes.join(sorted(found, key=str))[0] if found else dtypes.default("f")
    if not plain:
        items = [_make(item, dtype, caller) for item in data]
        if len(shapes := {item.shape for item in items}) > 1:
            raise TypeError(f"{caller}: the items must have one shape, but have {' and '.join(map(str, shapes))}.")
        return ops.stack(items)
    try:
        with np.errstate(all="ignore"):
            return from_numpy(np.array(data if dtype.isbuiltin == 1 else for_numpy(data), dtype), dtype)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(f"{caller}: the nested lists have unequal lengths. Pad them to one shape.") from None


def _make(data: Any, dtype: Any, caller: str) -> Array:
    if not isinstance(data, Array) and hasattr(data, "__jax_array__"):
        data = data.__jax_array__()
    if isinstance(data, Array):
        return data if dtype is None else convert_with_warning(data, dtype)
    if isinstance(data, list | tuple):
        return _from_lists(data, dtype, caller)
    if data is None:
        raise ValueError(f"{caller}: None is not a number; write jnp.nan for a missing value.")
    if type(data) in dtypes.PYTHON_KINDS:
        if dtype is None:
            return to_array(data, f"{caller}: the value")
        if type(data) is int and dtypes.kind(dtype) in dtypes.INTEGER:
            return from_numpy(np.array(data, dtype), dtype)  # NumPy refuses one that does not fit.
    if hasattr(data, "__cuda_array_interface__") and hasattr(data, "__dlpack__"):  # NumPy cannot read a GPU's memory.
        return _make(import_array(data, copy=True), dtype, caller)
    value = _numeric(data, dtype, caller)
    if dtype is None:
        return to_array(data if is_foreign(data) else value)
    return from_numpy(value, dtype)


def array(
    object: Any,
    dtype: DTypeLike | None = None,
    *args: Any,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """Returns an array of the data: a scalar, nested lists, an array, or anything that NumPy can read.

    NumPy data is always copied, and 64-bit data is narrowed unless x64 is enabled. `copy` matters only for an `Array`,
    and only if one of the two will be donated or deleted.
    """
    if args:
        if len(args) > 3 or (copy, order, ndmin)[: len(args)] != (True, "K", 0)[: len(args)]:
            raise TypeError("array takes copy, order and ndmin once each, and everything after them by keyword.")
        errors.warn("array: pass copy, order and ndmin by keyword, not by position.", DeprecationWarning)
        options: list[Any] = [copy, order, ndmin]
        copy, order, ndmin = [*args, *options[len(args) :]]
    if order not in ("K", None):
        raise NotImplementedError(f"array: order={order!r} is not supported, as XLA chooses the layout.")
    if dtype is int and isinstance(object, np.ndarray | np.generic):
        warn_if_too_wide(np.asarray(object))
    result = _make(object, None if dtype is None else dtypes.requested(dtype, "array"), "array")
    result = ops.expand_dims(result, range(ndmin - result.ndim))
    result = ops.place(result, out_sharding if device is None else device, "array")
    if result is object:
        return ops.copy(result) if copy else result
    is_recorded = state.trace.stages and not state.trace.computes_constants
    return ConstantTracer(result) if is_recorded and type(result) is ArrayImpl else result


def asarray(
    a: Any,
    dtype: DTypeLike | None = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """Like `array`, but returns an `Array` of the right dtype as it is. Other data is copied all the same."""
    if isinstance(a, Array) and dtype is order is copy is device is out_sharding is None:
        return a
    if copy is False and not isinstance(a, Array):
        target = default_placement() if device is None else committed_to(device, "asarray")
        if not target.on_host:
            raise ValueError(f"asarray: host data cannot reach {target.device} without a copy; leave out copy=False.")
    return array(a, dtype, copy=copy, order=order, device=device, out_sharding=out_sharding)


def astype(x: ArrayLike, dtype: DTypeLike | None, /, *, copy: bool = False, device: Any = None) -> Array:
    """Returns `x` with another dtype. Floats that become integers are truncated, and stop at the type's limits."""
    x = as_array(x, "astype")
    result = convert_with_warning(x, dtypes.requested(float if dtype is None else dtype, "astype"))
    result = ops.place(result, device, "astype")
    return ops.copy(result) if copy and result is x else result


def reinterpret(x: Array, dtype: Any) -> Array:
    """Returns the bytes of `x` as `dtype`, resizing the last axis if the width changes."""
    if x.dtype == dtype:
        return x
    old, new = dtypes.bits(x.dtype), dtypes.bits(dtype)
    if old != new and (not x.ndim or x.shape[-1] * old % new):
        raise ValueError(f"view: the last axis of {x.aval} does not hold a whole number of {dtype} elements.")
    shape = (*x.shape[:-1], x.shape[-1] * old // new) if x.ndim else ()
    # XLA reinterprets only integers and floats.
    if x.aval.kind == "c":
        x = ops.stack([ops.real(x), ops.imag(x)], x.ndim)
    elif x.aval.kind == "b":
        x = ops.convert(x, np.dtype("uint8"))
    part = np.dtype("uint8") if dtype == dtypes.bool_ else dtypes.to_real(dtype)
    if (group := dtypes.bits(part) // dtypes.bits(x.dtype)) > 1:
        x = ops.reshape(x, (x.size // group, group))
    parts = x if x.dtype == part else ops.bitcast(x, part)
    if dtypes.kind(dtype) != "c":
        return ops.convert(ops.reshape(parts, shape), dtype)
    pairs = ops.reshape(parts, (*shape, 2))
    return ops.complex(ops.index_axis(pairs, 0, len(shape)), ops.index_axis(pairs, 1, len(shape)))


def copy(a: ArrayLike, order: str | None = None) -> Array:
    """Returns an equal array with memory of its own, which survives if `a` is donated."""
    return array(as_array(a, "copy"), order=order)
