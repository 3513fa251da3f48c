"""Separable filters: Gaussians, and those that turn samples into the coefficients of a spline."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete, concrete_value
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.numpy._conversion import asarray
from mini_jax.numpy._rounding import trunc
from mini_jax.scipy.ndimage._boundaries import extended, extension_of

__all__ = ["gaussian_filter", "gaussian_filter1d", "spline_filter"]

_NO_WIDTH = 1e-15  # As in SciPy, a Gaussian this narrow leaves its axis alone.


def _convolved(x: Array, axis: int, weights: Array, extension: str, cval: Array | float = 0.0) -> Array:
    """Convolves an axis with a centred kernel."""
    size, count = x.shape[axis], weights.size
    wide, weights = extended(x, axis, count // 2, extension, cval), ops.convert(ops.rev(weights, [0]), x.dtype)
    lines = ops.moveaxis(wide, axis, x.ndim - 1)
    signal, kernel = lines.reshape(-1, 1, lines.shape[-1]), weights.reshape(1, 1, count)
    result = lax.conv(signal, kernel, (1,), "VALID", precision=lax.Precision.HIGHEST)
    return ops.moveaxis(result.reshape(*lines.shape[:-1], size), x.ndim - 1, axis)


def working_dtype(*types: Any) -> Any:
    """Returns the dtype of at least 32 bits in which to filter data of the first dtype, as finely as any of them."""
    parts = [ops.accumulator(dtypes.to_real(dtypes.to_inexact(dtype))) for dtype in types]
    real = max(parts, key=dtypes.bits)
    return dtypes.to_complex(real) if dtypes.kind(types[0]) == "c" else real


def output_dtype(output: Any, x: Array, caller: str) -> Any:
    """Returns the dtype that SciPy's parameter `output` asks for."""
    if isinstance(output, Array | np.ndarray):
        raise TypeError(f"{caller}: output may be a dtype, but not an array to write into. Use the result instead.")
    dtype = x.dtype if output is None else dtypes.requested(output, caller)
    if x.aval.kind == "c" and dtypes.kind(dtype) != "c":
        raise TypeError(f"{caller}: the output for {x.aval} must be complex too, not {dtype}.")
    return dtype


def _gaussian(sigma: Array, order: int, radius: int) -> Array:
    """Returns the samples of a Gaussian, scaled so that they add up to 1, or those of its derivative."""
    offsets = ops.iota(sigma.dtype, (2 * radius + 1,)) - radius
    has_width = sigma > _NO_WIDTH
    sigma = ops.select(has_width, sigma, 1)
    position = offsets / sigma
    bell = ops.exp(-position * position / 2)
    here, below = bell / bell.sum(), ops.full_like(bell, 0)
    for k in range(order):  # Hermite's recurrence.
        here, below = -(position * here + k * below / sigma) / sigma, here
    return ops.select(has_width, here, ops.convert(offsets == 0, here.dtype))


@fused("plan", "dtype")
def _gaussian_filter(x: Array, cval: Array, plan: tuple, dtype: Any, *sigmas: Array) -> Array:
    y = ops.convert(x, wide := working_dtype(x.dtype, dtype))
    for (axis, order, radius, extension), sigma in zip(plan, sigmas):
        y = _convolved(y, axis, _gaussian(ops.convert(sigma, dtypes.to_real(wide)), order, radius), extension, cval)
        if dtypes.kind(dtype) in dtypes.INTEGER:
            # SciPy truncates after each axis. Rounding errors must not take a flat region down by one.
            nearest = ops.round_even(y)
            y = ops.select(abs(y - nearest) <= abs(y) * (8 * float(dtypes.finfo(wide).eps)), nearest, trunc(y))
    return ops.convert(y, dtype)


def _for_each_axis(value: Any, count: int, what: str) -> list[Any]:
    if not isinstance(value, list | tuple | range) and getattr(value, "shape", ()) == ():
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{what} must be one value, or one for each of the {count} filtered axes, not {len(value)}.")
    return list(value)


def _count(value: Any, what: str) -> int:
    count = operator.index(concrete(value, f"{what} sets the size of the kernel."))
    if count < 0:
        raise ValueError(f"{what} must not be negative, but is {count}.")
    return count


def _radius(sigma: Any, truncate: float, caller: str) -> int:
    width = float(concrete(sigma, f"{caller} finds the kernel's size from sigma. To trace sigma, give radius too."))
    if not (0 <= width < math.inf and 0 <= truncate < math.inf):
        raise ValueError(f"{caller}: sigma and truncate must be finite and not negative, not {width} and {truncate}.")
    return int(truncate * width + 0.5)


