"""Sampling an array between its elements."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, widened
from mini_jax._staged.fused import fused
from mini_jax.numpy._conversion import asarray
from mini_jax.numpy._logic import isfinite

__all__ = ["map_coordinates"]


def _folded(index: Array, period: int, turn: int) -> Array:
    index = index % period
    return ops.min(index, turn - index)


# For each mode, the position along an axis of some size that any index stands for.
_INSIDE: dict[str, Callable[[Array, int], Array]] = {
    "constant": lambda index, size: ops.clamp(0, index, size - 1),
    "nearest": lambda index, size: ops.clamp(0, index, size - 1),
    "wrap": lambda index, size: index % size,
    "mirror": lambda index, size: _folded(index, max(2 * size - 2, 1), 2 * size - 2),
    "reflect": lambda index, size: _folded(index, 2 * size, 2 * size - 1),
}


def _neighbours(coordinate: Array, order: int) -> list[tuple[Array, Array | None]]:
    """Returns the indices that contribute along one axis, each with its weight if there are two."""
    index = dtypes.default("i")
    if coordinate.aval.kind != "f":
        return [(ops.convert(coordinate, index), None)]
    if order == 0:
        return [(ops.convert(ops.round_away(coordinate), index), None)]
    below = ops.floor(coordinate := widened(coordinate))
    first, fraction = ops.convert(below, index), coordinate - below
    return [(first, 1 - fraction), (ops.min(first, dtypes.extreme(index, True) - 1) + 1, fraction)]


def _weighted(term: Array, weight: Array) -> Array:
    """A weight of zero leaves out NaN and infinity. A finite term stays, for the derivative in the weight."""
    return ops.mul(ops.select(ops.or_(ops.ne(weight, 0), isfinite(term)), term, 0), weight)


@fused("order", "mode")
def _sample(x: Array, cval: Array, order: int, mode: str, *coordinates: Array) -> Array:
    floats = [dtypes.to_inexact(a.dtype) for a in (x, *coordinates) if a is x or a.aval.kind == "f"]
    wide = max(map(dtypes.to_complex, floats), key=dtypes.bits)
    wide, terms = wide if x.aval.kind == "c" else dtypes.to_real(wide), []
    for corner in itertools.product(*[_neighbours(coordinate, order) for coordinate in coordinates]):
        inside = [_INSIDE[mode](index, size) for (index, _), size in zip(corner, x.shape)]
        term = x.at[tuple(inside)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        if mode == "constant" and corner:
            valid = functools.reduce(ops.and_, [ops.eq(index, kept) for (index, _), kept in zip(corner, inside)])
            term = ops.select(valid, term, ops.convert(cval, x.dtype))
        for _, weight in corner:
            term = term if weight is None else _weighted(ops.convert(term, wide), ops.convert(weight, wide))
        terms.append(term)
    total = functools.reduce(ops.add, terms)
    for coordinate in coordinates if order == 0 and x.aval.kind in dtypes.INEXACT else ():
        total = ops.select(coordinate == coordinate, total, math.nan)
    rounds = x.aval.kind in dtypes.BITS and total.aval.kind == "f"
    return ops.convert(ops.round_away(total) if rounds else total, x.dtype)


def map_coordinates(
    input: ArrayLike, coordinates: Sequence[ArrayLike], order: int, mode: str = "constant", cval: ArrayLike = 0.0
) -> Array:
    """Returns `input` at fractional positions, given by one array for each axis: nearest (order 0) or linear (1).

    `mode` says what lies outside: "nearest", "mirror" and "reflect" as in SciPy, and "constant" and "wrap" as its
    "grid-constant" and "grid-wrap".
    """
    x, positions = asarray(input), [asarray(coordinate) for coordinate in coordinates]
    if len(positions) != x.ndim:
        raise ValueError(f"map_coordinates needs coordinates for each axis of {x.aval}, but got {len(positions)}.")
    if order not in (0, 1):
        raise NotImplementedError(f"map_coordinates interpolates with order 0 or 1, not {order}.")
    if mode not in _INSIDE:
        raise NotImplementedError(f"map_coordinates has no mode {mode!r}. Its modes are {', '.join(_INSIDE)}.")
    if not x.size:
        raise ValueError(f"map_coordinates: {x.aval} has no elements to sample.")
    return _sample(x, as_array(cval, "map_coordinates", 4), order, mode, *positions)
