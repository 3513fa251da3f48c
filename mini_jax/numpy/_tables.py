"""Makes the elementwise functions that only promote their arguments and apply one operation."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote

F = TypeVar("F", bound=Callable)


def named(function: F, name: str, doc: str | None) -> F:
    """Labels a generated function as `mini_jax.numpy.<name>`, so that help, tracebacks and pickle find it."""
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "mini_jax.numpy", doc
    return function


def alias(function: F, name: str) -> F:
    """Returns the same function under another name of its own, with no call in between."""
    twin: Any = types.FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )
    vars(twin).update(vars(function))
    twin.__annotations__ = function.__annotations__
    return named(twin, name, f"Alias of `{function.__name__}`. {function.__doc__}")


def strong(x: Array) -> Array:
    """Returns `x` without a weak type, as JAX does from a few functions even for a Python scalar."""
    return ops.convert(x, x.dtype)


def unary(name: str, op: Callable[..., Any], at_least: str, returns: str) -> Callable[[ArrayLike], Array]:
    def function(x: ArrayLike, /) -> Array:
        if isinstance(x, Array) and x.aval.kind in at_least:
            return op(x)
        return op(*promote(name, x, at_least=at_least))

    return named(function, name, f"Returns {returns}.")


def binary(name: str, op: Callable[..., Any], at_least: str, returns: str) -> Callable[[ArrayLike, ArrayLike], Array]:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        return op(*promote(name, x1, x2, at_least=at_least))

    return named(function, name, f"Returns {returns}.")
