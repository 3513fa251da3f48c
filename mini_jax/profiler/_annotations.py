"""Labels for stretches of a trace."""

import functools
from collections.abc import Callable
from typing import Any

from mini_jax._base.source import function_name
from mini_jax._xla import profiling


class TraceAnnotation(profiling.Span):
    """`with TraceAnnotation(name, **details):` shows the block as one event in the trace being recorded, if any."""


class StepTraceAnnotation(TraceAnnotation):
    """Marks one step of a loop, by which TensorBoard groups its analysis. Pass the step's number as `step_num`."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        super().__init__(name, _r=1, **kwargs)  # `_r` makes the event the root of a group.


def annotate_function(func: Callable, name: str | None = None, **decorator_kwargs: Any) -> Callable:
    """Returns `func` with each call inside a `TraceAnnotation`, by default of the function's own name."""
    label = name or getattr(func, "__qualname__", None) or function_name(func)

    @functools.wraps(func)
    def annotated(*args: Any, **kwargs: Any) -> Any:
        with TraceAnnotation(label, **decorator_kwargs):
            return func(*args, **kwargs)

    return annotated
