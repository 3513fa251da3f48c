"""How primitives that hold programs take refs: as values in and new values out, so their other rules see none."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax._backend.sites import Site
from mini_jax._core.array import Array
from mini_jax._core.context import state
from mini_jax._core.jaxpr import ClosedJaxpr, derived, subprograms
from mini_jax._core.primitive import Primitive
from mini_jax._core.refs import AbstractRef, has_refs, is_ref
from mini_jax._core.staging import lift_tracers, trace_to_jaxpr
from mini_jax._core.util import cut, either, merge, omit, pick
from mini_jax._ops.ref_access import hold, route
from mini_jax._staged.bodies import share_constants
from mini_jax._transforms.discharge import Flags, discharge, values_of, write_back


def involves_refs(args: Sequence[Any], params: dict[str, Any]) -> bool:
    """A program has refs among its constants only if a backward rule closed over them."""
    return has_refs(args) or any(has_refs(program.consts) for program in subprograms(params))


class InPlace(NamedTuple):
    """A program that uses refs, as it is compiled."""

    pure: ClosedJaxpr  # The values of `held` and of the arguments -> those of the written refs, and the results.
    held: list[Any]  # The refs that it closes over.
    written: Flags

    @classmethod
    def of(cls, program: ClosedJaxpr) -> "InPlace | None":
        if not has_refs(program.consts) and not any(type(aval) is AbstractRef for aval in program.in_avals):
            return None
        program, held = lift_tracers(program)
        pure, written = discharge(program)
        return cls(pure, held, written)


def staying(site: Site, written: Flags) -> Site:
    """Returns a discharged program's site, at which each written ref comes back as it lay."""
    return site._replace(outputs=(*pick(written, site.inputs), *site.outputs[sum(written) :])) if site.mesh else site


def run_in_place(run: Callable[[list[Array]], Sequence[Array]], args: Sequence[Any], written: Flags) -> list[Array]:
    """Runs an executable on the refs' own buffers. It takes over those that are written, and gives them back first."""
    if any(is_ref(x) and route(x)[0] is not None for x in args):
        raise TypeError("Machine code cannot take a ref that is being traced; transform the jitted function instead.")
    new, outputs = cut(run([x._value if is_ref(x) else x for x in args]), sum(written))
    for ref, value in zip(pick(written, args), new):
        hold(ref, value)
    return outputs


def _call(primitive: Any, args: Sequence[Any], *, jaxpr: ClosedJaxpr, **params: Any) -> list[Array]:
    jaxpr, held = lift_tracers(jaxpr)
    (pure, written), args = discharge(jaxpr), [*held, *args]
    if primitive.name == "jit" and state.trace is state.eager:
        return run_in_place(lambda xs: primitive.bind(*xs, jaxpr=pure, in_place=written, **params), args, written)
    return write_back(pick(written, args), primitive.bind(*values_of(args), jaxpr=pure, **params))


def _cond(primitive: Any, args: Sequence[Any], *, branches: tuple[ClosedJaxpr, ...], **params: Any) -> list[Array]:
    branches, held = share_constants(branches)
    index, args = args[0], [*held, *args[1:]]
    written = either(*[discharge(branch)[1] for branch in branches])
    pure = tuple(discharge(branch, written)[0] for branch in branches)
    return write_back(pick(written, args), primitive.bind(index, *values_of(args), branches=pure, **params))


def _written_last(items: Sequence[Any], written: Flags) -> list[Any]:
    """Moves the constants that a loop writes behind the others, where they begin its carry."""
    return [*omit(written, items), *pick(written, items), *items[len(written) :]]


@derived
def _scan_body(body: ClosedJaxpr, num_consts: int, num_carry: int) -> tuple[ClosedJaxpr, Flags]:
    pure, written = discharge(body)
    consts = written[:num_consts]
    new_consts, new_xs, carry, ys = cut(pure.jaxpr.outvars, sum(consts), sum(written[num_consts:]), num_carry)
    invars = _written_last(pure.jaxpr.invars, consts)
    return pure.with_parts(invars=invars, outvars=new_consts + carry + new_xs + ys), written


