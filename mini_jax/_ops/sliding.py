"""The geometry of a window that slides over an array, which pooling and convolution share."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, depends_on_data, inserted, is_below, max_dim, min_dim, replaced

# The host takes an operation only if all of its windows together have at most this many elements.
HOST_WORK = 2**20


def dilated(size: Any, factor: int) -> Any:
    """Returns the length of `size` elements that lie `factor` apart."""
    return (size - 1) * factor + 1 if size != 0 else 0


def shortfall(size: Any, factor: int) -> Any:
    """Returns what `dilated` lacks for a size that depends on the data, where it takes no elements to have -1 gaps."""
    return (factor - 1) * (1 - min_dim(size, 1)) if depends_on_data(size) else 0


class Window(NamedTuple):
    """Each field has an entry for each axis. The array is dilated first, and then padded; negative padding cuts."""

    window_dimensions: tuple[Any, ...]
    window_strides: tuple[int, ...]
    padding: tuple[tuple[Any, Any], ...]
    base_dilation: tuple[int, ...]
    window_dilation: tuple[int, ...]

    def check(self, shape: Shape, caller: str, error: type[Exception] = TypeError) -> None:
        """Raises unless the window can slide over an array of this shape."""
        for name, values in self._asdict().items():
            if len(values) != len(shape):
                raise error(f"{caller}: {name} needs one entry for each of the sizes {shape}, but is {values}.")
            if name != "padding" and any(is_below(value, 1) for value in values):
                raise error(f"{caller}: {name} must be positive, but is {values}.")
        if any(is_below(size, 0) for size in self.padded_shape(shape)):
            raise ValueError(f"{caller}: the padding {self.padding} removes more than the sizes {shape} have.")

    @property
    def size(self) -> Any:
        return math.prod(self.window_dimensions)

    @property
    def spans(self) -> Shape:
        return tuple(map(dilated, self.window_dimensions, self.window_dilation))

    @property
    def pad_config(self) -> tuple:
        return tuple((low, high, factor - 1) for (low, high), factor in zip(self.padding, self.base_dilation))

    @property
    def is_tiling(self) -> bool:
        """Whether each window starts where the last one ended."""
        return all(map(self._tiles, range(len(self.padding))))

    def _tiles(self, axis: int) -> bool:
        return self.spans[axis] == self.window_dimensions[axis] == self.window_strides[axis]

    def padded_shape(self, shape: Shape) -> Shape:
        return tuple(dilated(n, factor) + sum(pad) for n, factor, pad in zip(shape, self.base_dilation, self.padding))

    def out_shape(self, shape: Shape) -> Shape:
        """Returns how many positions the window takes along each axis."""
        rooms = zip(self.padded_shape(shape), self.spans, self.window_strides)
        return tuple(max_dim(0, (size - span) // stride + 1) for size, span, stride in rooms)

    def with_axis(self, axis: int) -> "Window":
        """Returns the window for an array with one more axis, which it leaves alone."""
        return Window(*(inserted(field, axis, unit) for field, unit in zip(self, (1, 1, (0, 0), 1, 1))))

    def adjoint(self, shape: Shape) -> "Window":
        """Returns the window over the results that meets, for each element of the array, those that it entered."""
        padding = [
            (span - 1 - low, dilated(size, factor) + low - dilated(count, stride))
            for size, count, span, stride, (low, _), factor in zip(
                shape, self.out_shape(shape), self.spans, self.window_strides, self.padding, self.base_dilation
            )
        ]
        return self._replace(
            window_strides=self.base_dilation, padding=tuple(padding), base_dilation=self.window_strides
        )

    def swapped(self, shape: Shape) -> "Window":
        """Returns the window in which positions and offsets have changed places, as in a kernel's gradient."""
        counts = self.out_shape(shape)
        padding = [
            (low, span - 1 + dilated(count, stride) - dilated(size, factor) - low)
            for size, count, span, stride, (low, _), factor in zip(
                shape, counts, self.spans, self.window_strides, self.padding, self.base_dilation
            )
        ]
        return Window(counts, self.window_dilation, tuple(padding), self.base_dilation, self.window_strides)

    def attributes(self) -> dict[str, Any]:
        """Returns the attributes of a `reduce_window`."""
        names = ("window_dimensions", "window_strides", "padding", "base_dilations", "window_dilations")
        return dict(zip(names, self)) | {"padding": syntax.Padding(self.padding)}

    def view(self, x: np.ndarray, fill: Any) -> np.ndarray:
        """Returns a NumPy array's windows: an axis for each position, and then one for each offset."""
        padded = ops.pad_p.host(x, fill, padding_config=self.pad_config)
        steps = [
            step * n
            for factors in (self.window_strides, self.window_dilation)
            for step, n in zip(padded.strides, factors)
        ]
        return np.lib.stride_tricks.as_strided(padded, self.out_shape(x.shape) + self.window_dimensions, steps)

    def taps(self, x: Array, fill: Any = 0) -> Iterator[Array]:
        """Yields, for each offset in the window, the element at that offset from every position."""
        lengths = list(map(dilated, self.out_shape(x.shape), self.window_strides))
        padded = ops.pad(x, fill, self.pad_config)
        for starts in itertools.product(*map(range, [0] * x.ndim, self.spans, self.window_dilation)):
            yield ops.slice(padded, starts, [start + n for start, n in zip(starts, lengths)], self.window_strides)

    def patches(self, x: Array, fill: Any) -> Array:
        """Returns the windows of `x`, with each axis replaced by two: the position, and the offset in the window."""
        counts = self.out_shape(x.shape)
        shape = tuple(itertools.chain(*zip(counts, self.window_dimensions)))
        if 0 in counts:
            return ops.zeros(x.aval.update(shape))
        x = ops.pad(x, fill, self.pad_config)
        for axis in reversed(range(len(counts))):
            count, size, stride = counts[axis], self.window_dimensions[axis], self.window_strides[axis]
            if self._tiles(axis):
                x = ops.slice_axis(x, 0, count * size, axis)
                x = ops.reshape(x, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))
            else:
                starts = range(0, self.spans[axis], self.window_dilation[axis])
                x = ops.stack(
                    [ops.slice_axis(x, i, i + dilated(count, stride), axis, stride) for i in starts], axis + 1
                )
        return x

    def folded(self, combine: Callable, arrays: Sequence[Array], fills: Sequence[Any]) -> Sequence[Array]:
        """Folds an associative `combine(*earlier, *later)` over the windows of several arrays, in row-major order.

        Runs of 2, 4, 8, ... elements are shared between windows, so memory does not grow with their size.
        """
        counts = self.out_shape(arrays[0].shape)
        runs: Any = [ops.pad(x, fill, self.pad_config) for x, fill in zip(arrays, fills)]
        for axis in reversed(range(len(counts))):
            size, stride, gap = (
                field[axis] for field in (self.window_dimensions, self.window_strides, self.window_dilation)
            )
            totals, done = None, 0
            for bit in range(size.bit_length()):
                if bit:
                    length, shift = runs[0].shape[axis], gap << bit - 1
                    runs = combine(*[ops.slice_axis(x, i, i + length - shift, axis) for i in (0, shift) for x in runs])
                if size >> bit & 1:
                    parts = [ops.slice_axis(x, done, done + dilated(counts[axis], stride), axis, stride) for x in runs]
                    totals, done = combine(*totals, *parts) if totals else parts, done + (gap << bit)
            runs = totals
        return runs

    def overlap_add(self, patches: Array, shape: Shape) -> Array:
        """Sums patches back into an array of this shape: the transposition of `patches`."""
        if patches.size == 0:
            return ops.zeros(patches.aval.update(shape))
        x = patches
        for axis, length in enumerate(self.padded_shape(shape)):
            (count, size), stride = x.shape[axis : axis + 2], self.window_strides[axis]
            if self._tiles(axis):
                parts, stride = {0: ops.reshape(x, (*x.shape[:axis], count * size, *x.shape[axis + 2 :]))}, 1
            else:
                parts = {i * self.window_dilation[axis]: ops.index_axis(x, i, axis + 1) for i in range(size)}
            spread = []
            for start, part in parts.items():
                edges = start, length - start - dilated(part.shape[axis], stride), stride - 1
                spread.append(ops.pad(part, 0, replaced([(0, 0, 0)] * part.ndim, axis, edges)))
            x = functools.reduce(ops.add, spread)
        return self.unpadded(x)

    def unpadded(self, x: Array) -> Array:
        """Takes the padding and dilation off again."""
        x = ops.pad(x, 0, [(-low, -high, 0) for low, high in self.padding])
        return ops.slice(x, [0] * x.ndim, x.shape, self.base_dilation)


def offset_axes(ndim: int) -> tuple[int, ...]:
    """Returns the axes of `Window.patches` that run within a window, for an array of this rank."""
    return tuple(range(1, 2 * ndim, 2))
