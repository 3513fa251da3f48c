"""Running a program so that its first failure comes out as a value, through calls, branches and loops."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._core import dtypes, source, tree
from mini_jax._core.array import Array
from mini_jax._core.context import state
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, contains, derived, join_scopes
from mini_jax._core.partition_spec import PartitionSpec
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.util import cut
from mini_jax._core.zeros import zero_for
from mini_jax._staged.bodies import share_constants, without_effects
from mini_jax._staged.call import CallPrimitive, fused_call
from mini_jax._staged.checks.bad_values import BAD_VALUES, bad_result, can_make_values, surviving
from mini_jax._staged.checks.detectors import anywhere, bad_operands
from mini_jax._staged.checks.failures import (
    NO_ERROR,
    BoundsError,
    Category,
    Error,
    ErrorEffect,
    FailedCheckError,
    Site,
    check_p,
    earliest,
    first_of_batch,
    numbered,
    only_if,
    only_sites,
    report,
    with_sites,
)
from mini_jax._staged.cond import CONFINED_EFFECTS, cond_p
from mini_jax._staged.custom_call import CustomCall
from mini_jax._staged.manual import Region, shard_map_p
from mini_jax._staged.scan import scan_p
from mini_jax._staged.solves import linear_call_p, linear_solve_p
from mini_jax._staged.while_loop import while_flat, while_p

Checked = tuple[Error, list[Array]]


class Wanted(NamedTuple):
    """What to look for."""

    categories: frozenset[Category] = frozenset()
    # `checkify` takes only the checks of its categories and of `check_bounds`, `debug_check`s included. It counts a bad
    # value that a library function returns, whatever becomes of it; otherwise one must reach the program's results.
    by_checkify: bool = False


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


def _traced(fun: Callable[..., Checked], avals: Sequence[Any]) -> Instrumented:
    trees = []

    def flat(*args: Array) -> list[Array]:
        error, outputs = fun(*args)
        trees.append(tree.structure(error))
        return [*tree.leaves(error), *outputs]

    line, state.source = state.source, source.NO_LINE  # A library's program serves many lines.
    try:
        return Instrumented(trace_to_jaxpr(flat, avals), trees[0])
    finally:
        state.source = line


@derived
def instrument(program: ClosedJaxpr, wanted: Wanted) -> Instrumented:
    return _traced(lambda *args: run_checked(program, wanted, args), program.in_avals)


def run_checked(program: ClosedJaxpr, wanted: Wanted, args: Sequence[Array]) -> Checked:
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
        for _, group in itertools.groupby(jaxpr.eqns, lambda eqn: wanted.by_checkify and eqn.source_info):
            eqns, found = list(group), []
            for eqn in visit(eqns):
                errors, outputs = check_equation(wanted, eqn.primitive, read(eqn.invars), eqn.params)
                env.update(zip(eqn.outvars, outputs))
                found.append(errors)
            inner = collections.Counter(atom for eqn in eqns for atom in eqn.invars)
            results = [var for eqn in eqns for var in eqn.outvars if not 0 < inner[var] == reads[var]]
            results = results if wanted.by_checkify else jaxpr.outvars
            alive = {kind: surviving(kind, eqns, results, env) for kind in BAD_VALUES if kind in wanted.categories}
            for errors, eqn in zip(found, visit(eqns)):
                if _rule_for(eqn.primitive):
                    errors = [_unless_discarded(errors[0], wanted, eqn, alive)]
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


def _unless_discarded(error: Error, wanted: Wanted, eqn: JaxprEqn, alive: dict[Category, dict[Var, Array]]) -> Error:
    """Returns the error from inside an equation, in which a bad value counts only if one comes out and survives."""
    line = source.current()
    error = with_sites(lambda site: site if site.line else site._replace(line=line), error)
    sites = error._metadata
    if not sites or any(site.category not in alive or (wanted.by_checkify and site.line != line) for site in sites):
        return error
    flags = [anywhere(each[var]) for each in alive.values() for var in eqn.outvars if var in each]
    return only_if(functools.reduce(ops.or_, flags), error) if flags else NO_ERROR


def check_equation(
    wanted: Wanted, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]
) -> tuple[list[Error], list[Array]]:
    """Applies a primitive. Returns the errors from its operands or from the programs in it, and its results."""
    if rule := _rule_for(primitive):
        error, outputs = rule(wanted, primitive, args, **params)
        return [error], outputs
    if any(isinstance(effect, ErrorEffect) for effect in primitive.effects(params)):
        raise NotImplementedError(f"Checks inside {primitive} are not supported. Check its operands or results.")
    out = state.trace.process(primitive, args, params)
    return list(bad_operands(wanted.categories, primitive, args, params)), out if primitive.multiple_results else [out]


def _check(wanted: Wanted, primitive: Primitive, args: Sequence[Array], *, error: Any, debug: bool) -> Checked:
    found = error.treedef.unflatten(args)
    if not wanted.by_checkify:
        return NO_ERROR if debug else found, []
    return only_sites(lambda site: site.category in {*wanted.categories, BoundsError}, found), []


def _call(wanted: Wanted, primitive: Primitive, args: Sequence[Array], *, jaxpr: ClosedJaxpr, **params: Any) -> Checked:
    inner = instrument(jaxpr, wanted)
    if primitive.name in ("jit", "checkpoint"):
        return inner.unpack(primitive.bind(*args, jaxpr=inner.program, **params))
    if not (inner.error_tree.num_leaves or jaxpr.effects):
        return NO_ERROR, primitive.bind(*args, jaxpr=jaxpr, **params)
    error, outputs = inner.unpack(fused_call(inner.program, args, "checked"))
    return with_sites(_from_the_end, error) if params.get("name") == "reverse_while" else error, outputs


def _from_the_end(site: Site) -> Site:
    """Renames the outermost loop of a site, which is the one that goes back through a `while_loop`'s steps."""
    outermost = [("step {} from the end of a while_loop", slot) for _, slot in site.loops[-1:]]
    return site._replace(loops=(*site.loops[:-1], *outermost))


