"""Convolutions with their features last, and depthwise ones as sums of shifted products."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, reaches
from mini_jax._ops.convolution import ConvDimensionNumbers, Convolution, in_order, inverse
from mini_jax._ops.sliding import Window
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node

# Shifted products must be few enough, and the work large enough to repay the longer compilation.
_MOST_SHIFTS, _LEAST_SHIFTED_WORK = 25, 2**17


def _features_last(numbers: ConvDimensionNumbers) -> ConvDimensionNumbers:
    """Returns the permutations that lay the operands and the result out as NHWC, HWIO and NHWC."""
    lhs, rhs, out = numbers
    return ConvDimensionNumbers((lhs[0], *lhs[2:], lhs[1]), (*rhs[2:], rhs[1], rhs[0]), (out[0], *out[2:], out[1]))


def _by_shifts(x: Array, kernel: Array, window: Window) -> Array:
    """A depthwise convolution: for each offset, the shifted input times one weight for each feature."""
    weights = ops.reshape(kernel, (window.size, x.shape[-1], kernel.shape[-1] // x.shape[-1]))
    taps = window.with_axis(0).with_axis(x.ndim - 1).taps(x)
    terms = [ops.mul(ops.expand_dims(tap, [x.ndim]), ops.index_axis(weights, i)) for i, tap in enumerate(taps)]
    total = functools.reduce(ops.add, terms)
    return ops.reshape(total, (*total.shape[:-2], kernel.shape[-1]))


def _by_sums(x: Array, kernel: Array, window: Window) -> Array:
    """The gradient of a depthwise kernel: few positions, at each of which a large window is summed."""
    groups, outputs, last = x.shape[0], kernel.shape[-1], x.ndim - 1
    positions = window.swapped(x.shape[1:last])
    # Back in the layout of the forward convolution, which XLA then need not change.
    x, weights = ops.transpose(x, (last, *range(1, last), 0)), ops.moveaxis(kernel, last - 1, 0)
    weights = ops.reshape(weights, (*weights.shape[:-1], groups, outputs // groups))
    taps = positions.with_axis(0).with_axis(last).taps(x)
    sums = [ops.reduce_sum(ops.mul(ops.expand_dims(tap, [x.ndim]), weights), range(last)) for tap in taps]
    return ops.reshape(ops.stack(sums), (1, *positions.window_dimensions, outputs))


def _depthwise_form(conv: Convolution, x: ShapedArray, kernel: ShapedArray, out: ShapedArray) -> Callable | None:
    (batch, features, *_), (_, inputs, *window), (_, _, *positions) = map(
        in_order, (x.shape, kernel.shape, out.shape), conv.dimension_numbers
    )
    if conv.groups == 1 or not reaches(out.size * inputs * math.prod(window), _LEAST_SHIFTED_WORK):
        return None
    if conv.feature_group_count == features and conv.batch_group_count == 1 and math.prod(window) <= _MOST_SHIFTS:
        return _by_shifts
    return _by_sums if conv.batch_group_count == batch > 1 and math.prod(positions) <= _MOST_SHIFTS else None


def _is_legal(node: Node) -> bool:
    return node.primitive.legalizer(node.target, node.out, *node.avals, **node.params) is None


@FASTER_FORMS.rule(ops.conv_general_dilated_p)
def shift_and_multiply(node: Node) -> Any:
    conv, out = Convolution(**node.params), node.out
    if not _is_legal(node) or (form := _depthwise_form(conv, *node.avals, out)) is None:  # type: ignore[call-arg]
        return None
    orders = _features_last(conv.dimension_numbers)

    def convolve(*operands: Array) -> Array:
        window = conv.window(operands[1].shape)
        x, kernel = (
            ops.convert(ops.transpose(v, order), ops.accumulator(out.dtype)) for v, order in zip(operands, orders)
        )
        return ops.convert(ops.transpose(form(x, kernel, window), inverse(orders.out_spec)), out.dtype)

    return convolve


@FASTER_FORMS.rule(ops.conv_general_dilated_p)
def move_features_last(node: Node) -> Any:
    """XLA's fast kernel needs that, and inside a loop XLA does not arrange it by itself."""
    given = node.params["dimension_numbers"]
    orders = _features_last(given)
    if not _is_legal(node) or all(list(order) == sorted(order) for order in orders):
        return None
    numbers = ConvDimensionNumbers(*(tuple(map(order.index, spec)) for order, spec in zip(orders, given)))

    def kept_apart(x: Array, order: Sequence[int]) -> Array:
        """Or XLA would fold the transposition back into the convolution."""
        return x if list(order) == sorted(order) else ops.optimization_barrier([x])[0]

    def convolve(*operands: Array) -> Array:
        moved = [kept_apart(ops.transpose(x, order), order) for x, order in zip(operands, orders)]
        result = node.again(*moved, dimension_numbers=numbers)
        return ops.transpose(kept_apart(result, orders.out_spec), inverse(orders.out_spec))

    return convolve
