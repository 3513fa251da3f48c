"""Forms of a kernel's gradient. They take a layer's input, the cotangent of its result, and its window."""

import functools
import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, replaced, without
from mini_jax._ops.convolution import ConvDimensionNumbers, Convolution
from mini_jax._ops.sliding import Window, dilated
from mini_jax._passes.cpu.convolution import steps
from mini_jax._passes.cpu.convolution.steps import LANES, LEAST_DENSE_WORK, MOST_TERMS, Form
from mini_jax._staged.control_flow.scan import scan_flat

_BLOCK_INPUTS = 32  # Small groups are multiplied together up to so many inputs, and the diagonal is kept.
_MOST_COPIED = 2**24  # Elements of a depthwise gradient's windows. Beyond that, a slower loop saves memory.
_BEST_EXAMPLES = 16  # They are Eigen's vector axis. More bands than make so many only add overlap.


def _kernel_gradient(x: Array, cotangent: Array, window: Window, groups: int = 1) -> Array:
    last = x.ndim - 1
    spec = last, 0, *range(1, last)
    numbers = ConvDimensionNumbers(spec, spec, (last - 1, last, *range(last - 1)))
    return Convolution(*window.swapped(x.shape[1:last])[1:], numbers, 1, groups)(x, cotangent)


def _parts(x: Array, axis: int, count: int) -> Array:
    """Cuts an axis into equal parts, and stacks them in front."""
    return ops.moveaxis(ops.reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])), axis, 0)


def _in_turn(xs: Array, cotangents: Array, window: Window) -> Array:
    """Returns a stack of gradients. Eigen's own loop over groups would read their features one at a time."""
    return scan_flat(lambda x, g: [_kernel_gradient(x, g, window)], [], [xs, cotangents], len(xs))[0]


def _divisors(number: int, most: int) -> list[int]:
    return [each for each in range(1, min(number, max(most, 1)) + 1) if number % each == 0]


def _windows(x: Array, axis: int, count: int, stride: int, size: int, gap: int = 1) -> Array:
    """Replaces an axis by two, the position and the offset. Unlike a stack of slices, XLA fuses this."""
    if size == 1:
        return ops.expand_dims(ops.slice_axis(x, 0, dilated(count, stride), axis, stride), [axis + 1])
    table = [ops.iota(ops.index_dtype(x.shape[axis]), (count, size, 1), dim) for dim in (0, 1)]
    numbers = ops.GatherDimensionNumbers(without(range(x.ndim + 1), [axis, axis + 1]), (axis,), (axis,))
    return ops.gather(
        x, ops.add(ops.mul(table[0], stride), ops.mul(table[1], gap)), numbers, replaced(x.shape, axis, 1)
    )


def _in_bands(x: Array, cotangent: Array, window: Window, *, axis: int, length: int, groups: int) -> Array:
    """Cuts a spatial axis into bands of `length` positions, which become more examples."""
    stride, span, positions = window.window_strides[axis], window.spans[axis], cotangent.shape[1 + axis]
    x, window, count = steps.padded_along(x, window, axis), steps.unpadded_along(window, axis), positions // length
    head = ops.slice_axis(cotangent, 0, count * length, 1 + axis)
    bands = [
        ops.moveaxis(_windows(x, 1 + axis, count, length * stride, (length - 1) * stride + span), 1 + axis, 1),
        ops.moveaxis(_parts(head, 1 + axis, count), 0, 1),
    ]
    inputs, results = (ops.reshape(v, (len(v) * count, *v.shape[2:])) for v in bands)
    total = _kernel_gradient(inputs, results, window, groups)
    if count * length == positions:
        return total
    x = ops.slice_axis(x, count * length * stride, x.shape[1 + axis], 1 + axis)
    tail = ops.slice_axis(cotangent, count * length, positions, 1 + axis)
    return ops.add(total, _kernel_gradient(x, tail, window, groups))


