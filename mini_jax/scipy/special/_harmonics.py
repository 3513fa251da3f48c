"""Spherical harmonics and the associated Legendre functions."""

import math
import operator

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._staged.fused import fused
from mini_jax._transforms.derivatives import jvp
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import alternating, iterate, where
from mini_jax.numpy._conversion import asarray
from mini_jax.scipy.special._arguments import real

__all__ = ["lpmn", "lpmn_values", "sph_harm_y"]


def _legendre(n: Array, order: Array, theta: Array) -> Array:
    """The associated Legendre function of cos θ, normalised for the sphere, by its recurrence in the degree."""
    m, sine, cosine = abs(order), abs(ops.sin(theta)), ops.cos(theta)
    log_norm = (ops.log(2 * m + 1) + lax.lgamma(m + 0.5) - lax.lgamma(m + 1) - math.log(4 * math.pi**1.5)) / 2

    def step(k: Array, here: Array, below: Array, log: Array) -> tuple:
        degree = m + k
        up = ops.sqrt((4 * degree**2 - 1) / (k * (degree + m)))
        down = ops.sqrt((k - 1) * (degree + m - 1) / abs(4 * (degree - 1) ** 2 - 1))
        above = up * (cosine * here - down * below)
        # At high orders sinᵐθ underflows while the recurrence overflows, so each keeps its scale apart.
        scale = ops.stop_gradient(where(abs(above) > 1e10, abs(above), 1))
        return degree >= n, above / scale, here / scale, log + ops.log(scale)

    one = ops.full_like(theta, 1)
    value, _, log = iterate(step, [one, 0 * one, log_norm], n > m)
    size = where(sine == 0, ops.pow(sine, m) * ops.exp(ops.min(log, 80)), ops.exp(log + m * ops.log(sine)))
    return where(m > n, 0, where(order > 0, alternating(m), 1) * value * size)


_legendre_p = Special("spherical_legendre", _legendre, slopes={0: None, 1: None})


@fused("diff_n", "n_max")
def sph_harm_y(
    n: ArrayLike, m: ArrayLike, theta: ArrayLike, phi: ArrayLike, diff_n: int | None = None, n_max: int | None = None
) -> Array:
    """Returns the spherical harmonic of degree `n` and order `m`, at the polar angle `theta` and the azimuth `phi`.

    The arguments broadcast, and `n_max` is not needed.
    """
    if diff_n:
        raise NotImplementedError("sph_harm_y does not take diff_n; use grad or jacfwd for its derivatives.")
    (n, m), (theta, phi) = as_arrays("sph_harm_y", n, m), real("sph_harm_y", theta, phi)
    dtype = dtypes.to_real(dtypes.to_complex(theta.dtype))
    n, m, theta, phi = (ops.convert(x, dtype) for x in (n, m, theta, phi))
    size, angle = _legendre_p(n, m, theta), ops.mul(m, phi)
    return ops.complex(ops.mul(size, ops.cos(angle)), ops.mul(size, ops.sin(angle)))


@fused("m", "n", "is_normalized")
def _legendre_table(m: int, n: int, z: Array, is_normalized: bool) -> Array:
    """Goes up in the degree from the diagonal, for all orders at once. Each step is `a z P[l - 1] - b P[l - 2]`."""
    order, degree = np.arange(m + 1.0)[:, None], np.arange(n + 1.0)[:, None, None]
    gap = np.maximum(degree - order, 1)
    if is_normalized:
        a = np.sqrt(abs(4 * degree**2 - 1) / (gap * np.maximum(degree + order, 1)))
        b = a * np.sqrt((gap - 1) * abs(degree + order - 1) / abs(4 * (degree - 1) ** 2 - 1))
        ratios = 1 + 0.5 / np.maximum(order, 1)
    else:
        a, b, ratios = (2 * degree - 1) / gap, (degree + order - 1) / gap, (2 * order - 1) ** 2
    # The diagonal is a power of `size * (1 - z²)`, whose factors alone might overflow.
    size = np.exp(np.cumsum(np.log(np.where(order > 0, ratios, 1)), 0) / np.maximum(order, 1))
    sign = (-1) ** order / math.sqrt(4 * math.pi if is_normalized else 1)
    up, down, scale, phase, power = (asarray(x, z.dtype) for x in (a, b, size, sign, order / 2))
    squares, is_first = scale * ((1 - z) * (1 + z))[None], power == 0.5
    # Order 1 takes its root last, as the infinite slope at ±1 would turn into NaN in the recurrence.
    diagonal = phase * ops.pow(where(is_first, 1, squares), power)

    def step(rows: tuple, factors: tuple) -> tuple:
        (here, below), (half_degree, a, b) = rows, factors
        new = where(power == half_degree, diagonal, where(power < half_degree, a * z[None] * here - b * below, 0))
        return (new, here), new

    zeros, halves = ops.full_like(diagonal, 0), ops.iota(z.dtype, (n + 1,)) / 2
    table = ops.moveaxis(lax.scan(step, (zeros, zeros), (halves, up, down))[1], 0, 1)
    return table.at[1:2, 1:].set(table[1:2, 1:] * ops.sqrt(squares[1:2, None]))


def _checked_table(caller: str, m: int, n: int, z: ArrayLike) -> tuple[int, int, Array]:
    m, n = (operator.index(concrete(x, f"{caller}: m and n set the shape of the result.")) for x in (m, n))
    z = as_array(z, caller, 2)
    if z.dtype not in (dtypes.float32, dtypes.float64):
        raise TypeError(f"{caller}: z must be float32 or float64, not {z.dtype}.")
    if z.ndim != 1 or min(m, n) < 0:
        raise ValueError(f"{caller} takes m, n ≥ 0 and a vector of points, not {m}, {n} and {z.aval}.")
    return m, n, z


def lpmn_values(m: int, n: int, z: ArrayLike, is_normalized: bool) -> Array:
    """Returns the associated Legendre functions up to order `m` and degree `n`, indexed by order, degree and point.

    They have the Condon-Shortley phase and, if `is_normalized`, the scale that they have in `sph_harm_y`.
    """
    return _legendre_table(*_checked_table("lpmn_values", m, n, z), bool(is_normalized))


def lpmn(m: int, n: int, z: ArrayLike) -> tuple[Array, Array]:
    """Returns `lpmn_values` without normalisation, and their derivatives."""
    m, n, z = _checked_table("lpmn", m, n, z)
    return jvp(lambda z: _legendre_table(m, n, z, False), (z,), (ops.full_like(z, 1),))
