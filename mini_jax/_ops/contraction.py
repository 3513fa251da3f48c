"""The general tensor product."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op, is_exotic
from mini_jax._core.propagation import Correspondence, Types, picked
from mini_jax._core.types import ShapedArray, is_static, without
from mini_jax._core.zeros import is_linear, is_nonzero, zero_for
from mini_jax._ops.families import Dims, past
from mini_jax._ops.precision import (
    DotAlgorithm,
    DotAlgorithmPreset,
    algorithm_attribute,
    precision_attribute,
    spelled_out,
)

__all__ = ["dot_general", "dot_general_p"]

# ((contracted axes of x, of y), (batch axes of x, of y))
DimensionNumbers = tuple[tuple[tuple[int, ...], tuple[int, ...]], tuple[tuple[int, ...], tuple[int, ...]]]


class Bilinear(Op):
    """An operation that is linear in each of two operands, so that the product rule is its derivative."""

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        (x, y), (tx, ty) = primals, tangents
        out = self.bind(x, y, **params)
        if out.aval.kind not in dtypes.INEXACT:
            return out, zero_for(out)
        terms = [self.bind(*pair, **params) for pair, t in (((tx, y), tx), ((x, ty), ty)) if is_nonzero(t)]
        return out, ops.add(*terms) if len(terms) == 2 else terms[0]


def _generality(dtype: Any) -> tuple[int, int]:
    return "biufc".index(dtypes.kind(dtype).replace("u", "i")), dtypes.bits(dtype)


def product_dtype(name: str, x: ShapedArray, y: ShapedArray, preferred: Any) -> Any:
    """Returns the dtype of a product: the preferred one, or else that of the operand that holds more."""
    own = max(x.dtype, y.dtype, key=_generality)
    if preferred is None:
        return own
    if dtypes.kind(preferred) not in dtypes.ANY or (
        dtypes.kind(own) in dtypes.INTEGER and _generality(preferred) < _generality(own)
    ):
        raise TypeError(f"{name}: preferred_element_type={preferred} is too narrow for the product of {x} and {y}.")
    return preferred


def widened(emit: Any, x: Any, y: Any, out: ShapedArray) -> tuple[Any, Any, Any]:
    """Returns a product's operands in dtypes that XLA multiplies, and the dtype in which it sums."""
    if emit.platform != "tpu":  # Elsewhere XLA fails to multiply integers narrower than a byte.
        x, y = (
            emit.convert(v, np.dtype("int8")) if v.aval.kind in dtypes.INTEGER and is_exotic(v.aval) else v
            for v in (x, y)
        )
    first, second = x.aval, y.aval
    both_fp8 = first.kind == second.kind == "f" and is_exotic(first) and is_exotic(second)
    if (first.dtype == second.dtype or both_fp8) and first.kind == out.kind:
        return x, y, max(out.dtype, first.dtype, key=_generality)
    dtype = max(out.dtype, first.dtype, second.dtype, key=_generality)
    return emit.convert(x, dtype), emit.convert(y, dtype), dtype


def host_dtype(avals: Sequence[ShapedArray], out: ShapedArray) -> Any:
    """Returns the dtype in which NumPy computes a product as XLA does, or None if there is none."""
    if any(is_exotic(aval) or _generality(aval.dtype)[0] > _generality(out.dtype)[0] for aval in (*avals, out)):
        return None
    if out.kind not in dtypes.INEXACT:
        return out.dtype
    wide = [aval.dtype for aval in (*avals, out) if aval.kind in dtypes.INEXACT and aval.dtype.itemsize > 2]
    return np.result_type(np.float32, *wide)


def _roles(ndim: int, contracted: tuple, batch: tuple) -> tuple[tuple, tuple, tuple]:
    """Returns an operand's batch, free and contracted axes."""
    return batch, without(range(ndim), contracted + batch), contracted


def _both_roles(x: ShapedArray, y: ShapedArray, numbers: DimensionNumbers) -> list[tuple[tuple, tuple, tuple]]:
    return [_roles(aval.ndim, contracted, batch) for aval, contracted, batch in zip((x, y), *numbers)]


def _sizes(aval: ShapedArray, axes: Sequence[int]) -> list[Any]:
    return [aval.shape[axis] for axis in axes]


