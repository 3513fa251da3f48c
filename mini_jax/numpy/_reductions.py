"""Sums, products, extremes and truth over axes, with the forms that skip NaN."""

import builtins
import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.types import broadcast_shapes, canonicalize_axes, canonicalize_axis
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.conversion import convert_with_warning
from mini_jax._ops.promotion import as_array, refuse_out, require_free_order
from mini_jax._staged.fused import fused
from mini_jax.numpy._mixed_integers import saturated

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "max", "min", "minmax", "nanargmax", "nanargmin",
    "nanmax", "nanmin", "nanprod", "nansum", "prod", "ptp", "sum",
]  # fmt: skip

Axis = int | Sequence[int] | None

# The parameters of reductions that are not arrays.
reduction = fused("axis", "dtype", "out", "keepdims", "promote_integers", "out_sharding", "reduction_order")

_ON_BOOLEANS = {ops.reduce_sum: ops.reduce_or, ops.reduce_prod: ops.reduce_and}


def operand(caller: str, a: ArrayLike, out: None) -> Array:
    """Returns a function's first argument as an array, and refuses `out=`."""
    refuse_out(caller, out)
    return as_array(a, caller)


def axes_of(caller: str, x: Array, axis: Axis) -> tuple[int, ...]:
    return canonicalize_axes(concrete(axis, f"{caller} needs its axis; make that a static argument."), x.ndim, caller)


def along(caller: str, x: Array, axis: int | None) -> tuple[Array, int]:
    """Returns an array and one non-negative axis of it. `axis=None` flattens the array."""
    if axis is None:
        return ops.reshape(x, (x.size,)), 0
    return x, canonicalize_axis(
        concrete(axis, f"{caller} needs its axis; make that a static argument."), x.ndim, caller
    )


def masked(caller: str, x: Array, where: ArrayLike | None, skip_nan: bool = False) -> tuple[Array, Array | None]:
    """Returns an array and a mask of the same shape that marks the elements that count, or None if all do."""
    mask = None if where is None else as_array(where, caller)
    if mask is not None:
        if mask.aval.kind != "b" or mask.ndim > x.ndim:
            raise ValueError(f"{caller}: where= takes booleans that broadcast to {x.aval}, not {mask.aval}.")
        shape = broadcast_shapes([x.shape, mask.shape], caller)
        x, mask = ops.broadcast_to(x, shape), ops.broadcast_to(mask, shape)
    if skip_nan and x.aval.kind in dtypes.INEXACT:
        mask = ops.eq(x, x) if mask is None else ops.and_(mask, ops.eq(x, x))
    return x, mask


def fold(op: ops.Reduction, x: Array, axes: Sequence[int], mask: Array | None, keepdims: bool | None) -> Array:
    """Reduces the elements that `mask` marks. Where there are none, the result is the operation's identity."""
    result = op(x if mask is None else ops.select(mask, x, ops.scalar(op.identity(x.dtype), x.dtype)), sorted(axes))
    return ops.expand_dims(result, axes) if keepdims else result


def widened_integer(dtype: Any, promote_integers: bool = True) -> Any:
    """Returns the dtype of a sum for which none was asked."""
    kind = dtypes.kind(dtype)
    if kind not in dtypes.BITS:
        return dtype
    if not promote_integers:
        return dtypes.int32 if kind == "b" else dtype
    default = dtypes.default("u" if kind == "u" else "i")
    return dtype if dtypes.bits(dtype) > dtypes.bits(default) else default


def reduce(
    caller: str,
    op: ops.Reduction,
    a: ArrayLike,
    axis: Axis,
    dtype: DTypeLike | None,
    out: None,
    keepdims: bool,
    initial: ArrayLike | None,
    where: ArrayLike | None,
    promote_integers: bool = True,
    skip_nan: bool = False,
) -> Array:
    """NumPy's `ufunc.reduce`, for the reduction `op`."""
    x = operand(caller, a, out)
    axes, is_arithmetic = axes_of(caller, x, axis), op in _ON_BOOLEANS
    x, mask = masked(caller, x, where, skip_nan)
    if dtype is not None:
        result_dtype = working = dtypes.requested(dtype, caller)
    else:
        result_dtype = widened_integer(x.dtype, promote_integers) if is_arithmetic else x.dtype
        working = ops.accumulator(result_dtype) if is_arithmetic else result_dtype
    needs_element = op in (ops.reduce_max, ops.reduce_min) and initial is None
    if needs_element and (where is not None or builtins.any(x.shape[axis] == 0 for axis in axes)):
        cause = "where= may leave no elements" if where is not None else f"{x.aval} has no elements along {axes}"
        raise ValueError(f"{caller}: {cause}, so give the result for that case as initial=.")
    op = _ON_BOOLEANS.get(op, op) if working == dtypes.bool_ else op
    result = fold(op, convert_with_warning(x, working), axes, mask, keepdims)
    if initial is not None:
        if (start := as_array(initial, caller)).ndim:
            raise ValueError(f"{caller}: initial= takes one number, not {start.aval}.")
        if op in (ops.reduce_max, ops.reduce_min) and start.aval.kind in dtypes.INTEGER:
            start = saturated(start, working)
        result = op.combine(convert_with_warning(start, working), result)
    elif needs_element and mask is not None:
        result = ops.select(fold(ops.reduce_or, mask, axes, None, keepdims), result, math.nan)
    return ops.convert(result, result_dtype)


