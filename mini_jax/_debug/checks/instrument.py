"""Running a program so that its first failure comes out as a value, through calls, branches and loops."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base import context, source
from mini_jax._base.context import state
from mini_jax._base.util import cut
from mini_jax._core import tree
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, cached_on_program, contains, join_scopes
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._debug.checks.bad_values import BAD_VALUES, bad_result, can_make_values, surviving
from mini_jax._debug.checks.detectors import anywhere, bad_operands
from mini_jax._debug.checks.failures import (
    NO_ERROR,
    Category,
    Error,
    ErrorEffect,
    FailedCheckError,
    check_p,
    earliest,
    first_of_batch,
    numbered,
    only_if,
    report,
    with_sites,
)
from mini_jax._staged.bodies import without_effects

Checked = tuple[Error, list[Array]]


class Checker(NamedTuple):
    """What to look for. A primitive's rule `checked` gets one, and does all that concerns errors through it."""

    categories: frozenset[Category] = frozenset()
    # `checkify` takes only the checks of its categories and of `check_bounds`, `debug_check`s included. It counts a bad
    # value that a library function returns, whatever becomes of it; otherwise one must reach the program's results.
    by_checkify: bool = False

    def instrument(self, program: ClosedJaxpr) -> "Instrumented":
        return instrument(program, self)

    def trace(self, fun: Callable[..., Checked], avals: Sequence[Any]) -> "Instrumented":
        trees = []

        def flat(*args: Array) -> list[Array]:
            error, outputs = fun(*args)
            trees.append(tree.structure(error))
            return [*tree.leaves(error), *outputs]

        with context.changing("source", lambda _: source.NO_LINE):  # A library's program serves many lines.
            return Instrumented(trace_to_jaxpr(flat, avals), trees[0])

    def aside(self, program: ClosedJaxpr, args: Sequence[Array]) -> Error:
        """Returns a program's error from a second run, for callers that get its results by a rule of their own."""
        return _error_alone(program, self).run(*map(ops.stop_gradient, args))[0]

    def unchecked(self, program: ClosedJaxpr) -> ClosedJaxpr:
        """Returns the program without its checks."""
        inner = instrument(program, Checker())
        return inner.program.with_parts(outvars=inner.program.jaxpr.outvars[inner.error_tree.num_leaves :])

    def earliest(self, *errors: Error) -> Error:
        return functools.reduce(earliest, errors, NO_ERROR)

    def numbered(self, error: Error, phrase: str, number: Array) -> Error:
        return numbered(error, phrase, number)

    def first_of(self, errors: Error, phrase: str) -> Error:
        return first_of_batch(errors, phrase)

    def renaming_loop(self, error: Error, phrase: str) -> Error:
        """Gives the outermost loop of each place in the error another phrase."""
        return with_sites(
            lambda site: site._replace(loops=(*site.loops[:-1], *[(phrase, n) for _, n in site.loops[-1:]])), error
        )


class Instrumented(NamedTuple):
    """A program whose first outputs are the leaves of an `Error`."""

    program: ClosedJaxpr
    error_tree: Any

    def unpack(self, results: Sequence[Array]) -> Checked:
        leaves, outputs = cut(results, self.error_tree.num_leaves)
        return self.error_tree.unflatten(leaves), outputs

    def run(self, *args: Array) -> Checked:
        return self.unpack(self.program(*args))

    def blank(self) -> Error:
        """Returns an error of the same structure, in which nothing has failed."""
        return self.error_tree.unflatten(map(ops.zeros, self.program.out_avals[: self.error_tree.num_leaves]))


@cached_on_program
def instrument(program: ClosedJaxpr, checker: Checker) -> Instrumented:
    return checker.trace(lambda *args: run_checked(program, checker, args), program.in_avals)


