"""Products of vectors, matrices and tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import errors
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, broadcast_shapes, canonicalize_axes, canonicalize_axis, canonicalize_dim
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.contraction import DimensionNumbers
from mini_jax._ops.precision import canonical_precision
from mini_jax._ops.promotion import as_arrays, in_32_bits, promote_dtypes, refuse_out, require_free_order
from mini_jax._staged.fused import fused
from mini_jax._staged.spmd.axis_types import summed_at
from mini_jax.lax._products import PrecisionLike

__all__ = ["cross", "dot", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "vdot", "vecdot", "vecmat"]

_NO_AXES = (), ()


def product_type(caller: str, arrays: Sequence[Array], preferred: DTypeLike | None) -> tuple[Any, bool]:
    """Returns the `(dtype, weak_type)` of a product of the arrays."""
    if preferred is not None:
        return dtypes.requested(preferred, caller), False
    try:
        return dtypes.join([(x.aval.dtype, x.aval.weak_type) for x in arrays])
    except errors.TypePromotionError as error:
        raise errors.located(errors.TypePromotionError(f"{caller}: {error}")) from None


def _product(caller: str, x: Array, y: Array, numbers: DimensionNumbers, precision: Any, preferred: Any) -> Array:
    """`ops.dot_general` with promotion."""
    if preferred is None and x.aval.dtype is y.aval.dtype:
        return ops.dot_general(x, y, numbers, canonical_precision(precision), x.aval.dtype)
    dtype, weak = product_type(caller, (x, y), preferred)
    if preferred is None:
        x, y = (ops.convert(v, dtype, True) if v.aval.weak_type else v for v in (x, y))
    return ops.convert(ops.dot_general(x, y, numbers, canonical_precision(precision), dtype), dtype, weak)


def _conjugate(x: Array) -> Array:
    return ops.conj(x) if x.aval.kind == "c" else x


def _times(x: Array, y: Array) -> Array:
    return ops.and_(x, y) if x.aval.kind == "b" else ops.mul(x, y)


@functools.lru_cache(2048)
def _stacked_plan(caller: str, x: Shape, y: Shape, x_core: int, y_core: int) -> tuple[Any, ...]:
    """Plans the product of two broadcast stacks of vectors (core 1) or matrices (core 2), copying neither.

    Returns the operands' shapes without the stacks' axes of size 1, the dimension numbers, and the result's
    permutation and shape.
    """
    if len(x) < x_core or len(y) < y_core:
        raise ValueError(f"{caller} needs at least {x_core} and {y_core} axes, but the shapes are {x} and {y}.")
    if x[-1] != y[-y_core]:
        raise (TypeError if caller == "matmul" else ValueError)(
            f"{caller}: the shapes {x} and {y} do not fit, as the axes to be summed over have sizes "
            f"{x[-1]} and {y[-y_core]}."
        )
    stacks = x[:-x_core], y[:-y_core]
    joint = broadcast_shapes(stacks, f"{caller} of {x} and {y}")
    rank = len(joint)
    x_has, y_has = ([i for i, size in enumerate(s, rank - len(s)) if size != 1] for s in stacks)
    shared = [i for i in x_has if i in y_has]
    order = [*shared, *(i for i in x_has if i not in shared), *[rank] * (x_core - 1)]
    order += [*(i for i in y_has if i not in shared), *[rank + 1] * (y_core - 1)]
    contracted = (len(x_has) + x_core - 1,), (len(y_has),)
    return (
        (*(joint[i] for i in x_has), *x[-x_core:]),
        (*(joint[i] for i in y_has), *y[-y_core:]),
        (contracted, (tuple(map(x_has.index, shared)), tuple(map(y_has.index, shared)))),
        tuple(map(order.index, sorted(order))),
        (*joint, *x[-x_core:-1], *y[len(y) - y_core + 1 :]),
    )


def _stacked(
    caller: str, x: Array, y: Array, x_core: int, y_core: int, precision: Any = None, preferred: Any = None
) -> Array:
    try:
        x_shape, y_shape, numbers, order, shape = _stacked_plan(caller, x.aval.shape, y.aval.shape, x_core, y_core)
    except (TypeError, ValueError) as error:
        raise errors.located(error) from None
    out = _product(caller, ops.reshape(x, x_shape), ops.reshape(y, y_shape), numbers, precision, preferred)
    return ops.reshape(ops.transpose(out, order), shape)


def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    reduction_order: str | None = None,
) -> Array:
    """Returns `a @ b`: the matrix product over the last two axes, with the others broadcast.

    The sum is taken in `preferred_element_type`, if that is given. `precision` is described at `lax.Precision`.
    """
    if reduction_order is not None:
        require_free_order("matmul", reduction_order)
    if out_sharding is not None:
        product = functools.partial(matmul, a, b, precision=precision, preferred_element_type=preferred_element_type)
        return summed_at(product, out_sharding, "matmul")
    x, y = (a, b) if isinstance(a, Array) and isinstance(b, Array) else as_arrays("matmul", a, b)
    first, second = x.aval, y.aval
    if first.ndim and 0 < second.ndim < 3 and first.shape[-1] == second.shape[0]:  # The common case, quickly.
        out = _product("matmul", x, y, (((first.ndim - 1,), (0,)), _NO_AXES), precision, preferred_element_type)
    else:
        out = _stacked("matmul", x, y, 1 + (first.ndim > 1), 1 + (second.ndim > 1), precision, preferred_element_type)
    return out


def matvec(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns each matrix of the stack `x1` times the corresponding vector of the stack `x2`."""
    x, y = as_arrays("matvec", x1, x2)
    return _stacked("matvec", x, y, 2, 1)


