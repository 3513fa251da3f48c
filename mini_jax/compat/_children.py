"""Passing the alias on to child processes."""

import functools
import inspect
import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing import spawn
from typing import Any

from mini_jax.compat._startup._mini_jax_hook import is_turned_off

_STARTUP = os.path.join(os.path.dirname(__file__), "_startup")
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_PREFIX = "MINI_JAX_PARENT_PREFIX"
_LAUNCH = "import runpy, sys; sys.path.append(sys.argv.pop(1)); runpy.run_module('mini_jax', run_name='__main__')"

# Python's arguments, each ended by a NUL: its options, then the -c or -m that may close a group of flags.
_COMMAND = re.compile(r"((?:-[bBdEIOPqRsuv]+\0|-[WX]\0?[^\0]+\0)*)(?:-([bBdEIOPqRsuv]*)([cm])\0|(?=[^-]))(.+)", re.S)


def _variables(env: Mapping[Any, Any]) -> dict[str, str]:
    """Returns what makes a Python with this environment run `_startup/sitecustomize.py`."""
    paths = os.fsdecode(env.get("PYTHONPATH", ""))
    others = [path for path in paths.split(os.pathsep) if path != _STARTUP] if paths else []
    return {"PYTHONPATH": os.pathsep.join([_STARTUP, *others]), _PREFIX: sys.prefix}


def _through_launcher(words: list[str]) -> list[str] | None:
    """Returns the command for this Python with -I or -E, which make it ignore `PYTHONPATH`. Any other gets None."""
    found = _COMMAND.fullmatch("".join(f"{word}\0" for word in words[1:])) if words[0] == sys.executable else None
    if found is None:
        return None
    options = found[1].split("\0")[:-1] + ([f"-{found[2]}"] if found[2] else [])
    if not any(re.fullmatch(r"-[a-zBOPR]*[EI][A-Za-z]*", option) for option in options):
        return None
    return [
        words[0],
        *options,
        "-c",
        _LAUNCH,
        _HOME,
        *([f"-{found[3]}"] if found[3] else []),
        *found[4].split("\0")[:-1],
    ]


def _with_alias(start: Callable[..., None]) -> Callable[..., None]:
    """Wraps `Popen.__init__` for the children that `os.environ` does not reach."""
    signature = inspect.signature(start)

    @functools.wraps(start)
    def wrapped(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        command, env = call.arguments["args"], call.arguments.get("env")
        env = os.environ if env is None else {os.fsdecode(name): value for name, value in env.items()}
        words = list(map(os.fsdecode, command)) if isinstance(command, list | tuple) else []
        is_python = bool(words) and os.path.basename(words[0]).startswith("python")
        if (is_python or _PREFIX in env) and not is_turned_off(env):
            if not (variables := _variables(env)).items() <= env.items():
                call.arguments["env"] = {**env, **variables}
            if is_python:
                call.arguments["args"] = _through_launcher(words) or command
        start(*call.args, **call.kwargs)

    return wrapped


class _CalledWhenUnpickled:
    def __init__(self, function: Callable[[], None]) -> None:
        self.function = function

    def __reduce__(self) -> tuple:
        return self.function, ()


def pass_on(install: Callable[[], None]) -> None:
    """Arranges that each Python which this process starts has the alias too."""
    os.environ.pop("MINI_JAX_ALIAS", None)
    os.environ.update(_variables(os.environ))
    subprocess.Popen.__init__ = _with_alias(subprocess.Popen.__init__)  # type: ignore[method-assign]
    # `multiprocessing` starts its children otherwise, with this Python's -I or -E, or from a server that is already
    # running. They unpickle this data before they import anything of the user's.
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "mini_jax_alias": _CalledWhenUnpickled(install)}