@derived
def _on_each_device(program: ClosedJaxpr, wanted: Wanted) -> Instrumented:
    def stacked(*args: Array) -> Checked:
        error, outputs = instrument(program, wanted).run(*args)
        return tree.map(lambda x: ops.expand_dims(x, [0]), error), outputs

    return _traced(stacked, program.in_avals)


def _shard_map(
    wanted: Wanted, primitive: Primitive, args: Sequence[Array], *, jaxpr: ClosedJaxpr, out_specs: tuple, **how: Any
) -> Checked:
    region = Region.of(how)
    with region.entered():
        inner = _on_each_device(jaxpr, wanted)
    specs = (PartitionSpec(region.axes or None),) * inner.error_tree.num_leaves + out_specs
    error, outputs = inner.unpack(primitive.bind(*args, jaxpr=inner.program, out_specs=specs, **how))
    return first_of_batch(error, "shard {} of a shard_map"), outputs


def _checked_aside(program: ClosedJaxpr, wanted: Wanted, args: Sequence[Array]) -> Error:
    """Returns a program's error from a second run, for callers that get its results by a rule of their own."""
    return _error_alone(program, wanted).run(*map(ops.stop_gradient, args))[0]


@derived
def _error_alone(program: ClosedJaxpr, wanted: Wanted) -> Instrumented:
    inner = instrument(program, wanted)
    return inner._replace(program=without_effects(inner.program))


def _custom_call(
    wanted: Wanted, primitive: Primitive, args: Sequence[Array], *, call_jaxpr: ClosedJaxpr, rule: Any, name: str
) -> Checked:
    def checked_rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        leaves = tree.leaves(_checked_aside(call_jaxpr, wanted, primals))
        outputs, out_tangents = rule(primals, tangents)
        return [*leaves, *outputs], [*map(zero_for, leaves), *out_tangents]

    inner = instrument(call_jaxpr, wanted)
    return inner.unpack(primitive.bind(*args, call_jaxpr=inner.program, rule=checked_rule, name=name))


def _linear_call(wanted: Wanted, primitive: Primitive, args: Sequence[Array], **params: Any) -> Checked:
    def unchecked(program: ClosedJaxpr) -> ClosedJaxpr:
        inner = instrument(program, Wanted())
        return inner.program.with_parts(outvars=inner.program.jaxpr.outvars[inner.error_tree.num_leaves :])

    plain = {name: tuple(unchecked(p) if p.effects else p for p in params[name]) for name in ("maps", "inverses")}
    return _checked_aside(params["maps"][0], wanted, args), primitive.bind(*args, **params | plain)


@derived
def _branches(first: ClosedJaxpr, others: tuple[ClosedJaxpr, ...], wanted: Wanted) -> list[Instrumented]:
    inners = [instrument(branch, wanted) for branch in (first, *others)]

    def conformed(inner: Instrumented, *args: Array) -> Checked:
        error, outputs = inner.run(*args)
        return functools.reduce(earliest, [*(each.blank() for each in inners), error]), outputs

    return [_traced(functools.partial(conformed, inner), first.in_avals) for inner in inners]


