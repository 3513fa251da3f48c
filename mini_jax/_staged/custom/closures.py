"""Finding the tracers that a custom rule reaches by any route other than its arguments, by tracing it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mini_jax._base.context import state
from mini_jax._core.array import Array
from mini_jax._core.staging import StagingTrace
from mini_jax._core.tracing import Trace, Tracer
from mini_jax._transforms.batching import BatchTrace
from mini_jax._transforms.jvp import JVPTrace


class _Search(StagingTrace):
    """Records a program only to see which values from outside it reads."""

    def is_out_of_reach(self, x: Tracer) -> bool:
        return False


def _traces() -> Iterator[Trace]:
    trace = state.trace
    while trace is not None:
        yield trace
        trace = trace.parent


def is_searching() -> bool:
    """Whether a search is running. It starts no other, since a rule may call its own function."""
    return any(type(trace) is _Search for trace in _traces())


def must_search_first() -> bool:
    """Whether a rule may run when it is too late to get at what it closes over: once staged, or outside its `vmap`.

    Otherwise the rule runs on values, once, and a search is made only if it meets a tracer that is out of reach.
    """
    if state.trace.stages:
        return not is_searching()
    kinds = [type(trace) for trace in _traces()]
    return BatchTrace in kinds and JVPTrace in kinds[kinds.index(BatchTrace) :]


def tracers_read_by(fun: Callable[[Any], Sequence[Any]]) -> list[Tracer]:
    """Returns the tracers from outside that `fun(trace)` uses or returns, where it makes its inputs from `trace`."""
    with _Search("a custom derivative rule") as trace:
        try:
            trace.finish([x for x in fun(trace) if isinstance(x, Array)])
        except Exception:  # The rule may never be needed, or need values. If it is at fault, running it will say so.
            pass
    return [x for x in trace.consts.values() if isinstance(x, Tracer)]
