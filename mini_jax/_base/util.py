"""Small helpers for the lists of flags and values that transformations juggle."""

import functools
import gc
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from mini_jax._base.source import function_name
from mini_jax._xla import forks

T = TypeVar("T")


def pick(flags: Iterable[Any], items: Iterable[T]) -> list[T]:
    """Returns the items whose flag is true."""
    return [item for flag, item in zip(flags, items) if flag]


def omit(flags: Iterable[Any], items: Iterable[T]) -> list[T]:
    """Returns the items whose flag is false."""
    return [item for flag, item in zip(flags, items) if not flag]


def merge(flags: Iterable[Any], when_false: Iterable[Any], when_true: Iterable[Any]) -> list[Any]:
    """Undoes `omit` and `pick`."""
    sources = iter(when_false), iter(when_true)
    return [next(sources[bool(flag)]) for flag in flags]


def cut(items: Sequence[T], *lengths: int) -> list[list[T]]:
    """Returns consecutive pieces of the given lengths, and then the rest."""
    pieces, start = [], 0
    for length in lengths:
        pieces.append(list(items[start : start + length]))
        start += length
    return [*pieces, list(items[start:])]


def either(*flag_lists: Iterable[bool]) -> tuple[bool, ...]:
    return tuple(map(any, zip(*flag_lists)))


def fixed_point(step: Callable[[tuple[bool, ...]], Iterable[bool]], flags: Iterable[bool]) -> tuple[bool, ...]:
    """Turns on more flags, as `step` reports them, until it reports no new one."""
    flags = tuple(flags)
    while (grown := either(flags, step(flags))) != flags:
        flags = grown
    return flags


def like(fun: Callable, doc: str | None = None) -> Callable[[Any], Any]:
    """`functools.wraps` for any callable. Of a jitted one it copies no attributes, as `lower` would not fit."""

    def decorate(wrapper: Any) -> Any:
        if isinstance(attributes := getattr(fun, "__dict__", None), dict) and "lower" not in attributes:
            vars(wrapper).update(attributes | vars(wrapper))
        functools.update_wrapper(wrapper, fun, ("__module__", "__doc__"), ())
        wrapper.__name__, qualified = function_name(fun), getattr(fun, "__qualname__", None)
        wrapper.__qualname__ = qualified if isinstance(qualified, str) else wrapper.__name__
        if doc is not None:
            wrapper.__doc__ = doc.format(name=wrapper.__name__)
        return wrapper

    return decorate


class rarer_collections:
    """A context manager for building a program, whose many small objects all survive.

    At its usual pace Python's cycle collector walks them again and again, which is half the time of a long trace.
    """

    __slots__ = ("usual",)
    ALLOCATIONS = 100_000

    def __enter__(self) -> None:
        self.usual = gc.get_threshold()
        if 0 < self.usual[0] < self.ALLOCATIONS:
            gc.set_threshold(self.ALLOCATIONS)

    def __exit__(self, *exception: object) -> None:
        if self.usual[0] < self.ALLOCATIONS == gc.get_threshold()[0]:
            gc.set_threshold(self.usual[0])


class BoundedCache(dict[Hashable, Any]):
    """A dictionary that forgets its oldest entry when it is full. Reading costs what a dict's does."""

    __slots__ = ("__weakref__", "limit")
    _lock = threading.RLock()

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def store(self, key: Hashable, value: T) -> T:
        with self._lock:
            if len(self) >= self.limit:
                self.pop(next(iter(self)), None)
            self[key] = value
        return value


forks.hold(BoundedCache._lock)

# What `clear_caches` calls.
cache_clearers: list[Callable[[], None]] = []
