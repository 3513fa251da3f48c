"""All that earlier layers ask of the debugging tools, which they reach as `hooks.debugger`."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from mini_jax._base import config
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._debug import cache_misses, leaks
from mini_jax._debug.checks import bounds, instrument, watch
from mini_jax._debug.keys import reuse


class Debugger:
    process = staticmethod(watch.process)
    judged = staticmethod(watch.judged)
    only_where = staticmethod(instrument.only_where)
    check_index = staticmethod(bounds.check_index)
    before_tracing = staticmethod(cache_misses.before_tracing)
    uses_keys = staticmethod(reuse.uses_keys)
    bind_counting_keys = staticmethod(reuse.bind_counting)
    follow_keys = staticmethod(reuse.follow)

    def is_needed(self, program: ClosedJaxpr) -> bool:
        """Whether a call of this program must go through eager evaluation, rather than straight to its executable."""
        return watch.is_needed(program) or reuse.is_needed(program)

    def at_boundary(self, fun: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Makes a user's call into the library, while leaks or bad values are looked for."""
        if config.watches_values():
            fun = functools.partial(watch.judged, fun)
        return leaks.checked_call(fun, args, kwargs) if config.check_tracer_leaks.value else fun(*args, **kwargs)

    def html_view(self, kind: str, value: Any) -> Any:
        """Returns what a notebook shows for a program, a mesh or a sharding. Only notebooks load the code for that."""
        return getattr(importlib.import_module("mini_jax._debug.html_views"), f"{kind}_view")(value)
