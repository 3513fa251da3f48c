"""Choosing the devices that a program runs on, and the shardings of what goes in and comes out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax._base import errors
from mini_jax._core.array import ArrayImpl
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program, subprograms
from mini_jax._core.tracing import escaped
from mini_jax._sharding.devices import Placement, default_placement, placement_for
from mini_jax._sharding.mesh import AbstractMesh, AnyMesh, Mesh, ambient, with_current_devices
from mini_jax._sharding.partition_spec import UNCONSTRAINED, PartitionSpec
from mini_jax._sharding.shardings import DEFAULT_MEMORY, NamedSharding, Sharding


class Site(NamedTuple):
    """Where a program runs. Without a mesh, `inputs` is empty, and `outputs` may be."""

    home: Placement  # Of a value that lies whole on each device.
    mesh: Any = None  # It is abstract if the program can only be lowered.
    inputs: tuple[Any, ...] = ()  # `NamedSharding`s. Only an export leaves one open, with None.
    outputs: tuple[Any, ...] = ()  # None leaves one to the compiler.
    memories: tuple[str, ...] = ()  # The kind that each input lies in. It is empty if all lie on the devices.
    result_memories: tuple[str | None, ...] = ()  # None leaves a result where the program has it.
    layouts: tuple[
        Any, ...
    ] = ()  # For each input a `Layout`, AUTO, or None for the usual. It is empty if all are None.
    result_layouts: tuple[Any, ...] = ()

    @property
    def size(self) -> int:
        return 1 if self.mesh is None else self.mesh.size


def _apart(first: Sharding, second: Sharding, what: str) -> ValueError:
    ids = [[device.id for device in sharding._devices] for sharding in (first, second)]
    order = ", in that order" if first.device_set == second.device_set else ""
    message = (
        f"One computation cannot run on both the {first._devices[0].platform} devices {ids[0]} and the "
        f"{second._devices[0].platform} devices {ids[1]}{order}, where {what} is. Bring them together with device_put."
    )
    return errors.located(ValueError(message))


def together(chosen: Placement | None, other: Placement, what: str) -> Placement:
    """Returns the home of a computation that involves both placements, which must have the same devices."""
    if chosen is not None and chosen.devices != other.devices:
        raise _apart(chosen.sharding, other.sharding, what)
    return other.whole if chosen is None or chosen.mesh is None else chosen


def common_placement(args: Sequence[Any], chosen: Placement | None = None) -> Placement:
    """Returns where an operation on these arrays runs: with the committed ones, or else at the default."""
    for arg in args:
        if type(arg) is not ArrayImpl:
            raise escaped(arg)
        if arg._placement.committed and arg._placement is not chosen:
            chosen = together(chosen, arg._placement, "an operand")
    return chosen or default_placement()


@cached_on_program
def meshes_in(program: ClosedJaxpr) -> tuple[AnyMesh, ...]:
    """Returns the meshes that a program's equations name and that its constants are committed to."""
    found = [x._placement.mesh for x in program.consts if type(x) is ArrayImpl and x._placement.committed]
    for eqn in program.eqns:
        found += [eqn.params.get("mesh"), getattr(eqn.params.get("sharding"), "mesh", None)]
        found += [mesh for inner in subprograms(eqn.params) for mesh in meshes_in(inner)]
    return tuple(dict.fromkeys(mesh for mesh in found if isinstance(mesh, Mesh | AbstractMesh)))


def _on_mesh(sharding: Any, mesh: AnyMesh) -> NamedSharding:
    """Returns a sharding on the program's devices. What is not on a mesh lies whole on each."""
    if not isinstance(sharding, NamedSharding):
        return NamedSharding(mesh, PartitionSpec())
    if isinstance(sharding.mesh, AbstractMesh) and isinstance(mesh, Mesh):
        return sharding.update(mesh=sharding.mesh._on(mesh))
    return sharding


def argument_sharding(sharding: Any, mesh: AnyMesh) -> NamedSharding:
    """Returns how a program on a mesh takes an argument that lies so."""
    return _on_mesh(sharding, mesh).with_memory_kind(DEFAULT_MEMORY)


def memory_for(aval: Any, kind: str) -> str:
    """Returns where a program keeps a value that belongs in a kind of memory. XLA moves no empty array."""
    return DEFAULT_MEMORY if kind == DEFAULT_MEMORY or aval.size == 0 else kind


