"""Sending an array from one device to those of a mesh, without waiting for it or reading it to the host."""

import functools
from collections.abc import Callable
from typing import Any

from mini_jax._backend import syntax
from mini_jax._core.array import ArrayImpl, from_blocks
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.devices import Placement, placement_on
from mini_jax._sharding.shardings import DEFAULT_MEMORY
from mini_jax._xla import buffers, compiler

_VIEWED = ("cpu",)  # Its buffers are quicker to view and copy than to cut with a program that must be compiled.


def can_spread(source: Placement, target: Placement) -> bool:
    """Whether `spread` is the way to move an array."""
    if target.mesh is None or source.device.client is not target.device.client or target.sharding.spec.unreduced:
        return False
    is_whole = source.sharding.is_fully_replicated and source.sharding.memory_kind == DEFAULT_MEMORY
    return is_whole and bool(source.local) and source.platform not in _VIEWED


@functools.lru_cache(256)
def _cutter(aval: ShapedArray, device: Any, target: Placement) -> Callable[[Any], list[Any]]:
    """Returns the function from a buffer on `device` to the block for each of this process's devices."""
    whole = aval.storage
    block = ShapedArray(target.sharding.shard_shape(aval.shape), aval.dtype).storage
    indices = target.sharding.addressable_devices_indices_map(aval.shape).values()
    corners = [(*[part.start or 0 for part in index], *[0] * (whole.ndim - aval.ndim)) for index in indices]
    distinct, given, cut = list(dict.fromkeys(corners)), syntax.tensor_type(whole), syntax.tensor_type(block)
    results, types = ", ".join(f"%{i}" for i in range(len(distinct))), ", ".join([cut] * len(distinct))
    lines = [f"func.func public @main(%whole: {given}) -> ({types}) {{"]
    for i, corner in enumerate(distinct):
        ranges = ", ".join(f"{start}:{start + size}" for start, size in zip(corner, block.shape))
        lines.append(f"  %{i} = stablehlo.slice %whole [{ranges}] : ({given}) -> {cut}")
    executable = compiler.compile_text("\n".join([*lines, f"  return {results} : {types}", "}"]), (device,), {}, (), 1)
    handlers = [buffers.result_handler(block, placement_on(device, True).xla_sharding, True)] * len(distinct)

    def blocks(buffer: Any) -> list[Any]:
        found = dict(zip(distinct, compiler.execute(executable, [buffer], handlers)))
        return [found[corner] for corner in corners]

    return blocks


def spread(aval: ShapedArray, buffer: Any, source: Placement, target: Placement) -> ArrayImpl:
    whole = buffers.parts(buffer)[0]
    is_copied = target.sharding.is_fully_replicated
    return from_blocks(
        aval, [whole] * len(target.local) if is_copied else _cutter(aval, source.device, target)(whole), target
    )
