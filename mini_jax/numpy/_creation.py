"""Arrays of one value, and identity matrices."""

from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_dim, canonicalize_shape, is_static
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.lax._creation import fill_array, filled, filled_like

__all__ = ["empty", "empty_like", "eye", "full", "full_like", "identity", "ones", "ones_like", "zeros", "zeros_like"]


def destination(device: Any, out_sharding: Any, caller: str) -> Any:
    """Returns whichever of a user's `device=` and `out_sharding=` is given."""
    if device is not None and out_sharding is not None:
        raise ValueError(f"{caller} takes device= or out_sharding=, not both.")
    return out_sharding if device is None else device


def _full(shape: Any, value: Any, dtype: Any, device: Any, out_sharding: Any, caller: str) -> Array:
    if type(dtype) is int:
        raise TypeError(
            f"{caller}: the dtype cannot be {dtype}. Write the shape as one tuple: {caller}((rows, columns))."
        )
    value = fill_array(value, dtypes.requested(float if dtype is None else dtype, caller), False, caller)
    return filled(canonicalize_shape(shape, caller), value, destination(device, out_sharding, caller), caller)


def zeros(shape: Any, dtype: DTypeLike | None = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """Returns an array of zeros, by default of the default float type."""
    return _full(shape, 0, dtype, device, out_sharding, "zeros")


def ones(shape: Any, dtype: DTypeLike | None = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """Returns an array of ones, by default of the default float type."""
    return _full(shape, 1, dtype, device, out_sharding, "ones")


def empty(shape: Any, dtype: DTypeLike | None = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """Returns an array of zeros: XLA has no uninitialised memory to give."""
    return _full(shape, 0, dtype, device, out_sharding, "empty")


def full(
    shape: Any, fill_value: ArrayLike, dtype: DTypeLike | None = None, *, device: Any = None, out_sharding: Any = None
) -> Array:
    """Returns `fill_value` broadcast to `shape`. Without `dtype`, a Python scalar gives a weakly typed array."""
    if dtype is not None:
        return _full(shape, fill_value, dtype, device, out_sharding, "full")
    value = as_array(fill_value, "full", 1)
    return filled(canonicalize_shape(shape, "full"), value, destination(device, out_sharding, "full"), "full")


def zeros_like(
    a: Any, dtype: DTypeLike | None = None, shape: Any = None, *, device: Any = None, out_sharding: Any = None
) -> Array:
    """Returns zeros, taking from `a` the shape, dtype and device that are not given."""
    return filled_like(a, 0, dtype, shape, destination(device, out_sharding, "zeros_like"), "zeros_like")


def ones_like(
    a: Any, dtype: DTypeLike | None = None, shape: Any = None, *, device: Any = None, out_sharding: Any = None
) -> Array:
    """Returns ones, taking from `a` the shape, dtype and device that are not given."""
    return filled_like(a, 1, dtype, shape, destination(device, out_sharding, "ones_like"), "ones_like")


def empty_like(prototype: Any, dtype: DTypeLike | None = None, shape: Any = None, *, device: Any = None) -> Array:
    """The same as `zeros_like`: XLA has no uninitialised memory to give."""
    return filled_like(prototype, 0, dtype, shape, device, "empty_like")


def full_like(
    a: Any,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    shape: Any = None,
    *,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """Returns `fill_value` broadcast, taking from `a` the shape, dtype and device that are not given."""
    return filled_like(a, fill_value, dtype, shape, destination(device, out_sharding, "full_like"), "full_like")


def matrix_shape(rows: Any, columns: Any, caller: str) -> tuple[Any, Any]:
    """Returns a user's `N` and `M`; the second defaults to the first."""
    rows = canonicalize_dim(rows, f"{caller}: the number of rows")
    columns = rows if columns is None else canonicalize_dim(columns, f"{caller}: the number of columns")
    if rows < 0 or columns < 0:
        raise ValueError(f"{caller}: a matrix cannot have {rows} rows and {columns} columns.")
    return rows, columns


def diagonal_offsets(shape: tuple[Any, Any], k: ArrayLike, caller: str) -> tuple[Array, Array]:
    """Returns the diagonal on which each element of a matrix lies, and a user's `k` in a dtype to compare with it."""
    k = as_array(max(-shape[0], min(k, shape[1])) if type(k) is int and is_static(*shape) else k, caller)
    if k.ndim or k.aval.kind not in dtypes.BITS:
        raise ValueError(f"{caller}: k must be one integer, not {k.aval}.")
    index = dtypes.default("i")
    return ops.sub(ops.iota(index, shape, 1), ops.iota(index, shape, 0)), ops.convert(k, index)


@fused("shape", "dtype")
def _eye(shape: tuple[Any, Any], k: ArrayLike, dtype: Any) -> Array:
    return ops.convert(ops.eq(*diagonal_offsets(shape, k, "eye")), dtype)


def eye(N: Any, M: Any = None, k: ArrayLike = 0, dtype: DTypeLike | None = None, *, device: Any = None) -> Array:
    """Returns an `N` by `M` matrix with ones on diagonal `k`, which may be traced, and zeros elsewhere."""
    dtype = dtypes.requested(float if dtype is None else dtype, "eye")
    return ops.place(_eye(matrix_shape(N, M, "eye"), k, dtype), device, "eye")


def identity(n: Any, dtype: DTypeLike | None = None) -> Array:
    """Returns the `n` by `n` identity matrix."""
    return eye(n, dtype=dtype)
