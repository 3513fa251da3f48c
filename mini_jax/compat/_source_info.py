"""An equation's line and named scopes, as the objects that JAX has for them."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from mini_jax._base import source
from mini_jax._base.context import changing, state
from mini_jax._core.jaxpr import join_scopes


@dataclasses.dataclass(frozen=True)
class Scope:
    name: str


@dataclasses.dataclass(frozen=True)
class Transform:
    name: str


@dataclasses.dataclass(frozen=True)
class NameStack:
    """Named scopes and transformations, outermost first. It prints as in `jvp(encoder)/layer`."""

    stack: tuple[Scope | Transform, ...] = ()

    @classmethod
    def of(cls, scope: str) -> "NameStack":
        """Reads the form that `state.scope` has, in which a transformation is a name with empty brackets."""
        names = scope.split("/") if scope else ()
        return cls(tuple([Transform(name[:-2]) if name.endswith("()") else Scope(name) for name in names]))

    def as_scope(self) -> str:
        return "/".join([f"{item.name}()" if type(item) is Transform else item.name for item in self.stack])

    def extend(self, name: str) -> "NameStack":
        return NameStack((*self.stack, Scope(name)))

    def transform(self, transform_name: str) -> "NameStack":
        return NameStack((*self.stack, Transform(transform_name)))

    def __getitem__(self, index: slice) -> "NameStack":
        return NameStack(self.stack[index])

    def __len__(self) -> int:
        return len(self.stack)

    def __add__(self, other: "NameStack") -> "NameStack":
        return NameStack(self.stack + other.stack)

    def __str__(self) -> str:
        names: list[str] = []
        for item in reversed(self.stack):
            names = (
                [f"{item.name}({''.join(names[:1])})", *names[1:]] if type(item) is Transform else [item.name, *names]
            )
        return "/".join(names)


class Frame(NamedTuple):
    """Where in a user's file an operation is."""

    file_name: str
    function_name: str
    start_line: int
    start_column: int
    end_line: int
    end_column: int

    @property
    def line_num(self) -> int:
        return self.start_line


@dataclasses.dataclass(frozen=True)
class Traceback:
    """The frames that made an equation. Only the innermost one of the user's is recorded."""

    line: source.Source

    @property
    def frames(self) -> list[Frame]:
        (code, offset), (file_name, number) = self.line, source.position(self.line)
        _, last, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
        return [Frame(file_name, code.co_qualname, number, column or 0, last or number, end or 0)]

    def raw_frames(self) -> tuple[list[Any], list[int]]:
        return [self.line[0]], [self.line[1]]

    def __str__(self) -> str:
        (frame,) = self.frames
        return f"{frame.file_name}:{frame.start_line}:{frame.start_column} ({frame.function_name})"


@dataclasses.dataclass(frozen=True)
class SourceInfo:
    """Where an equation comes from."""

    traceback: Traceback | None
    name_stack: NameStack

    @classmethod
    @functools.lru_cache(1024)
    def of(cls, line: source.Source | None, scope: str) -> "SourceInfo":
        """Returns that for one of our equations. Those of a backward pass are known by their line."""
        if type(line) is source.Backward and "transpose()" not in scope:
            scope = join_scopes("transpose()/jvp()", scope)
        return cls(Traceback(line) if line else None, NameStack.of(scope))

    def replace(self, *, traceback: Traceback | None = None, name_stack: NameStack | None = None) -> "SourceInfo":
        return SourceInfo(traceback or self.traceback, self.name_stack if name_stack is None else name_stack)


def new_name_stack(name: str = "") -> NameStack:
    """Returns the stack of one scope, or the empty one."""
    return NameStack().extend(name) if name else NameStack()


def new_source_info() -> SourceInfo:
    """Returns the source of an equation that no line made."""
    return SourceInfo(None, NameStack())


def current_name_stack() -> NameStack:
    """Returns the scopes that an equation made now would have."""
    return NameStack.of(state.scope)


def current() -> SourceInfo:
    """Returns the source that an equation made now would have."""
    return SourceInfo.of(source.current(), state.scope)


def user_frames(traceback: Traceback | None) -> Iterator[Frame]:
    """Yields the frames that are not in a library."""
    return iter(traceback.frames if traceback else ())


def user_frame(traceback: Traceback | None) -> Frame | None:
    """Returns the innermost frame that is not in a library, if it is known."""
    return next(user_frames(traceback), None)


def summarize(source_info: SourceInfo, num_frames: int = 1) -> str:
    """Returns `file:line:column (function)` for at most `num_frames` frames, of which one is recorded."""
    return str(source_info.traceback) if source_info.traceback and num_frames > 0 else ""


class _Naming(changing):
    def __enter__(self) -> Any:
        super().__enter__()
        return current_name_stack()


def extend_name_stack(name: str) -> changing:
    """A context manager, or decorator, that adds a scope. It gives the new stack."""
    return _Naming("scope", lambda outer: join_scopes(outer, name))


def transform_name_stack(name: str) -> changing:
    """A context manager, or decorator, that adds a transformation. It gives the new stack."""
    return extend_name_stack(f"{name}()")


def set_name_stack(name_stack: NameStack) -> changing:
    """A context manager that replaces the stack."""
    return changing("scope", lambda _: name_stack.as_scope())


def reset_name_stack() -> changing:
    """A context manager within which the stack starts empty."""
    return set_name_stack(NameStack())


class user_context(contextlib.ExitStack):
    """A context manager within which equations get this traceback and this name stack, unless they are None."""

    def __init__(self, traceback: Traceback | None, *, name_stack: NameStack | None = None) -> None:
        super().__init__()
        self._changes = [changing("source", lambda line: traceback.line if traceback else line)]
        self._changes += [] if name_stack is None else [set_name_stack(name_stack)]

    def __enter__(self) -> Any:
        for change in self._changes:
            self.enter_context(change)
