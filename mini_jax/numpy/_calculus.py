"""Differences, derivatives, integrals and interpolation of sampled functions."""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_dim, is_static, max_dim, replaced
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.numpy._mixed_integers import difference
from mini_jax.numpy._reductions import along, axes_of

__all__ = ["diff", "ediff1d", "gradient", "interp", "trapezoid", "unwrap"]


def _part(x: Array, axis: int, start: int | None, stop: int | None) -> Array:
    return x[(slice(None),) * axis + (slice(start, stop),)]


def _steps(x: Array, axis: int) -> Array:
    return (ops.ne if x.aval.kind == "b" else ops.sub)(_part(x, axis, 1, None), _part(x, axis, None, -1))


def _rises(x: Array, axis: int, dtype: Any, apart: int = 1) -> Array:
    return difference(_part(x, axis, apart, None), _part(x, axis, None, -apart), dtype)


@fused("n", "axis")
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> Array:
    """Returns the differences of neighbours along `axis`, taken `n` times. For booleans that is where they differ."""
    x, n = as_array(a, "diff"), canonicalize_dim(concrete(n, "diff needs n."), "diff: n")
    if n < 0:
        raise ValueError(f"diff: differences cannot be taken n={n} times.")
    if n == 0:
        return x
    x, axis = along("diff", x, axis)
    parts = promote_dtypes("diff", *[part for part in (prepend, x, append) if part is not None])
    x = ops.concatenate([p if p.ndim else ops.broadcast_to(p, replaced(x.shape, axis, 1)) for p in parts], axis)
    for _ in range(min(n, x.shape[axis]) if is_static(x.shape[axis]) else n):
        x = _steps(x, axis)
    return x


@fused()
def ediff1d(ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None) -> Array:
    """Returns the differences of neighbours in the flattened array, between `to_begin` and `to_end` in its dtype."""
    x = jnp.ravel(as_array(ary, "ediff1d"))
    parts = [as_array(part, "ediff1d") for part in (to_begin, _steps(x, 0), to_end) if part is not None]
    return ops.concatenate([jnp.ravel(ops.convert(part, x.dtype, x.weak_type)) for part in parts])


def _derivative(f: Array, spacing: Array, axis: int, edge_order: int, dtype: Any) -> Array:
    """The slope of the parabola through each point and its neighbours, as a blend of the two chords' slopes."""
    size = f.shape[axis]
    if size <= edge_order:
        raise ValueError(f"gradient needs {edge_order + 1} or more samples along axis {axis}, but there are {size}.")
    if spacing.shape not in ((), (size,)):
        raise ValueError(f"gradient: axis {axis} takes one spacing or {size} coordinates, not {spacing.aval}.")
    if spacing.ndim:
        widths = ops.reshape(_rises(spacing, 0, dtype), replaced((1,) * f.ndim, axis, size - 1))
        before, after = _part(widths, axis, None, -1), _part(widths, axis, 1, None)
        slopes, share = _rises(f, axis, dtype) / widths, before / (before + after)
        inner = _part(slopes, axis, None, -1) * (after / (before + after)) + _part(slopes, axis, 1, None) * share
    else:
        spacing = ops.convert(spacing, dtype)
        slopes, inner = _rises(f, axis, dtype) / spacing, _rises(f, axis, dtype, 2) / (2 * spacing)
    first, last = _part(slopes, axis, None, 1), _part(slopes, axis, -1, None)
    if edge_order == 2:  # A parabola's slope is linear, and equals a chord's at the chord's middle.
        first, last = 2 * first - _part(inner, axis, None, 1), 2 * last - _part(inner, axis, -1, None)
    return ops.concatenate([first, inner, last], axis)


@fused("axis", "edge_order")
def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: int | Sequence[int] | None = None, edge_order: int | None = None
) -> Any:
    """Returns the derivative of samples by central differences: an array for one axis, and otherwise a list.

    `varargs` is one spacing for all axes, or a spacing or the coordinates for each.
    """
    like = promote_dtypes("gradient", f, *varargs, at_least=INEXACT)[0]
    f, *spacings = as_arrays("gradient", f, *varargs)
    axes = axes_of("gradient", f, axis)
    if edge_order not in (None, 1, 2):
        raise ValueError(f"gradient: edge_order is 1 or 2, not {edge_order}.")
    if len(spacings) <= 1:
        spacings = (spacings or [ops.full_like(like, 1, ())]) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: {len(spacings)} spacings were given for {len(axes)} axes.")
    wide = ops.accumulator(like.dtype)
    results = [
        ops.convert(_derivative(f, spacing, dim, edge_order or 1, wide), like.dtype, like.weak_type)
        for spacing, dim in zip(spacings, axes)
    ]
    return results[0] if len(results) == 1 else results


@fused("axis")
def trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    """Returns the integral along `axis` of samples at the points `x`, or `dx` apart, joined by straight lines."""
    (y,) = promote_dtypes("trapezoid", y, at_least=INEXACT) if x is None else (as_array(y, "trapezoid"),)
    spacing = as_array(dx if x is None else x, "trapezoid", 1)
    dtype = promote_dtypes("trapezoid", y, spacing, at_least=INEXACT)[0].dtype
    y, dim = along("trapezoid", ops.convert(y, ops.accumulator(dtype)), axis)
    if x is None:
        widths = ops.convert(spacing, y.dtype)
    elif spacing.ndim == 1:
        widths = ops.reshape(_rises(spacing, 0, y.dtype), replaced((1,) * y.ndim, dim, max_dim(spacing.size - 1, 0)))
    else:
        widths = _rises(*along("trapezoid", spacing, axis), y.dtype)
    areas = ops.mul(widths, ops.add(_part(y, dim, 1, None), _part(y, dim, None, -1)))
    return ops.convert(0.5 * jnp.sum(areas, dim - y.ndim), dtype)


