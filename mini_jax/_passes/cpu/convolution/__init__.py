"""Convolutions in the forms that XLA's CPU backend runs quickly.

Its fast kernel wants one group, at most two spatial axes, and many features, laid out last. `forward.py` and
`gradients.py` each take one step towards that, or towards elementwise operations, and what they write is rewritten in
turn.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import is_static
from mini_jax._ops.convolution import ConvDimensionNumbers, Convolution, in_order, inverse
from mini_jax._ops.sliding import Window
from mini_jax._passes.cpu.convolution import forward, gradients
from mini_jax._passes.cpu.convolution.steps import LEAST_WORK, kept_apart
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node


def _features_last(numbers: ConvDimensionNumbers) -> ConvDimensionNumbers:
    """Returns the permutations that lay the operands and the result out as NHWC, HWIO and NHWC."""
    lhs, rhs, out = numbers
    return ConvDimensionNumbers((lhs[0], *lhs[2:], lhs[1]), (*rhs[2:], rhs[1], rhs[0]), (out[0], *out[2:], out[1]))


def _is_legal(node: Node) -> bool:
    return node.primitive.legalizer(node.target, node.out, *node.avals, **node.params) is None


def _is_kernel_gradient(node: Node, conv: Convolution) -> bool:
    """Whether it sums over examples, as a kernel's gradient does. Either reading gives the same result."""
    lhs, rhs, out = conv.dimension_numbers
    positions, window = in_order(node.out.shape, out[2:]), in_order(node.avals[1].shape, rhs[2:])
    return conv.batch_group_count > 1 or (lhs[1] < lhs[0] and math.prod(positions) <= math.prod(window))


def _is_split_beyond(node: Node, position: int, axis: int | None) -> bool:
    return any(names for other, names in enumerate(node.split(position)) if other != axis)


def _is_worth_a_form(node: Node, conv: Convolution) -> bool:
    (x, kernel), out = node.avals, node.out
    if x.ndim < 3 or not is_static(*x.shape, *kernel.shape, *out.shape) or not _is_legal(node):
        return False
    return bool(out.size * kernel.size // kernel.shape[conv.dimension_numbers.rhs_spec[0]] >= LEAST_WORK)


def _in_form(node: Node, choose: Callable, orders: Sequence[Sequence[int]], window: Window, groups: int) -> Any:
    """Returns the chosen form, if any, between the permutations of the operands and the result that it expects."""
    dtype = ops.accumulator(node.out.dtype)
    shapes = [in_order(aval.shape, order) for aval, order in zip(node.avals, orders)]
    if (form := choose(*shapes, window, groups, dtype)) is None:
        return None

    def convolve(*operands: Array) -> Array:
        first, second = (ops.convert(ops.transpose(x, order), dtype) for x, order in zip(operands, orders))
        return ops.convert(ops.transpose(form(first, second, window), inverse(orders[2])), node.out.dtype)

    return convolve


@FASTER_FORMS.rule(ops.conv_general_dilated_p)
def choose_form_of_layer(node: Node) -> Any:
    conv = Convolution(**node.params)
    if not _is_worth_a_form(node, conv) or _is_kernel_gradient(node, conv):
        return None
    if _is_split_beyond(node, 0, conv.dimension_numbers.lhs_spec[0]) or _is_split_beyond(node, 1, None):
        return None
    orders, window = _features_last(conv.dimension_numbers), conv.window(node.avals[1].shape)
    return _in_form(node, forward.form, orders, window, conv.feature_group_count)


@FASTER_FORMS.rule(ops.conv_general_dilated_p)
def choose_form_of_gradient(node: Node) -> Any:
    conv = Convolution(**node.params)
    (x, cotangent), (lhs, rhs, out) = node.avals, conv.dimension_numbers
    if not _is_worth_a_form(node, conv) or not _is_kernel_gradient(node, conv):
        return None
    if _is_split_beyond(node, 0, lhs[1]) or _is_split_beyond(node, 1, rhs[1]):
        return None
    if conv.feature_group_count > 1 and node.scope.is_partitioned:  # A loop over sets of examples would gather them.
        return None
    orders = [(spec[1], *spec[2:], spec[0]) for spec in (lhs, rhs)] + [(*out[2:], *out[:2])]
    window = conv.window(cotangent.shape).swapped(in_order(x.shape, lhs[2:]))
    form = _in_form(node, gradients.form, orders, window, conv.batch_group_count) or node.again
    # Without the fence, XLA copies the input's windows during the forward pass, and holds them until they are used.
    return lambda *operands: form(*ops.joint_fence_p.bind(*operands))


@FASTER_FORMS.rule(ops.conv_general_dilated_p)
def move_features_last(node: Node) -> Any:
    """XLA's fast kernel needs that, and inside a loop XLA does not arrange it by itself."""
    given = node.params["dimension_numbers"]
    orders = _features_last(given)
    if not _is_legal(node) or all(list(order) == sorted(order) for order in orders):
        return None
    numbers = ConvDimensionNumbers(*(tuple(map(order.index, spec)) for order, spec in zip(orders, given)))

    def apart_if_moved(x: Array, order: Sequence[int]) -> Array:
        return x if list(order) == sorted(order) else kept_apart(x)

    def convolve(*operands: Array) -> Array:
        moved = [apart_if_moved(ops.transpose(x, order), order) for x, order in zip(operands, orders)]
        result = node.again(*moved, dimension_numbers=numbers)
        return ops.transpose(apart_if_moved(result, orders.out_spec), inverse(orders.out_spec))

    return convolve
