"""Evenly spaced values."""

import math
import operator
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array, from_numpy
from mini_jax._core.tracing import concrete
from mini_jax._core.types import (
    broadcast_shapes,
    canonicalize_axis,
    canonicalize_shape,
    inserted,
    is_padded,
    is_static,
    max_dim,
    replaced,
)
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_arrays
from mini_jax._staged.fused import fused
from mini_jax.numpy._creation import destination

__all__ = ["arange", "geomspace", "linspace", "logspace"]


def _known_real(value: Any) -> Any:
    if not is_static(value):
        return value
    if type(value) not in (int, float):
        value = concrete(value, "arange needs its bounds and step, as they decide the length; try start + arange(n).")
        if np.ndim(value) or np.iscomplexobj(value):
            raise ValueError(f"arange takes real scalars, not {value!r:.60}.")
        value = np.asarray(value).item()
    if not math.isfinite(value):
        raise ValueError(f"arange takes finite numbers, not {value}.")
    return value


def arange(
    start: Any,
    stop: Any = None,
    step: Any = None,
    dtype: DTypeLike | None = None,
    *,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """Returns `start, start + step, ...` short of `stop`; or, given one bound, the numbers from 0 short of it.

    The arguments must be known while tracing. Floats are worked out in 64 bits, and then rounded.
    """
    given = [x for x in (start, stop, step) if x is not None]
    start, stop = (0, _known_real(start)) if stop is None else (_known_real(start), _known_real(stop))
    step = 1 if step is None else _known_real(step)
    if step == 0:
        raise ZeroDivisionError("arange: the step cannot be zero.")
    if dtype is not None:
        dtype = dtypes.requested(dtype, "arange")
    else:
        dtype = dtypes.default("i") if all(type(x) is int for x in given) else dtypes.result_type(*given)
    if not is_static(start, stop, step):
        if any(type(x) is float for x in (start, stop, step)):
            raise ValueError(f"arange takes only integers beside a symbolic size, not {start}, {stop} and {step}.")
        shape = canonicalize_shape(max_dim(-((start - stop) // step), 0), "arange")
        result = ops.convert(ops.add(ops.mul(ops.iota(ops.accumulator(dtype), shape), step), start), dtype)
    elif start == 0 and step == 1:
        result = ops.iota(dtype, (max(0, math.ceil(stop)),))
    elif dtypes.kind(dtype) in dtypes.INTEGER and type(start) is type(stop) is type(step) is int:
        result = _progression(start, step, len(range(start, stop, step)), dtype)
    elif dtypes.kind(dtype) in dtypes.INEXACT:
        # NumPy would take the step from the first two values, once they are rounded, and so drift.
        result = from_numpy(start + step * np.arange(max(0, math.ceil((stop - start) / step)), dtype=float), dtype)
    else:
        result = from_numpy(np.arange(start, stop, step, dtype=dtype), dtype)
    return ops.place(result, destination(device, out_sharding, "arange"), "arange")


def _progression(start: int, step: int, count: int, dtype: Any) -> Array:
    counter = ops.iota(dtype, (count,))
    if not count:
        return counter
    # Each factor may wrap around in the dtype, and the sum is right all the same.
    first, stride = (ops.scalar(np.array(n % 2**64, np.uint64).astype(dtype), dtype) for n in (start, step))
    return ops.add(counter if step == 1 else ops.mul(counter, stride), first)


def _count(num: Any, caller: str) -> int:
    if is_static(num):
        num = operator.index(concrete(num, f"{caller} needs num, as it decides the length."))
    if num < 0:
        raise ValueError(f"{caller}: num cannot be negative, but is {num}.")
    return num


def _in_working_dtype(caller: str, dtype: Any, *values: Any) -> tuple[Any, list[Array]]:
    """Returns the result's dtype, and the values in the inexact one in which it is computed."""
    arrays = as_arrays(caller, *values)
    dtype = dtypes.to_inexact(dtypes.result_type(*arrays[:2])) if dtype is None else dtype
    return dtype, [ops.convert(x, ops.accumulator(dtypes.to_inexact(dtype))) for x in arrays]


def _optional_dtype(dtype: Any, caller: str) -> Any:
    return None if dtype is None else dtypes.requested(dtype, caller)


def _between(first: Array, last: Array, counter: Array, steps: Any) -> Array:
    """Returns the weighted means of the ends. Between round numbers only the last division rounds."""
    scale = 2.0 ** -steps.bit_length() if is_static(steps) else 1  # Exact, and keeps the sum from overflowing.
    weight = ops.convert(ops.mul(counter, scale), first.dtype)
    # Without the barrier, XLA would multiply by the rounded reciprocal.
    (total,) = ops.optimization_barrier([ops.scalar(steps * scale, first.dtype)])
    values = ops.div(ops.add(ops.mul(first, ops.sub(total, weight)), ops.mul(last, weight)), total)
    return ops.select(ops.eq(counter, 0), first, values)


@fused("num", "endpoint", "retstep", "dtype", "axis")
def _linspace(start: Any, stop: Any, num: int, endpoint: bool, retstep: bool, dtype: Any, axis: int) -> Any:
    dtype, (start, stop) = _in_working_dtype("linspace", dtype, start, stop)
    shape, steps = broadcast_shapes([start.shape, stop.shape], "linspace"), num - bool(endpoint)
    axis = canonicalize_axis(axis, len(shape) + 1, "linspace")
    first, last = (ops.expand_dims(ops.broadcast_to(x, shape), [axis]) for x in (start, stop))
    if has_steps := not is_static(steps) or steps > 0:
        counter = ops.iota(dtypes.to_real(start.dtype), replaced((1,) * first.ndim, axis, steps), axis)
        values = _between(first, last, counter, steps)
        if dtypes.kind(dtype) in dtypes.INTEGER:
            # A whole number must not be floored to the one below for a rounding error, so cross-multiply to check.
            nearest = ops.round_even(values)
            short = ops.lt(ops.mul(ops.sub(last, first), counter), ops.mul(ops.sub(nearest, first), steps))
            values = ops.select(short, ops.sub(nearest, 1), nearest)
        values = ops.concatenate([values, last], axis) if endpoint else values
        if not is_static(steps):  # A single value is the start.
            values = ops.select(ops.eq(ops.scalar(steps, dtypes.int32), 0), first, values)
    else:
        values = ops.broadcast_to(first, inserted(shape, axis, num))
    values = ops.convert(ops.floor(values) if dtypes.kind(dtype) in dtypes.INTEGER else values, dtype)
    if not retstep:
        return values
    step = ops.div(ops.sub(stop, start), steps) if has_steps else ops.scalar(np.nan, start.dtype)
    return values, ops.convert(step, dtypes.to_inexact(dtype))


def _is_whole(x: Any) -> bool:
    return isinstance(x, int | np.integer) or (isinstance(x, float) and x.is_integer())


def _whole_steps(start: int, stop: int, num: int, steps: int, dtype: Any) -> Array:
    """Returns evenly spaced values rounded down, in integers, as floats may be too far apart to hold them."""
    stride, rest = divmod(stop - start, steps)
    carried = np.arange(num, dtype=np.int64) * rest // steps
    return ops.add(_progression(start, stride, num, dtype), from_numpy(carried.astype(dtype), dtype))


def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    """Returns `num` evenly spaced values from `start` to `stop` along a new axis, and with `retstep` their spacing."""
    num, dtype = _count(num, "linspace"), _optional_dtype(dtype, "linspace")
    result = _linspace(start, stop, num, endpoint, retstep, dtype, axis)
    values = result[0] if retstep else result
    is_exact = values.aval.kind in dtypes.INTEGER and (is_static(num) or is_padded(num))
    if is_exact and num > 1 and all(map(_is_whole, (start, stop))):
        values = _whole_steps(int(start), int(stop), int(num), num - bool(endpoint), dtype)  # type: ignore[arg-type]
    values = ops.place(values, device, "linspace")
    return (values, result[1]) if retstep else values


@fused("num", "endpoint", "dtype", "axis")
def _logspace(start: Any, stop: Any, base: Any, num: int, endpoint: bool, dtype: Any, axis: int) -> Array:
    dtype, (start, stop, base) = _in_working_dtype("logspace", dtype, start, stop, base)
    start = ops.broadcast_to(start, broadcast_shapes([start.shape, base.shape], "logspace"))
    powers = ops.pow(base, _linspace(start, stop, num, endpoint, False, None, 0))
    return ops.convert(ops.moveaxis(powers, 0, canonicalize_axis(axis, powers.ndim, "logspace")), dtype)


def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: ArrayLike = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Array:
    """Returns `base ** linspace(start, stop, num)`."""
    values = _logspace(start, stop, base, _count(num, "logspace"), endpoint, _optional_dtype(dtype, "logspace"), axis)
    return ops.place(values, device, "logspace")


@fused("num", "endpoint", "dtype", "axis")
def _geomspace(start: Any, stop: Any, num: int, endpoint: bool, dtype: Any, axis: int) -> Array:
    dtype, (start, stop) = _in_working_dtype("geomspace", dtype, start, stop)
    sign = ops.sign(start)
    low, high = (ops.div(ops.log(ops.div(x, sign)), math.log(10)) for x in (start, stop))
    values = ops.mul(sign, _logspace(low, high, 10, num, endpoint, None, 0))
    if dtypes.kind(dtype) in dtypes.INTEGER:  # What is whole but for rounding must not be truncated.
        nearest, slack = ops.round_even(values), 32 * float(dtypes.finfo(values.dtype).eps)
        values = ops.select(ops.le(ops.abs(ops.sub(values, nearest)), ops.mul(ops.abs(values), slack)), nearest, values)
    position = ops.iota(dtypes.int32, values.shape)
    if endpoint:
        values = ops.select(ops.eq(position, num - 1), stop, values)
    values = ops.select(ops.eq(position, 0), start, values)
    return ops.convert(ops.moveaxis(values, 0, canonicalize_axis(axis, values.ndim, "geomspace")), dtype)


def geomspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Array:
    """Returns `num` values from exactly `start` to exactly `stop`, each a fixed multiple of the one before."""
    values = _geomspace(start, stop, _count(num, "geomspace"), endpoint, _optional_dtype(dtype, "geomspace"), axis)
    return ops.place(values, device, "geomspace")
