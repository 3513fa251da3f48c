"""Running a lowering rule that may build MLIR.

The rule fills the function `main` of a module of its own. Where it hands over to Python, as through `lower_fun`, the
module only calls a declared function, whose program we keep. Both are then spliced into the text that we write.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Value, is_ordered
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.primitive import Effect, Primitive
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._passes.driver import Node
from mini_jax._staged.call import Staged
from mini_jax._xla import artifacts, bindings, compiler
from mini_jax.compat import _mlir_values as values


class TokenSet:
    """For each ordered effect, the token that its next operation must follow."""

    def __init__(self, tokens: Any = ()) -> None:
        self._tokens = dict(tokens or ())

    def __len__(self) -> int:
        return len(self._tokens)

    def get(self, effect: Effect) -> Any:
        return self._tokens[effect]

    def items(self) -> tuple[tuple[Effect, Any], ...]:
        return tuple(self._tokens.items())

    def effects(self) -> set[Effect]:
        return set(self._tokens)

    def subset(self, effects: Iterable[Effect]) -> "TokenSet":
        return TokenSet({effect: self._tokens[effect] for effect in effects})

    def update_tokens(self, tokens: "TokenSet") -> "TokenSet":
        return TokenSet({effect: tokens._tokens.get(effect, token) for effect, token in self.items()})

    def joined(self) -> Any:
        """Returns a token that follows all of them, or None if there are none."""
        distinct = list(dict.fromkeys(self._tokens.values()))
        if len(distinct) > 1:
            return _create("stablehlo.after_all", [syntax.TOKEN], distinct).result
        return distinct[0] if distinct else None


def _create(name: str, out: Sequence[Any], operands: Sequence[Any], **attributes: Any) -> Any:
    ir = bindings.module("mlir.ir")
    return ir.Operation.create(name, list(map(values.aval_to_ir_type, out)), list(operands), attributes).operation


class _Call(NamedTuple):
    """Where a rule has handed over to Python."""

    program: ClosedJaxpr
    operation: Any
    operands: list[Any]
    results: list[Any]


class ModuleContext:
    """The module that a rule builds in. It may add functions of its own to `module`."""

    def __init__(self, platform: str) -> None:
        self._ir = bindings.module("mlir.ir")
        self.platforms, self.context, self.module = (platform,), self._ir.Context.current, self._ir.Module.create()
        self.symbol_table, self.ip = (
            self._ir.SymbolTable(self.module.operation),
            self._ir.InsertionPoint(self.module.body),
        )
        self.keepalives: list[Any] = []
        self.avals: dict[Any, ShapedArray] = {}  # For each value whose type says more than its MLIR type.
        self.calls: list[_Call] = []
        self.lacks_token = False

    def add_keepalive(self, keepalive: Any) -> None:
        """Keeps an object that the compiled program points to."""
        self.keepalives.append(keepalive)

    def declare(self, name: str, ins: Sequence[Any], outs: Sequence[Any]) -> Any:
        func = bindings.module("mlir.dialects.func")
        signature = tuple(list(map(values.aval_to_ir_type, avals)) for avals in (ins, outs))
        return func.FuncOp(name, signature, visibility="private", ip=self.ip)

    def call(
        self, fun: Callable, operands: Sequence[Any], avals: Sequence[Any] | None = None, token: Any = None
    ) -> tuple[list[Any], Any]:
        """Builds what a function of arrays computes. Returns its results, and the token that follows `token`."""
        operands = values.flatten_ir_values(operands)
        if avals is None or list(map(values.aval_to_ir_type, avals)) != [x.type for x in operands]:
            avals = [self.avals.get(x) or values.aval_of(x) for x in operands]
        program, name = trace_rule(fun, avals), f"python_{len(self.calls)}"
        ordered = is_ordered(program) and token is not None
        self.lacks_token |= is_ordered(program) and token is None
        ins, outs = (each + [syntax.TOKEN] * ordered for each in (program.in_avals, program.out_avals))
        self.declare(name, ins, outs)
        call = _create("func.call", outs, operands + [token] * ordered, callee=self._ir.FlatSymbolRefAttr.get(name))
        results = list(call.results)
        token = results.pop() if ordered else token
        self.avals.update(zip(results, program.out_avals))
        self.calls.append(_Call(program, call, operands, results))
        return results, token


@dataclasses.dataclass
class LoweringRuleContext:
    """What a rule may ask about the equation. One with an ordered effect must call `set_tokens_out`."""

    module_context: ModuleContext
    primitive: Primitive | None
    avals_in: Sequence[ShapedArray]
    avals_out: Sequence[ShapedArray]
    tokens_in: TokenSet
    tokens_out: TokenSet | None = None
    # What rules only pass on to `jaxpr_subcomp`. Here the equation's names and lines are put around the whole rule.
    name_stack: Any = None
    traceback: Any = None
    const_lowering: Any = None
    dim_var_values: Sequence[Any] = ()

    @property
    def platforms(self) -> tuple[str, ...]:
        return self.module_context.platforms

    def set_tokens_out(self, tokens_out: TokenSet) -> None:
        self.tokens_out = tokens_out

    def replace(self, **changes: Any) -> "LoweringRuleContext":
        return dataclasses.replace(self, **changes)

    def call(self, fun: Callable, operands: Sequence[Any], avals: Sequence[Any] | None = None) -> list[Any]:
        """Builds what a function of arrays computes, in order with the rule's effects."""
        results, token = self.module_context.call(fun, operands, avals, (self.tokens_out or self.tokens_in).joined())
        self.tokens_out = TokenSet(dict.fromkeys(self.tokens_in.effects(), token))
        return results


