"""Finding tracers that outlive their transformation, when `jax_check_tracer_leaks` is on."""

import gc
from collections.abc import Callable
from types import MethodType
from typing import Any

from mini_jax._base import config, errors
from mini_jax._base.context import state
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.tracing import Trace, Tracer


def _library_objects(roots: list[Any]) -> set[int]:
    """Returns the ids of what mini_jax's own objects among `roots` hold, directly or in containers."""
    seen: set[int] = set()
    pending = list(roots)
    while pending:
        for item in gc.get_referents(pending.pop()):
            if id(item) not in seen and (
                isinstance(item, list | tuple | dict | MethodType | Tracer)
                or type(item).__module__.startswith("mini_jax.")
            ):
                seen.add(id(item))
                pending.append(item)
    return seen


def checked_call(fun: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Calls a transformed function, and raises if a tracer from a trace that it ran is still held by the user."""
    outer, state.ended = state.ended, []
    try:
        result = fun(*args, **kwargs)
        ended = set(state.ended)
    finally:
        state.ended = outer
    gc.collect()
    suspects = [x for x in gc.get_referrers(*ended) if isinstance(x, Tracer) and x._trace in ended] if ended else []
    if suspects:
        # Programs rightly keep the tracers that their custom rules have closed over.
        # `isinstance` would ask each object in the process for its class, and some proxies raise.
        ours = _library_objects([x for x in gc.get_objects() if issubclass(type(x), ClosedJaxpr | Trace)])
        for tracer in suspects:
            if id(tracer) not in ours:
                lines = [
                    f"A traced {tracer.aval} is still referred to after {tracer._trace.name} has ended.",
                    tracer._made_at(),
                ]
                raise errors.UnexpectedTracerError(" ".join([*lines, "Return it instead of storing it."]))
    return result


def checking_leaks() -> Any:
    """A context manager within which a tracer that outlives its transformation is reported at once. It is slow."""
    return config.check_tracer_leaks(True)
