"""Writing many windows into an array at once, or combining them with what is there."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Op
from mini_jax._core.propagation import Correspondence, Types
from mini_jax._core.types import Shape, ShapedArray, fits, is_static, without
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax._ops import arithmetic, windows
from mini_jax._ops.families import Dims, Movement, batch_at, batch_size
from mini_jax._ops.windows import GatherDimensionNumbers, Mode, ScatterDimensionNumbers

__all__ = ["Scatter", "scatter", "scatter_add", "scatter_max", "scatter_min", "scatter_mul", "scatter_sub"]


# Each update rounds. Past these counts the loss shows: in 16 bits, and in the fifth digit of 32.
_FEW_UPDATES, MANY_UPDATES = 16, 4096


def depth(indices: Any, params: dict[str, Any]) -> Any:
    """Returns the most updates that can land on one element."""
    rows = without(indices.shape[:-1], params["dimension_numbers"].scatter_indices_batching_dims)
    return 1 if params["unique_indices"] else math.prod(rows)


def total_dtype(dtype: Any, count: Any) -> Any:
    """Returns the dtype in which so many updates of one element are accumulated, one after another."""
    if dtypes.kind(dtype) not in dtypes.INEXACT or (is_static(count) and count <= _FEW_UPDATES):
        return dtype
    if is_static(count) and count <= MANY_UPDATES:
        return ops.accumulator(dtype)
    return dtypes.complex128 if dtypes.kind(dtype) == "c" else dtypes.float64


class Scatter(Op):
    """Replaces each element of each window by `combine(old, update)`. Windows that overlap are applied in turn."""

    accumulates = False  # Whether rounding errors build up over the updates of one element.

    def __init__(self, name: str, kinds: str, combine: Callable[[Array, Array], Array], ufunc: Any = None) -> None:
        super().__init__(name)
        self.kinds, self.combine, self.ufunc = kinds, combine, ufunc

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        if position != 1:
            return () if position else range(out.ndim)
        numbers = params["dimension_numbers"]
        kept = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
        return [kept.get(dim) for dim in range(avals[1].ndim)]

    def __call__(
        self,
        x: Array,
        indices: Array,
        updates: Array,
        numbers: ScatterDimensionNumbers,
        *,
        mode: Mode = Mode.FILL_OR_DROP,
        unique: bool = False,
        ordered: bool = False,
    ) -> Array:
        """`unique` promises that no two windows overlap, and `ordered` that their starts are sorted."""
        return self.bind(
            x, indices, updates, dimension_numbers=numbers, unique_indices=unique, indices_are_sorted=ordered, mode=mode
        )

    def infer(
        self, x: ShapedArray, indices: ShapedArray, updates: ShapedArray, *, dimension_numbers: Any, **params: Any
    ) -> ShapedArray:
        numbers = dimension_numbers
        windows.check_numbers(self.name, x, indices, numbers)
        self.require(self.kinds, x, updates)
        rows, window = indices.shape[:-1], numbers.update_window_dims
        if updates.ndim != len(rows) + len(window) or without(updates.shape, window) != rows:
            raise TypeError(f"{self.name}: apart from its window axes {window}, {updates} must have the shape {rows}.")
        sizes = windows.window_sizes(x.shape, updates.shape, numbers)
        if not all(fits(sizes[axis], x.shape[axis]) for axis in windows.spanned_axes(x.ndim, numbers)):
            raise TypeError(f"{self.name}: a window of shape {sizes} does not fit in {x}.")
        return x

    def legalize(self, out: ShapedArray, x: Array, indices: Array, updates: Array, **params: Any) -> Array:
        return self.folding(self.combine, x, indices, updates, **params)

    def folding(self, combine: Callable, x: Array, indices: Array, updates: Array, **params: Any) -> Array:
        """Returns XLA's scatter with any function of the old element and the update."""
        if x.size == 0 or updates.size == 0:
            return x
        numbers = params["dimension_numbers"]
        if params["mode"] is Mode.CLIP:
            indices = windows.clipped(indices, x.shape, numbers, windows.window_sizes(x.shape, updates.shape, numbers))
        else:  # XLA drops the windows that are outside.
            indices = windows.as_wide_indices(indices, x.shape)
        return ops.stablehlo(
            "scatter",
            [x, indices, updates],
            [x.aval],
            ops.scalar_region(combine, x.dtype, x.dtype),
            scatter_dimension_numbers=windows.attribute("scatter", numbers, indices.aval),
            indices_are_sorted=bool(params["indices_are_sorted"]),
            unique_indices=bool(params["unique_indices"]),
        )[0]

    def host(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray, **params: Any) -> np.ndarray:
        if not (x.size and updates.size):
            return x
        numbers = params["dimension_numbers"]
        sizes = windows.window_sizes(x.shape, updates.shape, numbers)
        positions, kept = windows.locator(x.shape, indices.shape[:-1], numbers, sizes)(indices)
        if kept is not None and params["mode"] is not Mode.CLIP:
            positions = np.where(kept, positions, x.size)
        if (window := numbers.update_window_dims) and window[0] < indices.ndim - 1:  # XLA goes window by window.
            order = without(range(updates.ndim), window) + window
            positions, updates = positions.transpose(order), updates.transpose(order)
        dtype = total_dtype(x.dtype, depth(indices, params)) if self.accumulates else x.dtype
        flat = np.empty(x.size + 1, dtype)  # Dropped updates land in the last element.
        flat[:-1], flat[-1:] = x.reshape(-1), x.flat[0]
        self.host_at(flat, positions.reshape(-1), updates.reshape(-1).astype(dtype, copy=False))
        return flat[:-1].reshape(x.shape)

    def host_at(self, flat: np.ndarray, positions: np.ndarray, updates: np.ndarray) -> None:
        self.ufunc.at(flat, positions, updates)

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, int]:
        (x, indices, updates), size, numbers = args, batch_size(args, dims), params["dimension_numbers"]
        if dims[1] is None:
            dim = dims[0] or 0
            numbers, position = windows.with_window_axis(numbers, x.ndim - (dims[0] is not None), dim)
        else:
            dim = position = 0
            indices, numbers = ops.moveaxis(indices, dims[1], 0), windows.with_leading_rows(numbers, True)
            params["indices_are_sorted"] = False
        x, updates = batch_at(x, dims[0], size, dim), batch_at(updates, dims[2], size, position)
        return self.bind(x, indices, updates, **params | {"dimension_numbers": numbers}), dim

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        """The rule for those that are linear in the operand and the updates together."""
        tangent = self.bind(ops.instantiate(tangents[0]), primals[1], ops.instantiate(tangents[2]), **params)
        return self.bind(*primals, **params), tangent