def _cond(wanted: Wanted, primitive: Primitive, args: Sequence[Array], *, branches: tuple, **params: Any) -> Checked:
    inners = _branches(branches[0], branches[1:], wanted)
    programs, consts = share_constants([inner.program for inner in inners])
    return inners[0].unpack(cond_p.bind(args[0], *consts, *args[1:], branches=programs, **params))


def _in_loop(error: Error, kind: str, step: Array) -> Error:
    return numbered(error, f"step {{}} of a {kind}", step)


@derived
def _scan_body(body: ClosedJaxpr, wanted: Wanted, num_consts: int, reverse: bool) -> ClosedJaxpr:
    """Returns the body whose carry starts with the error so far and the step's number."""
    inner = instrument(body, wanted)
    start, layout = tree.flatten((_in_loop(inner.blank(), "scan", zero := ops.scalar(0, dtypes.int32)), zero))

    def step(*args: Array) -> list[Array]:
        consts, ours, theirs = cut(args, num_consts, len(start))
        (error, index), (found, outputs) = layout.unflatten(ours), inner.run(*consts, *theirs)
        error = earliest(error, _in_loop(found, "scan", index))
        return [*tree.leaves(error), ops.add(index, -1 if reverse else 1), *outputs]

    return trace_to_jaxpr(step, [*body.in_avals[:num_consts], *(x.aval for x in start), *body.in_avals[num_consts:]])


def _scan(
    wanted: Wanted, primitive: Primitive, args: Sequence[Array], *, jaxpr: ClosedJaxpr, num_consts: int, **how: Any
) -> Checked:
    first = ops.scalar(max(how["length"] - 1, 0) if how["reverse"] else 0, dtypes.int32)
    start, layout = tree.flatten((_in_loop(instrument(jaxpr, wanted).blank(), "scan", first), first))
    (body,), extra = share_constants([_scan_body(jaxpr, wanted, num_consts, how["reverse"])])
    counts = {"num_consts": len(extra) + num_consts, "num_carry": len(start) + how["num_carry"]}
    results = scan_p.bind(*extra, *args[:num_consts], *start, *args[num_consts:], jaxpr=body, **how | counts)
    ours, outputs = cut(results, len(start))
    return layout.unflatten(ours)[0], outputs


@derived
def _checked_loop(body: ClosedJaxpr, cond: ClosedJaxpr, wanted: Wanted, num_consts: int) -> Instrumented:
    advance, test = instrument(body, wanted), instrument(cond, wanted)

    def loop(*args: Array) -> Checked:
        (error, (going,)), zero = test.run(*args), ops.scalar(0, dtypes.int32)
        start, layout = tree.flatten((going, zero, _in_loop(earliest(advance.blank(), error), "while_loop", zero)))

        def step(*values: Array) -> list[Array]:
            _, index, error = layout.unflatten(values[: len(start)])
            in_body, carry = advance.run(*args[:num_consts], *values[len(start) :])
            in_test, (going,) = test.run(*args[:num_consts], *carry)
            error = earliest(error, _in_loop(earliest(in_body, in_test), "while_loop", index))
            return [going, ops.add(index, 1), *tree.leaves(error), *carry]

        ours, outputs = cut(while_flat(lambda going, *_: going, step, [*start, *args[num_consts:]]), len(start))
        return layout.unflatten(ours)[2], outputs

    return _traced(loop, body.in_avals)


def _while(wanted: Wanted, primitive: Primitive, args: Sequence[Array], **params: Any) -> Checked:
    return _checked_loop(params["body_jaxpr"], params["cond_jaxpr"], wanted, params["num_consts"]).run(*args)


_RULES: dict[Primitive, Callable[..., Checked]] = {
    check_p: _check,
    cond_p: _cond,
    scan_p: _scan,
    while_p: _while,
    shard_map_p: _shard_map,
    linear_call_p: _linear_call,
    linear_solve_p: _linear_call,
}


def _rule_for(primitive: Primitive) -> Callable[..., Checked] | None:
    if isinstance(primitive, CallPrimitive) or primitive.name == "pallas_call":
        return _call
    return _custom_call if isinstance(primitive, CustomCall) else _RULES.get(primitive)


def _is_debug_check(eqn: JaxprEqn) -> bool:
    return eqn.primitive is check_p and eqn.params["debug"]


def _only_where(program: ClosedJaxpr, active: Array, *args: Array) -> list[Array]:
    """Runs a branch for all lanes of a `vmap`, but fails only in those that have chosen it."""
    error, outputs = instrument(program, Wanted()).run(*args)
    report(only_if(active, error))
    if contains(program, _is_debug_check):
        report(only_if(active, _checked_aside(program, Wanted(frozenset([FailedCheckError]), True), args)), True)
    return outputs


CONFINED_EFFECTS[ErrorEffect] = _only_where
