"""Choosing each element from one of several arrays."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.sharing import new_result
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, promote_dtypes
from mini_jax.numpy._arithmetic import maximum, minimum
from mini_jax.numpy._logic import truth

__all__ = ["clip", "piecewise", "select", "where"]


def where(
    condition: ArrayLike,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    /,
    *,
    size: int | None = None,
    fill_value: Any = None,
) -> Any:
    """Returns `x` where the condition holds and `y` elsewhere. Given only a condition, it is `nonzero`.

    In reverse mode, a NaN or infinite derivative on the side that is not chosen does not reach the gradient.
    """
    if x is None and y is None:
        return jnp.nonzero(as_array(condition, "where", 0), size=size, fill_value=fill_value)
    if x is None or y is None:
        raise ValueError("where takes both of x and y, or neither.")
    if size is not None or fill_value is not None:
        raise ValueError("where: size and fill_value belong to the form that takes only a condition.")
    return ops.select(truth(as_array(condition, "where", 0)), *promote_dtypes("where", x, y))


@new_result
def clip(arr: ArrayLike | None = None, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """Returns `arr` limited to the given bounds, either of which may be None. If they cross, `max` wins."""
    if arr is None:
        raise ValueError("clip needs an array to clip.")
    x = as_array(arr, "clip")
    low, high = (b if b is None or type(b) in (int, float) else as_array(b, "clip") for b in (min, max))
    if any(isinstance(value, Array) and value.aval.kind == "c" for value in (x, low, high)):
        raise ValueError("clip takes real numbers. Clip the real and imaginary parts, or the magnitude.")
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Array:
    """Returns for each element the choice whose condition is the first to hold, or else `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(
            f"select needs one choice for each condition, and at least one, but has {len(condlist)} conditions "
            f"and {len(choicelist)} choices."
        )
    *choices, result = promote_dtypes("select", *choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices))):
        result = ops.select(truth(as_array(condition, "select")), choice, result)
    return result


def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[ArrayLike | Callable], *args: Any, **kw: Any) -> Array:
    """Returns for each element the function or value whose condition is the last to hold, in the dtype of `x`.

    One more function than conditions serves where none holds; otherwise the result there is 0. Every function is
    traced on one element, and computed on all of them.
    """
    x, conditions = as_array(x, "piecewise"), jnp.array(condlist, bool, ndmin=1)
    if len(funclist) - len(conditions) not in (0, 1) and conditions.shape == x.shape:
        conditions = conditions[None]  # One condition, given without a list around it.
    if len(funclist) - len(conditions) not in (0, 1):
        count = len(conditions)
        raise ValueError(f"piecewise: {count} conditions need {count} or {count + 1} functions, not {len(funclist)}.")

    def piece(function: Any) -> Array:
        value = jnp.vectorize(lambda item: function(item, *args, **kw))(x) if callable(function) else function
        return ops.convert(as_array(value, "piecewise"), x.dtype)

    result = piece(funclist[-1] if len(funclist) > len(conditions) else 0)
    for condition, function in zip(conditions, funclist):
        result = ops.select(condition, piece(function), result)
    return ops.broadcast_to(result, x.shape)