@cached_on_program
def site_for(
    program: ClosedJaxpr,
    home: Placement,
    inputs: tuple[Sharding | None, ...],
    outputs: tuple[Sharding | None, ...] = (),
    meshes: tuple[AnyMesh, ...] = (),
) -> Site:
    """Returns a program's site, given its arguments' `common_placement`, the settled shardings and any other meshes."""
    typed = [aval.explicit for aval in program.in_avals + program.out_avals]
    named = [s.mesh for s in (*inputs, *outputs, *typed) if isinstance(s, NamedSharding)] + [
        *meshes_in(program),
        *meshes,
    ]
    chosen = home if home.committed else None
    for mesh in named:
        if isinstance(mesh, Mesh):
            chosen = together(chosen, placement_for(NamedSharding(mesh, PartitionSpec())), f"the mesh {mesh}")
    home = chosen or home
    kinds = tuple(
        [memory_for(aval, s.memory_kind) if s else DEFAULT_MEMORY for s, aval in zip(inputs, program.in_avals)]
    )
    memories = kinds if set(kinds) - {DEFAULT_MEMORY} else (), tuple([s.memory_kind if s else None for s in outputs])
    if (mesh := home.mesh or next(iter(named), None)) is None:
        return Site(home, None, (), outputs, *memories)
    mesh = mesh if isinstance(mesh, Mesh) else with_current_devices(mesh)
    if home.committed and mesh.size != len(home.devices) or any(other.size != mesh.size for other in named):
        sizes = ", ".join(map(str, dict.fromkeys(named)))
        raise errors.located(ValueError(f"A computation on {len(home.devices)} devices cannot use the meshes {sizes}."))
    if isinstance(mesh, Mesh):
        current = ambient().concrete
        mesh = current if current is not None and current._flat == mesh._flat else mesh
        home = placement_for(NamedSharding(mesh, PartitionSpec()))
    results = list(outputs or [None] * len(program.out_avals))
    for i, aval in enumerate(program.out_avals):
        is_typed = (aval.sharding.mesh if aval.explicit else mesh).are_all_axes_explicit or aval.mesh_type.unreduced
        if results[i] is None and is_typed:
            results[i] = aval.explicit or NamedSharding(mesh, PartitionSpec(*[None] * aval.ndim))
    arguments = [argument_sharding(s or aval.explicit, mesh) for s, aval in zip(inputs, program.in_avals)]
    return Site(home, mesh, tuple(arguments), tuple([s and _on_mesh(s, mesh) for s in results]), *memories)


def with_devices(site: Site, devices: Sequence[Any]) -> Site:
    """Returns the site of a program that was lowered for an abstract mesh, or for these very devices."""
    if not isinstance(site.mesh, AbstractMesh) and site.home.devices == tuple(devices):
        return site
    if not isinstance(site.mesh, AbstractMesh) or site.size != len(devices):
        raise ValueError(f"A program for {site.mesh or site.home.device} cannot be compiled for {list(devices)}.")
    mesh = site.mesh._on(Mesh(list(devices), "all"))
    inputs, outputs = (tuple([s and _on_mesh(s, mesh) for s in given]) for given in (site.inputs, site.outputs))
    home = placement_for(NamedSharding(mesh, PartitionSpec()))
    return site._replace(home=home, mesh=mesh, inputs=inputs, outputs=outputs)


def committed_sharding(x: Any) -> Sharding | None:
    return x._placement.sharding if x._placement.committed else None


def site_of(program: ClosedJaxpr, args: Sequence[Any], home: Placement) -> Site:
    """Returns the site of a program that takes these arrays as they lie."""
    if (is_plain := program.memo.get(site_of)) is None:  # This is asked for every eager operation that is compiled.
        is_typed = any(aval.explicit for aval in program.in_avals + program.out_avals)
        is_plain = program.memo.store(site_of, not (is_typed or meshes_in(program)))
    if is_plain and home.mesh is None:
        if not home.committed or all([x._placement.sharding.memory_kind == DEFAULT_MEMORY for x in args]):
            return Site(home)
    return site_for(program, home, tuple(map(committed_sharding, args)))


def is_settled(sharding: Sharding | None) -> bool:
    return sharding is not None and UNCONSTRAINED not in getattr(sharding, "spec", ())


def sharding_with_tiles(
    tiles: list[tuple[int, ...]], site: Site, meshes: Sequence[AnyMesh] = (), alike: Sequence[NamedSharding] = ()
) -> NamedSharding | None:
    """Returns the sharding, on one of the user's meshes, that gives each device the block at `tiles`, if any does.

    An argument's is preferred, above all from `alike`: a step that returns its state as it came compiles only once.
    """
    ndim = len(tiles[0])
    for given in (*alike, *[sharding for sharding in site.inputs if not sharding.is_fully_replicated]):
        is_plain = not (given.spec.unreduced or given.spec.reduced)
        if is_plain and given.spec and len(given.spec) <= ndim and given._tiles(ndim) == tiles:
            return given
    for mesh in (site.mesh, *(given.mesh for given in site.inputs), *meshes):
        # One step along an axis moves the block by that axis's weight in the dimension that it splits.
        steps = {name: tiles[mesh._count(mesh.axis_names[i + 1 :]) % mesh.size] for i, name in enumerate(mesh.shape)}
        moving = [name for name in steps if mesh.shape[name] > 1]
        splits = [sorted((n for n in moving if steps[n][d]), key=lambda n: -steps[n][d]) for d in range(ndim)]
        while splits and not splits[-1]:
            splits.pop()
        if sum(map(len, splits)) == len({name for names in splits for name in names}):
            spec = PartitionSpec(*splits)
            if (found := _on_mesh(NamedSharding(mesh, spec), site.mesh))._tiles(ndim) == tiles:
                return found
    return None
