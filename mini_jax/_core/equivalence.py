"""Recognising a program that has been traced before, so that what was compiled for it serves again."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mini_jax._core import context
from mini_jax._core.array import ArrayImpl
from mini_jax._core.context import state
from mini_jax._core.functions import trace_cache
from mini_jax._core.jaxpr import ClosedJaxpr, Literal, derived


def _of_value(value: Any, only_run: bool) -> Any:
    if isinstance(value, ClosedJaxpr):
        return _fingerprint(value, only_run)
    if type(value) is tuple:
        return tuple([_of_value(item, only_run) for item in value])
    if type(value) is ArrayImpl and value.aval.small and not value.committed:
        return value.aval, value._stored().tobytes()
    try:
        hash(value)
    except TypeError:
        return id(value)  # The program keeps it alive.
    return type(value), repr(value) if isinstance(value, float | complex) else value


@derived
def _fingerprint(program: ClosedJaxpr, only_run: bool) -> Hashable:
    """Returns a value that is equal for two programs only if one can stand for the other."""
    jaxpr = program.jaxpr
    defined = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: i for i, var in enumerate(defined)}

    def atoms(items: list[Any]) -> tuple:
        return tuple([(x.aval, x.val.tobytes()) if type(x) is Literal else numbers[x] for x in items])

    def param(name: str, value: Any) -> Hashable:
        if name == "rule":  # It matters only to transformations, and may say what it is the same as.
            value = None if only_run else getattr(value, "identity", None) or value
        return name, _of_value(value, only_run)

    eqns = tuple(
        [(eqn.primitive, atoms(eqn.invars), *map(param, eqn.params, eqn.params.values())) for eqn in jaxpr.eqns]
    )
    return tuple([var.aval for var in defined]), _of_value(tuple(program.consts), only_run), eqns, atoms(jaxpr.outvars)


def reused(fun: Callable, program: ClosedJaxpr, held: Sequence[Any]) -> ClosedJaxpr:
    """Returns the last program of these types that came from `fun` if it is the same as this one, or else this one.

    `held` is what `fun` closed over. A program's custom rules would keep any tracers among that alive.
    """
    if state.trace.stages or not all(type(x) is ArrayImpl for x in held):
        return program
    cache, only_run = trace_cache(fun, "reused"), state.trace is state.eager
    last = cache.get(key := (only_run, context.cache_key(), *program.in_avals))
    if last is not None and _fingerprint(last, only_run) == _fingerprint(program, only_run):
        return last
    return cache.store(key, program)
