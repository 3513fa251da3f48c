"""Arrays that share one buffer, and survive each other's donation.

A shared buffer belongs to a keeper: an array that programs hold as their constant, and that nothing can delete.
While the keeper lives, any other array on its buffer gives up a copy when it is donated. So sharing costs no memory
until then, and one copy at most.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from mini_jax._core import tree
from mini_jax._core.array import ArrayImpl, from_buffer, moved
from mini_jax._core.tracing import Tracer

F = TypeVar("F", bound=Callable)


def _twin(x: ArrayImpl) -> ArrayImpl:
    twin = from_buffer(x.aval, x._buf, x._placement)
    twin._host = x._host
    return twin


def keeper_of(x: Any) -> Any:
    """Returns the one array with the value of `x` that no donation or `delete` reaches. A tracer is returned as is."""
    if type(x) is not ArrayImpl or x.is_deleted():
        return x
    if (keeper := x._keeper and x._keeper()) is None:
        keeper = _twin(x)
        x._keeper = keeper._keeper = weakref.ref(keeper)
        if x.aval.kind == "x":  # `debug_key_reuse` knows a key by its keeper.
            x._keeper = lambda: keeper
    return keeper


def distinct(x: Any) -> Any:
    """Returns another array with the value of `x`, at no cost in memory. Either may be donated without the other."""
    if type(x) is not ArrayImpl:
        return x
    if x.is_deleted():
        raise x._deleted_error()
    twin = _twin(x)
    if x._buf is not None or x.aval.kind == "x":
        keeper = keeper_of(x)
        if keeper._buf is None:  # It was made while `x` lay on the host.
            keeper._buf = x._buf
        twin._buf, twin._keeper = keeper._buf, lambda: keeper
    return twin


def successor(x: ArrayImpl) -> ArrayImpl:
    """Returns an array that takes over the memory of `x`, which is about to be deleted."""
    if x._is_keeper():
        return distinct(x)
    twin = _twin(x)
    twin._keeper = x._keeper
    return twin


def unless_kept(x: Any) -> Any:
    """Returns a value as a user may have it: in place of a program's constant, an array that can be donated."""
    return distinct(x) if type(x) is ArrayImpl and x._is_keeper() else x


def for_donation(x: ArrayImpl) -> ArrayImpl:
    """Returns the array whose buffer a program may consume in place of that of `x`."""
    if not x._is_shared():
        return x
    copy = moved(x, x._placement)
    if not x._is_keeper():
        x._buf, x._keeper = copy._buffer, None
    return copy


def apart(results: Iterable[Any], others: Iterable[Any] = ()) -> list[Any]:
    """Returns the results, with a `distinct` array for each that is one of `others` or an earlier result."""
    taken, separated = set(map(id, others)), []
    for x in results:
        separated.append(distinct(x) if id(x) in taken else x)
        taken.add(id(x))
    return separated


def new_result(fun: F) -> F:
    """Decorates a function that may find nothing to do, so that its result survives the donation of its argument."""

    @functools.wraps(fun)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = fun(*args, **kwargs)
        if type(result) is ArrayImpl and args and type(args[0]) is ArrayImpl:
            return distinct(result) if result is args[0] else result
        if isinstance(result, Tracer):
            return result
        leaves, structure = tree.flatten(result)
        return structure.unflatten(apart(leaves, tree.leaves((args, kwargs))))

    return cast(F, call)
