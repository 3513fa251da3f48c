"""The helpers for sequences and functions that libraries take from `jax._src.util`."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from mini_jax._base import context
from mini_jax._base.util import BoundedCache, cache_clearers, cut, like, merge, omit, pick


def safe_zip(*sequences: Iterable[Any]) -> list[tuple]:
    """Returns `list(zip(*sequences))`, and raises if their lengths differ."""
    return list(zip(*sequences, strict=True))


def safe_map(f: Callable, *sequences: Iterable[Any]) -> list[Any]:
    """Returns `list(map(f, *sequences))`, and raises if their lengths differ."""
    return [f(*items) for items in safe_zip(*sequences)]


def foreach(f: Callable, *sequences: Iterable[Any]) -> None:
    safe_map(f, *sequences)


def _unzip(width: int, rows: Iterable[Sequence[Any]]) -> tuple[tuple, ...]:
    return tuple(zip(*rows, strict=True)) or ((),) * width


unzip2, unzip3 = functools.partial(_unzip, 2), functools.partial(_unzip, 3)


def split_list(args: Iterable[Any], ns: Sequence[int]) -> list[list[Any]]:
    return cut(list(args), *ns)


def partition_list(bs: Sequence[bool], l: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return omit(bs, l), pick(bs, l)


merge_lists = merge


def subvals(lst: Iterable[Any], replace: Iterable[tuple[int, Any]]) -> tuple:
    items = list(lst)
    for position, value in replace:
        items[position] = value
    return tuple(items)


def curry(f: Callable) -> Callable:
    return functools.wraps(f)(lambda *args, **kwargs: functools.partial(f, *args, **kwargs))


def cache(max_size: int | None = 4096, trace_context_in_key: bool = True) -> Callable:
    """`functools.lru_cache` that `clear_caches` empties, and that may tell apart the options of tracing."""

    def decorate(f: Callable) -> Callable:
        kept = functools.lru_cache(max_size)(lambda _, /, *args, **kwargs: f(*args, **kwargs))

        @functools.wraps(f)
        def cached(*args: Any, **kwargs: Any) -> Any:
            return kept(trace_context_in_key and context.cache_key(), *args, **kwargs)

        vars(cached).update(cache_clear=kept.cache_clear, cache_info=kept.cache_info)
        cache_clearers.append(kept.cache_clear)
        return cached

    return decorate


memoize = cache(None)


def weakref_lru_cache(call: Callable, maxsize: int = 2048, trace_context_in_key: bool = True) -> Callable:
    """Like `cache`, for a function whose results are dropped when its first argument is."""
    by_first: weakref.WeakKeyDictionary[Any, BoundedCache] = weakref.WeakKeyDictionary()

    @functools.wraps(call)
    def cached(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        entries = by_first.setdefault(first, BoundedCache(maxsize))
        key = (trace_context_in_key and context.cache_key(), args, *kwargs.items())
        return entries[key] if key in entries else entries.store(key, call(first, *args, **kwargs))

    vars(cached).update(cache_clear=by_first.clear)
    cache_clearers.append(by_first.clear)
    return cached


def wraps(wrapped: Callable, namestr: str = "{fun}", docstr: str = "{doc}", **kwargs: Any) -> Callable:
    """`functools.wraps` for any callable, with templates for the wrapper's name and docstring."""

    def decorate(wrapper: Any) -> Any:
        name = like(wrapped)(wrapper).__name__
        wrapper.__name__ = namestr.format(fun=name)
        wrapper.__doc__ = docstr.format(fun=name, doc=wrapper.__doc__ or "", **kwargs)
        return wrapper

    return decorate


class HashablePartial:
    """A function with fixed arguments, which equals another of the same code and arguments."""

    def __init__(self, f: Callable, *args: Any, **kwargs: Any) -> None:
        self.f, self.args, self.kwargs = f, args, kwargs

    def _key(self) -> tuple:
        return self.f.__code__, self.args, tuple(sorted(self.kwargs.items()))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.f(*self.args, *args, **self.kwargs, **kwargs)


class HashableFunction(HashablePartial):
    """A function that equals another of the same code and an equal `closure`."""

    def __init__(self, f: Callable, closure: Hashable) -> None:
        super().__init__(f)
        self.closure = closure

    def _key(self) -> tuple:
        return self.f.__code__, self.closure
