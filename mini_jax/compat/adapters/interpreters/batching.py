"""Rules for `vmap`. Each returns `(result, its batch dimension)`, and an unbatched dimension is None.

`primitive_batchers[p] = rule(args, dims, **params)` runs only if an argument is batched. The other two always run:
`fancy_primitive_batchers` passes the axis first, and `axis_primitive_batchers` its size, its name and None.
"""

from typing import Any as _Any

from mini_jax import _ops
from mini_jax._core.array import to_array as _to_array
from mini_jax._core.primitive import Primitive as _Primitive
from mini_jax._ops.families import all_to_front as _all_to_front
from mini_jax._ops.families import batch_at as _batch_at
from mini_jax._transforms.batching import Axis as AxisData
from mini_jax._transforms.batching import BatchTrace, BatchTracer
from mini_jax._transforms.vmappable import register_vmappable, unregister_vmappable
from mini_jax.compat._program_transforms import batch_jaxpr, batch_jaxpr_axes, batch_subtrace, zero_if_mapped
from mini_jax.compat._rules import axis_primitive_batchers, fancy_primitive_batchers, primitive_batchers
from mini_jax.compat._tracing import unmapped_aval as _unmapped_aval

not_mapped = None
moveaxis = _ops.moveaxis


def bdim_at_front(x: _Any, bdim: int | None, size: int, mesh_axis: _Any = None) -> _Any:
    """Returns `x` with its batch dimension first, broadcasting it if it has none."""
    return broadcast(x, size, 0, mesh_axis) if bdim is None else _batch_at(x, bdim, size)


def defvectorized(prim: _Primitive) -> None:
    """Gives an elementwise primitive of one operand its rule."""
    primitive_batchers[prim] = lambda args, dims, **params: (prim.bind(*args, **params), dims[0])


def defbroadcasting(prim: _Primitive) -> None:
    """Gives its rule to an elementwise primitive whose operands have one shape."""
    primitive_batchers[prim] = lambda args, dims, **params: (prim.bind(*_all_to_front(args, dims), **params), 0)


def broadcast(x: _Any, sz: int, axis: int, mesh_axis: _Any = None) -> _Any:
    """Returns `x` repeated along a new axis, which is split over an explicit `mesh_axis` if one is given."""
    batch = _batch_at(x := _to_array(x), None, sz, axis)
    if mesh_axis is None:
        return batch
    return _ops.reshard_p.bind(batch, sharding=_unmapped_aval(sz, axis, x.aval, mesh_axis).sharding)


def defreducer(prim: _Primitive) -> None:
    """Gives its rule to a primitive that reduces one operand over the parameter `axes`."""

    def rule(args: _Any, dims: _Any, *, axes: _Any, **params: _Any) -> tuple[_Any, int]:
        (x,), (dim,) = args, dims
        moved = tuple(axis + (axis >= dim) for axis in axes)
        return prim.bind(x, axes=moved, **params), dim - sum(axis < dim for axis in axes)

    primitive_batchers[prim] = rule
