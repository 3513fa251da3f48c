"""Discrete Fourier transforms over the last axes."""

import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray
from mini_jax._ops.families import Linear

__all__ = ["FftType", "fft_p", "fourier"]

_MOST_AXES = 3  # That one of XLA's transforms takes.


class FftType(enum.IntEnum):
    """Which transform: complex forward or inverse, from real to half a spectrum, or back from that."""

    FFT = 0
    IFFT = 1
    RFFT = 2
    IRFFT = 3


def _halved(lengths: tuple) -> tuple:
    """Returns the shape of the spectrum of a real signal, which omits the negative frequencies of the last axis."""
    return (*lengths[:-1], lengths[-1] // 2 + 1 if lengths[-1] != 0 else 0)


def has_mirror_image(length: Any) -> Array:
    """Marks the frequencies of half a spectrum that stand for their negatives too: all but zero and Nyquist's."""
    frequency = ops.iota(dtypes.int32, _halved((length,)))
    return ops.and_(ops.gt(frequency, 0), ops.lt(frequency, (length + 1) // 2))


def _across(x: Array, fft_type: FftType, lengths: tuple, done: int) -> Array:
    """Transforms the axes just before the last `done`, which it leaves alone."""
    first = x.ndim - done - len(lengths)
    order = [*range(first), *range(x.ndim - done, x.ndim), *range(first, x.ndim - done)]
    return ops.transpose(fourier(ops.transpose(x, order), fft_type, lengths), map(order.index, range(x.ndim)))


def _in_two_steps(x: Array, fft_type: FftType, lengths: tuple) -> Array:
    outer, inner = lengths[:-_MOST_AXES], lengths[-_MOST_AXES:]
    if fft_type in (FftType.FFT, FftType.RFFT):
        return _across(fourier(x, fft_type, inner), FftType.FFT, outer, _MOST_AXES)
    return fourier(_across(x, FftType.IFFT, outer, _MOST_AXES), fft_type, inner)


def hermitian_rows(x: Array, lengths: tuple) -> Array:
    """Inverts all axes of half a spectrum but the last, and drops the imaginary parts that no real signal has."""
    x = _across(x, FftType.IFFT, lengths[:-1], 1)
    return ops.select(has_mirror_image(lengths[-1]), x, ops.convert(ops.real(x), x.dtype))


class _Fft(Linear):
    def infer(self, x: ShapedArray, *, fft_type: FftType, fft_lengths: tuple) -> ShapedArray:
        real = fft_type == FftType.RFFT
        if x.dtype not in ((dtypes.float32, dtypes.float64) if real else (dtypes.complex64, dtypes.complex128)):
            raise ValueError(f"fft: {fft_type.name} takes {'real' if real else 'complex'} floats, not {x}.")
        if not fft_lengths:
            raise ValueError(f"fft: {fft_type.name} needs the length of at least one axis.")
        own = _halved(fft_lengths) if fft_type == FftType.IRFFT else fft_lengths
        empty_signal = fft_type == FftType.IRFFT and fft_lengths[-1] == 0
        batch, tail = x.shape[: -len(own)], x.shape[-len(own) :]
        if tail != own and not (empty_signal and tail == (*own[:-1], 1)):
            raise ValueError(f"fft: for {fft_type.name} of the lengths {fft_lengths}, {x} must end in the sizes {own}.")
        if fft_type == FftType.IRFFT:
            return x.update(batch + fft_lengths, dtypes.to_real(x.dtype), False)
        return x.update(batch + (_halved(own) if real else own), dtypes.to_complex(x.dtype), False)

    def legalize(self, out: ShapedArray, x: Array, *, fft_type: FftType, fft_lengths: tuple) -> Array:
        if out.size == 0:
            return ops.zeros(out)
        if len(fft_lengths) > _MOST_AXES:
            return _in_two_steps(x, fft_type, fft_lengths)
        return ops.stablehlo(
            "fft", [x], [out], fft_length=fft_lengths, fft_type=f"#stablehlo<fft_type {fft_type.name}>"
        )[0]

    def host(self, x: np.ndarray, *, fft_type: FftType, fft_lengths: tuple) -> np.ndarray:
        if 0 in fft_lengths or not x.size:
            return np.zeros(self.infer(ShapedArray(x.shape, x.dtype), fft_type=fft_type, fft_lengths=fft_lengths).shape)
        name = fft_type.name.lower()
        if len(fft_lengths) == 1:
            return getattr(np.fft, name)(x, fft_lengths[0])
        return getattr(np.fft, name + "n")(x, fft_lengths, range(-len(fft_lengths), 0))

    def transpose(self, cotangent: Any, x: Any, *, fft_type: FftType, fft_lengths: tuple) -> list[Any]:
        if fft_type in (FftType.FFT, FftType.IFFT):  # Their matrices are symmetric.
            return [fourier(cotangent, fft_type, fft_lengths)]
        if (size := math.prod(fft_lengths)) == 0:
            return [ops.zeros(x.aval)]
        mirrored = has_mirror_image(fft_lengths[-1])
        if fft_type == FftType.RFFT:
            weights = ops.select(mirrored, ops.scalar(size / 2, cotangent.dtype), size)
            return [fourier(ops.mul(ops.conj(cotangent), weights), FftType.IRFFT, fft_lengths)]
        weights = ops.select(mirrored, ops.scalar(2 / size, x.aval.dtype), 1 / size)
        return [ops.mul(ops.conj(fourier(cotangent, FftType.RFFT, fft_lengths)), weights)]

    def batch(self, args: Sequence[Any], dims: Sequence[int], **params: Any) -> tuple[Any, int]:
        (x,), (dim,) = args, dims
        if dim >= x.ndim - len(params["fft_lengths"]):
            x, dim = ops.moveaxis(x, dim, 0), 0
        return self.bind(x, **params), dim


fft_p = _Fft("fft")


def fourier(x: Array, fft_type: FftType, lengths: Iterable[Any]) -> Array:
    """Transforms the last axes, any number of them. `lengths` are the signal's; inverses divide by their product."""
    lengths = tuple(lengths)
    if not lengths and fft_type in (FftType.FFT, FftType.IFFT):
        return x
    return fft_p.bind(x, fft_type=fft_type, fft_lengths=lengths)
