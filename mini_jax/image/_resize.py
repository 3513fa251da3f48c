"""Resampling, as one matrix product for each axis. Pixel `i` covers the interval from `i` to `i + 1`."""

import enum
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.array import Array, from_numpy
from mini_jax._core.types import canonicalize_axes, canonicalize_shape, is_static
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.precision import canonical_precision
from mini_jax._ops.promotion import as_array, promote_dtypes, widened
from mini_jax._staged.fused import fused
from mini_jax.image._weighing import weigh
from mini_jax.lax import Precision

__all__ = ["ResizeMethod", "resize", "scale_and_translate"]


class ResizeMethod(enum.Enum):
    """The filter with which an image is resampled.

    CUBIC is Keys's kernel with a = -0.5. CUBIC_PYTORCH differs only without antialiasing, where it has a = -0.75 and
    repeats the edge pixels. AREA averages the pixels that each new one covers.
    """

    NEAREST = 0
    LINEAR = 1
    LANCZOS3 = 2
    LANCZOS5 = 3
    CUBIC = 4
    CUBIC_PYTORCH = 5
    AREA = 6

    @staticmethod
    def from_string(s: str) -> "ResizeMethod":
        """Returns the method with a name such as "bilinear" or "lanczos3"."""
        if s not in _NAMED:
            raise ValueError(f"There is no resize method {s!r}. The methods are {', '.join(_NAMED)}.")
        return _NAMED[s]


_NAMED = {method.name.lower().replace("_", "-"): method for method in ResizeMethod} | {
    **dict.fromkeys(("bilinear", "trilinear", "triangle"), ResizeMethod.LINEAR),
    **dict.fromkeys(("bicubic", "tricubic"), ResizeMethod.CUBIC),
    "bicubic-pytorch": ResizeMethod.CUBIC_PYTORCH,
}


def _lanczos(lobes: int, distance: Array) -> Array:
    return jnp.where(distance < lobes, jnp.sinc(distance) * jnp.sinc(distance / lobes), 0)


def _keys(a: float, distance: Array) -> Array:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return jnp.where(distance < 1, near, jnp.where(distance < 2, far, 0))


_KERNELS: dict[ResizeMethod, Callable[[Array], Array]] = {
    ResizeMethod.LINEAR: lambda distance: jnp.maximum(0, 1 - distance),
    ResizeMethod.LANCZOS3: functools.partial(_lanczos, 3),
    ResizeMethod.LANCZOS5: functools.partial(_lanczos, 5),
    ResizeMethod.CUBIC: functools.partial(_keys, -0.5),
    ResizeMethod.CUBIC_PYTORCH: functools.partial(_keys, -0.5),
}
_SPANS = {ResizeMethod.LINEAR: 2, ResizeMethod.LANCZOS3: 6, ResizeMethod.LANCZOS5: 10}  # A cubic kernel's is 4.


def _centres(old: int, new: int, scale: Array, shift: Array | None) -> tuple[Array, Array]:
    """Returns where the new pixels lie among the old, as whole numbers and what is to be added to them."""
    if shift is None and is_static(old, new):  # One float would lose the fraction towards the end of a long axis.
        whole, rest = np.divmod((2 * np.arange(new, dtype=np.int64)[None] + 1) * old, max(2 * new, 1))
        return from_numpy(whole, scale.dtype), from_numpy(rest / max(2 * new, 1), scale.dtype)
    centres = (ops.iota(scale.dtype, (1, new), 1) + 0.5 - (0 if shift is None else shift)) * (1 / scale)
    return ops.full_like(centres, 0), centres


def _weights(old: int, new: int, scale: Array, shift: Array | None, method: ResizeMethod, antialias: bool) -> Array:
    """Returns the matrix of how much each of the old pixels gives to each of the new."""
    pitch = abs(1 / scale)  # Of the new pixels, measured in old ones.
    whole, rest = _centres(old, new, scale, shift)
    inside = (whole + rest >= 0) & (whole + rest <= old)

    def ahead(margin: int = 0) -> Array:
        return (whole - (ops.iota(scale.dtype, (old + 2 * margin, 1)) - margin)) + (rest - 0.5)

    if method == ResizeMethod.AREA:
        overlap = jnp.minimum(ahead() + pitch / 2, 0.5) - jnp.maximum(ahead() - pitch / 2, -0.5)
        weights = jnp.maximum(overlap, 0) / pitch
    elif method == ResizeMethod.CUBIC_PYTORCH and not antialias:
        # Each edge pixel is repeated twice more, and the image counts as going on for as far as those reach.
        wide = _keys(-0.75, abs(ahead(2)))
        weights = wide[2:-2].at[0].add(wide[0] + wide[1]).at[-1].add(wide[-1] + wide[-2])
        inside = jnp.ones_like(inside)
    else:
        weights = _KERNELS[method](abs(ahead()) / (jnp.maximum(pitch, 1) if antialias else 1))
    # A weight that is zero but for rounding would let a NaN through. It keeps its derivative.
    is_noise = abs(weights) < 2 * float(dtypes.finfo(scale.dtype).eps)
    weights = jnp.where(is_noise, weights - ops.stop_gradient(weights), weights)
    total = jnp.sum(weights, 0, keepdims=True)
    usable = (abs(total) > 1e-4) & inside
    return jnp.where(usable, weights / jnp.where(usable, total, 1), 0)


