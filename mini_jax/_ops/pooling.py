"""The sum, maximum and minimum of each window, and their derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._backend.host import program_kernel
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_nonzero, zero_for
from mini_jax._ops.families import Dims, Linear, all_to_front
from mini_jax._ops.reductions import Reduction, may_drop_nan, reduce_max, reduce_min, reduce_sum, with_nan_restored
from mini_jax._ops.sliding import HOST_WORK, Window, offset_axes

__all__ = ["reduce_window_max", "reduce_window_min", "reduce_window_sum"]

# The winner of a window of up to this many elements is found by comparing them in turn, which XLA fuses.
_LONGEST_CHAIN = 9


class Pool(Op):
    """A reduction of each window. The parameters are the fields of a `Window`."""

    def __init__(self, name: str, reduction: Reduction, kinds: str) -> None:
        super().__init__(name)
        self.reduction, self.kinds = reduction, kinds

    def __call__(self, x: Array, window: Window) -> Array:
        return self.bind(x, **window._asdict())

    def infer(self, x: ShapedArray, **params: Any) -> ShapedArray:
        self.require(self.kinds, x)
        (window := Window(**params)).check(x.shape, "reduce_window")
        return x.update(window.out_shape(x.shape))

    def lower(self, emit: Any, out: ShapedArray, x: Any, **params: Any) -> Any:
        if 0 in (out.size, x.aval.size) or not out.ndim:
            return emit.apply(functools.partial(self._by_patches, window=Window(**params)), x)
        narrow_sum = self.reduction is reduce_sum and out.kind == "f" and dtypes.bits(out.dtype) < 32
        dtype = dtypes.float32 if narrow_sum else out.dtype
        start = emit.constant(self.reduction.identity(dtype), dtype)
        region = emit.region(self.reduction.combine, [start.aval] * 2)
        operands, attributes = [emit.convert(x, dtype), start], Window(**params).attributes()
        return emit.convert(
            emit.op("stablehlo.reduce_window", operands, out.update(dtype=dtype), attributes, [region]), out.dtype
        )

    def _by_patches(self, x: Array, window: Window) -> Array:
        return self.reduction(window.patches(x, self.reduction.identity(x.dtype)), offset_axes(x.ndim))

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        window = Window(**params)
        work = out.size * window.size + math.prod(window.padded_shape(avals[0].shape))
        return super().host_kernel(avals, out, params) if work <= HOST_WORK else None

    def host(self, x: np.ndarray, **params: Any) -> np.ndarray:
        windows = Window(**params).view(x, self.reduction.identity(x.dtype))
        # With the offsets in front, NumPy combines whole arrays rather than a few elements at a time.
        stacked = np.ascontiguousarray(np.moveaxis(windows, range(x.ndim, 2 * x.ndim), range(x.ndim)))
        return self.reduction.host(stacked.reshape(stacked.shape[: 2 * x.ndim]), axes=tuple(range(x.ndim)))

    def batch(self, args: Sequence[Any], dims: Sequence[int], **params: Any) -> tuple[Any, int]:
        return self(args[0], Window(**params).with_axis(dims[0])), dims[0]


def _over_patches(x: Array, window: Window) -> Array:
    """Repeats one value for each window over the offsets in that window."""
    shape = [size for pair in zip(x.shape, window.window_dimensions) for size in pair]
    return ops.broadcast_in_dim(x, shape, range(0, len(shape), 2))


class _SumPool(Pool, Linear):
    mask_role = "carries"

    def transpose(self, cotangent: Any, x: Any, **params: Any) -> list[Any]:
        window = Window(**params)
        if cotangent.size == 0:
            return [ops.zeros(x.aval)]
        back = window.adjoint(x.aval.shape)
        plain = back._replace(padding=((0, 0),) * cotangent.ndim, base_dilation=(1,) * cotangent.ndim)
        return [self(ops.pad(cotangent, 0, back.pad_config), plain)]


class _ExtremePool(Pool):
    def lower(self, emit: Any, out: ShapedArray, x: Any, **params: Any) -> Any:
        window = Window(**params)
        if not out.size or not may_drop_nan(emit, x.aval.update(window.padded_shape(x.aval.shape))):
            return super().lower(emit, out, x, **params)
        if window.size <= _LONGEST_CHAIN:
            combine, fill = self.reduction.combine, self.reduction.identity(out.dtype)
            return emit.apply(lambda x: functools.reduce(combine, window.taps(x, fill)), x)
        restore = functools.partial(with_nan_restored, add_up=lambda y: reduce_window_sum(y, window))
        return emit.apply(restore, super().lower(emit, out, x, **params), x)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        largest = self.reduction is reduce_max
        return self.bind(*primals, **params), _gather_p.bind(*tangents, *primals, largest=largest, **params)


reduce_window_sum = _SumPool("reduce_window_sum", reduce_sum, dtypes.NUMBER)
reduce_window_max = _ExtremePool("reduce_window_max", reduce_max, dtypes.BOOL + dtypes.REAL)
reduce_window_min = _ExtremePool("reduce_window_min", reduce_min, dtypes.BOOL + dtypes.REAL)


def _stays(largest: bool, held: Array, new: Array) -> Array:
    return ops.or_((ops.ge if largest else ops.le)(held, new), ops.ne(held, held))


def _winners(x: Array, largest: bool, window: Window) -> Array:
    """Marks, among the patches of `x`, the first extreme element of each window. A NaN beats every number."""
    fill, axes = dtypes.extreme(x.dtype, not largest), offset_axes(x.ndim)
    patches = window.patches(x, fill)
    slots = ops.reshape(ops.iota(dtypes.int32, [window.size]), window.window_dimensions)
    slots = ops.broadcast_in_dim(slots, patches.shape, axes)
    if window.size <= _LONGEST_CHAIN and patches.size:
        best, *others = window.taps(x, fill)
        winner = ops.full(best.shape, 0, dtypes.int32)
        for slot, tap in enumerate(others, 1):
            stays = _stays(largest, best, tap)
            best, winner = ops.select(stays, best, tap), ops.select(stays, winner, slot)
    else:
        best = _over_patches((reduce_max if largest else reduce_min)(patches, axes), window)
        winner = reduce_min(ops.select(_stays(largest, patches, best), slots, window.size), axes)
    return ops.eq(slots, _over_patches(winner, window))


class _ThroughWinners(Op):
    """Moves values, linearly, between each window and the place of its extreme element in the second operand."""

    mask_role = "carries"

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        return out, self.bind(tangents[0], primals[1], **params) if is_nonzero(tangents[0]) else zero_for(out)

    def transpose(self, cotangent: Any, values: Any, x: Any, **params: Any) -> list[Any]:
        return [(_scatter_p if self is _gather_p else _gather_p).bind(cotangent, x, **params), None]

    def batch(self, args: Sequence[Any], dims: Dims, *, largest: bool, **params: Any) -> tuple[Any, int]:
        return self.bind(*all_to_front(args, dims), largest=largest, **Window(**params).with_axis(0)._asdict()), 0


class _SelectAndGather(_ThroughWinners):
    def infer(self, values: ShapedArray, x: ShapedArray, *, largest: bool, **params: Any) -> ShapedArray:
        return values.update(Window(**params).out_shape(x.shape))

    def expand(self, values: Array, x: Array, *, largest: bool, **params: Any) -> Array:
        window = Window(**params)
        return reduce_sum(ops.select(_winners(x, largest, window), window.patches(values, 0), 0), offset_axes(x.ndim))


def _scatter_by_patches(values: Array, x: Array, *, largest: bool, **params: Any) -> Array:
    window = Window(**params)
    return window.overlap_add(ops.select(_winners(x, largest, window), _over_patches(values, window), 0), x.shape)


class _SelectAndScatter(_ThroughWinners):
    def infer(self, values: ShapedArray, x: ShapedArray, **params: Any) -> ShapedArray:
        return values.update(x.shape)

    def lower(self, emit: Any, out: ShapedArray, values: Any, x: Any, *, largest: bool, **params: Any) -> Any:
        window = Window(**params)
        is_native = window.spans == window.window_dimensions and values.aval.size != 0 and out.ndim
        if not is_native or (emit.platform == "cpu" and window.is_tiling):  # There, XLA's own operation is slower.
            return emit.apply(functools.partial(_scatter_by_patches, largest=largest, **params), values, x)
        padded = emit.apply(lambda x: ops.pad(x, dtypes.extreme(x.dtype, not largest), window.pad_config), x)
        zero = emit.constant(0, out.dtype)
        regions = [emit.region(fun, [zero.aval] * 2) for fun in (functools.partial(_stays, largest), ops.add)]
        attributes = ", ".join(f"{name} = {syntax.array(params[name])}" for name in Window._fields[:2])
        spread = emit.op("stablehlo.select_and_scatter", [padded, values, zero], padded.aval, attributes, regions)
        return emit.apply(window.unpadded, spread)

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        kernel = program_kernel(trace_rule(functools.partial(_scatter_by_patches, **params), avals))
        return None if kernel is None else lambda *values: kernel(*values)[0]


_gather_p, _scatter_p = _SelectAndGather("select_and_gather_add"), _SelectAndScatter("select_and_scatter_add")
