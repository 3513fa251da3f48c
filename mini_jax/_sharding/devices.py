"""Devices, and the placement that says where an array lives."""

import copyreg
import functools
from typing import Any

from mini_jax._base import config
from mini_jax._sharding.layouts import Format, Layout, reported
from mini_jax._sharding.mesh import Mesh
from mini_jax._sharding.partition_spec import PartitionSpec
from mini_jax._sharding.shardings import (
    DEFAULT_MEMORY,
    NamedSharding,
    Sharding,
    SingleDeviceSharding,
    as_sharding,
    space_of,
)
from mini_jax._xla import Device, buffers, clients, cluster, described, forks


class Placement:
    """Where an array lives, and whether the user chose that. Interned by `placement_for`.

    `layout` is None for the device's usual one. An array with another is committed, and is always in a buffer.
    """

    __slots__ = (
        "committed",
        "device",
        "devices",
        "is_described",
        "layout",
        "local",
        "memory",
        "mesh",
        "on_host",
        "platform",
        "sharding",
        "xla_sharding",
    )

    def __init__(self, sharding: Sharding, committed: bool, layout: Layout | None = None) -> None:
        self.sharding, self.committed, self.mesh = _interned(sharding), committed, getattr(sharding, "mesh", None)
        self.devices, self.layout, self.memory = sharding._devices, layout, space_of(sharding)
        self.local = list(filter(sharding.addressable_devices.__contains__, self.devices))
        self.device = (self.local or self.devices)[0]
        self.platform = clients.platform_of(self.device)
        self.is_described = described.is_described(self.device)
        self.on_host = self.platform == "cpu" and not (committed and self.mesh) and layout is None
        self.xla_sharding = _for_xla(self.sharding, len(getattr(sharding, "spec", ())))

    def xla_for(self, aval: Any) -> Any:
        """Returns jaxlib's sharding for a buffer of this type. `xla_sharding` is that for any, if there is no mesh."""
        return self.xla_sharding if self.mesh is None else _for_xla(self.sharding, aval.storage.ndim)

    @property
    def parts(self) -> list["Placement"]:
        """The placement of the block on each of this process's devices."""
        return _parts(self)

    def with_layout(self, layout: Layout | None) -> "Placement":
        """Returns this placement with the `layout` of another, which is for blocks of the same type."""
        if layout == self.layout:
            return self
        return _placements(self.sharding, True) if layout is None else _placements(self.sharding, True, layout)

    def _usual_layout(self, aval: Any) -> Layout:
        block = self.sharding.shard_shape(aval.shape) + aval.storage.shape[aval.ndim :]
        found = buffers.default_layout(self.device, aval.storage.dtype, block)
        return Layout(tuple(range(aval.ndim)), ()) if found is None else reported(found, aval)

    def laid_out(self, aval: Any, layout: Layout | None) -> "Placement":
        """Returns the placement here of an array of this type in any layout, which may turn out to be the usual."""
        if layout is None or layout._allows(usual := self._usual_layout(aval)):
            return self.with_layout(None)
        return self.with_layout(
            layout if self.platform == "tpu" else usual.update(major_to_minor=layout.major_to_minor)
        )

    def format_for(self, aval: Any) -> Format:
        return Format(self.layout or self._usual_layout(aval), self.sharding)

    def in_memory(self, kind: str) -> "Placement":
        """Returns the placement of the same blocks in one of the devices' memories. A move drops the layout."""
        return self if kind == self.sharding.memory_kind else placement_for(self.sharding.with_memory_kind(kind))

    @property
    def whole(self) -> "Placement":
        """The placement of an array that lies whole in the usual memory of each of the same devices."""
        if self.mesh is None and self.sharding.memory_kind == DEFAULT_MEMORY and self.layout is None:
            return self
        sharding = NamedSharding(self.mesh, PartitionSpec()) if self.mesh else SingleDeviceSharding(self.device)
        return _placements(sharding, self.committed)


@functools.cache
def _interned(sharding: Sharding) -> Any:
    return sharding


@functools.cache
def _for_xla(sharding: Sharding, ndim: int) -> Any:
    kind = None if sharding.memory_kind == DEFAULT_MEMORY else sharding.memory_kind
    return buffers.sharding(sharding._devices, sharding._counts(ndim), sharding._tiles(ndim), kind)


