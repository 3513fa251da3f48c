"""Spherical harmonics."""

import math

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_arrays
from mini_jax._staged.fused import fused
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import alternating, iterate, where
from mini_jax.scipy.special._arguments import real

__all__ = ["sph_harm_y"]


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