def read_back(x: Array, indices: Array, shape: Shape, params: dict[str, Any]) -> Array:
    """Returns the element of `x` that each update of this shape lands on, or 0 if it is dropped."""
    if x.size == 0:
        return ops.zeros(x.aval.update(shape))
    numbers = GatherDimensionNumbers(*params["dimension_numbers"])
    return ops.gather(
        x,
        indices,
        numbers,
        windows.window_sizes(x.shape, shape, numbers),
        mode=Mode.CLIP if params["mode"] is Mode.CLIP else Mode.FILL_OR_DROP,
        fill=0,
        unique=params["unique_indices"],
        ordered=params["indices_are_sorted"],
    )


class _Set(Scatter, Movement):
    mask_role = "discards"

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        return [(0, 2)]

    def host_at(self, flat: np.ndarray, positions: np.ndarray, updates: np.ndarray) -> None:
        flat[positions] = updates

    def _survivors(self, shape: Shape, indices: Array, updates: Shape, params: dict[str, Any]) -> Array:
        """Marks the updates that no other overwrites, by writing their serial numbers and reading them back."""
        numbers, board, serial_shape = params["dimension_numbers"], list(shape), list(updates)
        for position, axis in zip(numbers.update_window_dims, windows.spanned_axes(len(shape), numbers)):
            if axis not in numbers.scatter_dims_to_operand_dims:  # All windows coincide along it.
                board[axis] = serial_shape[position] = 1
        dtype = ops.index_dtype(count := math.prod(serial_shape))
        serials = ops.reshape(ops.iota(dtype, [count]), serial_shape)
        written = self.bind(ops.full(board, 0, dtype), indices, serials, **params)
        return ops.eq(read_back(written, indices, serials.shape, params), serials)

    def transpose(self, cotangent: Any, x: Any, indices: Any, updates: Any, **params: Any) -> list[Any]:
        shape, cotangents = updates.aval.shape, [None] * 3
        zeros: Any = ops.zeros(cotangent.aval.update(shape))
        if is_linear(x):
            cotangents[0] = self.bind(cotangent, indices, zeros, **params)
        if is_linear(updates):
            ct: Any = read_back(cotangent, indices, shape, params)
            if depth(indices, params) != 1 and zeros.size != 0:
                ct = ops.select(self._survivors(cotangent.shape, indices, shape, params), ct, zeros)
            cotangents[2] = ct
        return cotangents


