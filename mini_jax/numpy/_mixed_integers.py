"""Integers that promotion would change: uint32 beside int32, which wraps around, and large ones that become floats."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array, is_array_like
from mini_jax._ops.promotion import as_array, as_arrays, check_ranks, promote, widened
from mini_jax._staged.fused import fused
from mini_jax.numpy._tables import is_beyond


def _holds(dtype: Any, other: Any) -> bool:
    if dtypes.kind(dtype) not in dtypes.INTEGER:
        return False
    (low, high), (least, most) = dtypes.integer_range(dtype), dtypes.integer_range(other)
    return low <= least and most <= high


def _common(*arrays: Array) -> tuple[Any, bool]:
    return dtypes.join([dtypes.type_of(x) for x in arrays])


def _array_types(*args: Any) -> list[tuple[Any, bool]]:
    return [dtypes.type_of(x) for x in args if type(x) not in dtypes.PYTHON_KINDS and is_array_like(x)]


def would_wrap(x: Any, y: Any) -> bool:
    """Whether two arguments are integer arrays, one of which promotion could change."""
    types = _array_types(x, y)
    if len(types) < 2 or types[0][0] == types[1][0] or any(dtypes.kind(t) not in dtypes.INTEGER for t, _ in types):
        return False
    try:
        common = dtypes.join(types)[0]
    except ValueError:  # Promotion is about to raise this, in the caller's name.
        return False
    return not all(_holds(common, dtype) for dtype, _ in types)


@fused("width")
def _key(x: Array, width: int) -> Array:
    """Returns the high and the low bits as the parts of a complex number, each of which a float holds exactly."""
    x = ops.convert(x, dtypes.integer(width, x.aval.kind == "i"))
    low, real = ops.and_(x, 2 ** (width // 2) - 1), dtypes.to_inexact(x.dtype)
    return ops.complex(ops.convert(ops.sub(x, low), real), ops.convert(low, real))


def comparable(caller: str, x: Any, y: Any) -> list[Any]:
    """Returns two arguments in forms whose order survives promotion.

    Integers that `would_wrap` become complex keys, and a narrow float beside an integer array is widened.
    """
    types = _array_types(x, y)
    if len(types) < 2 or types[0][0] == types[1][0]:
        return [x, y]
    if not would_wrap(x, y):
        has_integers = any(dtypes.kind(dtype) in dtypes.INTEGER and not weak for dtype, weak in types)
        return list(map(widened, as_arrays(caller, x, y))) if has_integers else [x, y]
    arrays = as_arrays(caller, x, y)
    return [_key(z, max(32, *[dtypes.bits(each.dtype) for each in arrays])) for z in arrays]


def saturated(x: Array, dtype: Any, weak_type: bool = False) -> Array:
    """Converts `x`. An integer that an integer `dtype` cannot hold becomes the nearest that it can."""
    if x.aval.kind in dtypes.INTEGER and dtypes.kind(dtype) in dtypes.INTEGER:
        (low, high), (least, most) = dtypes.integer_range(dtype), dtypes.integer_range(x.dtype)
        x = ops.max(x, low) if least < low else x
        x = ops.min(x, high) if most > high else x
    return ops.convert(x, dtype, weak_type)


def promote_in_order(caller: str, x: Any, y: Any) -> Sequence[Array]:
    """`promote`, with no integer wrapping around, so that the larger of two never becomes the smaller."""
    if (type(x) is int) is not (type(y) is int):
        first = type(y) is int
        array, number = as_array(x if first else y, caller, 1 - first), y if first else x
        if is_beyond(number, array):
            bound = dtypes.extreme(array.dtype, number > 0)
            x, y = (array, bound) if first else (bound, array)
    elif would_wrap(x, y):
        arrays = as_arrays(caller, x, y)
        x, y = (saturated(z, *_common(*arrays)) for z in arrays)
    return promote(caller, x, y)


def difference(x: Array, y: Array, dtype: Any) -> Array:
    """Returns `x - y` in an inexact dtype. Integers are subtracted first, while they have all their digits."""
    if x.aval.kind not in dtypes.INTEGER or x.dtype != y.dtype:
        return ops.sub(ops.convert(x, dtype), ops.convert(y, dtype))
    gap = ops.convert(ops.sub(ops.max(x, y), ops.min(x, y)), dtypes.integer(dtypes.bits(x.dtype), False))
    return ops.select(ops.lt(x, y), ops.neg(gap := ops.convert(gap, dtype)), gap)


def magnitudes(caller: str, x: Any, y: Any) -> list[Array] | None:
    """Returns the sizes of a signed and an unsigned integer array, unsigned, if promotion would make both signed."""
    if not would_wrap(x, y) or dtypes.kind(common := _common(*(arrays := as_arrays(caller, x, y)))[0]) != "i":
        return None
    if all(z.aval.kind == "i" or z.weak_type for z in arrays):
        return None
    check_ranks(caller, arrays)
    unsigned = dtypes.integer(dtypes.bits(common), False)
    return [ops.convert(ops.abs(ops.convert(z, common)) if z.aval.kind == "i" else z, unsigned) for z in arrays]
