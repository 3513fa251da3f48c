"""Spectra of overlapping, windowed segments of a signal, and removing trends."""

import importlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._base import errors
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.types import broadcast_shapes, canonicalize_axes, canonicalize_axis
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.fft import has_mirror_image
from mini_jax._ops.promotion import as_array, promote_dtypes
from mini_jax._staged.fused import fused
from mini_jax.lax._fft import resized
from mini_jax.numpy import fft
from mini_jax.numpy._moments import centred

__all__ = ["csd", "detrend", "istft", "stft", "welch"]

Trend = str | bool | Callable[[Array], Array] | None

# How `stft` continues a signal past its ends, as options of `pad`.
_BOUNDARIES: dict[str, dict[str, Any]] = {
    "zeros": {"mode": "constant"},
    "constant": {"mode": "edge"},
    "even": {"mode": "reflect"},
    "odd": {"mode": "reflect", "reflect_type": "odd"},
}


def _without_mean(x: Array, axis: int) -> Array:
    return centred(x, lambda y: jnp.mean(y, axis, keepdims=True))


def _without_line(x: Array, axis: int) -> Array:
    size = x.shape[axis]
    x = _without_mean(x, axis)
    if size < 2:
        return x
    # Time, shifted and scaled to a unit vector that is orthogonal to the constant.
    time = (ops.iota(dtypes.to_real(x.dtype), x.shape, axis) - (size - 1) / 2) / math.sqrt((size**3 - size) / 12)
    time = ops.convert(time, x.dtype)
    return x - time * jnp.sum(time * x, axis, keepdims=True)


@fused("axis", "type", "breaks")
def _detrend(data: ArrayLike, axis: int, type: str, breaks: tuple[int, ...]) -> Array:
    dtype = dtypes.to_inexact((x := as_array(data, "detrend")).dtype)
    size = x.shape[axis := canonicalize_axis(axis, x.ndim, "detrend")]
    if type in ("constant", "c"):
        return ops.convert(_without_mean(x, axis), dtype)
    if type not in ("linear", "l"):
        raise ValueError(f"detrend: the type is 'linear' or 'constant', not {type!r}.")
    if not all(0 <= point <= size for point in breaks):
        raise ValueError(f"detrend: the break points {breaks} must lie between 0 and the length, {size}.")
    lengths = [stop - start for start, stop in itertools.pairwise(sorted({0, *breaks, size}))] or [0]
    pieces = [_without_line(piece, axis) for piece in ops.split(x, lengths, axis)]
    return ops.convert(ops.concatenate(pieces, axis), dtype)


def detrend(data: ArrayLike, axis: int = -1, type: str = "linear", bp: Any = 0, overwrite_data: Any = None) -> Array:
    """Returns `data` less its mean, or less the line that fits best between each two of the break points `bp`."""
    if overwrite_data:
        raise NotImplementedError("detrend cannot overwrite its data, as arrays never change. Use its result.")
    breaks = np.ravel(concrete(bp, "detrend needs its break points, as they decide shapes.")).tolist()
    return _detrend(data, axis, type, tuple(breaks))


def _signals(caller: str, *args: ArrayLike) -> list[Array]:
    """Returns the arguments in one dtype that the FFT takes."""
    arrays = promote_dtypes(caller, *args, at_least=dtypes.INEXACT)
    wide = dtypes.to_complex(arrays[0].dtype)
    return [ops.convert(x, wide if x.aval.kind == "c" else dtypes.to_real(wide)) for x in arrays]


def _count(value: Any, default: int, caller: str) -> int:
    return default if value is None else int(concrete(value, f"{caller} needs nperseg, noverlap and nfft for shapes."))


def _taper(window: Any, nperseg: Any, longest: float, dtype: Any, caller: str) -> Array:
    """Returns the window's values. A named one is shortened to fit the signal."""
    if not isinstance(window, str | tuple | float):
        values = jnp.asarray(window)
        if values.ndim != 1 or not 0 < values.size <= longest or _count(nperseg, values.size, caller) != values.size:
            raise ValueError(
                f"{caller}: the window must be nperseg values in a row, no longer than the signal, not {values.aval}."
            )
        return ops.convert(values, dtype if values.aval.kind == "c" else dtypes.to_real(dtype))
    if (size := _count(nperseg, 256, caller)) < 1:
        raise ValueError(f"{caller}: nperseg must be positive, not {size}.")
    if size > longest:
        errors.warn(f"{caller}: nperseg is {size}, but the signal has only {longest} samples, so that is used instead.")
        size = int(longest)
    if window == "hann":  # The default, for which SciPy need not be imported.
        return jnp.asarray(np.hanning(size + 1)[:size] if size > 1 else np.ones(size), dtypes.to_real(dtype))
    return jnp.asarray(importlib.import_module("scipy.signal").get_window(window, size), dtypes.to_real(dtype))


