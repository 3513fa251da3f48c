"""Reductions over axes with a fixed operation."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op
from mini_jax._core.propagation import Correspondence, Types, surviving
from mini_jax._core.types import ShapedArray, reaches, without
from mini_jax._core.zeros import zero_for
from mini_jax._ops import arithmetic
from mini_jax._ops.families import Elementwise, Linear, past
from mini_jax._ops.sizes.rooms import fixed_bound

__all__ = [
    "Reduction", "accumulator", "argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or",
    "reduce_peak", "reduce_prod", "reduce_sum", "reduce_xor",
]  # fmt: skip


_LONGEST_CHAIN = 32  # The most terms that the host adds one after another in their own dtype.


def accumulator(dtype: Any) -> Any:
    """Returns the dtype in which sums of `dtype` are kept. In fewer than 32 bits, a long sum stops growing."""
    return dtypes.float32 if dtypes.kind(dtype) == "f" and dtypes.bits(dtype) < 32 else dtype


class _OverAxes(Op):
    def reduced_shape(self, x: ShapedArray, axes: tuple[int, ...]) -> tuple:
        if len(set(axes)) < len(axes) or not all(0 <= axis < x.ndim for axis in axes):
            raise ValueError(f"{self.name}: {axes} must be distinct axes of {x}.")
        return without(x.shape, axes)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return surviving(avals[0].ndim, params["axes"])

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, axes: tuple, **params: Any) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        out = self.bind(x, axes=tuple([past(axis, dim) for axis in axes]), **params)
        return out, dim - sum(axis < dim for axis in axes)


class Reduction(_OverAxes):
    """Folds an elementwise operation over axes. `identity(dtype)` is the result for no elements."""

    accumulates = False  # Whether each step rounds.

    def __init__(self, name: str, combine: Elementwise, ufunc: np.ufunc, identity: Callable[[Any], Any]) -> None:
        super().__init__(name)
        self.combine, self.ufunc, self.identity = combine, ufunc, identity

    def __call__(self, x: Array, axes: Iterable[int]) -> Array:
        axes = tuple(axes)
        return self.bind(x, axes=axes) if axes else x

    def infer(self, x: ShapedArray, *, axes: tuple[int, ...]) -> ShapedArray:
        self.require(self.combine.kinds, x)
        return x.update(self.reduced_shape(x, axes))

    def start(self, dtype: Any) -> Array:
        return ops.scalar(np.array(self.identity(dtype)).astype(dtype), dtype)

    def legalize(self, out: ShapedArray, x: Array, *, axes: tuple) -> Array:
        dtype = accumulator(out.dtype) if self.accumulates else out.dtype
        operands, region = [ops.convert(x, dtype), self.start(dtype)], ops.scalar_region(self.combine, dtype, dtype)
        (result,) = ops.stablehlo("reduce", operands, [out.update(dtype=dtype)], region, dimensions=axes)
        return ops.convert(result, out.dtype)

    def host(self, x: np.ndarray, *, axes: tuple) -> np.ndarray:
        return self.ufunc.reduce(x, axes, x.dtype)


def _spread(x: Array, shape: tuple, axes: tuple) -> Array:
    """Broadcasts a reduction's result back over the axes that it lost."""
    return ops.broadcast_in_dim(x, shape, without(range(len(shape)), axes))


@functools.lru_cache(1024)
def _run(shape: tuple, axes: tuple) -> int:
    """Returns the number of results, times that of the terms of each that lie side by side in memory."""
    last_kept = max([axis for axis, size in enumerate(shape) if axis not in axes and size > 1], default=-1)
    return math.prod([size for axis, size in enumerate(shape) if axis not in axes or axis > last_kept])


class _Sum(Reduction, Linear):
    mask_role, accumulates = "carries", True

    def host(self, x: np.ndarray, *, axes: tuple) -> np.ndarray:
        # NumPy adds in pairs only along the last axis, and otherwise one term after another.
        is_chain = x.dtype.kind in "fc" and x.size > _LONGEST_CHAIN and x.size > _LONGEST_CHAIN * _run(x.shape, axes)
        return np.add.reduce(x, axes, np.promote_types(x.dtype, np.float64) if is_chain else x.dtype)

    def transpose(self, cotangent: Any, x: Any, *, axes: tuple) -> list[Any]:
        return [_spread(cotangent, x.aval.shape, axes)]


class _Product(Reduction):
    accumulates = True

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, axes: tuple) -> tuple[Any, Any]:
        # The product rule over a balanced tree: dividing by each factor would fail at zeros.
        out, kept = self(primals[0], axes), without(range(primals[0].ndim), axes)
        count = math.prod(primals[0].shape[axis] for axis in axes)
        if count == 0:
            return out, zero_for(out)
        x, t = (ops.reshape(ops.transpose(v, axes + kept), (count, *out.shape)) for v in (*primals, *tangents))
        count = fixed_bound(count)
        while x.shape[0] != 1:
            count = (count + 1) // 2 if count > 2 else 1
            padding = [(0, 2 * count - x.shape[0], 0)] + [(0, 0, 0)] * out.ndim
            (a, b), (ta, tb) = (ops.split(ops.pad(v, fill, padding), [count, count]) for v, fill in ((x, 1), (t, 0)))
            x, t = ops.mul(a, b), ops.add(ops.mul(ta, b), ops.mul(a, tb))
        return out, ops.squeeze(t, [0])


