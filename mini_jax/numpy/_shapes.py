"""Asking for an array's shape, changing it, and reordering its axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import errors
from mini_jax._core import types
from mini_jax._core.array import Array, is_array_like
from mini_jax._core.propagation import joined
from mini_jax._core.sharing import distinct, new_result
from mini_jax._core.types import canonicalize_axes, canonicalize_axis, canonicalize_shape, without
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._ops.sizes.dimensions import are_equal
from mini_jax.lax import _structural
from mini_jax.lax._creation import filled
from mini_jax.lax._structural import integers

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "expand_dims",
    "matrix_transpose", "moveaxis", "ndim", "permute_dims", "ravel", "reshape", "rollaxis", "shape", "size", "squeeze",
    "swapaxes", "transpose",
]  # fmt: skip


def one_or_more(value: Any, what: str) -> tuple[int, ...]:
    """Returns a user's integer, or sequence of them, as a tuple. `what` names one of them."""
    several = isinstance(value, tuple | list) or (type(value) is not int and np.iterable(value))
    return integers(value if several else (value,), what)


def _shape(a: Any, caller: str) -> tuple[int, ...]:
    if hasattr(a, "shape"):
        return tuple(a.shape)
    if is_array_like(a):
        return () if isinstance(a, int) else as_array(a, caller).shape
    errors.warn(
        f"{caller} is for arrays and scalars; for a {type(a).__name__}, use numpy.{caller}.", DeprecationWarning
    )
    return np.shape(a)


def shape(a: ArrayLike) -> tuple[int, ...]:
    """Returns the size of each dimension of an array or a scalar."""
    return _shape(a, "shape")


def ndim(a: ArrayLike) -> int:
    """Returns the number of dimensions of an array or a scalar."""
    return len(_shape(a, "ndim"))


def size(a: ArrayLike, axis: int | Sequence[int] | None = None) -> int:
    """Returns the number of elements, in all or along the given axes."""
    dims = _shape(a, "size")
    return math.prod([dims[i] for i in canonicalize_axes(axis, len(dims), "size")])