class _Add(Scatter):
    mask_role, accumulates = "discards", True

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        return [(0, 2)]

    def transpose(self, cotangent: Any, x: Any, indices: Any, updates: Any, **params: Any) -> list[Any]:
        ct = read_back(cotangent, indices, updates.aval.shape, params) if is_linear(updates) else None
        if ct is not None and self is scatter_sub:
            ct = ops.neg(ct)
        return [cotangent if is_linear(x) else None, None, ct]


class _Multiply(Scatter):
    accumulates = True

    def _other_factors(self, x: Array, indices: Array, updates: Array, params: dict[str, Any]) -> Array:
        """Returns for each update the product of all else that meets in its element."""
        if depth(indices, params) in (0, 1):
            return read_back(x, indices, updates.shape, params)

        def sum_of_others(values: Array) -> Array:
            sums = scatter_add.bind(ops.full(x.shape, 0, values.dtype), indices, values, **params)
            return ops.sub(read_back(sums, indices, updates.shape, params), values)

        # Zeros cannot be divided out, so they are counted. A lone one stays a factor, for the second derivative.
        vanishes = ops.eq(updates, 0)
        nonzero, count = ops.select(vanishes, 1, updates), sum_of_others(ops.convert(vanishes, dtypes.int32))
        zeros = ops.select(ops.eq(count, 1), sum_of_others(ops.select(vanishes, updates, 0)), 0)
        product = read_back(self.bind(x, indices, nonzero, **params), indices, updates.shape, params)
        return ops.mul(ops.div(product, nonzero), ops.select(ops.le(count, 0), 1, zeros))

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        (x, indices, updates), (total, _, update_tangent) = primals, tangents
        if is_nonzero(total):
            total = self.bind(total, indices, updates, **params)
        if is_nonzero(update_tangent):
            term = ops.mul(update_tangent, self._other_factors(x, indices, updates, params))
            total = scatter_add.bind(ops.instantiate(total), indices, term, **params)
        return self.bind(*primals, **params), total

    def transpose(self, cotangent: Any, x: Any, indices: Any, updates: Any, **params: Any) -> list[Any]:
        if not is_linear(updates):
            return [self.bind(cotangent, indices, updates, **params), None, None]
        if is_linear(x) or depth(indices, params) not in (0, 1):
            raise NotImplementedError(
                "A scattered product is linear, and can be transposed, only in its operand or, with "
                "unique_indices=True, in its updates."
            )
        return [None, None, read_back(ops.mul(cotangent, x), indices, updates.aval.shape, params)]


class _Extreme(Scatter):
    def host_at(self, flat: np.ndarray, positions: np.ndarray, updates: np.ndarray) -> None:
        signs = np.copysign(1, flat) if flat.dtype.kind == "f" else None
        self.ufunc.at(flat, positions, updates)
        if signs is not None and not flat.all():  # XLA holds that -0 is below 0.
            self.ufunc.at(signs, positions, np.copysign(1, updates))
            np.copysign(flat, signs, out=flat, where=flat == 0)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        # The values that tie for an element share its derivative equally.
        (x, indices, updates), out = primals, self.bind(*primals, **params)
        stays = ops.or_(ops.eq(x, out), ops.ne(x, x))
        wins = ops.eq(updates, read_back(out, indices, updates.shape, params))
        ties = scatter_add.bind(ops.convert(stays, dtypes.int32), indices, ops.convert(wins, dtypes.int32), **params)
        own, given = (ops.select(chosen, ops.instantiate(t), 0) for chosen, t in zip((stays, wins), tangents[::2]))
        total = scatter_add.bind(own, indices, given, **params)
        return out, ops.div(total, ops.convert(ops.max(ties, 1), total.dtype, total.weak_type))


def _or_for_booleans(logical: Callable, numeric: Callable) -> Callable[[Array, Array], Array]:
    return lambda old, new: (logical if old.aval.kind == "b" else numeric)(old, new)


scatter = _Set("scatter", dtypes.ANY + "x", lambda old, new: new)
scatter_add = _Add("scatter-add", dtypes.ANY, _or_for_booleans(arithmetic.or_, arithmetic.add), np.add)
scatter_sub = _Add("scatter-sub", dtypes.NUMBER, arithmetic.sub, np.subtract)
scatter_mul = _Multiply("scatter-mul", dtypes.ANY, _or_for_booleans(arithmetic.and_, arithmetic.mul), np.multiply)
scatter_min = _Extreme("scatter-min", dtypes.ANY, arithmetic.min, np.minimum)
scatter_max = _Extreme("scatter-max", dtypes.ANY, arithmetic.max, np.maximum)
