"""The names that portable TPU kernels use. Semaphores and asynchronous copies need the hardware, and are refused."""

import contextlib
import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from mini_jax import numpy as jnp
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.types import AnyRef
from mini_jax._ops.ref_paths import bitcast_rows
from mini_jax._staged import refs
from mini_jax.experimental.pallas import _specs

__all__ = [
    "ANY", "ARBITRARY", "CMEM", "HBM", "PARALLEL", "SMEM", "VMEM", "CompilerParams", "GridDimensionSemantics",
    "InterpretParams", "MemorySpace", "PrefetchScalarGridSpec", "SemaphoreType", "bitcast", "force_tpu_interpret_mode",
    "load", "roll", "set_tpu_interpret_mode", "store", "sync_copy", "with_memory_space_constraint",
]  # fmt: skip


class MemorySpace(_specs.Space):
    """A TPU's memories. Calling one with a shape and a dtype gives the type of a scratch ref."""

    VMEM = "vmem"
    SMEM = "smem"
    CMEM = "cmem"
    HBM = "hbm"


class GridDimensionSemantics(enum.Enum):
    """Whether the steps along a grid axis are independent. They run in order either way."""

    PARALLEL = "parallel"
    ARBITRARY = "arbitrary"


VMEM, SMEM, CMEM, HBM = MemorySpace
PARALLEL, ARBITRARY = GridDimensionSemantics
ANY = _specs.MemorySpace.ANY


class SemaphoreType(enum.Enum):
    """The kinds of semaphore. Allocating one is an error."""

    REGULAR = "regular"
    DMA = "dma"
    BARRIER = "barrier"

    def __call__(self, shape: Sequence[int]) -> "SemaphoreType":
        return self

    def get_ref_aval(self) -> Any:
        raise _specs.hardware_only("A semaphore")


class PrefetchScalarGridSpec(_specs.GridSpec):
    """A `GridSpec` whose first arguments are passed whole, to the kernel and after the indices to each index map."""

    def __init__(
        self,
        num_scalar_prefetch: int,
        grid: Any = (),
        in_specs: Any = _specs.no_block_spec,
        out_specs: Any = _specs.no_block_spec,
        scratch_shapes: Any = (),
    ) -> None:
        super().__init__(grid, in_specs, out_specs, scratch_shapes)
        self.num_scalar_prefetch = num_scalar_prefetch


@dataclasses.dataclass(frozen=True)
class CompilerParams(_specs.CompilerParams):
    """Options for native TPU code generation, which change nothing here."""

    dimension_semantics: Any = None
    allow_input_fusion: Any = None
    vmem_limit_bytes: int | None = None
    collective_id: int | None = None
    has_side_effects: Any = False
    flags: Any = None
    internal_scratch_in_bytes: int | None = None
    serialization_format: int = 1
    disable_bounds_checks: bool = False
    disable_semaphore_checks: bool = False
    skip_device_barrier: bool = False
    allow_collective_id_without_custom_barrier: bool = False
    shape_invariant_numerics: bool = True
    use_tc_tiling_on_sc: bool | None = None
    needs_layout_passes: bool = True
    fuse_transposed_lhs_in_matmul: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class InterpretParams:
    """A value for `interpret`. The kernel still runs as an XLA loop, so what needs a simulated TPU is refused."""

    detect_races: bool = False
    out_of_bounds_reads: str = "raise"
    skip_floating_point_ops: bool = False
    uninitialized_memory: str = "nan"
    num_cores_or_threads: int = 1
    vector_clock_size: int | None = None
    logging_mode: Any = None
    dma_execution_mode: str = "on_wait"
    random_seed: int | None = None
    grid_point_recorder: Any = None
    allow_hbm_allocation_in_run_scoped: bool = False
    buffer_bounds: str = "logical"

    def __post_init__(self) -> None:
        for name in ("detect_races", "uninitialized_memory", "logging_mode", "grid_point_recorder"):
            if getattr(self, name) != getattr(InterpretParams, name):
                raise NotImplementedError(f"InterpretParams: {name} needs a simulated TPU, and there is none here.")


def force_tpu_interpret_mode(params: InterpretParams | None = None) -> contextlib.AbstractContextManager:
    """A context manager that changes nothing: kernels run without a TPU in any case."""
    return contextlib.nullcontext()


def set_tpu_interpret_mode(params: InterpretParams | None = None) -> None:
    """Does nothing: kernels run without a TPU in any case."""


def with_memory_space_constraint(x: Any, memory_space: Any) -> Any:
    """Returns `x`. The memory space is a hint for native code generation."""
    return x


def load(ref: Any, *, mask: Any = None) -> Array:
    """Returns a ref's or view's elements, with zero where `mask` is false."""
    return refs.read(refs.view(ref), mask)


def store(ref: Any, val: Any, *, mask: Any = None) -> None:
    """Writes to a ref or view where `mask` is true."""
    refs.write(refs.view(ref), val, mask)


def sync_copy(src_ref: Any, dst_ref: Any) -> None:
    """Copies each ref or view in one pytree to its counterpart in another."""
    tree.map(lambda src, dst: store(dst, load(src)), src_ref, dst_ref, is_leaf=lambda x: isinstance(x, AnyRef))


def bitcast(x: Any, ty: Any) -> Array:
    """Returns the same bits as another dtype. A change of width scales the second-to-last axis."""
    return bitcast_rows(to_array(x, "bitcast: x"), dtypes.as_dtype(ty))


def roll(x: Any, shift: Any, axis: int, *, stride: int | None = None, stride_axis: int | None = None) -> Array:
    """`jnp.roll` along one axis."""
    if stride is not None or stride_axis is not None:
        raise NotImplementedError("roll does not support stride and stride_axis.")
    return jnp.roll(x, shift, axis)


def __getattr__(name: str) -> Any:
    names = """async_copy async_remote_copy core_barrier create_tensorcore_mesh emit_pipeline get_barrier_semaphore
        get_tpu_info make_async_copy make_async_remote_copy prng_random_bits prng_seed"""
    return _specs.refusal(__name__, name, names)
