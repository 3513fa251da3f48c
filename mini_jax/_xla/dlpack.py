"""Sharing device buffers with other libraries through DLPack capsules."""

import ctypes
import math
from typing import Any, NamedTuple

from jaxlib import _jax

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST = 1, 2, 3, 10, 11

_FLOAT8 = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu".split()
_DTYPE_NAMES = {
    **{0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool", 17: "float4_e2m1fn"},
    **{code: f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)},
}


class _Tensor(ctypes.Structure):
    """The standard's `DLTensor`, with which a capsule's contents begin."""

    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    ]


class Description(NamedTuple):
    shape: tuple[int, ...]
    dtype_name: str
    is_row_major: bool


def describe(capsule: Any) -> Description:
    """Reads the type and layout of an unused capsule, neither of which jaxlib reports for an imported buffer."""
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(_Tensor), ctypes.py_object, ctypes.c_char_p)
    tensor = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents
    if tensor.code not in _DTYPE_NAMES or tensor.lanes != 1:
        raise TypeError(f"from_dlpack: no dtype corresponds to DLPack's type {tensor.code} with {tensor.lanes} lanes.")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    is_row_major = not tensor.strides or all(
        size == 1 or tensor.strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)
    )
    return Description(shape, _DTYPE_NAMES[tensor.code].format(tensor.bits), is_row_major)


def to_capsule(buffer: Any, stream: int | None) -> Any:
    if stream is None:  # Nothing else would wait, and jaxlib aborts on a buffer whose allocation has failed.
        buffer.block_until_ready()
    return _jax.buffer_to_dlpack_managed_tensor(buffer, stream)


def from_capsule(capsule: Any, device: Any, stream: int | None, copy: bool | None) -> Any:
    """Returns a buffer that has no type yet. Executables misread it unless it is row-major."""
    return _jax.dlpack_managed_tensor_to_buffer(capsule, device, stream, copy)


def stream_of(device: Any) -> int | None:
    """Returns the stream on which a producer must make its data ready, if the device has streams."""
    return None if device.platform == "cpu" else device.get_stream_for_external_ready_events()
