"""What gather and scatter share: a table of starts that picks windows out of an operand.

Gather returns the windows as one array, and scatter takes them as one. The two kinds of dimension numbers name the same
five things in the same order, so the functions here accept either.
"""

import enum
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._core import dtypes
from mini_jax._core.array import Array, from_numpy
from mini_jax._core.types import Shape, ShapedArray, inserted, is_static, without
from mini_jax._ops.families import past

__all__ = ["GatherDimensionNumbers", "GatherScatterMode", "Mode", "ScatterDimensionNumbers", "index_dtype"]

Axes = tuple[int, ...]


class GatherDimensionNumbers(NamedTuple):
    """How the axes of `gather`'s operand, indices and result correspond. Each start lies along the indices' last axis.

    Attributes:
        offset_dims: The axes of the result that run within a window. Its others are the indices' leading axes.
        collapsed_slice_dims: The axes of the operand along which a window has size 1, and which the result omits.
        start_index_map: For each element of a start, the axis of the operand that it is for.
        operand_batching_dims: Axes of the operand that are mapped over, as by `vmap`.
        start_indices_batching_dims: The axes of the indices that are mapped along with those.
    """

    offset_dims: Axes
    collapsed_slice_dims: Axes
    start_index_map: Axes
    operand_batching_dims: Axes = ()
    start_indices_batching_dims: Axes = ()


class ScatterDimensionNumbers(NamedTuple):
    """`GatherDimensionNumbers` under the names that `scatter` uses, with the updates in the place of the result."""

    update_window_dims: Axes
    inserted_window_dims: Axes
    scatter_dims_to_operand_dims: Axes
    operand_batching_dims: Axes = ()
    scatter_indices_batching_dims: Axes = ()


Numbers = GatherDimensionNumbers | ScatterDimensionNumbers


class GatherScatterMode(enum.Enum):
    """What becomes of a window that does not lie wholly inside the operand.

    CLIP moves it inside. FILL_OR_DROP reads a fill value and skips the write. With PROMISE_IN_BOUNDS nothing is
    checked: XLA clips reads and drops writes, so such a read has no gradient. ONE_HOT, for `take_along_axis`, reads 0.
    """

    CLIP = enum.auto()
    FILL_OR_DROP = enum.auto()
    PROMISE_IN_BOUNDS = enum.auto()
    ONE_HOT = enum.auto()

    @staticmethod
    def from_any(s: "str | GatherScatterMode | None") -> "GatherScatterMode":
        """Returns the mode that a string names. None is FILL_OR_DROP."""
        if isinstance(s, GatherScatterMode):
            return s
        if not isinstance(s, str | None) or s not in _MODE_NAMES:
            raise ValueError(f"mode must be 'clip', 'fill', 'drop' or 'promise_in_bounds', not {s!r}.")
        return _MODE_NAMES[s]


Mode = GatherScatterMode
_MODE_NAMES: dict[str | None, Mode] = {
    **dict.fromkeys([None, "fill", "drop"], Mode.FILL_OR_DROP),
    **{mode.name.lower(): mode for mode in (Mode.CLIP, Mode.PROMISE_IN_BOUNDS, Mode.ONE_HOT)},
}


def index_dtype(*sizes: Any, starts: Iterable[Any] = ()) -> np.dtype:
    """Returns a signed dtype that holds these sizes, and every value of the signed arrays among `starts`."""
    for start in starts:
        if isinstance(start, Array) and start.aval.dtype == dtypes.int64:
            return dtypes.int64
    return dtypes.int64 if any(type(size) is int and size >= 2**31 for size in sizes) else dtypes.int32


def check_numbers(name: str, x: ShapedArray, indices: ShapedArray, numbers: Numbers) -> None:
    """Raises unless the dimension numbers suit the operand and the indices."""
    window, collapsed, indexed, x_batch, index_batch = numbers
    if indices.kind not in dtypes.INTEGER:
        raise ValueError(f"{name}: the indices must be integers, not {indices}.")
    if indices.shape[-1:] != (len(indexed),):
        raise TypeError(f"{name}: the indices {indices} need a last axis as long as {numbers._fields[2]}={indexed}.")
    ranks = (len(window) + indices.ndim - 1, x.ndim, x.ndim, x.ndim, indices.ndim - 1)
    for field, axes, rank, ordered in zip(numbers._fields, numbers, ranks, (True, True, False, True, False)):
        if len(set(axes) & set(range(rank))) < len(axes) or (ordered and list(axes) != sorted(axes)):
            raise TypeError(
                f"{name}: {field}={axes} must be {'increasing' if ordered else 'distinct'} axes below {rank}."
            )
    if not set(x_batch).isdisjoint(collapsed + indexed):
        raise TypeError(f"{name}: a batching axis of the operand can have no other role, but has one in {numbers}.")
    if [x.shape[axis] for axis in x_batch] != [indices.shape[axis] for axis in index_batch]:
        raise TypeError(f"{name}: the batching axes {x_batch} of {x} and {index_batch} of {indices} differ in size.")
    if len(window) + len(collapsed) + len(x_batch) != x.ndim:
        raise TypeError(f"{name}: each axis of {x} must be a window, collapsed or batching axis in {numbers}.")


def spanned_axes(ndim: int, numbers: Numbers) -> Axes:
    """Returns the axes of the operand that the windows keep."""
    return without(range(ndim), numbers[1] + numbers[3])


