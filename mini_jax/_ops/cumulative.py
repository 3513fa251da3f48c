"""Running sums, products and extremes along one axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op
from mini_jax._core.types import ShapedArray, is_static, reaches, replaced
from mini_jax._ops import arithmetic, compound
from mini_jax._ops.families import Elementwise, Linear, past
from mini_jax._ops.reductions import accumulator, reduce_max, reduce_min, start_and_region

__all__ = ["Cumulative", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"]

# On a CPU, an axis at least this long is walked by a loop. A shorter one stays a window, which XLA can fuse.
_SHORTEST_LOOP = 32


def counted_loop(emit: Any, count: int, start: Sequence[Any], body: Callable, dtype: Any = dtypes.int64) -> list[Any]:
    """Writes `for i in range(count): state = body(i, *state)`, and returns the last state."""
    carried = [emit.constant(0, dtype), *start]
    types = [value.aval for value in carried]
    test = emit.block(types, lambda i, *state: [emit.apply(lambda i: ops.lt(i, count), i)])
    step = emit.block(types, lambda i, *state: [emit.apply(lambda i: ops.add(i, 1), i), *body(i, *state)])
    return emit.op("stablehlo.while", carried, types, regions=[test, step])[1:]


def _rows_at_once(x: ShapedArray) -> int | None:
    """Returns how many rows to walk along together, if a column of them all would not stay in the cache."""
    if not is_static(*x.shape):
        return None
    rows, length = math.prod(x.shape[:-1]), x.shape[-1]
    collide = length * x.dtype.itemsize % 1024 == 0  # The elements of a column then compete for a few lines.
    block = 4 if collide else max(8, 4096 // length)
    return block if rows > (32 if collide else 2048) else None


class Cumulative(Op):
    """Folds an elementwise operation along an axis, and keeps every partial result."""

    def __init__(self, name: str, combine: Elementwise, ufunc: np.ufunc, identity: Callable[[Any], Any]) -> None:
        super().__init__(name)
        self.combine, self.ufunc, self.identity = combine, ufunc, identity

    def __call__(self, x: Array, axis: int, reverse: bool = False) -> Array:
        return self.bind(x, axis=axis, reverse=reverse)

    def infer(self, x: ShapedArray, *, axis: int, reverse: bool) -> ShapedArray:
        self.require(self.combine.kinds, x)
        if not 0 <= axis < x.ndim:
            raise ValueError(f"{self.name}: axis {axis} does not exist in {x}.")
        return x

    def running_dtype(self, dtype: Any) -> Any:
        """Returns the dtype of a partial result that is updated element by element, and so rounded many times."""
        return {"f": dtypes.float64, "c": dtypes.complex128}.get(dtypes.kind(dtype), dtype)

    def lower(self, emit: Any, out: ShapedArray, x: Any, *, axis: int, reverse: bool) -> Any:
        if out.size == 0 or out.shape[axis] == 1:
            return x
        by_loop = emit.platform == "cpu" and reaches(out.shape[axis], _SHORTEST_LOOP) and dtypes.bits(out.dtype) >= 8
        if by_loop and axis == out.ndim - 1 and not emit.module.partitioned and (block := _rows_at_once(out)):
            return self._in_blocks(emit, x, block, reverse)
        return (self._loop if by_loop else self._window)(emit, x, axis, reverse)

    def _window(self, emit: Any, x: Any, axis: int, reverse: bool) -> Any:
        """A padded window as long as the axis, which XLA's compilers recognise and turn into a tree."""
        wide = emit.convert(x, accumulator(x.aval.dtype))
        rank, size = x.aval.ndim, x.aval.shape[axis]
        padding = replaced([[0, 0]] * rank, axis, [0, size - 1] if reverse else [size - 1, 0])
        attributes = (
            f"window_dimensions = {syntax.array(replaced([1] * rank, axis, size))}, "
            f"padding = dense<{list(padding)}> : tensor<{rank}x2xi64>"
        )
        start, region = start_and_region(emit, self.combine, self.identity, wide.aval.dtype)
        folded = emit.op("stablehlo.reduce_window", [wide, start], wide.aval, attributes, [region])
        return emit.convert(folded, x.aval.dtype)

    def first_state(self, shape: tuple, dtype: Any) -> list[Array]:
        return [ops.full(shape, self.identity(dtype), self.running_dtype(dtype))]

    def step(self, item: Array, total: Array, *more: Array) -> list[Array]:
        """Returns a partial result and the loop's next state."""
        total = self.combine(total, ops.convert(item, total.dtype))
        return [total, total]

    def _loop(self, emit: Any, x: Any, axis: int, reverse: bool) -> Any:
        shape, dtype = x.aval.shape, x.aval.dtype
        size, layer = shape[axis], x.aval.update(replaced(shape, axis, 1))
        blank = emit.broadcast(emit.constant(np.zeros((), dtype)), shape)

        def body(count: Any, result: Any, *state: Any) -> list[Any]:
            position = emit.apply(lambda i: ops.sub(size - 1, i), count) if reverse else count
            corner = replaced([emit.constant(0, dtypes.int64)] * len(shape), axis, position)
            item = emit.op("stablehlo.dynamic_slice", [x, *corner], layer, f"slice_sizes = {syntax.array(layer.shape)}")
            total, *rest = emit.apply(self.step, item, *state)
            result = emit.op("stablehlo.dynamic_update_slice", [result, emit.convert(total, dtype), *corner], x.aval)
            return [result, *rest]

        return counted_loop(emit, size, [blank, *emit.apply(lambda: self.first_state(layer.shape, dtype))], body)[0]

    def _in_blocks(self, emit: Any, x: Any, block: int, reverse: bool) -> Any:
        """Along the last axis, a few rows at a time. The last block may overlap the one before it."""
        flat = x.aval.update((math.prod(x.aval.shape[:-1]), x.aval.shape[-1]))
        rows, part = emit.op("stablehlo.reshape", [x], flat), flat.update((block, flat.shape[1]))

        def body(count: Any, result: Any) -> list[Any]:
            corner = [emit.apply(lambda i: ops.mul(i, block), count), emit.constant(0, dtypes.int64)]
            some = emit.op(
                "stablehlo.dynamic_slice", [rows, *corner], part, f"slice_sizes = {syntax.array(part.shape)}"
            )
            done = self._loop(emit, some, 1, reverse)
            return [emit.op("stablehlo.dynamic_update_slice", [result, done, *corner], flat)]

        blank = emit.broadcast(emit.constant(np.zeros((), flat.dtype)), flat.shape)
        return emit.op("stablehlo.reshape", counted_loop(emit, -(-flat.shape[0] // block), [blank], body), x.aval)

    def accumulate(self, x: np.ndarray, axis: int) -> np.ndarray:
        return self.ufunc.accumulate(x, axis, self.running_dtype(x.dtype))

    def host(self, x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        return np.flip(self.accumulate(np.flip(x, axis), axis), axis) if reverse else self.accumulate(x, axis)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, axis: int, reverse: bool) -> tuple[Any, Any]:
        flipped = [axis] * reverse
        pair = [ops.rev(x, flipped) for x in (*primals, *tangents)]
        return self(primals[0], axis, reverse), ops.rev(self._with_tangent(pair, axis)[1], flipped)

    def _with_tangent(self, pair: Sequence[Array], axis: int) -> Sequence[Array]:
        """Returns the partial results and their tangents by a balanced tree, which needs no division and no loop."""
        size = pair[0].shape[axis]
        if size < 2:
            return pair

        def cut(parts: Sequence[Array], start: int, limit: int, stride: int = 1) -> list[Array]:
            return [ops.slice_axis(x, start, limit, axis, stride) for x in parts]

        def merge(left: Sequence[Array], right: Sequence[Array]) -> Sequence[Array]:
            return self.combine.jvp([left[0], right[0]], [left[1], right[1]])

        def spaced(x: Array, before: int) -> Array:
            after = size - before - max(2 * x.shape[axis] - 1, 0)
            return ops.pad(x, 0, replaced([(0, 0, 0)] * x.ndim, axis, (before, after, 1)))

        odd = self._with_tangent(merge(cut(pair, 0, size - 1, 2), cut(pair, 1, size, 2)), axis)
        later = merge(cut(odd, 0, (size - 1) // 2), cut(pair, 2, size, 2))
        even = [ops.concatenate(parts, axis) for parts in zip(cut(pair, 0, 1), later)]
        return [ops.add(spaced(a, 0), spaced(b, 1)) for a, b in zip(even, odd)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, axis: int, reverse: bool) -> tuple[Any, int]:
        return self(args[0], past(axis, dims[0]), reverse), dims[0]


class _Sum(Linear, Cumulative):
    mask_role = "carries"

    def first_state(self, shape: tuple, dtype: Any) -> list[Array]:
        # Doubles have no wider type, so their loop also carries what rounding has lost.
        return super().first_state(shape, dtype) * (2 if dtype in (dtypes.float64, dtypes.complex128) else 1)

    def step(self, item: Array, total: Array, *more: Array) -> list[Array]:
        if not more:
            return super().step(item, total)
        new = ops.add(total, item)
        added = ops.sub(new, total)
        lost = ops.add(more[0], ops.add(ops.sub(total, ops.sub(new, added)), ops.sub(item, added)))
        return [ops.select(ops.eq(lost, lost), ops.add(new, lost), new), new, lost]

    def transpose(self, cotangent: Any, x: Any, *, axis: int, reverse: bool) -> list[Any]:
        return [self(cotangent, axis, not reverse)]


class _Extreme(Cumulative):
    def running_dtype(self, dtype: Any) -> Any:
        return dtype

    def accumulate(self, x: np.ndarray, axis: int) -> np.ndarray:
        result = super().accumulate(x, axis)
        if x.dtype.kind == "f" and np.count_nonzero(result) < result.size:  # XLA holds that -0 is below 0.
            return np.where(result == 0, np.copysign(result, super().accumulate(np.copysign(1, x), axis)), result)
        return result


class _LogSumExp(Cumulative):
    def infer(self, x: ShapedArray, **params: Any) -> ShapedArray:
        self.require(dtypes.FLOAT, x)
        return super().infer(x, **params)


cumsum = _Sum("cumsum", arithmetic.add, np.add, lambda dtype: 0)
cumprod = Cumulative("cumprod", arithmetic.mul, np.multiply, lambda dtype: 1)
cummax = _Extreme("cummax", arithmetic.max, np.maximum, reduce_max.identity)
cummin = _Extreme("cummin", arithmetic.min, np.minimum, reduce_min.identity)
cumlogsumexp = _LogSumExp("cumlogsumexp", compound.logaddexp, np.logaddexp, lambda dtype: -math.inf)
