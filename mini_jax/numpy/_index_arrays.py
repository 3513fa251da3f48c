"""Making arrays of indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array, from_numpy
from mini_jax._core.sharing import new_result
from mini_jax._core.tracing import concrete
from mini_jax._core.types import (
    broadcast_shapes,
    canonicalize_dim,
    canonicalize_shape,
    is_static,
    max_dim,
    reaches,
    replaced,
)
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array, as_arrays, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.numpy._take import within

__all__ = [
    "diag_indices", "diag_indices_from", "indices", "ix_", "mask_indices", "ravel_multi_index", "tril_indices",
    "tril_indices_from", "triu_indices", "triu_indices_from", "unravel_index",
]  # fmt: skip


def _known_int(value: Any, caller: str, name: str) -> Any:
    return canonicalize_dim(concrete(value, f"{caller} needs {name} to be known."), f"{caller}: {name}")


def _shape_of(arr: Any, caller: str) -> tuple:
    return arr.shape if hasattr(arr, "shape") else as_array(arr, caller).shape


@new_result
def ix_(*args: ArrayLike) -> tuple[Array, ...]:
    """Returns 1-d arrays, each along an axis of its own, so that together they index all their combinations."""
    mesh = []
    for axis, x in enumerate(as_arrays("ix_", *args)):
        if x.ndim != 1:
            raise ValueError(f"ix_ takes 1-d arrays, not {x.aval}.")
        if x.aval.kind == "b":
            x = as_array(np.flatnonzero(concrete(x, "ix_ needs a mask's values; pass positions instead.")), "ix_")
        x = ops.convert(x, dtypes.default("i")) if x.size == 0 else x
        mesh.append(ops.reshape(x, replaced((1,) * len(args), axis, x.size)))
    return tuple(mesh)


def indices(dimensions: Sequence[int], dtype: DTypeLike | None = None, sparse: bool = False) -> Any:
    """Returns each element's position along each axis of a grid: stacked, or if `sparse` as arrays that broadcast."""
    shape = canonicalize_shape([_known_int(dim, "indices", "each dimension") for dim in dimensions], "indices")
    dtype, unit = dtypes.requested(int if dtype is None else dtype, "indices"), (1,) * len(shape)
    grids = [ops.iota(dtype, replaced(unit, axis, dim) if sparse else shape, axis) for axis, dim in enumerate(shape)]
    return tuple(grids) if sparse else ops.stack(grids) if grids else ops.full([0], 0, dtype)


def diag_indices(n: int, ndim: int = 2) -> tuple[Array, ...]:
    """Returns the index of the main diagonal of an array with `ndim` axes of size `n`."""
    n, ndim = _known_int(n, "diag_indices", "n"), _known_int(ndim, "diag_indices", "ndim")
    if n < 0 or ndim < 0:
        raise ValueError(f"diag_indices: n and ndim cannot be negative, but are {n} and {ndim}.")
    return (ops.iota(dtypes.default("i"), [n]),) * ndim


def diag_indices_from(arr: ArrayLike) -> tuple[Array, ...]:
    """Returns the index of the main diagonal of `arr`."""
    shape = as_array(arr, "diag_indices_from").shape
    if len(shape) < 2 or len(set(shape)) > 1:
        raise ValueError(f"diag_indices_from needs two or more axes of one size, not the shape {shape}.")
    return diag_indices(shape[0], len(shape))


