"""Lowering rules in JAX's form, `rule(ctx, *values, **params) -> values`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._core.jaxpr import ClosedJaxpr, eval_jaxpr
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray
from mini_jax._passes.driver import Node
from mini_jax._passes.expansion import EXPANSION
from mini_jax._staged.callbacks import io_callback, pure_callback
from mini_jax.compat._mlir_rules import LoweringRuleContext, ModuleContext, TokenSet, run_rule

_registered: weakref.WeakKeyDictionary[Primitive, dict[str | None, Callable]] = weakref.WeakKeyDictionary()
_keepalives: weakref.WeakKeyDictionary[Primitive, list[Any]] = weakref.WeakKeyDictionary()


class _LowerFun:
    def __init__(self, fun: Callable) -> None:
        self.fun = fun

    def __call__(self, ctx: LoweringRuleContext, /, *operands: Any, **params: Any) -> list[Any]:
        return ctx.call(functools.partial(self.fun, **params), operands, ctx.avals_in)


def lower_fun(fun: Callable, multiple_results: bool = True) -> Callable:
    """Returns the lowering rule that computes a primitive as `fun(*operands, **params)` does."""
    return _LowerFun(fun)


def core_call_lowering(ctx: LoweringRuleContext, /, *args: Any, call_jaxpr: Any, **params: Any) -> list[Any]:
    """The lowering rule of a primitive that calls the program in `call_jaxpr`, whatever its other parameters."""
    program = call_jaxpr if isinstance(call_jaxpr, ClosedJaxpr) else ClosedJaxpr(call_jaxpr, ())
    return ctx.call(program, args, ctx.avals_in)


def jaxpr_subcomp(
    ctx: ModuleContext, jaxpr: Any, name_stack: Any, tokens: TokenSet, consts: Sequence[Any], *args: Any, **passed: Any
) -> tuple[list[Any], TokenSet]:
    """Builds a program's equations, on MLIR values for its constants and inputs. Returns its outputs and tokens."""
    avals, count = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)], len(consts)
    results, token = ctx.call(
        lambda *xs: eval_jaxpr(jaxpr, xs[:count], *xs[count:]), [*consts, *args], avals, tokens.joined()
    )
    return results, TokenSet(dict.fromkeys(tokens.effects(), token))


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
    """Calls `callback` on NumPy arrays when the program runs. Returns its results, the next token and `callback`."""
    call: Callable = io_callback if has_side_effect else pure_callback
    if token is not None:
        call = functools.partial(io_callback, ordered=True)

    def on_host(*arrays: Any) -> list[Any]:
        return list(callback(*map(np.asarray, arrays)) or ())

    apply = functools.partial(call, on_host, list(result_avals))
    return *ctx.module_context.call(apply, operands, operand_avals, token), callback


def register_lowering(prim: Primitive, rule: Callable, platform: str | None = None, **hints: Any) -> Callable:
    """Gives a primitive a rule, such as one from `lower_fun`, for one platform or for all."""
    names = ("cuda", "rocm") if platform == "gpu" else (platform,)
    _registered.setdefault(prim, {}).update(dict.fromkeys(names, rule))
    return rule


@EXPANSION.rule(lambda primitive: primitive in _registered)
def follow_registered_rule(node: Node) -> ClosedJaxpr | None:
    rules = _registered[node.primitive]
    if (rule := rules.get(node.target.platform, rules.get(None))) is None:
        return None
    try:
        if isinstance(rule, _LowerFun):  # Most are, and they need not load MLIR's bindings.
            return trace_rule(functools.partial(rule.fun, **node.params), node.avals)
        return run_rule(rule, node, _keepalives.setdefault(node.primitive, []))
    except Exception as error:
        error.add_note(f"This happened in the lowering of {node.primitive}.")
        raise
