"""Reading and writing a window whose position is known only at run time."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, ShapedArray, fits, inserted
from mini_jax._core.zeros import is_linear
from mini_jax._ops.families import Dims, Movement, batch_at, batch_size

__all__ = ["dynamic_slice", "dynamic_slice_p", "dynamic_update_slice", "dynamic_update_slice_p"]


class _Windowed(Movement):
    """Its last operands are the window's starts, one scalar for each axis."""

    mask_role = "discards"

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        return [range(len(avals) - avals[0].ndim)]

    def check_window(self, x: ShapedArray, sizes: Shape, starts: Sequence[ShapedArray]) -> None:
        if len(starts) != x.ndim or any(start.ndim for start in starts):
            raise TypeError(f"{self.name}: {x} needs one scalar start for each axis, not {list(map(str, starts))}.")
        if len({start.dtype for start in starts}) > 1 or any(start.kind not in dtypes.INTEGER for start in starts):
            raise TypeError(f"{self.name}: the starts must be integers of one dtype, not {list(map(str, starts))}.")
        if len(sizes) != x.ndim or not all(map(fits, sizes, x.shape)):
            raise TypeError(f"{self.name}: a window of shape {sizes} does not fit in {x}.")

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        count = len(primals) - primals[0].ndim
        tangent = self.bind(*map(ops.instantiate, tangents[:count]), *primals[count:], **params)
        return self.bind(*primals, **params), tangent


def _widened(emit: Emitter, starts: Sequence[Any]) -> list[Any]:
    """Some of XLA's passes clamp in the starts' own dtype, which must therefore hold any size."""
    return [emit.convert(x, dtypes.int32) if dtypes.bits(x.aval.dtype) < 32 else x for x in starts]


def _window(shape: Shape, sizes: Shape, starts: Sequence[np.ndarray]) -> tuple:
    window = []
    for dim, size, start in zip(shape, sizes, starts):
        first = min(max(int(start), 0), dim - size)
        window.append(slice(first, first + size))
    return (*window, ...)


def _start_table(starts: Sequence[Array], dims: Dims, shape: Shape, sizes: Shape) -> tuple[Array, tuple[int, ...]]:
    """Returns a batch of starts as rows, and the axes that they are for. A window over a whole axis needs no start."""
    count = batch_size(starts, dims)
    axes = tuple([axis for axis, size in enumerate(sizes) if size != shape[axis]]) or (0,)
    return ops.stack([batch_at(starts[axis], dims[axis], count) for axis in axes], 1), axes


class _DynamicSlice(_Windowed):
    def infer(self, x: ShapedArray, *starts: ShapedArray, slice_sizes: Shape) -> ShapedArray:
        self.check_window(x, slice_sizes, starts)
        return x.update(slice_sizes)

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *starts: Value, slice_sizes: Shape) -> Value:
        operands = [x, *_widened(emit, starts)]
        return emit.op("stablehlo.dynamic_slice", operands, out, {"slice_sizes": slice_sizes})

    def host(self, x: np.ndarray, *starts: np.ndarray, slice_sizes: Shape) -> np.ndarray:
        return x[_window(x.shape, slice_sizes, starts)]

    def transpose(self, cotangent: Any, x: Any, *starts: Any, slice_sizes: Shape) -> list[Any]:
        blank = ops.zeros(cotangent.aval.update(x.aval.shape))
        return [dynamic_update_slice(blank, cotangent, starts)] + [None] * len(starts)

    def batch(self, args: Sequence[Any], dims: Dims, *, slice_sizes: Shape) -> tuple[Any, int]:
        (x, *starts), (dim, *start_dims) = args, dims
        if dim is not None and start_dims.count(None) == len(starts):
            starts = list(inserted(starts, dim, ops.scalar(0, starts[0].dtype)))
            return dynamic_slice(x, starts, inserted(slice_sizes, dim, x.shape[dim])), dim
        x, shift = (x, 0) if dim is None else (ops.moveaxis(x, dim, 0), 1)
        table, axes = _start_table(starts, start_dims, x.shape[shift:], slice_sizes)
        batch = (0,) * shift
        numbers = ops.GatherDimensionNumbers(
            tuple(range(1, 1 + len(starts))), (), tuple([axis + shift for axis in axes]), batch, batch
        )
        return ops.gather(x, table, numbers, (int(table.shape[0] != 0),) * shift + slice_sizes, mode=ops.Mode.CLIP), 0


class _DynamicUpdateSlice(_Windowed):
    def infer(self, x: ShapedArray, update: ShapedArray, *starts: ShapedArray) -> ShapedArray:
        self.require(dtypes.ANY + "x0", x, update)
        self.check_window(x, update.shape, starts)
        return x.update(weak_type=x.weak_type and update.weak_type)

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, update: Value, *starts: Value) -> Value:
        return emit.op("stablehlo.dynamic_update_slice", [x, update, *_widened(emit, starts)], out)

    def host(self, x: np.ndarray, update: np.ndarray, *starts: np.ndarray) -> np.ndarray:
        result = x.copy()
        result[_window(x.shape, update.shape, starts)] = update
        return result

    def transpose(self, cotangent: Any, x: Any, update: Any, *starts: Any) -> list[Any]:
        cotangents: list[Any] = [None] * (2 + len(starts))
        if is_linear(x):
            cotangents[0] = dynamic_update_slice(cotangent, ops.zeros(cotangent.aval.update(update.aval.shape)), starts)
        if is_linear(update):
            cotangents[1] = dynamic_slice(cotangent, starts, update.aval.shape)
        return cotangents

    def batch(self, args: Sequence[Any], dims: Dims) -> tuple[Any, int]:
        starts, start_dims, size = args[2:], dims[2:], batch_size(args, dims)
        if start_dims.count(None) == len(starts):
            dim = next(dim for dim in dims if dim is not None)
            x, update = (batch_at(value, own, size, dim) for value, own in zip(args[:2], dims))
            zero = ops.scalar(0, starts[0].dtype if starts else dtypes.int32)
            return dynamic_update_slice(x, update, inserted(starts, dim, zero)), dim
        x, update = (batch_at(value, own, size) for value, own in zip(args[:2], dims))
        table, axes = _start_table(starts, start_dims, x.shape[1:], update.shape[1:])
        numbers = ops.ScatterDimensionNumbers(tuple(range(1, x.ndim)), (), tuple([a + 1 for a in axes]), (0,), (0,))
        return ops.scatter(x, table, update, numbers, mode=ops.Mode.CLIP, unique=True), 0


dynamic_slice_p, dynamic_update_slice_p = _DynamicSlice("dynamic_slice"), _DynamicUpdateSlice("dynamic_update_slice")


def dynamic_slice(x: Array, starts: Sequence[Array], sizes: Iterable[Any]) -> Array:
    """Returns the window of shape `sizes` at `starts`, which are clamped so that it lies inside `x`."""
    sizes = tuple(sizes)
    return dynamic_slice_p.bind(x, *starts, slice_sizes=sizes) if x.aval.ndim or sizes or starts else x


def dynamic_update_slice(x: Array, update: Array, starts: Sequence[Array]) -> Array:
    """Returns `x` with `update` written at `starts`, which are clamped so that all of it lies inside `x`."""
    return dynamic_update_slice_p.bind(x, update, *starts)
