"""The functions that JAX's interpreters take: a Python function under a stack of transformations."""

import functools
import time
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from mini_jax._base import config, context
from mini_jax._base.source import function_name
from mini_jax._base.util import BoundedCache, cache_clearers


class DebugInfo(NamedTuple):
    """Names for errors: who traces a function, where that is defined, and what its arguments and results are called."""

    traced_for: str
    func_src_info: str
    arg_names: tuple[str, ...] | None
    result_paths: Any

    @property
    def func_name(self) -> str:
        return self.func_src_info.partition(" at ")[0]

    def with_unknown_names(self) -> "DebugInfo":
        return self._replace(arg_names=None, result_paths=None)

    def __str__(self) -> str:
        return f"{self.traced_for}({self.func_name})"


class StoreException(Exception):
    """A transformation's extra result was read before the function ran, or written twice."""


class Store:
    """Holds the extra result of one transformation. With `repeatable`, an equal value may be stored again."""

    def __init__(self, repeatable: bool = False) -> None:
        self._repeatable = repeatable
        self._held: list[Any] = []

    def store(self, val: Any) -> None:
        if self._held and not (self._repeatable and self._held[0] == val):
            raise StoreException("This function has already run, and its extra result can be stored only once.")
        self._held = [val]

    def reset(self) -> None:
        self._held = []

    @property
    def val(self) -> Any:
        if not self._held:
            raise StoreException("The extra result is not there until the transformed function has been called.")
        return self._held[0]

    def __bool__(self) -> bool:
        return bool(self._held)


class WrappedFun:
    """The function `f` and, outermost first, its `transforms` and their `stores`. `call_wrapped` runs them all."""

    def __init__(
        self,
        f: Callable,
        f_transformed: Callable,
        transforms: tuple[tuple[Callable, tuple], ...],
        stores: tuple[Store | None, ...],
        params: tuple[tuple[str, Any], ...],
        in_type: Any,
        debug_info: DebugInfo,
    ) -> None:
        self.f, self.f_transformed, self.transforms, self.stores = f, f_transformed, transforms, stores
        self.params, self.in_type, self.debug_info = params, in_type, debug_info

    @property
    def __name__(self) -> str:
        return function_name(self.f)

    def call_wrapped(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.f_transformed(*args, **kwargs)

    def wrap(self, gen: Callable, gen_static_args: tuple, out_store: Store | None) -> "WrappedFun":
        """Returns the function under one more transformation, `gen(f, [store,] *static, *args, **kwargs)`."""
        store = () if out_store is None else (out_store,)
        outer = functools.partial(gen, self.f_transformed, *store, *gen_static_args)
        transforms = ((gen, gen_static_args), *self.transforms)
        return WrappedFun(self.f, outer, transforms, (out_store, *self.stores), self.params, None, self.debug_info)

    def populate_stores(self, stores: Sequence[Store | None]) -> None:
        """Takes the extra results of an equal function that has run."""
        for mine, theirs in zip(self.stores, stores):
            if mine is not None and theirs:
                mine.store(theirs.val)

    def replace_debug_info(self, dbg: DebugInfo) -> "WrappedFun":
        return WrappedFun(self.f, self.f_transformed, self.transforms, self.stores, self.params, self.in_type, dbg)

    def with_unknown_names(self) -> "WrappedFun":
        return self.replace_debug_info(self.debug_info.with_unknown_names())

    def _key(self) -> tuple:
        return self.transforms, self.params, self.in_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WrappedFun) and (self.f, self._key()) == (other.f, other._key())

    def __hash__(self) -> int:
        return hash((self.f, self._key()))

    def __repr__(self) -> str:
        return f"WrappedFun({' < '.join([*(function_name(gen) for gen, _ in self.transforms), self.__name__])})"


def wrap_init(f: Callable, params: dict[str, Any] | None = None, *, debug_info: DebugInfo | None = None) -> WrappedFun:
    """Wraps `f`, with `params` as fixed keyword arguments."""
    debug_info = debug_info or DebugInfo("tracing", function_name(f), None, None)
    fixed = functools.partial(f, **params) if params else f
    return WrappedFun(f, fixed, (), (), tuple(sorted((params or {}).items())), None, debug_info)


