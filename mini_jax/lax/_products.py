"""Tensor products with explicit dimension numbers."""

import functools
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_dim
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.contraction import DimensionNumbers, dot_general_p
from mini_jax._ops.precision import DotAlgorithm, DotAlgorithmPreset, Precision, canonical_precision
from mini_jax._ops.promotion import as_arrays, require_free_order
from mini_jax._staged.spmd.axis_types import summed_at

__all__ = [
    "DotAlgorithm", "DotAlgorithmPreset", "DotDimensionNumbers", "Precision", "PrecisionLike", "batch_matmul", "dot",
    "dot_general", "dot_general_p", "scaled_dot",
]  # fmt: skip

PrecisionLike = (
    str | Precision | tuple[str, str] | tuple[Precision, Precision] | DotAlgorithm | DotAlgorithmPreset | None
)
DotDimensionNumbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


def result_dtype(preferred_element_type: DTypeLike | None, caller: str) -> Any:
    """Returns a user's `preferred_element_type=` as a dtype, or None."""
    return None if preferred_element_type is None else dtypes.requested(preferred_element_type, caller)


def _axes(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple([axis if type(axis) is int else canonicalize_dim(axis, "An axis") for axis in axes])


def canonical_numbers(numbers: DotDimensionNumbers, caller: str) -> DimensionNumbers:
    """Returns a user's dimension numbers as tuples of ints."""
    try:
        (x_sum, y_sum), (x_batch, y_batch) = numbers
        return (_axes(x_sum), _axes(y_sum)), (_axes(x_batch), _axes(y_batch))
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"{caller}: dimension_numbers is ((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch)), "
            f"each a sequence of axes, not {numbers!r}."
        ) from None


def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: DotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: str | None = None,
) -> Array:
    """Multiplies two arrays and sums over pairs of axes.

    `dimension_numbers` is `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`. The result has the batch
    axes, then the other axes of `lhs`, then those of `rhs`. It is summed in `preferred_element_type`, if that is given.
    """
    require_free_order("dot_general", reduction_order)
    x, y = as_arrays("dot_general", lhs, rhs)
    numbers = canonical_numbers(dimension_numbers, "dot_general")
    dtype = result_dtype(preferred_element_type, "dot_general")
    product = functools.partial(ops.dot_general, x, y, numbers, canonical_precision(precision), dtype)
    return summed_at(product, out_sharding, "dot_general")


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    reduction_order: str | None = None,
) -> Array:
    """Returns the product of two vectors or matrices, or `dot_general` if `dimension_numbers` is given."""
    require_free_order("dot", reduction_order)
    x, y = as_arrays("dot", lhs, rhs)
    if dimension_numbers is None:
        if not (1 <= x.ndim <= 2 and 1 <= y.ndim <= 2):
            raise ValueError(f"lax.dot needs dimension_numbers for {x.aval} and {y.aval}; jnp.matmul does not.")
        dimension_numbers = ((x.ndim - 1,), (0,)), ((), ())
    return dot_general(x, y, dimension_numbers, precision, preferred_element_type, out_sharding=out_sharding)


def batch_matmul(lhs: Array, rhs: Array, precision: PrecisionLike = None) -> Array:
    """Multiplies corresponding matrices of two stacks, whose leading axes must be equal."""
    x, y = as_arrays("batch_matmul", lhs, rhs)
    if x.ndim != y.ndim or x.ndim < 2:
        raise ValueError(f"batch_matmul takes two stacks of matrices of one rank, not {x.aval} and {y.aval}.")
    batch = range(x.ndim - 2)
    return dot_general(x, y, (((x.ndim - 1,), (x.ndim - 2,)), (batch, batch)), precision)


def _times_scales(x: Array, scales: ArrayLike | None, summed: tuple[int, ...]) -> Array:
    """Returns `x` in float32, with each block multiplied by its scale."""
    x = ops.convert(x, dtypes.float32)
    if scales is None:
        return x
    scales = ops.convert(as_arrays("scaled_dot", scales)[0], dtypes.float32)
    sizes = list(zip(x.shape, scales.shape))
    if x.ndim != scales.ndim or not all(
        size == count or (axis in summed and count and size % count == 0) for axis, (size, count) in enumerate(sizes)
    ):
        raise ValueError(
            f"The scales of a product need their operand's shape {x.shape}, or along the summed axes {summed} a size "
            f"that divides it, but have the shape {scales.shape}."
        )
    blocks = [n for size, count in sizes for n in (count, size // count if count else 1)]
    return ops.mul(x, ops.reshape(ops.broadcast_in_dim(scales, tuple(blocks), range(0, 2 * x.ndim, 2)), x.shape))


def scaled_dot(
    lhs: Array,
    rhs: Array,
    *,
    lhs_scale: Array | None = None,
    rhs_scale: Array | None = None,
    dimension_numbers: DotDimensionNumbers | None = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Returns the product of matrices whose blocks, along the summed axes, are each multiplied by one scale.

    By default it multiplies like `matmul` and rounds to bfloat16. The sums are taken in float32.
    """
    x, y = as_arrays("scaled_dot", lhs, rhs)
    if "c" in (x.aval.kind, y.aval.kind):
        raise TypeError(f"scaled_dot takes real numbers, not {x.dtype} and {y.dtype}.")
    batch = range(x.ndim - 2)
    numbers = canonical_numbers(dimension_numbers or (([x.ndim - 1], [len(batch)]), (batch, batch)), "scaled_dot")
    x, y = map(_times_scales, (x, y), (lhs_scale, rhs_scale), numbers[0])
    out = dot_general(x, y, numbers, Precision.HIGHEST)
    return ops.convert(out, result_dtype(preferred_element_type or "bfloat16", "scaled_dot"))
