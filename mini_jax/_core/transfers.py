"""The transfer guard, which logs or refuses copies between the host and devices."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mini_jax._base import config, errors, source
from mini_jax._base.context import state
from mini_jax._xla import JaxRuntimeError

F = TypeVar("F", bound=Callable)


class _Request(threading.local):
    explicit = False


_request = _Request()


def explicit(fun: F) -> F:
    """Marks a function whose transfers are what its caller asks for."""

    @functools.wraps(fun)
    def asking(*args: Any, **kwargs: Any) -> Any:
        outer, _request.explicit = _request.explicit, True
        try:
            return fun(*args, **kwargs)
        finally:
            _request.explicit = outer

    return cast(F, asking)


def level(direction: str) -> str:
    """Returns the setting for a direction such as "host_to_device"."""
    return config.transfer_guards[direction].value or "allow"


def check(direction: str, aval: Any) -> None:
    """Logs or refuses a transfer, if the settings ask for that. What a trace reads becomes part of its program."""
    action, _, also_explicit = (setting := level(direction)).partition("_")
    if action == "allow" or (_request.explicit and not also_explicit) or state.trace.stages:
        return
    what = f"{'An explicit' if _request.explicit else 'An implicit'} {direction.replace('_', '-')} transfer of {aval}"
    if action == "log":
        errors.log(f"{what}.")
        return
    way_out = f" Ask for it with {'device_get' if direction == 'device_to_host' else 'device_put'}."
    message = f"{what} was refused, as the transfer guard is {setting!r}.{way_out * (not also_explicit)}"
    error = JaxRuntimeError(f"{message}\n  At {(line := source.describe(source.current()))}.")
    vars(error)["_user_line"] = line  # jaxlib's error keeps its first text, so `located` could not add it.
    raise error
