"""Sorting by one or several keys, and picking the largest elements."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op, is_exotic
from mini_jax._core.types import ShapedArray, reaches, replaced, without
from mini_jax._core.zeros import is_nonzero, zero_for
from mini_jax._ops.families import Dims, batch_at, batch_size, past
from mini_jax._ops.windows import GatherDimensionNumbers

__all__ = ["argsort", "order_reversed", "precedes", "sort", "sort_p", "take_along", "top_k", "top_k_p"]

# XLA's CPU sort is several times faster on a single integer operand than on anything that needs its comparator called.
# So arrays of at least this many elements are sorted as integers, if that takes no more passes than given here.
_SMALLEST_AS_INTEGERS, _MOST_PASSES = 2048, 3
_UINT64 = np.dtype("uint64")


def take_along(x: Array, positions: Array, axis: int) -> Array:
    """NumPy's `take_along_axis`, for positions that are in bounds and match `x` along every other axis."""
    if positions.size == 0:
        return ops.zeros(x.aval.update(positions.shape))
    others = without(range(x.ndim), [axis])
    numbers = GatherDimensionNumbers((), (axis,), (axis,), others, others)
    return ops.gather(x, ops.expand_dims(positions, [x.ndim]), numbers, (1,) * x.ndim)


def _real_keys(keys: Sequence[Array]) -> list[Array]:
    return [part for x in keys for part in ((ops.real(x), ops.imag(x)) if x.aval.kind == "c" else (x,))]


def precedes(left: Sequence[Array], right: Sequence[Array]) -> Array:
    """Returns where the keys `left` sort strictly before the keys `right`: NaN is last, and the two zeros are equal."""
    result = None
    for x, y in reversed(list(zip(_real_keys(left), _real_keys(right)))):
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


def _rank(x: Array) -> Array:
    """Returns unsigned integers as wide as the real numbers `x`, which sort and tie as they do."""
    width = dtypes.bits(x.dtype)
    unsigned = dtypes.integer(width, False)
    if x.aval.kind in "bu":
        return ops.convert(x, unsigned)
    bits, middle = ops.bitcast(x, unsigned), ops.scalar(1 << (width - 1), unsigned)
    if x.aval.kind == "i":
        return ops.xor(bits, middle)
    is_negative = ops.and_(ops.ge(bits, middle), ops.eq(x, x))
    magnitude = ops.select(ops.eq(x, x), ops.and_(bits, ops.not_(middle)), ops.not_(middle))
    return ops.select(is_negative, ops.sub(middle, magnitude), ops.add(middle, magnitude))


def _float_of_rank(rank: Array, dtype: Any) -> Array:
    middle = ops.scalar(1 << (dtypes.bits(dtype) - 1), rank.dtype)
    return ops.bitcast(ops.select(ops.ge(rank, middle), ops.sub(rank, middle), ops.neg(rank)), dtype)


def _has_negative_zero(x: Array) -> Array:
    width = dtypes.bits(x.dtype)
    return ops.reduce_or(ops.eq(ops.bitcast(x, dtypes.integer(width, True)), -(1 << (width - 1))), range(x.ndim))


def _sort_by_digits(*operands: Array, dimension: int, num_keys: int) -> list[Array]:
    """A radix sort on 32-bit digits. Each pass sorts one integer that holds a digit above its element's position."""
    digits: list[Array] = []
    for rank in map(_rank, _real_keys(operands[:num_keys])):
        wide = ops.convert(rank, _UINT64)
        digits += [ops.shift_right_logical(wide, 32), wide] if rank.dtype == _UINT64 else [wide]
    order, positions = None, ops.iota(_UINT64, operands[0].shape, dimension)
    for digit in reversed(digits):
        digit = digit if order is None else take_along(digit, order, dimension)
        (packed,) = sort([ops.or_(ops.shift_left(digit, 32), positions)], dimension, is_stable=False)
        moves = ops.convert(ops.and_(packed, (1 << 31) - 1), dtypes.int32)
        order = moves if order is None else take_along(order, moves, dimension)
    assert order is not None
    return [take_along(x, order, dimension) for x in operands]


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

    def lower(self, emit: Any, out: Any, *operands: Any, dimension: int, is_stable: bool, num_keys: int) -> Any:
        first, keys = out[0], out[:num_keys]
        is_alone = len(out) == 1 and first.kind != "c"
        is_plain = is_alone and first.kind != "f"

        def compared() -> list[Any]:
            scalars = [ShapedArray((), aval.dtype) for aval in out for _ in range(2)]
            region = emit.region(lambda *xs: precedes(xs[: 2 * num_keys : 2], xs[1 : 2 * num_keys : 2]), scalars)
            attributes = f"dimension = {dimension} : i64, is_stable = {str(is_stable and not is_plain).lower()}"
            return emit.op("stablehlo.sort", operands, out, attributes, [region])

        def by_digits() -> list[Any]:
            return emit.apply(functools.partial(_sort_by_digits, dimension=dimension, num_keys=num_keys), *operands)

        def by_rank() -> list[Any]:
            return emit.apply(lambda x: [_float_of_rank(sort([_rank(x)], dimension)[0], x.dtype)], *operands)

        passes = sum(2 if key.dtype == dtypes.complex64 else -(-dtypes.bits(key.dtype) // 32) for key in keys)
        suits = reaches(first.size, _SMALLEST_AS_INTEGERS) and first.shape[dimension] < 2**31 and passes <= _MOST_PASSES
        if emit.platform != "cpu" or is_plain or not suits or any(map(is_exotic, keys)):
            return compared()
        if not is_alone:
            return by_digits()
        # A rank tells every float but the sign of a zero. Only where there is a -0 must the positions be tracked.
        branches = [emit.block([], by_digits), emit.block([], by_rank)]
        return emit.op("stablehlo.if", [emit.apply(_has_negative_zero, *operands)], out, regions=branches)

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

    def lower(self, emit: Any, out: list[ShapedArray], x: Any, *, k: int, axis: int) -> Any:
        if out[0].size == 0:
            return emit.apply(lambda: list(map(ops.zeros, out)))
        if axis == x.aval.ndim - 1:
            return emit.op("chlo.top_k", [x], out, f"k = {k} : i64")
        return emit.apply(lambda x: [ops.moveaxis(y, -1, axis) for y in top_k(ops.moveaxis(x, axis, -1), k)], x)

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


sort_p, top_k_p = _Sort("sort"), _TopK("top_k")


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
