"""Eager evaluation: the trace beneath all transformations."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._backend import host
from mini_jax._backend.executable import executable_for
from mini_jax._backend.sites import common_placement, site_of
from mini_jax._base import context
from mini_jax._base.config import debug_infs, debug_key_reuse, debug_nans, eager_on_host
from mini_jax._base.context import QUIET, state
from mini_jax._base.hooks import hooks
from mini_jax._base.util import BoundedCache
from mini_jax._core.array import ArrayImpl, from_host, to_array
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Var, subprograms
from mini_jax._core.primitive import Op, Primitive, signature
from mini_jax._core.tracing import Trace, untraced
from mini_jax._sharding.devices import Placement, default_placement


def _may_raise(primitive: Primitive, params: dict[str, Any]) -> bool:
    return any([effect.is_raised for effect in primitive.effects(params)])


_stored = ArrayImpl._stored


class Plan:
    """How one primitive runs on operands of given types: on the host if it can, and otherwise compiled."""

    __slots__ = ("avals", "kernel", "may_raise", "out", "params", "primitive", "program", "watched")
    watched: list[weakref.ref]

    def __init__(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> None:
        if primitive.retype_programs is not None:
            params = primitive.retype_programs([arg.aval for arg in args], params)
        self.primitive, self.params, self.avals = primitive, params, [arg.aval for arg in args]
        self.out = primitive.result_type(args, params)
        self.kernel = host.kernel_for(primitive, self.avals, self.out, params)
        self.may_raise = _may_raise(primitive, params)
        self.program: ClosedJaxpr | None = None

    def run(self, args: Sequence[Any], placement: Placement) -> Any:
        primitive = self.primitive
        if self.kernel is not None and placement.on_host and eager_on_host.value:
            result = QUIET.copy().run(self.kernel, *map(_stored, args))
            if primitive.multiple_results:
                return [from_host(aval, value, placement) for aval, value in zip(self.out, result)]
            return from_host(self.out, result, placement)
        if self.program is None:
            inputs = list(map(Var, self.avals))
            outputs = list(map(Var, self.out if primitive.multiple_results else [self.out]))
            eqn = JaxprEqn(primitive, inputs, outputs, self.params, primitive.effects_on(self.avals, self.params))
            self.program = ClosedJaxpr(Jaxpr([], inputs, outputs, [eqn]), ())
        results = executable_for(self.program, primitive.name, site_of(self.program, args, placement))(args)
        return results if primitive.multiple_results else results[0]


class _KeyPlan(Plan):
    """A plan with random keys among its operands, which `debug_key_reuse` follows into the results."""

    __slots__ = ()

    def run(self, args: Sequence[Any], placement: Placement) -> Any:
        out = super().run(args, placement)
        return hooks.debugger.follow_keys(self.primitive, args, self.params, out) if debug_key_reuse.value else out


def _plan(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Plan:
    return (_KeyPlan if any([arg.aval.kind == "x" for arg in args]) else Plan)(primitive, args, params)


def _with_programs(params: dict[str, Any], stand_in: Callable) -> dict[str, Any]:
    params = params.copy()
    for name, value in params.items():
        if type(value) is ClosedJaxpr:
            params[name] = stand_in(value)
        elif type(value) is tuple and value and type(value[0]) is ClosedJaxpr:
            params[name] = tuple(map(stand_in, value))
    return params


def _staged_plan(plans: BoundedCache, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Plan:
    """Returns a plan that holds only copies of its programs, and so is dropped as soon as any of them is."""
    key = signature(args, _with_programs(params, weakref.ref))
    if (plan := plans.get(key)) is None:
        plan = plans.store(key, _plan(primitive, args, _with_programs(params, ClosedJaxpr.with_parts)))
        forget = functools.partial(_forget, weakref.ref(plans), key)
        plan.watched = [weakref.ref(program, forget) for program in subprograms(params)]
    return plan


def _forget(owner: weakref.ref, key: tuple, dead: weakref.ref) -> None:
    if (plans := owner()) is not None:
        plans.pop(key, None)


class EagerTrace(Trace):
    """Computes each primitive at once."""

    def __init__(self) -> None:
        self.name, self.parent, self.stages, self.dead = "eager evaluation", None, False, False

    def process(
        self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any], is_watched: bool = False
    ) -> Any:
        if (debug_nans.value or debug_infs.value) and not is_watched:
            return hooks.debugger.process(primitive, args, params)
        if primitive.impl is not None:
            if primitive.map_programs and not is_watched and _may_raise(primitive, params):
                return hooks.debugger.process(primitive, args, params)
            return self._interpret(primitive, args, params)
        placement = default_placement()
        for arg in args:
            if type(arg) is not ArrayImpl or arg._placement is not placement:
                args = list(map(untraced, args))
                placement = common_placement(args)
                break
        if (plans := primitive.plans(params)) is None:
            return _plan(primitive, args, params).run(args, placement)
        if not isinstance(primitive, Op):
            plan = _staged_plan(plans, primitive, args, params)
            if plan.may_raise and not is_watched:
                return hooks.debugger.process(primitive, args, params)
            return plan.run(args, placement)
        key = signature(args, params)
        return (plans.get(key) or plans.store(key, _plan(primitive, args, params))).run(args, placement)

    def _interpret(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        if any(type(arg) is not ArrayImpl for arg in args):
            common_placement(args := list(map(untraced, args)))  # Raises, if a tracer has escaped.
        with context.using(self):
            out = primitive.impl(*args, **params)
        what = f"The result of {primitive}"
        out = [to_array(x, what) for x in out] if primitive.multiple_results else to_array(out, what)
        if debug_key_reuse.value and primitive.close is None:
            return hooks.debugger.follow_keys(primitive, args, params, out)
        return out


class _EagerWherePossible(Trace):
    """Computes operations on concrete arrays at once, and passes the rest to the enclosing transformation."""

    computes_constants = True

    def process(self, primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
        args = list(map(untraced, args))
        if any(type(arg) is not ArrayImpl for arg in args):
            return self.parent.process(primitive, args, params)
        if primitive.close is None:
            return state.eager.process(primitive, args, params)
        with context.using(self):  # The Python function that it holds may have closed over tracers.
            return primitive.impl(*args, **params)


class ensure_compile_time_eval(contextlib.ContextDecorator):
    """Within this, operations on known values are computed at once even while a function is being traced."""

    def _recreate_cm(self) -> "ensure_compile_time_eval":
        return ensure_compile_time_eval()

    def __enter__(self) -> None:
        self._trace = _EagerWherePossible("ensure_compile_time_eval").__enter__()

    def __exit__(self, *exception: object) -> None:
        self._trace.__exit__(*exception)


context.install_eager_trace(EagerTrace())
