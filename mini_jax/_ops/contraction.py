"""The general tensor product."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op, Target, is_exotic
from mini_jax._core.propagation import Correspondence, Types, picked
from mini_jax._core.types import ShapedArray, without
from mini_jax._core.zeros import is_linear, is_nonzero, zero_for
from mini_jax._ops.families import Dims, past
from mini_jax._ops.precision import (
    DotAlgorithm,
    DotAlgorithmPreset,
    has_algorithm,
    precision_attributes,
    spelled_out,
)

__all__ = ["dot_general", "dot_general_p"]

# ((contracted axes of x, of y), (batch axes of x, of y))
DimensionNumbers = tuple[tuple[tuple[int, ...], tuple[int, ...]], tuple[tuple[int, ...], tuple[int, ...]]]


class Bilinear(Op):
    """An operation that is linear in each of two operands, so that the product rule is its derivative."""

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        return [(0,), (1,)]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        (x, y), (tx, ty) = primals, tangents
        out = self.bind(x, y, **params)
        if out.aval.kind not in dtypes.INEXACT:
            return out, zero_for(out)
        terms = [self.bind(*pair, **params) for pair, t in (((tx, y), tx), ((x, ty), ty)) if is_nonzero(t)]
        return out, ops.add(*terms) if len(terms) == 2 else terms[0]

    def in_dtypes(self, chosen: Sequence[Any], out: ShapedArray, x: Array, y: Array, **params: Any) -> Array:
        """Computes the product with the operands, and the sum, in these three dtypes."""
        operands = map(ops.convert, (x, y), chosen)
        return ops.convert(self.bind(*operands, **params | {"preferred_element_type": chosen[2]}), out.dtype)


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


def multiplied_in(x: ShapedArray, y: ShapedArray, out: ShapedArray, precision: Any = None) -> tuple[Any, Any, Any]:
    """Returns the dtypes in which XLA takes a product's operands, and in which it sums."""
    if has_algorithm(precision, out.dtype):
        algorithm = spelled_out(precision, x.dtype, y.dtype, out.dtype)
        return algorithm[:3] if algorithm.num_primitive_operations == 1 else (algorithm.accumulation_type,) * 3
    both_fp8 = x.kind == y.kind == "f" and is_exotic(x) and is_exotic(y)
    if (x.dtype == y.dtype or both_fp8) and x.kind == out.kind:
        return x.dtype, y.dtype, max(out.dtype, x.dtype, key=_generality)
    return (max(out.dtype, x.dtype, y.dtype, key=_generality),) * 3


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


def both_roles(x: ShapedArray, y: ShapedArray, numbers: DimensionNumbers) -> list[tuple[tuple, tuple, tuple]]:
    return [_roles(aval.ndim, contracted, batch) for aval, contracted, batch in zip((x, y), *numbers)]


def _sizes(aval: ShapedArray, axes: Sequence[int]) -> list[Any]:
    return [aval.shape[axis] for axis in axes]


def _result_shape(x: ShapedArray, y: ShapedArray, numbers: DimensionNumbers) -> list[Any]:
    (batch, x_free, _), (_, y_free, _) = both_roles(x, y, numbers)
    return _sizes(x, batch + x_free) + _sizes(y, y_free)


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

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        roles = both_roles(avals[0], avals[1], params["dimension_numbers"])
        batch, free, _ = roles[position]
        return picked(avals[position].ndim, [*batch, *[None] * (position * len(roles[0][1])), *free])

    def legalizer(self, target: Target, out: ShapedArray, x: ShapedArray, y: ShapedArray, **params: Any) -> Any:
        chosen = multiplied_in(x, y, out, params["precision"])
        is_real = x.kind in dtypes.REAL and y.kind in dtypes.REAL
        if target.platform == "tpu" and is_real and not has_algorithm(params["precision"], out.dtype):
            chosen = x.dtype, y.dtype, chosen[2]  # It widens each operand as it loads it, and as little as it can.
        return None if chosen == (x.dtype, y.dtype, out.dtype) else functools.partial(self.in_dtypes, chosen)

    def lower(
        self, emit: Emitter, out: ShapedArray, x: Value, y: Value, *, dimension_numbers: Any, **params: Any
    ) -> Value:
        fields = [
            f"{side}_{role}_dimensions = {syntax.ints(axes)}"
            for role, pair in zip(("batching", "contracting"), reversed(dimension_numbers))
            for side, axes in zip(("lhs", "rhs"), pair)
            if axes
        ]
        attributes = {"dot_dimension_numbers": f"#stablehlo.dot<{', '.join(fields)}>"}
        attributes |= precision_attributes(params["precision"], x.aval.dtype, y.aval.dtype, out.dtype)
        return emit.op("stablehlo.dot_general", [x, y], out, attributes)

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
        (x_batch, x_free, x_sum), (y_batch, y_free, y_sum) = both_roles(x, y, params["dimension_numbers"])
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
        roles = both_roles(x.aval, y.aval, dimension_numbers)
        (batch, free, summed), (other_batch, other_free, other_summed) = roles[side], roles[1 - side]
        # The cotangent's axes are the batch, then x's free axes, then y's.
        start = len(batch) + (0 if side else len(free))
        numbers = (tuple(range(start, start + len(other_free))), other_free), (tuple(range(len(batch))), other_batch)
        summed = tuple(axis for _, axis in sorted(zip(other_summed, summed)))
        wide = cotangent.dtype if preferred_element_type is not None else None
        # The operands go the way round in which neither `x @ w` nor `x @ w.T` needs a transposition for a gradient.
        if side and (not summed or batch + free + summed != tuple(range(target.aval.ndim))):
            swapped: Any = tuple(pair[::-1] for pair in numbers)
            ct, axes = dot_general(other, cotangent, swapped, precision, wide), batch + summed + free
        else:
            ct, axes = dot_general(cotangent, other, numbers, precision, wide), batch + free + summed
        ct = ops.convert(ops.transpose(ct, map(axes.index, range(len(axes)))), target.aval.dtype, target.aval.weak_type)
        return [None, ct] if side else [ct, None]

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