class _Extreme(Reduction):
    def host(self, x: np.ndarray, *, axes: tuple) -> np.ndarray:
        if x.size == 0:
            return np.full(without(x.shape, axes), self.identity(x.dtype), x.dtype)
        result: np.ndarray = self.ufunc.reduce(x, axes)
        if x.dtype.kind == "f" and np.count_nonzero(result) < result.size:  # XLA holds that -0 is below 0.
            signs = self.ufunc.reduce(np.copysign(1, x), axes)
            return np.where(result == 0, np.copysign(result, signs), result)
        return result

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, axes: tuple) -> tuple[Any, Any]:
        (x,), (t,) = primals, tangents
        out = self(x, axes)
        if x.size == 0:
            return out, zero_for(out)
        wide = ops.convert(t, accumulator(t.dtype), t.weak_type)  # There may be more ties than 16 bits can count.
        winners = ops.convert(ops.eq(x, _spread(out, x.shape, axes)), wide.dtype, t.weak_type)
        mean = ops.div(reduce_sum(ops.mul(wide, winners), axes), reduce_sum(winners, axes))
        return out, ops.convert(mean, t.dtype, t.weak_type)


def _bound(largest: bool) -> Callable[[Any], Any]:
    def identity(dtype: Any) -> Any:
        value = dtypes.extreme(dtypes.to_real(dtype), largest)
        return complex(value, value) if dtypes.kind(dtype) == "c" else value

    return identity


reduce_sum = _Sum("reduce_sum", arithmetic.add, np.add, lambda dtype: 0)
reduce_prod = _Product("reduce_prod", arithmetic.mul, np.multiply, lambda dtype: 1)
reduce_max = _Extreme("reduce_max", arithmetic.max, np.maximum, _bound(False))
# The maximum for callers that do not mind whether it keeps a NaN, which can save a pass.
reduce_peak = _Extreme("reduce_peak", arithmetic.max, np.maximum, _bound(False))
reduce_min = _Extreme("reduce_min", arithmetic.min, np.minimum, _bound(True))
reduce_and = Reduction("reduce_and", arithmetic.and_, np.bitwise_and, lambda dtype: -1)
reduce_or = Reduction("reduce_or", arithmetic.or_, np.bitwise_or, lambda dtype: 0)
reduce_xor = Reduction("reduce_xor", arithmetic.xor, np.bitwise_xor, lambda dtype: 0)


class _ArgExtreme(_OverAxes):
    """The first position of the largest or smallest element along one axis. A NaN beats every number."""

    def __init__(self, name: str, largest: bool) -> None:
        super().__init__(name)
        self.largest = largest

    def __call__(self, x: Array, axis: int, index_dtype: Any) -> Array:
        return self.bind(x, axes=(axis,), index_dtype=dtypes.as_dtype(index_dtype))

    def infer(self, x: ShapedArray, *, axes: tuple[int], index_dtype: Any) -> ShapedArray:
        self.require(dtypes.BOOL + dtypes.REAL, x)
        out = ShapedArray(self.reduced_shape(x, axes), index_dtype)
        if out.kind not in dtypes.INTEGER:
            raise TypeError(f"{self.name}: positions cannot have dtype {index_dtype}.")
        if x.shape[axes[0]] == 0 or reaches(x.shape[axes[0]], dtypes.extreme(index_dtype, True) + 2):
            raise ValueError(f"{self.name}: axis {axes[0]} of {x} is empty, or too long for {index_dtype} positions.")
        return out

    def _better(self, x: Array, i: Array, y: Array, j: Array) -> tuple[Array, Array]:
        reaches_other = ops.ge if self.largest else ops.le
        x_holds, y_holds = (ops.or_(reaches_other(a, b), ops.ne(a, a)) for a, b in ((x, y), (y, x)))
        return ops.select(x_holds, x, y), ops.select(x_holds, ops.select(y_holds, ops.min(i, j), i), j)

    def legalize(self, out: ShapedArray, x: Array, *, axes: tuple[int], index_dtype: Any) -> Array:
        starts = [ops.scalar(dtypes.extreme(x.dtype, not self.largest), x.dtype), ops.scalar(0, index_dtype)]
        operands = [x, ops.iota(index_dtype, x.shape, axes[0]), *starts]
        region = ops.scalar_region(self._better, *[x.dtype, index_dtype] * 2)
        return ops.stablehlo("reduce", operands, [out.update(dtype=x.dtype), out], region, dimensions=axes)[1]

    def host(self, x: np.ndarray, *, axes: tuple[int], index_dtype: Any) -> np.ndarray:
        return x.argmax(axes[0]) if self.largest else x.argmin(axes[0])

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        return out, zero_for(out)


argmax, argmin = _ArgExtreme("argmax", True), _ArgExtreme("argmin", False)