def _result_shape(x: ShapedArray, y: ShapedArray, numbers: DimensionNumbers) -> list[Any]:
    (batch, x_free, _), (_, y_free, _) = _both_roles(x, y, numbers)
    return _sizes(x, batch + x_free) + _sizes(y, y_free)


def _reshaped(emit: Any, x: Any, shape: tuple) -> Any:
    return x if x.aval.shape == shape else emit.op("stablehlo.reshape", [x], x.aval.update(shape))


@functools.lru_cache(1024)
def _merge_plan(x: ShapedArray, y: ShapedArray, numbers: DimensionNumbers) -> tuple[tuple, tuple, Any]:
    """Returns the operands' shapes, and the dimension numbers, once neighbouring axes of one role are joined."""
    joined: list[set[int]] = [set(), set()]  # For each operand, the axes that join the one before them.
    for (i, j), (next_i, next_j) in itertools.pairwise(zip(*numbers[0])):
        if (next_i, next_j) == (i + 1, j + 1):
            joined[0].add(next_i)
            joined[1].add(next_j)
    shapes = []
    for aval, (_, free, _), axes in zip((x, y), _both_roles(x, y, numbers), joined):
        axes.update(axis for axis in free if axis - 1 in free)
        bounds = itertools.pairwise(without(range(aval.ndim + 1), axes))
        shapes.append(tuple(math.prod(aval.shape[start:end]) for start, end in bounds))

    def renumbered(axes: tuple, gone: set[int]) -> tuple:
        return tuple(axis - sum(other < axis for other in gone) for axis in axes if axis not in gone)

    return shapes[0], shapes[1], tuple(tuple(map(renumbered, pair, joined)) for pair in numbers)


def _with_batch_in_front(emit: Any, x: Any, y: Any, numbers: DimensionNumbers) -> tuple[Any, Any, DimensionNumbers]:
    """Moves only the batch axes, so that a product and its gradients share one copy of each operand.

    XLA would also order the other axes, for each product in its own way.
    """
    count = len(numbers[1][0])
    operands, contracted = [], []
    for value, summed, batch in zip((x, y), *numbers):
        order = batch + without(range(value.aval.ndim), batch)
        if order != tuple(range(len(order))):
            moved = value.aval.update(_sizes(value.aval, order))
            value = emit.op("stablehlo.transpose", [value], moved, f"permutation = {syntax.array(order)}")
        operands.append(value)
        contracted.append(tuple(map(order.index, summed)))
    return operands[0], operands[1], ((contracted[0], contracted[1]), (tuple(range(count)), tuple(range(count))))


def _with_axes_merged(emit: Any, x: Any, y: Any, numbers: DimensionNumbers) -> tuple[Any, Any, DimensionNumbers]:
    """Turns `[B,T,D] @ [D,E]` and its gradients into matrix products. Otherwise XLA's CPU backend copies, slowly."""
    x_shape, y_shape, numbers = _merge_plan(x.aval, y.aval, numbers)
    return _reshaped(emit, x, x_shape), _reshaped(emit, y, y_shape), numbers


def _is_many_small(x: ShapedArray, y: ShapedArray, numbers: DimensionNumbers) -> bool:
    """Whether it is a batch of products with such short sums that calling a library for each costs more than they."""
    if not numbers[1][0]:
        return False
    (x_batch, x_free, summed), (_, y_free, _) = _both_roles(x, y, numbers)
    if len(x_free) != 1 or len(y_free) != 1 or len(summed) != 1 or not is_static(*x.shape, *y.shape):
        return False
    is_plain = x.dtype == y.dtype and x.dtype in (dtypes.float32, dtypes.float64)
    return is_plain and math.prod(_sizes(x, x_batch)) >= 1024 and 0 < x.shape[summed[0]] <= 8


def _term_by_term(x: Array, y: Array, numbers: DimensionNumbers) -> Array:
    """Such a batch as elementwise operations. The batch axes come first."""
    ((i,), (j,)), last = numbers[0], x.ndim - 1
    terms = [
        ops.mul(ops.expand_dims(ops.index_axis(x, k, i), [last]), ops.expand_dims(ops.index_axis(y, k, j), [last - 1]))
        for k in range(x.shape[i])
    ]
    return functools.reduce(ops.add, terms)


