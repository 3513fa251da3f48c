"""Paths: the steps that lead from a ref's whole array to the part that a view or an index names.

A path is hashable. The positions that its steps need, its `starts`, are passed beside it in one flat list.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base.util import cut, merge
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, ShapedArray
from mini_jax._ops.index_parsing import Index, Layout, Span
from mini_jax._ops.windows import Mode


class Indexed(NamedTuple):
    """Takes some elements. A window is moved inside the array; other writes outside it are dropped."""

    layout: Layout
    given: tuple[bool, ...]  # Which axes have a start.

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    def all_starts(self, starts: Sequence[Any]) -> list[Any]:
        return merge(self.given, [None] * len(self.given), starts)

    def read(self, x: Array, starts: Sequence[Any]) -> Array:
        return ops.read_index(x, self.layout, self.all_starts(starts), Mode.CLIP)

    def write(self, x: Array, starts: Sequence[Any], part: Array, scatter: Any) -> Array:
        mode = Mode.FILL_OR_DROP if self.layout.picked else Mode.CLIP
        return ops.write_index(x, self.layout, self.all_starts(starts), part, scatter, mode)


class Reshaped(NamedTuple):
    shape: Shape

    def read(self, x: Array, starts: Sequence[Any]) -> Array:
        return ops.reshape(x, self.shape)

    def undo(self, part: Array, whole: Array) -> Array:
        return ops.reshape(part, whole.shape)


class Transposed(NamedTuple):
    shape: Shape
    order: tuple[int, ...]

    def read(self, x: Array, starts: Sequence[Any]) -> Array:
        return ops.transpose(x, self.order)

    def undo(self, part: Array, whole: Array) -> Array:
        return ops.transpose(part, map(self.order.index, range(part.ndim)))


class Bitcast(NamedTuple):
    shape: Shape
    dtype: Any

    def read(self, x: Array, starts: Sequence[Any]) -> Array:
        return bitcast_rows(x, self.dtype)

    def undo(self, part: Array, whole: Array) -> Array:
        return bitcast_rows(part, whole.dtype)


Path = tuple[Any, ...]


def bitcast_shape(shape: Shape, old: Any, new: Any) -> Shape:
    """Returns the shape after a change of dtype, in which narrow elements of adjacent rows make one wide element."""
    old_bits, new_bits = dtypes.bits(old), dtypes.bits(new)
    if old_bits == new_bits:
        return shape
    if len(shape) < 2 or shape[-2] * old_bits % new_bits:
        raise ValueError(
            f"A bitcast from {old} to {new} scales the second-to-last axis by {old_bits}/{new_bits}, "
            f"which the shape {shape} does not allow."
        )
    return (*shape[:-2], shape[-2] * old_bits // new_bits, shape[-1])


def bitcast_rows(x: Array, dtype: Any) -> Array:
    shape, last = bitcast_shape(x.shape, x.dtype, dtype), x.ndim
    if dtypes.bits(dtype) > dtypes.bits(x.dtype):
        grouped = ops.reshape(x, (*shape[:-1], dtypes.bits(dtype) // dtypes.bits(x.dtype), shape[-1]))
        return ops.bitcast(ops.moveaxis(grouped, last - 1, last), dtype)
    x = ops.bitcast(x, dtype)
    return x if x.ndim == last else ops.reshape(ops.moveaxis(x, last, last - 1), shape)


def type_at(aval: ShapedArray, path: Path) -> ShapedArray:
    for step in path:
        aval = aval.update(step.shape, step.dtype, False) if type(step) is Bitcast else aval.update(step.shape)
    return aval


def overhangs(shape: Shape, path: Path) -> bool:
    """Whether a slice along the path is longer than its axis."""
    for step in path:
        spans = step.layout.spans if type(step) is Indexed else ()
        if any(span and span.size and (span.size - 1) * abs(span.step) >= dim for span, dim in zip(spans, shape)):
            return True
        shape = step.shape
    return False


def _count(step: Any) -> int:
    return sum(step.given) if type(step) is Indexed else 0


def read_path(x: Array, path: Path, starts: Sequence[Any]) -> Array:
    for step in path:
        own, starts = cut(starts, _count(step))
        x = step.read(x, own)
    return x


def write_path(x: Array, path: Path, starts: Sequence[Any], part: Array, scatter: Any) -> Array:
    """Returns `x` with `part` put at the end of the path by one of the scatter operations."""
    if not path:
        return part if scatter is ops.scatter else scatter.combine(x, part)
    step, (own, rest) = path[0], cut(starts, _count(path[0]))
    if len(path) > 1 or type(step) is not Indexed:
        part, scatter = write_path(step.read(x, own), path[1:], rest, part, scatter), ops.scatter
    return step.write(x, own, part, scatter) if type(step) is Indexed else step.undo(part, x)


def _offset(start: Any, step: int, position: Any) -> Any:
    """`start + step * position`, where None is zero."""
    if position is None or (start is None and step == 1):
        return position if start is None else start
    if not isinstance(start, Array) and not isinstance(position, Array):
        return (start or 0) + step * position
    dtype = ops.index_dtype(starts=[start, position])
    start, position = (ops.as_positions(0 if x is None else x, 0, dtype, False) for x in (start, position))
    return ops.add(start, position if step == 1 else ops.mul(position, step))


def _is_window(step: Any) -> bool:
    """Whether each axis of the step's result is an evenly spaced part of one of the array's."""
    return type(step) is Indexed and not step.layout.picked and len(step.shape) == sum(map(bool, step.layout.spans))


def with_index(path: Path, starts: Sequence[Any], shape: Shape, index: Index) -> tuple[Path, list[Any]]:
    """Extends a path to an array of this shape. An index into a window joins it, so only the elements are touched."""
    layout, own = index.layout._replace(wraps=False), index.starts
    if layout.shape == shape and all(start is None for start in own):
        return path, list(starts)
    if index.layout.wraps and not layout.known:
        own = [
            x if x is None or (type(x) is int and x >= 0) else ops.as_positions(x, dim) for x, dim in zip(own, shape)
        ]
    if path and _is_window(outer := path[-1]):
        starts, outer_starts = cut(starts, len(starts) - _count(outer))
        inner, spans, own = iter(zip(layout.spans, own)), [], []
        for window, start in zip(outer.layout.spans, outer.all_starts(outer_starts)):
            span, position = next(inner) if window else (None, None)
            spans.append(span and Span(span.size, span.step * window.step, span.known and window.known))
            own.append(_offset(start, window.step, position) if window else start)
        known, unique = layout.known and outer.layout.known, layout.unique and outer.layout.unique
        path, layout = path[:-1], layout._replace(spans=tuple(spans), known=known, unique=unique)
    step = Indexed(layout, tuple([start is not None for start in own]))
    return (*path, step), [*starts, *(start for start in own if start is not None)]


def with_mask(aval: ShapedArray, path: Path, starts: Sequence[Any], mask: Array) -> tuple[Path, list[Any]] | None:
    """Returns a path to the same elements one by one, with those that are not in `mask` far outside the array.

    Unlike a window, these may hang over the array's edge. Returns None if they are known not to.
    """
    if not path or type(last := path[-1]) is not Indexed or last.layout.known or not last.given:
        return None
    layout, (before, own) = last.layout, cut(starts, len(starts) - _count(last))
    dims, spans = type_at(aval, path[:-1]).shape, [span.size for span in layout.spans if span]
    at, picked, dtype = layout.picked_at, len(layout.picked), ops.index_dtype(*dims, starts=own)
    shape = (*spans[:at], *layout.picked, *spans[at:]) or (1,)
    span_axes, positions = iter([*range(at), *range(at + picked, len(shape))]), []
    for span, start in zip(layout.spans, last.all_starts(own)):
        start = ops.as_positions(0 if start is None else start, 0, dtype, False)
        if span:
            positions.append(ops.add(start, ops.mul(ops.iota(dtype, shape, next(span_axes)), span.step)))
        else:
            positions.append(ops.broadcast_in_dim(start, shape, range(at + picked - start.ndim, at + picked)))
    positions[0] = ops.select(ops.reshape(mask, shape), positions[0], ops.full(shape, dims[0], dtype))
    each = Layout((None,) * len(dims), shape, 0, layout.shape, False, False, False)
    return (*path[:-1], Indexed(each, (True,) * len(dims))), before + positions
