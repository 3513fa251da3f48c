"""Choosing what a scan stacks for its derivative, and what the derivative computes again."""

from collections.abc import Sequence

from mini_jax import _ops as ops
from mini_jax._base.util import cut, either, omit, pick
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, Var, total_bytes
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import is_static
from mini_jax._transforms.partial_eval import Halves

# Each costs less than writing its result to memory and reading it back. A comparison is not among them, since an
# operand that was computed again could round differently, and so miss a tie.
_CHEAP = {
    *(ops.add, ops.sub, ops.mul, ops.neg, ops.square, ops.integer_pow_p, ops.max, ops.min, ops.select_n_p),
    *(ops.and_, ops.or_, ops.not_, ops.convert_element_type_p),
    *(ops.broadcast_in_dim_p, ops.reshape_p, ops.squeeze_p, ops.slice_p, ops.split_p, ops.dynamic_slice_p),
}


def with_fewer_residuals(
    halves: Halves, unknown: Sequence[bool], withheld: Sequence[bool], changes: Sequence[bool], num_carry: int
) -> Halves:
    """Returns the halves of a scan's body without the residuals that follow cheaply from others, or from fewer bytes.

    `unknown` and `withheld` are those that the body was divided by. `changes` marks the known half's inputs that differ
    from step to step, and its first `num_carry` outputs are not stacked.
    """
    known, num_known = halves.known.jaxpr, halves.num_known
    residuals = known.outvars[num_known:]
    readable = omit(omit(unknown, withheld), known.invars)
    changing, free = set(pick(changes, known.invars)), {*readable, *known.outvars[num_carry:]}
    if not is_static(*[var.aval.size for eqn in known.eqns for var in (*eqn.invars, *eqn.outvars)]):
        return halves

    costs: dict[Var, int] = {}  # For a value that is computed again, the bytes that must be stacked for that.
    again = []
    for eqn in known.eqns:
        if operands := changing.intersection(eqn.invars):
            cost = sum([costs.get(var, total_bytes([var])) for var in operands - free])
            if eqn.primitive in _CHEAP and cost < min([total_bytes([var]) for var in eqn.outvars]):
                costs.update(dict.fromkeys(eqn.outvars, cost))
                again.append(eqn)
        if operands or eqn.effects:
            changing.update(eqn.outvars)
    if costs.keys().isdisjoint(residuals):
        return halves

    recover, needed = without_dead_code(halves.known.with_parts(eqns=again, outvars=residuals))
    defined = [*known.constvars, *known.invars, *[var for eqn in known.eqns for var in eqn.outvars]]
    saved = [var for var in defined if var in needed and var not in costs and var not in readable]
    recover = ClosedJaxpr(recover.jaxpr.replace(constvars=[], invars=saved + readable), ())

    def staged(*args: Array) -> list[Array]:
        stacked, inputs = cut(args, len(saved))
        return halves.staged(*recover(*stacked, *omit(either(unknown, withheld), inputs)), *inputs)

    avals = [var.aval for var in saved] + halves.staged.in_avals[len(residuals) :]
    fewer = without_dead_code(halves.known.with_parts(outvars=known.outvars[:num_known] + saved))[0]
    return Halves(fewer, trace_to_jaxpr(staged, avals), halves.unknown_outputs)
