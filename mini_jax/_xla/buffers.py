"""Moving data to and from device buffers. jaxlib checks none of it, so callers must."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib import _hlo, _jax

from mini_jax._xla import JAXLIB_SERIES, forks

_ALIGNMENT = 64  # bytes
_SKIP_CHECKS = (True,) if JAXLIB_SERIES < (0, 11) else ()


def hlo_sharding(counts: tuple[int, ...], tiles: Sequence[tuple[int, ...]]) -> Any:
    """Returns XLA's sharding for `counts` blocks along each dimension, each device holding that at `tiles`."""
    if (blocks := math.prod(counts)) == 1:
        return _hlo.HloSharding.replicate()
    order, copies = sorted(range(len(tiles)), key=tiles.__getitem__), len(tiles) // blocks
    proto = _hlo.OpSharding()
    proto.type, proto.replicate_on_last_tile_dim = _hlo.OpSharding.Type.OTHER, copies > 1
    proto.tile_assignment_dimensions, proto.tile_assignment_devices = [*counts, *[copies] * (copies > 1)], order
    return _hlo.HloSharding.from_proto(proto)


def sharding(devices: tuple, counts: tuple[int, ...], tiles: Sequence[tuple[int, ...]], memory_kind: str | None) -> Any:
    """Returns `hlo_sharding` on these devices, as jaxlib's arrays take it."""
    return _jax.GSPMDSharding(_jax.DeviceList(devices), hlo_sharding(counts, tiles), memory_kind=memory_kind)


def tiles_of(layout: Any, num_devices: int, ndim: int) -> list[tuple[int, ...]]:
    """Returns, for each device of a program, the position of the block that one of XLA's shardings gives it."""
    layout = _hlo.HloSharding.from_proto(layout) if isinstance(layout, _hlo.OpSharding) else layout
    if num_devices == 1 or not layout.is_tiled():
        return [(0,) * ndim] * num_devices
    where = dict(zip(layout.tile_assignment_devices(), np.ndindex(*layout.tile_assignment_dimensions())))
    return [where[device][:ndim] for device in range(num_devices)]


def put(aval: Any, value: Any, sharding: Any, device: Any, committed: bool) -> Any:
    """Copies a native-endian NumPy array, or a buffer, of exactly type `aval` to a device."""
    forks.require_own(device)
    return _jax.batched_device_put(aval, sharding, [value], [device], committed, True, enable_x64=True)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an array that `adopt` need not copy."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.__array_interface__["data"][0] % _ALIGNMENT)


def adopt(aval: Any, sharding: Any, blocks: list[np.ndarray], devices: list[Any]) -> Any:
    """Returns a CPU array that may view these NumPy arrays, one for each local device. Nobody may write to them."""
    forks.require_own(devices[0])
    return _jax.batched_device_put(aval, sharding, blocks, devices, True, False, enable_x64=True)


def assemble(aval: Any, sharding: Any, blocks: list[Any], committed: bool) -> Any:
    """Returns the array that consists of these buffers, which lie on the local devices in order."""
    return _jax.ArrayImpl(aval, sharding, blocks, committed, _skip_checks=True)


def parts(buffer: Any) -> list[Any]:
    """Undoes `assemble`."""
    return buffer._arrays


def whereabouts(buffer: Any) -> tuple[Any, str]:
    """Returns the device of a buffer that has only one, and the kind of its memory."""
    (device,), kind = buffer._sharding._devices, buffer._sharding._memory_kind
    return device, kind or device.default_memory().kind


def default_layout(device: Any, dtype: np.dtype, shape: tuple[int, ...]) -> Any:
    """Returns jaxlib's layout for a block that nobody has laid out, or None if the plugin does not say."""
    try:
        return device.client.get_default_layout(dtype, shape, device)
    except _jax.JaxRuntimeError:
        return None


def read(buffer: Any, dtype: np.dtype) -> np.ndarray:
    """Waits for a buffer and returns its contents, as a read-only view where that is possible."""
    forks.wait_for(buffer)  # Raises if its memory could not be allocated; viewing it would abort the process.
    if dtype.isbuiltin == 1:
        try:
            return np.asarray(memoryview(buffer)).view(dtype)
        except BufferError:
            pass  # It lies on an accelerator.
    fetch = getattr(buffer, "_to_np_array_did_copy", None) or buffer._single_device_array_to_np_array_did_copy
    value = fetch()[0]
    value.setflags(write=False)
    return value


def has_failed(buffer: Any) -> bool:
    """Whether the program that makes a buffer has ended in an error. It does not wait."""
    try:
        if buffer.is_ready():
            buffer.block_until_ready()
    except _jax.JaxRuntimeError:
        return True
    return False


def result_handler(aval: Any, sharding: Any, committed: bool) -> Callable:
    """Returns what turns an executable's raw output into a buffer of type `aval`."""
    return _jax.array_result_handler(aval, sharding, committed, *_SKIP_CHECKS)
