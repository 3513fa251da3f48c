"""The `pallas_call` primitive, and its choice between a native kernel and the loop."""

import functools
from collections.abc import Sequence
from typing import Any

from mini_jax._base.util import cut
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Target
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._ops.families import Dims, batch_at
from mini_jax._staged.call import Fused, Staged, checked_as_plain_call, fused_p
from mini_jax._transforms.batching import Axis
from mini_jax.experimental.pallas._launch import Launch, grid_loop
from mini_jax.experimental.pallas._triton import NativeKernel, NeedsLoop, native_kernel

# What a call becomes when a transformation has to work on its loop.
pallas_loop_p = Fused("pallas_loop")


def choose(launch: Launch, name: str, platform: str) -> tuple[NativeKernel | None, str]:
    """Returns the native kernel, or None for the loop; and the reason."""
    if launch.interpret:
        return None, "The argument interpret asks for the loop."
    if platform != "cuda":
        return None, f"Native kernels are written for cuda, not for {platform}."
    try:
        native = native_kernel(launch, name)
    except NeedsLoop as obstacle:
        return None, str(obstacle)
    return native, native.reason


class _PallasCall(Staged):
    """`jaxpr` is the loop for `launch`. It is what runs, unless the platform has a native kernel for `launch`."""

    propagates, retype_programs = False, fused_p.retype_programs
    checked = checked_as_plain_call

    def infer(self, *avals: ShapedArray, jaxpr: ClosedJaxpr, **params: Any) -> list[ShapedArray]:
        return fused_p.infer(*avals, jaxpr=jaxpr)

    def inlined(self, target: Target, *, jaxpr: ClosedJaxpr, launch: Launch, name: str) -> ClosedJaxpr:
        native, _ = choose(launch, name, target.platform)
        return jaxpr if native is None else trace_to_jaxpr(native.call, jaxpr.in_avals, name)

    def plans(self, params: dict[str, Any]) -> Any:
        return params["jaxpr"].memo

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, launch: Launch, **params: Any) -> tuple[Any, Any]:
        return pallas_loop_p.jvp(primals, tangents, **params)

    def partial_eval(self, trace: Any, args: Sequence[Any], *, launch: Launch, **params: Any) -> list[Any] | None:
        return pallas_loop_p.partial_eval(trace, args, **params) if any(trace.unknowns(args)) else None

    def batch_over(
        self, axis: Axis, args: Sequence[Any], dims: Dims, *, launch: Launch, **params: Any
    ) -> tuple[Any, Any]:
        size_dims, own_dims = cut(dims, launch.grid.count(None))
        if any(dim is not None for dim in size_dims) or self.uses_axis(axis.name, params) or not axis.size:
            return pallas_loop_p.batch_over(axis, args, dims, **params)
        sizes, operands = cut(args, len(size_dims))
        # What the kernel changes must not be shared between the elements of the batch.
        flags = [
            dim is not None or changed or i in launch.aliases
            for i, (dim, changed) in enumerate(zip(own_dims, launch.written()))
        ]
        operands = [batch_at(x, dim, axis.size) if flag else x for x, dim, flag in zip(operands, own_dims, flags)]
        flags += [True] * launch.counts[3] + [False] * (len(launch.blocks) - sum(launch.counts))
        blocks = tuple(block._replace(batched=(flag, *block.batched)) for block, flag in zip(launch.blocks, flags))
        wider = launch._replace(grid=(axis.size, *launch.grid), blocks=blocks, num_batched=launch.num_batched + 1)
        return run(wider, [*sizes, *operands], params["name"]), [0] * launch.counts[3]


pallas_call_p = _PallasCall("pallas_call")


def run(launch: Launch, args: Sequence[Array], name: str) -> list[Array]:
    loop = trace_to_jaxpr(functools.partial(grid_loop, launch), [x.aval for x in args], name)
    return pallas_call_p.bind(*args, jaxpr=loop, launch=launch, name=name)
