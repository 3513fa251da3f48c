"""Lowering rules in JAX's form, `rule(ctx, *values, **params) -> values`, for rules that build no MLIR themselves."""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray
from mini_jax._passes.driver import Node
from mini_jax._passes.expansion import EXPANSION
from mini_jax._staged.callbacks import io_callback, pure_callback

_registered: weakref.WeakKeyDictionary[Primitive, dict[str | None, Callable]] = weakref.WeakKeyDictionary()


class LoweringRuleContext:
    """What a rule may ask about the equation: `avals_in`, `avals_out` and `module_context.platforms`."""

    def __init__(self, platform: str, avals_in: Sequence[ShapedArray], avals_out: Sequence[ShapedArray]) -> None:
        self.avals_in, self.avals_out = avals_in, avals_out
        # An executable keeps its callbacks alive by itself.
        self.module_context = types.SimpleNamespace(platforms=(platform,), add_keepalive=lambda value: None)


def lower_fun(fun: Callable, multiple_results: bool = True) -> Callable:
    """Returns the lowering rule that computes a primitive as `fun(*operands, **params)` does."""

    def rule(ctx: LoweringRuleContext, /, *operands: Any, **params: Any) -> list[Any]:
        out = fun(*operands, **params)
        return list(out) if isinstance(out, list | tuple) else [out]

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

    return call(on_host, list(result_avals), *operands), token, callback


def register_lowering(prim: Primitive, rule: Callable, platform: str | None = None, **hints: Any) -> Callable:
    """Gives a primitive a rule, such as one from `lower_fun`, for one platform or for all."""
    names = ("cuda", "rocm") if platform == "gpu" else (platform,)
    _registered.setdefault(prim, {}).update(dict.fromkeys(names, rule))
    return rule


@EXPANSION.rule(lambda primitive: primitive in _registered)
def follow_registered_rule(node: Node) -> ClosedJaxpr | None:
    """The values that such a rule takes and returns are traced arrays."""
    rules, platform = _registered[node.primitive], node.target.platform
    if (rule := rules.get(platform, rules.get(None))) is None:
        return None
    ctx = LoweringRuleContext(platform, node.avals, [var.aval for var in node.eqn.outvars])
    try:
        return trace_rule(lambda *operands: list(rule(ctx, *operands, **node.params)), node.avals)
    except Exception as error:
        error.add_note(
            f"This happened in the lowering of {node.primitive}. In mini_jax a rule cannot build MLIR itself."
        )
        raise