@functools.lru_cache(256)
def _parts(whole: Placement) -> list[Placement]:
    shardings = [SingleDeviceSharding(device, memory_kind=whole.sharding.memory_kind) for device in whole.local]
    return [placement_for(sharding).with_layout(whole.layout) for sharding in shardings]


_placements = functools.cache(Placement)


def placement_for(sharding: Sharding, committed: bool = True) -> Placement:
    return _placements(sharding, committed)


@functools.lru_cache(1024)
def are_equivalent(first: Placement, second: Placement, ndim: int) -> bool:
    return first.sharding.is_equivalent_to(second.sharding, ndim)


def placement_on(device: Any, committed: bool) -> Placement:
    return _placements(SingleDeviceSharding(device), committed)


@functools.cache
def _default_platform() -> str:
    names = config.platforms.value or config.platform_name.value or ""
    return clients.choose_default(names.lower().replace(",", " ").split())


def _client(backend: Any) -> Any:
    if backend is not None and not isinstance(backend, str):
        return backend
    count = config.num_cpu_devices.value
    cpu_options = count if count > 0 else None, config.cpu_enable_async_dispatch.value
    if cluster.current is not None:
        # Starting a client waits for every process to start it too. So all do so now, in one order: a callback that
        # only one of them runs may need the CPU's later.
        for platform in (_default_platform(), "cpu"):
            clients.get(platform, *cpu_options)
    return clients.get(backend or _default_platform(), *cpu_options)


@functools.cache
def _default_for(choice: Any) -> Placement:
    if isinstance(choice, Mesh) and described.is_described(choice._flat[0]):
        return _default_for(None)  # What is computed while a function is traced needs a real device.
    if isinstance(choice, Mesh):
        return placement_for(NamedSharding(choice, PartitionSpec()), False)
    return placement_on(choice if isinstance(choice, Device) else _client(choice).local_devices()[0], False)


forks.in_child(_default_for.cache_clear)


def default_placement() -> Placement:
    """Returns where an array goes that nobody has placed: on the default device, or on each of the current mesh's."""
    meshes = config.ambient_mesh.value
    return _default_for((meshes and meshes.concrete) or config.default_device.value)


def committed_to(target: Any, caller: str) -> Placement:
    """Returns the placement for a user's device, sharding or `PartitionSpec`."""
    return placement_for(as_sharding(target, caller))


def default_backend() -> str:
    """Returns the platform that computations use by default: "cpu", "gpu" or "tpu"."""
    return _client(None).platform


def devices(backend: Any = None) -> list[Any]:
    """Returns all the devices of a platform, by default the default one."""
    return _client(backend).devices()


def device_with_id(platform: str, number: int) -> Any:
    """Rebuilds a pickled device. Pickles call it by this name."""
    for device in devices(platform):
        if device.id == number:
            return device
    raise ValueError(f"A pickle holds the {platform} device {number}, but there are only {devices(platform)}.")


def _reduce_device(device: Any) -> Any:
    if not clients.is_ours(device.client):  # It is the real JAX's, or only described.
        return device.__reduce_ex__(2)
    return device_with_id, (device.platform, device.id)


copyreg.pickle(Device, _reduce_device)


def local_devices(process_index: int | None = None, backend: Any = None, host_id: int | None = None) -> list[Any]:
    """Returns the devices attached to one process, by default this one."""
    wanted = next((i for i in (process_index, host_id) if i is not None), _client(backend).process_index())
    if wanted not in process_indices(backend):
        raise ValueError(f"local_devices: there is no process {wanted}, only {process_indices(backend)}.")
    return [device for device in devices(backend) if device.process_index == wanted]


def device_count(backend: Any = None) -> int:
    """Returns the number of devices in all processes."""
    return _client(backend).device_count()


def local_device_count(backend: Any = None) -> int:
    """Returns the number of devices in this process."""
    return _client(backend).local_device_count()


def process_index(backend: Any = None) -> int:
    """Returns this process's number, from 0."""
    return _client(backend).process_index()


def process_indices(backend: Any = None) -> list[int]:
    """Returns the numbers of all processes."""
    return sorted({device.process_index for device in devices(backend)})


def process_count(backend: Any = None) -> int:
    """Returns the number of processes."""
    return len(process_indices(backend))