def run_checked(program: ClosedJaxpr, checker: Checker, args: Sequence[Array]) -> Checked:
    """Evaluates a program with checks."""
    jaxpr, error = program.jaxpr, NO_ERROR
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args]))
    reads = collections.Counter([*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)])
    line, scope = state.source, state.scope

    def read(atoms: Sequence[Any]) -> list[Array]:
        return [env[atom] if type(atom) is Var else atom.array() for atom in atoms]

    def visit(eqns: Sequence[JaxprEqn]) -> Iterator[JaxprEqn]:
        for eqn in eqns:
            state.source, state.scope = eqn.source_info or line, join_scopes(scope, eqn.scope)
            yield eqn

    try:
        # The equations of one call into the library share a position in the user's code.
        for _, group in itertools.groupby(jaxpr.eqns, lambda eqn: checker.by_checkify and eqn.source_info):
            eqns, found = list(group), []
            for eqn in visit(eqns):
                errors, outputs = check_equation(checker, eqn.primitive, read(eqn.invars), eqn.params)
                env.update(zip(eqn.outvars, outputs))
                found.append(errors)
            inner = collections.Counter(atom for eqn in eqns for atom in eqn.invars)
            results = [var for eqn in eqns for var in eqn.outvars if not 0 < inner[var] == reads[var]]
            results = results if checker.by_checkify else jaxpr.outvars
            alive = {kind: surviving(kind, eqns, results, env) for kind in BAD_VALUES if kind in checker.categories}
            for errors, eqn in zip(found, visit(eqns)):
                if eqn.primitive.checked:
                    errors = [_unless_discarded(errors[0], checker, eqn, alive)]
                elif can_make_values(eqn.primitive):
                    errors += [
                        bad_result(kind, eqn.primitive, read(eqn.invars), env[var], flags[var])
                        for kind, flags in alive.items()
                        for var in eqn.outvars
                        if var in flags
                    ]
                error = functools.reduce(earliest, errors, error)
    finally:
        state.source, state.scope = line, scope
    return error, read(jaxpr.outvars)


def _unless_discarded(error: Error, checker: Checker, eqn: JaxprEqn, alive: dict[Category, dict[Var, Array]]) -> Error:
    """Returns the error from inside an equation, in which a bad value counts only if one comes out and survives."""
    line = source.current()
    error = with_sites(lambda site: site if site.line else site._replace(line=line), error)
    sites = error._metadata
    if not sites or any(site.category not in alive or (checker.by_checkify and site.line != line) for site in sites):
        return error
    flags = [anywhere(each[var]) for each in alive.values() for var in eqn.outvars if var in each]
    return only_if(functools.reduce(ops.or_, flags), error) if flags else NO_ERROR


def check_equation(
    checker: Checker, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]
) -> tuple[list[Error], list[Array]]:
    """Applies a primitive. Returns the errors from its operands or from the programs in it, and its results."""
    if primitive.checked:
        error, outputs = primitive.checked(checker, *args, **params)
        return [error], outputs
    if any(isinstance(effect, ErrorEffect) for effect in primitive.effects(params)):
        raise NotImplementedError(f"Checks inside {primitive} are not supported. Check its operands or results.")
    out = state.trace.process(primitive, args, params)
    return list(bad_operands(checker.categories, primitive, args, params)), out if primitive.multiple_results else [out]


@cached_on_program
def _error_alone(program: ClosedJaxpr, checker: Checker) -> Instrumented:
    inner = instrument(program, checker)
    return inner._replace(program=without_effects(inner.program))


def _is_debug_check(eqn: JaxprEqn) -> bool:
    return eqn.primitive is check_p and eqn.params["debug"]


def only_where(program: ClosedJaxpr, active: Array, *args: Array) -> list[Array]:
    """Runs a branch for all lanes of a `vmap`, but fails only in those that have chosen it."""
    error, outputs = instrument(program, Checker()).run(*args)
    report(only_if(active, error))
    if contains(program, _is_debug_check):
        report(only_if(active, Checker(frozenset([FailedCheckError]), True).aside(program, args)), True)
    return outputs