def _decorator(transform: Callable) -> Callable:
    """Lets `transform(gen, fun, *static)` be written as `@transform` above `gen`."""

    @functools.wraps(transform)
    def curried(gen: Callable, /, *args: Any, **kwargs: Any) -> Any:
        return functools.partial(transform, gen, *args, **kwargs)

    return curried


@_decorator
def transformation2(gen: Callable, fun: WrappedFun, *gen_static_args: Any) -> WrappedFun:
    """Decorates `gen(f, *static, *args, **kwargs)`, which calls `f`. Then `gen(fun, *static)` is a `WrappedFun`."""
    return fun.wrap(gen, gen_static_args, None)


@_decorator
def transformation_with_aux2(
    gen: Callable, fun: WrappedFun, *gen_static_args: Any, use_eq_store: bool = False, unk_names: bool = False
) -> tuple[WrappedFun, Callable[[], Any]]:
    """Like `transformation2`, for `gen(f, store, ...)`. Also returns a getter for what that gave to `store.store`."""
    store = Store(use_eq_store)
    return (fun.with_unknown_names() if unk_names else fun).wrap(gen, gen_static_args, store), lambda: store.val


def _drive(steps: Generator, f: Callable) -> Any:
    try:
        args, kwargs = next(steps)
        return steps.send(f(*args, **kwargs))
    finally:
        steps.close()  # Leaves its `with` blocks now, in order, rather than when it is collected.


def _run_generator(f: Callable, gen: Callable, /, *args: Any, **kwargs: Any) -> Any:
    return _drive(gen(*args, **kwargs), f)


def _run_generator_with_aux(f: Callable, store: Store, gen: Callable, /, *args: Any, **kwargs: Any) -> Any:
    result, aux = _drive(gen(*args, **kwargs), f)
    store.store(aux)
    return result


@_decorator
def transformation(gen: Callable, fun: WrappedFun, *gen_static_args: Any) -> WrappedFun:
    """Decorates a generator that yields `(args, kwargs)` for the function, is sent its result, and yields its own."""
    return transformation2(_run_generator)(fun, gen, *gen_static_args)


@_decorator
def transformation_with_aux(gen: Callable, fun: WrappedFun, *gen_static_args: Any) -> tuple[WrappedFun, Callable]:
    """Like `transformation`, for a generator that yields `(result, aux)` last. Also returns a getter for `aux`."""
    return transformation_with_aux2(_run_generator_with_aux)(fun, gen, *gen_static_args)


def merge_linear_aux(aux1: Callable[[], Any], aux2: Callable[[], Any]) -> tuple[bool, Any]:
    """Of two getters, exactly one of whose functions ran, returns whether it is the first, and its value."""
    found = []
    for is_first, getter in (True, aux1), (False, aux2):
        try:
            found.append((is_first, getter()))
        except StoreException:
            continue
    if len(found) != 1:
        raise StoreException(f"merge_linear_aux: one of the two functions must have run, but {len(found)} did.")
    return found[0]


def cache(call: Callable, *, explain: Callable | None = None) -> Callable:
    """Remembers `call(fun, *args)` for as long as the function in `fun` lives. A hit fills its stores too.

    After a miss, `explain(fun, is_new_function, entries, key, seconds)` is called if `jax_explain_cache_misses` is on.
    """
    by_function: weakref.WeakKeyDictionary[Callable, BoundedCache] = weakref.WeakKeyDictionary()

    @functools.wraps(call)
    def remembering(fun: WrappedFun, *args: Any) -> Any:
        entries = by_function.setdefault(fun.f, BoundedCache(2048))
        if (key := (fun._key(), args, context.cache_key())) in entries:
            result, stores = entries[key]
            fun.populate_stores(stores)
            return result
        start = time.perf_counter()
        result = call(fun, *args)
        if explain and config.explain_cache_misses.value:
            explain(fun, not entries, entries, key, time.perf_counter() - start)
        return entries.store(key, (result, fun.stores))[0]

    vars(remembering).update(cache_clear=by_function.clear, evict_function=lambda f: by_function.pop(f, None))
    cache_clearers.append(by_function.clear)
    return remembering
