"""StableHLO operations as equations, to which primitives are legalized when they need a region."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._backend.emitter import Emitter, Region, Value
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, map_subprograms
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray

__all__ = ["StableHlo", "loop_while", "scalar_region", "stablehlo", "stablehlo_p"]


class StableHlo(Primitive):
    """One operation, with its attributes and regions. Passes make it, so it is never transformed."""

    multiple_results, propagates = True, False

    def map_programs(self, fun: Callable, params: dict[str, Any]) -> dict[str, Any]:
        return map_subprograms(fun, params) if ClosedJaxpr in map(type, params["regions"]) else params

    def infer(self, *avals: ShapedArray, results: tuple[ShapedArray, ...], **params: Any) -> list[ShapedArray]:
        return list(results)

    def lower(self, emit: Emitter, out: Any, *operands: Value, attributes: tuple, regions: tuple, results: Any) -> Any:
        def written(region: ClosedJaxpr | str) -> Region:
            if isinstance(region, ClosedJaxpr):
                return emit.region(region)
            scalar = ShapedArray((), out[0].dtype)
            return emit.block([scalar] * 2, lambda *pair: [emit.op(region, pair, scalar)])

        return emit.op(self.name, operands, out, dict(attributes), list(map(written, regions)))


@functools.cache
def stablehlo_p(name: str) -> StableHlo:
    return StableHlo(name if "." in name else f"stablehlo.{name}")


def stablehlo(
    name: str, operands: Sequence[Array], out: Sequence[ShapedArray], *regions: ClosedJaxpr | str, **attributes: Any
) -> list[Array]:
    """Applies an operation. A region is a program, or the name of an operation that combines two scalars."""
    return stablehlo_p(name).bind(*operands, attributes=tuple(attributes.items()), regions=regions, results=tuple(out))


def scalar_region(fun: Callable[..., Any], *dtypes: Any) -> ClosedJaxpr | str:
    """Returns the region for a function of scalars of these dtypes."""
    scalars = [ShapedArray((), dtype) for dtype in dtypes]
    if getattr(fun, "hlo", "") and fun.expansion(scalars) is None:  # type: ignore[attr-defined]
        return fun.hlo  # type: ignore[attr-defined]  # XLA recognises it, and no pass rewrites it.
    return trace_to_jaxpr(lambda *xs: out if isinstance(out := fun(*xs), list | tuple) else [out], scalars)


def loop_while(test: Callable[..., Array], step: Callable[..., Sequence[Array]], *state: Array) -> list[Array]:
    """Returns the last state of a loop, whose functions close over no array."""
    avals = [x.aval for x in state]
    return stablehlo("while", state, avals, trace_to_jaxpr(lambda *xs: [test(*xs)], avals), trace_to_jaxpr(step, avals))
