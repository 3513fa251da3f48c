"""Reading users' descriptions of windows and their padding."""

from collections.abc import Iterable, Sequence
from typing import Any

from mini_jax._core.types import Shape, canonicalize_dim, max_dim
from mini_jax._ops.sliding import Window, dilated

__all__ = ["padtype_to_pads", "reduce_window_shape_tuple"]

Padding = str | Sequence[tuple[int, int]]


def integers(values: Any, what: str, default_count: int | None = None) -> tuple[Any, ...]:
    """Returns a user's sequence of sizes as a tuple. With a `default_count`, None stands for that many ones."""
    if values is None and default_count is not None:
        return (1,) * default_count
    if not isinstance(values, Iterable):
        raise TypeError(f"{what} takes one integer for each axis, not {values!r}.")
    return tuple([value if type(value) is int else canonicalize_dim(value, f"Each of {what}") for value in values])


def padtype_to_pads(
    in_shape: Sequence[int], window_shape: Sequence[int], window_strides: Sequence[int], padding: str
) -> list[tuple[int, int]]:
    """Returns the `(before, after)` padding of each axis that a name stands for.

    "VALID" is none. "SAME" gives `ceil(size / stride)` windows, with an odd element after; "SAME_LOWER" puts it before.
    """
    if not isinstance(padding, str):
        raise TypeError(f"padtype_to_pads takes the name of a padding, not {padding!r}.")
    if (name := padding.upper()) not in ("VALID", "SAME", "SAME_LOWER"):
        raise RuntimeError(
            f"padding is 'VALID', 'SAME', 'SAME_LOWER' or a (before, after) for each axis, not {padding!r}."
        )
    pads = [(0, 0)] * len(in_shape)
    if name != "VALID":
        sizes = map(integers, (in_shape, window_shape, window_strides), ("in_shape", "window_shape", "window_strides"))
        for axis, (size, span, stride) in enumerate(zip(*sizes)):
            total = max_dim(0, span - 1 - (size - 1) % stride) if stride > 0 else 0  # The caller refuses other strides.
            halves = total // 2, total - total // 2
            pads[axis] = halves if name == "SAME" else halves[::-1]
    return pads


def explicit_padding(padding: Any) -> tuple[tuple[Any, Any], ...]:
    """Returns a user's `(before, after)` pairs as tuples of ints."""
    if not isinstance(padding, Iterable) or not all(isinstance(pair, Iterable) and len(pair) == 2 for pair in padding):  # type: ignore[arg-type]
        raise ValueError(f"padding is a name such as 'SAME', or a (before, after) for each axis, not {padding!r}.")
    return tuple([integers(pair, "padding") for pair in padding])


def window_over(
    shape: Shape, dimensions: Any, strides: Any, padding: Padding, base_dilation: Any = None, dilation: Any = None
) -> Window:
    """Returns the window that a user's arguments describe, for axes of these sizes. It is not yet checked."""
    dimensions = integers(dimensions, "the window's dimensions")
    strides, base_dilation, dilation = (
        integers(values, what, len(dimensions))
        for values, what in ((strides, "the strides"), (base_dilation, "the dilation"), (dilation, "the dilation"))
    )
    if isinstance(padding, str):
        pads = tuple(padtype_to_pads(shape, list(map(dilated, dimensions, dilation)), strides, padding))
    else:
        pads = explicit_padding(padding)
    return Window(dimensions, strides, pads, base_dilation, dilation)


def reduce_window_shape_tuple(
    operand_shape: Sequence[int],
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> tuple[int, ...]:
    """Returns the shape of the result of `reduce_window`."""
    shape = integers(operand_shape, "operand_shape")
    window = window_over(shape, window_dimensions, window_strides, padding, base_dilation, window_dilation)
    window.check(shape, "reduce_window_shape_tuple")
    return window.out_shape(shape)
