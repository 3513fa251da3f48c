"""What loops and branches share: tracing users' functions, checking their types, and rearranging programs."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import errors, source
from mini_jax._base.context import state
from mini_jax._base.util import cut, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.functions import Call
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, cached_on_program, subprograms
from mini_jax._core.types import ShapedArray


def share_constants(programs: Sequence[ClosedJaxpr]) -> tuple[tuple[ClosedJaxpr, ...], list[Any]]:
    """Returns programs that each take the constants of them all as first inputs, and those constants."""
    keys = [_occurrences(program.consts) for program in programs]
    constants = {key: const for own, program in zip(keys, programs) for key, const in zip(own, program.consts)}
    position = {key: i for i, key in enumerate(constants)}
    avals = tuple([const.aval for const in constants.values()])
    shared = [_taking(program, avals, tuple([position[key] for key in own])) for own, program in zip(keys, programs)]
    return tuple(shared), list(constants.values())


def _occurrences(consts: Sequence[Any]) -> list[tuple[int, int]]:
    """Returns a distinct key for each constant. One that a program holds twice needs two inputs."""
    seen: dict[int, int] = {}
    keys = []
    for identity in map(id, consts):
        seen[identity] = seen.get(identity, 0) + 1
        keys.append((identity, seen[identity]))
    return keys


@cached_on_program
def _taking(program: ClosedJaxpr, avals: tuple[ShapedArray, ...], positions: tuple[int, ...]) -> ClosedJaxpr:
    if not avals:
        return program
    own = dict(zip(positions, program.jaxpr.constvars))
    inputs = [own.get(i) or Var(aval) for i, aval in enumerate(avals)]
    return ClosedJaxpr(program.jaxpr.replace(constvars=[], invars=inputs + program.jaxpr.invars), ())


def unchanged(body: ClosedJaxpr, num_consts: int, num_carry: int) -> tuple[bool, ...]:
    """Returns which parts of its carry a loop's body hands back as they came."""
    carry = body.jaxpr.invars[num_consts : num_consts + num_carry]
    return tuple([given is returned for given, returned in zip(carry, body.jaxpr.outvars)])


@cached_on_program
def with_carry_as_constants(
    program: ClosedJaxpr, num_consts: int, fixed: tuple[bool, ...], is_body: bool
) -> ClosedJaxpr:
    """Makes constants of the `fixed` parts of a carry, which then are neither batched nor saved at each step."""
    if not any(fixed):
        return program
    consts, carry, rest = cut(program.jaxpr.invars, num_consts, len(fixed))
    outvars = program.jaxpr.outvars
    if is_body:
        outvars = omit(fixed, outvars) + outvars[len(fixed) :]
    return program.with_parts(invars=consts + pick(fixed, carry) + omit(fixed, carry) + rest, outvars=outvars)


def written_last(items: Sequence[Any], written: Sequence[bool]) -> list[Any]:
    """Moves the constants that a loop writes behind the others, where they begin its carry."""
    return [*omit(written, items), *pick(written, items), *items[len(written) :]]


def interleave(items: Sequence[Any], sizes: Sequence[int], other_sizes: Sequence[int]) -> list[Any]:
    """Given groups `a1 a2 ... b1 b2 ...` of these sizes, returns `a1 b1 a2 b2 ...`."""
    groups = cut(items, *sizes, *other_sizes)
    return [item for i in range(len(sizes)) for item in groups[i] + groups[len(sizes) + i]]


def made_at(program: ClosedJaxpr, index: int) -> str:
    """Says where a program's output was made, for a message."""
    for eqn in program.eqns:
        if program.jaxpr.outvars[index] in eqn.outvars and eqn.source_info is not None:
            return f"\n  That value was made at {source.describe(eqn.source_info)}."
    return ""


def trace_loop_body(
    call: Call,
    carry: list[Array],
    other_avals: Sequence[ShapedArray],
    carry_of: Callable[[Any], Any],
    position: int = 0,
) -> ClosedJaxpr:
    """Traces a body whose argument at `position` must come back as `carry_of(out_tree)`, with the same types.

    Values in `carry` that vary over fewer mesh axes, or are weak and of another dtype, take the types that the body
    makes of them. One that is weak and of the same dtype stays weak inside the loop, as in JAX.
    """
    carry_tree, name = call.in_tree.children()[0].children()[position], call.argument_name(position)
    advice = "\n  The body must return a carry of the same structure, shapes and dtypes that it receives."
    for _ in range(len(carry) * (1 + len(state.axes)) + 2):
        program = call.trace([*(x.aval for x in carry), *other_avals])
        if (returned := carry_of(call.out_tree)) != carry_tree:
            detail = tree.difference(carry_tree, returned, "what goes in", "what comes out", name)
            raise TypeError(f"{call.title}: {detail}.{advice}")
        promoted = list(map(_promoted, carry, program.out_avals))
        if all(new is old for new, old in zip(promoted, carry)):
            break
        carry[:] = promoted
    for i, (x, aval) in enumerate(zip(carry, program.out_avals)):
        if not x.aval.matches(aval):
            path = tree.leaf_paths(carry_tree, name)[i]
            raise TypeError(
                f"{call.title}: {path} goes in as {x.aval} but comes out as {aval}.{made_at(program, i)}{advice}"
            )
    return program


def _promoted(x: Array, out: ShapedArray) -> Array:
    x = ops.pvary(x, out.vma) if out.vma else x
    if not x.aval.weak_type or x.dtype == out.dtype or out.kind not in dtypes.ANY:
        return x
    try:
        return ops.convert(x, dtypes.join([(x.dtype, True), (out.dtype, out.weak_type)])[0])
    except errors.TypePromotionError:
        return x


def as_weak_as(avals: Sequence[ShapedArray], results: Sequence[Array]) -> list[Array]:
    """Returns the results of a loop or a choice with the weakness that its body, or its first branch, gives them."""
    return [
        x if x.aval.weak_type == aval.weak_type else ops.convert(x, aval.dtype, aval.weak_type)
        for aval, x in zip(avals, results)
    ]


@cached_on_program
def without_effects(program: ClosedJaxpr) -> ClosedJaxpr:
    """Returns a program to run a second time: its prints are dropped, and any other effect is refused."""
    if lasting := [effect for effect in program.effects if not effect.repeatable]:
        raise NotImplementedError(
            f"Reverse mode runs a while_loop's steps again, which would repeat its {lasting[0]} effect. "
            "Use scan, or move the callback out of the loop."
        )

    def quiet(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(quiet, value))
        return without_effects(value) if isinstance(value, ClosedJaxpr) else value

    def quiet_equation(eqn: JaxprEqn) -> JaxprEqn:
        return (
            eqn.replace(params={k: quiet(v) for k, v in eqn.params.items()}, effects=frozenset())
            if eqn.effects
            else eqn
        )

    if not program.effects:
        return program
    return program.with_parts(
        eqns=[quiet_equation(e) for e in program.eqns if not e.effects or any(subprograms(e.params))]
    )
