"""Whole programs: showing ours in JAX's form, running one in that form, and finding ours behind it again."""

import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax._base import config
from mini_jax._base.context import state
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, from_numpy, to_array
from mini_jax._core.functions import Call
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, Literal, Var, cached_on_program, eval_jaxpr, join_scopes
from mini_jax._core.refs import is_ref
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax.compat._arguments import fun_sourceinfo
from mini_jax.compat._equations import DropVar, JaxprEqn
from mini_jax.compat._jaxprs.table import rewritten, spelled
from mini_jax.compat._source_info import SourceInfo
from mini_jax.compat._wrapped import DebugInfo


class _Counterpart(NamedTuple):
    """Our program that computes the same as one in JAX's form."""

    ours: ClosedJaxpr
    is_source: bool  # Whether the other is its translation, rather than a formula for it or a user's work.
    consts: list[Any]
    contents: list[Any]  # Of the other, when they were found to agree.


_counterparts: weakref.WeakKeyDictionary[Jaxpr, _Counterpart] = weakref.WeakKeyDictionary()


def _contents(value: Any) -> Iterator[Any]:
    """Yields all that a user could change in place in a program."""
    if isinstance(value, ClosedJaxpr):
        yield from (*value.consts, *_contents(value.jaxpr))
    elif isinstance(value, Jaxpr):
        yield from (*value.constvars, None, *value.invars, None, *value.outvars)
        for eqn in value.eqns:
            yield from (eqn.primitive, eqn.source_info, *eqn.invars, None, *eqn.outvars)
            yield from (atom.val for atom in eqn.invars if type(atom) is Literal)
            for item in eqn.params.values():
                yield from _contents(item)
    elif isinstance(value, tuple):
        for item in value:
            yield from _contents(item)
    else:
        yield value


def _are_same(xs: Sequence[Any], ys: Sequence[Any]) -> bool:
    return len(xs) == len(ys) and all(map(operator.is_, xs, ys))


def _counterpart_of(jaxpr: Jaxpr) -> _Counterpart | None:
    found = _counterparts.get(jaxpr)
    return found if found and _are_same(found.contents, list(_contents(jaxpr))) else None


def stands_for(program: ClosedJaxpr, ours: ClosedJaxpr, is_source: bool = False) -> ClosedJaxpr:
    """Returns a program in JAX's form, for which `ours` runs when it is bound as a parameter, unless it is changed."""
    copy = ours.with_parts()  # The memo of the original may hold `program`, which would then never die.
    _counterparts[program.jaxpr] = _Counterpart(copy, is_source, [*program.consts], list(_contents(program.jaxpr)))
    return program


def own(program: ClosedJaxpr | Jaxpr) -> ClosedJaxpr:
    """Returns a program in our own form, given one in either. An open one must have no constants."""
    closed = program if isinstance(program, ClosedJaxpr) else ClosedJaxpr(program, ())
    if (found := _counterpart_of(closed.jaxpr)) and _are_same(found.consts, closed.consts):
        return found.ours
    if closed.eqns and not closed.jaxpr.is_in_jax_form():
        return closed
    stands_for(closed, trace_to_jaxpr(lambda *args: evaluate(closed.jaxpr, [*closed.consts, *args]), closed.in_avals))
    return _counterparts[closed.jaxpr].ours


def _shown_literal(literal: Literal) -> Literal:
    """Interpreters bind a literal's value as it is, and a NumPy one would lose its 64 bits."""
    is_narrowed = not config.enable_x64.value and dtypes.narrow(literal.aval.dtype) != literal.aval.dtype
    value: Any = literal.array() if is_narrowed else literal.val
    return Literal(np.zeros((), dtypes.float0) if literal.aval.kind == "0" else value, literal.aval)


