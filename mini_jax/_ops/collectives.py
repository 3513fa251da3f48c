"""Communication along an axis that `vmap` names. These have only batching rules to run by."""

from collections.abc import Hashable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Primitive, linear_in_first
from mini_jax._core.types import ShapedArray
from mini_jax._ops.families import Dims, batch_at
from mini_jax._ops.mesh_collectives import extreme_jvp

__all__ = ["all_gather", "axis_index", "pmax_p", "pmin_p", "psum_p"]


class _Collective(Primitive):
    def uses_axis(self, name: Hashable, params: dict[str, Any]) -> bool:
        return name is not None and name == params["axis_name"]

    def _unbound(self, *args: Any, axis_name: Hashable, **params: Any) -> Any:
        raise NameError(f"{self.name} needs an axis named {axis_name!r}. Pass axis_name={axis_name!r} to vmap.")

    impl = lower = _unbound

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), self.bind(*tangents, **params)


class _AllReduce(_Collective):
    def __init__(self, name: str, reduction: str) -> None:
        super().__init__(name)
        self.reduction = reduction

    def infer(self, x: ShapedArray, *, axis_name: Hashable) -> ShapedArray:
        return x

    def batch_over(self, axis: Any, args: Sequence[Any], dims: Dims, /, *, axis_name: Hashable) -> tuple[Any, Any]:
        (x,), (dim,) = args, dims
        if axis.name != axis_name:
            return self.bind(x, axis_name=axis_name), dim
        if dim is None:
            return ops.mul(x, axis.size) if self is psum_p else x, None
        return getattr(ops, self.reduction)(x, [dim]), None


class _Sum(_AllReduce):
    linear_in = linear_in_first

    def transpose(self, cotangent: Any, x: Any, *, axis_name: Hashable) -> list[Any]:
        return [self.bind(cotangent, axis_name=axis_name)]


class _Extreme(_AllReduce):
    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return extreme_jvp(self, psum_p, primals[0], tangents[0], params)


class _AllGather(_Collective):
    linear_in = linear_in_first

    def infer(self, x: ShapedArray, *, axis_name: Hashable, size: Any) -> ShapedArray:
        return x.update((size, *x.shape))

    def transpose(self, cotangent: Any, x: Any, *, axis_name: Hashable, size: Any) -> list[Any]:
        return [ops.take_row(psum_p.bind(cotangent, axis_name=axis_name), axis_index_p.bind(axis_name=axis_name))]

    def batch_over(
        self, axis: Any, args: Sequence[Any], dims: Dims, /, *, axis_name: Hashable, size: Any
    ) -> tuple[Any, Any]:
        if axis.name == axis_name:
            return batch_at(args[0], dims[0], size), None
        return self.bind(*args, axis_name=axis_name, size=size), dims[0] + 1  # type: ignore[operator]


class _AxisIndex(_Collective):
    def infer(self, *, axis_name: Hashable) -> ShapedArray:
        return ShapedArray((), dtypes.int32)

    def batch_over(self, axis: Any, args: Sequence[Any], dims: Dims, /, *, axis_name: Hashable) -> tuple[Any, int]:
        return ops.iota(dtypes.int32, (axis.size,)), 0


psum_p, pmax_p, pmin_p = _Sum("psum", "reduce_sum"), _Extreme("pmax", "reduce_max"), _Extreme("pmin", "reduce_min")
all_gather_p, axis_index_p = _AllGather("all_gather"), _AxisIndex("axis_index")


def all_gather(x: Array, name: Hashable) -> Array:
    """Returns every element's `x`, stacked along a new leading axis."""
    return all_gather_p.bind(x, axis_name=name, size=context.named_axis_size(name))


def axis_index(name: Hashable) -> Array:
    context.named_axis_size(name)  # Raises if there is no such axis.
    depth = max(i for i, axis in enumerate(context.state.axes) if axis[0] == name)
    position = context.state.positions.get(depth)  # There is one along an axis of a kernel's grid.
    return axis_index_p.bind(axis_name=name) if position is None else position
