"""Which equations make and use each value of a program."""

import collections
from typing import Any

from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, cached_on_program


def makers(program: ClosedJaxpr) -> dict[Any, JaxprEqn]:
    return {var: eqn for eqn in program.eqns for var in eqn.outvars}


@cached_on_program
def users(program: ClosedJaxpr) -> dict[Any, list[Any]]:
    """Returns, for each value, the equation of each use as an operand, and None for each use as an output."""
    found: dict[Any, list[Any]] = collections.defaultdict(list)
    for eqn in program.eqns:
        for atom in eqn.invars:
            found[atom].append(eqn)
    for atom in program.jaxpr.outvars:
        found[atom].append(None)
    return found
