"""Calling a kernel that is written in Mosaic, the MLIR dialect that TPUs compile."""

import base64
import enum
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter
from mini_jax._core.array import to_array
from mini_jax._core.types import ShapedArray
from mini_jax._staged.jit.dispatch import jit
from mini_jax._xla import mosaic
from mini_jax.ffi._attributes import spelled
from mini_jax.ffi._call import ffi_call_p
from mini_jax.ffi._lowering import Kernel, checked_aliases, orders

__all__ = ["TpuMemorySpace", "TpuSideEffectType", "as_tpu_kernel"]

_FLAG_FIELDS = {bool: "boolean_value", int: "integer_value", float: "double_value"}
_COSTS = ("flops", "transcendentals", "bytes_accessed", "remote_bytes_transferred")


class TpuMemorySpace(enum.Enum):
    """Where an operand or a result lies. The values are the numbers by which XLA knows these."""

    HBM, VMEM, SEMAPHORE_MEM, SMEM, HOST = 0, 1, 2, 4, 5


class TpuSideEffectType(enum.Enum):
    """Whether a kernel may be merged with an equal one and dropped if unused; only dropped; or neither."""

    PURE = "pure"
    DATAFLOW_SIDE_EFFECTING = "dataflow_side_effecting"
    SIDE_EFFECTING = "side_effecting"


class _TpuKernel(Kernel):
    def write(self, emit: Emitter, operands: Sequence[Any], out: Sequence[ShapedArray]) -> list[Any]:
        if emit.platform != "tpu":
            raise NotImplementedError(f"A Mosaic kernel runs only on a TPU, and this program is for {emit.platform}.")
        if emit.module.partitioned and (emit.mesh.empty or not emit.mesh.are_all_axes_manual):
            raise NotImplementedError("On several devices, call a Mosaic kernel inside shard_map over all mesh axes.")
        return super().write(emit, operands, out)


def _one_each(name: str, given: Sequence[Any] | None, count: int) -> list[tuple[int, Any]]:
    """Returns the position and value of each entry of an option that is not None."""
    if given is not None and len(given) != count:
        raise ValueError(f"as_tpu_kernel: {name} must have {count} entries, one for each array, not {len(given)}.")
    return [(i, entry) for i, entry in enumerate(given or ()) if entry is not None]


def _flag(name: str, value: Any) -> dict[str, Any]:
    if type(value) not in _FLAG_FIELDS:
        raise TypeError(f"as_tpu_kernel: the flag {name} must be a bool, an int or a float, not {value!r:.60}.")
    return {"flag_type": name, "value": {_FLAG_FIELDS[type(value)]: value}}


def _costs(estimate: Any) -> dict[str, int]:
    costs = estimate if isinstance(estimate, Mapping) else vars(estimate)
    if unknown := costs.keys() - set(_COSTS):
        raise ValueError(f"as_tpu_kernel: cost_estimate has {', '.join(_COSTS)}, but not {', '.join(sorted(unknown))}.")
    return {name: int(cost) for name, cost in costs.items()}


