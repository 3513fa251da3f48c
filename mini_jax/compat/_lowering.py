"""Lowering rules in JAX's form, `rule(ctx, *values, **params) -> values`, for rules that build no MLIR themselves."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._backend.emitter import Emitter
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import ShapedArray
from mini_jax._staged.callbacks import io_callback, pure_callback


class LoweringRuleContext:
    """What a rule may ask about the equation: `avals_in`, `avals_out` and `module_context.platforms`."""

    def __init__(self, emit: Emitter, avals_in: Sequence[ShapedArray], avals_out: Sequence[ShapedArray]) -> None:
        self._emit, self.avals_in, self.avals_out = emit, avals_in, avals_out
        # An executable keeps its callbacks alive by itself.
        self.module_context = types.SimpleNamespace(platforms=(emit.platform,), add_keepalive=lambda value: None)


def lower_fun(fun: Callable, multiple_results: bool = True) -> Callable:
    """Returns the lowering rule that computes a primitive as `fun(*operands, **params)` does."""

    def rule(ctx: LoweringRuleContext, /, *operands: Any, **params: Any) -> list[Any]:
        out = ctx._emit.apply(functools.partial(fun, **params), *operands)
        return out if isinstance(out, list) else [out]

    return rule


def emit_python_callback(
    ctx: LoweringRuleContext,
    callback: Callable,
    token: Any,
    operands: Sequence[Any],
    operand_avals: Sequence[ShapedArray],
    result_avals: Sequence[ShapedArray],
    *,
    has_side_effect: bool,
    **hints: Any,
) -> tuple[list[Any], Any, Callable]:
    """Calls `callback` on NumPy arrays when the program runs. Returns its results, `token` and `callback`."""
    call = io_callback if has_side_effect else pure_callback

    def on_host(*arrays: Any) -> list[Any]:
        return list(callback(*map(np.asarray, arrays)))

    return ctx._emit.apply(lambda *args: call(on_host, list(result_avals), *args), *operands), token, callback


def register_lowering(prim: Primitive, rule: Callable, platform: str | None = None, **hints: Any) -> Callable:
    """Gives a primitive a rule, such as one from `lower_fun`, for one platform or for all."""
    previous = prim.lower
    platforms = {"gpu": ("cuda", "rocm")}.get(platform or "", (platform,))
    specific = vars(prim).setdefault("_lowered_for", set())
    specific.update(platforms)

    def lower(emit: Emitter, out: Any, /, *operands: Any, **params: Any) -> Any:
        if emit.platform in specific if platform is None else emit.platform not in platforms:
            return previous(emit, out, *operands, **params)
        ctx = LoweringRuleContext(emit, [x.aval for x in operands], out if prim.multiple_results else [out])
        try:
            results = list(rule(ctx, *operands, **params))
        except Exception as error:
            error.add_note(f"This happened in the lowering of {prim}. In mini_jax a rule cannot build MLIR itself.")
            raise
        return results if prim.multiple_results else results[0]

    vars(prim)["lower"] = lower
    return rule
