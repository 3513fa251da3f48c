"""The trace under which each value carries its Taylor coefficients, and its rules for loops, branches and calls."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._base.util import cut, either, fixed_point
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.tracing import Trace, Tracer
from mini_jax._staged.call import fused_p
from mini_jax._staged.checkpoint import checkpoint_p
from mini_jax._staged.control_flow.cond import cond_p
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_p
from mini_jax._staged.jit.dispatch import jit_p
from mini_jax._staged.spmd.manual import ManualRegion, shard_map_p
from mini_jax.experimental.jet._recurrences import Polynomial, propagate
from mini_jax.lax._special_series import negligible

Flags = tuple[bool, ...]


class JetTracer(Tracer):
    """A value with its Taylor coefficients."""

    __slots__ = ("terms",)

    def __init__(self, trace: Trace, terms: Polynomial) -> None:
        self.aval, self._trace, self.terms = terms[0].aval, trace, terms

    def _known(self) -> Array:
        return self.terms[0]

    def _origin(self) -> str:
        return f"It is being differentiated by {self._trace.name}; lax.stop_gradient(x) gives its plain value."


class JetTrace(Trace):
    def wrap(self, terms: Polynomial) -> Array:
        return JetTracer(self, terms) if len(terms) > 1 else terms[0]

    def unwrap(self, x: Array) -> Polynomial:
        return x.terms if type(x) is JetTracer and x._trace is self else [x]

    def process(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        operands = list(map(self.unwrap, args))
        if not (order := max(map(len, operands), default=1) - 1):
            return self.parent.process(primitive, args, params)
        with context.using(self.parent):
            if primitive in _RULES:
                results = _RULES[primitive](primitive, order, operands, **params)
            else:
                results = propagate(primitive, order, operands, params, _RULES)
        return list(map(self.wrap, results)) if primitive.multiple_results else self.wrap(results[0])


def push(fun: Callable, operands: Sequence[Polynomial], name: str = "jet") -> list[Polynomial]:
    """Returns the polynomials that a flat function makes of these."""
    with JetTrace(name) as trace:
        return list(map(trace.unwrap, fun(*map(trace.wrap, operands))))


def padded(terms: Polynomial, order: int) -> Polynomial:
    """Returns a polynomial with all its terms, even if it is a constant."""
    return terms if len(terms) > order else [*terms, *[ops.zeros(terms[0].aval)] * order]


# Programs take and return polynomials flat: each value, followed by its terms if it varies.


def _varying(operands: Sequence[Polynomial]) -> Flags:
    return tuple([len(terms) > 1 for terms in operands])


def _flat(operands: Sequence[Polynomial], varying: Flags, order: int) -> list[Array]:
    return [x for terms, flag in zip(operands, varying) for x in (padded(terms, order) if flag else terms)]


def _grouped(values: Sequence[Array], varying: Flags, order: int) -> list[Polynomial]:
    return cut(values, *[1 + order * flag for flag in varying])[:-1]


def _repeated(items: Iterable[Any], varying: Flags, order: int) -> tuple:
    return tuple([item for item, flag in zip(items, varying) for _ in range(1 + order * flag)])


def _count(varying: Flags, order: int) -> int:
    return len(varying) + order * sum(varying)


@cached_on_program
def _jet_jaxpr(program: ClosedJaxpr, varying: Flags, order: int, force: Flags = ()) -> tuple[ClosedJaxpr, Flags]:
    """Returns the program on polynomials, and which of its outputs vary. Those in `force`, a prefix, do in any case."""
    varying_out: list[bool] = []

    def flat(*args: Array) -> list[Array]:
        results = push(program, _grouped(args, varying, order))
        varying_out.extend(either(_varying(results), force + (False,) * len(results)))
        return _flat(results, tuple(varying_out), order)

    return trace_to_jaxpr(flat, _repeated(program.in_avals, varying, order)), tuple(varying_out)


def _settled(body: ClosedJaxpr, varying: Flags, num_consts: int, num_carry: int) -> tuple[Flags, Flags]:
    """Returns which of a body's inputs vary once its carry has settled, and that carry's part of them."""
    consts, carry, xs = cut(varying, num_consts, num_carry)
    # What varies does not depend on the order, and the first is the cheapest to trace.
    settled = fixed_point(lambda flags: _jet_jaxpr(body, (*consts, *flags, *xs), 1)[1][:num_carry], carry)
    return (*consts, *settled, *xs), settled


def _call(
    primitive: Primitive, order: int, operands: Sequence[Polynomial], *, jaxpr: ClosedJaxpr, **params: Any
) -> list[Polynomial]:
    program, varying_out = _jet_jaxpr(jaxpr, varying := _varying(operands), order)
    return _grouped(primitive.bind(*_flat(operands, varying, order), jaxpr=program, **params), varying_out, order)


def _scan(
    primitive: Primitive,
    order: int,
    operands: Sequence[Polynomial],
    *,
    jaxpr: ClosedJaxpr,
    num_consts: int,
    num_carry: int,
    **how: Any,
) -> list[Polynomial]:
    varying, carry = _settled(jaxpr, _varying(operands), num_consts, num_carry)
    body, varying_out = _jet_jaxpr(jaxpr, varying, order, carry)
    counts = {"num_consts": _count(varying[:num_consts], order), "num_carry": _count(carry, order)}
    return _grouped(primitive.bind(*_flat(operands, varying, order), jaxpr=body, **counts, **how), varying_out, order)


def _while(
    primitive: Primitive,
    order: int,
    operands: Sequence[Polynomial],
    *,
    cond_jaxpr: ClosedJaxpr,
    body_jaxpr: ClosedJaxpr,
    num_consts: int,
) -> list[Polynomial]:
    varying, carry = _settled(body_jaxpr, _varying(operands), num_consts, len(operands) - num_consts)
    results = primitive.bind(
        *_flat(operands, varying, order),
        cond_jaxpr=_jet_jaxpr(cond_jaxpr, varying, order)[0],
        body_jaxpr=_jet_jaxpr(body_jaxpr, varying, order, carry)[0],
        num_consts=_count(varying[:num_consts], order),
    )
    return _grouped(results, carry, order)


def _cond(
    primitive: Primitive, order: int, operands: Sequence[Polynomial], *, branches: Sequence[ClosedJaxpr], **params: Any
) -> list[Polynomial]:
    varying = _varying(operands)
    varying_out = either(*[_jet_jaxpr(branch, varying[1:], 1)[1] for branch in branches])
    programs = tuple([_jet_jaxpr(branch, varying[1:], order, varying_out)[0] for branch in branches])
    return _grouped(primitive.bind(*_flat(operands, varying, order), branches=programs, **params), varying_out, order)


def _shard_map(
    primitive: Primitive,
    order: int,
    operands: Sequence[Polynomial],
    *,
    jaxpr: ClosedJaxpr,
    in_specs: tuple,
    out_specs: tuple,
    **how: Any,
) -> list[Polynomial]:
    with ManualRegion.of(how).entered():
        program, varying_out = _jet_jaxpr(jaxpr, varying := _varying(operands), order)
    specs = {"in_specs": _repeated(in_specs, varying, order), "out_specs": _repeated(out_specs, varying_out, order)}
    results = primitive.bind(*_flat(operands, varying, order), jaxpr=program, **specs, **how)
    return _grouped(results, varying_out, order)


def _negligible(primitive: Primitive, order: int, operands: Sequence[Polynomial]) -> list[Polynomial]:
    """A special function's series goes on until every coefficient has settled."""
    return [[functools.reduce(ops.and_, map(primitive.bind, *[padded(terms, order) for terms in operands]))]]


# These find all terms at once. Repeating a program's JVP would double its size at each order.
_RULES: dict[Primitive, Callable[..., list[Polynomial]]] = {
    jit_p: _call,
    fused_p: _call,
    checkpoint_p: _call,
    scan_p: _scan,
    while_p: _while,
    cond_p: _cond,
    shard_map_p: _shard_map,
    negligible: _negligible,
}
