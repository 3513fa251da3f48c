"""Convolution and correlation of arrays of any rank, directly or through the FFT."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import broadcast_shapes, canonicalize_axes, without
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.numpy import fft

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve"]

Crop = list[tuple[int, int]]  # For each axis: where the result starts within the full convolution, and its length.

_BOUNDARIES = {"fill": "constant", "wrap": "wrap", "circular": "wrap", "symm": "symmetric", "symmetric": "symmetric"}


def _operands(in1: ArrayLike, in2: ArrayLike, caller: str) -> list[Array]:
    x, y = promote_dtypes(caller, in1, in2, at_least=dtypes.INEXACT)
    if x.ndim != y.ndim:
        raise ValueError(f"{caller} takes arrays with equally many dimensions, not {x.aval} and {y.aval}.")
    return [x, y]


def _window(first: Sequence[int], second: Sequence[int], mode: str, caller: str) -> Crop:
    sizes = list(zip(first, second))
    if mode == "full":
        return [(0, max(m + n - 1, 0)) for m, n in sizes]
    if mode == "same":
        return [(max(n - 1, 0) // 2, m) for m, n in sizes]
    if mode != "valid":
        raise ValueError(f"{caller}: mode is 'full', 'same' or 'valid', not {mode!r}.")
    if any(m < n for m, n in sizes) and any(m > n for m, n in sizes):
        raise ValueError(f"{caller}: in mode 'valid' one shape must fit inside the other, unlike {first} and {second}.")
    return [(max(min(m, n) - 1, 0), abs(m - n) + 1) for m, n in sizes]


def _reversed_conjugate(x: Array) -> Array:
    return jnp.flip(x.conj())


def _direct(x: Array, y: Array, window: Crop, precision: Any, caller: str) -> Array:
    if not x.size or not y.size:
        raise ValueError(f"{caller} needs elements in both arrays, but they are {x.aval} and {y.aval}.")
    if not x.ndim:
        return x * y
    if x.size < y.size:
        x, y = y, x
    padding = [(n - 1 - start, start + length - m) for m, n, (start, length) in zip(x.shape, y.shape, window)]
    result = lax.conv_general_dilated(
        x[None, None], jnp.flip(y)[None, None], (1,) * x.ndim, padding, precision=precision
    )
    return result[0, 0]


def _fast_length(least: int) -> int:
    """Returns the first length from `least` up that has no prime factor above 5, for which the FFT is quick."""
    digits = range(least.bit_length())
    odd_parts = [3**i * 5**j for i in digits for j in digits if 3**i * 5**j < 2 * least]
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in odd_parts)


@fused("mode", "axes")
def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Sequence[int] | None = None) -> Array:
    """Returns the convolution over some axes, by default all, through the FFT. The other axes broadcast."""
    x, y = _operands(in1, in2, "fftconvolve")
    named = canonicalize_axes(axes, x.ndim, "fftconvolve")
    broadcast_shapes([without(x.shape, named), without(y.shape, named)], "fftconvolve")
    # Along an axis of size 1, to convolve is to broadcast.
    axes = [axis for axis in named if 1 not in (x.shape[axis], y.shape[axis])]
    first, second = [x.shape[axis] for axis in axes], [y.shape[axis] for axis in axes]
    window = _window(first, second, mode, "fftconvolve")
    lengths = [_fast_length(max(m + n - 1, m, n, 1)) for m, n in zip(first, second)]
    forward, back = (fft.fftn, fft.ifftn) if x.aval.kind == "c" else (fft.rfftn, fft.irfftn)
    result = back(forward(x, lengths, axes) * forward(y, lengths, axes), lengths, axes) if axes else x * y
    spans = {axis: ((size - x.shape[axis]) // 2, x.shape[axis]) for axis, size in enumerate(result.shape)}
    for axis, (start, length) in ((spans if mode == "same" else {}) | dict(zip(axes, window))).items():
        result = ops.slice_axis(result, start, start + length, axis)
    return ops.convert(result, x.dtype)


def _convolve(x: Array, y: Array, mode: str, method: str, precision: Any, caller: str) -> Array:
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f"{caller}: method is 'auto', 'direct' or 'fft', not {method!r}.")
    if method == "fft":
        return fftconvolve(x, y, mode)
    return _direct(x, y, _window(x.shape, y.shape, mode, caller), precision, caller)


@fused("mode", "method", "precision")
def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None) -> Array:
    """Returns the convolution of two arrays of one rank, in floating point. The method "auto" is "direct"."""
    x, y = _operands(in1, in2, "convolve")
    return _convolve(x, y, mode, method, precision, "convolve")


@fused("mode", "method", "precision")
def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto", precision: Any = None) -> Array:
    """Returns the cross-correlation: `convolve` with `in2` reversed and conjugated."""
    x, y = _operands(in1, in2, "correlate")
    return _convolve(x, _reversed_conjugate(y), mode, method, precision, "correlate")


@fused("caller", "mode", "boundary", "precision")
def _planar(caller: str, in1: ArrayLike, in2: ArrayLike, mode: str, boundary: str, fill: Any, precision: Any) -> Array:
    x, y = _operands(in1, in2, caller)
    if x.ndim != 2:
        raise ValueError(f"{caller} takes two matrices, not {x.aval} and {y.aval}.")
    if boundary not in _BOUNDARIES:
        raise ValueError(f"{caller}: boundary is 'fill', 'wrap' or 'symm', not {boundary!r}.")
    window = _window(x.shape, y.shape, mode, caller)
    if caller == "correlate2d":
        y = _reversed_conjugate(y)
        if mode == "same":  # SciPy centres a kernel of even size one place later here.
            window = [(n // 2, m) for m, n in zip(x.shape, y.shape)]
    if mode != "valid" and y.size and (boundary != "fill" or fill is not None):
        option = {"constant_values": fill} if boundary == "fill" else {}
        x = jnp.pad(x, [(n - 1, n - 1) for n in y.shape], _BOUNDARIES[boundary], **option)
        window = [(start + n - 1, length) for n, (start, length) in zip(y.shape, window)]
    return _direct(x, y, window, precision, caller)


def _unless_zero(fill: Any) -> Any:
    return None if isinstance(fill, int | float) and fill == 0 else fill


def convolve2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
    precision: Any = None,
) -> Array:
    """Returns the convolution of two matrices, with `in1` continued by `fillvalue`, by "wrap" or by "symm"."""
    return _planar("convolve2d", in1, in2, mode, boundary, _unless_zero(fillvalue), precision)


def correlate2d(
    in1: ArrayLike,
    in2: ArrayLike,
    mode: str = "full",
    boundary: str = "fill",
    fillvalue: ArrayLike = 0,
    precision: Any = None,
) -> Array:
    """Returns the cross-correlation of two matrices, with the boundaries of `convolve2d`."""
    return _planar("correlate2d", in1, in2, mode, boundary, _unless_zero(fillvalue), precision)
