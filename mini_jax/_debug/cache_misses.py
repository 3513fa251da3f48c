"""Saying why a function is traced again."""

import inspect
from collections.abc import Iterator
from typing import Any

from mini_jax._base import config, errors, source
from mini_jax._base.context import state
from mini_jax._base.util import BoundedCache
from mini_jax._core import tree

_MOST_REASONS = 8
_seen = BoundedCache(4096)  # The definitions of the functions whose tracing has been explained.


def _type(aval: Any) -> str:
    weak = " (weakly typed, like a Python scalar)" if getattr(aval, "weak_type", False) else ""
    return f"{aval}{weak}"


def _static_changes(call: Any, before: tuple, after: tuple) -> Iterator[str]:
    old, new = ({key: (kind, value) for key, kind, value in static} for static in (before, after))
    for key in old | new:
        if old.get(key) != new.get(key):
            was, now = (f"{values[key][1]!r:.100}" if key in values else "not given" for values in (old, new))
            by_identity = key in new and type(new[key][1]).__eq__ is object.__eq__
            hint = f" Each {new[key][0].__name__} object equals only itself; reuse one." if by_identity else ""
            yield f"The static argument {call.argument_name(key)} was {was} and is now {now}.{hint}"


def _structure_changes(call: Any, before: Any) -> Iterator[str]:
    (args, kwargs), (new_args, new_kwargs) = before.children(), call.in_tree.children()
    was, now = (
        f"{len(positional.children())} by position and {named.node_data()[1] or 'none'} by name"
        for positional, named in ((args, kwargs), (new_args, new_kwargs))
    )
    if was != now:
        yield f"The arguments were {was}, and are now {now}."
        return
    for old, (key, new) in zip(args.children() + kwargs.children(), call.subtrees()):
        if old != new:
            name = call.argument_name(key)
            detail = tree.difference(old, new, "the earlier call", "this one", name)
            yield f"The structure of the argument {name} changed: {detail}."


def _changes(call: Any, before: tuple, after: tuple) -> list[str]:
    """Returns the differences between two keys of `Call.trace`."""
    in_tree, avals, static, (options, axes) = before
    found = list(_static_changes(call, static, after[2]))
    if in_tree != call.in_tree:
        found += _structure_changes(call, in_tree)
    else:
        types = zip(call.leaf_names(), avals, after[1])
        found += [f"The argument {name} was {_type(a)} and is now {_type(b)}." for name, a, b in types if a != b]
    for name, was, now in zip(config.program_option_names(), options, after[3][0]):
        if was != now:
            found.append(f"The setting {name} was {was!r} and is now {now!r}.")
    if axes != after[3][1]:
        was, now = ({axis[0]: axis[1] for axis in each} for each in (axes, after[3][1]))
        found.append(f"The named axes around it were {was} and are now {now}.")
    return found


def _definition(call: Any) -> Any:
    """Returns what stays the same when the function is made again: the user's code in it, or else the calling line."""
    fun = call.fun
    while hasattr(fun := inspect.unwrap(fun), "func"):
        fun = fun.func
    code = getattr(fun, "__code__", None)
    is_users = code is not None and not source.is_library[code.co_filename]
    return call.title, (code.co_filename, code) if is_users else source.current()  # type: ignore[union-attr]


def _reasons(call: Any, key: tuple, cache: BoundedCache) -> list[str]:
    seen = (definition := _definition(call)) in _seen
    _seen.store(definition, True)
    if cache:
        candidates = [(old[0] != key[0], _changes(call, old, key)) for old in reversed(list(cache))]  # type: ignore
        changes = min(candidates, key=lambda pair: (pair[0], len(pair[1])))[1]
        more = len(changes) - _MOST_REASONS
        return changes[:_MOST_REASONS] + ([f"And {more} more changes."] if more > 0 else [])
    if seen:
        return [
            "The same code was traced before, but programs are kept by function object, and this is a new one or "
            "closes over a traced value. Make a lambda, partial or inner function once, outside any loop."
        ]
    return ["This is its first call."]


def before_tracing(call: Any, key: tuple, cache: BoundedCache) -> None:
    """Explains or refuses the tracing of a `Call` whose key is not in its function's cache, as the options ask."""
    is_inner = state.trace.stages and not (cache and call.kind == "jit")
    if is_inner or state.source == source.NO_LINE:
        return
    reasons = "".join(f"\n  {reason}" for reason in _reasons(call, key, cache))
    if config.no_tracing.value:
        raise errors.located(RuntimeError(f"{call.title} must be traced, but no_tracing is on.{reasons}"))
    errors.log(f"Tracing {call.title}{' again' if cache else ''}.{reasons}")
