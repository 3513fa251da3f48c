"""Padding the operations that combine the elements along an axis. The padding is made to count for nothing."""

import math
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import JaxprEqn
from mini_jax._core.types import max_dim, replaced
from mini_jax._ops import searching, sorting
from mini_jax._ops.fft import fft_p
from mini_jax._ops.sizes.rooms import resized
from mini_jax._passes.padding.interpreter import Padded, Padding, over_batch, rule

rule(fft_p)(over_batch(lambda eqn: [len(eqn.params["fft_lengths"])]))


def identity_of(primitive: Any, dtype: Any) -> Array | None:
    """Returns the scalar that a reduction ignores, or None for zero."""
    value = np.array(primitive.identity(dtype)).astype(dtype)
    return ops.scalar(value, dtype, True) if value else None


@rule(ops.Reduction, ops.Cumulative)
def _fold(padding: Padding, eqn: JaxprEqn, x: Padded) -> Array:
    axes = eqn.params["axes"] if "axes" in eqn.params else [eqn.params["axis"]]
    return eqn.primitive.bind(padding.masked(x, axes, identity_of(eqn.primitive, x.array.dtype)), **eqn.params)


@rule(ops.argmax, ops.argmin)
def _position_of_extreme(padding: Padding, eqn: JaxprEqn, x: Padded) -> Array:
    worst = dtypes.extreme(x.array.dtype, eqn.primitive is ops.argmin)  # Of equals, the first wins.
    return eqn.primitive.bind(padding.masked(x, eqn.params["axes"], worst), **eqn.params)


@rule(ops.dot_general_p)
def _product(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> Array:
    return eqn.primitive.bind(*map(padding.masked, operands, eqn.params["dimension_numbers"][0]), **eqn.params)


def _sorting_last(padding: Padding, x: Padded, axis: int) -> Array:
    dtype = x.array.dtype
    last = {"f": math.nan, "c": complex(math.nan, math.nan)}.get(x.array.aval.kind) or dtypes.extreme(dtype, True)
    return padding.masked(x, [axis], last)


@rule(ops.sort_p)
def _sort(padding: Padding, eqn: JaxprEqn, *operands: Padded) -> list[Array]:
    axis, count = eqn.params["dimension"], eqn.params["num_keys"]
    arrays = [_sorting_last(padding, x, axis) if i < count else x.array for i, x in enumerate(operands)]
    return ops.sort(arrays, axis, count, eqn.params["is_stable"] or padding.varies(operands[0].shape[axis]))


@rule(sorting.take_sorted_p)
def _take_sorted(padding: Padding, eqn: JaxprEqn, rows: Padded, places: Padded) -> Array:
    return ops.take_sorted(_sorting_last(padding, rows, len(rows.shape) - 1), padding.masked(places))


@rule(searching._SearchSorted)
def _search(padding: Padding, eqn: JaxprEqn, rows: Padded, queries: Padded) -> Array:
    found = eqn.primitive.bind(_sorting_last(padding, rows, len(rows.shape) - 1), queries.array, **eqn.params)
    return ops.min(found, ops.convert(padding.value(rows.shape[-1]), found.dtype))


@rule(ops.top_k_p)
def _top_k(padding: Padding, eqn: JaxprEqn, x: Padded) -> list[Array]:
    axis, count, dtype = eqn.params["axis"], padding.room(eqn.params["k"]), x.array.dtype
    is_float = x.array.aval.kind == "f"  # Floats are ordered by their bits, and all ones come last.
    least = np.frombuffer(b"\xff" * dtype.itemsize, dtype)[0] if is_float else dtypes.extreme(dtype, False)
    array = resized(x.array, replaced(x.array.shape, axis, max_dim(x.array.shape[axis], count)))
    inside = ops.lt(padding.positions(array.shape, axis), padding.value(x.shape[axis]))
    return ops.top_k(ops.select(inside, array, ops.scalar(least, dtype, True)), count, axis)
