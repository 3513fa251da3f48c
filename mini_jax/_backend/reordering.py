"""Moving an array to a mesh that has the same devices in another order, without reading it to the host."""

import functools
from typing import Any

import numpy as np

from mini_jax._backend import syntax
from mini_jax._core.array import ArrayImpl, from_blocks
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.devices import Placement, placement_for
from mini_jax._sharding.mesh import Mesh
from mini_jax._sharding.shardings import DEFAULT_MEMORY
from mini_jax._xla import buffers, compiler


@functools.lru_cache(256)
def _exchange(block: ShapedArray, old: tuple, new: tuple) -> Any:
    """Returns the program, for the devices `old`, that sends each one's block to the same position in `new`."""
    position = {device: i for i, device in enumerate(old)}
    pairs = syntax.dense(np.array([(i, position[device]) for i, device in enumerate(new)], np.int64))
    tensor, own = syntax.tensor_type(block), f"<@mesh, {syntax.ints(['{}'] * block.ndim)}>"
    typed = f"{tensor} {{sdy.sharding = #sdy.sharding{own}}}"
    text = f"""
        module attributes {{mhlo.num_partitions = {len(old)} : i32}} {{
          sdy.mesh @mesh = <["all"={len(old)}]>
          func.func public @main(%x: {typed}) -> ({typed}) {{
            %y = sdy.manual_computation(%x) in_shardings=[{own}] out_shardings=[{own}] manual_axes={{"all"}}
                (%sent: {tensor}) {{
              %received = "stablehlo.collective_permute"(%sent) {{
                channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>,
                source_target_pairs = {pairs} : tensor<{len(old)}x2xi64>
              }} : ({tensor}) -> {tensor}
              sdy.return %received : {tensor}
            }} : ({tensor}) -> {tensor}
            return %y : {tensor}
          }}
        }}"""
    return compiler.compile_text(text, old, {}, (), 1)


def can_reorder(source: Placement, target: Placement) -> bool:
    """Whether `reordered` is the first step of the way."""
    if source.mesh is None or target.mesh is None or source.devices == target.devices:
        return False
    return source.sharding.memory_kind == DEFAULT_MEMORY and set(source.devices) == set(target.devices)


def reordered(x: ArrayImpl, devices: tuple) -> ArrayImpl:
    """Returns `x`, split as it is, on a mesh like its own that has its devices in this order."""
    source, blocks = x._placement, buffers.parts(x._buffer)
    target = placement_for(
        source.sharding.update(mesh=source.sharding.mesh.abstract_mesh._on(Mesh(list(devices), "all")))
    )
    if source.sharding.is_fully_addressable:
        return from_blocks(x.aval, blocks, target)
    block = ShapedArray(source.sharding.shard_shape(x.shape), x.dtype).storage
    each_its_own = source.whole.xla_for(block)
    operands, handlers = (
        [buffers.assemble(block, each_its_own, blocks, True)],
        [buffers.result_handler(block, each_its_own, True)],
    )
    (received,) = compiler.execute(_exchange(block, source.devices, devices), operands, handlers)
    by_device = dict(zip(source.local, buffers.parts(received)))
    return from_blocks(x.aval, [by_device[device] for device in target.local], target, copy=False)
