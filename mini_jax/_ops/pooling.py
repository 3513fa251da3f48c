"""The sum, maximum and minimum of each window, and their derivatives."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.host import program_kernel
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_nonzero, zero_for
from mini_jax._ops.families import Dims, Linear, all_to_front
from mini_jax._ops.reductions import Reduction, reduce_max, reduce_min, reduce_sum
from mini_jax._ops.sliding import HOST_WORK, Window, offset_axes

__all__ = ["reduce_window_max", "reduce_window_min", "reduce_window_sum"]

# The winner of a window of up to this many elements is found by comparing them in turn, which XLA fuses.
LONGEST_CHAIN = 9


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

    def legalize(self, out: ShapedArray, x: Array, **params: Any) -> Array:
        window, reduction = Window(**params), self.reduction
        if 0 in (out.size, x.size) or not out.ndim:
            return reduction(window.patches(x, reduction.identity(x.dtype)), offset_axes(x.ndim))
        dtype = ops.accumulator(out.dtype) if reduction.accumulates else out.dtype
        operands, region = (
            [ops.convert(x, dtype), reduction.start(dtype)],
            ops.scalar_region(reduction.combine, dtype, dtype),
        )
        (result,) = ops.stablehlo("reduce_window", operands, [out.update(dtype=dtype)], region, **window.attributes())
        return ops.convert(result, out.dtype)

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
    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        largest = self.reduction is reduce_max
        return self.bind(*primals, **params), select_and_gather_p.bind(*tangents, *primals, largest=largest, **params)


reduce_window_sum = _SumPool("reduce_window_sum", reduce_sum, dtypes.NUMBER)
reduce_window_max = _ExtremePool("reduce_window_max", reduce_max, dtypes.BOOL + dtypes.REAL)
reduce_window_min = _ExtremePool("reduce_window_min", reduce_min, dtypes.BOOL + dtypes.REAL)


def _stays(largest: bool, held: Array, new: Array) -> Array:
    return ops.or_((ops.ge if largest else ops.le)(held, new), ops.ne(held, held))


def winning_offsets(x: Array, largest: bool, window: Window) -> Array:
    """Returns the number of each window's first extreme element, which it finds by comparing them in turn."""
    best, *others = window.taps(x, dtypes.extreme(x.dtype, not largest))
    winner = ops.full(best.shape, 0, dtypes.int32)
    for slot, tap in enumerate(others, 1):
        stays = _stays(largest, best, tap)
        best, winner = ops.select(stays, best, tap), ops.select(stays, winner, slot)
    return winner


def _winners(x: Array, largest: bool, window: Window) -> Array:
    """Marks, among the patches of `x`, the first extreme element of each window. A NaN beats every number."""
    fill, axes = dtypes.extreme(x.dtype, not largest), offset_axes(x.ndim)
    patches = window.patches(x, fill)
    slots = ops.reshape(ops.iota(dtypes.int32, [window.size]), window.window_dimensions)
    slots = ops.broadcast_in_dim(slots, patches.shape, axes)
    if window.size <= LONGEST_CHAIN and patches.size:
        winner = winning_offsets(x, largest, window)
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
        return [
            (select_and_scatter_p if self is select_and_gather_p else select_and_gather_p).bind(cotangent, x, **params),
            None,
        ]

    def batch(self, args: Sequence[Any], dims: Dims, *, largest: bool, **params: Any) -> tuple[Any, int]:
        return self.bind(*all_to_front(args, dims), largest=largest, **Window(**params).with_axis(0)._asdict()), 0


class _SelectAndGather(_ThroughWinners):
    def infer(self, values: ShapedArray, x: ShapedArray, *, largest: bool, **params: Any) -> ShapedArray:
        return values.update(Window(**params).out_shape(x.shape))

    def expand(self, values: Array, x: Array, *, largest: bool, **params: Any) -> Array:
        window = Window(**params)
        if window.is_tiling or 0 in window.out_shape(x.shape):
            return reduce_sum(
                ops.select(_winners(x, largest, window), window.patches(values, 0), 0), offset_axes(x.ndim)
            )

        def duel(held: Array, its_value: Array, new: Array, value: Array) -> list[Array]:
            stays = _stays(largest, held, new)
            return [ops.select(stays, held, new), ops.select(stays, its_value, value)]

        return window.folded(duel, [x, values], [dtypes.extreme(x.dtype, not largest), 0])[1]


def scatter_by_patches(values: Array, x: Array, *, largest: bool, **params: Any) -> Array:
    window = Window(**params)
    return window.overlap_add(ops.select(_winners(x, largest, window), _over_patches(values, window), 0), x.shape)


class _SelectAndScatter(_ThroughWinners):
    def infer(self, values: ShapedArray, x: ShapedArray, **params: Any) -> ShapedArray:
        return values.update(x.shape)

    def legalize(self, out: ShapedArray, values: Array, x: Array, *, largest: bool, **params: Any) -> Array:
        window = Window(**params)
        if window.spans != window.window_dimensions or values.size == 0 or not out.ndim:
            return scatter_by_patches(values, x, largest=largest, **params)
        padded = ops.pad(x, dtypes.extreme(x.dtype, not largest), window.pad_config)
        dtype = ops.accumulator(out.dtype)
        (spread,) = ops.stablehlo(
            "select_and_scatter",
            [ops.convert(padded, dtype), ops.convert(values, dtype), ops.scalar(0, dtype)],
            [padded.aval.update(dtype=dtype)],
            *[ops.scalar_region(fun, dtype, dtype) for fun in (functools.partial(_stays, largest), ops.add)],
            window_dimensions=window.window_dimensions,
            window_strides=window.window_strides,
        )
        return ops.convert(window.unpadded(spread), out.dtype)

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        kernel = program_kernel(trace_rule(functools.partial(scatter_by_patches, **params), avals))
        return None if kernel is None else lambda *values: kernel(*values)[0]


select_and_gather_p, select_and_scatter_p = (
    _SelectAndGather("select_and_gather_add"),
    _SelectAndScatter("select_and_scatter_add"),
)
