"""Telling when two equations or two programs do the same, whatever their variables are."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from mini_jax._core.array import ArrayImpl
from mini_jax._core.jaxpr import ClosedJaxpr, Literal, cached_on_program


def operands_key(atoms: Sequence[Any]) -> tuple:
    """Returns the variables as they are, and the literals by value."""
    return tuple([(x.aval, x.val.tobytes()) if type(x) is Literal else x for x in atoms])


def params_key(params: Mapping[str, Any], only_run: bool = True) -> tuple:
    """Returns a value that is equal for equal parameters. If they are `only_run`, custom rules do not count."""
    if "rule" in params:  # A rule may say what it is the same as.
        params = {**params, "rule": None if only_run else getattr(params["rule"], "identity", None) or params["rule"]}
    return tuple([(name, _of_value(value, only_run)) for name, value in params.items()])


def _of_value(value: Any, only_run: bool) -> Any:
    if isinstance(value, ClosedJaxpr):
        return program_key(value, only_run)
    if type(value) is tuple:
        return tuple([_of_value(item, only_run) for item in value])
    if type(value) is ArrayImpl and value.aval.small and not value.committed:
        return value.aval, value._stored().tobytes()
    try:
        hash(value)
    except TypeError:
        return id(value)  # The program keeps it alive.
    return type(value), repr(value) if isinstance(value, float | complex) else value


@cached_on_program
def program_key(program: ClosedJaxpr, only_run: bool) -> Hashable:
    """Returns a value that is equal for two programs only if one can stand for the other."""
    jaxpr = program.jaxpr
    defined = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: i for i, var in enumerate(defined)}

    def atoms(items: list[Any]) -> tuple:
        return operands_key([numbers.get(x, x) for x in items])

    eqns = tuple([(eqn.primitive, atoms(eqn.invars), params_key(eqn.params, only_run)) for eqn in jaxpr.eqns])
    return tuple([var.aval for var in defined]), _of_value(tuple(program.consts), only_run), eqns, atoms(jaxpr.outvars)