@dataclasses.dataclass(eq=False)
class _Built:
    """What a rule has built."""

    text: str
    results: list[ShapedArray]
    effects: frozenset[Effect]


class _Spliced(Staged):
    propagates = False

    def infer(self, *avals: ShapedArray, built: _Built, programs: tuple) -> list[ShapedArray]:
        return built.results

    def effects(self, params: dict[str, Any]) -> frozenset[Effect]:
        return params["built"].effects | super().effects(params)

    def lower(self, emit: Emitter, out: Any, *operands: Value, built: _Built, programs: tuple) -> list[Value]:
        module, ordered = emit.module, any(effect.ordered for effect in built.effects)
        prefix = f"rule_{next(module.numbers)}_"
        module.functions.append(text := artifacts.definitions_in_text(built.text, prefix))
        artifacts.load_kernels(text)
        for i, program in enumerate(programs):
            callee = type(emit)(module, emit.mesh)
            callee.largest_inline_constant = math.inf  # The rule's call has no operands for constants.
            module.functions.append(callee.define(f"private @{prefix}python_{i}", program).text())
        args, types = emit.with_token(operands, ordered), out + [syntax.TOKEN] * ordered
        return emit.take_token(emit.op("func.call", args, types, {"callee": f"@{prefix}main"}), ordered)


spliced_p = _Spliced("spliced")


def _checked(results: Any, ctx: LoweringRuleContext) -> list[Any]:
    results = values.flatten_ir_values([results])
    found, expected = [str(x.type) for x in results], list(map(syntax.tensor_type, ctx.avals_out))
    if found != expected:
        raise TypeError(f"The lowering rule returns {found}, but its abstract evaluation gives {expected}.")
    if ctx.tokens_in.effects() != (ctx.tokens_out or TokenSet()).effects():
        raise ValueError(
            f"The lowering rule must give ctx.set_tokens_out a token for each of {ctx.tokens_in.effects()}."
        )
    return results


def _replay(module: ModuleContext, inputs: Sequence[Any], results: Sequence[Any], *arrays: Any) -> list[Any]:
    env = dict(zip(inputs, arrays))
    for call in module.calls:
        env.update(zip(call.results, call.program(*[env[x] for x in call.operands])))
    return [env[x] for x in results]


def run_rule(rule: Callable, node: Node, keepalives: list[Any]) -> ClosedJaxpr:
    """Returns the program that takes an equation's place. If the rule built no MLIR itself, it holds none."""
    ir = bindings.module("mlir.ir")
    avals, out, effects = node.avals, [var.aval for var in node.eqn.outvars], node.eqn.effects
    ordered = [effect for effect in effects if effect.ordered]
    token = [syntax.TOKEN] * bool(ordered)
    with compiler.mlir_context(), ir.Location.unknown():
        module = ModuleContext(node.target.platform)
        body = module.declare("main", avals + token, out + token).add_entry_block()
        arguments = list(body.arguments)
        inputs, tokens = arguments[: len(avals)], TokenSet({effect: arguments[-1] for effect in ordered})
        module.avals.update(zip(inputs, avals))
        ctx = LoweringRuleContext(module, node.primitive, avals, out, tokens)
        with ir.InsertionPoint(body):
            results = _checked(rule(ctx, *inputs, **node.params), ctx)
            if [op.operation for op in body.operations] == [call.operation for call in module.calls]:
                return trace_rule(functools.partial(_replay, module, inputs, results), avals)
            _create("func.return", [], results + ([ctx.tokens_out.joined()] if ctx.tokens_out else []))
        if module.lacks_token:
            raise ValueError(
                "A lowering rule that builds MLIR can have an ordered effect only if its primitive has one."
            )
        if not all(is_static(*aval.shape) for aval in avals + out):
            raise NotImplementedError(
                "A lowering rule that builds MLIR cannot have symbolic sizes; use mlir.lower_fun."
            )
        module.module.operation.verify()
        built = _Built(values.module_to_string(module.module), out, effects)
    keepalives.extend(module.keepalives)
    programs = tuple(call.program for call in module.calls)
    return trace_rule(functools.partial(spliced_p.bind, built=built, programs=programs), avals)