def _scan(
    primitive: Any, args: Sequence[Any], *, jaxpr: ClosedJaxpr, num_consts: int, num_carry: int, **params: Any
) -> list[Array]:
    jaxpr, held = lift_tracers(jaxpr)
    args, num_consts = [*held, *args], num_consts + len(held)
    body, written = _scan_body(jaxpr, num_consts, num_carry)
    moved = sum(written[:num_consts])
    operands = _written_last(values_of(args), written[:num_consts])
    results = primitive.bind(
        *operands, jaxpr=body, num_consts=num_consts - moved, num_carry=num_carry + moved, **params
    )
    new_consts, carry, new_xs, ys = cut(results, moved, num_carry, sum(written) - moved)
    return write_back(pick(written, args), new_consts + new_xs + carry + ys)


@derived
def _while_programs(body: ClosedJaxpr, cond: ClosedJaxpr, num_consts: int) -> tuple[Any, ClosedJaxpr, Any, Flags]:
    """Returns the loop's test and body; a program to run first, if the test writes; and the written constants."""
    written = either(discharge(body)[1], discharge(cond)[1])
    step, consts = discharge(body, written)[0], written[:num_consts]
    if not any(discharge(cond)[1]):
        test, step = (p.with_parts(invars=_written_last(p.jaxpr.invars, consts)) for p in (discharge(cond)[0], step))
        return test, step, None, consts
    # The test's writes must be kept, so it runs after each step, and its answer is the last of the carry.
    first, fixed = discharge(cond, written)[0], consts.count(False)

    def step_and_test(*args: Array) -> list[Array]:
        unwritten, changing, carry = cut(args[:-1], fixed, sum(consts))
        changing, carry = cut(step(*merge(consts, unwritten, changing), *carry), sum(consts))
        *changing, going = first(*merge(consts, unwritten, changing), *carry)
        return [*changing, *carry, going]

    avals = [*_written_last(step.in_avals, consts), first.out_avals[-1]]
    return trace_to_jaxpr(lambda *xs: xs[-1:], avals), trace_to_jaxpr(step_and_test, avals), first, consts


def _while(
    primitive: Any, args: Sequence[Any], *, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int
) -> list[Array]:
    cond, body, first, written = _while_programs(body_jaxpr, cond_jaxpr, num_consts)
    operands = _written_last(values := values_of(args), written)
    fixed = written.count(False)
    if first is not None:
        *changing, going = first(*values)
        operands = [*operands[:fixed], *changing, *operands[num_consts:], going]
    results = primitive.bind(*operands, cond_jaxpr=cond, body_jaxpr=body, num_consts=fixed)
    return write_back(pick(written, args), results[: len(args) - fixed])


def refuse_late_rule(*args: Any) -> Any:
    raise NotImplementedError(
        "Inside jit or a loop, a function with a custom derivative cannot be differentiated if it or its forward rule "
        "uses a ref from outside. Pass it ref[...] instead, or apply jit outside the differentiation."
    )


def _custom_call(primitive: Any, args: Sequence[Any], *, call_jaxpr: ClosedJaxpr, rule: Any, name: str) -> list[Array]:
    pure, written = discharge(call_jaxpr)
    results = primitive.bind(*values_of(args), call_jaxpr=pure, rule=refuse_late_rule, name=name)
    return write_back(pick(written, args), results)


_RULES: dict[str, Callable] = {
    **dict.fromkeys(["jit", "fused", "checkpoint"], _call),
    **dict.fromkeys(["custom_jvp_call", "custom_vjp_call"], _custom_call),
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}


def bind_with_refs(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> list[Array]:
    if primitive.name not in _RULES:
        raise NotImplementedError(f"The function given to {primitive} cannot use a ref from outside; read it first.")
    return _RULES[primitive.name](primitive, args, **params)
