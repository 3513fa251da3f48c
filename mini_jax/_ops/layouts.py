"""Stating the layout of a value."""

from collections.abc import Sequence
from typing import Any

from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._backend.executable import resharded
from mini_jax._base.tracebacks import api_boundary
from mini_jax._core import tree
from mini_jax._core.array import Array, ArrayImpl, to_array
from mini_jax._core.sharing import new_result
from mini_jax._core.types import ShapedArray
from mini_jax._ops.conversion import Identity
from mini_jax._ops.families import Dims
from mini_jax._sharding.layouts import Layout, check_layout, minor_to_major

__all__ = ["in_layout", "layout_constraint_p"]


class _LayoutConstraint(Identity):
    def impl(self, x: ArrayImpl, *, layout: Layout) -> Array:
        check_layout(layout, x.shape, f"An array of type {x.aval}", x._placement.platform)
        return resharded(x, x._placement.laid_out(x.aval, layout))

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, layout: Layout) -> Value:
        check_layout(layout, out.shape, f"A value of type {out}", emit.platform)
        order = [minor_to_major(layout, out)]
        attributes = syntax.custom_call("LayoutConstraint", '""', order, order, [], False, api_version=1)
        return emit.op("stablehlo.custom_call", [x], out, attributes)

    def transpose(self, cotangent: Any, x: Any, *, layout: Layout) -> list[Any]:
        return [self.bind(cotangent, layout=layout)]

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, Any]:
        (x,), layout, dim = args, params["layout"], dims[0] or 0
        order = [dim, *[axis + (axis >= dim) for axis in layout.major_to_minor]]
        return self.bind(x, layout=layout.update(major_to_minor=order)), dim


layout_constraint_p = _LayoutConstraint("layout_constraint")


def in_layout(x: Array, layout: Any, caller: str) -> Array:
    """Returns `x` in a user's layout, unless that is None."""
    if layout is None:
        return x
    if not isinstance(layout, Layout):
        raise ValueError(f"{caller} needs a Layout that orders the dimensions, not {layout!r:.80}.")
    check_layout(layout, x.shape, f"{caller}: the array")
    return layout_constraint_p.bind(x, layout=layout)


@api_boundary
@new_result
def with_layout_constraint(x: Any, layouts: Any) -> Any:
    """Returns a pytree of arrays that must have these `Layout`s, as must their cotangents. None leaves one free."""
    caller, (leaves, treedef) = "with_layout_constraint", tree.flatten(x)
    wanted = tree.broadcast_prefix(
        layouts, treedef, lambda node: node is None, ("layouts", f"the tree given to {caller}")
    )
    arrays = [to_array(leaf, f"{caller}: each leaf") for leaf in leaves]
    return treedef.unflatten([in_layout(array, layout, caller) for array, layout in zip(arrays, wanted)])
