"""Sorting by one or several keys, and picking the largest elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op
from mini_jax._core.propagation import Correspondence, Types
from mini_jax._core.types import ShapedArray, reaches, replaced, without
from mini_jax._core.zeros import is_nonzero, zero_for
from mini_jax._ops.families import Dims, all_to_front, batch_at, batch_size, past
from mini_jax._ops.windows import GatherDimensionNumbers

__all__ = ["argsort", "order_reversed", "precedes", "sort", "sort_p", "take_along", "take_sorted", "top_k", "top_k_p"]


def take_along(x: Array, positions: Array, axis: int) -> Array:
    """NumPy's `take_along_axis`, for positions that are in bounds and match `x` along every other axis."""
    if positions.size == 0:
        return ops.zeros(x.aval.update(positions.shape))
    others = without(range(x.ndim), [axis])
    numbers = GatherDimensionNumbers((), (axis,), (axis,), others, others)
    return ops.gather(x, ops.expand_dims(positions, [x.ndim]), numbers, (1,) * x.ndim)


def real_keys(keys: Sequence[Array]) -> list[Array]:
    return [part for x in keys for part in ((ops.real(x), ops.imag(x)) if x.aval.kind == "c" else (x,))]


def precedes(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Returns where the keys `left` sort strictly before the keys `right`: NaN is last, and the two zeros are equal."""
    result = None
    for x, y in reversed(list(zip(real_keys(left), real_keys(right)))):
        before, after = (
            ops.and_(ops.eq(a, a), ops.not_(ops.ge(a, b))) if a.aval.kind == "f" else ops.lt(a, b)
            for a, b in ((x, y), (y, x))
        )
        result = before if result is None else ops.or_(before, ops.and_(ops.not_(after), result))
    assert result is not None
    return result


def order_reversed(x: Array) -> Array:
    """Maps values to others that sort the opposite way, and back again. Negation would overflow in integers."""
    return ops.not_(x) if x.aval.kind in dtypes.BITS else ops.neg(x)


class _Sort(Op):
    multiple_results = True

    def infer(self, *operands: ShapedArray, dimension: int, is_stable: bool, num_keys: int) -> list[ShapedArray]:
        for x in operands:
            self.require(dtypes.ANY, x)
            if x.shape != operands[0].shape:
                raise TypeError(f"sort: {operands[0]} and {x} cannot be sorted together, as their shapes differ.")
        if not 1 <= num_keys <= len(operands):
            raise ValueError(f"sort: {num_keys} of {len(operands)} arrays cannot be keys.")
        if not 0 <= dimension < operands[0].ndim:
            raise ValueError(f"sort: axis {dimension} does not exist in {operands[0]}.")
        return list(operands)

    def legalize(self, out: Any, *operands: Array, dimension: int, is_stable: bool, num_keys: int) -> list[Array]:
        def comparator(*pairs: Array) -> Array:
            return precedes(pairs[: 2 * num_keys : 2], pairs[1 : 2 * num_keys : 2])

        region = ops.scalar_region(comparator, *[x.dtype for x in operands for _ in range(2)])
        ties_differ = len(out) > 1 or out[0].kind in dtypes.INEXACT
        return ops.stablehlo("sort", operands, out, region, dimension=dimension, is_stable=is_stable and ties_differ)

    def host(self, *operands: np.ndarray, dimension: int, is_stable: bool, num_keys: int) -> list[np.ndarray]:
        if len(operands) == 1 and operands[0].dtype.kind != "c":
            return [np.sort(operands[0], dimension, kind="stable" if operands[0].dtype.kind == "f" else None)]
        keys = [part for x in operands[:num_keys] for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
        order = np.lexsort(keys[::-1], dimension)
        return [np.take_along_axis(x, order, dimension) for x in operands]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, dimension: int, **params: Any) -> tuple[Any, Any]:
        shape = primals[0].shape
        positions = ops.iota(ops.index_dtype(shape[dimension]), shape, dimension)
        *outs, order = self.bind(*primals, positions, dimension=dimension, **params)
        return outs, [take_along(t, order, dimension) if is_nonzero(t) else t for t in tangents]

    def batch(self, args: Sequence[Any], dims: Dims, *, dimension: int, **params: Any) -> tuple[Any, Any]:
        size, target = batch_size(args, dims), next(dim for dim in dims if dim is not None)
        aligned = [batch_at(x, dim, size, target) for x, dim in zip(args, dims)]
        return self.bind(*aligned, dimension=past(dimension, target), **params), [target] * len(args)


class _TopK(Op):
    """XLA orders floats here by their bits: -0 is below 0, and a NaN is beyond the infinity of its sign."""

    multiple_results = True

    def infer(self, x: ShapedArray, *, k: int, axis: int) -> list[ShapedArray]:
        if x.kind == "c":
            raise ValueError(f"top_k: complex numbers have no order; pass the real part or the magnitude of {x}.")
        self.require(dtypes.ANY, x)
        if not (0 <= axis < x.ndim and 0 <= k <= x.shape[axis]) or reaches(x.shape[axis], 2**31 + 1):
            raise ValueError(f"top_k: {k} elements cannot be taken from axis {axis} of {x}, with int32 positions.")
        shape = replaced(x.shape, axis, k)
        return [x.update(shape), ShapedArray(shape, dtypes.int32)]

    def legalize(self, out: list[ShapedArray], x: Array, *, k: int, axis: int) -> list[Array]:
        if out[0].size == 0:
            return list(map(ops.zeros, out))
        if axis == x.ndim - 1:
            return ops.stablehlo("chlo.top_k", [x], out, k=k)
        return [ops.moveaxis(y, -1, axis) for y in top_k(ops.moveaxis(x, axis, -1), k)]

    def host(self, x: np.ndarray, *, k: int, axis: int) -> list[np.ndarray]:
        key = x
        if x.dtype.kind == "f":
            bits = x.view(f"i{x.itemsize}")
            key = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
        order = np.argsort(~key, axis, kind="stable").take(np.arange(k), axis)
        return [np.take_along_axis(x, order, axis), order]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, k: int, axis: int) -> tuple[Any, Any]:
        values, order = top_k(primals[0], k, axis)
        return [values, order], [take_along(tangents[0], order, axis), zero_for(order)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, k: int, axis: int) -> tuple[Any, Any]:
        return top_k(ops.moveaxis(args[0], dims[0], 0), k, axis + 1), [0, 0]


class RowQueries(Op):
    """Answers queries about rows, with a result for each. Both lie along the last axis of their operands."""

    def check_shapes(self, rows: ShapedArray, queries: ShapedArray) -> None:
        if not (rows.ndim and queries.ndim) or rows.shape[:-1] != queries.shape[:-1]:
            raise TypeError(f"{self.name}: {rows} and {queries} may differ only along their last axis.")

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return range(avals[position].ndim - (position == 0))

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, int]:
        if dims[0] is not None:
            return self.bind(*all_to_front(args, dims), **params), 0
        queries = ops.moveaxis(args[1], dims[1], -2)  # More queries for the same rows, which are not copied.
        longer = ops.reshape(queries, (*queries.shape[:-2], queries.shape[-2] * queries.shape[-1]))
        return ops.reshape(self.bind(args[0], longer, **params), queries.shape), queries.ndim - 2


class _TakeSorted(RowQueries):
    """A few elements can be found without sorting the rest. A zero among them may have either sign."""

    def infer(self, rows: ShapedArray, places: ShapedArray) -> ShapedArray:
        self.require(dtypes.BOOL + dtypes.REAL, rows)
        self.require(dtypes.INTEGER, places)
        self.check_shapes(rows, places)
        return rows.update(places.shape)

    def legalize(self, out: ShapedArray, rows: Array, places: Array) -> Array:
        return take_along(sort([rows], rows.ndim - 1)[0], places, rows.ndim - 1)

    def host(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return np.take_along_axis(np.sort(rows), places, -1)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        (rows, places), last = primals, primals[0].ndim - 1
        sources = take_along(argsort([rows], last, ops.index_dtype(rows.shape[last])), places, last)
        return take_along(rows, sources, last), take_along(tangents[0], sources, last)


sort_p, top_k_p, take_sorted_p = _Sort("sort"), _TopK("top_k"), _TakeSorted("take_sorted")


def take_sorted(rows: Array, places: Array) -> Array:
    """Returns the elements that would be at these places, which are in bounds, if the last axis were sorted."""
    return take_sorted_p.bind(rows, places)


def sort(operands: Sequence[Array], axis: int, num_keys: int = 1, is_stable: bool = True) -> list[Array]:
    """Sorts arrays of one shape along a non-negative axis, by the first `num_keys` of them, as `precedes` orders."""
    return sort_p.bind(*operands, dimension=axis, is_stable=is_stable, num_keys=num_keys)


def argsort(keys: Sequence[Array], axis: int, dtype: Any, is_stable: bool = True) -> Array:
    """Returns the positions that sort the keys, of which the first matters most."""
    keys = [ops.stop_gradient(key) if key.aval.kind in dtypes.INEXACT else key for key in keys]
    return sort([*keys, ops.iota(dtype, keys[0].shape, axis)], axis, len(keys), is_stable)[-1]


def top_k(x: Array, k: int, axis: int | None = None) -> list[Array]:
    """Returns the `k` largest elements along a non-negative axis, by default the last, and their int32 positions."""
    return top_k_p.bind(x, k=k, axis=x.ndim - 1 if axis is None else axis)
