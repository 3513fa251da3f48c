"""The grid, and how code inside a kernel learns its place in it."""

import contextlib
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import context, errors
from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import Array, is_array_like, to_array
from mini_jax._core.tracing import concrete_value
from mini_jax._core.types import ShapedArray


def _size(given: Any, title: str) -> Any:
    if not is_array_like(given) or (size := to_array(given)).ndim or size.aval.kind not in dtypes.INTEGER:
        raise ValueError(f"{title}: each size in the grid must be an integer, not {given!r:.60}.")
    if concrete_value(size) is None:
        return size
    if int(size) < 0:
        raise ValueError(f"{title}: the grid cannot have the size {size}.")
    return int(size)


class Grid:
    """A user's grid: one size, several, or several `(name, size)` pairs. A size may be traced."""

    def __init__(self, given: Any, title: str) -> None:
        self.title = title
        axes = given if isinstance(given, tuple | list) else (given,)
        named = [axis if isinstance(axis, tuple) and len(axis) == 2 else (None, axis) for axis in axes]
        self.names, self.sizes = [name for name, _ in named], [_size(size, title) for _, size in named]
        self.static = tuple([size if type(size) is int else None for size in self.sizes])
        self.index_types = [ShapedArray((), dtypes.int32)] * len(named)

    def entered(self, ids: Sequence[Array]) -> contextlib.ExitStack:
        """Makes the indices known within the program that is being recorded."""
        # As a named axis the grid is part of each cache's key, which a jitted helper's `num_programs` needs.
        named = [(name, size, i) for name, size, i in zip(self.names, self.static, ids) if None not in (name, size)]
        positions = {depth: index for depth, (_, _, index) in enumerate(named, len(state.axes) + 1)}
        return context.all_of(
            context.named_axis("the grid", self.static),
            *[context.named_axis(name, size) for name, size, _ in named],
            context.changing("grid", lambda _: (self, ids)),
            context.changing("positions", lambda outer: outer | positions),
        )


def _along(axis: int, caller: str) -> tuple[Any, Array]:
    if state.grid is None:
        raise errors.located(ValueError(f"{caller} has a meaning only inside a kernel that pallas_call runs."))
    grid, ids = state.grid
    if not 0 <= axis < len(ids):
        raise errors.located(ValueError(f"{caller}({axis}): the grid of {grid.title} has {len(ids)} axes."))
    return grid.sizes[axis], ids[axis]


def program_id(axis: int) -> Array:
    """Returns the current step's index along an axis of the grid, as an int32."""
    return _along(axis, "program_id")[1]


def num_programs(axis: int) -> int | Array:
    """Returns the size of an axis of the grid: a Python integer, unless it is traced."""
    size = _along(axis, "num_programs")[0]
    return size if type(size) is int else ops.convert(size, dtypes.int32)
