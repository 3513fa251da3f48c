"""Calling C++ and CUDA kernels from compiled programs, through XLA's foreign function interface."""

from mini_jax.ffi._call import ffi_call
from mini_jax.ffi._registration import (
    include_dir,
    pycapsule,
    register_ffi_target,
    register_ffi_target_as_batch_partitionable,
    register_ffi_type,
    register_ffi_type_id,
)
from mini_jax.ffi._rules import build_ffi_lowering_function, ffi_lowering