def windows_shape(rows: Shape, numbers: Numbers, sizes: Shape) -> Shape:
    """Returns the shape of all the windows together, for a table of starts whose leading axes are `rows`."""
    shape = list(rows)
    for position, axis in zip(numbers[0], spanned_axes(len(sizes), numbers)):
        shape.insert(position, sizes[axis])
    return tuple(shape)


def window_sizes(shape: Shape, windows: Shape, numbers: Numbers) -> Shape:
    """Undoes `windows_shape`: returns one window's size along each axis of an operand of this shape."""
    sizes = [0 if axis in numbers[3] and dim == 0 else 1 for axis, dim in enumerate(shape)]
    for position, axis in zip(numbers[0], spanned_axes(len(shape), numbers)):
        sizes[axis] = windows[position]
    return tuple(sizes)


def is_wide(indices: ShapedArray, shape: Shape) -> bool:
    """Whether the starts' dtype holds the operand's sizes, as some of XLA's passes assume."""
    return dtypes.bits(indices.dtype) >= dtypes.bits(index_dtype(*shape))


def as_wide_indices(indices: Array, shape: Shape) -> Array:
    return indices if is_wide(indices.aval, shape) else ops.convert(indices, index_dtype(*shape))


def clipped(indices: Array, shape: Shape, numbers: Numbers, sizes: Shape) -> Array:
    """Returns the nearest starts whose windows lie inside the operand."""
    indices = as_wide_indices(indices, shape)
    ends, dtype = [shape[axis] - sizes[axis] for axis in numbers[2]], indices.dtype
    last = from_numpy(ends, dtype) if is_static(*ends) else ops.stack([ops.scalar(end, dtype) for end in ends])
    return ops.min(ops.max(indices, 0), last)


def inside(indices: Array, shape: Shape, numbers: Numbers, sizes: Shape) -> Array:
    """Marks the elements of the windows that lie wholly inside the operand."""
    same = ops.eq(as_wide_indices(indices, shape), clipped(indices, shape, numbers, sizes))
    if not is_static(*shape):  # In an empty axis, the last start is -1.
        same = ops.and_(same, ops.ge(indices, 0))
    whole = windows_shape(indices.shape[:-1], numbers, sizes)
    return ops.broadcast_in_dim(ops.reduce_and(same, [same.ndim - 1]), whole, without(range(len(whole)), numbers[0]))


def attribute(kind: str, numbers: Numbers, indices: ShapedArray) -> str:
    """Returns the dimension numbers in StableHLO's spelling."""
    fields = [f"{name} = {syntax.ints(axes)}" for name, axes in zip(numbers._fields, numbers) if axes]
    text = ", ".join([*fields, f"index_vector_dim = {indices.ndim - 1}"])
    return f"#stablehlo.{kind}<{text.replace('operand_batching', 'input_batching') if kind == 'scatter' else text}>"


def with_window_axis(numbers: Any, ndim: int, dim: int) -> tuple[Any, int]:
    """For an operand that gains an axis at `dim`, which windows span: the numbers, and its place in the windows."""
    window, collapsed, indexed, x_batch, index_batch = numbers
    before = sum(axis < dim for axis in spanned_axes(ndim, numbers))
    position = window[before] if before < len(window) else window[-1] + 1 if window else 0
    window = inserted([past(axis, position) for axis in window], before, position)
    moved = [tuple([past(axis, dim) for axis in axes]) for axes in (collapsed, indexed, x_batch)]
    return type(numbers)(window, *moved, index_batch), position


def with_leading_rows(numbers: Any, operand_too: bool) -> Any:
    """Returns the numbers for indices and windows that gain a leading axis, along with the operand or not."""
    shifted = [tuple([axis + 1 for axis in axes]) for axes in numbers]
    if operand_too:
        return type(numbers)(*shifted[:3], (0, *shifted[3]), (0, *shifted[4]))
    return type(numbers)(shifted[0], *numbers[1:4], shifted[4])


@functools.lru_cache(256)
def locator(shape: Shape, rows: Shape, numbers: Numbers, sizes: Shape) -> Callable:
    """Returns the host's function from a table of starts to where each window's elements lie in the flat operand.

    Windows are clipped. It also returns which ones needed no clipping, in a shape that broadcasts, or None if all.
    """
    window, _, indexed, x_batch, index_batch = numbers
    whole = windows_shape(rows, numbers, sizes)
    row_axes = without(range(len(whole)), window)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offsets = np.zeros((1,) * len(whole), np.intp)
    positions = [*window, *[row_axes[axis] for axis in index_batch]]
    for position, axis in zip(positions, spanned_axes(len(shape), numbers) + x_batch):
        offsets = offsets + strides[axis] * np.arange(whole[position]).reshape(-1, *[1] * (len(whole) - position - 1))
    steps = np.array([strides[axis] for axis in indexed], np.intp)
    last = np.array([shape[axis] - sizes[axis] for axis in indexed], np.intp)
    aligned = [1 if axis in window else dim for axis, dim in enumerate(whole)]

    def locate(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        starts = (np.minimum(indices, 2**62) if indices.dtype == np.uint64 else indices).astype(np.intp)
        nearest = np.minimum(np.maximum(starts, 0), last)
        moved = nearest != starts
        kept = ~moved.any(-1).reshape(aligned) if np.count_nonzero(moved) else None
        return nearest.dot(steps).reshape(aligned) + offsets, kept

    return locate
