"""Shardings: which part of an array each device holds."""

import enum
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from mini_jax._base import errors
from mini_jax._base.hooks import hooks
from mini_jax._sharding.layouts import Format, Layout
from mini_jax._sharding.mesh import AbstractMesh, AnyMesh, Mesh, current_mesh
from mini_jax._sharding.partition_spec import (
    UNCONSTRAINED,
    PartitionSpec,
    axes_by_dim,
    axes_in,
    axes_named,
    padded,
    restricted,
)
from mini_jax._xla import Device, described

Index = tuple[slice, ...]
DEFAULT_MEMORY = "device"
_HOST_KINDS = "pinned_host", "unpinned_host"


class MemorySpace(enum.Enum):
    """A memory of whichever devices hold an array. The value is its kind; `Any` leaves an array where it is."""

    Device = DEFAULT_MEMORY
    Host = "pinned_host"
    Any = None


def space_of(sharding: Any) -> MemorySpace:
    """Returns the memory that a type names, for an array with this sharding or with none."""
    return MemorySpace.Host if getattr(sharding, "memory_kind", None) in _HOST_KINDS else MemorySpace.Device


def _memory_kind(kind: str | None, devices: Sequence[Any]) -> str:
    if kind not in (None, DEFAULT_MEMORY):
        for device in itertools.filterfalse(described.is_described, devices[:1]):  # Those list no memories.
            if kind not in (kinds := [memory.kind for memory in device.addressable_memories()]):
                raise ValueError(f"{device} has no memory of kind {kind!r}, only {kinds}.")
        if not devices and kind not in _HOST_KINDS:
            raise ValueError(f"A memory's kind is one of {(DEFAULT_MEMORY, *_HOST_KINDS)}, not {kind!r}.")
    return kind or DEFAULT_MEMORY


class Sharding:
    """How an array is laid out over devices."""

    memory_kind: str

    @property
    def _devices(self) -> tuple[Any, ...]:
        """The devices, in the order in which a program numbers them."""
        raise NotImplementedError

    def _tiles(self, ndim: int) -> list[tuple[int, ...]]:
        """Returns, for each device in order, the position of its block along each dimension."""
        return [(0,) * ndim]

    def _counts(self, ndim: int) -> tuple[int, ...]:
        """Returns the number of blocks along each dimension."""
        return (1,) * ndim

    def _terms(self) -> list[int]:
        """Returns, for each device in order, which term of an unreduced sum it holds."""
        return [0] * self.num_devices

    @property
    def num_devices(self) -> int:
        return len(self._devices)

    @property
    def device_set(self) -> set[Any]:
        return set(self._devices)

    @property
    def addressable_devices(self) -> set[Any]:
        """The devices that belong to this process."""
        return {device for device in self._devices if device.process_index == device.client.process_index()}

    # Orbax reads these two.
    _device_assignment = property(lambda self: self._devices)
    _addressable_device_assignment = property(lambda self: self.addressable_devices)

    @property
    def is_fully_addressable(self) -> bool:
        return len(self.addressable_devices) == self.num_devices

    @property
    def is_fully_replicated(self) -> bool:
        return True

    def shard_shape(self, global_shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the shape of each device's block."""
        return tuple(global_shape)

    def devices_indices_map(self, global_shape: Sequence[int]) -> dict[Any, Index]:
        """Returns the slices of the array that each device holds."""
        block, counts = self.shard_shape(global_shape), self._counts(len(global_shape))

        def index(tile: tuple[int, ...]) -> Index:
            return tuple([slice(i * n, i * n + n) if c > 1 else slice(None) for i, n, c in zip(tile, block, counts)])

        return dict(zip(self._devices, map(index, self._tiles(len(block)))))

    def addressable_devices_indices_map(self, global_shape: Sequence[int]) -> dict[Any, Index]:
        """`devices_indices_map`, for this process's devices."""
        own = self.addressable_devices
        return {device: index for device, index in self.devices_indices_map(global_shape).items() if device in own}

    def is_equivalent_to(self, other: "Sharding", ndim: int) -> bool:
        """Whether the two put the same blocks of an array of this rank in the same places."""
        if any(isinstance(getattr(s, "mesh", None), AbstractMesh) for s in (self, other)):
            return (self._tiles(ndim), self._terms()) == (other._tiles(ndim), other._terms())
        mine, theirs = ((s._devices, s._tiles(ndim), s._terms(), s.memory_kind) for s in (self, other))
        return mine == theirs

    def with_memory_kind(self, kind: str) -> "Sharding":
        """Returns the same layout in another memory of the same devices, such as "pinned_host"."""
        raise NotImplementedError

    def _repr_html_(self) -> str | None:
        return hooks.debugger.html_view("sharding", self)


class SingleDeviceSharding(Sharding):
    """The layout of an array that lies whole on one device."""

    def __init__(self, device: Any, *, memory_kind: str | None = None) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"SingleDeviceSharding takes a device from devices(), not {device!r}.")
        self._device, self.memory_kind = device, _memory_kind(memory_kind, [device])

    @property
    def _devices(self) -> tuple[Any, ...]:
        return (self._device,)

    def with_memory_kind(self, kind: str) -> "SingleDeviceSharding":
        return self if kind == self.memory_kind else SingleDeviceSharding(self._device, memory_kind=kind)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SingleDeviceSharding) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._device)

    def __repr__(self) -> str:
        return f"SingleDeviceSharding(device={self._device!r}, memory_kind={self.memory_kind})"


