"""How the special functions and the distributions take their arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._ops.promotion import promote

F = TypeVar("F", bound=Callable)


def inexact(caller: str, *args: Any) -> Sequence[Array]:
    """Returns the arguments in one floating-point or complex dtype."""
    return promote(caller, *args, at_least=INEXACT)


def real(caller: str, *args: Any, error: type[Exception] = TypeError) -> Sequence[Array]:
    """Returns the arguments in one floating-point dtype. `error` is the class that JAX raises for complex ones."""
    arrays = inexact(caller, *args)
    if arrays[0].aval.kind == "c":
        raise error(f"{caller} takes real numbers, not {arrays[0].dtype}.")
    return arrays


def rounded_once(fun: F) -> F:
    """Decorates, beneath `fused`, a function whose intermediates would overflow or cancel in fewer than 32 bits.

    If its result would have such a dtype, it works in float32 and the result is rounded.
    """

    @functools.wraps(fun)
    def call(*args: Any, **kwargs: Any) -> Array:
        arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, Array) and x.aval.kind in INEXACT]
        found = {x.dtype for x in arrays if x.aval.kind == "c" or not x.weak_type}
        if len(found) != 1 or (wide := ops.accumulator(narrow := found.pop())) == narrow:
            return fun(*args, **kwargs)

        def widen(x: Any) -> Any:
            return ops.convert(x, wide) if isinstance(x, Array) and x.dtype == narrow else x

        return ops.convert(fun(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()}), narrow)

    return cast(F, call)
