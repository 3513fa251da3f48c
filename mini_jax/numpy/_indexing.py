"""`x[index]` and `x.at[index]`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._base import config, errors
from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl, from_host
from mini_jax._core.sharing import distinct
from mini_jax._core.tracing import is_users
from mini_jax._core.types import Shape, ShapedArray
from mini_jax._core.typing import ArrayLike
from mini_jax._debug.checks.bounds import check_index
from mini_jax._ops.index_parsing import Index, Layout, parse_index
from mini_jax._ops.promotion import as_array
from mini_jax._ops.scattering import Scatter
from mini_jax._ops.windows import Mode, windows_shape
from mini_jax._sharding.devices import default_placement
from mini_jax._staged.fused import fused

__all__ = ["index_exp", "s_"]

s_, index_exp = np.s_, np.index_exp

ModeLike = str | Mode | None
_READS, _WRITES = "The nearest element is read.", "The update is skipped."
_BASIC = {int, slice, type(None), type(...)}


def _host_view(x: Array, index: Any) -> np.ndarray | None:
    """Returns `x[index]` straight from NumPy, if `x` is small and the index is basic and in bounds."""
    if type(x) is not ArrayImpl or state.trace is not state.eager or not x.aval.small or x.aval.kind == "x":
        return None
    if not (_BASIC.issuperset(map(type, index)) if type(index) is tuple else type(index) in _BASIC):
        return None
    if x._placement is not default_placement() or not (x._placement.on_host and config.eager_on_host.value):
        return None
    try:
        return np.asarray(x._stored()[index])
    except (IndexError, TypeError, ValueError, OverflowError):
        return None


def _from_view(x: Any, view: np.ndarray) -> Array:
    aval = ShapedArray(view.shape, x.aval.dtype, x.aval.weak_type)
    return from_host(aval, np.asarray(view, order="C"), x._placement)


# Outside a staged program, positions are operands of these, so that a loop over `x[i]` traces and compiles only once.


@fused("layout", "options")
def _read(x: Array, layout: Layout, options: tuple, fill: Any, *starts: Any) -> Array:
    mode, unique, ordered = options
    return ops.read_index(x, layout, starts, mode, fill, unique, ordered)


@fused("layout", "scatter", "options")
def _write(x: Array, layout: Layout, scatter: Scatter, options: tuple, values: Array, *starts: Any) -> Array:
    return ops.write_index(x, layout, starts, values, scatter, *options)


def _is_whole(index: Index) -> bool:
    return index.layout.known and all(start is None for start in index.starts)


def _get(x: Array, index: Index, options: tuple = (Mode.PROMISE_IN_BOUNDS, False, False), fill: Any = None) -> Array:
    layout, starts = index[:2]
    if layout.known and (state.trace.stages or _is_whole(index) or is_users(state.trace)):
        return ops.read_index(x, layout, starts)
    return _read(x, layout, options, fill, *starts)


def getitem(x: Array, index: Any) -> Array:
    """Returns `x[index]`. An integer that is out of bounds reads the nearest element."""
    if (view := _host_view(x, index)) is not None:
        return _from_view(x, view)
    if not (parsed := parse_index(x.aval.shape, index)).layout.known:
        check_index(x.aval.shape, parsed, _READS)
    result = _get(x, parsed)
    return distinct(x) if result is x else result


def _fitted(values: Array, shape: Shape) -> Array | None:
    """Returns the values without the leading 1s that NumPy ignores, or None if they do not broadcast to `shape`."""
    own = values.aval.shape
    extra = max(len(own) - len(shape), 0)
    if any(size != 1 and size != dim for size, dim in zip(own[::-1], (*shape[::-1], *[1] * extra))):
        return None
    return ops.reshape(values, own[extra:])


def _over_mask(values: Array, index: Index) -> Array | None:
    """Lines values up with the axes that a kept mask spans, or returns None if they vary along what it selects."""
    shape, axis, ndim = index.layout.shape, index.mask_axis, index.mask.ndim
    before, after = shape[:axis], shape[axis + ndim :]
    selected = (1, *before, *after) if index.mask_moves else (*before, 1, *after)
    if (fitted := _fitted(values, selected)) is None or not fitted.ndim:
        return fitted
    return ops.reshape(ops.broadcast_to(fitted, selected), (*before, *[1] * ndim, *after))


@fused("scatter", "axis")
def _combine_where(old: Array, values: Array, mask: Array, scatter: Scatter, axis: int) -> Array:
    mask = ops.expand_dims(mask, range(mask.ndim, old.ndim - axis))
    return ops.select(mask, scatter.combine(old, values), old)


def _update(x: Array, index: Any, values: Array, scatter: Scatter, options: tuple, wraps: bool) -> Array:
    """Updates `x[index]` with values of the type of `x`."""
    if wraps and (view := _host_view(x, index)) is not None and values.aval.shape in ((), view.shape):
        new: Any = values if scatter is ops.scatter else scatter.combine(_from_view(x, view), values)
        if type(new) is ArrayImpl and not new._placement.committed:
            result = x._stored().copy()
            result[index] = new._stored()
            return from_host(x.aval, result, x._placement)
    parsed = parse_index(x.aval.shape, index, wraps, keep_mask=True)
    if options[0] is None:
        options = (Mode.FILL_OR_DROP, *options[1:])
        if not parsed.layout.known:
            check_index(x.aval.shape, parsed, _WRITES)
    if parsed.mask is not None:
        if (aligned := _over_mask(values, parsed)) is not None:
            old = _get(x, parsed, (Mode.CLIP, False, False))
            values, scatter = _combine_where(old, aligned, parsed.mask, scatter, parsed.mask_axis), ops.scatter
            if _is_whole(parsed):
                return ops.reshape(values, x.shape)
        else:
            parsed = parse_index(x.aval.shape, index, wraps)
    layout, starts = parsed[:2]
    if 0 in layout.shape:
        return x
    if (fitted := _fitted(values, layout.shape)) is None:
        raise errors.located(
            ValueError(
                f"Values of shape {values.shape} cannot be broadcast to x[index], which has shape {layout.shape}."
            )
        )
    return _write(x, layout, scatter, options, fitted, *starts)


def _as_values(values: Any, x: ShapedArray) -> Array:
    """Returns the values in the dtype of `x`, or in a wider one if that cannot hold them."""
    if dtypes.PYTHON_KINDS.get(type(values)) == x.kind or (type(values) in (int, bool) and x.kind in dtypes.NUMBER):
        return ops.scalar(values, x.dtype, x.weak_type)
    values = jnp.asarray(values) if isinstance(values, list | tuple) else as_array(values, "x.at[index]")
    if values.aval.dtype != x.dtype:
        try:
            wide = dtypes.join([(x.dtype, False), (values.aval.dtype, values.aval.weak_type)])[0]
        except errors.TypePromotionError as error:
            raise errors.located(errors.TypePromotionError(f"x.at[index]: {error}")) from None
        if wide != x.dtype:
            errors.warn(
                f"x.at[index] keeps the dtype {x.dtype}, which cannot hold every {values.dtype} value. "
                "Convert the array or the values with .astype().",
                FutureWarning,
            )
            return ops.convert(values, wide)
    return ops.convert(values, x.dtype, x.weak_type)


def _touched(x: Array, index: Any, options: tuple, wraps: bool) -> Array:
    return _update(ops.full(x.shape, False, bool), index, ops.scalar(True, dtypes.bool_), ops.scatter, options, wraps)


def _scatter(scatter: Scatter, x: Array, index: Any, values: Any, options: tuple, wraps: bool) -> Array:
    values, aval = _as_values(values, x.aval), x.aval
    if scatter is ops.scatter or values.aval.dtype == aval.dtype:
        return _update(x, index, ops.convert(values, aval.dtype, aval.weak_type), scatter, options, wraps)
    wide = _update(ops.convert(x, values.dtype), index, values, scatter, options, wraps)
    # The other elements must not pass through the wider dtype, as float32 cannot hold every int32.
    return ops.select(_touched(x, index, options, wraps), ops.convert(wide, aval.dtype, aval.weak_type), x)


def _by_products(name: str, x: Array, index: Any, values: Any, options: tuple, wraps: bool) -> Array:
    """Divides or raises each element by the product of the values that land on it."""
    if name == "divide" and x.aval.kind in dtypes.BITS:
        x = ops.convert(x, dtypes.permitted(dtypes.to_inexact(x.dtype)), x.weak_type)
        values = ops.convert(values, x.dtype) if (values := jnp.asarray(values)).aval.kind in dtypes.BITS else values
    result = getattr(jnp, name)(x, _scatter(ops.scatter_mul, ops.full_like(x, 1), index, values, options, wraps))
    return ops.select(_touched(x, index, options, wraps), result, ops.convert(x, result.dtype, result.weak_type))


def _updater(name: str, update: Callable, how: Any, doc: str) -> Callable[..., Array]:
    def method(
        self: "Selection",
        values: ArrayLike,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: ModeLike = None,
        out_sharding: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Array:
        options = (None if mode is None else Mode.from_any(mode), bool(unique_indices), bool(indices_are_sorted))
        result = update(how, self.array, self.index, values, options, bool(wrap_negative_indices))
        return ops.place(result, out_sharding, name)

    method.__name__, method.__qualname__, method.__doc__ = name, f"Selection.{name}", doc
    return method


class Selection:
    """`x.at[index]`: its methods read those elements, or return a copy of `x` with them changed.

    Under `jit` the copy is made in place where possible. An element that is named twice is updated twice, unlike with
    NumPy's `+=`. The methods share these arguments:

    - `mode`: what an index out of bounds does. "clip" takes the nearest element; "fill" or "drop" reads `fill_value`
      and skips the update. By default reads clip and updates are skipped.
    - `wrap_negative_indices`: if false, a negative integer is out of bounds.
    - `indices_are_sorted`, `unique_indices`: promises that allow faster code, and give wrong results if untrue.
    """

    __slots__ = ("array", "index")

    def __init__(self, array: Array, index: Any) -> None:
        self.array, self.index = array, index

    def __repr__(self) -> str:
        return f"{self.array!r}.at[{self.index!r}]"

    def get(
        self,
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: ModeLike = None,
        fill_value: ArrayLike | None = None,
        out_sharding: Any = None,
        wrap_negative_indices: bool = True,
    ) -> Array:
        """Returns `x[index]`. The default `fill_value` is NaN, True, or the integer farthest from zero."""
        x, index = self.array, parse_index(self.array.aval.shape, self.index, bool(wrap_negative_indices))
        if mode is None and not index.layout.known:
            check_index(x.aval.shape, index, _READS)
        mode = Mode.PROMISE_IN_BOUNDS if mode is None else Mode.from_any(mode)
        fill = None if fill_value is None or mode is not Mode.FILL_OR_DROP else ops.as_fill(fill_value, x.aval)
        return ops.place(
            _get(x, index, (mode, bool(unique_indices), bool(indices_are_sorted)), fill), out_sharding, "get"
        )

    # fmt: off
    set = _updater("set", _scatter, ops.scatter, "Returns `x` after `x[index] = values`. Of repeats, one wins.")
    add = _updater("add", _scatter, ops.scatter_add, "Returns `x` after `x[index] += values`.")
    subtract = _updater("subtract", _scatter, ops.scatter_sub, "Returns `x` after `x[index] -= values`.")
    multiply = mul = _updater("multiply", _scatter, ops.scatter_mul, "Returns `x` after `x[index] *= values`.")
    divide = _updater("divide", _by_products, "divide", "Returns `x` after `x[index] /= values`, in floating point.")
    power = _updater("power", _by_products, "power", "Returns `x` after `x[index] **= values`.")
    min = _updater("min", _scatter, ops.scatter_min, "Returns `x` after `x[index] = minimum(x[index], values)`.")
    max = _updater("max", _scatter, ops.scatter_max, "Returns `x` after `x[index] = maximum(x[index], values)`.")
    # fmt: on

    def apply(
        self,
        func: Callable[[Array], ArrayLike],
        *,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        mode: ModeLike = None,
        wrap_negative_indices: bool = True,
    ) -> Array:
        """Returns `x` with a function of a scalar applied to each element, once for each time that it is named."""
        x = self.array
        index = parse_index(x.shape, self.index, bool(wrap_negative_indices), keep_mask=True)
        if mode is None and not index.layout.known:
            check_index(x.shape, index, _WRITES)
        mode = Mode.from_any(mode)
        if 0 in index.layout.shape or x.size == 0:
            return x
        table, numbers, sizes = ops.index_table(x.shape, index.layout, index.starts)
        result = lax.scatter_apply(
            x,
            table,
            func,
            ops.ScatterDimensionNumbers(*numbers),
            update_shape=windows_shape(table.shape[:-1], numbers, sizes),
            unique_indices=unique_indices or index.layout.unique,
            mode=mode,
        )
        if index.mask is None:
            return result
        return ops.select(_touched(x, self.index, (mode, False, False), index.layout.wraps), result, x)


class At:
    """`x.at`, which is indexed like `x`: `x.at[i].set(v)` stands in for `x[i] = v`."""

    __slots__ = ("array",)
    __iter__ = None  # Python would otherwise iterate through `__getitem__` for ever.

    def __init__(self, array: Array) -> None:
        self.array = array

    def __getitem__(self, index: Any) -> Selection:
        return Selection(self.array, index)

    def __repr__(self) -> str:
        return f"{self.array!r}.at"
