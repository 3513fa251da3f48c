"""Devices, shardings, and the placement that says where an array lives."""

import functools
from typing import Any

from mini_jax._core import config
from mini_jax._xla import Device, buffers, clients


class Sharding:
    """How an array is laid out over devices."""

    __slots__ = ()


class SingleDeviceSharding(Sharding):
    """The layout of an array that lies whole on one device."""

    __slots__ = ("_device",)
    is_fully_replicated = is_fully_addressable = True
    num_devices = 1
    memory_kind = "device"

    def __init__(self, device: Any) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"SingleDeviceSharding takes a device from devices(), not {device!r}.")
        self._device = device

    @property
    def device_set(self) -> set[Any]:
        return {self._device}

    addressable_devices = device_set

    def shard_shape(self, global_shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(global_shape)

    def devices_indices_map(self, global_shape: tuple[int, ...]) -> dict[Any, tuple[slice, ...]]:
        return {self._device: (slice(None),) * len(global_shape)}

    def is_equivalent_to(self, other: Sharding, ndim: int) -> bool:
        return self == other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SingleDeviceSharding) and self._device is other._device

    def __hash__(self) -> int:
        return hash(self._device)

    def __repr__(self) -> str:
        return f"SingleDeviceSharding(device={self._device!r}, memory_kind={self.memory_kind})"


class Placement:
    """Where an array lives, and whether the user chose that. Interned by `placement_on`."""

    __slots__ = ("committed", "device", "on_host", "platform", "sharding", "xla_sharding")

    def __init__(self, device: Any, committed: bool) -> None:
        self.device, self.committed = device, committed
        self.platform = clients.platform_of(device)
        self.on_host = self.platform == "cpu"
        self.sharding, self.xla_sharding = SingleDeviceSharding(device), _whole_on(device)


_whole_on = functools.cache(buffers.whole_on)
placement_on = functools.cache(Placement)


@functools.cache
def _default_platform() -> str:
    names = config.platforms.value or config.platform_name.value or ""
    return clients.choose_default(names.lower().replace(",", " ").split())


def _client(backend: Any) -> Any:
    if backend is not None and not isinstance(backend, str):
        return backend
    count = config.num_cpu_devices.value
    asynchronous = config.cpu_enable_async_dispatch.value
    return clients.get(backend or _default_platform(), count if count > 0 else None, asynchronous)


@functools.cache
def _placement_for(choice: Any) -> Placement:
    return placement_on(choice if isinstance(choice, Device) else _client(choice).local_devices()[0], False)


def default_placement() -> Placement:
    return _placement_for(config.default_device.value)


def committed_to(target: Any, caller: str) -> Placement:
    """Returns the placement for a user's device or sharding."""
    if isinstance(target, SingleDeviceSharding):
        target = target._device
    if not isinstance(target, Device):
        raise ValueError(f"{caller}: {target!r} is neither a device from devices() nor a sharding.")
    return placement_on(target, True)


def default_backend() -> str:
    """Returns the platform that computations use by default: "cpu", "gpu" or "tpu"."""
    return _client(None).platform


def devices(backend: Any = None) -> list[Any]:
    """Returns all the devices of a platform, by default the default one."""
    return _client(backend).devices()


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
