"""Spherical Bessel functions, of real and complex argument.

The recurrence in the order is stable upwards for y, and above the real axis for the Hankel function h = j + iy.
It serves for j only while that still oscillates. Beyond, j comes from its Wronskian with the stable one.
"""

import functools
import math
from collections.abc import Sequence

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_arrays
from mini_jax._staged.fused import fused
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import alternating, continued_fraction, is_whole, iterate, series, where
from mini_jax.scipy.special._arguments import inexact

__all__ = ["spherical_jn", "spherical_yn"]

_HIGHEST = 100_000  # The order up to which the recurrence is run.


def _raised(n: Array, z: Array, first: Array, second: Array, active: Array) -> Sequence[Array]:
    """Returns the functions of orders n and n + 1, from `first` of order -1 and `second` of order 0."""

    def step(k: Array, here: Array, above: Array) -> tuple:
        return (k > n) | ~ops.is_finite(abs(above)), above, above * (2 * k - 1) / z - here

    return iterate(step, [first, second], active, _HIGHEST + 2)


def _power_series(n: Array, z: Array, active: Array) -> Array:
    def step(k: Array, power: Array) -> tuple:
        return k >= n, power * z / (2 * k + 1)

    one = ops.full_like(z, 1)
    (power,) = iterate(step, [one], active & (n > 0), _HIGHEST + 2)
    return power * series(one, lambda k: -z * z / (2 * k * (2 * (n + k) + 1)), active)


def _hankel_start(z: Array) -> tuple[Array, Array, Array]:
    """Returns h of orders -1 and 0 over exp(e), and then e. That keeps the recurrence in range far above the axis."""
    shift = ops.stop_gradient(ops.min(ops.imag(z), 0.85 * math.log(dtypes.finfo(z.dtype).max)))
    first = ops.exp(-shift) / z
    return first, -1j * first, 1j * z + shift


def _upper_j(n: Array, z: Array) -> Array:
    """j for a positive `z`, or a complex one that is not below the real axis."""
    size, is_complex = abs(z), z.aval.kind == "c"
    near = size * size < 4 * n + 6
    oscillates = ~near & (n < size)
    if is_complex:
        oscillates &= n * n * (ops.imag(z) / size) < 2 * size
    past = ~near & ~oscillates & ops.is_finite(size)
    cos, sin = ops.cos(z) / z, ops.sin(z) / z
    # One loop raises j where that oscillates, and elsewhere the stable solution.
    first, second, exponent = _hankel_start(z) if is_complex else (sin, -cos, z)
    here, above = _raised(n, z, where(past, first, cos), where(past, second, sin), past | oscillates)
    ratio = z * continued_fraction(ops.convert(2 * n + 3, z.dtype), lambda k: (-z * z, 2 * (n + k) + 3), past)
    beyond = (1j * ops.exp(-exponent) if is_complex else 1) / (z * z) / (ratio * here - above)
    beyond = where(ops.is_finite(abs(above)) | ~ops.is_finite(size), beyond, 0)
    return where(near, _power_series(n, z, near), where(oscillates, here, beyond))


def _upper_y(n: Array, z: Array) -> Array:
    active = ops.is_finite(abs(z))
    if z.aval.kind != "c":
        return where(z == 0, -math.inf, _raised(n, z, ops.sin(z) / z, -ops.cos(z) / z, active)[0])
    first, second, exponent = _hankel_start(z)
    hankel = _raised(n, z, first, second, active)[0] * ops.exp(exponent)
    return where(z == 0, -math.inf, 1j * (_upper_j(n, z) - hankel))


def _real(n: Array) -> Array:
    return ops.real(n) if n.aval.kind == "c" else n


def _spherical(second_kind: bool, order: Array, z: Array) -> Array:
    n, is_complex = _real(order), z.aval.kind == "c"
    is_flipped = (ops.imag(z) if is_complex else z) < 0
    value = (_upper_y if second_kind else _upper_j)(n, where(is_flipped, -z, z))
    value = where(is_flipped & (alternating(n + second_kind) < 0), -value, value)
    vanishes = (abs(_real(z)) == math.inf) & (ops.is_finite(ops.imag(z)) if is_complex else True)
    return where(vanishes, 0, value)


def _slope(function: Special, n: Array, z: Array) -> Array:
    """From both neighbours, which needs no division by `z`. Where the higher one is infinite, it wins."""
    below, above = where(n == 0, 0, function(n - 1, z)), function(n + 1, z)
    return where(abs(above) == math.inf, -above, (n * below - (n + 1) * above) / (2 * n + 1))


def _primitive(name: str, second_kind: bool) -> Special:
    primitive: Special = Special(
        name,
        functools.partial(_spherical, second_kind),
        slopes={0: None, 1: lambda n, z: _slope(primitive, n, z)},
        domain=lambda n, z: is_whole(_real(n)) & (_real(n) >= 0) & (_real(n) <= _HIGHEST + 1),
        is_delicate=True,
        kinds=dtypes.INEXACT,
    )
    return primitive


_jn_p, _yn_p = _primitive("spherical_jn", False), _primitive("spherical_yn", True)


@fused("primitive", "derivative")
def _apply(primitive: Special, n: ArrayLike, z: ArrayLike, derivative: bool) -> Array:
    n, z = as_arrays(primitive.name, n, z)
    if n.aval.kind == "c":
        raise TypeError(f"{primitive.name}: the order n must be a whole number, not {n.dtype}.")
    dtype = inexact(primitive.name, n, z)[1].dtype
    n, z = (ops.convert(x, ops.accumulator(dtype)) for x in (n, z))  # 16 bits would round the order.
    return ops.convert(primitive(n, z, wrt=(1,)) if derivative else primitive(n, z), dtype)


def spherical_jn(n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Array:
    """Returns the spherical Bessel function of the first kind, or its derivative, for real or complex `z`.

    The order `n` is a whole number from 0 to 100,000; any other gives NaN.
    """
    return _apply(_jn_p, n, z, bool(concrete(derivative, "spherical_jn: derivative picks the function.")))


def spherical_yn(n: ArrayLike, z: ArrayLike, derivative: bool = False) -> Array:
    """Returns the spherical Bessel function of the second kind, or its derivative. `n` is as in `spherical_jn`."""
    return _apply(_yn_p, n, z, bool(concrete(derivative, "spherical_yn: derivative picks the function.")))
