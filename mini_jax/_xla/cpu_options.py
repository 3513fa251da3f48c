"""The compile options that every CPU program starts from."""

import os
import re
from typing import Any

from jaxlib import _jax

# A loop whose body touches fewer bytes becomes one kernel, instead of a sequence of kernels launched at each step.
_SMALL_LOOP_BYTES = 65536
# Leave `xla_cpu_copy_insertion_use_region_analysis` off. It saves copies, but lets a write overtake a loop that reads.

_LIBRARY_OPTION = "xla_cpu_experimental_ynn_fusion_type"
_ALL_BUT_CONVOLUTIONS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
_CONVOLUTION_DTYPE = re.compile(r"stablehlo\.convolution.*x(\w+)>")
_EIGEN_DTYPES = {"f32", "f16", "bf16"}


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


def flags_for(text: str) -> dict[str, Any]:
    """Returns the flags that suit a program, where `XLA_FLAGS` does not set them.

    Eigen's convolutions keep every core busy, and take up to half less time than YNNPACK's. The choice holds for a
    whole program, though, and without YNNPACK one in float64 or int8 is a plain loop, ten times slower.

    A map holds a long formula, which takes as little as half the time in the widest vectors that the CPU has.
    """
    dtypes = set(_CONVOLUTION_DTYPE.findall(text))
    flags: dict[str, Any] = {}
    if dtypes and dtypes <= _EIGEN_DTYPES:
        flags[_LIBRARY_OPTION] = _ALL_BUT_CONVOLUTIONS
    if '"stablehlo.map"' in text:
        flags["xla_cpu_prefer_vector_width"] = 512
    return {name: value for name, value in flags.items() if name not in os.environ.get("XLA_FLAGS", "")}
