"""`shard_map` and `smap`."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from mini_jax._backend.executable import resharded
from mini_jax._base import config, errors, source
from mini_jax._base.context import state
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import like, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.equivalence import reused
from mini_jax._core.functions import Call, check_callable
from mini_jax._core.jaxpr import ClosedJaxpr, subprograms
from mini_jax._core.refs import has_refs
from mini_jax._core.staging import StagingTrace, lift_constants
from mini_jax._sharding.devices import placement_for
from mini_jax._sharding.mesh import AbstractMesh, AnyMesh, Mesh, current_mesh, get_abstract_mesh
from mini_jax._sharding.partition_spec import UNCONSTRAINED, PartitionSpec, axes_named, restricted, with_entry
from mini_jax._sharding.shardings import NamedSharding, check_fits
from mini_jax._staged import retyping
from mini_jax._staged.bodies import made_at
from mini_jax._staged.spmd.eager import EagerBlocks, EagerBody
from mini_jax._staged.spmd.manual import ManualRegion, shard_map_p
from mini_jax._transforms.discharge import discharge, values_of, write_back


class _Infer:
    def __repr__(self) -> str:
        return "Infer"


INFER: Any = _Infer()


def _is_none(node: Any) -> bool:
    return node is None


def _mesh_for(given: AnyMesh | None) -> AnyMesh:
    """Returns the mesh to map over, with the axis types that hold here."""
    if given is not None and not isinstance(given, Mesh | AbstractMesh):
        raise TypeError(f"shard_map: mesh must be a Mesh or an AbstractMesh, not {given!r:.80}.")
    here, mesh = get_abstract_mesh(), current_mesh() if given is None else given
    if mesh.empty:
        raise ValueError("shard_map needs a mesh with at least one axis. Pass mesh=, or call set_mesh(mesh).")
    if not here.empty and here.shape_tuple != mesh.shape_tuple:
        raise ValueError(f"shard_map was given {mesh}, but the current mesh is {here}. Leave out mesh= to use that.")
    return here if here.manual_axes else mesh


def _region(mesh: AnyMesh, axis_names: Collection[Hashable], checked: bool) -> ManualRegion:
    free = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    if not set(axis_names) <= set(mesh.axis_names):
        raise ValueError(f"shard_map: axis_names is {set(axis_names)}, but the mesh has only {mesh.axis_names}.")
    if not set(axis_names) <= set(free):
        raise ValueError(f"shard_map: some of {set(axis_names)} are manual already, in an enclosing shard_map.")
    return ManualRegion(mesh.abstract_mesh, mesh._in_order(axis_names or free), checked)


def _check_specs(specs: Any, name: str, region: ManualRegion) -> None:
    for spec in tree.leaves(specs):
        if spec is INFER and name == "in_specs":
            continue
        if not isinstance(spec, PartitionSpec):
            raise TypeError(f"shard_map: {name} must be a PartitionSpec or a pytree of them, but holds {spec!r}.")
        if UNCONSTRAINED in spec or not set(axes_named(spec)) <= set(region.axes):
            raise ValueError(f"shard_map: {name} has {spec}, but may name only the axes it maps over, {region.axes}.")
        try:
            NamedSharding(region.outer, spec)
        except ValueError as error:
            raise ValueError(f"shard_map: in {name}, {error}") from None


def _inferred(x: Array, region: ManualRegion) -> PartitionSpec:
    if auto := [name for name in region.axes if name not in region.outer.explicit_axes]:
        raise TypeError(f"shard_map needs in_specs, as types do not say how arrays lie on the Auto axes {auto}.")
    return restricted(x.aval.sharding.spec, region.axes, x.ndim)


def _check_outputs(call: Call, program: ClosedJaxpr, specs: Sequence[Any], region: ManualRegion) -> None:
    for i, (aval, spec) in enumerate(zip(program.out_avals, specs)):
        if spec is None:
            problem = "is an array, but out_specs has None for it. Use P() for a value that every device has."
        elif len(spec) > aval.ndim:
            problem = f"is {aval}, with fewer dimensions than its {spec} has entries. x[None] adds one to stack along."
        elif differing := [name for name in region.unnamed(spec) if name in aval.vma]:
            problem = (
                f"may differ along the axes {differing}, but its {spec} says that it is the same there. "
                "Name them in out_specs, reduce it with psum or pmean, or pass check_vma=False."
                f"{made_at(program, i)}"
            )
        elif terms := aval.mat.unreduced.intersection(region.axes) - spec.unreduced:
            problem = f"is unreduced over {set(terms)}, but its {spec} is not. Say so there, or sum it with psum."
        elif region.checked and (same := spec.unreduced - aval.vma - aval.mat.unreduced):
            problem = (
                f"is the same along the axes {set(same)}, but its {spec} takes each device's as a term of a sum. "
                "If that is meant, pass it through pcast(..., to='varying')."
            )
        else:
            continue
        raise errors.located(ValueError(f"{call.title}: the {tree.leaf_paths(call.out_tree, 'result')[i]} {problem}"))


def _check_writes(
    call: Call, program: ClosedJaxpr, written: Sequence[Any], specs: Sequence[Any], region: ManualRegion
) -> None:
    for i, (ref, aval, spec) in enumerate(zip(written, program.out_avals, specs)):
        if differing := [name for name in region.unnamed(spec) if name in aval.vma]:
            message = (
                f"{call.title}: devices may write different values along the axes {differing} to {ref._title()}, "
                f"which they share. Pass it split over those, or reduce with psum first.{made_at(program, i)}"
            )
            raise errors.located(ValueError(message))


def _check_casts(call: Call, program: ClosedJaxpr) -> None:
    """Raises where a float that depends on the inputs comes to vary by meeting one that does."""
    derived = set(program.jaxpr.invars)
    for eqn in program.eqns:
        if derived.isdisjoint(eqn.invars):
            continue
        derived.update(eqn.outvars)
        for inner in subprograms(eqn.params):
            _check_casts(call, inner)
        varying = frozenset().union(*[atom.aval.vma for atom in eqn.invars])
        for atom in eqn.invars if eqn.primitive.propagates else ():
            if atom in derived and atom.aval.kind in dtypes.INEXACT and (missing := varying - atom.aval.vma):
                where = f" at {source.describe(eqn.source_info)}" if eqn.source_info else ""
                raise ValueError(
                    f"{call.title}: {eqn.primitive}{where} takes a {atom.aval} beside a value that varies over "
                    f"{set(missing)}. With auto_pcast off, pass it through pcast(..., to='varying') first."
                )


def _can_be_passed(x: Any) -> bool:
    """Whether a closed-over value can be an operand, so that the next call's is no reason to compile again."""
    return type(x) is not ArrayImpl or not x.committed or x._placement.mesh is not None


