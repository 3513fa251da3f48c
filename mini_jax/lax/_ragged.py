"""Products in which one axis is cut into groups of different sizes, as in a mixture of experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import without
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.contraction import DimensionNumbers
from mini_jax._ops.precision import canonical_precision
from mini_jax._ops.promotion import as_arrays, require_free_order
from mini_jax._staged.fused import fused
from mini_jax.lax._grouped_product import by_group, grouped_product
from mini_jax.lax._products import DotDimensionNumbers, PrecisionLike, canonical_numbers, result_dtype
from mini_jax.lax._windows import integers

__all__ = ["RaggedDotDimensionNumbers", "ragged_dot", "ragged_dot_general"]


class RaggedDotDimensionNumbers(NamedTuple):
    """`dot_general`'s dimension numbers, the axis of `lhs` that is cut into groups, and the axis of `rhs` that has an
    entry for each group, if any."""

    dot_dimension_numbers: DotDimensionNumbers
    lhs_ragged_dimensions: Sequence[int]
    rhs_group_dimensions: Sequence[int]


@fused("numbers", "ragged", "grouped", "precision", "dtype")
def _ragged_product(
    x: Array,
    y: Array,
    sizes: Array,
    numbers: DimensionNumbers,
    ragged: tuple,
    grouped: tuple,
    precision: Any,
    dtype: Any,
) -> Array:
    def refuse(why: str) -> TypeError:
        return TypeError(f"ragged_dot of {x.aval} and {y.aval} with group_sizes {sizes.aval}: {why}.")

    (x_sum, y_sum), (x_batch, y_batch) = numbers
    ops.dot_general_p.infer(
        x.aval, y.aval, dimension_numbers=numbers, precision=precision, preferred_element_type=dtype
    )
    if len(ragged) != 1 or not 0 <= ragged[0] < x.ndim:
        raise refuse(f"lhs_ragged_dimensions must be one axis of lhs, not {ragged}")
    (axis,), free = ragged, without(range(x.ndim), x_sum + x_batch)
    if len(grouped) != (axis in free) or not set(grouped) <= set(without(range(y.ndim), y_sum + y_batch)):
        raise refuse(
            "rhs_group_dimensions must be empty if the ragged axis is contracted or a batch axis, and otherwise one "
            f"axis of rhs that is neither; it is {grouped}"
        )
    leading = x_batch + (x_sum if axis in x_sum else free)
    outer = leading[: leading.index(axis)]
    outer_shape = tuple(x.shape[i] for i in outer)
    if sizes.aval.kind not in dtypes.INTEGER or sizes.ndim == 0 or sizes.shape[:-1] not in ((), outer_shape):
        raise refuse(
            f"group_sizes must be a vector of integers{f', or a stack {outer_shape} of them' if outer else ''}"
        )
    if grouped and y.shape[grouped[0]] != sizes.shape[-1]:
        raise refuse(f"rhs has {y.shape[grouped[0]]} groups, not {sizes.shape[-1]}")
    if axis in x_batch:  # Each element of a batch is multiplied alike, whichever group it is in.
        return ops.dot_general(x, y, numbers, precision, dtype)
    are_matrices = (x.ndim, y.ndim - len(grouped), len(x_sum), len(x_batch), sizes.ndim) == (2, 2, 1, 0, 1)
    if are_matrices and not any(operand.aval.explicit for operand in (x, y, sizes)):
        y = ops.transpose(y, grouped + y_sum + without(range(y.ndim), grouped + y_sum))
        return grouped_product(ops.moveaxis(x, axis, 0), y, sizes, precision, dtype)
    x_sum, x_batch = (tuple(i + 1 for i in axes) for axes in (x_sum, x_batch))
    numbers = ((0,) * len(grouped) + x_sum, grouped + y_sum), (x_batch, y_batch)
    product = ops.dot_general(by_group(x, sizes, axis, outer), y, numbers, precision, dtype)
    return product if grouped else ops.moveaxis(product, len(x_batch), 0)


def ragged_dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: RaggedDotDimensionNumbers,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Array | None = None,
    out_sharding: Any = None,
    *,
    reduction_order: str | None = None,
) -> Array:
    """`dot_general` with one axis of `lhs` cut into consecutive groups of `group_sizes`.

    If that axis is a free one, each group is multiplied by its own part of `rhs`. If it is contracted, each group is
    summed apart, along a new first axis of the result. A TPU has an operation for this on matrices. Otherwise the
    cost is that of one full product for each group.
    """
    require_free_order("ragged_dot_general", reduction_order)
    if group_offset is not None:
        raise NotImplementedError("ragged_dot: group_offset is not supported. Slice rhs and group_sizes instead.")
    numbers, ragged, grouped = ragged_dot_dimension_numbers
    x, y, sizes = as_arrays("ragged_dot", lhs, rhs, group_sizes)
    product = _ragged_product(
        x,
        y,
        sizes,
        canonical_numbers(numbers, "ragged_dot"),
        integers(ragged, "lhs_ragged_dimensions"),
        integers(grouped, "rhs_group_dimensions"),
        canonical_precision(precision),
        result_dtype(preferred_element_type, "ragged_dot"),
    )
    return ops.place(product, out_sharding, "ragged_dot")


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Array | None = None,
    out_sharding: Any = None,
    *,
    reduction_order: str | None = None,
) -> Array:
    """Multiplies consecutive groups of the rows of `lhs` [m, k], each by its own matrix in `rhs` [groups, k, n].

    Rows past the last group give zeros.
    """
    require_free_order("ragged_dot", reduction_order)
    numbers = RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
    return ragged_dot_general(
        lhs, rhs, group_sizes, numbers, precision, preferred_element_type, group_offset, out_sharding
    )
