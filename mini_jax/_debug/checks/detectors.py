"""The automatic checks of one operation for zero divisors and for indices out of bounds."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import Shape, broadcast_shapes, is_padded, is_static
from mini_jax._debug.checks import failures
from mini_jax._debug.checks.failures import Category, Error, failure
from mini_jax._ops import windows


def anywhere(flags: Array) -> Array:
    return ops.reduce_or(flags, range(flags.ndim))


def first_true(flags: Array) -> Array:
    return ops.argmax(ops.reshape(flags, (flags.size,)), 0, np.int32)


def element(x: Array, shape: Shape, position: Array) -> Array:
    """Returns the element at a flat position, of `x` broadcast to `shape`."""
    wide = ops.broadcast_to(x, shape)
    return ops.take_row(ops.reshape(wide, (wide.size,)), position)


class BadIndex(NamedTuple):
    """The message for an index that is out of bounds."""

    axis: int
    shape: Shape  # Empty if it is symbolic. Its sizes then come with the index.
    width: Any = 1

    def __call__(self, index: Any, *sizes: Any) -> str:
        shape = self.shape or tuple(map(int, sizes))
        what = f"index {index} is" if self.width == 1 else f"a window of {self.width} from index {index} is"
        where = f"axis {self.axis} with size {shape[self.axis]}"
        return f"out-of-bounds indexing: {what} out of bounds for {where}, in an array of shape {shape}."


class Access(NamedTuple):
    """The elements that an operation uses along one axis: `width` of them, from each of `starts`."""

    starts: Array
    axis: int
    width: Any = 1
    wraps: bool = False  # Whether -1 is the last.


def bad_index(category: Category, shape: Shape, used: Sequence[Access]) -> Error:
    """Returns the check that windows, whose starts broadcast together, lie inside an array."""
    common = broadcast_shapes([window.starts.shape for window in used], "The index arrays") if used else (0,)
    if 0 in common or not all(is_static(size) or is_padded(size) for size in shape):
        return failures.NO_ERROR
    sizes = [] if is_static(*shape) else [ops.scalar(size, ops.index_dtype(size)) for size in shape]

    def outside(starts: Array, window: Access) -> Array:
        positions = ops.as_positions(starts, shape[window.axis], None, window.wraps)
        return ops.or_(ops.lt(positions, 0), ops.gt(positions, shape[window.axis] - window.width))

    first = first_true(functools.reduce(ops.or_, [outside(window.starts, window) for window in used]))
    errors = []
    for window in used:
        start = element(window.starts, common, first)
        width = window.width if is_static(window.width) else str(window.width)
        fails = outside(start, window) if is_static(*common) else anywhere(outside(window.starts, window))
        errors.append(failure(fails, category, BadIndex(window.axis, () if sizes else shape, width), [start, *sizes]))
    return functools.reduce(failures.earliest, errors)


def table_windows(table: Array, axes: Sequence[int], sizes: Shape) -> list[Access]:
    """Returns the windows of a gather or a scatter, whose table has a column for each of `axes`."""
    return [Access(ops.index_axis(table, i, table.ndim - 1), axis, sizes[axis]) for i, axis in enumerate(axes)]


def _windows(primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> list[Access]:
    if primitive is ops.dynamic_slice_p:
        return list(map(Access, args[1:], range(args[0].ndim), params["slice_sizes"]))
    if primitive is ops.dynamic_update_slice_p:
        return list(map(Access, args[2:], range(args[0].ndim), args[1].shape))
    if primitive is not ops.gather_p and not isinstance(primitive, ops.Scatter):
        return []
    numbers = params["dimension_numbers"]
    sizes = params["slice_sizes"] if len(args) == 2 else windows.window_sizes(args[0].shape, args[2].shape, numbers)
    return table_windows(args[1], numbers[2], sizes)


def _zero_divisor() -> str:
    return "division by zero."


def bad_operands(
    categories: frozenset[Category], primitive: Primitive, args: Sequence[Array], params: dict[str, Any]
) -> Iterator[Error]:
    """Yields the checks of these categories for one operation."""
    if failures.OOBError in categories and (used := _windows(primitive, args, params)):
        yield bad_index(failures.OOBError, args[0].shape, used)
    if failures.DivisionByZeroError in categories and primitive in (ops.div, ops.rem):
        yield failure(anywhere(ops.eq(args[1], 0)), failures.DivisionByZeroError, _zero_divisor)
