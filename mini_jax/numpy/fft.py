"""Discrete Fourier transforms, in any number of dimensions.

`norm` says which direction divides by the number of points: "backward" (the default), "forward", or "ortho" for the
square root in each. A length that differs from the input's cuts it, or pads it with zeros.
"""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.sharing import new_result
from mini_jax._core.types import canonicalize_axis, canonicalize_dim, without
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.fft import FftType
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.lax._fft import Sizes, axes_and_lengths, norm_power, resized
from mini_jax.numpy._rearranging import roll

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip


@fused("caller", "kind", "s", "axes", "norm")
def _transform(caller: str, kind: FftType, a: ArrayLike, s: Sizes, axes: Sizes, norm: str | None) -> Array:
    x, power = as_array(a, caller), norm_power(norm, caller)
    if kind == FftType.RFFT and x.aval.kind == "c":
        raise ValueError(f"{caller} takes real input, not {x.aval}. Pass its .real, or use the complex transform.")
    axes, lengths = axes_and_lengths(x, s, axes, caller)
    if not axes:
        return x if kind == FftType.RFFT else lax.fft(x, FftType.FFT, ())
    if s is not None:
        x = resized(x, axes, (*lengths[:-1], lengths[-1] // 2 + 1) if kind == FftType.IRFFT else lengths)
    elif kind == FftType.IRFFT:
        lengths = (*lengths[:-1], max(2 * lengths[-1] - 2, 0))
    order = without(range(x.ndim), axes) + axes
    result = lax.fft(ops.transpose(x, order), kind, lengths)
    inverse = kind in (FftType.IFFT, FftType.IRFFT)
    if caller in ("hfft", "ihfft"):  # They run in the direction opposite to their transform's.
        power = 1 - power
    if power and result.size:
        result = ops.mul(result, math.prod(lengths) ** (power if inverse else -power))
    return ops.transpose(result, map(order.index, range(x.ndim)))


def _along_one(caller: str, kind: FftType, a: ArrayLike, n: int | None, axis: int | None, norm: str | None) -> Array:
    if isinstance(axis, tuple | list):
        raise ValueError(f"{caller} takes one axis, not {axis}. The functions that end in n take several.")
    axes = (-1 if axis is None else canonicalize_dim(axis, f"{caller}: the axis"),)
    return _transform(caller, kind, a, None if n is None else (canonicalize_dim(n, f"{caller}: n"),), axes, norm)


def _along_two(caller: str, kind: FftType, a: ArrayLike, s: Sizes, axes: Sequence[int], norm: str | None) -> Array:
    if len(axes) != 2:
        raise ValueError(f"{caller} takes two axes, not {axes}. {caller[:-1]}n takes any number.")
    return _transform(caller, kind, a, s, axes, norm)


def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Returns the Fourier transform along one axis."""
    return _along_one("fft", FftType.FFT, a, n, axis, norm)


def ifft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Returns the inverse of `fft`."""
    return _along_one("ifft", FftType.IFFT, a, n, axis, norm)


def rfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Returns the `n // 2 + 1` non-negative frequencies of a real signal's transform."""
    return _along_one("rfft", FftType.RFFT, a, n, axis, norm)


def irfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Returns the inverse of `rfft`: a real signal of length `n`, which by default is even."""
    return _along_one("irfft", FftType.IRFFT, a, n, axis, norm)


def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Returns the real spectrum, of length `n`, of a signal with Hermitian symmetry, given its first half."""
    return _along_one("hfft", FftType.IRFFT, as_array(a, "hfft").conj(), n, axis, norm)


def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Returns the inverse of `hfft`."""
    return ops.conj(_along_one("ihfft", FftType.RFFT, a, n, axis, norm))


def fft2(a: ArrayLike, s: Sizes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Array:
    """Returns the Fourier transform over two axes."""
    return _along_two("fft2", FftType.FFT, a, s, axes, norm)


def ifft2(a: ArrayLike, s: Sizes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Array:
    """Returns the inverse of `fft2`."""
    return _along_two("ifft2", FftType.IFFT, a, s, axes, norm)


def rfft2(a: ArrayLike, s: Sizes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Array:
    """Returns a real signal's transform over two axes, without the negative frequencies of the second."""
    return _along_two("rfft2", FftType.RFFT, a, s, axes, norm)


def irfft2(a: ArrayLike, s: Sizes = None, axes: Sequence[int] = (-2, -1), norm: str | None = None) -> Array:
    """Returns the inverse of `rfft2`. Give `s` if the last length was odd."""
    return _along_two("irfft2", FftType.IRFFT, a, s, axes, norm)


def fftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """Returns the Fourier transform over some axes: by default the last `len(s)`, or else all."""
    return _transform("fftn", FftType.FFT, a, s, axes, norm)


def ifftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """Returns the inverse of `fftn`."""
    return _transform("ifftn", FftType.IFFT, a, s, axes, norm)


def rfftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """Returns a real signal's transform over some axes, without the negative frequencies of the last one named."""
    return _transform("rfftn", FftType.RFFT, a, s, axes, norm)


def irfftn(a: ArrayLike, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """Returns the inverse of `rfftn`. Give `s` if the last length was odd."""
    return _transform("irfftn", FftType.IRFFT, a, s, axes, norm)


def _frequencies(caller: str, n: Any, d: ArrayLike, dtype: DTypeLike | None, device: Any) -> Array:
    if isinstance(n, list | tuple) or isinstance(d, list | tuple):
        raise ValueError(f"{caller} takes one length and one spacing, not {n} and {d}.")
    if (n := int(n) if isinstance(n, float) and n.is_integer() else canonicalize_dim(n, f"{caller}: n")) < 0:
        raise ValueError(f"{caller}: the length cannot be negative, but is {n}.")
    dtype = dtypes.requested(float if dtype is None else dtype, caller)
    cycles = ops.iota(dtypes.default("i"), (n if caller == "fftfreq" else n // 2 + 1,))
    if caller == "fftfreq":
        cycles = ops.select(ops.lt(cycles, (n + 1) // 2), cycles, ops.sub(cycles, n))
    wide = dtypes.to_real(dtypes.to_complex(dtype))
    duration = d * n if isinstance(d, int | float) else ops.mul(ops.convert(as_array(d, caller, 1), wide), n)
    frequencies = ops.div(ops.convert(cycles, wide), duration if isinstance(duration, Array) else float(duration))
    return ops.place(ops.convert(frequencies, dtype), device, caller)


def fftfreq(n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: Any = None) -> Array:
    """Returns the frequency of each result of `fft`, for `n` samples that lie `d` apart."""
    return _frequencies("fftfreq", n, d, dtype, device)


def rfftfreq(n: int, d: ArrayLike = 1.0, *, dtype: DTypeLike | None = None, device: Any = None) -> Array:
    """Returns the frequency of each result of `rfft`, for `n` samples that lie `d` apart."""
    return _frequencies("rfftfreq", n, d, dtype, device)


def _shifted(x: Array, axes: Any, direction: int, caller: str) -> Array:
    given = range(x.ndim) if axes is None else axes if hasattr(axes, "__len__") else [axes]
    for axis in given:
        x = roll(x, direction * (x.shape[canonicalize_axis(axis, x.ndim, caller)] // 2), axis)
    return x


@new_result
def fftshift(x: ArrayLike, axes: int | Sizes = None) -> Array:
    """Returns a spectrum with zero frequency moved to the middle of some axes, or by default all."""
    return _shifted(as_array(x, "fftshift"), axes, 1, "fftshift")


@new_result
def ifftshift(x: ArrayLike, axes: int | Sizes = None) -> Array:
    """Returns the inverse of `fftshift`, which differs from it for odd lengths."""
    return _shifted(as_array(x, "ifftshift"), axes, -1, "ifftshift")
