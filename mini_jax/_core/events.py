"""Named events, and the listeners that hear of them. `mini_jax.monitoring` is the public side."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any


class Channel:
    """The listeners to one kind of event."""

    def __init__(self) -> None:
        self.listeners: list[Callable] = []

    def add(self, callback: Callable) -> None:
        if not callable(callback):
            raise TypeError(f"A listener is a function, not {callback!r:.60}.")
        self.listeners.append(callback)

    def remove(self, callback: Callable) -> None:
        if callback not in self.listeners:
            raise AssertionError(f"{callback!r} is not registered as a listener to this kind of event.")  # JAX's class.
        self.listeners.remove(callback)

    def send(self, /, *args: Any, **details: Any) -> None:
        for callback in tuple(self.listeners):  # A listener may unregister itself.
            callback(*args, **details)


occurrences, durations, time_spans, scalars = Channel(), Channel(), Channel(), Channel()


@contextlib.contextmanager
def timed(event: str, **details: Any) -> Iterator[None]:
    """Reports the block's start as a scalar, and then its duration and its time span."""
    start = time.time()
    scalars.send(event, start, **details)
    try:
        yield
    finally:
        end = time.time()
        durations.send(event, end - start, **details)
        time_spans.send(event, start, end, **details)
