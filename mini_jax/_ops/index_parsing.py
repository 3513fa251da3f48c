"""Reading what stands between the brackets of `x[...]`, by NumPy's rules."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import config, errors
from mini_jax._core import dtypes, tree, tree_nodes
from mini_jax._core.array import Array, from_numpy, is_array_like, to_array
from mini_jax._core.tracing import Tracer, concrete_value, untraced
from mini_jax._core.types import Shape, broadcast_shapes, canonicalize_dim, is_static, max_dim, min_dim
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._ops.sizes import declared

__all__ = ["Index", "Layout", "Slice", "dslice", "parse_index"]


class Slice:
    """`size` elements, `stride` apart, from a `start` that may be traced. Make one with `ds`."""

    __slots__ = ("size", "start", "stride")

    def __init__(self, start: Any, size: Any, stride: int = 1) -> None:
        if stride < 0:
            raise ValueError(f"A Slice cannot run backwards, but its stride is {stride}.")
        self.start, self.size, self.stride = start, size, stride

    def _flatten(self) -> tuple[tuple, tuple]:
        fields = (self.start, self.size)
        fixed = [value if isinstance(value, int | np.integer) else None for value in fields]
        return tuple([value if known is None else None for value, known in zip(fields, fixed)]), (*fixed, self.stride)

    @classmethod
    def _unflatten(cls, fixed: tuple, leaves: Sequence[Any]) -> "Slice":
        start, size = (leaf if known is None else known for leaf, known in zip(leaves, fixed))
        return cls(start, size, fixed[2])

    def __eq__(self, other: object) -> bool:
        return type(other) is Slice and (self.start, self.size, self.stride) == (other.start, other.size, other.stride)

    def __hash__(self) -> int:
        return hash((self.start, self.size, self.stride))

    def __repr__(self) -> str:
        return f"Slice(start={self.start}, size={self.size}, stride={self.stride})"


tree_nodes.register_pytree_node(Slice, Slice._flatten, Slice._unflatten)


def dslice(start: Any, size: Any = None, stride: int | None = None) -> slice | Slice:
    """Returns an index for `size` elements from a `start` that may be traced. `ds(n)` is `:n`; `ds(None)` is `:`."""
    if start is None:
        return slice(None, size, stride)
    start, size = (0, start) if size is None else (start, size)
    return Slice(start, size, 1 if stride is None else canonicalize_dim(stride, "ds: the stride"))


class Span(NamedTuple):
    """The elements that a slice takes along one axis."""

    size: Any
    step: int = 1
    known: bool = True  # Whether it is known to lie inside the axis.


class Layout(NamedTuple):
    """All of an index but its positions. It is hashable, so indices that differ only in those share a program."""

    spans: tuple[Span | None, ...]  # For each axis; None where integers pick elements.
    picked: Shape  # The shape to which those integers broadcast.
    picked_at: int  # How many spans come before that shape in the result.
    shape: Shape  # Of the result, new axes included.
    known: bool  # Whether every position is a Python integer inside its axis.
    unique: bool  # Whether no element can be taken twice.
    wraps: bool  # Whether negative positions count from the end.


class Index(NamedTuple):
    layout: Layout
    starts: list[Any]  # For each axis: an integer array, a Python integer, or None for the whole axis in order.
    # A mask that was kept as it is: the layout spans its axes, the first of which is `mask_axis` of the result.
    mask: Any = None
    mask_axis: int = 0
    mask_moves: bool = False  # Whether NumPy would put the elements that it selects along the first axis instead.
    outside: tuple[int, int] | None = None  # The axis and the value of the first Python integer that is out of bounds.


def _as_item(item: Any) -> Any:
    """Returns an item as an int, or as an integer or boolean array: ours, or NumPy's for a mask that was."""
    if isinstance(item, np.integer) or (isinstance(item, int) and not isinstance(item, bool)):
        return int(item)
    if isinstance(item, str | bytes):
        raise TypeError(f"Arrays have no named fields, so {item!r} cannot index one.")
    if isinstance(item, list | tuple | range):
        if any(isinstance(untraced(element), Tracer) for element in tree.flatten(item)[0]):
            item = _stacked(item)
        else:
            item = np.asarray(item) if np.size(item) else np.asarray(item, int)
    elif not is_array_like(item):
        if hasattr(item, "__index__"):
            return operator.index(item)
        raise IndexError(
            f"An index is made of integers, slices, `...`, None and integer or boolean arrays, not {item!r}."
        )
    if isinstance(item, bool | np.bool_) or (type(item) is np.ndarray and item.dtype == bool):
        return np.asarray(item)
    if type(item) is np.ndarray and item.dtype.kind in "iu":
        if not item.ndim:
            return int(item)
        if (dtype := dtypes.narrow(item.dtype)) is not item.dtype:  # What is out of range must stay so.
            item = np.minimum(np.maximum(item, dtypes.extreme(dtype, False)), dtypes.extreme(dtype, True))
    array = to_array(item, "An index")
    if array.aval.kind not in dtypes.BITS:
        raise TypeError(f"An index must be an integer or a boolean, not {array.aval}. Use // or .astype(int).")
    return array


