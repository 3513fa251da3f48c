"""Confining a branch to the lanes of a `vmap` that take it, although all of them run it.

A confined program takes one more input, `active`. Where that is false its loops take no step and its callbacks are not
called. What feeds a collective is exempt, since every lane's own value counts in that, as if all took the branch.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base.context import state
from mini_jax._base.util import merge, omit, pick
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Var,
    cached_on_program,
    contains,
    join_scopes,
    subprograms,
)
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_nonzero
from mini_jax._staged.callbacks import is_callback
from mini_jax._staged.control_flow import cond as branching
from mini_jax._staged.control_flow.lanes import any_lane, any_lane_p, borrow


def _exchanged_by(eqn: JaxprEqn) -> frozenset[Hashable]:
    params = eqn.params
    if eqn.invars and ("axis_name" in params or "peers" in params):
        return frozenset(params["peers"].axes if "peers" in params else [params["axis_name"]])
    inner = [name for program in subprograms(params) for name in exchanged_over(program)]
    return frozenset(inner).difference(params.get("manual_axes", ()))


@cached_on_program
def exchanged_over(program: ClosedJaxpr) -> frozenset[Hashable]:
    """Returns the named axes around a program along which its collectives pass values."""
    return frozenset().union(*map(_exchanged_by, program.eqns))


def _matters(eqn: JaxprEqn) -> bool:
    """Whether it may run a loop or a callback, if only in a custom rule."""
    primitive = eqn.primitive
    return primitive is any_lane_p or is_callback(eqn) or (hasattr(primitive, "may_loop") and primitive.may_loop(eqn))


def _rule(eqn: JaxprEqn) -> Any:
    return getattr(eqn.primitive, "confined", None)


def _is_loop(eqn: JaxprEqn) -> bool:
    return "cond_jaxpr" in eqn.params


def goes_lane_by_lane(eqn: JaxprEqn) -> bool:
    """Whether it is a callback, or holds a loop that cannot be confined."""
    return is_callback(eqn) or (not _rule(eqn) and any(contains(p, _is_loop) for p in subprograms(eqn.params)))


class Confiner(NamedTuple):
    """What a primitive's rule `confined(confiner, active, *args, **params)` applies to the programs that it holds."""

    exempt: bool = False  # Whether their results feed a collective.

    def program(self, program: ClosedJaxpr, active: Array) -> ClosedJaxpr:
        """Returns the program that takes `active` first."""
        return _confined(program, active.aval, self.exempt)

    def call(self, fun: Callable[[], Sequence[Any]], active: Array) -> list[Any]:
        """Confines a Python function, any of whose results may be `Zero`."""
        results: list[Any] = []

        def arrays() -> list[Array]:
            results.extend(fun())
            return list(filter(is_nonzero, results))

        program, nonzero = trace_to_jaxpr(arrays, []), list(map(is_nonzero, results))
        return merge(nonzero, omit(nonzero, results), _evaluate(program, self.exempt, active))


@cached_on_program
def _confined(program: ClosedJaxpr, flag: ShapedArray, exempt: bool) -> ClosedJaxpr:
    if not (exchanged_over(program) or contains(program, _matters)):
        return program.with_parts(invars=[Var(flag), *program.jaxpr.invars])
    return trace_to_jaxpr(lambda *args: _evaluate(program, exempt, *args), [flag, *program.in_avals])


def _evaluate(program: ClosedJaxpr, exempt: bool, active: Array, *args: Array) -> list[Array]:
    jaxpr = program.jaxpr
    feeding = set(jaxpr.outvars if exempt else ())
    for eqn in reversed(jaxpr.eqns):
        if _exchanged_by(eqn) or not feeding.isdisjoint(eqn.outvars):
            feeding.update(eqn.invars)
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args]))
    # With collectives, the caller cannot `borrow` the inputs. Values are borrowed as they leave the exempt part.
    own = set(jaxpr.invars if exchanged_over(program) else ())
    borrowed: dict[Var, Array] = {}

    def read(atom: Any, is_exempt: bool) -> Array:
        if atom in own and not is_exempt and atom not in borrowed:
            (borrowed[atom],) = borrow(active, [env[atom]])
        return atom.array() if type(atom) is not Var else env[atom] if is_exempt else borrowed.get(atom, env[atom])

    line, scope = state.source, state.scope
    try:
        for eqn in jaxpr.eqns:
            state.source, state.scope = eqn.source_info or line, join_scopes(scope, eqn.scope)
            exchanges, feeds = bool(_exchanged_by(eqn)), not feeding.isdisjoint(eqn.outvars)
            # In a loop, what one step returns may feed the next one's collectives.
            confiner = Confiner(feeds or (exchanges and "num_consts" in eqn.params))
            operands = [read(atom, exchanges or feeds) for atom in eqn.invars]
            env.update(zip(eqn.outvars, _apply(eqn, confiner, active, operands)))
            own.update(eqn.outvars if exchanges or feeds else ())
    finally:
        state.source, state.scope = line, scope
    return [read(atom, True) for atom in jaxpr.outvars]


def _apply(eqn: JaxprEqn, confiner: Confiner, active: Array, operands: list[Array]) -> list[Array]:
    if eqn.primitive is any_lane_p and not confiner.exempt:
        return [any_lane(ops.and_(active, operands[0]))]
    if is_callback(eqn) and not confiner.exempt:
        is_var = [type(atom) is Var for atom in eqn.invars]
        inputs = dict(zip(pick(is_var, eqn.invars), pick(is_var, operands)))
        call = ClosedJaxpr(Jaxpr([], list(inputs), eqn.outvars, [eqn]), ())
        return branching.only_if(active, call, list(inputs.values()))
    inner = subprograms(eqn.params)
    if (rule := _rule(eqn)) and (_matters(eqn) or any(contains(p, _matters) or exchanged_over(p) for p in inner)):
        return rule(confiner, active, *operands, **eqn.params)
    out = eqn.primitive.bind(*operands, **eqn.params)
    return out if eqn.primitive.multiple_results else [out]
