"""Sampling an array between its elements."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, widened
from mini_jax._staged.fused import fused
from mini_jax.numpy._conversion import asarray
from mini_jax.numpy._logic import isfinite
from mini_jax.scipy.ndimage._boundaries import INSIDE, extended, extension_of
from mini_jax.scipy.ndimage._filters import (
    output_dtype,
    spline_coefficients,
    spline_order,
    spline_weights,
    working_dtype,
)

__all__ = ["map_coordinates"]

_MARGIN = 12  # SciPy extends an array by this much where its spline filter lacks the mode.


def _neighbours(coordinate: Array, order: int, margin: int) -> list[tuple[Array, Array | None]]:
    """Returns the indices that contribute along one axis, each with its weight if there are several."""
    index = dtypes.default("i")
    if coordinate.aval.kind != "f":
        return [(ops.convert(coordinate, index), None)]
    if order == 0:
        return [(ops.convert(ops.round_away(coordinate), index), None)]
    coordinate = widened(coordinate)
    if order == 1:
        first, fraction = ops.convert(below := ops.floor(coordinate), index), coordinate - below
        return [(first, 1 - fraction), (ops.min(first, dtypes.extreme(index, True) - 1) + 1, fraction)]
    # A spline of even order has its knots halfway between the elements.
    knot, shift = (ops.floor(coordinate), 0) if order % 2 else (ops.round_even(coordinate), 0.5)
    limit = dtypes.extreme(index, True) - margin - order
    first = ops.clamp(-limit, ops.convert(knot, index), limit) + (margin - order // 2)
    return [(first + i, weight) for i, weight in enumerate(spline_weights(coordinate - knot + shift, order))]


def _weighted(term: Array, weight: Array) -> Array:
    """A weight of zero leaves out NaN and infinity. A finite term stays, for the derivative in the weight."""
    return ops.mul(ops.select(ops.or_(ops.ne(weight, 0), isfinite(term)), term, 0), weight)


def _interpolated(
    x: Array, cval: Array, order: int, extension: str, coordinates: Sequence[Array], margin: int = 0
) -> Array:
    """Returns the weighted sum of the elements around each point, in floating point if there are weights."""
    wide, terms, times = _wide(x, coordinates), [], _weighted if order == 1 else ops.mul
    for corner in itertools.product(*[_neighbours(coordinate, order, margin) for coordinate in coordinates]):
        inside = [INSIDE[extension](index, size) for (index, _), size in zip(corner, x.shape)]
        term = x.at[tuple(inside)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        if extension == "constant" and corner:
            valid = functools.reduce(ops.and_, [ops.eq(index, kept) for (index, _), kept in zip(corner, inside)])
            term = ops.select(valid, term, ops.convert(cval, x.dtype))
        for _, weight in corner:
            term = term if weight is None else times(ops.convert(term, wide), ops.convert(weight, wide))
        terms.append(term)
    total = functools.reduce(ops.add, terms)
    for coordinate in coordinates if order == 0 and x.aval.kind in dtypes.INEXACT else ():
        total = ops.select(coordinate == coordinate, total, math.nan)
    return total


def _wide(x: Array, coordinates: Sequence[Array]) -> Any:
    return working_dtype(x.dtype, *[coordinate.dtype for coordinate in coordinates if coordinate.aval.kind == "f"])


def _wrapped(at: Array, period: int) -> Array:
    """SciPy's "wrap", in which the first and the last element lie on the same spot."""
    return ops.select(at < 0, period - (-at % period), ops.select(at > period, at % period, at))


def _spline(x: Array, cval: Array, order: int, mode: str, prefilter: bool, coordinates: Sequence[Array]) -> Array:
    x, extension = ops.convert(x, _wide(x, coordinates)), extension_of(mode, "map_coordinates")
    points = [ops.convert(coordinate, dtypes.to_real(x.dtype)) for coordinate in coordinates]
    margin = _MARGIN if prefilter and mode in ("nearest", "grid-constant") else 0
    for axis in range(x.ndim if margin else 0):
        x = extended(x, axis, margin, extension, cval)
    if prefilter:
        x = spline_coefficients(x, order, mode)
    if mode == "wrap":
        points = [_wrapped(at, max(size - 1, 1)) for at, size in zip(points, x.shape)]
    total = _interpolated(x, cval, order, "mirror" if mode in ("constant", "wrap") else extension, points, margin)
    for at, size in zip(points, x.shape) if mode == "constant" else ():
        total = ops.select((at < 0) | (at > size - 1), ops.convert(cval, x.dtype), total)
    return total


@fused("order", "mode", "prefilter", "dtype")
def _sample(x: Array, cval: Array, order: int, mode: str, prefilter: bool, dtype: Any, *coordinates: Array) -> Array:
    if dtypes.kind(dtype) in dtypes.INEXACT and dtype != x.dtype:
        x = ops.convert(x, working_dtype(x.dtype, dtype))
    if order < 2:
        total = _interpolated(x, cval, order, extension_of(mode, "map_coordinates"), coordinates)
    else:
        total = _spline(x, cval, order, mode, prefilter, coordinates)
    rounds = dtypes.kind(dtype) in dtypes.BITS and total.aval.kind == "f"
    return ops.convert(ops.round_away(total) if rounds else total, dtype)


def map_coordinates(
    input: ArrayLike,
    coordinates: Sequence[ArrayLike],
    order: int = 3,
    mode: str = "constant",
    cval: ArrayLike = 0.0,
    prefilter: bool = True,
    *,
    output: DTypeLike | None = None,
) -> Array:
    """Returns `input` at fractional positions, given by one array for each axis, from a spline of order 0 to 5.

    `mode` says what lies outside, as in SciPy; but for orders 0 and 1, as in JAX, "constant" and "wrap" are its
    "grid-constant" and "grid-wrap". Without `prefilter`, `input` holds the coefficients from `spline_filter`.
    `output` is the result's dtype.
    """
    x, positions, caller = asarray(input), [asarray(coordinate) for coordinate in coordinates], "map_coordinates"
    if len(positions) != x.ndim:
        raise ValueError(f"{caller} needs coordinates for each axis of {x.aval}, but got {len(positions)}.")
    order, dtype = spline_order(order, 0, caller), output_dtype(output, x, caller)
    extension_of(mode, caller, NotImplementedError)
    if not x.size:
        raise ValueError(f"{caller}: {x.aval} has no elements to sample.")
    return _sample(x, as_array(cval, caller, 4), order, mode, bool(prefilter), dtype, *positions)
