"""`pad`, in each of NumPy's modes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.sharing import new_result
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_axis, is_static, max_dim, min_dim, replaced
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.lax._creation import fill_array

__all__ = ["pad"]

Pairs = tuple[tuple[int, int], ...]  # For each axis: before and after.

_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(("edge", "wrap", "empty"), ""),
}


def _check_pairs(shape: tuple, ndim: int, name: str) -> None:
    if len(shape) > 2 or any(size not in (1, full) for size, full in zip(shape[::-1], (2, ndim))):
        raise ValueError(
            f"pad: {name} must be one value, one (before, after) pair, or a pair for each of the {ndim} axes, "
            f"but has the shape {shape}."
        )


def _counts(value: Any, ndim: int, name: str) -> Pairs:
    """Returns a user's widths or lengths as a pair for each axis."""
    if type(value) is int and value >= 0:
        return ((value, value),) * ndim
    known = tree.map(lambda n: concrete(n, f"pad needs {name}, as it decides shapes."), value)
    try:
        counts = np.asarray(known)
    except ValueError:
        raise TypeError(f"pad: the items of {name} must all be pairs, or all be integers, unlike {value}.") from None
    is_symbolic = counts.dtype == object and not is_static(*counts.flat)
    if counts.dtype.kind not in "iu" and counts.size and not is_symbolic:
        raise TypeError(f"pad: {name} must hold integers, unlike {value}.")
    _check_pairs(counts.shape, ndim, name)
    pairs = np.empty((ndim, 2), object if is_symbolic else int)
    pairs[...] = counts
    if (pairs < 0).any():
        raise ValueError(f"pad: {name} cannot be negative, as in {value}. To cut elements off, slice or use lax.pad.")
    return tuple(map(tuple, pairs.tolist()))


def _end(x: Array, axis: int, side: int, count: int, skip: int = 0) -> Array:
    """Returns `count` elements from the start (side 0) or the end (side 1) of an axis, past the `skip` outermost."""
    start = x.shape[axis] - skip - count if side else skip
    return ops.slice_axis(x, start, start + count, axis)


def _copied_margin(x: Array, axis: int, side: int, width: int, mode: str, odd: bool) -> list[Array]:
    """Returns the pieces that continue `x` by wrapping or mirroring. Each round at most doubles its length."""
    skip, pieces = int(mode == "reflect"), []
    if not is_static(size := x.shape[axis], width) and not odd:
        period = size if mode == "wrap" else max_dim(2 * (size - skip), 1)
        phase = jnp.mod(jnp.arange(width) + (size if side else -width), period)
        return [jnp.take(x, jnp.where(phase < size, phase, period - phase - 1 + skip), axis, mode="clip")]
    while width:
        count = min(width, x.shape[axis] - skip)
        piece = _end(x, axis, 1 - side, count) if mode == "wrap" else ops.rev(_end(x, axis, side, count, skip), [axis])
        if odd:
            piece = ops.sub(ops.mul(2, _end(x, axis, side, 1)), piece)
        pieces.append(piece)
        x, width = ops.concatenate([x, piece] if side else [piece, x], axis), width - count
    return pieces if side else pieces[::-1]


def _statistic(x: Array, axis: int, mode: str) -> Array:
    value = getattr(jnp, _STATISTICS[mode])(x, axis=axis, keepdims=True)
    rounds = x.aval.kind in dtypes.INTEGER and value.aval.kind == "f"
    return ops.round_even(value) if rounds else value


def _margin(x: Array, axis: int, side: int, width: int, mode: str, option: Any, values: Any) -> list[Array]:
    """Returns the pieces that go on one side of one axis."""
    size = x.shape[axis]
    if size == 0 and mode != "constant":
        raise ValueError(f"pad: axis {axis} of {x.aval} is empty, so mode {mode!r} has no values to extend it with.")
    if mode in ("wrap", "symmetric", "reflect") and size != 1:
        return _copied_margin(x, axis, side, width, mode, option == "odd")
    if mode == "constant":
        value = values[axis, side]
    elif mode == "linear_ramp":
        edge = ops.squeeze(_end(x, axis, side, 1), [axis])
        ramp = jnp.linspace(values[axis, side], edge, width, endpoint=False, dtype=x.dtype, axis=axis)
        value = ops.rev(ramp, [axis] * side)
    elif mode in _STATISTICS:
        value = _statistic(
            _end(x, axis, side, size if option is None else min_dim(size, option[axis][side])), axis, mode
        )
    else:
        value = _end(x, axis, side, 1)
    return [ops.broadcast_to(ops.convert(value, x.dtype, x.weak_type), replaced(x.shape, axis, width))]


@fused("widths", "mode", "option")
def _pad(x: Array, widths: Pairs, mode: str, option: Any, values: Array | None) -> Array:
    if values is not None:
        values = ops.broadcast_to(values, (x.ndim, 2))
    for axis, pair in enumerate(widths):
        before, after = (
            _margin(x, axis, side, n, mode, option, values) if n != 0 else [] for side, n in enumerate(pair)
        )
        x = ops.concatenate([*before, x, *after], axis)
    return x


def _pad_with(x: Array, widths: Pairs, value: Any) -> Array:
    return ops.pad(x, fill_array(value, x.dtype, x.weak_type, "pad"), [(*pair, 0) for pair in widths])


@new_result
def pad(array: ArrayLike, pad_width: Any, mode: str | Callable = "constant", **kwargs: Any) -> Array:
    """Returns `array` with `(before, after)` more elements along each axis, chosen as in `numpy.pad`.

    A function as `mode` gets `(vector, widths, axis, kwargs)` and returns the filled vector, as it cannot write to it.
    The mode "empty" pads with zeros.
    """
    x = as_array(array, "pad")
    if not callable(mode):
        if mode not in _OPTIONS:
            raise NotImplementedError(f"pad has no mode {mode!r}. Its modes are {', '.join(sorted(_OPTIONS))}.")
        if unknown := kwargs.keys() - {_OPTIONS[mode]}:
            raise ValueError(f"pad: the mode {mode!r} takes {_OPTIONS[mode] or 'no option'}, not {', '.join(unknown)}.")
    if not x.ndim:
        return x
    if isinstance(pad_width, dict):
        by_axis = {canonicalize_axis(axis, x.ndim, "pad"): width for axis, width in pad_width.items()}
        pad_width = [_counts(by_axis.get(axis, 0), 1, "pad_width")[0] for axis in range(x.ndim)]
    widths = _counts(pad_width, x.ndim, "pad_width")
    if callable(mode):
        x = _pad_with(x, widths, 0)
        for axis, pair in enumerate(widths):
            x = jnp.apply_along_axis(mode, axis, x, pair, axis, kwargs)
        return x
    option = kwargs.get(name := _OPTIONS[mode])
    values: Any = None
    if mode in ("constant", "empty", "linear_ramp"):
        values, option = 0 if option is None else option, None
        if mode != "linear_ramp" and not isinstance(values, list | tuple) and not getattr(values, "ndim", 0):
            return _pad_with(x, widths, values)
        values = jnp.asarray(values)
        _check_pairs(values.shape, x.ndim, name)
    elif mode in _STATISTICS and option is not None:
        option = _counts(option, x.ndim, name)
        if any(0 in pair for pair in option):
            raise ValueError(f"pad: a stat_length of 0 leaves no elements to take the {mode} of.")
    elif option not in (None, "even", "odd"):
        raise ValueError(f"pad: reflect_type is 'even' or 'odd', not {option!r}.")
    return _pad(x, widths, mode, option, values)
