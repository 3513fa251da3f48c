"""Branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.syntax import declared, names, types
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core import dtypes
from mini_jax._core.jaxpr import ClosedJaxpr, Literal
from mini_jax._staged.control_flow.cond import cond_p
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_p
from mini_jax.experimental.pallas._triton.bounds import Bounds
from mini_jax.experimental.pallas._triton.forms import Form, Symbol
from mini_jax.experimental.pallas._triton.rules import apply, rule, run, traced
from mini_jax.experimental.pallas._triton.shapes import broadcast, convert
from mini_jax.experimental.pallas._triton.writer import NeedsLoop, Value, Writer


def _listed(values: Sequence[Value]) -> str:
    return f" {names(values)} : {types(values)}" if values else ""


def _starting(variables: Sequence[Value], values: Sequence[Value]) -> str:
    return ", ".join([f"{variable.name} = {value.name}" for variable, value in zip(variables, values)])


def _only_if(w: Writer, surely: Any, possibly: Any) -> None:
    w.reach = Bounds(w.reach.low * surely, w.reach.high * possibly)


@rule(cond_p)
def _cond(w: Writer, _: Any, out: Any, index: Value, *operands: Any, branches: Any, platforms: Any = None) -> Any:
    def choose(first: int) -> list[Value]:
        if first == len(branches) - 1:
            return run(w, branches[first], operands)
        chosen = apply(w, ops.eq, index, first)
        if (known := chosen.bounds.constant) is not None:
            return run(w, branches[first], operands) if known else choose(first + 1)
        results = w.results(f"scf.if {chosen.name} -> ({types(list(map(w.fresh, out)))}) {{", out)
        with w.region("} else {"):
            _only_if(w, *chosen.bounds)
            w.line(f"scf.yield{_listed(run(w, branches[first], operands))}")
        with w.region():
            _only_if(w, 1 - chosen.bounds.high, 1 - chosen.bounds.low)
            w.line(f"scf.yield{_listed(choose(first + 1))}")
        return results

    return choose(0) if platforms is None else NotImplemented


def _increments(body: ClosedJaxpr, num_consts: int, num_carry: int) -> list[int | None]:
    """Returns what a loop's body adds to each carry: 0 if it is passed on, a constant, or else None."""
    producers = {eqn.outvars[0]: eqn for eqn in body.eqns if eqn.primitive is ops.add}
    found: list[int | None] = []
    for old, new in zip(body.jaxpr.invars[num_consts:][:num_carry], body.jaxpr.outvars):
        first, second = producers[new].invars if new in producers else [None] * 2
        if first is old and type(second) is Literal and old.aval.kind == "i":
            found.append(int(second.val))
        else:
            found.append(0 if new is old else None)
    return found


def _counted(
    w: Writer, start: Value, stop: Value, carry: Sequence[Value], increments: Sequence[int | None], step: Callable
) -> list[Value]:
    """Writes `for i in range(start, stop): carry = step(i, carry)`. Triton overlaps the loads of such a loop's steps.

    A carry with a known increment is computed from `i`, so that its bounds are known.
    """
    derived = [x is not None for x in increments]

    def whole_carry(i: Value, others: Sequence[Value]) -> list[Value]:
        values = []
        for x, increment in pick(derived, zip(carry, increments)):
            if increment == 1 and x.name == start.name:
                x = i
            elif increment:
                x = apply(w, ops.add, x, apply(w, ops.mul, convert(w, apply(w, ops.sub, i, start), x.dtype), increment))
            values.append(x)
        return merge(derived, others, values)

    first, one = omit(derived, carry), w.constant(1, start.dtype)
    i = w.fresh(start).replace(bounds=Bounds(start.bounds.low, np.maximum(start.bounds.low, stop.bounds.high - 1)))
    if (count := apply(w, ops.sub, stop, start).bounds.constant or 0) > 1:
        i = i.replace(forms=(Form({Symbol(i.name, (), count): 1}),))
    variables = list(map(w.fresh, first))
    carried = f" iter_args({_starting(variables, first)}) -> ({types(first)})" if first else ""
    results = w.results(f"scf.for {i.name} = {start.name} to {stop.name} step {one.name}{carried} : {i.type} {{", first)
    with w.region():
        w.loops += (w.now(),)
        _only_if(w, start.bounds.high < stop.bounds.low, start.bounds.low < stop.bounds.high)
        w.line(f"scf.yield{_listed(omit(derived, step(i, whole_carry(i, variables))))}")
    return whole_carry(apply(w, ops.max, start, stop), results)


@rule(scan_p)
def _scan(
    w: Writer, _: Any, out: Any, *operands: Any, jaxpr: ClosedJaxpr, num_consts: int, num_carry: int, **how: Any
) -> list[Value]:
    (consts, carry, xs), length = cut(operands, num_consts, num_carry), how["length"]
    if any(type(x) is not Value for x in xs) or type(length) is not int or how.get("progress") is not None:
        raise NeedsLoop("It has a scan over a ref, of a symbolic length, or with a progress bar.")

    def step(i: Value, state: Sequence[Value]) -> list[Value]:
        row = apply(w, ops.sub, length - 1, i) if how["reverse"] else i
        rows = [traced(w, ops.take_row, x, row) for x in xs]
        new, ys = cut(run(w, jaxpr, [*consts, *state[:num_carry], *rows]), num_carry)
        return new + [traced(w, ops.put_row, stack, row, y) for stack, y in zip(state[num_carry:], ys)]

    stacks = [broadcast(w, w.constant(0, aval.dtype), aval.shape) for aval in out[num_carry:]]
    increments = _increments(jaxpr, num_consts, num_carry) + [None] * len(stacks)
    return _counted(w, w.constant(0, dtypes.int32), w.constant(length, dtypes.int32), carry + stacks, increments, step)


def _range(test: ClosedJaxpr, operands: Sequence[Any], increments: Sequence[int | None]) -> list[Value] | None:
    """Returns the start and the stop of a loop that counts up by one to a fixed limit."""
    if len(test.eqns) != 1 or (eqn := test.eqns[0]).primitive is not ops.lt or eqn.outvars != test.jaxpr.outvars:
        return None
    known = dict(zip(test.jaxpr.invars, zip(operands, increments)))
    (start, rise), (stop, drift) = (known.get(atom, (None, None)) for atom in eqn.invars)
    return [start, stop] if (rise, drift) == (1, 0) and start.dtype.itemsize >= 4 else None


@rule(while_p)
def _while(
    w: Writer, _: Any, out: Any, *operands: Any, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int
) -> list[Value]:
    consts, carry = cut(operands, num_consts)
    increments = _increments(body_jaxpr, num_consts, len(carry))
    if limits := _range(cond_jaxpr, operands, [0] * num_consts + increments):
        return _counted(w, limits[0], limits[1], carry, increments, lambda i, state: run(w, body_jaxpr, consts + state))
    before, after = ([w.fresh(x) for x in carry] for _ in range(2))
    results = w.results(f"scf.while ({_starting(before, carry)}) : ({types(carry)}) -> ({types(carry)}) {{", carry)
    loops = (*w.loops, w.now())
    with w.region("} do {"):
        w.loops = loops
        w.line(f"scf.condition({run(w, cond_jaxpr, consts + before)[0].name}){_listed(before)}")
    with w.region():
        w.loops = loops
        _only_if(w, 0, 1)
        w.line(f"^bb0({declared(after)}):")
        w.line(f"scf.yield{_listed(run(w, body_jaxpr, consts + after))}")
    return results
