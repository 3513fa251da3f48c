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
from mini_jax._core.types import ShapedArray, replaced
from mini_jax._ops import arithmetic, compound
from mini_jax._ops.families import Elementwise, Linear, past
from mini_jax._ops.reductions import accumulator, reduce_max, reduce_min
from mini_jax._ops.sizes.rooms import fixed_bound, resized

__all__ = ["Cumulative", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"]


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

    def legalize(self, out: ShapedArray, x: Array, *, axis: int, reverse: bool) -> Array:
        """A padded window as long as the axis, which XLA's compilers recognise and turn into a tree."""
        if x.size == 0 or (size := x.shape[axis]) == 1:
            return x
        wide = ops.convert(x, dtype := accumulator(x.dtype))
        (folded,) = ops.stablehlo(
            "reduce_window",
            [wide, ops.scalar(np.array(self.identity(dtype)).astype(dtype), dtype)],
            [wide.aval],
            ops.scalar_region(self.combine, dtype, dtype),
            window_dimensions=replaced([1] * x.ndim, axis, size),
            padding=syntax.Padding(replaced([(0, 0)] * x.ndim, axis, (0, size - 1) if reverse else (size - 1, 0))),
        )
        return ops.convert(folded, x.dtype)

    def accumulate(self, x: np.ndarray, axis: int) -> np.ndarray:
        return self.ufunc.accumulate(x, axis, self.running_dtype(x.dtype))

    def host(self, x: np.ndarray, *, axis: int, reverse: bool) -> np.ndarray:
        return np.flip(self.accumulate(np.flip(x, axis), axis), axis) if reverse else self.accumulate(x, axis)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, axis: int, reverse: bool) -> tuple[Any, Any]:
        flipped = [axis] * reverse
        shape = primals[0].shape
        pair = [
            resized(ops.rev(x, flipped), replaced(shape, axis, fixed_bound(shape[axis]))) for x in (*primals, *tangents)
        ]
        return self(primals[0], axis, reverse), ops.rev(resized(self._with_tangent(pair, axis)[1], shape), flipped)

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