def _resolved(x: Array, shape: tuple) -> tuple:
    """Replaces a size of -1 with the one that the number of elements implies."""
    known = [n for n in shape if n != -1]
    if len(known) < len(shape) - 1 or any([n < 0 for n in known]):
        raise TypeError(f"reshape: one size may be -1, and no other negative, so {shape} is not a shape.")
    rest = math.prod(known)
    if rest == 0 or x.aval.size % rest != 0:
        raise TypeError(f"reshape: no single size in place of -1 gives {shape} the {x.size} elements of {x.aval}.")
    return tuple([x.aval.size // rest if n == -1 else n for n in shape])


def _reshape(x: Array, shape: tuple, order: str, caller: str) -> Array:
    if order == "C":
        return ops.reshape(x, shape)
    if order == "F":
        return transpose(ops.reshape(transpose(x), shape[::-1]))
    error = NotImplementedError if order == "A" or (order, caller) == ("K", "ravel") else ValueError
    raise error(f"{caller}: order must be 'C' or 'F', not {order!r}; an array has no visible layout to keep.")


def reshape(a: ArrayLike, shape: Any, order: str = "C", *, copy: bool | None = None, out_sharding: Any = None) -> Array:
    """Returns the elements in a new shape, one size of which may be -1. `copy` matters only for donation."""
    x, shape = as_array(a, "reshape"), one_or_more(shape, "reshape: each size")
    if any([size < 0 for size in shape if type(size) is int]):
        shape = _resolved(x, shape)
    result = ops.place(_reshape(x, shape, order, "reshape"), out_sharding, "reshape")
    return distinct(x) if copy and result is x else result


@new_result
def ravel(a: ArrayLike, order: str = "C", *, out_sharding: Any = None) -> Array:
    """Returns the elements as a vector."""
    x = as_array(a, "ravel")
    return ops.place(_reshape(x, (x.aval.size,), order, "ravel"), out_sharding, "ravel")


def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """Returns `a` with its axes in the given order, or by default reversed."""
    x = as_array(a, "transpose")
    rank = x.aval.ndim
    if axes is None:
        return ops.transpose(x, range(rank - 1, -1, -1))
    return ops.transpose(
        x, [canonicalize_axis(i, rank, "transpose") for i in one_or_more(axes, "transpose: each axis")]
    )


def permute_dims(a: ArrayLike, /, axes: tuple[int, ...]) -> Array:
    """Returns `a` with its axes in the given order: the Array API's name for `transpose`."""
    return transpose(as_array(a, "permute_dims"), axes)


def matrix_transpose(x: ArrayLike, /) -> Array:
    """Returns `x` with its last two axes swapped."""
    x = as_array(x, "matrix_transpose")
    if (rank := x.aval.ndim) < 2:
        raise ValueError(f"matrix_transpose needs at least two dimensions, which {x.aval} does not have.")
    return ops.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


@new_result
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Array:
    """Returns `a` with two axes exchanged."""
    x = as_array(a, "swapaxes")
    order = list(range(x.aval.ndim))
    i, j = canonicalize_axis(axis1, len(order), "swapaxes"), canonicalize_axis(axis2, len(order), "swapaxes")
    order[i], order[j] = j, i
    return ops.transpose(x, order)


@new_result
def moveaxis(a: ArrayLike, source: int | Sequence[int], destination: int | Sequence[int]) -> Array:
    """Returns `a` with some axes at new positions, and the others in their old order."""
    x = as_array(a, "moveaxis")
    sources, targets = canonicalize_axes(source, x.ndim, "moveaxis"), canonicalize_axes(destination, x.ndim, "moveaxis")
    if len(sources) != len(targets):
        raise ValueError(f"moveaxis needs one destination for each source, but got {source} and {destination}.")
    order = list(without(range(x.ndim), sources))
    for target, axis in sorted(zip(targets, sources)):
        order.insert(target, axis)
    return ops.transpose(x, order)


@new_result
def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Array:
    """Returns `a` with one axis moved to just before the axis `start`. `moveaxis` is easier to reason about."""
    x = as_array(a, "rollaxis")
    axis = canonicalize_axis(axis, x.ndim, "rollaxis")
    start = x.ndim if start == x.ndim else canonicalize_axis(start, x.ndim, "rollaxis")
    return ops.moveaxis(x, axis, start - (start > axis))


def _is_one(size: Any) -> bool:
    if not isinstance(answer := are_equal(size, 1), bool):
        raise ValueError(f"squeeze: whether the size {size} is 1 depends on the data. Name the axes to remove.")
    return answer


@new_result
def squeeze(a: ArrayLike, axis: int | Sequence[int] | None = None) -> Array:
    """Returns `a` without the given axes of size 1, or by default without all such axes."""
    x = as_array(a, "squeeze")
    return _structural.squeeze(x, [i for i, n in enumerate(x.shape) if _is_one(n)] if axis is None else axis)  # type: ignore[arg-type]


@new_result
def expand_dims(a: ArrayLike, axis: int | Sequence[int]) -> Array:
    """Returns `a` with axes of size 1 at the given positions of the result."""
    return _structural.expand_dims(a, one_or_more(axis, "expand_dims: each axis"))


def broadcast_to(array: ArrayLike, shape: Any, *, out_sharding: Any = None) -> Array:
    """Returns `array` repeated along new leading axes, and along those of size 1, to fill `shape`."""
    caller = "broadcast_to"
    return filled(canonicalize_shape(shape, caller), as_array(array, caller), out_sharding, caller)


def broadcast_shapes(*shapes: Any) -> tuple[int, ...]:
    """Returns the shape to which arrays of all these shapes broadcast."""
    return _structural.broadcast_shapes(*shapes)


@new_result
def broadcast_arrays(*args: ArrayLike) -> list[Array]:
    """Returns the arrays broadcast to one shape. Each keeps its dtype."""
    arrays = as_arrays("broadcast_arrays", *args)
    common = types.broadcast_shapes([x.aval.shape for x in arrays], "broadcast_arrays")
    results = [ops.broadcast_to(x, common) for x in arrays]
    if not any([x.aval.mesh_type.splitting for x in results]):
        return results
    split = joined(*[x.aval.update(mesh_type=x.aval.mesh_type.without_sums()) for x in results]).explicit
    return [x if x.aval.mesh_type.unreduced else ops.typed_like(x, x.aval.update(sharding=split)) for x in results]


def _each_reshaped(arrays: Sequence[ArrayLike], widen: Callable[[tuple], tuple], caller: str) -> Any:
    results = [ops.reshape(x, widen(x.aval.shape)) for x in as_arrays(caller, *arrays)]
    return results[0] if len(results) == 1 else results


@new_result
def atleast_1d(*arys: ArrayLike) -> Any:
    """Returns the argument with a scalar made a vector; or, for several arguments, a list."""
    return _each_reshaped(arys, lambda dims: dims or (1,), "atleast_1d")


@new_result
def atleast_2d(*arys: ArrayLike) -> Any:
    """Returns the argument with a scalar or vector made one row; or, for several arguments, a list."""
    return _each_reshaped(arys, lambda dims: (1,) * (2 - len(dims)) + dims, "atleast_2d")


@new_result
def atleast_3d(*arys: ArrayLike) -> Any:
    """Returns the argument with (n,) made (1, n, 1) and (m, n) made (m, n, 1); or, for several arguments, a list."""
    return _each_reshaped(arys, lambda dims: (1,) * (2 - len(dims)) + dims + (1,) * (len(dims) < 3), "atleast_3d")
