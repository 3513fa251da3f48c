"""The one piece of ambient state: what this thread is tracing, and under which names."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from mini_jax._base import config
from mini_jax._xla import Setting, forks

F = TypeVar("F", bound=Callable)

# Part of the C++ dispatcher's key, so that a call under a transformation always reaches Python.
TRACING = Setting("mini_jax_tracing", False, include_in_jit_key=True)
forks.in_child(lambda: TRACING.set_global(True))  # The calls that the parent has warmed must reach Python too.


# `QUIET.copy().run(f)` silences NumPy's warnings fifty times more cheaply than `np.errstate`. It takes a copy since a
# context cannot be entered twice, as it would be by another thread, a signal handler or a finalizer.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")


class _State(threading.local):
    eager: Any  # The trace beneath all others.
    trace: Any  # The trace that receives each primitive.
    axes: tuple[tuple[Hashable, Any, bool], ...] = ()  # Named axes, outermost first: size, and whether on a mesh.
    grid: Any = None  # Inside a kernel, its grid and the indices of the step.
    positions: dict[int, Any] = {}  # The index along each named axis of that grid, by its place in `axes`.
    scope = ""  # The enclosing `named_scope`s, joined by slashes.
    ended: list[Any] | None = None  # While leaks are checked, the traces that the current call has finished.
    suspects: Any = None  # While NaNs are looked for, those that the running call into the library has made.
    keys_counted = False  # Whether an operation is running whose uses of random keys have been recorded.
    source: Any = None  # While a program is replayed, the user's line for the current equation.


state = _State()


def install_eager_trace(trace: Any) -> None:
    """Lets `bind` reach eager evaluation, which lives in a later layer."""
    _State.eager = _State.trace = trace


def cache_key() -> tuple:
    """Returns all of the ambient state that can change a traced program."""
    return config.program_key(), state.axes


def snapshot() -> tuple | None:
    """Returns the ambient state for `restore`; or None within a transformation, since the outermost has taken one."""
    if state.trace is not state.eager:
        return None
    return vars(state).copy(), TRACING.get_local(), config.overrides()


def restore(saved: tuple | None) -> None:
    """Goes back to a snapshot after an error. Ctrl-C can strike as a `with` block ends, which then undoes nothing."""
    if saved is not None:
        attributes, was_tracing, overrides = saved
        vars(state).clear()
        vars(state).update(attributes)
        TRACING.set_local(was_tracing)
        config.restore_overrides(overrides)


def restoring(fun: F) -> F:
    """Decorates a function that changes the ambient state for a while, and may run outside any `api_boundary`."""

    @functools.wraps(fun)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        saved = snapshot()
        try:
            return fun(*args, **kwargs)
        except BaseException:
            restore(saved)
            raise

    return cast(F, guarded)


class using:
    """A context manager that sends primitives to `trace`."""

    __slots__ = ("previous", "trace")

    def __init__(self, trace: Any) -> None:
        self.trace = trace

    def __enter__(self) -> None:
        self.previous, state.trace = state.trace, self.trace

    def __exit__(self, *exception: object) -> None:
        state.trace = self.previous


class tracing_with(using):
    """`using`, for a trace that need not lie within the running one: warm calls of `jit` must reach it too."""

    __slots__ = ("was_tracing",)

    def __enter__(self) -> None:
        self.was_tracing = TRACING.swap_local(True)
        super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        TRACING.set_local(self.was_tracing)


class changing(contextlib.ContextDecorator):
    """A context manager, or decorator, that applies a function to one attribute of `state` for a while.

    No generator may do this: cut short by Ctrl-C, it would undo its work whenever it was collected.
    """

    def __init__(self, attribute: str, change: Callable[[Any], Any]) -> None:
        self.attribute, self.change = attribute, change

    def _recreate_cm(self) -> "changing":
        return changing(self.attribute, self.change)

    def __enter__(self) -> None:
        self.previous = getattr(state, self.attribute)
        setattr(state, self.attribute, self.change(self.previous))

    def __exit__(self, *exception: object) -> None:
        setattr(state, self.attribute, self.previous)


def all_of(*managers: Any) -> contextlib.ExitStack:
    """Enters several context managers at once, and returns the one that leaves them."""
    with contextlib.ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        return stack.pop_all()


def named_axis(name: Hashable | None, size: Any, on_mesh: bool = False) -> changing:
    """A context manager that makes an axis known to collectives. `None` names nothing."""
    return changing("axes", lambda axes: axes if name is None else (*axes, (name, size, on_mesh)))


def _innermost(name: Hashable) -> tuple[Hashable, Any, bool]:
    for axis in reversed(state.axes):
        if axis[0] == name:
            return axis
    bound = ", ".join(dict.fromkeys(repr(axis[0]) for axis in state.axes)) or "none"
    raise NameError(f"No axis is named {name!r} here (named axes: {bound}). vmap, pmap and shard_map name axes.")


def named_axis_size(name: Hashable) -> Any:
    return _innermost(name)[1]


def is_mesh_axis(name: Hashable) -> bool:
    """Whether a named axis runs across devices, rather than along a batch."""
    return _innermost(name)[2]
