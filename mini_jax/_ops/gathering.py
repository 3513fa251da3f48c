"""Reading many windows of an array at once."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.array import Array, from_host, from_numpy
from mini_jax._core.primitive import Target
from mini_jax._core.propagation import Correspondence, Types
from mini_jax._core.types import Shape, ShapedArray, fits, inserted, without
from mini_jax._ops import windows
from mini_jax._ops.families import Dims, Movement
from mini_jax._ops.windows import GatherDimensionNumbers, Mode, ScatterDimensionNumbers
from mini_jax._sharding.devices import default_placement

__all__ = ["as_fill", "gather", "gather_p"]


def _stored_fill(value: Any, dtype: Any) -> np.ndarray:
    """The default stands out: NaN, True, the lowest signed integer or the highest unsigned one."""
    kind = dtypes.kind(dtype)
    if kind == "0":
        return np.array(False)
    if value is None:
        value = np.nan if kind in dtypes.INEXACT else dtypes.extreme(dtype, kind != "i")
    return np.array(value).astype(dtype)


def as_fill(value: Any, aval: ShapedArray) -> Array:
    """Returns the scalar that reads outside an array of this type give: `value`, or the default for None."""
    dtype = aval.dtype
    if value is None and aval.kind == "x":
        stored = ops.full(dtype.storage_shape, _stored_fill(None, dtype.storage_dtype), dtype.storage_dtype)
        return ops.from_storage(stored, dtype)
    if isinstance(value, Array):
        fill = ops.convert(value, dtype, aval.weak_type)
    else:
        fill = from_numpy(_stored_fill(None, dtype) if value is None else value, dtype, aval.weak_type)
    if fill.ndim:
        raise ValueError(f"fill_value must be a scalar, not an array of shape {fill.shape}.")
    return fill


class _Gather(Movement):
    mask_role = "discards"

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        fill = _stored_fill(params["fill_value"], avals[0].dtype) if params["mode"] is Mode.FILL_OR_DROP else 0
        return [(0,)] if fill == 0 or fill != fill else []  # Each term is filled.

    def infer(
        self, x: ShapedArray, indices: ShapedArray, *, dimension_numbers: Any, slice_sizes: Shape, **params: Any
    ) -> ShapedArray:
        numbers, sizes = dimension_numbers, slice_sizes
        windows.check_numbers("gather", x, indices, numbers)
        limits = [dim or 1 for dim in x.shape] if 0 in indices.shape[:-1] else x.shape  # No window is read.
        if len(sizes) != x.ndim or not all(map(fits, sizes, limits)):
            raise TypeError(f"gather: a window of shape {sizes} does not fit in {x}.")
        if any(sizes[axis] != 1 for axis in numbers.collapsed_slice_dims) or any(
            sizes[axis] not in (0, 1) for axis in numbers.operand_batching_dims
        ):
            raise TypeError(
                f"gather: slice_sizes={sizes} must be 1 along the collapsed and batching axes of {numbers}."
            )
        return x.update(windows.windows_shape(indices.shape[:-1], numbers, sizes))

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        x, numbers = avals[0], params["dimension_numbers"]
        batch = without(range(out.ndim), numbers.offset_dims)
        if position:
            return [*batch, None]
        own = without(range(x.ndim), numbers.collapsed_slice_dims + numbers.operand_batching_dims)
        kept = {dim: to for dim, to in zip(own, numbers.offset_dims) if x.shape[dim] == out.shape[to]}
        kept |= {dim: batch[i] for dim, i in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)}
        return [kept.get(dim) for dim in range(x.ndim)]

    def legalize(self, out: ShapedArray, x: Array, indices: Array, **params: Any) -> Array:
        if out.size == 0:
            return ops.zeros(out)
        indices = windows.as_wide_indices(indices, x.shape)
        result = self.bind(x, indices, **params | {"mode": Mode.CLIP})
        if params["mode"] is not Mode.FILL_OR_DROP:
            return result
        kept = windows.inside(indices, x.shape, params["dimension_numbers"], params["slice_sizes"])
        fill = from_host(ShapedArray((), out.dtype), _stored_fill(params["fill_value"], out.dtype), default_placement())
        return ops.select(kept, result, fill)

    def legalizer(self, target: Target, out: ShapedArray, x: ShapedArray, indices: ShapedArray, **params: Any) -> Any:
        is_plain = out.size != 0 and params["mode"] is not Mode.FILL_OR_DROP and windows.is_wide(indices, x.shape)
        return None if is_plain else self.legalize

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, indices: Value, **params: Any) -> Value:
        attributes = {
            "dimension_numbers": windows.attribute("gather", params["dimension_numbers"], indices.aval),
            "slice_sizes": params["slice_sizes"],
            "indices_are_sorted": bool(params["indices_are_sorted"]),
        }
        return emit.op("stablehlo.gather", [x, indices], out, attributes)  # It clips.

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Any:
        locate = windows.locator(
            avals[0].shape, avals[1].shape[:-1], params["dimension_numbers"], params["slice_sizes"]
        )
        fills = params["mode"] is Mode.FILL_OR_DROP

        def kernel(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
            positions, kept = locate(indices)
            result = x.take(positions)
            if fills and kept is not None:
                return np.where(kept, result, _stored_fill(params["fill_value"], out.dtype))
            return result

        return kernel

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), self.bind(tangents[0], primals[1], **params | {"fill_value": 0})

    def transpose(self, cotangent: Any, x: Any, indices: Any, **params: Any) -> list[Any]:
        total = ops.scatter_add(
            ops.zeros(cotangent.aval.update(x.aval.shape, sharding=x.aval.explicit)),
            indices,
            cotangent,
            ScatterDimensionNumbers(*params["dimension_numbers"]),
            mode=params["mode"],
            unique=params["unique_indices"],
            ordered=params["indices_are_sorted"],
        )
        return [total, None]

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, int]:
        (x, indices), (dim, index_dim) = args, dims
        numbers, sizes, position = params["dimension_numbers"], params["slice_sizes"], 0
        if index_dim is None:
            assert dim is not None
            numbers, position = windows.with_window_axis(numbers, x.ndim - 1, dim)
            sizes = inserted(sizes, dim, x.shape[dim])
        else:
            indices, numbers = ops.moveaxis(indices, index_dim, 0), windows.with_leading_rows(numbers, dim is not None)
            params |= {"indices_are_sorted": False, "unique_indices": params["unique_indices"] and dim is not None}
            if dim is not None:
                x, sizes = ops.moveaxis(x, dim, 0), (int(x.shape[dim] != 0), *sizes)
        return self.bind(x, indices, **params | {"dimension_numbers": numbers, "slice_sizes": sizes}), position


gather_p = _Gather("gather")


def gather(
    x: Array,
    indices: Array,
    numbers: GatherDimensionNumbers,
    sizes: Iterable[Any],
    *,
    mode: Mode = Mode.PROMISE_IN_BOUNDS,
    fill: Any = None,
    unique: bool = False,
    ordered: bool = False,
) -> Array:
    """Returns the windows of shape `sizes` whose starts lie along the last axis of `indices`.

    `unique` promises that no two overlap, and `ordered` that the starts are sorted. `fill` may be traced.
    """
    sizes = tuple(sizes)
    if mode is Mode.ONE_HOT:
        mode, fill = Mode.FILL_OR_DROP, 0
    # Parameters are cache keys, which cannot tell 0.0 from -0.0, so other fills are selected afterwards.
    selects = mode is Mode.FILL_OR_DROP and fill is not None and type(fill) is not int
    result = gather_p.bind(
        x,
        indices,
        dimension_numbers=numbers,
        slice_sizes=sizes,
        unique_indices=unique,
        indices_are_sorted=ordered,
        mode=Mode.PROMISE_IN_BOUNDS if selects else mode,
        fill_value=fill if type(fill) is int else None,
    )
    if selects:
        return ops.select(windows.inside(indices, x.shape, numbers, sizes), result, as_fill(fill, x.aval))
    return result