def _stated(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


def as_tpu_kernel(
    module: Any,
    out_type: Any,
    *,
    cost_estimate: Any = None,
    kernel_name: str | None = None,
    vmem_limit_bytes: int | None = None,
    flags: Mapping[str, bool | int | float] | None = None,
    allow_input_fusion: Sequence[bool] | None = None,
    input_output_aliases: Sequence[tuple[int, int]] = (),
    internal_scratch_in_bytes: int | None = None,
    collective_id: int | None = None,
    has_side_effects: TpuSideEffectType = TpuSideEffectType.PURE,
    serialization_format: int | None = 1,
    output_memory_spaces: Sequence[TpuMemorySpace | None] | None = None,
    disable_bounds_checks: bool = False,
    disable_semaphore_checks: bool = False,
    input_memory_spaces: Sequence[TpuMemorySpace | None] | None = None,
    shape_invariant_numerics: bool = False,
    needs_layout_passes: bool | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Callable:
    """Returns a function of arrays that runs a Mosaic module on a TPU's TensorCore. jaxlib verifies the module at once.

    Args:
        module: Its text, or an `ir.Module` of jaxlib's bindings, which is left as it is.
        out_type: The shape and dtype of the result, or a list or tuple of those.
        cost_estimate: A `pallas.CostEstimate`, or a dictionary of its fields.
        input_output_aliases: Pairs of an operand's position and that of the result that takes over its memory.
        collective_id: Tells apart the kernels that use the barrier semaphore. Those need it, and no other takes it.

    The other options go to the TPU's compiler as they are.
    """
    kernel, effect = mosaic.serialize(module), TpuSideEffectType(has_side_effects)
    if kernel.cores - {"#tpu.core_type<tc>"}:
        raise NotImplementedError("as_tpu_kernel takes kernels for the TensorCore, but not for the SparseCore.")
    if kernel.has_barrier == (collective_id is None):
        raise ValueError("as_tpu_kernel: give collective_id if the module uses the barrier semaphore, and only then.")
    is_single = not isinstance(out_type, list | tuple)
    results = tuple(ShapedArray(x.shape, x.dtype) for x in ([out_type] if is_single else out_type))
    options = {
        "body": base64.b64encode(kernel.body).decode(),
        "has_communication": kernel.communicates or None,
        "collective_id": collective_id,
        "cost_estimate": cost_estimate and _costs(cost_estimate),
        "serialization_format": serialization_format,
        "needs_layout_passes": needs_layout_passes in (None, True) or None,
        "shape_invariant_numerics": None if shape_invariant_numerics else False,
        "internal_scratch_in_bytes": internal_scratch_in_bytes,
        "output_memory_space_colors": [
            _stated({"color": TpuMemorySpace(space).value, "shape_index": [i] * (len(results) > 1)})
            for i, space in _one_each("output_memory_spaces", output_memory_spaces, len(results))
        ],
        "disable_bounds_checks": disable_bounds_checks or None,
        "disable_semaphore_checks": disable_semaphore_checks or None,
    }
    vmem = {"memory_space": TpuMemorySpace.VMEM.value, "offset": 0, "size": vmem_limit_bytes}
    general = {
        "scoped_memory_configs": [vmem] * (vmem_limit_bytes is not None),
        "flag_configs": [_flag(name, value) for name, value in (flags or {}).items()],
    }
    notes = {
        "kernel_metadata": metadata and json.dumps(dict(metadata)),
        "xla_allow_dce_side_effecting_op": "true" if effect is TpuSideEffectType.DATAFLOW_SIDE_EFFECTING else None,
    }
    extra = spelled(_stated({"kernel_name": kernel_name, "mhlo.frontend_attributes": _stated(notes)}))

    def tpu_kernel(*args: Any) -> Any:
        operands = [to_array(x, "Each operand of a Mosaic kernel") for x in args]
        avals = [x.aval for x in operands]
        of_inputs = {
            "allow_input_fusion": [bool(x) for _, x in _one_each("allow_input_fusion", allow_input_fusion, len(args))],
            "input_memory_space_colors": [
                {"operand_index": i, "color": TpuMemorySpace(space).value}
                for i, space in _one_each("input_memory_spaces", input_memory_spaces, len(args))
            ],
        }
        config = syntax.string(json.dumps(_stated({"custom_call_config": _stated(options | of_inputs), **general})))
        layouts = orders("operands", None, avals, True), orders("results", None, results, True)
        aliases = checked_aliases(dict(input_output_aliases), avals, results, layouts)
        call = _TpuKernel("tpu_custom_call", config, *layouts, aliases, effect is not TpuSideEffectType.PURE, 1, extra)
        outputs = ffi_call_p.bind(*operands, kernel=call, results=results, vmap_method=None)
        return outputs[0] if is_single else outputs

    return jit(tpu_kernel)
