"""The table of how each primitive is written, and the walk over a program that follows it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, Literal
from mini_jax._core.primitive import Target
from mini_jax._core.staging import trace_rule
from mini_jax._ops.families import Elementwise
from mini_jax._staged.call import Staged
from mini_jax.experimental.pallas._triton.writer import NeedsLoop, Value, Writer

# `rule(writer, primitive, out, *operands, **params)` returns the result or results, or NotImplemented to have the
# primitive expanded. `out` is their type, or None for the one result of an access if nothing uses it.
RULES: dict[Any, Callable] = {}
CONSTANT = "constant"  # The key of the rule for an array that a program closes over.
_CUDA = Target("cuda")


def rule(*primitives: Any) -> Callable:
    def add(fun: Callable) -> Callable:
        RULES.update(dict.fromkeys(primitives, fun))
        return fun

    return add


def _expanded(w: Writer, primitive: Any, out: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    if isinstance(primitive, Staged) and (program := primitive.inlined(_CUDA, **params)) is not None:
        return run(w, program, operands[len(operands) - len(program.in_avals) :])
    avals = [x.aval for x in operands]
    fun = primitive.expansion(avals)
    if (
        fun is None
        and isinstance(primitive, Elementwise)
        and (fun := primitive.legalizer(_CUDA, out, *avals, **params))
    ):
        fun = functools.partial(fun, out)
    if fun is None:
        raise NeedsLoop(f"It uses the operation {primitive}, which has no Triton form here.")
    results = run(w, without_dead_code(trace_rule(functools.partial(fun, **params), avals))[0], operands)
    return results if primitive.multiple_results else results[0]


def _write(w: Writer, primitive: Any, out: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    found = RULES[primitive](w, primitive, out, *operands, **params) if primitive in RULES else NotImplemented
    return _expanded(w, primitive, out, operands, params) if found is NotImplemented else found


def apply(w: Writer, primitive: Any, *args: Any, **params: Any) -> Value:
    """Writes one operation. A Python scalar takes the dtype of the last value."""
    dtype = [x.dtype for x in args if type(x) is Value][-1]
    operands = [x if type(x) is Value else w.constant(x, dtype) for x in args]
    return _write(w, primitive, primitive.infer(*[x.aval for x in operands], **params), operands, params)


def traced(w: Writer, fun: Callable, *operands: Value) -> Value:
    """Writes a function of arrays, which is made of `ops`."""
    return run(w, trace_rule(fun, [x.aval for x in operands]), operands)[0]


def run(w: Writer, program: ClosedJaxpr, operands: Sequence[Any]) -> list[Value]:
    """Writes a program's equations, and returns its outputs. An operand may be a function that makes it when needed."""
    jaxpr = program.jaxpr
    env: dict[Any, Any] = dict(zip(jaxpr.invars, operands, strict=True))
    env |= {var: functools.partial(RULES[CONSTANT], w, x) for var, x in zip(jaxpr.constvars, program.consts)}
    used = {atom for eqn in jaxpr.eqns for atom in eqn.invars}.union(jaxpr.outvars)

    def read(atom: Any) -> Any:
        if type(atom) is Literal:
            return w.constant(atom.val, atom.aval.dtype)
        if callable(env[atom]):
            env[atom] = env[atom]()
        return env[atom]

    for eqn in jaxpr.eqns:
        if not eqn.effects and used.isdisjoint(eqn.outvars):
            continue
        primitive, values = eqn.primitive, list(map(read, eqn.invars))
        if primitive.multiple_results:
            env.update(zip(eqn.outvars, _write(w, primitive, [var.aval for var in eqn.outvars], values, eqn.params)))
        else:
            (var,) = eqn.outvars
            env[var] = _write(w, primitive, var.aval if var in used else None, values, eqn.params)
    return list(map(read, jaxpr.outvars))
