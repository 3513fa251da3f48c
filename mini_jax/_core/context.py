"""The one piece of ambient state: what this thread is tracing, and under which names."""

import contextlib
import contextvars
import functools
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from mini_jax._core import config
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
    scope = ""  # The enclosing `named_scope`s, joined by slashes.
    ended: list[Any] | None = None  # While leaks are checked, the traces that the current call has finished.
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


def restore(saved: tuple | None, error: BaseException) -> None:
    """Goes back to a snapshot after an error. Ctrl-C can strike as a `with` block ends, which then undoes nothing."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # Left to the garbage collector, a context manager that was cut short would undo its work at some later time.
        if frame.f_globals is vars(contextlib) and (generator := getattr(frame.f_locals.get("self"), "gen", None)):
            generator.close()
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
        except BaseException as error:
            restore(saved, error)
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


@contextlib.contextmanager
def named_axis(name: Hashable | None, size: Any, on_mesh: bool = False) -> Iterator[None]:
    """Makes an axis known to collectives. `None` names nothing."""
    previous = state.axes
    if name is not None:
        state.axes = (*previous, (name, size, on_mesh))
    try:
        yield
    finally:
        state.axes = previous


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
