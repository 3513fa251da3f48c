"""Tensor products with explicit dimension numbers."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_dim
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.contraction import DimensionNumbers, dot_general_p
from mini_jax._ops.precision import DotAlgorithm, DotAlgorithmPreset, Precision, canonical_precision
from mini_jax._ops.promotion import as_arrays

__all__ = [
    "DotAlgorithm", "DotAlgorithmPreset", "DotDimensionNumbers", "Precision", "PrecisionLike", "batch_matmul", "dot",
    "dot_general", "dot_general_p",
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
) -> Array:
    """Multiplies two arrays and sums over pairs of axes.

    `dimension_numbers` is `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`. The result has the batch
    axes, then the other axes of `lhs`, then those of `rhs`. It is summed in `preferred_element_type`, if that is given.
    """
    x, y = as_arrays("dot_general", lhs, rhs)
    numbers = canonical_numbers(dimension_numbers, "dot_general")
    dtype = result_dtype(preferred_element_type, "dot_general")
    return ops.place(ops.dot_general(x, y, numbers, canonical_precision(precision), dtype), out_sharding, "dot_general")


def dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    *,
    dimension_numbers: DotDimensionNumbers | None = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """Returns the product of two vectors or matrices, or `dot_general` if `dimension_numbers` is given."""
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