def _stacked(item: Any) -> Array:
    if not isinstance(item, list | tuple | range):
        return to_array(item, "An index")
    return ops.stack(promote_dtypes("An index", *map(_stacked, item)))


def _is_mask(item: Any) -> bool:
    return type(item) is np.ndarray or (isinstance(item, Array) and item.aval.kind == "b")


def _slice_span(item: slice, dim: Any) -> tuple[Span, int | None]:
    if item.start is item.stop is item.step is None:
        return Span(dim), None
    if type(dim) is not int or not is_static(item.start, item.stop, item.step):
        return _symbolic_span(item, dim)
    try:
        start, stop, step = item.indices(dim)
    except errors.TracerIntegerConversionError:
        return _symbolic_span(item, dim)
    size = len(range(start, stop, step))
    step = step if size > 1 else 1
    return Span(size, step), None if size == dim and step == 1 else start if size else 0


def _is_placed(bound: Any) -> bool:
    """Whether it is known from which end of its axis a slice's bound counts."""
    if isinstance(bound, Tracer):
        return concrete_value(bound) is not None
    return is_static(bound) or max_dim(bound, 0) == bound or min_dim(bound, -1) == bound


def _symbolic_span(item: slice, dim: Any) -> tuple[Span, Any]:
    step = 1 if item.step is None else canonicalize_dim(item.step, "The step of a slice")
    if step == 0:
        raise ValueError("The step of a slice cannot be zero.")
    ends = (0, dim) if step > 0 else (dim - 1, -1)
    if not all(map(_is_placed, (item.start, item.stop))):
        size, start = declared.traced_span(item.start, item.stop, step, dim)
        return Span(size, step), start

    def bound(given: Any, default: Any) -> Any:
        if given is None:
            return default
        given = canonicalize_dim(given, "The bound of a slice")
        return min_dim(given, ends[step > 0]) if given >= 0 else max_dim(given + dim, ends[step < 0])

    start, stop = map(bound, (item.start, item.stop), ends)
    near, far = start, stop
    if step > 0:  # Clamping that cannot change the size is left out, so that x[1:] and x[:-1] have one size.
        near = item.start if type(item.start) is int and item.start >= 0 else start
        far = item.stop + dim if type(item.stop) is int and item.stop < 0 else stop
    return Span(max_dim(-((near - far) // step), 0), step), start


def _dynamic_span(item: Slice, dim: Any, any_size: bool) -> tuple[Span, Any]:
    start, size = _as_item(item.start), canonicalize_dim(item.size, "The size of a Slice")
    if type(start) is not int and (_is_mask(start) or start.ndim):
        raise TypeError(f"The start of a Slice must be an integer scalar, not {start!r}.")
    if size < 0 or (not any_size and (size - 1) * item.stride >= dim):
        raise TypeError(f"{item} does not fit in an axis of size {dim}.")
    known = type(start) is int and 0 <= start < dim - (size - 1) * item.stride and item.stride > 0
    return Span(size, item.stride if size > 1 else 1, known), _bounded(start, dim) if type(start) is int else start


def _leaves_axis(item: slice | Slice, span: Span, dim: Any) -> bool:
    """Whether a slice is known to start beyond its axis, or a `Slice` to end there."""
    if not isinstance(start := item.start, int | np.integer) or start == 0:
        return False
    if isinstance(item, slice):
        return bool(0 < dim <= start and not span.size)
    return bool(span.size and (start < -dim or start + dim * (start < 0) + (span.size - 1) * span.step >= dim))


def _bounded(position: int, dim: Any) -> int:
    """Brings an integer within reach of the index dtype, on the side of the axis where it was."""
    return max(-dim - 1, min(position, dim)) if type(dim) is int and abs(position) >= 2**30 else position


def _mask_positions(mask: Any, dims: Shape, axis: int) -> list[Array]:
    if any(size not in (dim, 0) for size, dim in zip(mask.shape, dims)):
        raise IndexError(f"A mask of shape {mask.shape} cannot index axes of shape {dims}, from axis {axis} on.")
    if (value := concrete_value(mask)) is None:
        return declared.true_positions(ops.reshape(mask, mask.shape or [1]))
    return [from_numpy(found, ops.index_dtype(*dims)) for found in np.nonzero(np.atleast_1d(value))]


def parse_index(shape: Shape, index: Any, wraps: bool = True, keep_mask: bool = False, strict: bool = False) -> Index:
    """Returns an index into an array of this shape in normal form.

    A mask becomes the positions where it is true. With `keep_mask` it stays a mask, if it is the index's only array.
    With `strict`, as for refs, known positions must be in range, but a `Slice` from 0 or a tracer may be any size.
    """
    try:
        return _parse(shape, index, wraps, keep_mask, strict)
    except (IndexError, TypeError, ValueError) as error:
        raise errors.located(error) from None


_BASIC = {int, slice, Slice, type(None), type(...)}


def _parse(shape: Shape, index: Any, wraps: bool, keep_mask: bool, strict: bool) -> Index:
    if isinstance(index, list | range):
        raise TypeError(
            f"A {type(index).__name__} as an index is ambiguous. Write x[jnp.array(items)] to take several elements "
            "along the first axis, or x[tuple(items)] to index several axes."
        )
    items, used, ellipses, arrays = [], 0, 0, 0
    for item in index if isinstance(index, tuple) else (index,):
        if type(item) in _BASIC or type(item := _as_item(item)) is int:
            used, ellipses = used + (item is not None and item is not ...), ellipses + (item is ...)
        else:
            used, arrays = used + (item.ndim if _is_mask(item) else 1), arrays + (item.ndim > 0 or _is_mask(item))
        items.append(item)
    if ellipses > 1:
        raise IndexError("An index can hold `...` only once.")
    if used > len(shape):
        raise IndexError(f"Too many indices: {used} for an array of shape {shape}.")

    spans: list[Span | None] = []
    starts: list[Any] = []
    result: list[Any] = []  # The result's shape, without the picked axes.
    picks: list[Shape] = []
    first = last = None  # Where the first pick falls among the spans and in the result, and which item the last was.
    known, unique, apart, mask = True, arrays <= 1, False, None
    outside = None
    for number, item in enumerate(items if ellipses else [*items, ...]):
        axis = len(spans)
        if item is None:
            result.append(1)
        elif type(item) is slice or type(item) is Slice:
            dim = shape[axis]
            span, start = _slice_span(item, dim) if type(item) is slice else _dynamic_span(item, dim, strict)
            if strict and _leaves_axis(item, span, dim):
                raise IndexError(f"{item} is out of bounds for axis {axis}, which has size {dim}.")
            spans.append(span)
            starts.append(start)
            result.append(span.size)
            known, unique = known and span.known, unique and span.step != 0
        else:
            whole: Shape = ()
            if item is ...:
                whole = shape[axis : axis + len(shape) - used]
            else:
                first = first or (axis - spans.count(None), len(result))
                apart, last = apart or (last is not None and last != number - 1), number
                if not _is_mask(item):
                    position, inside = _position(item, shape[axis], axis, wraps, strict)
                    if not (inside or outside) and type(item) is type(shape[axis]) is int:
                        outside = axis, item
                    spans.append(None)
                    starts.append(position)
                    picks.append(() if type(item) is int else item.shape)
                    known, unique = known and inside, unique and not picks[-1]
                elif keep_mask and arrays == 1 and item.shape == shape[axis : axis + item.ndim]:
                    whole, mask = item.shape, (item, len(result))
                else:
                    found = _mask_positions(item, shape[axis : axis + item.ndim], axis)
                    spans += [None] * item.ndim
                    starts += found[: item.ndim]
                    picks.append(found[0].shape)
                    known = False
            spans += map(Span, whole)
            starts += [None] * len(whole)
            result += whole
    picked = broadcast_shapes(picks, "The index arrays") if arrays else ()
    picked_at, at = first if first and picked and not apart else (0, 0)
    layout = Layout(tuple(spans), picked, picked_at, (*result[:at], *picked, *result[at:]), known, unique, wraps)
    return (
        Index(layout, starts, None, 0, False, outside) if mask is None else Index(layout, starts, *mask, apart, outside)
    )


def _position(item: Any, dim: Any, axis: int, wraps: bool, strict: bool) -> tuple[Any, bool]:
    """Returns an integer or an integer array as a start, and whether it is known to be inside the axis."""
    if type(dim) is not int and type(item) is int and max_dim(dim, max(item + 1, -item)) != dim:
        return item, False  # Whether it is inside depends on a symbolic size.
    if type(item) is int and -dim * wraps <= item < dim:
        return item + dim * (item < 0), True
    if (type(item) is int and (strict or config.check_static_indices.value)) or (dim == 0 and not np.shape(item)):
        raise IndexError(f"The index {item} is out of bounds for axis {axis}, which has size {dim}.")
    return _bounded(item, dim) if type(item) is int else item, False
