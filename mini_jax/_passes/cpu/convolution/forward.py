"""Forms of a convolution whose window is a kernel: a layer, or the gradient of its input."""

import functools
import itertools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, replaced
from mini_jax._ops.convolution import ConvDimensionNumbers, Convolution, in_order, inverse
from mini_jax._ops.sliding import Window, dilated
from mini_jax._passes.cpu.convolution import steps
from mini_jax._passes.cpu.convolution.steps import LANES, LEAST_DENSE_WORK, MOST_TERMS, Form, kept_apart
from mini_jax._staged.control_flow.scan import scan_flat

_TERMS_A_STEP = 32  # Of a sum that is too long to write out.
_MOST_SHIFTED_INPUTS = 8  # In each group. From 16, Eigen is about as fast.
_MOST_DENSE_SHIFTS = 25  # Of one input with many outputs. Eigen catches up at about 36.
_FEW_OUTPUTS = 4  # With so few, Eigen spends its time on copying windows.


def _convolve(x: Array, kernel: Array, window: Window) -> Array:
    last = x.ndim - 1
    spec = 0, last, *range(1, last)
    numbers = ConvDimensionNumbers(spec, (last, last - 1, *range(last - 1)), spec)
    return kept_apart(Convolution(*window[1:], numbers)(kept_apart(x), kept_apart(kernel)))


def _sum_of_shifts(x: Array, kernel: Array, window: Window) -> Array:
    """Both operands have the inputs in front. Each other axis of the kernel runs over offsets, or is broadcast."""
    sliding = [axis for axis, size in enumerate(window.window_dimensions) if size > 1]
    terms = []
    for plane, weights in zip(ops.unstack(x), ops.unstack(kernel)):
        for tap, offset in zip(window.taps(plane), itertools.product(*map(range, window.window_dimensions))):
            limits = [offset[axis] + 1 if axis in sliding else size for axis, size in enumerate(weights.shape)]
            terms.append(ops.mul(tap, ops.slice(weights, offset, limits)))
    return functools.reduce(ops.add, terms)


