"""Dead-code removal."""

from collections.abc import Sequence

from mini_jax._base.util import pick
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, cached_on_program


def without_dead_code(program: ClosedJaxpr, used_outputs: Sequence[bool] | None = None) -> tuple[ClosedJaxpr, set]:
    """Returns the program, with all its inputs, that computes only the used outputs; and the atoms it reads."""
    jaxpr = program.jaxpr
    outvars = jaxpr.outvars if used_outputs is None else pick(used_outputs, jaxpr.outvars)
    live, eqns, changed = set(outvars), [], len(outvars) < len(jaxpr.outvars)
    for eqn in reversed(jaxpr.eqns):
        if not eqn.effects and live.isdisjoint(eqn.outvars):
            changed = True
            continue
        if eqn.primitive.dce is not None:
            pruned = eqn.primitive.dce(eqn, tuple([var in live for var in eqn.outvars]))
            changed, eqn = changed or pruned is not eqn, pruned
        live.update(eqn.invars)
        eqns.append(eqn)
    kept = [var in live for var in jaxpr.constvars]
    if not changed and all(kept):
        return program, live
    return ClosedJaxpr(
        Jaxpr(pick(kept, jaxpr.constvars), jaxpr.invars, outvars, eqns[::-1]), pick(kept, program.consts)
    ), live


@cached_on_program
def dce_jaxpr(
    program: ClosedJaxpr, used_outputs: tuple[bool, ...] | None = None, keep_inputs: tuple[bool, ...] | None = None
) -> tuple[ClosedJaxpr, tuple[bool, ...]]:
    """Returns the program for the used outputs, and which inputs it still takes. `keep_inputs` stay in any case."""
    pruned, live = without_dead_code(program, used_outputs)
    invars = program.jaxpr.invars
    used = tuple([var in live or (keep_inputs is not None and keep_inputs[i]) for i, var in enumerate(invars)])
    return (pruned if all(used) else pruned.with_parts(invars=pick(used, invars))), used