class _Translation:
    def __init__(self) -> None:
        self.eqns: list[JaxprEqn] = []
        self.consts: dict[Var, Any] = {}

    def atom(self, value: Any) -> Any:
        if isinstance(value, Var | Literal):
            return value
        self.consts[var := Var(value.aval)] = value
        return var

    def add(self, program: ClosedJaxpr, operands: Sequence[Any], made_at: SourceInfo | None = None) -> list[Any]:
        """Appends the equations for a program on these atoms, and returns its results."""
        jaxpr = program.jaxpr
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(self.atom, program.consts), *operands]))

        def read(atom: Any) -> Any:
            return env[atom] if type(atom) is Var else _shown_literal(atom)

        for eqn in jaxpr.eqns:
            args, where = list(map(read, eqn.invars)), made_at or SourceInfo.of(eqn.line, eqn.scope)
            if (instead := rewritten(eqn.primitive, [atom.aval for atom in eqn.invars], eqn.params)) is not None:
                results = self.add(instead, args, where)
            else:
                primitive, atoms, params, unread = spelled(eqn.primitive, args, eqn.params)
                results = [Var(var.aval) for var in eqn.outvars]
                invars, outvars = list(map(self.atom, atoms)), [*results, *map(Var, unread)]
                self.eqns.append(JaxprEqn(invars, outvars, primitive, dict(params), eqn.effects, where))
            env.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def translated(program: ClosedJaxpr, name: str = "<unknown>") -> ClosedJaxpr:
    """Returns a new program in JAX's form. Its constants begin with those of `program`."""
    translation, invars = _Translation(), list(map(Var, program.in_avals))
    outvars = translation.add(program, invars)
    read = {*outvars, *(atom for eqn in translation.eqns for atom in eqn.invars)}
    eqns: list[Any] = translation.eqns
    for eqn in eqns:
        eqn.outvars = [var if var in read else DropVar(var.aval) for var in eqn.outvars]
    jaxpr = Jaxpr(list(translation.consts), invars, outvars, eqns, debug_info=DebugInfo("jit", name, None, None))
    return ClosedJaxpr(jaxpr, list(translation.consts.values()))


@cached_on_program
def shown(program: ClosedJaxpr, name: str = "<unknown>") -> ClosedJaxpr:
    """Returns one of our programs in JAX's form, as that of the function `name`."""
    return program if program.jaxpr.is_in_jax_form() else stands_for(translated(program, name), program, True)


def shown_for(program: ClosedJaxpr, call: Call) -> ClosedJaxpr:
    """`shown`, with the names of the function, its arguments and its results."""
    result = shown(program)
    paths = tuple(tree.leaf_paths(call.out_tree, "result"))
    result.jaxpr.debug_info = DebugInfo("jit", fun_sourceinfo(call.fun), tuple(call.leaf_names()), paths)
    return result


@cached_on_program
def shown_open(program: ClosedJaxpr) -> tuple[Jaxpr, list[Any]]:
    """Returns one of our programs as an open one in JAX's form, and the constants that it takes as first inputs."""
    closed, jaxpr = translated(program), program.jaxpr
    unread = [Var(var.aval) for var in closed.constvars[len(program.consts) :]]
    ours = ClosedJaxpr(jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *unread, *jaxpr.invars]), ())
    opened = ClosedJaxpr(closed.jaxpr.replace(constvars=[], invars=closed.constvars + closed.invars), ())
    return stands_for(opened, ours, True).jaxpr, closed.consts


def _value(literal: Literal) -> Array:
    value, aval = literal.val, literal.aval
    return value if isinstance(value, Array) else from_numpy(value, aval.dtype, aval.weak_type)


def evaluate(jaxpr: Any, values: Sequence[Any], with_lines: bool = True) -> list[Any]:
    """Binds the equations of a program in JAX's form, given its constants and then its arguments.

    An unchanged translation runs as the program that it was made from, which no reader can tell apart.
    """
    if with_lines and (found := _counterpart_of(jaxpr)) and found.is_source:
        source = found.ours.jaxpr
        return eval_jaxpr(source, values[: len(source.constvars)], *values[len(jaxpr.constvars) :])
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [x if is_ref(x) else to_array(x) for x in values]))
    last_uses = {} if state.trace.stages else jaxpr.replace().last_uses()  # Anew, as it may have been changed.
    line, scope = state.source, state.scope

    def read(atom: Any) -> Any:
        return _value(atom) if isinstance(atom, Literal) else env[atom]

    try:
        for eqn in jaxpr.eqns:
            state.source, state.scope = (with_lines and eqn.line) or line, join_scopes(scope, eqn.scope)
            env.update(zip(eqn.outvars, eqn.bound_to(*map(read, eqn.invars)), strict=True))
            for var in last_uses.get(eqn, ()):
                del env[var]
    finally:
        state.source, state.scope = line, scope
    return list(map(read, jaxpr.outvars))
