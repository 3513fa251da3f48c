"""Letting one program serve the lanes of a `vmap` that disagree about a branch or a loop's end."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_nonzero
from mini_jax._ops.families import Dims


class _Transparent(Primitive):
    """Outside transformations, it returns its last operand."""

    def impl(self, *args: Array) -> Array:
        return args[-1]

    def infer(self, *avals: ShapedArray) -> ShapedArray:
        return avals[-1]

    def lower(self, emit: Any, out: ShapedArray, *operands: Any) -> Any:
        return operands[-1]

    def host_kernel(self, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Any:
        return lambda *values: values[-1]


class _AnyLane(_Transparent):
    def batch(self, args: Sequence[Any], dims: Dims) -> tuple[Any, None]:
        return any_lane(ops.reduce_or(args[0], [0])), None


class _Borrow(_Transparent):
    """`active` has one axis for each `vmap`, and those lead `x` too."""

    def batch(self, args: Sequence[Any], dims: Dims) -> tuple[Any, int | None]:
        (active, x), (active_dim, dim) = args, dims
        if dim is None:
            return self.bind(ops.reduce_or(active, [active_dim]), x), None  # type: ignore[list-item]
        if active_dim is None:
            return self.bind(active, ops.moveaxis(x, dim, active.ndim)), active.ndim
        return self.bind(ops.moveaxis(active, active_dim, 0), ops.moveaxis(x, dim, 0)), 0

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        (active, x), tangent = primals, tangents[1]
        wide = ops.expand_dims(active, range(active.ndim, x.ndim))
        if active.size > 1:
            lanes = ops.reshape(ops.stop_gradient(x), (active.size, *x.shape[active.ndim :]))
            first = ops.argmax(ops.reshape(active, (active.size,)), 0, np.int32)
            x = ops.select(wide, x, ops.take_row(lanes, first))
        if is_nonzero(tangent):
            tangent = ops.select(wide, tangent, ops.zeros(tangent.aval.update(shape=())))
        return borrow_p.bind(active, x), tangent

    def transpose(self, cotangent: Any, active: Any, x: Any) -> list[Any]:
        return [None, ops.select(ops.expand_dims(active, range(active.ndim, cotangent.ndim)), cotangent, 0)]


any_lane_p, borrow_p = _AnyLane("any_lane"), _Borrow("borrow")


def any_lane(flag: Array) -> Array:
    """Returns whether a scalar is true in any lane of the enclosing `vmap`s. The result is never batched."""
    return any_lane_p.bind(flag)


def borrow(active: Array, x: Array) -> Array:
    """Returns `x`, for a computation whose result will be discarded where the scalar `active` is false.

    Under differentiation an inactive lane gets an active lane's value and no tangent. Its own value could lie
    outside the computation's domain, and zero times the resulting NaN would spoil the other lanes' gradients.
    """
    return borrow_p.bind(active, x) if x.aval.kind in "fc" else x
