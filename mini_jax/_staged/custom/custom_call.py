"""The primitive behind `custom_jvp` and `custom_vjp`: a function, and a rule that stands for its derivative.

Both start as Python functions over flat lists, so that eager differentiation sees concrete values. Staging closes
the function into a program; the rule is traced only when it is needed, once for each pattern of zero tangents.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend.host import program_kernel
from mini_jax._base import context
from mini_jax._base.context import state
from mini_jax._base.hooks import hooks
from mini_jax._base.util import cut, either, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn
from mini_jax._core.primitive import Target, any_unreduced
from mini_jax._core.refs import has_refs
from mini_jax._core.staging import lift_tracers, trace_to_jaxpr
from mini_jax._core.structure import params_key
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, is_nonzero, zero_for
from mini_jax._ops.families import Dims, batch_at
from mini_jax._staged import retyping
from mini_jax._staged.call import Checked, Staged, fused_call
from mini_jax._staged.control_flow.lanes import active_for
from mini_jax._transforms.batching import Axis, batch, batched_type
from mini_jax._transforms.discharge import discharge, values_of, write_back
from mini_jax._transforms.jvp import jvp, with_zeros
from mini_jax._transforms.partial_eval import PartialTrace

# (primals, tangents) -> (outputs, their tangents). Any tangent may be `Zero`.
Rule = Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], list[Any]]]


def refuse_late_rule(*args: Any) -> Any:
    raise NotImplementedError(
        "Inside jit or a loop, a function with a custom derivative cannot be differentiated if it or its forward rule "
        "uses a ref from outside. Pass it ref[...] instead, or apply jit outside the differentiation."
    )


def trace_adopting(fun: Callable, held: Sequence[Array], avals: Sequence[ShapedArray], name: str) -> ClosedJaxpr:
    """Traces a function that closes over `held` into a program that takes those first, even if their traces ended."""

    def flat(*args: Any) -> Sequence[Any]:
        for original, stand_in in zip(held, args):
            state.trace.adopt(original, stand_in)
        return fun(*args[len(held) :])

    return trace_to_jaxpr(flat, [*(x.aval for x in held), *avals], name)


class _ClosedRule:
    """The rule of a staged call, whose first operands are the tracers that were closed over."""

    def __init__(self, rule: Rule, program: ClosedJaxpr, held: Sequence[Array]) -> None:
        self.rule, self.program, self.held = rule, program, held
        self.identity = getattr(rule, "identity", None)  # Set for a rule of the library's own, which never changes.
        self.traced: dict[Hashable, tuple[ClosedJaxpr, list[bool]]] = {}
        self.__name__ = "<rule>"

    def _trace(self, nonzero: tuple[bool, ...]) -> tuple[ClosedJaxpr, list[bool]]:
        avals = self.program.in_avals[len(self.held) :]
        nonzero_out: list[bool] = []

        def flat(*args: Array) -> list[Array]:
            primals, tangents = cut(args, len(avals))
            outputs, out_tangents = self.rule(primals, with_zeros(nonzero, tangents, primals))
            nonzero_out.extend(map(is_nonzero, out_tangents))
            return [*outputs, *pick(nonzero_out, out_tangents)]

        tangent_avals = [aval.to_tangent_aval() for aval in pick(nonzero, avals)]
        program = trace_adopting(flat, self.held, avals + tangent_avals, "a custom derivative rule")
        return (refuse_late_rule() if has_refs(program.consts) else program), nonzero_out

    def __call__(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        held_tangents, own = cut(tangents, len(self.held))
        outputs, totals = None, [Zero(aval.to_tangent_aval()) for aval in self.program.out_avals]
        if any(
            map(is_nonzero, held_tangents)
        ):  # The rule says nothing of these, so the function's own derivative counts.
            outputs, totals = jvp(self.program, primals, held_tangents + [Zero(t.aval) for t in own])
        if any(nonzero := tuple(map(is_nonzero, own))):
            if (key := (nonzero, context.cache_key())) not in self.traced:
                self.traced[key] = self._trace(nonzero)
            program, nonzero_out = self.traced[key]
            outputs, cotangents = cut(program(*primals, *pick(nonzero, own)), len(nonzero_out))
            totals = list(map(ops.add_tangents, totals, with_zeros(nonzero_out, cotangents, outputs)))
        return outputs or [], totals


class _BatchedCall:
    """A function and its rule under `vmap`. Whichever runs first decides where the outputs are batched."""

    def __init__(self, axis: Axis, dims: Dims, fun: Callable, rule: Rule) -> None:
        self.axis, self.dims, self.inner_fun, self.inner_rule = axis, dims, fun, rule
        self.out_dims: list[int | None] | None = None

    def _record_batching(self, outputs: Sequence[Array], dims: Dims, tangent_batched: Sequence[bool]) -> None:
        if self.out_dims is None:
            # A rule that runs later may make any tangent depend on a batched operand.
            any_batched = any(dim is not None for dim in self.dims)
            varies = either(tangent_batched, [any_batched and x.aval.kind in dtypes.INEXACT for x in outputs])
            self.out_dims = [0 if dim is None and flag else dim for dim, flag in zip(dims, varies)]

    def _conform(self, x: Any, dim: int | None, target: int | None) -> Any:
        if type(x) is Zero:
            return Zero(batched_type(x.aval, target, self.axis.size))
        if target is None and dim is not None:
            raise ValueError(
                "Under vmap, a custom derivative rule gives a batch of results where its function gives one."
            )
        return x if target is None else batch_at(x, dim, self.axis.size, target)

    def fun(self, *args: Array) -> list[Array]:
        outputs, dims = batch(self.inner_fun, self.axis, args, self.dims)
        self._record_batching(outputs, dims, [False] * len(outputs))
        return list(map(self._conform, outputs, dims, self.out_dims or ()))

    def rule(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        nonzero = list(map(is_nonzero, tangents))

        def flat(*args: Array) -> list[Any]:
            inner_primals, inner_tangents = cut(args, len(primals))
            outputs, out_tangents = self.inner_rule(inner_primals, with_zeros(nonzero, inner_tangents, inner_primals))
            return [*outputs, *out_tangents]

        values, dims = batch(
            flat, self.axis, [*primals, *pick(nonzero, tangents)], [*self.dims, *pick(nonzero, self.dims)]
        )
        count = len(values) // 2
        self._record_batching(values[:count], dims[:count], [dim is not None for dim in dims[count:]])
        results = list(map(self._conform, values, dims, (self.out_dims or []) * 2))
        return results[:count], results[count:]


def tells_zeros_apart(rule: Rule) -> bool:
    """Whether a rule can behave differently for a `Zero` than for an array of zeros."""
    if isinstance(rule, _ClosedRule):
        return bool(rule.held) or tells_zeros_apart(rule.rule)
    if isinstance(batched := getattr(rule, "__self__", None), _BatchedCall):
        return tells_zeros_apart(batched.inner_rule)
    return getattr(getattr(rule, "origin", [rule])[0], "symbolic_zeros", False)


def rule_key(rule: Rule) -> Hashable:
    """Returns a value that is equal for the rules of two calls of one function with the same static arguments."""
    if isinstance(rule, _ClosedRule):
        return rule_key(rule.rule)
    if isinstance(batched := getattr(rule, "__self__", None), _BatchedCall):
        return rule_key(batched.inner_rule), batched.axis, tuple(batched.dims)
    if (origin := getattr(rule, "origin", None)) is None:
        return rule
    function, call = origin
    return function, call.in_tree, params_key({"static": tuple(call.static.items())})


class CustomCall(Staged):
    """Calls `call_jaxpr`, and is differentiated by `rule`. It stays in the program until that is lowered."""

    propagates = keeps_refs = False
    linear_in = any_unreduced

    def retype_programs(self, avals: Sequence[ShapedArray], params: dict[str, Any]) -> dict[str, Any]:
        program = params["call_jaxpr"]
        return params | {"call_jaxpr": retyping.taking(program, retyping.joined_types(program.in_avals, avals))}

    def close(
        self, args: Sequence[Any], params: dict[str, Any], held: Sequence[Array] = ()
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        fun = params["call_jaxpr"]
        if isinstance(fun, ClosedJaxpr):
            return args, params
        program, found = lift_tracers(trace_adopting(fun, held, [x.aval for x in args], params["name"]))
        operands = [*found, *held]
        return [*operands, *args], params | {
            "call_jaxpr": program,
            "rule": _ClosedRule(params["rule"], program, operands),
        }

    def apply(self, fun: Callable, rule: Rule, args: Sequence[Array], name: str, held: Sequence[Array]) -> list[Array]:
        """Binds the primitive. `held` are the tracers that `fun` or `rule` is known to close over."""
        params = {"call_jaxpr": fun, "rule": rule, "name": name}
        if held:
            args, params = self.close(args, params, held)
            return self.bind(*args, **params)
        return state.trace.process(self, args, params)

    def get_bind_params(self, params: dict[str, Any]) -> dict[str, Any]:
        return hooks.jax_forms().with_subfuns(self, params) if self.is_jax_spelling(params) else params

    def impl(self, *args: Array, call_jaxpr: Callable, rule: Rule, name: str) -> list[Array]:
        is_closed = isinstance(call_jaxpr, ClosedJaxpr) and state.trace is state.eager
        return fused_call(call_jaxpr, args, name) if is_closed else call_jaxpr(*args)  # type: ignore[arg-type]

    def infer(self, *avals: ShapedArray, call_jaxpr: ClosedJaxpr, rule: Rule, name: str) -> list[ShapedArray]:
        self.check_operands(avals, call_jaxpr.in_avals)
        return call_jaxpr.out_avals

    def inlined(self, target: Target, *, call_jaxpr: ClosedJaxpr, **params: Any) -> ClosedJaxpr:
        return call_jaxpr

    def host_kernel(self, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Callable | None:
        return program_kernel(params["call_jaxpr"])

    def uses_axis(self, name: Hashable, params: dict[str, Any]) -> bool:
        # A Python function may have closed over a batch, and a rule may hold a collective.
        return name is not None or not isinstance(params["call_jaxpr"], ClosedJaxpr)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], *, rule: Rule, **params: Any) -> tuple[Any, Any]:
        return rule(primals, tangents)

    def batch_over(
        self, axis: Axis, args: Sequence[Any], dims: Dims, *, call_jaxpr: Callable, rule: Rule, name: str
    ) -> tuple[Any, Any]:
        batched = _BatchedCall(axis, dims, call_jaxpr, rule)
        return self.bind(*args, call_jaxpr=batched.fun, rule=batched.rule, name=name), batched.out_dims

    def discharge(self, kept: tuple, *args: Any, call_jaxpr: ClosedJaxpr, rule: Rule, name: str) -> list[Array]:
        pure, written = discharge(call_jaxpr)
        results = self.bind(*values_of(args), call_jaxpr=pure, rule=refuse_late_rule, name=name)
        return write_back(pick(written, args), results)

    def checked(self, checker: Any, *args: Any, call_jaxpr: ClosedJaxpr, rule: Rule, name: str) -> Checked:
        def checked_rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            leaves = tree.leaves(checker.aside(call_jaxpr, primals))
            outputs, out_tangents = rule(primals, tangents)
            return [*leaves, *outputs], [*map(zero_for, leaves), *out_tangents]

        inner = checker.instrument(call_jaxpr)
        return inner.unpack(self.bind(*args, call_jaxpr=inner.program, rule=checked_rule, name=name))

    def may_loop(self, eqn: JaxprEqn) -> bool:
        return getattr(eqn.params["rule"], "identity", None) is None

    def confined(self, confiner: Any, active: Any, *args: Any, call_jaxpr: ClosedJaxpr, rule: Rule, name: str) -> Any:
        def confined_rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results = confiner.call(lambda: [x for half in rule(primals[1:], tangents[1:]) for x in half], primals[0])
            return results[: len(results) // 2], results[len(results) // 2 :]

        active = active_for(active, args)
        return self.bind(active, *args, call_jaxpr=confiner.program(call_jaxpr, active), rule=confined_rule, name=name)

    def partial_eval(
        self, trace: PartialTrace, args: Sequence[Any], *, call_jaxpr: Callable, **params: Any
    ) -> list[Any] | None:
        if not any(trace.unknowns(args)):
            return None
        with context.using(trace):  # It is applied to tangents, where only its value matters.
            return call_jaxpr(*args)


custom_jvp_call_p, custom_vjp_call_p = CustomCall("custom_jvp_call"), CustomCall("custom_vjp_call")