def _sum_in_steps(x: Array, kernel: Array, window: Window) -> Array:
    """`_sum_of_shifts`, as a loop over pieces of the window's longest axis."""
    length = max(window.window_dimensions)
    axis = window.window_dimensions.index(length)
    size, gap = max(1, _TERMS_A_STEP * length // (len(x) * window.size)), window.window_dilation[axis]
    reach = x.shape[1 + axis] - window.spans[axis]

    def piece(start: Array, count: int) -> Array:
        shorter = window._replace(window_dimensions=replaced(window.window_dimensions, axis, count))
        reached = ops.take_block(x, ops.mul(start, gap), reach + dilated(count, gap), 1 + axis)
        return _sum_of_shifts(reached, ops.take_block(kernel, start, count, 1 + axis), shorter)

    def step(start: Array, total: Array) -> list[Array]:
        return [ops.add(start, size), ops.add(total, piece(start, size))]

    head = (length - 1) % size + 1
    start = ops.scalar(head, ops.index_dtype(x.shape[1 + axis]))
    return scan_flat(step, [start, piece(ops.full_like(start, 0), head)], [], (length - head) // size)[1]


def _by_shifts(x: Array, kernel: Array, window: Window) -> Array:
    """For each offset and each input of a group, the shifted input times a weight."""
    *offsets, inputs, outputs = kernel.shape
    groups, last = x.shape[-1] // inputs, x.ndim - 1
    x = ops.moveaxis(ops.reshape(x, (*x.shape[:-1], groups, 1, inputs)), -1, 0)
    kernel = ops.moveaxis(ops.reshape(kernel, (1, *offsets, inputs, groups, outputs // groups)), last, 0)
    window = window.with_axis(0).with_axis(last).with_axis(last)
    # The last axis must fill a vector: the groups, the outputs of each, or else space.
    if groups >= LANES:
        order = *range(last), last + 1, last
    else:
        order = (*range(last + 2),) if outputs // groups >= LANES else (0, last, last + 1, *range(1, last))
    x, kernel = (ops.transpose(v, (0, *[1 + axis for axis in order])) for v in (x, kernel))
    window = Window(*[in_order(field, order) for field in window])
    x = ops.fence(ops.pad(x, 0, window.with_axis(0).pad_config))
    window = window._replace(padding=((0, 0),) * len(order), base_dilation=(1,) * len(order))
    total = (_sum_of_shifts if inputs * window.size <= MOST_TERMS else _sum_in_steps)(x, ops.fence(kernel), window)
    total = ops.transpose(ops.fence(total), inverse(order))
    return ops.reshape(total, (*total.shape[:-2], outputs))


def _products(x: Array, kernel: Array) -> Array:
    """Returns what each position gives through each offset, as `[examples, *space, *offsets, outputs]`."""
    return ops.dot_general(x, ops.moveaxis(kernel, -2, 0), (((x.ndim - 1,), (0,)), ((), ())))


def _by_tiles(x: Array, kernel: Array, window: Window) -> Array:
    """A transposed convolution in which each position fills a tile of its own."""
    rank, sizes = x.ndim - 2, window.window_dimensions
    tiles = _products(x, ops.rev(kernel, range(rank)))
    order = itertools.chain(*[(1 + axis, 1 + rank + axis) for axis in range(rank)])
    shape = len(x), *[count * size for count, size in zip(x.shape[1:], sizes)], kernel.shape[-1]
    edges = [(low + 1 - size, high + 1 - size, 0) for (low, high), size in zip(window.padding, sizes)]
    return ops.pad(
        ops.reshape(ops.transpose(tiles, (0, *order, tiles.ndim - 1)), shape), 0, [(0, 0, 0), *edges, (0, 0, 0)]
    )


def _multiply_then_shift(x: Array, kernel: Array, window: Window) -> Array:
    """One product serves all offsets, so the input is read once and never copied."""
    each = ops.reshape(ops.fence(_products(x, kernel)), (*x.shape[:-1], window.size, kernel.shape[-1]))
    last = x.ndim - 1
    taps = window.with_axis(0).with_axis(last).with_axis(last).taps(each)
    return ops.fence(functools.reduce(ops.add, [ops.index_axis(tap, i, last) for i, tap in enumerate(taps)]))


def _with_fewer_axes(x: Array, kernel: Array, window: Window) -> Array:
    weights = ops.reshape(
        ops.moveaxis(kernel, 0, -3), (*kernel.shape[1:-2], len(kernel) * x.shape[-1], kernel.shape[-1])
    )
    slices, rest = steps.folded(x, window)
    result = _convolve(slices, weights, rest)
    return ops.reshape(result, (len(x), len(result) // len(x), *result.shape[1:]))


def _on_a_plane(x: Array, kernel: Array, window: Window) -> Array:
    """Only YNNPACK has a kernel for float64, and that takes two spatial axes."""
    return ops.squeeze(_convolve(ops.expand_dims(x, [1]), ops.expand_dims(kernel, [0]), window.with_axis(0)), [1])


def _suits_shifts(inputs: int, outputs: int, groups: int, window: Window, positions: int) -> bool:
    terms = inputs * window.size
    if terms > MOST_TERMS and (terms > MOST_TERMS * max(window.window_dimensions) or positions < window.size):
        return False
    if groups > 1:
        return inputs == 1 or (groups >= LANES and inputs <= _MOST_SHIFTED_INPUTS)
    is_worth_it = terms <= _MOST_DENSE_SHIFTS and positions * outputs * terms >= LEAST_DENSE_WORK
    return inputs == 1 and (outputs <= _FEW_OUTPUTS or is_worth_it)


def form(x: Shape, kernel: Shape, window: Window, groups: int, dtype: Any) -> Form | None:
    inputs, outputs = kernel[-2:]
    positions = x[0] * math.prod(window.out_shape(x[1:-1]))
    if _suits_shifts(inputs, outputs, groups, window, positions):
        return _by_shifts
    if groups > 1 or dtypes.kind(dtype) != "f":  # Narrow integers would lose YNNPACK's kernel.
        return None
    is_plain = max(*window.window_strides, *window.window_dilation) == 1
    is_large = positions * math.prod(kernel) >= LEAST_DENSE_WORK
    if is_large and is_plain and window.size > 1 and window.base_dilation == window.window_dimensions:
        return _by_tiles
    has_few_outputs = outputs <= _FEW_OUTPUTS and 1 < window.size <= min(MOST_TERMS, 4 * inputs // outputs)
    if is_large and has_few_outputs and inputs >= LANES and max(*window.window_strides, *window.base_dilation) == 1:
        return _multiply_then_shift
    if steps.can_fold(x, window):
        return _with_fewer_axes
    return _on_a_plane if dtype == dtypes.float64 and window.base_dilation == (1,) else None
