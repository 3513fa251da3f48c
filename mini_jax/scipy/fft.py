"""Discrete cosine transforms of types 1 to 4, through the FFT. `norm` is as in `numpy.fft`."""

import math
from collections.abc import Callable

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.lax._fft import Sizes, axes_and_lengths, norm_power, resized
from mini_jax.numpy.fft import irfft, rfft

__all__ = ["dct", "dctn", "idct", "idctn"]


def _twiddles(x: Array, sign: int) -> Array:
    """Returns the phases that shift half the spectrum of `x` by half a sample."""
    size = x.shape[-1]
    angle = ops.iota(x.dtype, (size // 2 + 1,)) * (sign * math.pi / (2 * size))
    return ops.complex(ops.cos(angle), ops.sin(angle))


def _joined(*parts: Array) -> Array:
    return ops.concatenate(parts, parts[0].ndim - 1)


def _type1(x: Array) -> Array:
    return ops.real(rfft(_joined(x, x[..., -2:0:-1])))


def _type2(x: Array) -> Array:
    """Makhoul's method: one real FFT of the even samples followed by the odd ones backwards."""
    half = 2 * ops.mul(rfft(_joined(x[..., ::2], x[..., 1::2][..., ::-1])), _twiddles(x, -1))
    return _joined(ops.real(half), -ops.imag(half)[..., (x.shape[-1] - 1) // 2 : 0 : -1])


def _type3(x: Array) -> Array:
    """The steps of `_type2`, undone in reverse."""
    size, last = x.shape[-1], x.ndim - 1
    mirrored = _joined(ops.zeros(x[..., :1].aval), x[..., ::-1][..., : size // 2])
    shuffled = irfft(ops.mul(ops.complex(x[..., : size // 2 + 1], -mirrored), _twiddles(x, 1)), size, norm="forward")
    pairs = ops.stack([part[..., : (size + 1) // 2] for part in (shuffled, ops.rev(shuffled, [last]))], x.ndim)
    return ops.reshape(pairs, (*x.shape[:-1], size + size % 2))[..., :size]


def _type4(x: Array) -> Array:
    return _type2(_joined(x, ops.zeros(x.aval)))[..., 1::2]


# For each type: its sum, its inverse's type, and which ends of its input and its result "ortho" weights by √2.
_TYPES: dict[int, tuple[Callable[[Array], Array], int, tuple[int, ...], tuple[int, ...]]] = {
    1: (_type1, 1, (0, -1), (0, -1)),
    2: (_type2, 3, (), (0,)),
    3: (_type3, 2, (0,), ()),
    4: (_type4, 4, (), ()),
}


def _ends_scaled(x: Array, ends: tuple[int, ...], factor: float) -> Array:
    position = ops.iota(dtypes.int32, x.shape[-1:])
    for end in ends:
        x = ops.select(ops.eq(position, end % x.shape[-1]), x * factor, x)
    return x


def _along_last(x: Array, type: int, power: float) -> Array:
    if x.aval.kind == "c":
        return ops.complex(_along_last(ops.real(x), type, power), _along_last(ops.imag(x), type, power))
    total, _, inputs, results = _TYPES[type]
    y = _ends_scaled(total(_ends_scaled(x, inputs, 2**0.5)), results, 2**-0.5) if power == 0.5 else total(x)
    return y * (2 * (x.shape[-1] - (type == 1))) ** -power if power else y


@fused("caller", "type", "s", "axes", "norm")
def _transform(caller: str, x: ArrayLike, type: int, s: Sizes, axes: Sizes, norm: str | None) -> Array:
    x, power = as_array(x, caller), norm_power(norm, caller)
    if type not in _TYPES:
        raise ValueError(f"{caller}: the type is 1, 2, 3 or 4, not {type!r}.")
    if caller.startswith("i"):
        type, power = _TYPES[type][1], 1 - power
    axes, lengths = axes_and_lengths(x, s, axes, caller)
    if min(lengths, default=2) < 1 + (type == 1):
        raise ValueError(f"{caller}: the lengths {lengths} are too short for a transform of type {type}.")
    wide = dtypes.to_complex(x.dtype)
    x = resized(ops.convert(x, wide if x.aval.kind == "c" else dtypes.to_real(wide)), axes, lengths)
    for axis in axes:
        x = ops.moveaxis(_along_last(ops.moveaxis(x, axis, -1), type, power), -1, axis)
    return x


def dct(x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Returns the discrete cosine transform along one axis, which is first cut or padded to the length `n`."""
    return _transform("dct", x, type, None if n is None else (n,), (axis,), norm)


def idct(x: ArrayLike, type: int = 2, n: int | None = None, axis: int = -1, norm: str | None = None) -> Array:
    """Returns the inverse of the `dct` of the same type and norm."""
    return _transform("idct", x, type, None if n is None else (n,), (axis,), norm)


def _listed(value: int | Sizes) -> Sizes:
    return (value,) if isinstance(value, int) else value


def dctn(x: ArrayLike, type: int = 2, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """Returns the discrete cosine transform over some axes: by default the last `len(s)`, or else all."""
    return _transform("dctn", x, type, _listed(s), _listed(axes), norm)


def idctn(x: ArrayLike, type: int = 2, s: Sizes = None, axes: Sizes = None, norm: str | None = None) -> Array:
    """Returns the inverse of the `dctn` of the same type and norm."""
    return _transform("idctn", x, type, _listed(s), _listed(axes), norm)