def _count_below(n: Any, k: Any, m: Any) -> Any:
    """Returns how many elements lie on or below diagonal `k`: an endless triangle, less what sticks out."""
    sides = [max_dim(side, 0) for side in (n + k, k, n + k - m, k - m)]
    return max_dim(sum(sign * (side * (side + 1) // 2) for sign, side in zip((1, -1, -1, 1), sides)), 0)


def _triangle(caller: str, n: Any, k: Any, m: Any) -> tuple[Array, Array]:
    n, k, m = (_known_int(value, caller, name) for value, name in zip((n, k, n if m is None else m), "nkm"))
    if not is_static(n, k, m):
        lower = caller == "tril_indices"
        count = _count_below(n, k, m) if lower else _count_below(m, -k, n)
        rows, columns = jnp.nonzero(jnp.tri(n, m, k, bool) if lower else ~jnp.tri(n, m, k - 1, bool), size=count)
        return rows, columns
    rows, columns = getattr(np, caller)(n, k, m)
    return from_numpy(rows, dtypes.default("i")), from_numpy(columns, dtypes.default("i"))


def _triangle_of(caller: str, arr: Any, k: int) -> tuple[Array, Array]:
    if len(shape := _shape_of(arr, caller)) != 2:
        raise ValueError(f"{caller} takes a matrix, not an array of shape {shape}.")
    return _triangle(caller.removesuffix("_from"), shape[0], k, shape[1])


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    """Returns the rows and columns of the elements on or below diagonal `k` of an `n` by `m` matrix."""
    return _triangle("tril_indices", n, k, m)


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Array, Array]:
    """Returns the rows and columns of the elements on or above diagonal `k` of an `n` by `m` matrix."""
    return _triangle("triu_indices", n, k, m)


def tril_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, Array]:
    """`tril_indices` for the shape of a matrix."""
    return _triangle_of("tril_indices_from", arr, k)


def triu_indices_from(arr: ArrayLike, k: int = 0) -> tuple[Array, Array]:
    """`triu_indices` for the shape of a matrix."""
    return _triangle_of("triu_indices_from", arr, k)


def mask_indices(
    n: int, mask_func: Callable[[ArrayLike, int], Array], k: int = 0, *, size: int | None = None
) -> tuple[Array, ...]:
    """Returns `nonzero` of `mask_func(ones, k)`, for an `n` by `n` matrix of ones."""
    return jnp.nonzero(
        mask_func(ops.full(canonicalize_shape((n, n), "mask_indices"), 1, dtypes.default("f")), k), size=size
    )


def ravel_multi_index(
    multi_index: Sequence[ArrayLike],
    dims: Sequence[int],
    mode: str = "raise",
    order: str = "C",
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """Returns the flat positions, in an array of shape `dims`, of the elements that one array for each axis names.

    The mode "raise" needs their values, so under `jit` use "wrap", "clip", or "ignore", which checks nothing. The
    result has their dtype by default.
    """
    caller = "ravel_multi_index"
    shape = [_known_int(dim, caller, "each dimension") for dim in dims]
    if len(multi_index) != len(shape):
        raise ValueError(f"{caller}: the shape {tuple(shape)} needs {len(shape)} index arrays, not {len(multi_index)}.")
    if order not in ("C", "F"):
        raise ValueError(f"{caller}: order must be 'C' or 'F', not {order!r}.")
    parts = as_arrays(caller, *multi_index)
    if dtype is None:
        dtype = dtypes.result_type(*parts) if parts else int
    dtype = dtypes.requested(dtype, caller)
    if dtypes.kind(dtype) not in dtypes.INTEGER:
        raise ValueError(f"{caller}: indices are integers, not {dtype}.")
    if any(part.aval.kind not in dtypes.INTEGER for part in parts):
        raise TypeError(f"{caller}: indices are integers, not {' and '.join(str(part.aval) for part in parts)}.")
    if reaches(math.prod(shape), dtypes.extreme(dtype, True) + 2):
        raise ValueError(
            f"{caller}: {dtype} cannot hold the positions in the shape {tuple(shape)}; give a wider dtype=."
        )
    flat = ops.full(broadcast_shapes([part.shape for part in parts], caller), 0, dtype)
    for axis, (part, dim) in enumerate(zip(parts, shape)):
        stride = math.prod(shape[axis + 1 :] if order == "C" else shape[:axis])
        position = ops.convert(part if mode == "ignore" else within(caller, part, dim, mode), dtype)
        flat = ops.add(flat, ops.mul(position, stride)) if dim > 1 else flat
    return flat


def unravel_index(indices: ArrayLike, shape: Any) -> tuple[Array, ...]:
    """Returns flat positions in an array of this shape as one array for each axis.

    Negative positions count from the end, and those out of bounds are clipped. The sizes may be traced.
    """
    flat = as_array(indices, "unravel_index")
    sizes = [shape] if getattr(shape, "ndim", None) == 0 or not np.iterable(shape) else list(shape)
    if any(np.ndim(size) for size in sizes):
        raise ValueError(f"unravel_index: the shape must be an integer or a sequence of them, not {shape}.")
    if flat.aval.kind not in dtypes.INTEGER:
        raise TypeError(f"unravel_index: positions are integers, not {flat.aval}.")
    sizes = [size if isinstance(size, Array) else canonicalize_dim(size, "unravel_index: a size") for size in sizes]
    if flat.size and any(type(size) is int and size <= 0 for size in sizes):
        raise ValueError(f"unravel_index: an array of shape {tuple(sizes)} has no positions.")
    arrays = [size for size in sizes if isinstance(size, Array)]
    flat = promote_dtypes("unravel_index", flat, *arrays)[0] if arrays else flat
    fits = all(isinstance(size, Array) or not reaches(size, dtypes.extreme(flat.dtype, True) + 2) for size in sizes)
    return tuple([ops.convert(part, flat.dtype, flat.weak_type) if fits else part for part in _unravel(flat, *sizes)])


@fused()
def _unravel(flat: Array, *sizes: ArrayLike) -> tuple[Array, ...]:
    rest = flat if dtypes.bits(flat.dtype) >= 32 else ops.convert(flat, dtypes.int32)
    dims = [ops.convert(as_array(size, "unravel_index"), rest.dtype, rest.weak_type) for size in sizes]
    digits = []
    for dim in reversed(dims):
        quotient, digit = ops.div(rest, dim), ops.rem(rest, dim)
        borrows = ops.lt(digit, 0)  # Division rounds towards zero.
        rest = ops.select(borrows, ops.sub(quotient, 1), quotient)
        digits.append(ops.select(borrows, ops.add(digit, dim), digit))
    above, below = ops.gt(rest, 0), ops.lt(rest, -1 if rest.aval.kind == "i" else 0)
    clipped = [ops.select(above, ops.sub(dim, 1), ops.select(below, 0, d)) for dim, d in zip(dims, digits[::-1])]
    return tuple(clipped)