@reduction
def sum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
    *,
    out_sharding: Any = None,
    reduction_order: str | None = None,
) -> Array:
    """Returns the sum over `axis`. Narrow integers are widened unless `promote_integers` is off or `dtype` given."""
    require_free_order("sum", reduction_order)
    total = reduce("sum", ops.reduce_sum, a, axis, dtype, out, keepdims, initial, where, promote_integers)
    return ops.place(total, out_sharding, "sum")


@reduction
def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """Returns the product over `axis`. Integers are widened as in `sum`."""
    return reduce("prod", ops.reduce_prod, a, axis, dtype, out, keepdims, initial, where, promote_integers)


def _skipping_nan(name: str, op: ops.Reduction, doc: str) -> Any:
    def function(
        a: ArrayLike,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike | None = None,
        where: ArrayLike | None = None,
    ) -> Array:
        return reduce(name, op, a, axis, dtype, out, keepdims, initial, where, skip_nan=True)

    return as_reduction(function, name, doc)


def _extreme(name: str, op: ops.Reduction, doc: str) -> Any:
    def function(
        a: ArrayLike,
        axis: Axis = None,
        out: None = None,
        keepdims: bool = False,
        initial: ArrayLike | None = None,
        where: ArrayLike | None = None,
        *,
        out_sharding: Any = None,
        reduction_order: str | None = None,
    ) -> Array:
        require_free_order(name, reduction_order)
        result = reduce(name, op, a, axis, None, out, keepdims, initial, where, skip_nan=name.startswith("nan"))
        return ops.place(result, out_sharding, name)

    return as_reduction(function, name, doc)


def _truth(name: str, op: ops.Reduction, doc: str) -> Any:
    def function(
        a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False, *, where: ArrayLike | None = None
    ) -> Array:
        return reduce(name, op, a, axis, bool, out, keepdims, None, where)

    return as_reduction(function, name, doc)


def _position(name: str, op: Any, doc: str) -> Any:
    def function(a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None) -> Array:
        whole = operand(name, a, out)
        x, dim = along(name, whole, axis)
        if x.shape[dim] == 0:
            raise ValueError(f"{name}: {whole.aval} has no elements to choose from along that axis.")
        x, mask = masked(name, x, None, name.startswith("nan"))
        if mask is None:
            result = op(x, dim, dtypes.default("i"))
        else:
            best = ops.eq(x, fold(ops.reduce_max if op.largest else ops.reduce_min, x, [dim], mask, True))
            result = ops.select(ops.reduce_or(mask, [dim]), ops.argmax(best, dim, dtypes.default("i")), -1)
        return ops.expand_dims(result, axes_of(name, whole, axis)) if keepdims else result

    return as_reduction(function, name, doc)


def as_reduction(function: Any, name: str, doc: str) -> Any:
    """Makes one member of a family of reductions into a public function."""
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return reduction(function)


nansum = _skipping_nan("nansum", ops.reduce_sum, "Returns the sum over `axis`, with NaN counted as 0.")
nanprod = _skipping_nan("nanprod", ops.reduce_prod, "Returns the product over `axis`, with NaN counted as 1.")
max = _extreme("max", ops.reduce_max, "Returns the largest element over `axis`. Ties share the gradient equally.")
min = _extreme("min", ops.reduce_min, "Returns the smallest element over `axis`. Ties share the gradient equally.")
amax = _extreme("amax", ops.reduce_max, "Another name for `max`.")
amin = _extreme("amin", ops.reduce_min, "Another name for `min`.")
nanmax = _extreme("nanmax", ops.reduce_max, "Returns the largest number over `axis`, or NaN if there is none.")
nanmin = _extreme("nanmin", ops.reduce_min, "Returns the smallest number over `axis`, or NaN if there is none.")
all = _truth("all", ops.reduce_and, "Returns whether every element over `axis` is non-zero.")
any = _truth("any", ops.reduce_or, "Returns whether some element over `axis` is non-zero.")
argmax = _position("argmax", ops.argmax, "Returns the position of the first NaN, or else of the first maximum.")
argmin = _position("argmin", ops.argmin, "Returns the position of the first NaN, or else of the first minimum.")
nanargmax = _position("nanargmax", ops.argmax, "Returns the position of the first maximum, or -1 if all are NaN.")
nanargmin = _position("nanargmin", ops.argmin, "Returns the position of the first minimum, or -1 if all are NaN.")


def minmax(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    where: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Returns `min` and `max`. `initial` is one value for both, or a tuple with one for each."""
    x, starts = operand("minmax", a, out), initial if isinstance(initial, tuple) else (initial, initial)
    if len(starts) != 2:
        raise ValueError(f"minmax: initial= takes one number or a pair, not {len(starts)} numbers.")
    return min(x, axis, None, keepdims, starts[0], where), max(x, axis, None, keepdims, starts[1], where)


@reduction
def ptp(a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Array:
    """Returns the maximum less the minimum over `axis`, in the array's own dtype."""
    x = operand("ptp", a, out)
    return ops.sub(max(x, axis, keepdims=keepdims), min(x, axis, keepdims=keepdims))


@reduction
def count_nonzero(a: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """Returns how many elements over `axis` are not zero."""
    return sum(ops.convert(as_array(a, "count_nonzero"), dtypes.bool_), axis, keepdims=keepdims)