def _apply_algorithm(emit: Any, x: Any, y: Any, out: ShapedArray, given: Any) -> tuple[Any, Any, Any, str]:
    """Returns the operands as an algorithm stores them, the dtype of its sum, and its attribute."""
    algorithm = spelled_out(given, x.aval.dtype, y.aval.dtype, out.dtype)
    total = algorithm.accumulation_type
    stored = algorithm[:2] if algorithm.num_primitive_operations == 1 else (total, total)
    x, y = map(emit.convert, (x, y), stored)
    if emit.platform == "cpu" and set(algorithm[:2]) != {total}:
        # The CPU has no such units. Rounded operands multiplied in the sum's type are at least as exact.
        return emit.convert(x, total), emit.convert(y, total), total, ""
    tensorfloat = str(given).startswith("TF32")
    if emit.platform == "cpu" and (tensorfloat or total not in (dtypes.float32, dtypes.float64)):
        return x, y, total, ""
    return x, y, total, f", {algorithm_attribute(algorithm, tensorfloat)}"


class _DotGeneral(Bilinear):
    def infer(
        self,
        x: ShapedArray,
        y: ShapedArray,
        *,
        dimension_numbers: DimensionNumbers,
        precision: Any,
        preferred_element_type: Any,
    ) -> ShapedArray:
        for aval, contracted, batch in zip((x, y), *dimension_numbers):
            self.require(dtypes.ANY, aval)
            named = contracted + batch
            if len(set(named)) < len(named) or not all(0 <= axis < aval.ndim for axis in named):
                raise TypeError(f"dot_general: {contracted} and {batch} must be distinct axes of {aval}.")
        for role, (x_axes, y_axes) in zip(("contracted", "batch"), dimension_numbers):
            if _sizes(x, x_axes) != _sizes(y, y_axes):
                raise TypeError(
                    f"The product of {x} and {y} needs equal sizes along its {role} axes, but axes {x_axes} of the "
                    f"first have {_sizes(x, x_axes)} and axes {y_axes} of the second have {_sizes(y, y_axes)}."
                )
        dtype = product_dtype("dot_general", x, y, preferred_element_type)
        if type(precision) is DotAlgorithmPreset and dtypes.kind(dtype) == "f":
            spelled_out(precision, x.dtype, y.dtype, dtype)  # Raises if the operands do not suit it.
        return ShapedArray(_result_shape(x, y, dimension_numbers), dtype, x.weak_type and y.weak_type)

    def becomes(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        roles = _both_roles(avals[0], avals[1], params["dimension_numbers"])
        batch, free, _ = roles[position]
        return picked(avals[position].ndim, [*batch, *[None] * (position * len(roles[0][1])), *free])

    def lower(
        self,
        emit: Any,
        out: ShapedArray,
        x: Any,
        y: Any,
        *,
        dimension_numbers: DimensionNumbers,
        precision: Any,
        preferred_element_type: Any,
    ) -> Any:
        if type(precision) in (DotAlgorithm, DotAlgorithmPreset) and out.kind == "f":
            x, y, total, attributes = _apply_algorithm(emit, x, y, out, precision)
        else:
            x, y, total = widened(emit, x, y, out)
            attributes = precision_attribute(precision)
        if emit.platform == "cpu":
            if dimension_numbers[1][0]:
                x, y, dimension_numbers = _with_batch_in_front(emit, x, y, dimension_numbers)
            x, y, dimension_numbers = _with_axes_merged(emit, x, y, dimension_numbers)
            if (
                total == x.aval.dtype
                and not emit.module.partitioned
                and _is_many_small(x.aval, y.aval, dimension_numbers)
            ):
                result = emit.apply(functools.partial(_term_by_term, numbers=dimension_numbers), x, y)
                return emit.convert(_reshaped(emit, result, out.shape), out.dtype)
        fields = [
            f"{side}_{role}_dimensions = {syntax.ints(axes)}"
            for role, pair in zip(("batching", "contracting"), reversed(dimension_numbers))
            for side, axes in zip(("lhs", "rhs"), pair)
            if axes
        ]
        attributes = f"dot_dimension_numbers = #stablehlo.dot<{', '.join(fields)}>{attributes}"
        result = ShapedArray(_result_shape(x.aval, y.aval, dimension_numbers), total)
        return emit.convert(
            _reshaped(emit, emit.op("stablehlo.dot_general", [x, y], result, attributes), out.shape), out.dtype
        )

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        if (dtype := host_dtype(avals, out)) is None or type(params["precision"]) in (DotAlgorithm, DotAlgorithmPreset):
            return None
        x, y = avals
        if (
            x.dtype == y.dtype == dtype
            and y.ndim <= 2
            and params["dimension_numbers"] == (((x.ndim - 1,), (0,)), ((), ()))
        ):
            return np.matmul
        (x_batch, x_free, x_sum), (y_batch, y_free, y_sum) = _both_roles(x, y, params["dimension_numbers"])
        x_groups, y_groups = (x_batch, x_free, x_sum), (y_batch, y_sum, y_free)
        x_order, y_order = sum(x_groups, ()), sum(y_groups, ())
        x_shape, y_shape = (
            [math.prod(_sizes(a, axes)) for axes in groups] for a, groups in zip(avals, (x_groups, y_groups))
        )

        def product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            left, right = x.transpose(x_order).reshape(x_shape), y.transpose(y_order).reshape(y_shape)
            return np.matmul(left.astype(dtype, copy=False), right.astype(dtype, copy=False)).reshape(out.shape)

        return product

    def transpose(
        self,
        cotangent: Any,
        x: Any,
        y: Any,
        *,
        dimension_numbers: DimensionNumbers,
        precision: Any,
        preferred_element_type: Any,
    ) -> list[Any]:
        if is_linear(x) and is_linear(y):
            raise NotImplementedError("dot_general is not linear in both operands at once, so it cannot be transposed.")
        side = int(is_linear(y))
        target, other = ((x, y), (y, x))[side]
        roles = _both_roles(x.aval, y.aval, dimension_numbers)
        (batch, free, summed), (other_batch, other_free, other_summed) = roles[side], roles[1 - side]
        # The cotangent's axes are the batch, then x's free axes, then y's.
        start = len(batch) + (0 if side else len(free))
        numbers = (tuple(range(start, start + len(other_free))), other_free), (tuple(range(len(batch))), other_batch)
        summed = tuple(axis for _, axis in sorted(zip(other_summed, summed)))
        wide = cotangent.dtype if preferred_element_type is not None else None
        if side:  # With the operands this way round, `x @ w` needs no transposition for either gradient.
            swapped: Any = tuple(pair[::-1] for pair in numbers)
            share, axes = dot_general(other, cotangent, swapped, precision, wide), batch + summed + free
        else:
            share, axes = dot_general(cotangent, other, numbers, precision, wide), batch + free + summed
        share = ops.convert(
            ops.transpose(share, map(axes.index, range(len(axes)))), target.aval.dtype, target.aval.weak_type
        )
        return [None, share] if side else [share, None]

    def batch(
        self, args: Sequence[Any], dims: Dims, *, dimension_numbers: DimensionNumbers, **params: Any
    ) -> tuple[Any, int]:
        contracted, batch = (
            tuple(axes if dim is None else tuple(past(axis, dim) for axis in axes) for axes, dim in zip(pair, dims))
            for pair in dimension_numbers
        )
        if None not in dims:
            numbers = contracted, tuple((dim, *axes) for dim, axes in zip(dims, batch))
            return self.bind(*args, dimension_numbers=numbers, **params), 0
        # The mapped axis is one more free axis of its operand.
        free = [(side, axis) for side in (0, 1) for axis in _roles(args[side].ndim, contracted[side], batch[side])[1]]
        position = free.index((0, dims[0]) if dims[1] is None else (1, dims[1]))  # type: ignore[arg-type]
        return self.bind(*args, dimension_numbers=(contracted, batch), **params), len(batch[0]) + position


dot_general_p = _DotGeneral("dot_general")


def dot_general(
    x: Array, y: Array, numbers: DimensionNumbers, precision: Any = None, result_dtype: Any = None
) -> Array:
    """Multiplies and sums over the contracted axes. The result has the batch axes, then x's others, then y's.

    `precision` comes from `canonical_precision`. The operands may differ in dtype.
    """
    return dot_general_p.bind(x, y, dimension_numbers=numbers, precision=precision, preferred_element_type=result_dtype)
