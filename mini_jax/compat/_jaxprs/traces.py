"""Handing operations to a user's `Trace`, and taking those that are bound with JAX's parameters."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._base.context import state, tracing_with
from mini_jax._core import tree
from mini_jax._core.array import to_array
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr
from mini_jax._core.primitive import Primitive
from mini_jax._core.refs import is_ref
from mini_jax._core.staging import lift_tracers, trace_to_jaxpr
from mini_jax._core.tracing import Trace, is_users, untraced
from mini_jax._core.types import ShapedArray
from mini_jax._staged import call
from mini_jax._staged.custom.custom_call import CustomCall
from mini_jax.compat._jaxprs.custom import name_as_jit, subfuns_for, with_subfuns
from mini_jax.compat._jaxprs.programs import own, shown, shown_open
from mini_jax.compat._jaxprs.table import BINDINGS, SPELLINGS, Spelled, rewritten, spelled
from mini_jax.compat._wrapped import WrappedFun, wrap_init


def call_impl(f: WrappedFun, *args: Any, **params: Any) -> list[Any]:
    """Computes a `CallPrimitive`, whose parameters only label it."""
    return f.call_wrapped(*args)


class CallPrimitive(call.CallPrimitive):
    """A primitive that calls a flat function, as in `bind(*args, subfuns=(f,), **labels)`.

    A user's trace gets it in `process_call`, and a program holds the function as `call_jaxpr`.
    """

    call_primitive, can_be_called = True, False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.is_jax_spelling = lambda params: "jaxpr" not in params
        self.run: Callable = call_impl

    def def_impl(self, impl: Callable) -> Callable:
        self.run = impl
        return impl

    def get_bind_params(self, params: dict[str, Any]) -> dict[str, Any]:
        rest = dict(params)
        if (program := rest.pop("call_jaxpr", None)) is None:
            return rest
        closed = ClosedJaxpr(program, ()) if isinstance(program, Jaxpr) else program
        return rest | {"subfuns": (wrap_init(closed.__call__, debug_info=closed.debug_info),)}


call_p, closed_call_p = CallPrimitive("call"), CallPrimitive("closed_call")


@SPELLINGS(CallPrimitive)
def _call(primitive: Primitive, /, *args: Any, jaxpr: ClosedJaxpr, **labels: Any) -> Spelled:
    program, consts = (shown(jaxpr), []) if primitive is closed_call_p else shown_open(jaxpr)
    return Spelled(primitive, [*consts, *args], labels | {"call_jaxpr": program})


@BINDINGS(CallPrimitive)
def _bind_call(primitive: CallPrimitive, /, *args: Any, **labels: Any) -> list[Any]:
    if "call_jaxpr" in labels:
        program = own(labels.pop("call_jaxpr"))
    elif state.trace.stages:
        program = trace_to_jaxpr(labels.pop("subfuns")[0].call_wrapped, [x.aval for x in args], primitive.name)
    else:
        return list(primitive.run(*labels.pop("subfuns"), *args, **labels))
    program, tracers = lift_tracers(program)
    return primitive.bind(*tracers, *args, jaxpr=program, **labels)


def _method_for(trace: Trace, primitive: Primitive) -> str | None:
    """Returns the name of the trace's own method for a primitive that holds functions, if it has one."""
    if not isinstance(primitive, CustomCall | CallPrimitive):
        return None
    name = f"process_{primitive.name}" if isinstance(primitive, CustomCall) else "process_call"
    return None if getattr(type(trace), name) is getattr(Trace, name) else name


def _deliver(trace: Trace, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Calls a user's trace with an operation in JAX's form, and returns the list of its results."""
    args, method = list(map(untraced, args)), _method_for(trace, primitive)
    with tracing_with(trace.parent or state.eager):
        if method is None:
            out = trace.process_primitive(primitive, args, dict(params))
        elif isinstance(primitive, CustomCall):
            rest = dict(with_subfuns(primitive, params))
            out = getattr(trace, method)(primitive, *rest.pop("subfuns"), args, **rest)
        else:
            rest = primitive.get_bind_params(params)
            out = trace.process_call(primitive, rest.pop("subfuns")[0], args, rest)
    what = f"Each result that {type(trace).__name__} gives for {primitive}"
    return [to_array(x, what) for x in (out if primitive.multiple_results else [out])]


def hand_over(trace: Trace, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """Applies one of our operations under a user's trace."""
    if isinstance(primitive, CustomCall) and _method_for(trace, primitive) and not name_as_jit(**params):
        return _deliver(trace, primitive, args, subfuns_for(primitive, **params))
    with tracing_with(trace):
        if primitive.close is not None:
            args, params = primitive.close(args, params)
        if (instead := rewritten(primitive, [x.aval for x in args], params)) is not None:
            results = instead(*args)
        else:
            results = _deliver(trace, *spelled(primitive, args, params)[:3])
    return results if primitive.multiple_results else results[0]


def abstract_eval(primitive: Primitive, avals: Sequence[ShapedArray], params: dict[str, Any]) -> tuple[Any, frozenset]:
    """Returns the result's type and the effects of a primitive that has been given JAX's parameters."""
    if not BINDINGS.rules_for(primitive):
        return primitive.infer(*avals, **params), primitive.effects(params)
    program = trace_to_jaxpr(lambda *args: tree.leaves(bind(primitive, args, params)), avals, primitive.name)
    return program.out_avals if primitive.multiple_results else program.out_avals[0], program.effects


def bind(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """Applies a primitive that has been given JAX's parameters, or programs in JAX's form."""
    args, trace = [x if is_ref(x) else to_array(x, f"{primitive}: each operand") for x in args], state.trace
    if is_users(trace) and not any(map(is_ref, args)) and ("subfuns" not in params or _method_for(trace, primitive)):
        results = _deliver(trace, primitive, args, params)
        return results if primitive.multiple_results else results[0]
    for rule in BINDINGS.rules_for(primitive):
        return rule(primitive, *args, **params)
    return trace.process(primitive, args, params)  # A user's primitive, which only has the name of one of JAX's.
