"""Named events, and the listeners that hear of them. `mini_jax.monitoring` is the public side."""

import time
from collections.abc import Callable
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


class timed:
    """A context manager that reports its block's start as a scalar, and then its duration and its time span."""

    def __init__(self, event: str, **details: Any) -> None:
        self.event, self.details = event, details

    def __enter__(self) -> None:
        self.start = time.time()
        scalars.send(self.event, self.start, **self.details)

    def __exit__(self, *failure: Any) -> None:
        end = time.time()
        durations.send(self.event, end - self.start, **self.details)
        time_spans.send(self.event, self.start, end, **self.details)
