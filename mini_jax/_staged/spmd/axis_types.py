"""Changing how arrays lie on a mesh, and who decides that, in the middle of a computation."""

import functools
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.context import state
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import like
from mini_jax._core import tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.equivalence import reused
from mini_jax._core.sharing import new_result
from mini_jax._core.staging import lift_constants, trace_to_jaxpr
from mini_jax._ops.promotion import require_free_order
from mini_jax._sharding.layouts import Format
from mini_jax._sharding.mesh import AxisType, Mesh, ambient, ambient_with, as_names, current_mesh
from mini_jax._sharding.partition_spec import PartitionSpec
from mini_jax._sharding.shardings import (
    NamedSharding,
    as_sharding,
    check_divides,
    check_fits,
    explicit_part,
    in_full,
    keeping_type,
)
from mini_jax._staged.call import fused_call


def _laid_out(primitive: Any, xs: Any, shardings: Any, caller: str) -> Any:
    leaves, treedef = tree.flatten(xs)

    def lay_out(leaf: Any, target: Any) -> Array:
        x = to_array(leaf, f"{caller}: each leaf")
        if isinstance(target, Format):
            return ops.in_layout(lay_out(x, target.sharding), target.layout, caller)
        sharding = as_sharding(target, caller)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            return ops.place(x, sharding, caller)
        check_fits(sharding, x.shape, f"{caller}: the array", evenly=primitive is ops.reshard_p)
        check_divides(sharding, x.shape, f"{caller}: the array")
        sharding = in_full(ops.for_here(sharding, caller), x.ndim)
        if primitive is ops.sharding_constraint_p and sharding.mesh.auto_axes and not explicit_part(sharding, x.ndim):
            sharding = keeping_type(sharding, x.aval)
        return primitive.bind(x, sharding=sharding)

    targets = tree.broadcast_prefix(
        shardings, treedef, lambda node: node is None, ("the shardings", f"the tree given to {caller}")
    )
    results: list[Array] = []
    try:
        results += map(lay_out, leaves, targets)
    except ValueError as error:
        raise tree.at_leaf(error, treedef, len(results)) from None
    return treedef.unflatten(results)


@api_boundary
@new_result
def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """Returns a pytree of arrays that the compiler must lay out as `shardings` says, as it must their cotangents."""
    return _laid_out(ops.sharding_constraint_p, x, shardings, "with_sharding_constraint")


@api_boundary
def reshard(xs: Any, out_shardings: Any, *, reduction_order: str | None = None) -> Any:
    """Returns a pytree of arrays with other shardings, which on explicit axes become part of their types."""
    require_free_order("reshard", reduction_order)
    return _laid_out(ops.reshard_p, xs, out_shardings, "reshard")


def summed_at(compute: Callable[[], Array], out_sharding: Any, caller: str) -> Array:
    """Returns the result of a sum at a user's `out_sharding`.

    If that is unreduced, the two are one program even outside `jit`, as otherwise the sum would be finished first.
    """
    if out_sharding is None:
        return compute()
    if state.trace is not state.eager or not getattr(getattr(out_sharding, "spec", out_sharding), "unreduced", None):
        return ops.place(compute(), out_sharding, caller)
    traced = trace_to_jaxpr(lambda: [ops.place(compute(), out_sharding, caller)], [], caller)
    program, arrays = lift_constants(traced, lambda _: True)
    return fused_call(reused(summed_at, program, arrays, caller), arrays, caller)[0]


def _retyped(axes: Any, axis_type: AxisType, caller: str) -> Any:
    """Returns a context manager within which some axes of the current mesh have another type."""
    concrete, mesh, *_ = ambient()
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    names = free if axes is None else as_names(axes)
    if manual := set(names).intersection(mesh.manual_axes):
        raise NotImplementedError(f"{caller} cannot change the axes {manual}, which an enclosing shard_map maps over.")
    if mesh.empty or not set(names) <= set(free):
        raise ValueError(f"{caller} needs a current mesh that has the axes {names}, but it is {mesh}. Call set_mesh.")
    changes = dict.fromkeys(names, axis_type)
    return ambient_with(
        abstract=mesh.update_axis_types(changes), concrete=concrete and concrete.update_axis_types(changes)
    )


def _with_a_mesh(shardings: Any) -> Any:
    """Returns a context manager within which the shardings' mesh is current, unless another is already."""
    meshes = [sharding.mesh for sharding in tree.leaves(shardings) if isinstance(sharding, NamedSharding)]
    if not meshes or not ambient().abstract.empty:
        return ambient_with()
    return ambient_with(abstract=meshes[0].abstract_mesh, concrete=meshes[0] if isinstance(meshes[0], Mesh) else None)


def _on_current_mesh(x: Any) -> Any:
    """Keeps an array's layout, but types it by the current mesh."""
    if not isinstance(x, Array) or x.aval.explicit is None:
        return x
    mesh, spec = current_mesh(), x.aval.explicit.spec
    spec = spec.update(
        unreduced=spec.unreduced.difference(mesh.auto_axes), reduced=spec.reduced.difference(mesh.auto_axes)
    )
    return ops.reshard_p.bind(x, sharding=NamedSharding(mesh, spec))


def _required(given: Any, name: str, caller: str) -> Any:
    if given is None:
        raise TypeError(f"{caller} needs {name}=, either where it wraps the function or where that is called.")
    if wrong := [s for s in tree.leaves(given) if not isinstance(s, PartitionSpec | NamedSharding)]:
        raise TypeError(f"{caller}: {name} holds PartitionSpecs or NamedShardings, not {wrong[0]!r}.")
    return tree.map(lambda s: s if isinstance(s, PartitionSpec) else s.spec, given)


def auto_axes(f: Callable | None = None, /, *, axes: Any = None, out_sharding: Any = None) -> Callable:
    """Returns `f` with some mesh axes, by default all, left to the compiler inside. `out_sharding` types its result."""
    if f is None:
        return functools.partial(auto_axes, axes=axes, out_sharding=out_sharding)

    @like(f)
    def automatic(*args: Any, out_sharding: Any = out_sharding, **kwargs: Any) -> Any:
        specs = _required(out_sharding, "out_sharding", "auto_axes")
        with _with_a_mesh(out_sharding):
            if axes is None and ambient().abstract.empty:
                return f(*args, **kwargs)
            with _retyped(axes, AxisType.Auto, "auto_axes"):
                result = f(*tree.map(_on_current_mesh, args), **tree.map(_on_current_mesh, kwargs))
            return reshard(result, specs)

    return automatic


def explicit_axes(f: Callable | None = None, /, *, axes: Any = None, in_sharding: Any = None) -> Callable:
    """Returns `f` with some mesh axes, by default all, explicit inside. `in_sharding` types its arguments."""
    if f is None:
        return functools.partial(explicit_axes, axes=axes, in_sharding=in_sharding)

    @like(f)
    def explicit(*args: Any, in_sharding: Any = in_sharding, **kwargs: Any) -> Any:
        specs = _required(in_sharding, "in_sharding", "explicit_axes")
        with _with_a_mesh(in_sharding):
            with _retyped(axes, AxisType.Explicit, "explicit_axes"):
                result = f(*reshard(args, specs), **kwargs)
            return tree.map(_on_current_mesh, result)

    return explicit