def gaussian_filter(
    input: ArrayLike,
    sigma: ArrayLike | Sequence[ArrayLike],
    order: int | Sequence[int] = 0,
    output: DTypeLike | None = None,
    mode: str | Sequence[str] = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Returns `input` convolved along each of `axes` with a Gaussian, or with its derivative of some `order`.

    The kernel reaches `radius` elements, by default `truncate` times `sigma`. It is differentiable in `sigma`, which
    may be traced if `radius` is given. `output` is the result's dtype; as in SciPy, integers are truncated.
    """
    x, caller = asarray(input), "gaussian_filter"
    dtype = output_dtype(output, x, caller)
    axes = range(x.ndim) if axes is None else np.lib.array_utils.normalize_axis_tuple(axes, x.ndim, "axes")
    given = {"sigma": sigma, "order": order, "radius": radius, "mode": mode}
    columns = [_for_each_axis(value, len(axes), f"{caller}: {name}") for name, value in given.items()]
    plan, sigmas = [], []
    for axis, width, derivative, reach, boundary in zip(axes, *columns):
        reach = _radius(width, truncate, caller) if reach is None else _count(reach, f"{caller}: radius")
        step = axis, _count(derivative, f"{caller}: order"), reach, extension_of(boundary, caller)
        if x.size and ((known := concrete_value(width)) is None or np.asarray(known) > _NO_WIDTH):
            plan.append(step)
            sigmas.append(asarray(width))
    return _gaussian_filter(x, as_array(cval, caller, 5), tuple(plan), dtype, *sigmas)


def gaussian_filter1d(
    input: ArrayLike,
    sigma: ArrayLike,
    axis: int = -1,
    order: int = 0,
    output: DTypeLike | None = None,
    mode: str = "reflect",
    cval: ArrayLike = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """Returns `gaussian_filter` along one axis."""
    return gaussian_filter(input, sigma, order, output, mode, cval, truncate, radius=radius, axes=[axis])


def spline_weights(fraction: Any, order: int) -> list[Any]:
    """Returns the B-splines that are not zero at a fraction of the way between two knots, by de Boor's recurrence."""
    weights = [1]
    for k in range(1, order + 1):
        pairs = zip([0, *weights], [*weights, 0])
        weights = [
            ((fraction + (k - j)) * left + ((j + 1) - fraction) * right) / k for j, (left, right) in enumerate(pairs)
        ]
    return weights


@functools.cache
def _spline_kernel(order: int, dtype: Any) -> np.ndarray:
    """Returns the filter that undoes a B-spline's samples, as far as a dtype can tell it from zero.

    It falls geometrically, so it takes the place of SciPy's recursions, which cannot be vectorised along the axis.
    """
    poles = np.roots(np.trim_zeros(np.array(spline_weights(0.0 if order % 2 else 0.5, order))))
    poles = poles[abs(poles) < 1]
    reach = math.ceil(math.log(dtypes.finfo(dtype).eps / 8) / math.log(max(abs(poles))))
    offsets = abs(np.arange(-reach, reach + 1))
    kernels = [(1 - pole) / (1 + pole) * pole**offsets for pole in poles]
    return functools.reduce(functools.partial(np.convolve, mode="same"), kernels).astype(dtype)


def spline_order(order: int, lowest: int, caller: str) -> int:
    if (order := operator.index(concrete(order, f"{caller}: order must be known."))) not in range(lowest, 6):
        raise NotImplementedError(f"{caller} takes an order from {lowest} to 5, not {order}.")
    return order


@fused("order", "mode")
def spline_coefficients(x: Array, order: int, mode: str) -> Array:
    """Returns the weights of the B-splines whose sum goes through floating-point samples."""
    extension = {"nearest": "reflect", "reflect": "reflect", "grid-mirror": "reflect", "grid-wrap": "wrap"}
    for axis in range(x.ndim if x.size else 0):
        kernel = asarray(_spline_kernel(order, dtypes.to_real(x.dtype)))
        x = _convolved(x, axis, kernel, extension.get(mode, "mirror"))
    return x


def spline_filter(input: ArrayLike, order: int = 3, output: DTypeLike | None = None, mode: str = "mirror") -> Array:
    """Returns the coefficients that `map_coordinates(..., prefilter=False)` takes, to sample one array many times.

    `output` is their dtype, by default the floating-point one of `input`.
    """
    x, caller = asarray(input), "spline_filter"
    dtype = dtypes.to_inexact(x.dtype) if output is None else output_dtype(output, x, caller)
    extension_of(mode, caller)
    x = ops.convert(x, working_dtype(x.dtype, dtype))
    return ops.convert(spline_coefficients(x, spline_order(order, 2, caller), mode), dtype)
