"""Pallas: kernels as functions of refs to blocks. They compile to Triton on CUDA, and to an XLA loop elsewhere."""

import importlib as _importlib
import os as _os
from typing import Any as _Any

from mini_jax._ops.index_parsing import Slice, dslice
from mini_jax._ops.ref_indexing import NDIndexer
from mini_jax.experimental.pallas._call import pallas_call
from mini_jax.experimental.pallas._grid import num_programs, program_id
from mini_jax.experimental.pallas._helpers import (
    CostEstimate,
    align_to,
    broadcast_to,
    cdiv,
    debug_check,
    debug_print,
    dot,
    empty,
    empty_like,
    empty_ref_like,
    enable_debug_checks,
    estimate_cost,
    load,
    loop,
    multiple_of,
    next_power_of_2,
    reciprocal,
    run_scoped,
    run_state,
    store,
    strides_from_shape,
    swap,
    when,
    with_scoped,
)
from mini_jax.experimental.pallas._paths import KernelPath, explain
from mini_jax.experimental.pallas._primitive import pallas_call_p
from mini_jax.experimental.pallas._specs import (
    BlockDim,
    Blocked,
    BlockSpec,
    Buffered,
    CompilerParams,
    Element,
    GridSpec,
    MemoryRef,
    MemorySpace,
    Squeezed,
    no_block_spec,
    squeezed,
)
from mini_jax.experimental.pallas._specs import refusal as _refusal

__path__.append(_os.path.join(_os.path.dirname(_os.path.dirname(__path__[0])), "compat", "adapters", "_pallas"))

ds = dslice
ANY, HOST = MemorySpace.ANY, MemorySpace.HOST


def __getattr__(name: str) -> _Any:
    if name in ("tpu", "triton"):
        return _importlib.import_module(f"{__name__}.{name}")
    return _refusal(__name__, name, "core_map delay kernel semaphore_read semaphore_signal semaphore_wait")
