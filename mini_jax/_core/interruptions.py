"""Keeping signal handlers and the garbage collector's callbacks out of the program that is being recorded.

Python runs them between any two steps of other code. Their operations would become equations, and have no values.
"""

import _signal  # type: ignore[import-not-found]  # `signal` looks each handler up in an enum, which is slow.
import functools
import gc
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from mini_jax._core import context
from mini_jax._core.context import state

T = TypeVar("T")

_SIGNALS = sorted(_signal.valid_signals())
_recording: set[Callable] = set()  # The outermost recording in each thread.
_collecting: dict[int, tuple] = {}  # The ambient state that each thread has set aside for a collection.


def _handle_eagerly(handler: Callable, *args: Any) -> None:
    inside = context.capture()
    try:
        context.leave_transformations()
        handler(*args)
    finally:
        context.resume(inside)


def _before_collection(phase: str, info: Any) -> None:
    if phase == "start" and state.trace.stages:
        _collecting.setdefault(threading.get_ident(), context.capture())
        context.leave_transformations()


def _after_collection(phase: str, info: Any) -> None:
    if phase == "stop" and (inside := _collecting.pop(threading.get_ident(), None)):
        context.resume(inside)


def undisturbed(record: Callable[[], T]) -> T:
    """Calls a function that records a program. Whatever interrupts it meanwhile computes eagerly."""
    if state.trace.stages:
        return record()
    wrapped = {}
    try:
        _recording.add(record)
        if _before_collection not in gc.callbacks:  # They come and go, since Ctrl-C is lost if it strikes in one.
            gc.callbacks[:] = [_before_collection, *gc.callbacks, _after_collection]
        if threading.get_ident() == threading.main_thread().ident:
            for number, handler in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS)):
                if callable(handler) and handler is not _signal.default_int_handler:
                    wrapped[number] = functools.partial(_handle_eagerly, handler)
                    _signal.signal(number, wrapped[number])
        return record()
    finally:
        _recording.discard(record)
        if not _recording:
            gc.callbacks[:] = [each for each in gc.callbacks if each not in (_before_collection, _after_collection)]
        for number, wrapper in wrapped.items():
            if _signal.getsignal(number) is wrapper:
                _signal.signal(number, wrapper.args[0])