def _step_and_length(size: int, noverlap: Any, nfft: Any, caller: str) -> tuple[int, int]:
    """Returns how far apart segments of `size` samples start, and the length of their transforms."""
    overlap, length = _count(noverlap, size // 2, caller), _count(nfft, size, caller)
    if not overlap < size <= length:
        raise ValueError(f"{caller} needs noverlap < nperseg <= nfft, but they are {overlap}, {size} and {length}.")
    return size - overlap, length


def _is_onesided(wanted: bool, x: Array, caller: str) -> bool:
    if wanted and x.aval.kind == "c":
        errors.warn(f"{caller}: a complex signal's spectrum has two distinct sides, so both are returned.")
    return bool(wanted) and x.aval.kind != "c"


def _positions(count: int, size: int, step: int) -> Array:
    """Returns where in the signal each sample of each segment lies."""
    index = dtypes.default("i")
    return ops.iota(index, (count, size), 0) * step + ops.iota(index, (count, size), 1)


@fused("step", "length", "trend", "onesided")
def _segment_spectra(x: Array, taper: Array, step: int, length: int, trend: Trend, onesided: bool) -> Array:
    """Returns the transform of each segment of the last axis, along the axes (..., segment, frequency)."""
    segments = x[..., _positions((x.shape[-1] - taper.size) // step + 1, taper.size, step)]
    if trend:
        segments = trend(segments) if callable(trend) else detrend(segments, type=str(trend))
    return (fft.rfft if onesided else fft.fft)(ops.mul(segments, ops.convert(taper, segments.dtype)), length)


def _spectra(x: Array, taper: Array, step: int, length: int, trend: Trend, onesided: bool) -> Array:
    # A user's function may need values, or close over traced ones.
    run = _segment_spectra.__wrapped__ if callable(trend) else _segment_spectra  # type: ignore[attr-defined]
    return run(x, taper, step, length, trend, onesided)


def _frequencies(length: int, fs: ArrayLike, onesided: bool, dtype: Any) -> Array:
    return (fft.rfftfreq if onesided else fft.fftfreq)(length, 1 / fs, dtype=dtypes.to_real(dtype))


def _times(count: int, step: int, first: float, fs: ArrayLike, dtype: Any) -> Array:
    real = dtypes.to_real(dtype)
    return (ops.iota(real, (count,)) * step + first) / jnp.asarray(fs, real)


def stft(
    x: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = 256,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = False,
    return_onesided: bool = True,
    boundary: str | None = "zeros",
    padded: bool = True,
    axis: int = -1,
) -> tuple[Array, Array, Array]:
    """Returns frequencies, times and the short-time Fourier transform: frequency along `axis`, and time last."""
    (x,) = _signals("stft", x)
    axis, spectral = canonicalize_axis(axis, x.ndim, "stft"), dtypes.to_complex(x.dtype)
    if boundary is not None and boundary not in _BOUNDARIES:
        raise ValueError(f"stft: boundary is None or one of {', '.join(_BOUNDARIES)}, not {boundary!r}.")
    if not x.size:
        empty = jnp.zeros(x.shape, dtypes.to_real(x.dtype))
        return empty, empty, ops.convert(empty, spectral)
    x = ops.moveaxis(x, axis, -1)
    taper = _taper(window, nperseg, x.shape[-1], x.dtype, "stft")
    step, length = _step_and_length(taper.size, noverlap, nfft, "stft")
    onesided = _is_onesided(return_onesided, x, "stft")
    if boundary is not None:
        x = jnp.pad(x, {-1: taper.size // 2}, **_BOUNDARIES[boundary])
    if padded:
        x = jnp.pad(x, {-1: (0, (taper.size - x.shape[-1]) % step % taper.size)})
    spectra = _spectra(x, taper / jnp.abs(jnp.sum(taper)).astype(taper.dtype), step, length, detrend, onesided)
    times = _times(spectra.shape[-2], step, taper.size / 2 * (boundary is None), fs, x.dtype)
    return _frequencies(length, fs, onesided, x.dtype), times, ops.moveaxis(spectra, -1, axis)


def _overlap_added(segments: Array, step: int) -> Array:
    *batch, count, size = segments.shape
    return (
        jnp.zeros((*batch, size + (count - 1) * step), segments.dtype)
        .at[..., _positions(count, size, step)]
        .add(segments)
    )


@fused("step", "length", "onesided")
def _synthesis(spectra: Array, taper: Array, step: int, length: int, onesided: bool) -> Array:
    """Returns the signal whose windowed segments are nearest, in least squares, to those of the spectra."""
    segments = (fft.irfft if onesided else fft.ifft)(spectra, length)[..., : taper.size]
    total = _overlap_added(ops.mul(segments, ops.convert(taper * jnp.sum(taper), segments.dtype)), step)
    weight = _overlap_added(ops.broadcast_to(taper * taper, segments.shape[-2:]), step)
    return ops.div(total, ops.convert(jnp.where(jnp.abs(weight) > 1e-10, weight, 1), total.dtype))


def istft(
    Zxx: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    input_onesided: bool = True,
    boundary: bool = True,
    time_axis: int = -1,
    freq_axis: int = -2,
) -> tuple[Array, Array]:
    """Returns the times and the signal of which `Zxx` is the `stft`. Samples that no window covers come out as zero."""
    (spectra,) = promote_dtypes("istft", Zxx, at_least=dtypes.COMPLEX)
    time_axis, freq_axis = canonicalize_axes((time_axis, freq_axis), spectra.ndim, "istft")
    spectra = jnp.moveaxis(spectra, (time_axis, freq_axis), (-2, -1))
    implied = 2 * (spectra.shape[-1] - 1) if input_onesided else spectra.shape[-1]
    taper = _taper(window, size := _count(nperseg, implied, "istft"), math.inf, spectra.dtype, "istft")
    nfft = _count(nfft, size if input_onesided and size == implied + 1 else implied, "istft")
    step, length = _step_and_length(size, noverlap, nfft, "istft")
    x = _synthesis(spectra, taper, step, length, bool(input_onesided))
    if boundary:
        x = x[..., size // 2 : x.shape[-1] - size // 2]
    return _times(x.shape[-1], 1, 0, fs, x.dtype), ops.moveaxis(x, -1, time_axis - (freq_axis < time_axis))


@fused("average", "length", "onesided")
def _averaged(power: Array, average: str, length: int, onesided: bool) -> Array:
    """Combines the segments' spectra, and gives one side of the result the power of both."""
    if power.aval.kind == "c":
        return ops.complex(*[_averaged(part, average, length, onesided) for part in (power.real, power.imag)])
    if average == "median":  # Divided by what the median of that many exponential variables is, for a mean of one.
        bias = sum((-1) ** k / (k + 1) for k in range(2 * ((power.shape[-2] - 1) // 2) + 1))
        result = jnp.median(power, axis=-2) / bias
    else:
        result = jnp.mean(power, axis=-2)
    return ops.select(has_mirror_image(length), 2 * result, result) if onesided else result


def _cross_spectrum(
    caller: str,
    signals: list[Array],
    fs: ArrayLike,
    window: Any,
    sizes: tuple[Any, Any, Any],
    trend: Trend,
    onesided: bool,
    scaling: str,
    axis: int,
    average: str,
) -> tuple[Array, Array]:
    """Welch's method, for two signals or for one with itself. `sizes` are `nperseg`, `noverlap` and `nfft`."""
    if scaling not in ("density", "spectrum"):
        raise ValueError(f"{caller}: scaling is 'density' or 'spectrum', not {scaling!r}.")
    if average not in ("mean", "median"):
        raise ValueError(f"{caller}: average is 'mean' or 'median', not {average!r}.")
    signals = [ops.moveaxis(x, canonicalize_axis(axis, x.ndim, caller), -1) for x in signals]
    batch, dtype = broadcast_shapes([x.shape[:-1] for x in signals], caller), signals[0].dtype
    if not all(x.size for x in signals):
        empty = ops.moveaxis(jnp.zeros((*batch, min(x.shape[-1] for x in signals)), dtypes.to_real(dtype)), -1, axis)
        return empty, empty
    samples = max(x.shape[-1] for x in signals)
    taper = _taper(window, sizes[0], samples, dtype, caller)
    step, length = _step_and_length(taper.size, sizes[1], sizes[2], caller)
    onesided, real = _is_onesided(onesided, signals[0], caller), dtypes.to_real(dtype)
    spectra = [_spectra(resized(x, [x.ndim - 1], [samples]), taper, step, length, trend, onesided) for x in signals]
    power = ops.mul(ops.conj(spectra[0]), spectra[-1])
    result = _averaged(power.real if caller == "welch" else power, average, length, onesided)
    gain = jnp.asarray(fs, real) * jnp.sum(abs(taper) ** 2) if scaling == "density" else abs(jnp.sum(taper)) ** 2
    return _frequencies(length, fs, onesided, dtype), ops.moveaxis(result / gain.astype(result.dtype), -1, axis)


def csd(
    x: ArrayLike,
    y: ArrayLike | None,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """Returns frequencies and the cross spectral density, by Welch's method. The shorter signal is zero-padded."""
    if y is None:
        return welch(x, fs, window, nperseg, noverlap, nfft, detrend, return_onesided, scaling, axis, average)
    signals, sizes = _signals("csd", x, y), (nperseg, noverlap, nfft)
    return _cross_spectrum("csd", signals, fs, window, sizes, detrend, return_onesided, scaling, axis, average)


def welch(
    x: ArrayLike,
    fs: ArrayLike = 1.0,
    window: Any = "hann",
    nperseg: int | None = None,
    noverlap: int | None = None,
    nfft: int | None = None,
    detrend: Trend = "constant",
    return_onesided: bool = True,
    scaling: str = "density",
    axis: int = -1,
    average: str = "mean",
) -> tuple[Array, Array]:
    """Returns frequencies and the power spectral density, as the average over overlapping, windowed segments."""
    signals, sizes = _signals("welch", x), (nperseg, noverlap, nfft)
    return _cross_spectrum("welch", signals, fs, window, sizes, detrend, return_onesided, scaling, axis, average)