def _by_rows(x: Array, cotangent: Array, window: Window) -> Array:
    """A depthwise gradient. One kernel sums along the last spatial axis, for every offset, and a second the rest."""
    examples, *positions, outputs = cotangent.shape
    groups, outer = x.shape[-1], len(positions) - 1
    x = ops.pad(x, 0, window.with_axis(0).with_axis(x.ndim - 1).pad_config)
    for axis in reversed(range(outer)):
        size, stride, gap = window.window_dimensions[axis], window.window_strides[axis], window.window_dilation[axis]
        x = _windows(x, 1 + axis, positions[axis], stride, size, gap)
    offsets = range(2, 2 * outer + 1, 2)
    x = ops.fence(ops.expand_dims(x, [x.ndim - 1]))
    if outputs > groups:  # The groups go last, to fill the vectors.
        cotangent = ops.reshape(cotangent, (examples, *positions, groups, outputs // groups))
        cotangent = ops.fence(ops.moveaxis(cotangent, -1, -2))
    cotangent = ops.expand_dims(ops.reshape(cotangent, (examples, *positions, outputs // groups, groups)), offsets)
    # With a large window, several examples are summed too, so that the sums take no more room than the cotangent.
    together, last = _divisors(examples, min(window.size, MOST_TERMS) // positions[-1])[-1], 2 * outer + 1
    stride, span, gap = window.window_strides[-1], window.spans[-1], window.window_dilation[-1]
    terms = [
        ops.mul(ops.slice_axis(u, i * stride, i * stride + span, last, gap), ops.slice_axis(v, i, i + 1, last))
        for u, v in zip(*[ops.unstack(_parts(each, 0, together)) for each in (x, cotangent)])
        for i in range(positions[-1])
    ]
    total = ops.reduce_sum(ops.fence(functools.reduce(ops.add, terms)), without(range(last), offsets))
    return ops.reshape(ops.moveaxis(total, -1, -2), (*window.window_dimensions, 1, outputs))


def _offset_by_offset(x: Array, cotangent: Array, window: Window) -> Array:
    """A depthwise gradient, as a loop over the first axis along which the window has several offsets."""
    axis = next(axis for axis, size in enumerate(window.window_dimensions) if size > 1)
    x, window = steps.padded_along(x, window, axis), steps.unpadded_along(window, axis)
    thin = window._replace(window_dimensions=replaced(window.window_dimensions, axis, 1))
    length = x.shape[1 + axis] - window.spans[axis] + 1

    def step(start: Array) -> list[Array]:
        gradient = _kernel_gradient(ops.take_block(x, start, length, 1 + axis), cotangent, thin, x.shape[-1])
        return [ops.add(start, window.window_dilation[axis]), gradient]

    stack = scan_flat(step, [ops.scalar(0, ops.index_dtype(*x.shape))], [], window.window_dimensions[axis])[1]
    return ops.reshape(stack, (*window.window_dimensions, 1, cotangent.shape[-1]))


def _by_blocks(x: Array, cotangent: Array, window: Window, *, groups: int) -> Array:
    """The groups' gradients lie on the diagonal of a dense one, which is computed a block at a time."""
    inputs, outputs = x.shape[-1] // groups, cotangent.shape[-1] // groups
    together = _divisors(groups, _BLOCK_INPUTS // inputs)[-1]
    xs, cotangents = (_parts(v, v.ndim - 1, groups // together) for v in (x, cotangent))
    blocks = _in_turn(xs, cotangents, window)
    blocks = ops.reshape(blocks, (len(blocks), window.size, together, inputs, together, outputs))
    pairs = ops.reshape(
        ops.transpose(blocks, (1, 3, 0, 2, 4, 5)), (window.size, inputs, len(blocks), together**2, outputs)
    )
    diagonal = ops.slice_axis(pairs, 0, together**2, 3, together + 1)
    return ops.reshape(diagonal, (*window.window_dimensions, inputs, groups * outputs))


def _set_by_set(x: Array, cotangent: Array, window: Window) -> Array:
    """A gradient for each set of examples, as `vmap` of `grad` gives."""
    sets = len(x) // len(cotangent)
    each = _in_turn(_parts(x, 0, sets), _parts(cotangent, x.ndim - 1, sets), window)
    return ops.reshape(ops.moveaxis(each, 0, -2), (*each.shape[1:-1], cotangent.shape[-1]))


def _of_adjoint(x: Array, cotangent: Array, window: Window) -> Array:
    """A transposed convolution shares its kernel with a strided one. The padding is then that one's."""
    gradient = _kernel_gradient(cotangent, x, window.adjoint(x.shape[1:-1]))
    return ops.rev(ops.moveaxis(gradient, -1, -2), range(x.ndim - 2))


def _by_product(x: Array, cotangent: Array, window: Window) -> Array:
    """Windows that do not overlap are the rows of a matrix, which is no larger than the input."""
    last, rows = x.ndim - 1, cotangent.size // cotangent.shape[-1]
    patches = window.with_axis(0).with_axis(last).patches(x, 0)
    patches = ops.transpose(patches, (*range(0, 2 * last, 2), *range(1, 2 * last, 2), 2 * last, 2 * last + 1))
    matrices = [ops.reshape(v, (rows, v.size // rows)) for v in (patches, cotangent)]
    product = ops.dot_general(matrices[0], matrices[1], (((0,), (0,)), ((), ())))
    return ops.reshape(product, (*window.window_dimensions, x.shape[-1], cotangent.shape[-1]))


def _with_fewer_axes(x: Array, cotangent: Array, window: Window) -> Array:
    slices, rest = steps.folded(x, window)
    gradient = _kernel_gradient(slices, ops.reshape(cotangent, (len(slices), *cotangent.shape[2:])), rest)
    return _parts(gradient, gradient.ndim - 2, window.window_dimensions[0])


def _depthwise_form(x: Shape, positions: int, window: Window) -> Form:
    if positions <= MOST_TERMS:
        copies = math.prod(window.window_dimensions[:-1])
        return _offset_by_offset if copies > 1 and copies * math.prod(x) > _MOST_COPIED else _by_rows
    length = _divisors(positions, MOST_TERMS)[-1]
    length = length if 2 * length >= MOST_TERMS else MOST_TERMS
    return functools.partial(_in_bands, axis=len(window.padding) - 1, length=length, groups=x[-1])


def _banded_form(examples: int, positions: int, window: Window) -> Form | None:
    """Prefers bands that leave nothing over, and then those that fill whole vectors."""
    shortest = max(2, -(-window.spans[0] // window.window_strides[0]) - 1)  # Or the overlap would exceed the band.
    counts = range(2, min(2 * _BEST_EXAMPLES // examples, positions // shortest) + 1)

    def cost(count: int) -> tuple:
        total = examples * count
        return total < LANES, positions % count > 0, total % LANES > 0, abs(total - _BEST_EXAMPLES)

    return functools.partial(_in_bands, axis=0, length=positions // min(counts, key=cost), groups=1) if counts else None


def form(x: Shape, cotangent: Shape, window: Window, groups: int, dtype: Any) -> Form | None:
    if dtypes.kind(dtype) != "f":
        return None
    if x[0] > cotangent[0]:
        return _set_by_set
    if groups == x[-1] >= LANES and window.spans[-1] <= 4 * MOST_TERMS:
        return _depthwise_form(x, cotangent[-2], window)
    if groups > 1:
        return functools.partial(_by_blocks, groups=groups)
    if max(window.base_dilation) > 1 and max(window.window_strides) == 1:
        return _of_adjoint
    is_large = math.prod(cotangent) * x[-1] * window.size >= LEAST_DENSE_WORK
    if is_large and all(span <= stride for span, stride in zip(window.spans, window.window_strides)):
        return _by_product
    if steps.can_fold(x, window):
        return _with_fewer_axes
    # Along one spatial axis, Eigen reads across examples anyway.
    return _banded_form(x[0], cotangent[1], window) if is_large and x[0] < LANES and len(x) == 4 else None
