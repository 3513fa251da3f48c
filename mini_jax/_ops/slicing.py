"""Cutting, padding and joining arrays at positions that are known while tracing."""

import builtins
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Target
from mini_jax._core.propagation import Correspondence, Types, surviving
from mini_jax._core.types import ShapedArray, inserted, is_below, replaced, without
from mini_jax._core.zeros import is_linear
from mini_jax._ops.families import Dims, Movement, batch_at, batch_size, past, with_scalars_adopted

__all__ = [
    "concatenate",
    "concatenate_p",
    "index_axis",
    "pad",
    "pad_p",
    "slice",
    "slice_axis",
    "slice_p",
    "split",
    "split_p",
    "stack",
    "stack_p",
    "unstack",
    "unstack_p",
]

_MOST_PARTS = 16  # XLA's compile time grows quadratically with the operands of one concatenation.
_EVERY_KIND = dtypes.ANY + "x0"
Padding = tuple[tuple[int, int, int], ...]  # For each axis: before, after and between the elements.


class _Slice(Movement):
    mask_role = "discards"

    def infer(self, x: ShapedArray, *, start_indices: tuple, limit_indices: tuple, strides: tuple) -> ShapedArray:
        ranges = list(zip(start_indices, limit_indices, strides))
        if {len(start_indices), len(limit_indices), len(strides)} != {x.ndim} or not all(
            start >= 0 and limit <= size and stride > 0 and not is_below(limit, start)
            for (start, limit, stride), size in zip(ranges, x.shape)
        ):
            raise TypeError(
                f"slice: each axis of {x} needs 0 <= start <= limit <= size and a positive stride, but the starts "
                f"are {start_indices}, the limits {limit_indices} and the strides {strides}."
            )
        return x.update([(limit - start + stride - 1) // stride for start, limit, stride in ranges])

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, **params: tuple) -> Value:
        return emit.op("stablehlo.slice", [x], out, params)

    def host(self, x: np.ndarray, *, start_indices: tuple, limit_indices: tuple, strides: tuple) -> np.ndarray:
        return x[tuple(map(builtins.slice, start_indices, limit_indices, strides))]

    def transpose(
        self, cotangent: Any, x: Any, *, start_indices: tuple, limit_indices: tuple, strides: tuple
    ) -> list[Any]:
        padding = [
            (start, size - start - _dilated(taken, stride - 1), stride - 1)
            for start, stride, size, taken in zip(start_indices, strides, x.aval.shape, cotangent.shape)
        ]
        return [pad(cotangent, ops.zeros(cotangent.aval.update(shape=())), padding)]

    def batch(
        self, args: Sequence[Any], dims: Sequence[int], *, start_indices: tuple, limit_indices: tuple, strides: tuple
    ) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        limits = inserted(limit_indices, dim, x.shape[dim])
        return slice(x, inserted(start_indices, dim, 0), limits, inserted(strides, dim, 1)), dim


def _dilated(size: Any, between: int) -> Any:
    return size + (size - 1) * between if size != 0 else 0


class _Pad(Movement):
    mask_role = "discards"

    def infer(self, x: ShapedArray, fill: ShapedArray, *, padding_config: Padding) -> ShapedArray:
        self.require(_EVERY_KIND, x, fill)
        if fill.ndim or len(padding_config) != x.ndim or any(between < 0 for _, _, between in padding_config):
            raise ValueError(
                f"pad takes a scalar and, for each axis of {x}, (before, after, between) with between >= 0; "
                f"it got {fill} and {padding_config}."
            )
        shape = [low + _dilated(size, between) + high for size, (low, high, between) in zip(x.shape, padding_config)]
        if any(is_below(size, 0) for size in shape):
            raise ValueError(f"pad: {padding_config} removes more than {x} has.")
        return x.update(shape, weak_type=x.weak_type and fill.weak_type)

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, fill: Value, *, padding_config: Padding) -> Value:
        names = ("edge_padding_low", "edge_padding_high", "interior_padding")
        attributes = {name: tuple([edges[i] for edges in padding_config]) for i, name in enumerate(names)}
        return emit.op("stablehlo.pad", [x, fill], out, attributes)

    def host(self, x: np.ndarray, fill: np.ndarray, *, padding_config: Padding) -> np.ndarray:
        shape, sources, targets = [], [], []
        for size, (low, high, between) in zip(x.shape, padding_config):
            step, total = between + 1, low + _dilated(size, between) + high
            first = max(0, -(low // step))  # Negative padding cuts elements off.
            count = max(0, min(size, -((low - total) // step)) - first)
            shape.append(total)
            sources.append(builtins.slice(first, first + count))
            targets.append(builtins.slice(low + first * step, low + (first + count) * step, step))
        result = np.full(shape, fill, x.dtype)
        result[tuple(targets)] = x[tuple(sources)]
        return result

    def transpose(self, cotangent: Any, x: Any, fill: Any, *, padding_config: Padding) -> list[Any]:
        zero = ops.zeros(cotangent.aval.update(shape=()))
        cotangents: list[Any] = [None, None]
        if is_linear(x):
            inner = pad(cotangent, zero, [(-low, -high, 0) for low, high, _ in padding_config])
            cotangents[0] = slice(
                inner, [0] * inner.ndim, inner.shape, [between + 1 for _, _, between in padding_config]
            )
        if is_linear(fill):
            from_x = _occupied(x.aval.shape, padding_config)
            cotangents[1] = ops.reduce_sum(ops.select(from_x, zero, cotangent), tuple(range(cotangent.ndim)))
        return cotangents

    def batch(self, args: Sequence[Any], dims: Dims, *, padding_config: Padding) -> tuple[Any, int]:
        (x, fill), (dim, fill_dim) = args, dims
        if dim is None:
            x, dim = batch_at(x, None, batch_size(args, dims)), 0
        padding = inserted(padding_config, dim, (0, 0, 0))
        if fill_dim is None:
            return pad(x, fill, padding), dim
        padded = pad(x, ops.zeros(x.aval.update(shape=())), padding)
        return ops.select(_occupied(x.shape, padding), padded, ops.broadcast_in_dim(fill, padded.shape, [dim])), dim


def _occupied(shape: tuple, padding: Padding) -> Array:
    """Marks where the elements of an array lie once it is padded."""
    return pad(ops.full(shape, True, bool), False, padding)


class _Concatenate(Movement):
    def infer(self, *parts: ShapedArray, dimension: int) -> ShapedArray:
        self.require(_EVERY_KIND, *parts)
        first = parts[0]
        if not 0 <= dimension < first.ndim:
            raise TypeError(f"concatenate: axis {dimension} does not exist in {first}.")
        for part in parts:
            if part.ndim != first.ndim or without(part.shape, [dimension]) != without(first.shape, [dimension]):
                raise TypeError(f"concatenate: {first} and {part} may differ only along axis {dimension}.")
        shape = replaced(first.shape, dimension, sum(part.shape[dimension] for part in parts))
        return first.update(shape, weak_type=all(part.weak_type for part in parts))

    def legalizer(self, target: Target, out: ShapedArray, *parts: ShapedArray, dimension: int) -> Callable | None:
        return self._in_groups if len(parts) > _MOST_PARTS else None

    def _in_groups(self, out: ShapedArray, *parts: Array, dimension: int) -> Array:
        groups = [parts[i : i + _MOST_PARTS] for i in range(0, len(parts), _MOST_PARTS)]
        return concatenate([concatenate(group, dimension) for group in groups], dimension)

    def lower(self, emit: Emitter, out: ShapedArray, *parts: Value, dimension: int) -> Value:
        return emit.op("stablehlo.concatenate", parts, out, {"dimension": dimension})

    def host(self, *parts: np.ndarray, dimension: int) -> np.ndarray:
        return np.concatenate(parts, dimension)

    def transpose(self, cotangent: Any, *parts: Any, dimension: int) -> list[Any]:
        pieces = split(cotangent, [part.aval.shape[dimension] for part in parts], dimension)
        return [piece if is_linear(part) else None for piece, part in zip(pieces, parts)]

    def batch(self, args: Sequence[Any], dims: Dims, *, dimension: int) -> tuple[Any, int]:
        size, target = batch_size(args, dims), next(dim for dim in dims if dim is not None)
        return concatenate(
            [batch_at(x, dim, size, target) for x, dim in zip(args, dims)], past(dimension, target)
        ), target


class _Split(Movement):
    mask_role = "discards"
    multiple_results = True

    def infer(self, x: ShapedArray, *, sizes: tuple, axis: int) -> list[ShapedArray]:
        if any(size < 0 for size in sizes) or sum(sizes) != x.shape[axis]:
            raise ValueError(f"split: axis {axis} of {x} cannot be cut into pieces of the sizes {sizes}.")
        return [x.update(replaced(x.shape, axis, size)) for size in sizes]

    def expand(self, x: Array, *, sizes: tuple, axis: int) -> list[Array]:
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [slice_axis(x, start, limit, axis) for start, limit in bounds]

    def transpose(self, cotangents: Sequence[Any], x: Any, *, sizes: tuple, axis: int) -> list[Any]:
        return [concatenate(list(map(ops.instantiate, cotangents)), axis)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, sizes: tuple, axis: int) -> tuple[Any, Any]:
        return split(args[0], sizes, past(axis, dims[0])), [dims[0]] * len(sizes)


class _Stack(Movement):
    def infer(self, *parts: ShapedArray, axis: int) -> ShapedArray:
        self.require(_EVERY_KIND, *parts)
        first = parts[0]
        for part in parts:
            if part.shape != first.shape:
                raise ValueError(f"stack: the arrays must have one shape, but there are {first} and {part}.")
        return first.update(inserted(first.shape, axis, len(parts)), weak_type=all(part.weak_type for part in parts))

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, *, axis: int) -> Correspondence:
        return without(range(out.ndim), [axis])

    def expand(self, *parts: Array, axis: int) -> Array:
        return concatenate([ops.expand_dims(part, [axis]) for part in parts], axis)

    def host(self, *parts: np.ndarray, axis: int) -> np.ndarray:
        return np.stack(parts, axis) if axis else np.array(parts)

    def transpose(self, cotangent: Any, *parts: Any, axis: int) -> list[Any]:
        return [piece if is_linear(part) else None for piece, part in zip(unstack(cotangent, axis), parts)]

    def batch(self, args: Sequence[Any], dims: Dims, *, axis: int) -> tuple[Any, int]:
        size, target = batch_size(args, dims), next(dim for dim in dims if dim is not None)
        parts = [batch_at(x, dim, size, target) for x, dim in zip(args, dims)]
        return stack(parts, past(axis, target)), target + (axis < target)


class _Unstack(Movement):
    mask_role = "discards"
    multiple_results = True

    def infer(self, x: ShapedArray, *, axis: int) -> list[ShapedArray]:
        return [x.update(without(x.shape, [axis]))] * x.shape[axis]

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, *, axis: int) -> Correspondence:
        return surviving(out.ndim + 1, [axis])

    def expand(self, x: Array, *, axis: int) -> list[Array]:
        return [index_axis(x, index, axis) for index in range(x.shape[axis])]

    def host(self, x: np.ndarray, *, axis: int) -> list[np.ndarray]:
        return list(np.moveaxis(x, axis, 0) if axis else x)

    def transpose(self, cotangents: Sequence[Any], x: Any, *, axis: int) -> list[Any]:
        return [stack(list(map(ops.instantiate, cotangents)), axis)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, axis: int) -> tuple[Any, Any]:
        (x,), (dim,) = args, dims
        rows = unstack(x, past(axis, dim))
        return rows, [dim - (axis < dim)] * len(rows)


stack_p, unstack_p = _Stack("stack"), _Unstack("unstack")
slice_p, pad_p, concatenate_p, split_p = _Slice("slice"), _Pad("pad"), _Concatenate("concatenate"), _Split("split")


def slice(x: Array, starts: Iterable[Any], limits: Iterable[Any], strides: Iterable[int] | None = None) -> Array:
    """Returns `x[start:limit:stride, ...]`, for bounds that lie inside it."""
    starts, limits, unit = tuple(starts), tuple(limits), (1,) * x.aval.ndim
    strides = unit if strides is None else tuple(strides)
    if limits == x.aval.shape and strides == unit and starts == (0,) * len(unit):
        return x
    return slice_p.bind(x, start_indices=starts, limit_indices=limits, strides=strides)


def slice_axis(x: Array, start: Any, limit: Any, axis: int = 0, stride: int = 1) -> Array:
    """`slice` along one non-negative axis."""
    ndim = x.aval.ndim
    return slice(
        x, replaced((0,) * ndim, axis, start), replaced(x.shape, axis, limit), replaced((1,) * ndim, axis, stride)
    )


def index_axis(x: Array, index: int, axis: int = 0) -> Array:
    """Takes one non-negative position along an axis, which it drops."""
    return ops.squeeze(slice_axis(x, index, index + 1, axis), [axis])


def pad(x: Array, fill: Any, padding: Iterable[Sequence[int]]) -> Array:
    """Puts `(before, after, between)` copies of a scalar along each axis. Negative edges cut."""
    config = tuple(map(tuple, padding))
    x, fill = with_scalars_adopted([x, fill], "pad")
    if config == ((0, 0, 0),) * x.ndim and fill.aval.matches(x.aval.update(shape=())):
        return x
    return pad_p.bind(x, fill, padding_config=config)


def concatenate(parts: Sequence[Array], axis: int = 0) -> Array:
    return parts[0] if len(parts) == 1 else concatenate_p.bind(*parts, dimension=axis)


def stack(parts: Sequence[Array], axis: int = 0) -> Array:
    return stack_p.bind(*parts, axis=axis)


def unstack(x: Array, axis: int = 0) -> list[Array]:
    return unstack_p.bind(x, axis=axis) if x.aval.shape[axis] != 0 else []


def split(x: Array, sizes: Iterable[Any], axis: int = 0) -> list[Array]:
    return split_p.bind(x, sizes=tuple(sizes), axis=axis)
