"""Running sums and products."""

from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import replaced
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.conversion import convert_with_warning
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.numpy._reductions import along, as_reduction, operand, widened_integer

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum", "nancumprod", "nancumsum"]


def _accumulate(op: ops.Cumulative, x: Array, axis: int, dtype: Any) -> Array:
    if dtype == dtypes.bool_:
        op = ops.cummax if op is ops.cumsum else ops.cummin
    return op(convert_with_warning(x, dtype), axis)


def _running(name: str, op: ops.Cumulative, doc: str) -> Any:
    def function(a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: None = None) -> Array:
        x = operand(name, a, out)
        x, axis = along(name, x if x.ndim else ops.reshape(x, (1,)), axis)
        if name.startswith("nan") and x.aval.kind in dtypes.INEXACT:
            x = ops.select(ops.eq(x, x), x, op.identity(x.dtype))
        own = dtypes.default("i") if x.aval.kind == "b" else x.dtype
        return _accumulate(op, x, axis, own if dtype is None else dtypes.requested(dtype, name))

    return as_reduction(function, name, doc)


cumsum = _running("cumsum", ops.cumsum, "Returns the running sum along `axis`. Narrow integers are not widened.")
cumprod = _running("cumprod", ops.cumprod, "Returns the running product along `axis`. Narrow integers are not widened.")
nancumsum = _running("nancumsum", ops.cumsum, "Like `cumsum`, with NaN counted as 0.")
nancumprod = _running("nancumprod", ops.cumprod, "Like `cumprod`, with NaN counted as 1.")


def _standard(caller: str, op: ops.Cumulative, a: ArrayLike, axis: int | None, dtype: Any, with_initial: bool) -> Array:
    x = as_array(a, caller)
    if x.ndim == 0 or (axis is None and x.ndim > 1):
        raise ValueError(f"{caller} takes a vector, or an array with more axes and an axis=, but got {x.aval}.")
    x, axis = along(caller, x, axis)
    dtype = widened_integer(x.dtype) if dtype is None else dtypes.requested(dtype, caller)
    padding = replaced([(0, 0, 0)] * x.ndim, axis, (int(with_initial), 0, 0))
    return ops.pad(_accumulate(op, x, axis, dtype), ops.scalar(op.identity(dtype), dtype), padding)


@fused("axis", "dtype", "include_initial")
def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """Returns the running sum along `axis`, after a 0 if `include_initial`. Integers are widened as in `sum`."""
    return _standard("cumulative_sum", ops.cumsum, x, axis, dtype, include_initial)


@fused("axis", "dtype", "include_initial")
def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """Returns the running product along `axis`, after a 1 if `include_initial`. Integers are widened as in `prod`."""
    return _standard("cumulative_prod", ops.cumprod, x, axis, dtype, include_initial)