def _must_be_passed(x: Any) -> bool:
    return type(x) is not ArrayImpl or x.aval.explicit is not None


def _closed_over(x: Any, region: ManualRegion) -> PartitionSpec:
    """Returns the spec of a value from outside, which each device has whole."""
    return PartitionSpec(reduced=x.aval.mesh_type.reduced.intersection(region.axes))


def _run(
    call: Call, mesh: AnyMesh, region: ManualRegion, program: ClosedJaxpr, arrays: Any, in_specs: Any, out_specs: Any
) -> list[Array]:
    """Applies a traced body, and writes back the refs that it has changed."""
    with region.entered():
        program, tracers = lift_constants(program, _must_be_passed if state.trace.stages else _can_be_passed)
        operands, in_specs = [*tracers, *arrays], [*[_closed_over(x, region) for x in tracers], *in_specs]
        if any([x.aval.explicit for x in tracers]):  # They were traced with their types on the mesh outside.
            program = retyping.taking(program, tuple([region.block(x.aval, s) for x, s in zip(operands, in_specs)]))
        program, written = discharge(program) if has_refs(operands) else (program, ())
    if not config.auto_pcast.value:
        _check_casts(call, program)
    refs, operands = pick(written, operands), values_of(operands)
    _check_writes(call, program, refs, pick(written, in_specs), region)
    if not state.trace.stages:
        program = reused(call.fun, program, tracers, (*[eqn.primitive for eqn in program.eqns], *program.out_avals))
    params = {"jaxpr": program, "in_specs": tuple(in_specs), "out_specs": (*pick(written, in_specs), *out_specs)}
    params |= {"mesh": mesh, "manual_axes": region.axes, "check_vma": region.checked}
    results = shard_map_p.bind(*operands, **shard_map_p.retype_programs([x.aval for x in operands], params))
    return write_back(refs, results)


def _as_stated(x: Array, spec: PartitionSpec) -> Array:
    """Returns an eager result under the very spec that the user gave, rather than one that means the same."""
    if type(x) is not ArrayImpl or not isinstance(x.sharding, NamedSharding) or x.sharding.spec == spec:
        return x
    if not set(axes_named(spec)) <= x.sharding.mesh.shape.keys():
        return x
    stated = x.sharding.update(spec=spec)
    return resharded(x, placement_for(stated)) if stated.is_equivalent_to(x.sharding, x.ndim) else x


