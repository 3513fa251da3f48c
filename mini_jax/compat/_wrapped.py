"""JAX's wrapper for the functions that its interpreters take."""

import functools
from collections.abc import Callable
from typing import Any


class WrappedFun:
    """A function, called as `call_wrapped`, and its name for errors."""

    def __init__(self, f: Callable, debug_info: str | None) -> None:
        self.call_wrapped, self.debug_info = f, debug_info


def wrap_init(f: Callable, params: dict[str, Any] | None = None, *, debug_info: str | None = None) -> WrappedFun:
    """Wraps `f`, with `params` as fixed keyword arguments."""
    return WrappedFun(functools.partial(f, **params) if params else f, debug_info)
