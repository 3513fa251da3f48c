"""The general tensor product."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op, is_exotic
from mini_jax._core.types import ShapedArray, without
from mini_jax._core.zeros import is_linear, is_nonzero, zero_for
from mini_jax._ops.families import Dims, past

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


def _roles(ndim: int, contracted: tuple, batch: tuple) -> tuple[tuple, tuple, tuple]:
    """Returns an operand's batch, free and contracted axes."""
    return batch, without(range(ndim), contracted + batch), contracted


def _both_roles(x: ShapedArray, y: ShapedArray, numbers: DimensionNumbers) -> list[tuple[tuple, tuple, tuple]]:
    return [_roles(aval.ndim, contracted, batch) for aval, contracted, batch in zip((x, y), *numbers)]


def _sizes(aval: ShapedArray, axes: Sequence[int]) -> list[Any]:
    return [aval.shape[axis] for axis in axes]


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
        if preferred_element_type is None:
            self.require(dtypes.ANY, x, y)
        (batch, x_free, _), (_, y_free, _) = _both_roles(x, y, dimension_numbers)
        dtype = x.dtype if preferred_element_type is None else preferred_element_type
        return ShapedArray(_sizes(x, batch + x_free) + _sizes(y, y_free), dtype, x.weak_type and y.weak_type)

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
        if x.aval.dtype != y.aval.dtype or x.aval.kind != out.kind:
            x, y = emit.convert(x, out.dtype), emit.convert(y, out.dtype)
        fields = [
            f"{side}_{role}_dimensions = {syntax.ints(axes)}"
            for role, pair in zip(("batching", "contracting"), reversed(dimension_numbers))
            for side, axes in zip(("lhs", "rhs"), pair)
            if axes
        ]
        attributes = f"dot_dimension_numbers = #stablehlo.dot<{', '.join(fields)}>"
        if precision is not None:
            attributes += f", precision_config = {syntax.ints(f'#stablehlo<precision {p.name}>' for p in precision)}"
        return emit.op("stablehlo.dot_general", [x, y], out, attributes)

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        if any(map(is_exotic, (*avals, out))):
            return None
        (x_batch, x_free, x_sum), (y_batch, y_free, y_sum) = _both_roles(*avals, params["dimension_numbers"])  # type: ignore[call-arg]
        x_groups, y_groups = (x_batch, x_free, x_sum), (y_batch, y_sum, y_free)
        x_order, y_order = sum(x_groups, ()), sum(y_groups, ())
        x_shape, y_shape = (
            [math.prod(_sizes(a, axes)) for axes in groups] for a, groups in zip(avals, (x_groups, y_groups))
        )
        inexact = out.kind in dtypes.INEXACT
        dtype = (
            np.result_type(
                np.float32, *(a.dtype for a in (*avals, out) if a.dtype.itemsize > 2 and a.kind in dtypes.INEXACT)
            )
            if inexact
            else out.dtype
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

    `precision` is None or a pair of `Precision`s. Operands of different dtypes need a `result_dtype`.
    """
    return dot_general_p.bind(x, y, dimension_numbers=numbers, precision=precision, preferred_element_type=result_dtype)
