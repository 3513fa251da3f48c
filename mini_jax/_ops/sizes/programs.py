"""Finding and replacing the symbolic sizes in types, parameters and programs."""

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, Var, cached_on_program
from mini_jax._core.refs import AbstractRef
from mini_jax._core.types import ShapedArray
from mini_jax._ops.sizes.dimensions import Dimension, evaluate
from mini_jax._ops.sizes.polynomials import variables


def sizes_in(value: Any) -> Iterator[Dimension]:
    """Yields the symbolic sizes in a type, a program, or nested parameters."""
    if type(value) is Dimension:
        yield value
    elif isinstance(value, ShapedArray | AbstractRef):
        yield from [size for size in value.shape if type(size) is Dimension]
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from sizes_in(item)
    elif type(value) is ClosedJaxpr:
        yield from _sizes_in_program(value)


@cached_on_program
def _sizes_in_program(program: ClosedJaxpr) -> frozenset[Dimension]:
    jaxpr = program.jaxpr
    avals = {var.aval for var in (*jaxpr.constvars, *jaxpr.invars, *(x for eqn in jaxpr.eqns for x in eqn.outvars))}
    return frozenset(sizes_in([*avals, *[eqn.params for eqn in jaxpr.eqns]]))


_variables = functools.lru_cache(4096)(variables)


def mentions(value: Any, names: Collection[str]) -> bool:
    """Whether any size in `value` depends on one of these variables."""
    return any(not _variables(size.terms).isdisjoint(names) for size in sizes_in(value))


def substituted(value: Any, sizes: Mapping[str, Any]) -> Any:
    """Returns a type, a program or nested parameters, with each size worked out from its variables."""
    if not mentions(value, sizes):
        return value
    if type(value) is Dimension:
        return evaluate(value.terms, sizes)
    if type(value) is ShapedArray:
        return value.update(substituted(value.shape, sizes))
    if isinstance(value, dict):
        return {key: substituted(item, sizes) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return getattr(type(value), "_make", type(value))([substituted(item, sizes) for item in value])
    if type(value) is AbstractRef:
        raise NotImplementedError(f"A {value} cannot be given another size.")
    new_var = functools.cache(lambda atom: Var(substituted(atom.aval, sizes)))

    def atoms(old: list[Any]) -> list[Any]:
        return [new_var(atom) if type(atom) is Var else atom for atom in old]

    eqns = [
        eqn.replace(invars=atoms(eqn.invars), outvars=atoms(eqn.outvars), params=substituted(eqn.params, sizes))
        for eqn in value.eqns
    ]
    jaxpr = value.jaxpr
    return ClosedJaxpr(Jaxpr(jaxpr.constvars, atoms(jaxpr.invars), atoms(jaxpr.outvars), eqns), value.consts)
