"""What indexing does about an index that is out of bounds when no `mode` says so: it warns, or raises on request."""

import sys
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import config, errors, source
from mini_jax._core.array import Array, to_array
from mini_jax._core.types import Shape
from mini_jax._ops.index_parsing import Index
from mini_jax._staged.checks import failures
from mini_jax._staged.checks.detectors import BadIndex, Window, bad_index


def _called_by_user() -> bool:
    """Whether the module that asks for a check was entered from the user's code, or by a transformation.

    The library's own indices are either in bounds or outside on purpose.
    """
    frame: Any = sys._getframe(2)
    passed = frame.f_globals["__name__"], "mini_jax._core.tracebacks"
    while frame.f_back is not None and frame.f_globals.get("__name__") in passed:
        frame = frame.f_back
    return not source.is_ours(frame) or frame.f_globals["__name__"] == "mini_jax._core.functions"


def check_windows(shape: Shape, used: Sequence[Window]) -> None:
    """Has `IndexError` raised, now or when the program runs, if a window sticks out. Call it under `check_bounds`."""
    if _called_by_user():
        failures.report(bad_index(failures.BoundsError, shape, used))


def check_index(shape: Shape, index: Index, outcome: str) -> None:
    """Checks an index that is not known to be inside. `outcome` says what becomes of one that is not."""
    if not ((config.check_bounds.value or index.outside) and _called_by_user()):
        return
    if index.outside:
        message = BadIndex(index.outside[0], shape)(index.outside[1])
        if config.check_bounds.value:
            raise errors.located(IndexError(message))
        errors.warn_once(f"{message} {outcome} Say so with mode=, or have it raise with check_bounds.", "index")
        return
    layout, used = index.layout, []
    for axis, (start, span) in enumerate(zip(index.starts, layout.spans)):
        if (isinstance(start, Array) and span is None) or (span and not span.known and span.size):
            width = (span.size - 1) * span.step + 1 if span else 1
            starts = start if isinstance(start, Array) else ops.convert(to_array(start), ops.index_dtype(*shape))
            used.append(Window(starts, axis, width, layout.wraps))
    failures.report(bad_index(failures.BoundsError, shape, used))
