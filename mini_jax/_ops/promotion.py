"""Turning users' arguments into arrays of one dtype, by NumPy's conventions and JAX's lattice."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import config, errors
from mini_jax._core import dtypes
from mini_jax._core.array import Array, to_array
from mini_jax._core.dtypes import PYTHON_KINDS

# For each type of Python scalar, the kinds of array whose dtype it takes on in every promotion mode.
_YIELDS_TO: dict[type, str] = {int: dtypes.NUMBER, float: dtypes.INEXACT, complex: dtypes.COMPLEX}
_LIFTS = {
    dtypes.ANY: lambda dtype: dtype,
    dtypes.NUMBER: lambda dtype: dtypes.int32 if dtype == dtypes.bool_ else dtype,
    dtypes.INEXACT: dtypes.to_inexact,
    dtypes.COMPLEX: dtypes.to_complex,
}


def as_array(x: Any, caller: str, position: int | None = None) -> Array:
    """Returns one argument of a library function as an array. Lists are refused, as they would be traced slowly."""
    if isinstance(x, Array):
        return x
    try:
        return to_array(x, f"{caller}: " + ("the argument" if position is None else f"argument {position + 1}"))
    except TypeError as error:
        raise errors.located(error) from None


def as_arrays(caller: str, *args: Any) -> list[Array]:
    return [x if isinstance(x, Array) else as_array(x, caller, i) for i, x in enumerate(args)]


def refuse_out(caller: str, out: Any, error: type[Exception] = NotImplementedError) -> None:
    """Raises if NumPy's `out=` argument was given."""
    if out is not None:
        raise errors.located(error(f"{caller}: arrays are immutable, so there is no out=. Use the result."))


def promote_dtypes(caller: str, *args: Any, at_least: str = dtypes.ANY) -> list[Array]:
    """Returns the arguments as arrays of their common dtype.

    `at_least` is NUMBER to lift booleans to integers, INEXACT to lift both to floats, or COMPLEX.
    """
    operands = [
        x if isinstance(x, Array) or type(x) in PYTHON_KINDS else as_array(x, caller, i) for i, x in enumerate(args)
    ]
    types = [(x.aval.dtype, x.aval.weak_type) if isinstance(x, Array) else dtypes.type_of(x) for x in operands]
    try:
        dtype, weak = dtypes.join(types)
    except errors.TypePromotionError as error:
        raise errors.located(type(error)(f"{caller}: {error}")) from None
    if (kind := dtypes.kind(dtype)) == "0":
        raise TypeError(f"{caller} does not take float0, the tangent of an integer, which holds no numbers.")
    if kind not in at_least and kind != "x":
        weak, dtype = weak and kind != "b", dtypes.permitted(_LIFTS[at_least](dtype))
    return [
        ops.scalar(x, dtype, weak)
        if not isinstance(x, Array)
        else x
        if x.aval.dtype == dtype and (weak or not x.aval.weak_type)
        else ops.convert(x, dtype, weak)
        for x in operands
    ]


def no_weaker_than(result: Array, *args: Any) -> Array:
    """Returns `result`, strongly typed if one of the arguments is, whatever their promotion gave."""
    if result.weak_type and not all(type(x) in PYTHON_KINDS or to_array(x).weak_type for x in args):
        return ops.convert(result, result.dtype)
    return result


def widened(x: Array) -> Array:
    """Returns a float of fewer than 32 bits as float32, in which steps towards a result that fits do not overflow."""
    return ops.convert(x, dtypes.float32) if ops.accumulator(x.dtype) != x.dtype else x


def in_32_bits(function: Callable[..., Array], *arrays: Array) -> Array:
    """Applies a function to `widened` arrays of one dtype, and rounds its result to that dtype again."""
    result = function(*map(widened, arrays))
    is_narrow = ops.accumulator(dtype := arrays[0].dtype) != dtype
    return ops.convert(result, dtype, all(x.weak_type for x in arrays)) if is_narrow else result


def check_ranks(caller: str, arrays: Sequence[Any]) -> None:
    """Warns or raises, if the user has asked for that, when arrays of different rank are to be broadcast."""
    mode = config.numpy_rank_promotion.value
    if mode != "allow" and len({x.ndim for x in arrays} - {0}) > 1:
        shapes = " and ".join(str(x.shape) for x in arrays)
        message = f"{caller}: the shapes {shapes} differ in rank, and jax_numpy_rank_promotion is {mode!r}."
        message += " Add axes with x[None]."
        if mode == "raise":
            raise errors.located(ValueError(message))
        errors.warn(message)


def promote(caller: str, *args: Any, at_least: str = dtypes.ANY) -> Sequence[Array]:
    """`promote_dtypes` and `check_ranks`: all that the operands of an elementwise operation need."""
    if isinstance(x := args[0], Array) and (aval := x.aval).kind in at_least:  # The common cases, quickly.
        if len(args) == 1:
            return args
        if len(args) == 2:
            y = args[1]
            if isinstance(y, Array):
                if y.aval.dtype is aval.dtype and (y.aval.ndim == aval.ndim or not y.aval.ndim or not aval.ndim):
                    return args
            elif aval.kind in _YIELDS_TO.get(type(y), "") and not aval.weak_type:
                return x, ops.scalar(y, aval.dtype, True)
    arrays = promote_dtypes(caller, *args, at_least=at_least)
    check_ranks(caller, arrays)
    return arrays


def require_free_order(caller: str, order: Any) -> None:
    """Checks a `reduction_order`. XLA always chooses the order, which is what None and "unordered" ask for."""
    if order is not None and order != "unordered":
        raise ValueError(f"{caller}: reduction_order is None or 'unordered', not {order!r}; XLA chooses the order.")
