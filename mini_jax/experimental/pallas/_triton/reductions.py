"""Reductions and running folds."""

import functools
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend.syntax import declared
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, without
from mini_jax.experimental.pallas._triton.rules import apply, rule, traced
from mini_jax.experimental.pallas._triton.shapes import convert, filled, flip
from mini_jax.experimental.pallas._triton.writer import Value, Writer


def _widened(w: Writer, x: Value) -> Value:
    """Threads exchange 32-bit words, and a sum in fewer bits would round at every term."""
    kind = x.aval.kind
    return x if x.dtype.itemsize >= 4 else convert(w, x, dtypes.float32 if kind == "f" else dtypes.int32)


def _fold(w: Writer, name: str, options: str, combine: Any, x: Value, out: ShapedArray) -> Value:
    (result,) = w.results(f'"tt.{name}"({x.name}) <{{{options}}}> ({{', [out])
    with w.region(f"}}) : ({x.type}) -> {result.type}", isolated=True):
        pair = [w.fresh(x.aval.update(())) for _ in range(2)]
        w.line(f"^bb0({declared(pair)}):")
        total = apply(w, combine, *pair)
        w.line(f"tt.{name}.return {total.name} : {total.type}")
    return result


@rule(ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_peak, ops.reduce_min)
@rule(ops.reduce_and, ops.reduce_or, ops.reduce_xor)
def _reduce(w: Writer, primitive: Any, out: ShapedArray, x: Value, *, axes: tuple) -> Value:
    x = _widened(w, filled(w, x, axes, primitive.identity(x.dtype)))
    for axis in sorted(axes, reverse=True):
        x = _fold(w, "reduce", f"axis = {axis} : i32", primitive.combine, x, x.aval.update(without(x.shape, [axis])))
    return convert(w, x, out.dtype)


def _first_extreme(extreme: Any, axis: int, x: Array) -> Array:
    best = ops.expand_dims(extreme(x, [axis]), [axis])
    wins = ops.or_(ops.eq(x, best), ops.ne(x, x))
    return ops.reduce_min(ops.select(wins, ops.iota(dtypes.int32, x.shape, axis), x.shape[axis]), [axis])


@rule(ops.argmax, ops.argmin)
def _position(w: Writer, primitive: Any, out: Any, x: Value, *, axes: tuple[int], index_dtype: Any) -> Value:
    find = functools.partial(_first_extreme, ops.reduce_max if primitive.largest else ops.reduce_min, axes[0])
    return convert(w, traced(w, find, x), index_dtype)


@rule(ops.cumsum, ops.cumprod, ops.cummax, ops.cummin, ops.cumlogsumexp)
def _cumulative(w: Writer, primitive: Any, out: ShapedArray, x: Value, *, axis: int, reverse: bool) -> Value:
    if x.shape[axis] == 1:
        return x
    x = _widened(w, flip(w, x, axis) if reverse else x)  # Spare lanes come last, so they change no other.
    w.demand("exchange", x)
    x = _fold(w, "scan", f"axis = {axis} : i32, reverse = false", primitive.combine, x, x.aval)
    return convert(w, flip(w, x, axis) if reverse else x, out.dtype)