def _band(old: int, new: int, method: ResizeMethod, antialias: bool) -> Fraction | None:
    """Returns the width of `resize`'s filter, in old pixels."""
    if not is_static(old, new) or new == 0:
        return None
    pitch = Fraction(old, new)
    stretch = pitch if antialias and pitch > 1 else Fraction(1)
    return pitch + 1 if method == ResizeMethod.AREA else _SPANS.get(method, 4) * stretch


@fused("shape", "axes", "method", "antialias", "precision")
def _resample(
    image: Array,
    shape: tuple[int, ...],
    axes: tuple[int, ...],
    scale: Array,
    translation: Array | None,
    method: ResizeMethod,
    antialias: bool,
    precision: Any,
) -> Array:
    (image,) = promote_dtypes("resize", image, at_least=dtypes.INEXACT)
    x, real = widened(image), dtypes.to_real(dtypes.to_complex(image.dtype))
    # The axes that shrink most go first, which leaves the least work for the others.
    growth = [new / max(old, 1) if is_static(old, new) else 1 for old, new in zip(image.shape, shape)]
    for i, axis in sorted(enumerate(axes), key=lambda pair: growth[pair[1]]):
        if x.shape[axis] == 0:
            x = jnp.pad(x, {axis: (0, shape[axis])})
            continue
        shift = None if translation is None else ops.convert(translation[i], real)
        weights = _weights(x.shape[axis], shape[axis], ops.convert(scale[i], real), shift, method, antialias)
        band = _band(x.shape[axis], shape[axis], method, antialias) if translation is None else None
        x = ops.moveaxis(weigh(x, ops.convert(weights, x.dtype), axis, canonical_precision(precision), band), -1, axis)
    return x if x.dtype == image.dtype else ops.convert(x, image.dtype)


@fused("shape")
def _nearest(x: Array, shape: tuple[int, ...]) -> Array:
    for axis, (old, new) in enumerate(zip(x.shape, shape)):
        if old != new and new % old == 0:
            x = jnp.repeat(x, new // old, axis)
        elif old != new:
            with config.enable_x64():
                counter = (np if is_static(old, new) else jnp).arange(new, dtype=np.int64)
                sources = ((2 * counter + 1) * old // (2 * new)).astype(ops.index_dtype(old))
            x = jnp.take(x, sources, axis, mode="clip")
    return x


def _checked(image: ArrayLike, shape: Any, method: Any, caller: str) -> tuple[Array, tuple[int, ...], ResizeMethod]:
    x, shape = as_array(image, caller), canonicalize_shape(shape, caller)
    if len(shape) != x.ndim:
        raise ValueError(f"{caller} needs a size for each axis of {x.aval}, batch and channels included, not {shape}.")
    return x, shape, method if isinstance(method, ResizeMethod) else ResizeMethod.from_string(method)


def resize(
    image: ArrayLike,
    shape: Sequence[int],
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: Any = Precision.HIGHEST,
) -> Array:
    """Returns `image` resampled to `shape`, which lists every axis. Only "nearest" keeps an integer dtype.

    With `antialias`, the filter widens along an axis that shrinks. A NaN reaches only as far as the filter does.
    """
    x, shape, method = _checked(image, shape, method, "resize")
    axes = tuple([axis for axis in range(x.ndim) if x.shape[axis] != shape[axis]])
    if any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"resize: {x.aval} has no pixels from which to fill the shape {shape}.")
    if method == ResizeMethod.NEAREST:
        return _nearest(x, shape)
    scale = jnp.array([shape[axis] / x.shape[axis] for axis in axes])
    return _resample(x, shape, axes, scale, None, method, antialias, precision)


def scale_and_translate(
    image: ArrayLike,
    shape: Sequence[int],
    spatial_dims: Sequence[int],
    scale: ArrayLike,
    translation: ArrayLike,
    method: str | ResizeMethod,
    antialias: bool = True,
    precision: Any = Precision.HIGHEST,
) -> Array:
    """Returns `image` with position `p` along each of `spatial_dims` moved to `p * scale + translation`.

    Pixel centres lie at halves, and whatever comes from outside the image is zero. It is differentiable in the scales
    and translations too.
    """
    caller = "scale_and_translate"
    x, shape, method = _checked(image, shape, method, caller)
    axes, scale, translation = (
        canonicalize_axes(spatial_dims, x.ndim, caller),
        jnp.asarray(scale),
        jnp.asarray(translation),
    )
    if method == ResizeMethod.NEAREST:
        raise ValueError(f"{caller} needs a filter to interpolate with, which 'nearest' is not; try 'linear'.")
    if not scale.shape == translation.shape == (len(axes),):
        raise ValueError(
            f"{caller} needs a scale and a translation for each of the axes {axes}, "
            f"not {scale.aval} and {translation.aval}."
        )
    return _resample(x, shape, axes, scale, translation, method, antialias, precision)