def vecmat(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns each vector of the stack `x1`, conjugated, times the corresponding matrix of the stack `x2`."""
    x, y = as_arrays("vecmat", x1, x2)
    return _stacked("vecmat", _conjugate(x), y, 1, 2)


def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Returns the sum of `conj(x1) * x2` along `axis`, with the other axes broadcast."""
    x, y = (ops.moveaxis(v, canonicalize_axis(axis, v.ndim, "vecdot"), -1) for v in as_arrays("vecdot", x1, x2))
    return _stacked("vecdot", _conjugate(x), y, 1, 1, precision, preferred_element_type)


def dot(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    reduction_order: str | None = None,
) -> Array:
    """Sums over the last axis of `a` and the second last (or only) axis of `b`. A scalar simply multiplies."""
    if reduction_order is not None:
        require_free_order("dot", reduction_order)
    if out_sharding is not None:
        product = functools.partial(dot, a, b, precision=precision, preferred_element_type=preferred_element_type)
        return summed_at(product, out_sharding, "dot")
    x, y = (a, b) if isinstance(a, Array) and isinstance(b, Array) else as_arrays("dot", a, b)
    x_rank, y_rank = x.aval.ndim, y.aval.ndim
    summed = ((x_rank - 1,), (max(y_rank - 2, 0),)) if x_rank and y_rank else _NO_AXES
    out = _product("dot", x, y, (summed, _NO_AXES), precision, preferred_element_type)
    return out


def vdot(
    a: ArrayLike, b: ArrayLike, *, precision: PrecisionLike = None, preferred_element_type: DTypeLike | None = None
) -> Array:
    """Returns the sum of `conj(a) * b`, with both flattened."""
    x, y = (ops.reshape(v, (v.aval.size,)) for v in as_arrays("vdot", a, b))
    return _product("vdot", _conjugate(x), y, (((0,), (0,)), _NO_AXES), precision, preferred_element_type)


def inner(
    a: ArrayLike, b: ArrayLike, *, precision: PrecisionLike = None, preferred_element_type: DTypeLike | None = None
) -> Array:
    """Sums over the last axis of each array, without conjugating. A scalar simply multiplies."""
    x, y = as_arrays("inner", a, b)
    summed = ((x.ndim - 1,), (y.ndim - 1,)) if x.ndim and y.ndim else _NO_AXES
    return _product("inner", x, y, (summed, _NO_AXES), precision, preferred_element_type)


def tensordot(
    a: ArrayLike,
    b: ArrayLike,
    axes: int | Sequence[int] | Sequence[Sequence[int]] = 2,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """Sums over the last `axes` axes of `a` and the first of `b`, or over `axes = (a's axes, b's axes)`."""
    x, y = as_arrays("tensordot", a, b)
    if not isinstance(axes, Sequence):
        count = canonicalize_dim(axes, "tensordot: axes")
        if not 0 <= count <= min(x.ndim, y.ndim):
            raise TypeError(f"tensordot cannot sum over {count} axes of {x.aval} and {y.aval}.")
        axes = range(x.ndim - count, x.ndim), range(count)
    if len(axes) != 2:
        raise TypeError(f"tensordot: axes is a number or a pair (a's axes, b's axes), not {axes!r}.")
    if np.size(axes[0]) != np.size(axes[1]):
        raise TypeError(f"tensordot: axes must name as many axes of a as of b, but is {axes!r}.")
    summed = canonicalize_axes(axes[0], x.ndim, "tensordot"), canonicalize_axes(axes[1], y.ndim, "tensordot")
    out = _product("tensordot", x, y, (summed, _NO_AXES), precision, preferred_element_type)
    return ops.place(out, out_sharding, "tensordot")


@fused()
def outer(a: ArrayLike, b: ArrayLike, out: None = None) -> Array:
    """Returns the matrix of `a[i] * b[j]`, with both flattened."""
    refuse_out("outer", out)
    x, y = promote_dtypes("outer", a, b)
    return _times(ops.reshape(x, (x.size, 1)), ops.reshape(y, (1, y.size)))


@fused()
def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns the Kronecker product: an array of blocks, each `b` times one element of `a`."""
    x, y = promote_dtypes("kron", a, b)
    rank = max(x.ndim, y.ndim)
    x, y = (ops.expand_dims(v, range(rank - v.ndim)) for v in (x, y))
    blocks = _times(ops.expand_dims(x, range(1, 2 * rank, 2)), ops.expand_dims(y, range(0, 2 * rank, 2)))
    return ops.reshape(blocks, [m * n for m, n in zip(x.shape, y.shape)])


@fused("axisa", "axisb", "axisc", "axis")
def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Array:
    """Returns the cross products of vectors of length 3 or 2. Two of length 2 give the one non-zero component.

    The vectors lie along `axisa`, `axisb` and, in the result, `axisc`; `axis` sets all three.
    """
    if axis is not None:
        axisa = axisb = axisc = axis

    def components(x: Array, along: int) -> list[Array]:
        along = canonicalize_axis(along, x.ndim, "cross")
        if x.shape[along] not in (2, 3):
            raise ValueError(f"cross takes vectors of length 2 or 3, but axis {along} of {x.aval} is neither.")
        return [ops.index_axis(x, i, along) for i in range(x.shape[along])]

    u, v = map(components, promote_dtypes("cross", a, b), (axisa, axisb))
    broadcast_shapes([u[0].shape, v[0].shape], "cross")

    def minor(i: int, j: int) -> Array:
        if j >= len(v) or i >= len(u):
            return ops.neg(ops.mul(u[j], v[i]))
        if j >= len(u) or i >= len(v):
            return ops.mul(u[i], v[j])
        return in_32_bits(lambda p, q, r, s: ops.sub(ops.mul(p, q), ops.mul(r, s)), u[i], v[j], u[j], v[i])

    if len(u) == len(v) == 2:
        return minor(0, 1)
    parts = [minor(1, 2), minor(2, 0), minor(0, 1)]
    return ops.stack(parts, canonicalize_axis(axisc, parts[0].ndim + 1, "cross"))
