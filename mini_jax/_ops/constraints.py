"""Stating how a value lies on a mesh."""

from collections.abc import Iterable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._backend.executable import executable_for, resharded
from mini_jax._backend.sites import is_settled, site_of
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.primitive import Primitive, linear_in_first
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._ops.families import Dims
from mini_jax._sharding.devices import placement_for
from mini_jax._sharding.mesh import Mesh, ambient, as_names, with_current_devices
from mini_jax._sharding.partition_spec import UNCONSTRAINED, axes_in, axes_named, for_cotangent, with_entry
from mini_jax._sharding.shardings import NamedSharding, check_fits, explicit_part, space_of

__all__ = ["for_here", "pcast_p", "pvary", "pvary_p", "reshard_p", "sharding_constraint_p", "typed_like"]


class _Annotation(Primitive):
    """Returns its operand's values under another type or layout."""

    propagates, linear_in = False, linear_in_first
    mask_role = "carries"

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), self.bind(*tangents, **params)

    def transpose(self, cotangent: Any, x: Any, **params: Any) -> list[Any]:
        return [cotangent]  # Transposition gives each cotangent the type of its variable.


class _Relabel(_Annotation):
    """Changes only what the type says about manual axes."""

    def impl(self, x: Array, **params: Any) -> Array:
        return x

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, **params: Any) -> Value:
        return x

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, Any]:
        return self.bind(*args, **params), dims[0]


class _Vary(_Relabel):
    def infer(self, x: ShapedArray, *, axes: frozenset) -> ShapedArray:
        return x.update(mesh_type=x.mesh_type.varying_also(axes))


class _Cast(_Relabel):
    """Reads the blocks along the `unreduced` axes as the terms of a sum, and says which axes are `reduced`."""

    def infer(self, x: ShapedArray, *, unreduced: frozenset, reduced: frozenset) -> ShapedArray:
        return x.update(mesh_type=x.mesh_type.cast(unreduced, reduced))


class _Reshard(_Annotation):
    def infer(self, x: ShapedArray, *, sharding: NamedSharding, is_open: bool = False) -> ShapedArray:
        return x.update(sharding=sharding, memory_space=space_of(sharding))

    def impl(self, x: ArrayImpl, *, sharding: NamedSharding) -> Array:
        wanted = sharding.mesh
        if not isinstance(wanted, Mesh):
            known = (x._placement.mesh if x.committed else None) or with_current_devices(wanted)
            if not isinstance(known, Mesh) or known.size != wanted.size:
                raise ValueError(f"{sharding} has no devices to put an array on. Use a Mesh, or call set_mesh.")
            sharding = sharding.update(mesh=wanted._on(known))
        if not is_settled(sharding):
            program = trace_to_jaxpr(lambda y: [self.bind(y, sharding=sharding)], [x.aval])
            return executable_for(program, self.name, site_of(program, [x], placement_for(sharding).whole))([x])[0]
        check_fits(sharding, x.shape, f"{self.name}: the array")
        return resharded(x, placement_for(sharding))

    def lower(
        self, emit: Emitter, out: ShapedArray, x: Value, *, sharding: NamedSharding, is_open: bool = False
    ) -> Value:
        return emit.constrain(x, sharding, is_open)

    def transpose(self, cotangent: Any, x: Any, *, sharding: NamedSharding) -> list[Any]:  # type: ignore[override]
        # What was gathered has its cotangent made whole first. Asked for blocks at once, XLA may take a detour.
        if self is sharding_constraint_p or x.aval.mesh_type.splitting.difference(axes_named(sharding.spec)):
            return [self.bind(cotangent, sharding=sharding.update(spec=for_cotangent(sharding.spec)))]
        return [cotangent]

    def batch_over(self, axis: Any, args: Sequence[Any], dims: Any, /, *, sharding: NamedSharding) -> tuple[Any, Any]:
        (x,), (dim,) = args, dims
        names = as_names(axis.spmd_name)
        if clash := set(names).intersection(axes_in(sharding.spec)).difference(sharding.mesh.explicit_axes):
            raise ValueError(f"vmap's spmd_axis_name takes the axes {clash}, so {sharding.spec} cannot use them too.")
        taken = {*axes_named(sharding.spec), *sharding.mesh.manual_axes}
        names = names or as_names(x.aval.sharding.spec[dim])
        names = tuple([name for name in names if name in sharding.mesh.shape and name not in taken])
        entry = names or (UNCONSTRAINED if self is sharding_constraint_p and sharding.mesh.auto_axes else None)
        return self.bind(x, sharding=sharding.update(spec=with_entry(sharding.spec, dim, entry))), dim


pvary_p, pcast_p = _Vary("pvary"), _Cast("pcast")
reshard_p, sharding_constraint_p = _Reshard("reshard"), _Reshard("sharding_constraint")


def for_here(sharding: NamedSharding, caller: str) -> NamedSharding:
    """Returns a user's sharding as it applies inside any enclosing `shard_map`."""
    mesh = ambient().abstract
    if not mesh.manual_axes:
        return sharding
    if sharding.mesh.shape_tuple != mesh.shape_tuple or not set(axes_named(sharding.spec)).isdisjoint(mesh.manual_axes):
        raise ValueError(f"{caller}: inside shard_map, a sharding may use only the axes of {mesh} that are not manual.")
    return sharding.update(mesh=mesh)


def pvary(x: Array, axes: Iterable[Any]) -> Array:
    """Returns `x`, typed as varying over these manual axes too."""
    return pvary_p.bind(x, axes=more) if (more := frozenset(axes) - x.aval.vma) else x


def typed_like(x: Array, aval: ShapedArray) -> Array:
    """Returns `x` with the explicit sharding and the reduced axes of `aval`, varying and unreduced at least as it is.

    Blocks that vary become the terms of a sum. Any other value stays what it is.
    """
    if x.aval.explicit != explicit_part(aval.explicit, x.ndim):
        x = reshard_p.bind(x, sharding=aval.explicit or x.aval.sharding.update(spec=[None] * x.ndim))
    x, (_, unreduced, reduced) = pvary(x, aval.vma), aval.mat
    if (terms := unreduced & x.aval.vma) or x.aval.mat.reduced - unreduced != reduced - x.aval.vma:
        x = pcast_p.bind(x, unreduced=terms, reduced=reduced)
    if whole := unreduced - x.aval.mat.unreduced:
        x = ops.add(x, pcast_p.bind(ops.scalar(0, x.dtype, True), unreduced=whole, reduced=frozenset()))
    return x
