"""JAX's tables of rules for dead-code removal and for partial evaluation, which divides an equation in two."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._base import context
from mini_jax._base.util import pick
from mini_jax._core import jaxpr as internal
from mini_jax._core.array import to_array, typeof
from mini_jax._core.functions import positional_names
from mini_jax._core.jaxpr import ClosedJaxpr, Var
from mini_jax._core.primitive import Primitive
from mini_jax._core.tracing import Trace
from mini_jax._transforms.partial_eval import PartialTrace
from mini_jax.compat._equations import JaxprEqn
from mini_jax.compat._program_transforms import dce_jaxpr
from mini_jax.compat._rules import RuleTable
from mini_jax.compat._source_info import SourceInfo


def _as_dce(primitive: Primitive, rule: Callable) -> dict[str, Callable]:
    takes_live_inputs = len(positional_names(rule)) == 3  # As in JAX 0.12.

    def dce(eqn: internal.JaxprEqn, used_outputs: Sequence[bool]) -> internal.JaxprEqn:
        shown = JaxprEqn(
            eqn.invars, eqn.outvars, primitive, eqn.params, eqn.effects, SourceInfo.of(eqn.line, eqn.scope)
        )
        _, new = rule(list(used_outputs), *[[True] * len(eqn.invars)] * takes_live_inputs, shown)
        if new is None or new is shown:
            return eqn
        if new.primitive.is_jax_spelling:
            raise NotImplementedError(
                f"The rule in dce_rules for {primitive} cannot return an equation of {new.primitive}."
            )
        return eqn.replace(**{name: getattr(new, name) for name in "primitive invars outvars params effects".split()})

    return {"dce": dce}


dce_rules = RuleTable(None, _as_dce)


def dce_jaxpr_call_rule(used_outputs: Sequence[bool], eqn: Any) -> tuple[list[bool], Any]:
    """The rule in `dce_rules` for a primitive that calls the program in `call_jaxpr`, which may be a closed one."""
    called = eqn.params["call_jaxpr"]
    is_closed = isinstance(called, ClosedJaxpr)
    pruned, used = dce_jaxpr(called.jaxpr if is_closed else called, used_outputs)
    if not (any(used_outputs) or pruned.effects):
        return used, None
    params = eqn.params | {"call_jaxpr": called.replace(jaxpr=pruned) if is_closed else pruned}
    return used, eqn.replace(invars=pick(used, eqn.invars), outvars=pick(used_outputs, eqn.outvars), params=params)


class PartialVal(tuple):
    """`(None, value)` for a known value, or `(aval, None)` for an unknown one."""

    @classmethod
    def known(cls, const: Any) -> "PartialVal":
        return cls((None, const))

    @classmethod
    def unknown(cls, aval: Any) -> "PartialVal":
        return cls((aval, None))

    def is_known(self) -> bool:
        return self[0] is None

    def get_known(self) -> Any:
        return self[1]

    def get_aval(self) -> Any:
        return typeof(self[1]) if self.is_known() else self[0]


class JaxprTracer:
    """An operand or result as a rule in `custom_partial_eval_rules` sees it."""

    def __init__(self, trace: "JaxprTrace", pval: PartialVal, recipe: Any = None) -> None:
        self._trace, self.pval, self.recipe, self.aval = trace, pval, recipe, pval.get_aval()
        self.value = pval.get_known()  # If it is unknown, the variable of the staged program, once there is one.

    def is_known(self) -> bool:
        return self.pval.is_known()


class JaxprTrace:
    """A partial evaluation as a rule in `custom_partial_eval_rules` sees it."""

    def __init__(self, trace: PartialTrace) -> None:
        self.ours, self.parent_trace = trace, trace.parent

    def _unknown(self, value: Any) -> JaxprTracer:
        tracer = JaxprTracer(self, PartialVal.unknown(value.aval))
        tracer.value = value
        return tracer

    def to_jaxpr_tracer(self, x: Any) -> JaxprTracer:
        if isinstance(x, JaxprTracer):
            return x
        known = self.ours.known(x := to_array(x))
        return self._unknown(x) if known is None else JaxprTracer(self, PartialVal.known(known))

    def instantiate_const(self, tracer: Any) -> JaxprTracer:
        """Returns a value as one of the staged program. A known one becomes a residual."""
        return self._unknown(to_array(self.to_jaxpr_tracer(tracer).value))

    new_const, new_instantiated_const = to_jaxpr_tracer, instantiate_const

    def default_process_primitive(self, primitive: Primitive, tracers: Sequence[Any], params: dict[str, Any]) -> Any:
        """Computes the operation if all its operands are known, and otherwise stages it whole."""
        tracers = list(map(self.to_jaxpr_tracer, tracers))
        if all(tracer.is_known() for tracer in tracers):
            return primitive.bind(*[tracer.value for tracer in tracers], **params)
        results = list(map(self._unknown, _staged(self.ours, primitive, [tracer.value for tracer in tracers], params)))
        return results if primitive.multiple_results else results[0]


class _Staging(Trace):
    """Records all that is bound in the staged half, even if its operands are known."""

    def process(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        return self.parent.stage(primitive, args, params)


def _staged(trace: PartialTrace, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    with context.using(trace), _Staging(trace.name):
        out = primitive.bind(*args, **params)
    return out if primitive.multiple_results else [out]


def new_eqn_recipe(
    trace: JaxprTrace, in_tracers: Any, out_tracers: Any, primitive: Primitive, params: dict[str, Any], *derived: Any
) -> None:
    """Stages an equation, whose results `out_tracers` then stand for. It finds its effects and its line itself."""
    results = _staged(trace.ours, primitive, [tracer.value for tracer in in_tracers], params)
    for tracer, result in zip(out_tracers, results, strict=True):
        tracer.value = result


def _by_tracers(rule: Callable, primitive: Primitive, trace: PartialTrace, args: Sequence[Any], params: Any) -> list:
    seen = JaxprTrace(trace)
    out = rule(seen, *map(seen.to_jaxpr_tracer, args), **params)
    return [to_array(seen.to_jaxpr_tracer(x).value) for x in (out if primitive.multiple_results else [out])]


def _by_equations(rule: Callable, primitive: Primitive, trace: PartialTrace, args: Sequence[Any], params: Any) -> list:
    out = primitive.result_type(args, params)
    invars, outvars = [Var(x.aval) for x in args], list(map(Var, out if primitive.multiple_results else [out]))
    eqn = JaxprEqn(invars, outvars, primitive, params, primitive.effects_on([x.aval for x in args], params))
    first, second, unknown, is_staged, _ = rule(trace.policy, list(trace.unknowns(args)), [True] * len(args), eqn)
    known: dict[Any, Any] = dict(zip(invars, map(trace.known, args)))

    def read(env: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
        return [env[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    if first is not None:
        known.update(zip(first.outvars, first.bound_to(*read(known, first.invars))))
    staged: dict[Any, Any] = known | dict(zip(invars, args))
    if second is not None:
        staged.update(zip(second.outvars, _staged(trace, second.primitive, read(staged, second.invars), second.params)))
    return [
        trace.on_both_sides(known[var], staged[var])
        if again and not flag and staged[var] is not known[var]
        else staged[var]
        for var, flag, again in zip(outvars, unknown, is_staged)
    ]


def _divide(primitive: Primitive, trace: PartialTrace, args: Sequence[Any], /, **params: Any) -> Any:
    is_plain = trace.policy is None
    if (rule := (custom_partial_eval_rules if is_plain else partial_eval_jaxpr_custom_rules).get(primitive)) is None:
        built_in = type(primitive).partial_eval
        return built_in and built_in(primitive, trace, args, **params)
    with context.using(trace.parent):
        results = (_by_tracers if is_plain else _by_equations)(rule, primitive, trace, args, params)
    return results if primitive.multiple_results else results[0]


def _as_partial_eval(primitive: Primitive, rule: Callable) -> dict[str, Callable]:
    primitive.partial_eval = functools.partial(_divide, primitive)  # It serves both tables, and so outlasts a rule.
    return {}


custom_partial_eval_rules = RuleTable(None, _as_partial_eval)
partial_eval_jaxpr_custom_rules = RuleTable(None, _as_partial_eval)
