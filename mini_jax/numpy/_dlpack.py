"""DLPack, the protocol by which array libraries share memory."""

import math
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl, from_buffer, from_numpy, moved
from mini_jax._core.types import ShapedArray
from mini_jax._core.typing import DTypeLike
from mini_jax._sharding.devices import committed_to, local_devices, placement_on
from mini_jax._xla import JaxRuntimeError, buffers, dlpack

__all__ = ["from_dlpack"]

_PLATFORMS = {dlpack.CPU: "cpu", dlpack.CUDA: "cuda", dlpack.ROCM: "rocm"}
_PINNED = dlpack.CUDA_HOST, dlpack.ROCM_HOST  # Host memory that a GPU's driver allocated.


def is_supported_dtype(dtype: DTypeLike) -> bool:
    """Whether arrays of this dtype can pass through DLPack."""
    dtype = dtypes.as_dtype(dtype)
    return dtypes.is_supported(dtype) and dtypes.kind(dtype) in dtypes.ANY and dtypes.bits(dtype) >= 8


def _device_for(dl_device: tuple[int, int]) -> Any:
    kind, number = dl_device
    if kind not in _PLATFORMS:
        raise BufferError(f"DLPack's device type {int(kind)} is not a CPU, or a CUDA or ROCm GPU.")
    for device in local_devices(backend=_PLATFORMS[kind]):
        if device.local_hardware_id == number:
            return device
    raise BufferError(f"This process has no {_PLATFORMS[kind]} device {number}.")


def dlpack_device(self: ArrayImpl) -> tuple[int, int]:
    """Returns DLPack's code for the kind of device that holds the array, and that device's number."""
    platform, codes = self._placement.platform, {name: code for code, name in _PLATFORMS.items()}
    if len(self._placement.devices) > 1:
        raise BufferError("DLPack shares one device's memory, but this array is sharded; share each addressable shard.")
    if platform not in codes:
        raise BufferError(f"DLPack shares memory of CPUs and GPUs, but this array is on {self.device}.")
    return codes[platform], 0 if platform == "cpu" else self._placement.device.local_hardware_id


def _strides(x: ArrayImpl) -> tuple[int, ...]:
    order = x.format.layout.major_to_minor
    minor = [order[order.index(dim) + 1 :] for dim in range(x.ndim)]
    return tuple([x.dtype.itemsize * math.prod([x.shape[dim] for dim in dims]) for dims in minor])


def cuda_array_interface(self: ArrayImpl) -> dict[str, Any]:
    """Describes the array's memory to CuPy and Numba. Only an array on one CUDA device has this attribute."""
    if (
        self._placement.platform != "cuda"
        or len(self._placement.devices) > 1
        or getattr(self.dtype, "isbuiltin", 0) != 1
    ):
        raise AttributeError("Only an array of a NumPy dtype on one CUDA device has __cuda_array_interface__.")
    address = self.block_until_ready().unsafe_buffer_pointer() if self.size else 0
    strides = None if self._placement.layout is None else _strides(self)
    return {"shape": self.shape, "typestr": self.dtype.str, "data": (address, True), "strides": strides, "version": 2}


def export_array(
    self: ArrayImpl,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """Returns a DLPack capsule that shares the array's memory, to which the receiver must not write."""
    if not is_supported_dtype(self.dtype):
        raise BufferError(f"DLPack cannot carry dtype {self.dtype}; convert the array first.")
    own_device = dlpack_device(self)
    if dl_device is not None and tuple(dl_device) != own_device:
        if copy is False:
            raise ValueError("__dlpack__: moving to another device takes a copy, but copy=False.")
        self = moved(self, placement_on(_device_for(dl_device), True))
    elif copy:
        self = moved(self, self._placement)
    capsule = dlpack.to_capsule(self._buffer, stream)
    self._host = None
    return capsule


def _refuse_copy(copy: bool | None, why: str) -> None:
    if copy is False:
        raise ValueError(f"from_dlpack: copy=False, but a copy is needed as {why}.")


def _share(x: Any, copy: bool | None) -> ArrayImpl:
    """Returns the array on the device where it is, at its full width."""
    kind, number = x.__dlpack_device__()
    placement = placement_on(_device_for((dlpack.CPU, 0) if kind in _PINNED else (kind, number)), True)
    stream = dlpack.stream_of(placement.device)
    capsule = x.__dlpack__() if stream is None else x.__dlpack__(stream=stream)
    shape, dtype_name, is_row_major = dlpack.describe(capsule)
    aval = ShapedArray(shape, dtype_name)
    if kind in _PINNED or not is_row_major:
        _refuse_copy(copy, "the data is not in row-major order in ordinary memory")
        if placement.on_host and aval.dtype.isbuiltin == 1:
            return from_numpy(np.from_dlpack(x), aval.dtype, placement=placement)
    try:
        raw = dlpack.from_capsule(capsule, placement.device, stream, False if copy is False else None)
    except JaxRuntimeError as error:
        if "align" in str(error):
            _refuse_copy(copy, "the data is not aligned as XLA requires")
        raise
    buffer = buffers.result_handler(aval, placement.xla_sharding, True)(raw)
    if not is_row_major:
        return from_numpy(buffers.read(buffer, aval.dtype), aval.dtype, placement=placement)
    shared = from_buffer(aval, buffer, placement)
    return moved(shared, placement) if copy else shared


def import_array(external_array: Any, device: Any = None, copy: bool | None = None) -> Array:
    """Returns another library's array, sharing its memory if possible; see `jnp.from_dlpack`."""
    x = external_array
    if not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
        raise TypeError(
            f"from_dlpack takes an array that has __dlpack__ and __dlpack_device__, not a {type(x).__name__}."
        )
    if type(x) is np.ndarray and not x.flags.writeable:  # The version of DLPack that XLA reads cannot say so.
        _refuse_copy(copy, "the NumPy array is read-only")
        x = x.copy()
    result: Array = _share(x, copy)
    if (dtype := dtypes.narrow(result.dtype)) != result.dtype:
        _refuse_copy(copy, f"64-bit types are off and the data is {result.dtype}")
        result = ops.convert(result, dtype)
    if device is not None and committed_to(device, "from_dlpack").device is not result.device:
        _refuse_copy(copy, f"the data is on {result.device}")
    return ops.place(result, device, "from_dlpack")


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """Returns another library's array as an `Array`, sharing its memory if possible.

    Shared memory must not be written to afterwards. `copy=True` always copies, and `copy=False` raises instead.
    """
    return import_array(x, device, copy)