@fused("axis")
def unwrap(p: ArrayLike, discont: ArrayLike | None = None, axis: int = -1, period: ArrayLike = 2 * math.pi) -> Array:
    """Returns a periodic signal with whole periods added, to remove jumps above `discont` and above half a period."""
    p, period = promote_dtypes("unwrap", p, period, at_least=dtypes.NUMBER)
    if p.aval.kind == "c":
        raise ValueError(f"unwrap takes real numbers, not {p.aval}; jnp.angle gives the phases.")
    dtype, is_whole = p.dtype, p.aval.kind in dtypes.INTEGER
    working = dtypes.integer(max(dtypes.bits(dtype), 32), True) if is_whole else ops.accumulator(dtype)
    (p, axis), period = along("unwrap", ops.convert(p, working), axis), ops.convert(period, working)
    steps, half = _steps(p, axis), ops.div(period, 2)
    wrapped = jnp.mod(steps + half, period) - half
    wrapped = ops.select((wrapped == -half) & (2 * half == period) & (steps > 0), half, wrapped)
    real = dtypes.to_inexact(working)
    limit = ops.convert(period, real) / 2 if discont is None else ops.convert(as_array(discont, "unwrap"), real)
    shifts = ops.cumsum(ops.select(ops.lt(ops.convert(ops.abs(steps), real), limit), 0, wrapped - steps), axis)
    return ops.convert(ops.concatenate([_part(p, axis, None, 1), _part(p, axis, 1, None) + shifts], axis), dtype)


def blend(low: Array, high: Array, share: Array) -> Array:
    """Returns the value `share` of the way from `low` to `high`: exact at both ends, and between equal values."""
    rise, near_low = ops.sub(high, low), ops.lt(jnp.real(share), 0.5)
    base, offset = ops.select(near_low, low, high), ops.select(near_low, share, ops.sub(share, 1))
    is_finite = jnp.isfinite(rise)
    mixed = ops.add(ops.mul(low, ops.sub(1, share)), ops.mul(high, share))
    beside_infinity = ops.select(ops.eq(offset, 0), base, mixed)
    return ops.select(is_finite, ops.add(base, ops.mul(ops.select(is_finite, rise, 0), offset)), beside_infinity)


@fused("extends_left", "extends_right")
def _interpolate(
    x: Any, xp: Any, fp: Any, left: Any, right: Any, period: Any, extends_left: bool, extends_right: bool
) -> Array:
    given = as_arrays("interp", x, xp)
    x, xp = promote_dtypes("interp", *given, at_least=INEXACT)
    (fp,) = promote_dtypes("interp", fp, at_least=INEXACT)
    if x.aval.kind == "c" or xp.ndim != 1 or xp.shape != fp.shape or xp.size == 0:
        raise ValueError(f"interp takes a vector of real points and one of their values, not {xp.aval} and {fp.aval}.")
    dtype, is_weak = dtypes.join([dtypes.type_of(x), dtypes.type_of(fp)])
    real, fp = ops.accumulator(x.dtype), ops.convert(fp, ops.accumulator(dtype))
    are_whole = period is None and given[0].aval.kind in dtypes.INTEGER and given[0].dtype == given[1].dtype
    x, xp = given if are_whole else [ops.convert(z, real) for z in given]
    if period is not None:
        if (period := as_array(period, "interp")).ndim:
            raise ValueError(f"interp: period is one number, not {period.aval}.")
        period = ops.abs(ops.convert(period, x.dtype))
        x, (xp, fp) = x % period, ops.sort([xp % period, fp], 0)
        xp, fp = jnp.concatenate([xp[-1:] - period, xp, xp[:1] + period]), jnp.concatenate([fp[-1:], fp, fp[:1]])
    above = jnp.minimum(jnp.maximum(jnp.searchsorted(xp, x, "right"), 1), xp.size - 1)
    below = jnp.maximum(above - 1, 0)
    offset, width = difference(x, xp[below], real), difference(xp[above], xp[below], real)
    is_jump = ops.abs(width) < float(dtypes.finfo(real).tiny)
    after_jump = ops.select(ops.eq(x, x), ops.convert(offset >= 0, real), math.nan)
    share = ops.select(is_jump, after_jump, offset / ops.select(is_jump, 1, width))
    result = blend(fp[below], fp[above], ops.convert(share, fp.dtype))
    for outside, value, end, extends in ((x < xp[0], left, 0, extends_left), (x > xp[-1], right, -1, extends_right)):
        if period is None and not extends:
            value = fp[end] if value is None else ops.convert(as_array(value, "interp"), fp.dtype)
            result = ops.select(outside, value, result)
    return ops.convert(result, dtype, is_weak)


def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | str | None = None,
    right: ArrayLike | str | None = None,
    period: ArrayLike | None = None,
) -> Array:
    """Returns, at `x`, the straight lines that join the values `fp` at the rising points `xp`.

    `left` and `right` may also be "extrapolate", which continues the line at that end.
    """
    for end in (left, right):
        if isinstance(end, str) and end != "extrapolate":
            raise ValueError(f"interp: left and right are numbers, None or 'extrapolate', not {end!r}.")
    if isinstance(period, int | float) and period == 0:
        raise ValueError("interp: a period cannot be 0; leave it out for data that does not repeat.")
    low, high = [None if isinstance(end, str) else end for end in (left, right)]
    return _interpolate(x, xp, fp, low, high, period, isinstance(left, str), isinstance(right, str))
