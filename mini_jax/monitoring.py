"""Events that libraries record and programs listen to. `docs/tools.md` lists those that mini_jax records itself."""

from collections.abc import Callable as _Callable

from mini_jax._base import events as _events


def record_event(event: str, **kwargs: str | int) -> None:
    """Tells the event listeners that something has happened."""
    _events.occurrences.send(event, **kwargs)


def record_event_duration_secs(event: str, duration: float, **kwargs: str | int) -> None:
    """Tells the duration listeners how many seconds something took."""
    _events.durations.send(event, duration, **kwargs)


def record_event_time_span(event: str, start_time: float, end_time: float, **kwargs: str | int) -> None:
    """Tells the time span listeners when something began and ended, in the seconds of `time.time()`."""
    _events.time_spans.send(event, start_time, end_time, **kwargs)


def record_scalar(event: str, value: float | int, **kwargs: str | int) -> None:
    """Tells the scalar listeners of a measurement."""
    _events.scalars.send(event, value, **kwargs)


def register_event_listener(callback: _Callable) -> None:
    """Has `record_event` call `callback(event, **kwargs)`."""
    _events.occurrences.add(callback)


def register_event_duration_secs_listener(callback: _Callable) -> None:
    """Has `record_event_duration_secs` call `callback(event, duration, **kwargs)`."""
    _events.durations.add(callback)


def register_event_time_span_listener(callback: _Callable) -> None:
    """Has `record_event_time_span` call `callback(event, start_time, end_time, **kwargs)`."""
    _events.time_spans.add(callback)


def register_scalar_listener(callback: _Callable) -> None:
    """Has `record_scalar` call `callback(event, value, **kwargs)`."""
    _events.scalars.add(callback)


def unregister_event_listener(callback: _Callable) -> None:
    """Undoes `register_event_listener`."""
    _events.occurrences.remove(callback)


def unregister_event_duration_listener(callback: _Callable) -> None:
    """Undoes `register_event_duration_secs_listener`."""
    _events.durations.remove(callback)


def unregister_event_time_span_listener(callback: _Callable) -> None:
    """Undoes `register_event_time_span_listener`."""
    _events.time_spans.remove(callback)


def unregister_scalar_listener(callback: _Callable) -> None:
    """Undoes `register_scalar_listener`."""
    _events.scalars.remove(callback)


def clear_event_listeners() -> None:
    """Unregisters every listener of every kind."""
    for channel in (_events.occurrences, _events.durations, _events.time_spans, _events.scalars):
        channel.listeners.clear()
