"""Pools with small windows, and their gradients, as elementwise operations on shifted arrays."""

import functools
import itertools
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import is_static, reaches
from mini_jax._ops.pooling import Pool, scatter_by_patches, select_and_scatter_p, winning_offsets
from mini_jax._ops.sliding import Window, dilated
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Apply, Node

_MOST_OFFSETS = 27  # Each takes up to 10 ms to compile.
_LEAST_WORK = 2**18  # Elements of all windows together. With fewer, the gain is under 0.1 ms.


def _window(node: Node) -> Window:
    return Window(*[node.params[name] for name in Window._fields])


def _suits_shifts(node: Node, results: Any) -> bool:
    """The array that the window slides over is the last operand."""
    window, aval = _window(node), node.avals[-1]
    if not is_static(window.size, *aval.shape) or not aval.size or not 1 < window.size <= _MOST_OFFSETS:
        return False
    is_split = any(names and size > 1 for names, size in zip(node.split(-1), window.window_dimensions))
    return reaches(results * window.size, _LEAST_WORK) and not is_split


def _repeated(x: Array, sizes: tuple) -> Array:
    shape = [*itertools.chain(*[(n, size)[: 1 + (size > 1)] for n, size in zip(x.shape, sizes)])]
    dims = [axis + sum(size > 1 for size in sizes[:axis]) for axis in range(x.ndim)]
    return ops.reshape(ops.broadcast_in_dim(x, shape, dims), [n * size for n, size in zip(x.shape, sizes)])


@FASTER_FORMS.rule(ops.reduce_window_sum)
def repeat_over_tiles(node: Node) -> Any:
    """In the gradient of a tiling pool, each window holds one element and zeros."""
    window, earlier = _window(node), node.producer(0)
    if not earlier or earlier.primitive is not ops.pad_p or earlier.literal(1) != 0 or node.scope.is_partitioned:
        return None
    sizes, ones = window.window_dimensions, (1,) * node.out.ndim
    is_plain = window == Window(sizes, ones, ((0, 0),) * len(ones), ones, ones) and _suits_shifts(node, node.out.size)
    is_spread = earlier.params["padding_config"] == tuple([(size - 1,) * 3 for size in sizes])
    return (
        Apply(_repeated, earlier.operands[:1], (sizes,)) if is_plain and is_spread and earlier.avals[0].size else None
    )


@FASTER_FORMS.rule(Pool)
def combine_shifts(node: Node) -> Any:
    reduction, out = node.primitive.reduction, node.out
    dtype = ops.accumulator(out.dtype) if reduction.accumulates else out.dtype

    def pool(x: Array) -> Array:
        taps = _window(node).taps(ops.convert(x, dtype), reduction.start(dtype))
        return ops.fence(ops.convert(functools.reduce(reduction.combine, taps), out.dtype))

    return pool if _suits_shifts(node, out.size) else None


@FASTER_FORMS.rule(select_and_scatter_p)
def scatter_into_tiles(node: Node) -> Any:
    return functools.partial(scatter_by_patches, **node.params) if _window(node).is_tiling else None


@FASTER_FORMS.rule(select_and_scatter_p)
def scatter_by_shifts(node: Node) -> Any:
    """For each offset, the values whose winner is there, moved to their places. XLA's own loop is scalar."""
    window, out = _window(node), node.out

    def scatter(values: Array, x: Array) -> Array:
        winners = ops.fence(winning_offsets(x, node.params["largest"], window))
        values, terms = ops.fence(ops.convert(values, ops.accumulator(out.dtype))), []
        lengths = list(map(dilated, values.shape, window.window_strides))
        for slot, starts in enumerate(
            itertools.product(*map(range, [0] * x.ndim, window.spans, window.window_dilation))
        ):
            spaces = zip(starts, window.padded_shape(x.shape), lengths, window.window_strides)
            edges = [(start, room - start - length, stride - 1) for start, room, length, stride in spaces]
            terms.append(ops.pad(ops.select(ops.eq(winners, slot), values, 0), 0, edges))
        return ops.fence(ops.convert(window.unpadded(functools.reduce(ops.add, terms)), out.dtype))

    return scatter if _suits_shifts(node, node.avals[0].size) else None
