"""Keeping mini_jax's own frames out of the tracebacks that users read."""

import functools
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, cast

from mini_jax._base import config, context, errors, source
from mini_jax._base.hooks import hooks

F = TypeVar("F", bound=Callable)
_NOTE = "mini_jax's own frames are left out. Set JAX_TRACEBACK_FILTERING=off to see them."


def _mode() -> str:
    mode = config.traceback_filtering.value
    if mode != "auto":
        return mode
    in_ipython = "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None
    return "tracebackhide" if in_ipython else "quiet_remove_frames"


def _in_library(entry: TracebackType) -> bool:
    return source.is_library[entry.tb_frame.f_code.co_filename]


def tidy(error: Exception) -> None:
    """Names the user's line in an error of ours, and filters the traceback of any error."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    theirs = [entry for entry in entries if not _in_library(entry)]
    if not hasattr(error, "_tidied") and source.is_own(entries[-1].tb_frame.f_code.co_filename):
        errors.located(error, (theirs[-1].tb_frame.f_code, theirs[-1].tb_lasti) if theirs else None)
    first_time, mode = not hasattr(error, "_tidied"), _mode()
    vars(error)["_tidied"] = True
    if mode == "tracebackhide":
        for entry in filter(_in_library, entries):
            entry.tb_frame.f_locals["__tracebackhide__"] = True
    elif mode != "off":
        if first_time and mode == "remove_frames":
            full = RuntimeError("This is the unfiltered traceback of the error below.")
            full.__cause__, full.__context__ = error.__cause__, error.__context__
            error.__cause__ = full.with_traceback(error.__traceback__)
        elif first_time:
            vars(error).setdefault("__notes__", []).append(_NOTE)
        filtered = None
        for entry in reversed(theirs):
            filtered = TracebackType(filtered, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        BaseException.with_traceback(error, filtered)


def api_boundary(fun: F) -> F:
    """Marks a function that users call. Errors that cross it are tidied, and a NaN counts only once it has."""

    @functools.wraps(fun)
    def boundary(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        saved = context.snapshot()
        try:
            if config.check_tracer_leaks.value or config.watches_values():
                return hooks.debugger.at_boundary(fun, args, kwargs)
            return fun(*args, **kwargs)
        except BaseException as error:
            context.restore(saved)
            if isinstance(error, Exception):
                tidy(error)
            raise

    return cast(F, boundary)
