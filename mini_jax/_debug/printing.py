"""`debug.callback`, `debug.print` and `debug.log`."""

import functools
import logging
import string
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax._base import source
from mini_jax._core.array import Array
from mini_jax._staged.callbacks import debug_callback


def callback(
    callback: Callable | None = None, *args: Any, ordered: bool = False, partitioned: bool = False, **kwargs: Any
) -> Any:
    """Calls a Python function with the values of the arguments, whenever the program gets here.

    Under `vmap` it is called for each element. Calls keep program order only if `ordered`; `effects_barrier` waits
    for them. It gets whole arrays, or blocks inside `shard_map`. If `partitioned`, each device of a jitted function
    calls it with its own shards. Without a function, it returns one that takes the rest.
    """
    if callback is None:
        return lambda function, /, *args, **kwargs: debug_callback(function, args, kwargs, ordered, partitioned)
    return debug_callback(callback, args, kwargs, ordered, partitioned)


class _UsesEveryArgument(string.Formatter):
    """Checks a format against its arguments while tracing, when a mistake can still point at its line."""

    def format_field(self, value: Any, format_spec: str) -> str:
        return "" if isinstance(value, Array) else super().format_field(value, format_spec)

    def check_unused_args(self, used_args: Any, args: Any, kwargs: Any) -> None:
        if unused := [key for key in (*range(len(args)), *kwargs) if key not in used_args]:
            raise ValueError(
                f"debug.print: the format never uses the arguments {unused}. Write '{{}}' for each, "
                "in a plain string rather than an f-string."
            )


def _emit(
    write: Callable[[str], Any],
    fmt: Any,
    args: tuple,
    kwargs: dict[str, Any],
    ordered: bool,
    partitioned: bool,
    skip_format_check: bool,
) -> None:
    if not isinstance(fmt, str):
        raise TypeError(
            f"debug.print takes a format string first, as in debug.print('{{}}', x), not a {type(fmt).__name__}."
        )
    if not skip_format_check:
        _UsesEveryArgument().format(fmt, *args, **kwargs)
    options = np.get_printoptions()

    def debug_print(args: tuple, names: dict[str, Any]) -> None:
        with np.printoptions(**options):
            write(fmt.format(*args, **names))

    debug_callback(debug_print, (args, kwargs), {}, ordered, partitioned)


def print(
    fmt: str | None = None,
    *args: Any,
    ordered: bool = False,
    partitioned: bool = False,
    skip_format_check: bool = False,
    **kwargs: Any,
) -> Any:
    """Prints `fmt.format(*args, **kwargs)` with the arguments' values when the program gets here. See `callback`."""
    if fmt is None:
        return functools.partial(print, ordered=ordered, partitioned=partitioned, skip_format_check=skip_format_check)
    return _emit(lambda text: sys.stdout.write(text + "\n"), fmt, args, kwargs, ordered, partitioned, skip_format_check)


def log(
    fmt: str | None = None,
    *args: Any,
    ordered: bool = False,
    partitioned: bool = False,
    skip_format_check: bool = False,
    **kwargs: Any,
) -> Any:
    """Like `print`, but writes to the logger "mini_jax.debug" at level INFO, as from the user's line."""
    if fmt is None:
        return functools.partial(log, ordered=ordered, partitioned=partitioned, skip_format_check=skip_format_check)
    logger, line = logging.getLogger("mini_jax.debug"), source.current()
    filename, number = source.position(line) if line else ("", 0)

    def write(text: str) -> None:
        if logger.isEnabledFor(logging.INFO):
            logger.handle(logger.makeRecord(logger.name, logging.INFO, filename, number, text, (), None))

    return _emit(write, fmt, args, kwargs, ordered, partitioned, skip_format_check)
