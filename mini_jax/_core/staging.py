"""Staging: running a function on tracers to record it as a program."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._base import config, source
from mini_jax._base.context import restoring, state, using
from mini_jax._base.util import rarer_collections
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl, to_array
from mini_jax._core.jaxpr import Atom, ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, check_jaxpr
from mini_jax._core.primitive import Primitive
from mini_jax._core.refs import AbstractRef, has_refs, input_ref, is_ref
from mini_jax._core.sharing import keeper_of
from mini_jax._core.tracing import ConstantTracer, Trace, Tracer, escaped
from mini_jax._core.types import ShapedArray

_new = object.__new__


class StagedTracer(Tracer):
    """A variable of the program that is being recorded."""

    __slots__ = ("_var",)
    _var: Var

    def _made_at(self) -> str:
        for eqn in self._trace.eqns:
            if self._var in eqn.outvars:
                return f"It was made at {source.describe(eqn.source_info)}."
        return "".join(f"It is the argument {name}." for name in self._trace.inputs_behind(self._var))

    def _origin(self) -> str:
        trace = self._trace
        if names := trace.inputs_behind(self._var):
            listed = ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
            is_jit = trace.name.startswith("jit")
            remedy = " If that is a plain Python value, name it in static_argnames." if is_jit else ""
            return f"It depends on the argument{'s' if len(names) > 1 else ''} {listed} of {trace.name}.{remedy}"
        return (
            f"{self._made_at()} Inside {trace.name} even operations on constants are traced; "
            "compute it with NumPy or Python, or under ensure_compile_time_eval()."
        )


class StagingTrace(Trace):
    """Records each primitive as an equation. Values from outside become the program's constants."""

    def __init__(self, name: str, input_names: Callable[[], Sequence[str]] | None = None) -> None:
        super().__init__(name)
        self.input_names, self.stages = input_names, True
        self.invars: list[Var] = []
        self.eqns: list[JaxprEqn] = []
        self.consts: dict[Var, Array] = {}
        self.outside: dict[int, Var] = {}  # The variable for each value from outside, by its id.

    def records_refs(self) -> bool:
        """Whether uses of outer refs become its equations. Not so for subclasses that are transformations."""
        return type(self) is StagingTrace

    def tracer(self, var: Var) -> StagedTracer:
        tracer = _new(StagedTracer)
        tracer.aval, tracer._trace, tracer._var = var.aval, self, var
        return tracer

    def new_input(self, aval: Any) -> Any:
        self.invars.append(var := Var(aval))
        return input_ref(self, var) if type(aval) is AbstractRef else self.tracer(var)

    def adopt(self, value: Array, stand_in: StagedTracer) -> None:
        """Reads `value`, which the caller keeps alive, as `stand_in` wherever it is closed over."""
        self.outside[id(value)] = stand_in._var

    def recorder(self) -> "StagingTrace":
        return self

    def has_adopted(self, tracer: Tracer) -> bool:
        return id(tracer) in self.outside or super().has_adopted(tracer)

    def is_out_of_reach(self, x: Tracer) -> bool:
        """Whether a tracer belongs to a transformation that has ended, or that lies inside this one."""
        return (x._trace.dead or x._trace.parent is self) and not self.has_adopted(x)

    def atom(self, x: Any) -> Atom:
        if type(x) is ArrayImpl:
            if not x.aval.ndim and x.aval.kind != "x" and x.aval.explicit is None:
                return Literal(x._stored(), x.aval)
        elif x._trace is self:
            return x._var
        elif type(x) is ConstantTracer:
            return self.atom(x._value)
        if (var := self.outside.get(id(x))) is None:
            if isinstance(x, Tracer) and self.is_out_of_reach(x):
                raise escaped(x)
            var = self.outside[id(x)] = Var(x.aval)
            self.consts[var] = x
        return var

    def stage(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        """Appends an equation, and returns a tracer for each of its results."""
        if primitive.close is not None:
            args, params = primitive.close(args, params)
            if has_refs(args):
                with using(self):
                    return primitive.bind(*args, **params)
        if primitive.retype_programs is not None:
            params = primitive.retype_programs([x.aval for x in args], params)
        out = primitive.result_type(args, params)
        outvars = [Var(aval) for aval in out] if primitive.multiple_results else [Var(out)]
        invars = list(map(self.atom, args))
        effects = primitive.effects(params) and primitive.effects_on([x.aval for x in args], params)
        self.eqns.append(JaxprEqn(primitive, invars, outvars, params, effects, source.current(), state.scope))
        return list(map(self.tracer, outvars)) if primitive.multiple_results else self.tracer(outvars[0])

    process = stage

    def finish(self, outputs: Sequence[Any]) -> ClosedJaxpr:
        outvars = [self.atom(to_array(x, f"Each result of {self.name}")) for x in outputs]
        jaxpr = Jaxpr(list(self.consts), self.invars, outvars, self.eqns)
        if config.enable_checks.value:
            check_jaxpr(jaxpr)
        program = ClosedJaxpr(jaxpr, list(self.consts.values()))
        return program if self.sizes is None else self.sizes.removed_from(program, self.name)

    def inputs_behind(self, var: Var) -> list[str]:
        """Returns the names of the inputs that a variable depends on."""
        needed = {var}
        for eqn in reversed(self.eqns):
            if not needed.isdisjoint(eqn.outvars):
                needed.update(eqn.invars)
        names = self.input_names() if self.input_names else [f"number {i}" for i in range(len(self.invars))]
        return [name for name, invar in zip(names, self.invars) if invar in needed]


def trace_to_jaxpr(
    fun: Callable[..., Sequence[Any]],
    avals: Sequence[ShapedArray],
    name: str = "a transformation",
    input_names: Callable[[], Sequence[str]] | None = None,
    recorder: Callable[..., StagingTrace] = StagingTrace,
) -> ClosedJaxpr:
    """Returns the program of a function from arrays to a list of arrays."""
    scope, line = state.scope, state.source
    state.scope, state.source = "", (None if line else line)  # `NO_LINE` stays in force.
    try:
        with rarer_collections(), recorder(name, input_names) as trace:
            program = trace.finish(fun(*map(trace.new_input, avals)))
        program.consts = list(map(keeper_of, program.consts))
        return program
    finally:
        state.scope, state.source = scope, line


def _is_traced(x: Any) -> bool:
    return isinstance(x, Tracer) or is_ref(x)


def lift_tracers(program: ClosedJaxpr) -> tuple[ClosedJaxpr, list[Any]]:
    """Returns the program that takes the tracers and refs among its constants as its first inputs, and those."""
    return lift_constants(program, _is_traced)


def lift_constants(program: ClosedJaxpr, test: Callable[[Any], bool]) -> tuple[ClosedJaxpr, list[Any]]:
    """Returns the program that takes the constants that pass a test as its first inputs, and those."""
    jaxpr = program.jaxpr
    chosen = {var: x for var, x in zip(jaxpr.constvars, program.consts) if test(x)}
    if not chosen:
        return program, []
    if (found := program.memo.get(test)) is not None:
        return found, list(chosen.values())
    kept = {var: x for var, x in zip(jaxpr.constvars, program.consts) if var not in chosen}
    lifted = jaxpr.replace(constvars=list(kept), invars=[*chosen, *jaxpr.invars])
    return program.memo.store(test, ClosedJaxpr(lifted, list(kept.values()))), list(chosen.values())


@restoring
def trace_rule(fun: Callable[..., Any], avals: Sequence[ShapedArray]) -> ClosedJaxpr:
    """Traces library code that implements a primitive, which users' strictness options must not reach."""

    def flat(*args: Array) -> Sequence[Any]:
        state.source = source.NO_LINE  # The line that is running now has nothing to do with the primitive's.
        out = fun(*args)
        return out if isinstance(out, list | tuple) else [out]

    wide = config.enable_x64.value or any(dtypes.narrow(aval.dtype) is not aval.dtype for aval in avals)
    with (
        config.enable_x64(wide),
        config.check_bounds(False) if config.check_bounds.value else contextlib.nullcontext(),
        config.disable_jit(False),
        config.numpy_dtype_promotion("standard"),
        config.numpy_rank_promotion("allow"),
    ):
        return trace_to_jaxpr(flat, avals)