def make_single_device_sharding(device: Any, *, memory_kind: str | None = None) -> SingleDeviceSharding:
    """Returns the sharding of an array that lies whole on `device`."""
    return SingleDeviceSharding(device, memory_kind=memory_kind)


class NamedSharding(Sharding):
    """Splits an array's dimensions over the axes of `mesh` as `spec` says, and copies it over the rest."""

    def __init__(self, mesh: AnyMesh, spec: PartitionSpec, *, memory_kind: str | None = None) -> None:
        if not isinstance(mesh, Mesh | AbstractMesh) or not isinstance(spec, PartitionSpec):
            raise TypeError(f"NamedSharding takes a mesh and a PartitionSpec, not {mesh!r:.80} and {spec!r:.80}.")
        names = axes_named(spec)
        for name in names:
            if name not in mesh.shape:
                raise ValueError(f"{spec} names the axis {name!r}, but the mesh has only {mesh.axis_names}.")
            if names.count(name) > 1:
                raise ValueError(f"{spec} uses the mesh axis {name!r} twice; each can split only one dimension.")
        if (spec.unreduced or spec.reduced) and (auto := (spec.unreduced | spec.reduced).intersection(mesh.auto_axes)):
            raise ValueError(f"{spec} needs {set(auto)} to be Explicit, as only a type can record that; see {mesh}.")
        self.mesh: Any = mesh
        self.spec, self.memory_kind = spec, _memory_kind(memory_kind, getattr(mesh, "local_devices", ()))

    @property
    def _devices(self) -> tuple[Any, ...]:
        if not isinstance(self.mesh, Mesh):
            raise ValueError(f"{self} is on an abstract mesh, which has no devices.")
        return self.mesh._flat

    def _tiles(self, ndim: int) -> list[tuple[int, ...]]:
        shape, splits = self.mesh.shape, axes_by_dim(self.spec, ndim)

        def tile(at: dict[Any, int]) -> tuple[int, ...]:
            return tuple([functools.reduce(lambda i, name: i * shape[name] + at[name], names, 0) for names in splits])

        return [tile(dict(zip(shape, position))) for position in itertools.product(*map(range, shape.values()))]

    def _counts(self, ndim: int) -> tuple[int, ...]:
        return tuple(map(self.mesh._count, axes_by_dim(self.spec, ndim)))

    def _terms(self) -> list[int]:
        if not self.spec.unreduced:
            return super()._terms()
        along = NamedSharding(self.mesh, PartitionSpec(self.mesh._in_order(self.spec.unreduced)))
        return [term for (term,) in along._tiles(1)]

    @property
    def num_devices(self) -> int:
        return self.mesh.size

    @property
    def is_fully_replicated(self) -> bool:
        return self.mesh._count([*axes_in(self.spec), *self.spec.unreduced]) == 1

    def shard_shape(self, global_shape: Sequence[int]) -> tuple[int, ...]:
        check_fits(self, global_shape, "The array")
        return tuple([size // count for size, count in zip(global_shape, self._counts(len(global_shape)))])

    def check_compatible_aval(self, aval_shape: Sequence[int]) -> None:
        """Raises if the spec has more entries than the shape has dimensions."""
        check_fits(self, aval_shape, "The array", evenly=False)

    def update(self, **changes: Any) -> "NamedSharding":
        """Returns this sharding with another `mesh`, `spec` or `memory_kind`."""
        fields: dict[str, Any] = {"mesh": self.mesh, "spec": self.spec, "memory_kind": self.memory_kind} | changes
        if not isinstance(fields["spec"], PartitionSpec):
            fields["spec"] = PartitionSpec(*fields["spec"])
        return NamedSharding(**fields)

    def with_memory_kind(self, kind: str) -> "NamedSharding":
        return self if kind == self.memory_kind else self.update(memory_kind=kind)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedSharding) and vars(self) == vars(other)

    def __hash__(self) -> int:
        spec = self.spec  # A spec hashes as a tuple does, without its sets.
        return hash((self.mesh, spec._entries, spec.unreduced, spec.reduced, self.memory_kind))

    def __repr__(self) -> str:
        memory = f", memory_kind={self.memory_kind}" if isinstance(self.mesh, Mesh) else ""
        return f"NamedSharding(mesh={self.mesh}, spec={self.spec}{memory})"


def check_fits(sharding: Sharding | None, shape: Sequence[Any], what: str, evenly: bool = True) -> None:
    """Raises unless an array of this shape, which `what` names, can be laid out so."""
    if not isinstance(sharding, NamedSharding):
        return
    spec, shape = sharding.spec, tuple(shape)
    if len(spec) > len(shape):
        raise errors.located(
            ValueError(f"{what} has the shape {shape}, with fewer dimensions than {spec} has entries.")
        )
    for dim, (size, count) in enumerate(zip(shape, sharding._counts(len(shape)))):
        if evenly and size % count:
            problem = f"{spec} splits dimension {dim} over {count} devices, which does not divide {size}"
            raise errors.located(ValueError(f"{what} has the shape {shape}, but {problem}. Pad it, or split another."))


def check_divides(sharding: Any, shape: Sequence[Any], what: str) -> None:
    """Raises unless a sharding's explicit axes divide the sizes that are known, as those of any type must."""
    if (explicit := explicit_part(sharding, len(shape))) is not None:
        check_fits(explicit, [size if type(size) is int else 0 for size in shape], what)


def unless_meshless(target: Any) -> Any:
    """Returns a user's sharding, or None for the one that `typeof` gives an array that is on no mesh."""
    return None if isinstance(target, NamedSharding) and target.mesh.empty else target


def as_sharding(target: Any, caller: str) -> Sharding:
    """Returns a user's device, sharding or `PartitionSpec` on the current mesh as a sharding."""
    if isinstance(target, Sharding):
        return target
    if isinstance(target, Device):
        return SingleDeviceSharding(target)
    if isinstance(target, Format):
        order = list(target.layout.major_to_minor) if isinstance(target.layout, Layout) else []
        if order != sorted(order):
            raise ValueError(f"{caller} takes a sharding, and cannot give its result {target.layout}; device_put can.")
        return as_sharding(target.sharding, caller)
    if not isinstance(target, PartitionSpec):
        raise ValueError(f"{caller}: {target!r} is neither a device from devices() nor a sharding.")
    if (mesh := current_mesh()).empty:
        raise ValueError(f"{caller}: {target} needs a mesh. Call set_mesh(mesh), or pass NamedSharding(mesh, spec).")
    try:
        return NamedSharding(mesh, target)
    except ValueError as error:
        raise ValueError(f"{caller}: {error}") from None


def keeping_type(sharding: NamedSharding, aval: Any) -> NamedSharding:
    """Returns the sharding that follows a type along the explicit axes, and `sharding` along the others."""
    mesh, ndim = sharding.mesh, aval.ndim
    if not mesh.explicit_axes or (aval.explicit is not None and aval.explicit.mesh.shape != mesh.shape):
        return sharding
    typed = axes_by_dim(aval.sharding.spec, ndim)
    free = set(mesh.auto_axes).difference(*typed)
    rest = zip(padded(sharding.spec, ndim), axes_by_dim(restricted(sharding.spec, free, ndim), ndim))
    entries = [a + b or (entry if entry is UNCONSTRAINED else None) for a, (entry, b) in zip(typed, rest)]
    return sharding.update(spec=aval.sharding.spec.update(partitions=entries))


def in_full(sharding: NamedSharding, ndim: int) -> NamedSharding:
    """On a mesh with explicit axes, a result's spec has an entry for every dimension, as its type's does."""
    spec = sharding.spec
    return sharding.update(spec=spec.update(partitions=padded(spec, ndim))) if sharding.mesh.explicit_axes else sharding


def explicit_part(sharding: Any, ndim: int) -> NamedSharding | None:
    """Returns what a type records of a sharding: its explicit axes, if it uses any."""
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return None
    return _over_explicit_axes(sharding, ndim)


@functools.lru_cache(1024)
def _over_explicit_axes(sharding: NamedSharding, ndim: int) -> NamedSharding | None:
    spec = restricted(sharding.spec, sharding.mesh.explicit_axes, ndim)
    return NamedSharding(sharding.mesh.abstract_mesh, spec) if axes_named(spec) else None
