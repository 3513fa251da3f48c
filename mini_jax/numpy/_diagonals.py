"""Diagonals and triangles of matrices."""

from typing import Any

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import Tracer, concrete, untraced
from mini_jax._core.types import canonicalize_axes, canonicalize_dim, is_static, max_dim, min_dim, without
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, promote_dtypes, refuse_out
from mini_jax._staged.fused import fused
from mini_jax.numpy._creation import diagonal_offsets, matrix_shape
from mini_jax.numpy._shapes import ravel

__all__ = ["diag", "diagflat", "diagonal", "trace", "tri", "tril", "triu", "vander"]


@fused("shape", "dtype")
def _tri(shape: tuple[Any, Any], k: ArrayLike, dtype: Any) -> Array:
    return ops.convert(ops.le(*diagonal_offsets(shape, k, "tri")), dtype)


def tri(N: int, M: int | None = None, k: ArrayLike = 0, dtype: DTypeLike | None = None) -> Array:
    """Returns an `N` by `M` matrix with ones on and below diagonal `k`, and zeros above."""
    return _tri(matrix_shape(N, M, "tri"), k, dtypes.requested(float if dtype is None else dtype, "tri"))


def _matrices(m: ArrayLike, caller: str) -> Array:
    x = as_array(m, caller)
    if x.ndim < 2:
        raise ValueError(f"{caller} needs at least two dimensions, which {x.aval} does not have.")
    return x


def _masked(x: Array, compare: Any, k: ArrayLike, caller: str) -> Array:
    """Zeroes the elements of each matrix whose diagonal does not compare true with `k`."""
    return ops.select(compare(*diagonal_offsets(x.shape[-2:], k, caller)), x, ops.zeros(x.aval.update(shape=())))


@fused()
def tril(m: ArrayLike, k: ArrayLike = 0) -> Array:
    """Returns each matrix of the last two axes with zeros above diagonal `k`, which may be traced."""
    return _masked(_matrices(m, "tril"), ops.le, k, "tril")


@fused()
def triu(m: ArrayLike, k: ArrayLike = 0) -> Array:
    """Returns each matrix of the last two axes with zeros below diagonal `k`, which may be traced."""
    return _masked(_matrices(m, "triu"), ops.ge, k, "triu")


def _known_offset(k: Any, caller: str) -> int:
    return canonicalize_dim(
        concrete(k, f"{caller} needs the offset, as it decides the shape."), f"{caller}: the offset"
    )


def _with_last(a: ArrayLike, axis1: int, axis2: int, caller: str) -> Array:
    x = _matrices(a, caller)
    axes = canonicalize_axes((axis1, axis2), x.ndim, caller)
    return ops.transpose(x, without(range(x.ndim), axes) + axes)


@fused("k", "axis1", "axis2", "caller")
def _diagonal(a: ArrayLike, k: int, axis1: int, axis2: int, caller: str) -> Array:
    x = _with_last(a, axis1, axis2, caller)
    *batch, rows, columns = x.shape
    if not is_static(rows, columns):
        along = jnp.arange(max_dim(min_dim(rows + min(k, 0), columns - max(k, 0)), 0))
        return x[..., along - min(k, 0), along + max(k, 0)]
    count = min(rows + min(k, 0), columns - max(k, 0))
    first = max(k, -k * columns)
    start, limit = (first, first + (count - 1) * (columns + 1) + 1) if count > 0 else (0, 0)
    return ops.slice_axis(ops.reshape(x, (*batch, rows * columns)), start, limit, len(batch), columns + 1)


def diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """Returns a diagonal of the matrices that two axes span, along a new last axis."""
    return _diagonal(a, _known_offset(offset, "diagonal"), axis1, axis2, "diagonal")


@fused("k")
def _diagonal_matrix(v: Array, k: int) -> Array:
    size = v.size + abs(k)
    column = ops.pad(v, ops.zeros(v.aval.update(shape=())), [(max(-k, 0), max(k, 0), 0)])
    return _masked(ops.broadcast_in_dim(column, (size, size), [0]), ops.eq, k, "diag")


def diag(v: ArrayLike, k: int = 0) -> Array:
    """Returns diagonal `k` of a matrix; or, for a vector, the square matrix that has it as that diagonal."""
    x, k = as_array(v, "diag"), _known_offset(k, "diag")
    if x.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, not {x.aval}. For a batch, use diagonal or vmap.")
    return _diagonal_matrix(x, k) if x.ndim == 1 else _diagonal(x, k, 0, 1, "diag")


def diagflat(v: ArrayLike, k: int = 0) -> Array:
    """Returns the square matrix with all the elements of `v` on diagonal `k`."""
    return _diagonal_matrix(ravel(as_array(v, "diagflat")), _known_offset(k, "diagflat"))


def trace(
    a: ArrayLike,
    offset: ArrayLike = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    out: None = None,
) -> Array:
    """Returns the sum along a diagonal of the matrices that two axes span. `offset` may be traced."""
    refuse_out("trace", out)
    if isinstance(untraced(offset), Tracer):
        return jnp.sum(_masked(_with_last(a, axis1, axis2, "trace"), ops.eq, offset, "trace"), (-2, -1), dtype)
    return jnp.sum(_diagonal(a, _known_offset(offset, "trace"), axis1, axis2, "trace"), -1, dtype)


@fused("columns", "increasing")
def _vander(x: Array, columns: int, increasing: bool) -> Array:
    (x,) = promote_dtypes("vander", x, at_least=dtypes.NUMBER)
    powers = ops.iota(dtypes.int32, (1, columns), 1)
    powers = powers if increasing else ops.sub(columns - 1, powers)
    # Squaring and multiplying is exact for integers, and has a derivative at zero.
    result, factor = ops.full((x.size, columns), 1, x.dtype), ops.reshape(x, (x.size, 1))
    for bit in range(max(columns - 1, 0).bit_length()):
        result = ops.mul(result, ops.select(ops.ne(ops.and_(powers, 1 << bit), 0), factor, 1))
        factor = ops.mul(factor, factor)
    return result


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """Returns the Vandermonde matrix: `N` columns of the powers of a vector, by default from the highest down."""
    x = as_array(x, "vander")
    if x.ndim != 1:
        raise ValueError(f"vander takes a vector, not {x.aval}.")
    N = concrete(N, "vander needs N, as it decides the shape.")
    return _vander(x, matrix_shape(x.size, N, "vander")[1], increasing)
