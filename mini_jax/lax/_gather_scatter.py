"""XLA's gather and scatter, of which indexing with arrays is a special case."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axes, canonicalize_dim, canonicalize_shape, without
from mini_jax._core.typing import ArrayLike
from mini_jax._debug.checks.bounds import check_windows
from mini_jax._debug.checks.detectors import table_windows
from mini_jax._ops.gathering import gather_p
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._ops.scattering import Scatter
from mini_jax._ops.windows import GatherDimensionNumbers, GatherScatterMode, Mode, ScatterDimensionNumbers, window_sizes
from mini_jax._transforms.vmap import vmap

__all__ = [
    "GatherDimensionNumbers", "GatherScatterMode", "ScatterDimensionNumbers", "gather", "gather_p", "index_take",
    "scatter", "scatter_add", "scatter_add_p", "scatter_apply", "scatter_max", "scatter_max_p", "scatter_min",
    "scatter_min_p", "scatter_mul", "scatter_mul_p", "scatter_p", "scatter_sub", "scatter_sub_p",
]  # fmt: skip

Numbers = TypeVar("Numbers", GatherDimensionNumbers, ScatterDimensionNumbers)


def _normalised(kind: type[Numbers], numbers: Any) -> Numbers:
    return kind(*[tuple([canonicalize_dim(axis, "A dimension number") for axis in axes]) for axes in numbers])


def gather(
    operand: ArrayLike,
    start_indices: ArrayLike,
    dimension_numbers: GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    *,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    mode: str | Mode | None = None,
    fill_value: Any = None,
    out_sharding: Any = None,
) -> Array:
    """Returns the windows of shape `slice_sizes` whose starts lie along the last axis of `start_indices`.

    `mode` is a `GatherScatterMode` or its name, by default "promise_in_bounds". `unique_indices` promises that no two
    windows overlap, and `indices_are_sorted` that the starts are in order.
    """
    x, indices = as_arrays("gather", operand, start_indices)
    numbers = _normalised(GatherDimensionNumbers, dimension_numbers)
    sizes = tuple([canonicalize_dim(size, "gather: each of slice_sizes") for size in slice_sizes])
    result = ops.gather(
        x,
        indices,
        numbers,
        sizes,
        mode=Mode.PROMISE_IN_BOUNDS if mode is None else Mode.from_any(mode),
        fill=fill_value,
        unique=bool(unique_indices),
        ordered=bool(indices_are_sorted),
    )
    if mode is None and config.check_bounds.value:
        check_windows(x.shape, table_windows(indices, numbers[2], sizes))
    return ops.place(result, out_sharding, "gather")


def index_take(src: ArrayLike, idxs: Sequence[ArrayLike], axes: Sequence[int]) -> Array:
    """Returns `src` indexed along each of `axes` by a 1-d array, modulo its size. The picked axis comes first."""
    x, *indices = as_arrays("index_take", src, *idxs)
    axes = canonicalize_axes(axes, x.ndim, "index_take")
    dtype = ops.index_dtype(*x.shape, starts=indices)
    columns = [ops.wrapped_positions(index, x.shape[axis], dtype) for index, axis in zip(indices, axes, strict=True)]
    numbers = GatherDimensionNumbers(tuple(range(1, 1 + len(without(x.shape, axes)))), tuple(sorted(axes)), axes)
    return ops.gather(x, ops.stack(columns, 1), numbers, [1 if i in axes else dim for i, dim in enumerate(x.shape)])


def _scatterer(primitive: Scatter, action: str) -> Callable[..., Array]:
    name = primitive.name.replace("-", "_")

    def function(
        operand: ArrayLike,
        scatter_indices: ArrayLike,
        updates: ArrayLike,
        dimension_numbers: ScatterDimensionNumbers,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: str | Mode | None = None,
        out_sharding: Any = None,
    ) -> Array:
        x, indices, updates = as_arrays(name, operand, scatter_indices, updates)
        numbers = _normalised(ScatterDimensionNumbers, dimension_numbers)
        result = primitive(
            x, indices, updates, numbers, mode=Mode.from_any(mode), unique=bool(unique_indices),
            ordered=bool(indices_are_sorted),
        )  # fmt: skip
        if mode is None and config.check_bounds.value:
            check_windows(x.shape, table_windows(indices, numbers[2], window_sizes(x.shape, updates.shape, numbers)))
        return ops.place(result, out_sharding, name)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = (
        f"Returns `operand` with the windows that `gather` would read {action}.\n\n"
        "By default, a window that does not lie wholly inside the operand is skipped."
    )
    return function


scatter = _scatterer(scatter_p := ops.scatter, "replaced by `updates`. Where windows overlap, any one may win")
scatter_add = _scatterer(scatter_add_p := ops.scatter_add, "increased by `updates`")
scatter_sub = _scatterer(scatter_sub_p := ops.scatter_sub, "decreased by `updates`")
scatter_mul = _scatterer(scatter_mul_p := ops.scatter_mul, "multiplied by `updates`")
scatter_min = _scatterer(scatter_min_p := ops.scatter_min, "lowered to `updates` where those are smaller")
scatter_max = _scatterer(scatter_max_p := ops.scatter_max, "raised to `updates` where those are larger")


def _on_elements(func: Callable, x: Array) -> Array:
    def checked(element: Array) -> Array:
        result = as_array(func(element), "apply: the function's result")
        weak = result.weak_type and dtypes.join([(x.dtype, False), (result.dtype, True)])[0] == x.dtype
        if result.ndim or not (weak or result.dtype == x.dtype):
            raise TypeError(f"apply: the function must keep the type {element.aval}, but returns {result.aval}.")
        return ops.convert(result, x.dtype, x.weak_type)

    return ops.reshape(vmap(checked)(ops.reshape(x, [x.size])), x.shape)


def _repeatedly(func: Callable, x: Array, times: Array) -> Array:
    """Applies `func` to each element of `x` as often as `times` says."""

    def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, values = carry
        return ops.add(done, 1), ops.select(ops.lt(done, times), _on_elements(func, values), values)

    rounds = ops.reduce_max(times, range(times.ndim))
    return lax.while_loop(lambda carry: ops.lt(carry[0], rounds), step, (ops.full_like(rounds, 0), x))[1]


def scatter_apply(
    operand: ArrayLike,
    scatter_indices: ArrayLike,
    func: Callable[[Array], ArrayLike],
    dimension_numbers: ScatterDimensionNumbers,
    *,
    update_shape: Sequence[int] = (),
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    mode: str | Mode | None = None,
    out_sharding: Any = None,
) -> Array:
    """Returns `operand` with a function of a scalar applied to each element, once for each window that holds it.

    `update_shape` is the shape that `scatter`'s updates would have. Unless the indices are promised to be unique, this
    takes as many passes as the most often named element needs.
    """
    if out_sharding is not None:
        flags: dict[str, Any] = {
            "indices_are_sorted": indices_are_sorted,
            "unique_indices": unique_indices,
            "mode": mode,
        }
        result = scatter_apply(operand, scatter_indices, func, dimension_numbers, update_shape=update_shape, **flags)
        return ops.place(result, out_sharding, "scatter_apply")
    x, indices = as_arrays("scatter_apply", operand, scatter_indices)
    numbers, shape = _normalised(ScatterDimensionNumbers, dimension_numbers), canonicalize_shape(update_shape)
    options: dict[str, Any] = {
        "mode": Mode.from_any(mode),
        "unique": bool(unique_indices),
        "ordered": bool(indices_are_sorted),
    }
    ones = ops.full(shape, 1, dtypes.int32)
    ops.scatter_add.infer(x.aval.update(dtype=ones.dtype), indices.aval, ones.aval, dimension_numbers=numbers)
    if x.size == 0 or ones.size == 0:
        return x

    def read(source: Array) -> Array:
        sizes = window_sizes(x.shape, shape, numbers)
        return ops.gather(source, indices, GatherDimensionNumbers(*numbers), sizes, mode=Mode.CLIP)

    if unique_indices or math.prod(indices.shape[:-1]) == 1:
        return ops.scatter(x, indices, _on_elements(func, read(x)), numbers, **options)
    times = ops.scatter_add(ops.full(x.shape, 0, ones.dtype), indices, ones, numbers, **options)
    if x.size <= ones.size:
        return _repeatedly(func, x, times)
    return ops.scatter(x, indices, _repeatedly(func, read(x), read(times)), numbers, **options)
