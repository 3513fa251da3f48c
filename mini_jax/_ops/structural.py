"""Changing an array's shape, and the order of its axes and elements."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core.array import Array
from mini_jax._core.propagation import ROW_MAJOR, Correspondence, Types
from mini_jax._core.types import Shape, ShapedArray, inserted, without
from mini_jax._ops.families import Movement, past

__all__ = [
    "broadcast_in_dim", "broadcast_in_dim_p", "broadcast_to", "expand_dims", "moveaxis", "reshape", "reshape_p", "rev",
    "rev_p", "squeeze", "squeeze_p", "tile", "tile_p", "transpose", "transpose_p",
]  # fmt: skip


class _BroadcastInDim(Movement):
    def infer(self, x: ShapedArray, *, shape: Shape, broadcast_dimensions: tuple[int, ...]) -> ShapedArray:
        dims = broadcast_dimensions
        if len(dims) != x.ndim or list(dims) != sorted(set(dims)) or not all(0 <= d < len(shape) for d in dims):
            raise TypeError(
                f"broadcast_in_dim: broadcast_dimensions must give, in increasing order, an axis of {shape} "
                f"for each axis of {x}, but is {dims}."
            )
        if any(size != 1 and size != shape[d] for size, d in zip(x.shape, dims)):
            raise TypeError(f"broadcast_in_dim: {x} cannot be broadcast to {shape} along the axes {dims}.")
        return x.update(shape)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return params["broadcast_dimensions"]

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, shape: Shape, broadcast_dimensions: tuple) -> Value:
        return emit.op("stablehlo.broadcast_in_dim", [x], out, {"broadcast_dimensions": broadcast_dimensions})

    def host(self, x: np.ndarray, *, shape: Shape, broadcast_dimensions: tuple) -> np.ndarray:
        aligned = [1] * len(shape)
        for size, axis in zip(x.shape, broadcast_dimensions):
            aligned[axis] = size
        result = np.empty(shape, x.dtype)
        result[...] = x.reshape(aligned)
        return result

    def transpose(self, cotangent: Any, x: Any, *, shape: Shape, broadcast_dimensions: tuple) -> list[Any]:
        kept = [axis for size, axis in zip(x.aval.shape, broadcast_dimensions) if size == shape[axis]]
        return [reshape(ops.reduce_sum(cotangent, without(range(len(shape)), kept)), x.aval.shape)]

    def batch(
        self, args: Sequence[Any], dims: Sequence[int], *, shape: Shape, broadcast_dimensions: tuple
    ) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        target = broadcast_dimensions[dim - 1] + 1 if dim else 0
        axes = inserted([past(axis, target) for axis in broadcast_dimensions], dim, target)
        return broadcast_in_dim(x, inserted(shape, target, x.shape[dim]), axes), target


class _Reshape(Movement):
    def infer(self, x: ShapedArray, *, new_sizes: Shape) -> ShapedArray:
        if math.prod(new_sizes) != x.size:
            raise TypeError(
                f"reshape: {x} has {x.size} elements, but the shape {new_sizes} has {math.prod(new_sizes)}."
            )
        return x.update(new_sizes)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return ROW_MAJOR

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, new_sizes: Shape) -> Value:
        return emit.op("stablehlo.reshape", [x], out)

    def host(self, x: np.ndarray, *, new_sizes: Shape) -> np.ndarray:
        return x.reshape(new_sizes)

    def transpose(self, cotangent: Any, x: Any, *, new_sizes: Shape) -> list[Any]:
        return [reshape(cotangent, x.aval.shape)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, new_sizes: Shape) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        before = math.prod(x.shape[:dim])
        # The batch dimension stays in place if the new shape has a boundary there too.
        target = next((i for i in range(len(new_sizes) + 1) if math.prod(new_sizes[:i]) == before), None)
        if target is None:
            x, dim, target = moveaxis(x, dim, 0), 0, 0
        return reshape(x, inserted(new_sizes, target, x.shape[dim])), target


class _Squeeze(Movement):
    def infer(self, x: ShapedArray, *, dimensions: tuple[int, ...]) -> ShapedArray:
        if not all(0 <= axis < x.ndim and x.shape[axis] == 1 for axis in dimensions):
            raise ValueError(f"squeeze removes only axes of size 1, which the axes {dimensions} of {x} are not.")
        return x.update(without(x.shape, dimensions))

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        return ROW_MAJOR

    def expand(self, x: Array, *, dimensions: tuple) -> Array:
        return squeeze(x, dimensions)

    def transpose(self, cotangent: Any, x: Any, *, dimensions: tuple) -> list[Any]:
        return [reshape(cotangent, x.aval.shape)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, dimensions: tuple) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        return squeeze(x, [past(axis, dim) for axis in dimensions]), dim - sum(axis < dim for axis in dimensions)


def _interleaved(reps: tuple, shape: Shape) -> Shape:
    return tuple([size for pair in zip(reps, shape) for size in pair])


class _Tile(Movement):
    def infer(self, x: ShapedArray, *, reps: tuple) -> ShapedArray:
        if len(reps) != x.ndim or any(count < 0 for count in reps):
            raise TypeError(f"tile needs a non-negative count for each axis of {x}, not {reps}.")
        return x.update([count * size for count, size in zip(reps, x.shape)])

    def expand(self, x: Array, *, reps: tuple) -> Array:
        copies = broadcast_in_dim(x, _interleaved(reps, x.shape), range(1, 2 * x.ndim, 2))
        return reshape(copies, self.infer(x.aval, reps=reps).shape)

    def transpose(self, cotangent: Any, x: Any, *, reps: tuple) -> list[Any]:
        copies = reshape(cotangent, _interleaved(reps, x.aval.shape))
        return [ops.reduce_sum(copies, tuple(range(0, copies.ndim, 2)))]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, reps: tuple) -> tuple[Any, int]:
        return tile(args[0], inserted(reps, dims[0], 1)), dims[0]


class _Transpose(Movement):
    def infer(self, x: ShapedArray, *, permutation: tuple[int, ...]) -> ShapedArray:
        if sorted(permutation) != list(range(x.ndim)):
            raise TypeError(f"transpose: {permutation} must name each axis of {x} exactly once.")
        return x.update([x.shape[axis] for axis in permutation])

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, *, permutation: tuple) -> Correspondence:
        return list(map(permutation.index, range(out.ndim)))

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, permutation: tuple) -> Value:
        return emit.op("stablehlo.transpose", [x], out, {"permutation": permutation})

    def host(self, x: np.ndarray, *, permutation: tuple) -> np.ndarray:
        return x.transpose(permutation)

    def transpose(self, cotangent: Any, x: Any, *, permutation: tuple) -> list[Any]:
        return [transpose(cotangent, map(permutation.index, range(len(permutation))))]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, permutation: tuple) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        return transpose(x, inserted([past(axis, dim) for axis in permutation], dim, dim)), dim


class _Rev(Movement):
    def infer(self, x: ShapedArray, *, dimensions: tuple[int, ...]) -> ShapedArray:
        if len(set(dimensions)) < len(dimensions) or not all(0 <= axis < x.ndim for axis in dimensions):
            raise TypeError(f"rev: {dimensions} must be distinct axes of {x}.")
        return x

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, dimensions: tuple) -> Value:
        return emit.op("stablehlo.reverse", [x], out, {"dimensions": dimensions})

    def host(self, x: np.ndarray, *, dimensions: tuple) -> np.ndarray:
        return np.flip(x, dimensions)

    def transpose(self, cotangent: Any, x: Any, *, dimensions: tuple) -> list[Any]:
        return [rev(cotangent, dimensions)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], *, dimensions: tuple) -> tuple[Any, int]:
        return rev(args[0], [past(axis, dims[0]) for axis in dimensions]), dims[0]


broadcast_in_dim_p = _BroadcastInDim("broadcast_in_dim")
reshape_p, transpose_p, rev_p = _Reshape("reshape"), _Transpose("transpose"), _Rev("rev")
squeeze_p, tile_p = _Squeeze("squeeze"), _Tile("tile")


def broadcast_in_dim(x: Array, shape: Iterable[Any], dims: Iterable[int]) -> Array:
    """Returns `x` broadcast to `shape`, with its axes placed at `dims`."""
    shape, dims = tuple(shape), tuple(dims)
    if x.aval.shape == shape and dims == tuple(range(len(shape))):
        return x
    return broadcast_in_dim_p.bind(x, shape=shape, broadcast_dimensions=dims)


def broadcast_to(x: Array, shape: Shape) -> Array:
    """Broadcasts as NumPy does."""
    return x if x.aval.shape == shape else broadcast_in_dim(x, shape, range(len(shape) - x.aval.ndim, len(shape)))


def reshape(x: Array, shape: Iterable[Any]) -> Array:
    shape = tuple(shape)
    return x if x.aval.shape == shape else reshape_p.bind(x, new_sizes=shape)


def expand_dims(x: Array, axes: Iterable[int]) -> Array:
    """Adds axes of size 1, at these non-negative positions of the result."""
    shape = list(x.aval.shape)
    for axis in sorted(axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


def squeeze(x: Array, axes: Iterable[int]) -> Array:
    """Removes these non-negative axes, which have size 1."""
    return reshape(x, without(x.aval.shape, axes))


def tile(x: Array, reps: Iterable[Any]) -> Array:
    """Repeats the whole of `x` along each axis."""
    reps = tuple(reps)
    return x if reps == (1,) * x.aval.ndim else tile_p.bind(x, reps=reps)


def transpose(x: Array, permutation: Iterable[int]) -> Array:
    permutation = tuple(permutation)
    return x if permutation == tuple(range(x.aval.ndim)) else transpose_p.bind(x, permutation=permutation)


def moveaxis(x: Array, source: Any, destination: int) -> Array:
    """Moves one axis. Either position may be negative."""
    if source == destination:
        return x
    axes = list(range(x.aval.ndim))
    axes.insert(destination % x.aval.ndim, axes.pop(source))
    return transpose(x, axes)


def rev(x: Array, axes: Iterable[int]) -> Array:
    """Reverses the order of the elements along some axes."""
    axes = tuple(axes)
    return rev_p.bind(x, dimensions=axes) if axes else x
