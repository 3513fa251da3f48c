"""Recognising a program that has been traced before, so that what was compiled for it serves again."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mini_jax._base import context
from mini_jax._base.context import state
from mini_jax._core.array import ArrayImpl
from mini_jax._core.functions import trace_cache
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.structure import program_key


def reused(fun: Callable, program: ClosedJaxpr, held: Sequence[Any], piece: Hashable = None) -> ClosedJaxpr:
    """Returns the last program of these types that came from `fun` if it is the same as this one, or else this one.

    `held` is what `fun` closed over. A program's custom rules would keep any tracers among that alive.
    `piece` tells apart several programs that come from one call.
    """
    if state.trace.stages or not all(type(x) is ArrayImpl for x in held):
        return program
    cache, only_run = trace_cache(fun, "reused"), state.trace is state.eager
    last = cache.get(key := (only_run, piece, context.cache_key(), *program.in_avals))
    if last is not None and program_key(last, only_run) == program_key(program, only_run):
        return last
    return cache.store(key, program)
