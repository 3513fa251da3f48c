"""The compile options that every CPU program starts from."""

from typing import Any

from jaxlib import _jax

# A loop whose body touches fewer bytes becomes one kernel, instead of a sequence of kernels launched at each step.
_SMALL_LOOP_BYTES = 65536
# Leave `xla_cpu_copy_insertion_use_region_analysis` off. It saves copies, but lets a write overtake a loop that reads.


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, payload: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def new_options() -> Any:
    # The threshold is an entry of the map `executable_build_options.debug_options.xla_backend_extra_options`, which
    # has no Python binding. Protocol buffers merge what is appended to them.
    entry = _field(1, b"xla_cpu_small_while_loop_byte_threshold") + _field(2, b"%d" % _SMALL_LOOP_BYTES)
    serialized = _jax.CompileOptions().SerializeAsString() + _field(3, _field(3, _field(500, entry)))
    return _jax.CompileOptions.ParseFromString(serialized)
