"""Finding the user's line behind an operation, cheaply enough to do it for every equation."""

import itertools
import linecache
import os
import sys
from types import CodeType
from typing import Any

from mini_jax._base.context import state

Source = tuple[CodeType, int]  # A code object and the offset of an instruction in it.


class Backward(tuple):
    """The `Source` of a forward operation, as carried by the operations of its backward pass."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return type(other) is Backward and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


# As `state.source`, keeps lines out of a program that many users' lines will share.
NO_LINE = ()

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_excluded = [
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.join(_STANDARD_LIBRARY, "contextlib.py"),
    os.path.join(_STANDARD_LIBRARY, "functools.py"),
]


class _LibraryFiles(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        self[filename] = filename.startswith(tuple(_excluded))
        return self[filename]


is_library = _LibraryFiles()
_OWN = tuple(_excluded)


def is_own(filename: str) -> bool:
    """Whether a file is mini_jax's or the plumbing that it calls, rather than another library's."""
    return filename.startswith(_OWN)


def register_exclusion(path: str) -> None:
    """Treats the files under `path` as library code, whose lines are never blamed."""
    _excluded.append(path)
    is_library.clear()


def current() -> Source | None:
    """Returns the user's line that is running, or that made the equation being replayed."""
    if (replayed := state.source) is not None:
        return replayed or None
    frame: Any = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if not is_library[code.co_filename]:
            return code, frame.f_lasti
        frame = frame.f_back
    return None


def is_users_call() -> bool:
    """Whether the function that asks was called from outside mini_jax."""
    return not is_own(sys._getframe(2).f_code.co_filename)


def position(source: Source) -> tuple[str, int]:
    """Returns the file name and line number."""
    code, offset = source
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return code.co_filename, line or code.co_firstlineno


def column(source: Source) -> int:
    """Returns where in its line the operation begins, from 0."""
    code, offset = source
    return next(itertools.islice(code.co_positions(), offset // 2, None))[2] or 0


def text(source: Source) -> str:
    """Returns the line as the user wrote it, or nothing if its file is gone."""
    return linecache.getline(*position(source)).strip()


def _cell_name(filename: str) -> str | None:
    """Returns "Cell In[3]" for the temporary file that IPython has made of a cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    name_of = getattr(getattr(shell, "compile", None), "format_code_name", None)
    return " ".join(name_of(filename) or ()) if name_of else None


def describe(source: Source | None) -> str:
    if source is None:
        return "an unknown line"
    filename, line = position(source)
    name = source[0].co_name
    filename = _cell_name(filename) or filename
    return f"{filename}:{line}" + ("" if name == "<module>" else f" in {name}()")


def function_name(fun: Any) -> str:
    while not isinstance(getattr(fun, "__name__", None), str) and hasattr(fun, "func"):
        fun = fun.func
    name = getattr(fun, "__name__", None)
    return name if isinstance(name, str) else type(fun).__name__


def user_stacklevel() -> int:
    """Returns the `stacklevel` with which the caller's `warnings.warn` blames the user's line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and is_library[frame.f_code.co_filename]:
        frame, level = frame.f_back, level + 1
    return level
