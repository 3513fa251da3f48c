"""What the elementwise functions share, so that the usual one is a line of a table."""

import functools
import math
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mini_jax import _ops as ops
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.sharing import distinct
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, in_32_bits, promote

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


def is_beyond(number: Any, x: Array) -> bool:
    """Whether `number` is a Python integer that the integer dtype of `x` cannot hold."""
    if type(number) is not int or x.aval.kind not in dtypes.INTEGER:
        return False
    low, high = dtypes.integer_range(x.dtype)
    return not low <= number <= high


def wraps_last(function: F) -> F:
    """Decorates a function that a wrapped operand would derail, so that `x % 256` is right for a uint8 `x`.

    Beside a Python integer that its narrow dtype cannot hold, an array is widened, and the result narrowed again.
    """

    @functools.wraps(function)
    def call(x1: Any, x2: Any, /) -> Any:
        if (type(x1) is int) is (type(x2) is int):
            return function(x1, x2)
        first = type(x2) is int
        x, number = as_array(x1 if first else x2, function.__name__, 1 - first), x2 if first else x1
        if not is_beyond(number, x) or dtypes.bits(x.dtype) >= 32:
            return function(x, number) if first else function(number, x)
        wide = ops.convert(x, dtypes.int32)
        result = function(wide, number) if first else function(number, wide)
        return tree.map(lambda y: ops.convert(y, x.dtype), result)

    return cast(F, call)


def escapes_float16(number: Any, x: Any) -> bool:
    """Whether `x` is of float16, and `number` is a Python number that would become infinite or lose digits in it."""
    is_pair = type(number) in (int, float) and getattr(x, "dtype", None) is dtypes.float16
    return is_pair and (0 < abs(number) < 2**-14 or 65504 < abs(number) < math.inf)


def scales_widely(function: F) -> F:
    """Decorates a product or a quotient, so that `x / 70000` is not 0 for a float16 `x`."""

    @functools.wraps(function)
    def call(x1: Any, x2: Any, /) -> Any:
        if escapes_float16(x2, x1):
            return in_32_bits(lambda x: function(x, x2), as_array(x1, function.__name__))
        if escapes_float16(x1, x2):
            return in_32_bits(lambda x: function(x1, x), as_array(x2, function.__name__))
        return function(x1, x2)

    return cast(F, call)


def unary(name: str, op: Callable[..., Any], at_least: str, returns: str) -> Callable[[ArrayLike], Array]:
    def function(x: ArrayLike, /) -> Array:
        if isinstance(x, Array) and x.aval.kind in at_least:
            return distinct(x) if (result := op(x)) is x else result
        return op(*promote(name, x, at_least=at_least))

    return named(function, name, f"Returns {returns}.")


def binary(name: str, op: Callable[..., Any], at_least: str, returns: str) -> Callable[[ArrayLike, ArrayLike], Array]:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        return op(*promote(name, x1, x2, at_least=at_least))

    return named(function, name, f"Returns {returns}.")
