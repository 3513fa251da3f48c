"""The Fourier transform as XLA has it, and the arguments that the transforms built on it share."""

from collections.abc import Sequence

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import canonicalize_axes, canonicalize_shape
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.fft import FftType, fft_p
from mini_jax._ops.promotion import as_array
from mini_jax.lax._structural import integers

__all__ = ["FftType", "fft", "fft_p"]

Sizes = Sequence[int] | None

_FORWARD_POWER = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def fft(x: ArrayLike, fft_type: FftType | str, fft_lengths: Sequence[int]) -> Array:
    """Returns a Fourier transform over the last axes. `fft_lengths` are those of the signal, not of its spectrum."""
    if not isinstance(fft_type, FftType | str):
        raise TypeError(f"fft: the type must be an FftType or its name, not {fft_type!r}.")
    if isinstance(fft_type, str):
        if fft_type.upper() not in FftType.__members__:
            raise ValueError(f"fft: the type is one of {', '.join(FftType.__members__)}, not {fft_type!r}.")
        fft_type = FftType[fft_type.upper()]
    x = as_array(x, "fft")
    dtype = dtypes.to_complex(x.dtype)
    if fft_type == FftType.RFFT and x.aval.kind != "c":
        dtype = dtypes.to_real(dtype)
    return ops.fourier(ops.convert(x, dtype), fft_type, canonicalize_shape(fft_lengths, "fft"))


def norm_power(norm: str | None, caller: str) -> float:
    """Returns the power of the number of points by which a user's `norm` divides the forward transform."""
    if norm not in _FORWARD_POWER:
        raise ValueError(f"{caller}: norm is 'backward', 'ortho' or 'forward', not {norm!r}.")
    return _FORWARD_POWER[norm]


def axes_and_lengths(x: Array, s: Sizes, axes: Sizes, caller: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the axes to transform, by default the last `len(s)`, and their lengths, by default the input's."""
    axes = canonicalize_axes(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim, caller)
    if s is None:
        return axes, tuple([x.shape[axis] for axis in axes])
    lengths = integers(s, f"{caller}: each length")
    if len(lengths) != len(axes) or min(lengths, default=1) < 1:
        raise ValueError(f"{caller} needs a positive length for each of the axes {axes}, not {lengths}.")
    return axes, lengths


def resized(x: Array, axes: Sequence[int], sizes: Sequence[int]) -> Array:
    """Cuts some axes to the given sizes, or pads them with zeros."""
    wanted = dict(zip(axes, sizes))
    x = ops.slice(x, (0,) * x.ndim, [min(size, wanted.get(axis, size)) for axis, size in enumerate(x.shape)])
    padding = [(0, wanted.get(axis, size) - size, 0) for axis, size in enumerate(x.shape)]
    return ops.pad(x, ops.scalar(0, x.dtype), padding)