def map_call(call: Call, mesh: AnyMesh, region: ManualRegion, in_specs: Sequence[Any], out_specs: Any) -> Any:
    """Maps a call over a region, given a spec for each of its leaves."""
    arrays = call.arrays()
    in_specs = [_inferred(x, region) if spec is INFER else spec for x, spec in zip(arrays, in_specs)]
    for x, spec, name in zip(arrays, in_specs, call.leaf_names()):
        check_fits(NamedSharding(region.outer, spec), x.shape, f"{call.title}: the argument {name}")
    body = EagerBody(region, arrays, in_specs, functools.partial(_run, call, mesh, region))
    recorder = StagingTrace if state.trace.stages else functools.partial(EagerBlocks, body)
    with region.entered():
        program = call.trace([region.block(x.aval, s) for x, s in zip(arrays, in_specs)], None, recorder)
    specs = tree.broadcast_prefix(out_specs, call.out_tree, _is_none, ("out_specs", f"the result of {call.title}"))
    _check_outputs(call, program, specs, region)
    return call.out_tree.unflatten(map(_as_stated, body.run(program, body.operands, body.specs, specs), specs))


def _mapped(
    kind: str, f: Callable, args: tuple, mesh: AnyMesh, region: ManualRegion, in_specs: Any, out_specs: Any
) -> Any:
    call = Call(kind, f, args)
    given = tuple(in_specs) if isinstance(in_specs, list) else in_specs
    specs = tree.broadcast_prefix(
        given, call.in_tree.children()[0], _is_none, ("in_specs", f"the arguments of {call.title}")
    )
    if None in specs:  # Those leaves are passed as they are.
        whole, leaves = call, call.leaves

        def partly(*blocks: Any) -> Any:
            rest = iter(blocks)
            return whole.apply([x if spec is None else next(rest) for x, spec in zip(leaves, specs)])

        call = Call(kind, like(f)(partly), [x for x, spec in zip(leaves, specs) if spec is not None])
    return map_call(call, mesh, region, [spec for spec in specs if spec is not None], out_specs)


def shard_map(
    f: Callable | None = None,
    /,
    *,
    out_specs: Any,
    in_specs: Any = INFER,
    mesh: AnyMesh | None = None,
    axis_names: Collection[Hashable] = frozenset(),
    check_vma: bool = True,
) -> Callable:
    """Returns a function that runs `f` on each device's block of its arguments, and joins the blocks of the results.

    `f` communicates through collectives such as `lax.psum`. Outside `jit` it can print its blocks, and branch on a
    value that is the same on every device.

    Args:
        out_specs: A `PartitionSpec` for each result, or a prefix tree of them. Along an axis that one leaves out,
            every device must return the same block.
        in_specs: The same for the arguments; None passes one as it is. On explicit axes the types supply it.
        mesh: By default, the current one.
        axis_names: The mesh axes to map over, by default all. The compiler keeps the rest.
        check_vma: Records in types which axes each value varies over, which checks `out_specs` and saves
            communication in derivatives.
    """
    if f is None:
        options = {"in_specs": in_specs, "mesh": mesh, "axis_names": axis_names, "check_vma": check_vma}
        return functools.partial(shard_map, out_specs=out_specs, **options)
    check_callable(f, "shard_map")
    if not isinstance(axis_names, set | frozenset):
        raise TypeError(f"shard_map: axis_names is a set, such as {{'x'}}, not {axis_names!r}.")

    @like(f)
    @api_boundary
    def mapped(*args: Any) -> Any:
        region = _region(chosen := _mesh_for(mesh), axis_names, check_vma)
        _check_specs(in_specs, "in_specs", region)
        _check_specs(out_specs, "out_specs", region)
        return _mapped("shard_map", f, args, chosen, region, in_specs, out_specs)

    return mapped


def spec_along(name: Hashable, dim: int | None) -> PartitionSpec:
    """Returns the spec that splits one dimension, or none, over one axis."""
    return PartitionSpec() if dim is None else with_entry(PartitionSpec(), dim, name)


def smap(f: Callable | None = None, /, *, in_axes: Any = INFER, out_axes: Any, axis_name: Hashable) -> Callable:
    """`shard_map` over one axis of the current mesh, with the dimensions to split given as `vmap` takes them."""
    if f is None:
        return functools.partial(smap, in_axes=in_axes, out_axes=out_axes, axis_name=axis_name)
    if isinstance(axis_name, tuple | list):
        raise TypeError(f"smap maps over one axis, not {axis_name!r}; nest it, or use shard_map.")

    def spec(dim: Any) -> Any:
        if dim is not None and dim is not INFER and not (isinstance(dim, int) and dim >= 0):
            raise TypeError(f"smap: in_axes and out_axes hold None or dimensions counted from 0, not {dim!r}.")
        return dim if dim is INFER else spec_along(axis_name, dim)

    in_specs, out_specs = (tree.map(spec, axes, is_leaf=_is_none) for axes in (in_axes, out_axes))
    return shard_map(f, in_specs=in_specs, out_specs=out_specs, axis_names={axis_name})
