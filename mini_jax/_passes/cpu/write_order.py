"""Ordering a loop's reads of a buffer before the write that replaces it.

XLA fuses a read into whatever uses it, which may run after the write, and then copies the whole buffer at each step to
keep the old contents. So each write is delayed as far as it can be, and its buffer passes through one fence together
with all that was computed from it and is still needed.
"""

import collections
import heapq
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, cached_on_program, map_subprograms
from mini_jax._core.structure import operands_key
from mini_jax._core.types import ShapedArray, is_static, reaches
from mini_jax._ops.families import Elementwise
from mini_jax._passes.uses import makers
from mini_jax._staged.call import Staged
from mini_jax._staged.control_flow.cond import cond_p
from mini_jax._staged.control_flow.while_loop import while_p

SMALLEST_BUFFER = 256  # Elements. Copying fewer costs about what a fence does.
_LARGEST_SHARE = 1 / 2  # Of a buffer, for a window. A larger one is done as fast in a pass over the whole.


def is_small_window(window: ShapedArray, buffer: ShapedArray) -> bool:
    return (
        reaches(buffer.size, SMALLEST_BUFFER) and is_static(window.size) and window.size <= _LARGEST_SHARE * buffer.size
    )


def _overwritten(eqn: JaxprEqn) -> list[Var]:
    """Returns the large operands whose memory an equation may use for its results."""
    if eqn.primitive is ops.dynamic_update_slice_p:
        operands = eqn.invars[: is_small_window(eqn.invars[1].aval, eqn.invars[0].aval)]
    elif eqn.primitive is ops.stablehlo_p("scatter"):
        operands = eqn.invars[:1]
    elif eqn.primitive is while_p:
        operands = eqn.invars[eqn.params["num_consts"] :]
    elif eqn.primitive is cond_p:
        operands = [atom for atom in eqn.invars if any([atom.aval.matches(var.aval) for var in eqn.outvars])]
    else:
        return []
    return [atom for atom in operands if reaches(atom.aval.size, SMALLEST_BUFFER)]


def _delayed(eqns: list[JaxprEqn], writes: dict[JaxprEqn, list[Var]]) -> list[JaxprEqn]:
    """Returns the equations in an order in which a write comes only when nothing else can. Effects keep theirs."""
    made: dict[Any, int] = {}  # The position of each value's equation, and under None that of the last effect.
    followers, waiting = collections.defaultdict(list), []
    for i, eqn in enumerate(eqns):
        effect = [None] * bool(eqn.effects)
        earlier = {made[atom] for atom in [*eqn.invars, *effect] if atom in made}
        for j in earlier:
            followers[j].append(i)
        waiting.append(len(earlier))
        made.update(dict.fromkeys([*eqn.outvars, *effect], i))
    ready, order = sorted([(eqn in writes, i) for i, eqn in enumerate(eqns) if not waiting[i]]), []
    while ready:
        order.append(eqns[i := heapq.heappop(ready)[1]])
        for j in followers[i]:
            waiting[j] -= 1
            if not waiting[j]:
                heapq.heappush(ready, (eqns[j] in writes, j))
    return order


def _combined_with(write: JaxprEqn, made: dict[Any, JaxprEqn]) -> Any:
    """Returns what a write combines a window's old contents with, if that is all it does. XLA does that in place."""
    if write.primitive is not ops.dynamic_update_slice_p or (new := made.get(write.invars[1])) is None:
        return None
    if not isinstance(new.primitive, Elementwise) or len(new.invars) != 2 or (old := made.get(new.invars[0])) is None:
        return None
    is_window = old.primitive is ops.dynamic_slice_p and old.outvars[0].aval.matches(new.outvars[0].aval)
    is_same = operands_key(old.invars) == operands_key([write.invars[0], *write.invars[2:]])
    return new.invars[1] if is_window and is_same else None


def _with_fences(program: ClosedJaxpr) -> ClosedJaxpr:
    writes = {eqn: buffers for eqn in program.eqns if (buffers := _overwritten(eqn))}
    written = {var for buffers in writes.values() for var in buffers}
    # XLA fills a new array for each write.
    written -= {eqn.outvars[0] for eqn in program.eqns if eqn.primitive is ops.broadcast_in_dim_p}
    if not written:
        return program
    eqns = _delayed(program.eqns, writes)
    last_use = {atom: i for i, eqn in enumerate(eqns) for atom in eqn.invars}
    last_use.update(dict.fromkeys(program.jaxpr.outvars, len(eqns)))
    origins: dict[Var, set[Var]] = {}  # The buffers that each value was computed from.
    live: dict[Var, None] = {}  # Those of these values that are still needed.
    made = makers(program)
    renamed: dict[Any, Any] = {}
    result = []
    for i, eqn in enumerate(eqns):
        buffers = [var for var in writes.get(eqn, ()) if var in written and last_use[var] == i]
        reads = [var for var in live if not origins[var].isdisjoint(buffers)] if buffers else []
        if reads == eqn.invars[1:2] and (other := _combined_with(eqn, made)) is not None and last_use[reads[0]] == i:
            reads = reads if eqn.invars[0] in origins.get(other, ()) else []
        if reads:
            values = list(dict.fromkeys(buffers + reads))
            fenced = [Var(var.aval) for var in values]
            result.append(JaxprEqn(ops.joint_fence_p, [renamed.get(var, var) for var in values], fenced, {}))
            renamed.update(zip(values, fenced))
        result.append(eqn.replace(invars=[renamed.get(atom, atom) for atom in eqn.invars]))
        if own := written.intersection(eqn.invars).union(*[origins.get(atom, ()) for atom in eqn.invars]):
            origins.update(dict.fromkeys(eqn.outvars, own))
            live.update({var: None for var in eqn.outvars if var in last_use})
        for atom in eqn.invars:
            if last_use[atom] == i:
                live.pop(atom, None)
    if not renamed:
        return program
    return program.with_parts(eqns=result, outvars=[renamed.get(atom, atom) for atom in program.jaxpr.outvars])


@cached_on_program
def with_reads_before_writes(program: ClosedJaxpr, is_in_loop: bool = False) -> ClosedJaxpr:
    def visit(eqn: JaxprEqn) -> JaxprEqn:
        repeats = is_in_loop or eqn.primitive is while_p
        params = map_subprograms(lambda inner: with_reads_before_writes(inner, repeats), eqn.params)
        return eqn if params is eqn.params else eqn.replace(params=params)

    eqns = [visit(eqn) if isinstance(eqn.primitive, Staged) else eqn for eqn in program.eqns]
    program = program if eqns == program.eqns else program.with_parts(eqns=eqns)
    return _with_fences(without_dead_code(program)[0]) if is_in_loop else program
