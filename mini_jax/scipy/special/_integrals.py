"""The exponential, sine and cosine integrals, and the dilogarithm."""

import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._special_incomplete import EULER
from mini_jax.lax._special_logs import log1p_remainder, xlogy_p
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import (
    continued_fraction,
    even_bernoulli,
    is_whole,
    iterate,
    nested,
    polynomial,
    series,
    where,
)
from mini_jax.scipy.special._arguments import real

__all__ = ["exp1", "expi", "expn", "sici", "spence"]


def _scaled_expn(n: Array | int, x: Array, active: Array) -> Array:
    """eˣ Eₙ(x), for real or complex `x` away from zero."""
    return continued_fraction(x + n, lambda k: (-k * (n - 1 + k), x + n + 2 * k), active)


def _entire_part(x: Array, active: Array) -> Array:
    """Ei(x) - γ - log|x|."""
    return series(x, lambda k: x * k / (k + 1) ** 2, active)


def _expn(n: Array, x: Array) -> Array:
    near, inside = (x < 2) & (n < 20), (x > 0) & (x < math.inf) & (n > 0)
    first = -EULER - ops.log(x) - _entire_part(-x, inside & near)
    (raised,) = iterate(lambda k, e: (k + 1 >= n, (ops.exp(-x) - x * e) / k), [first], inside & near & (n > 1))
    value = where(near, raised, ops.exp(-x) * _scaled_expn(n, x, inside & ~near))
    return where(inside, value, where((x == 0) & (n > 0), 1 / (n - 1), ops.exp(-x) / x))


def _expn_slope(n: Array, x: Array) -> Array:
    return -_expn_p(ops.max(n - 1, 0), x) * where(n == 0, 1 + 1 / x, 1)


def _expi(x: Array) -> Array:
    half = ops.exp(x / 2)
    far = where(half == math.inf, half, half * (nested(1 / x, range(1, 40)) / x) * half)
    positive = where(x < 40, EULER + ops.log(x) + _entire_part(x, (x > 0) & (x < 40)), far)
    return where(x < 0, -_expn_p(1, -x), positive)


def _sici(x: Array) -> Array:
    """Ci(|x|) + i Si(|x|)."""
    size = abs(x)
    z, near = ops.complex(0, size), size < 4
    far = -ops.exp(-z) * _scaled_expn(1, z, ~near & (size < math.inf))
    far = ops.conj(where(size == math.inf, 0, far)) + 0.5j * math.pi
    return where(near, ops.complex(EULER + ops.log(size), 0) + _entire_part(z, near), far)


def _sinc(x: Array) -> Array:
    near = nested(-x * x, [1 / (k * (k + 1)) for k in range(2, 16, 2)])
    return where(abs(x) < 0.5, near, where(abs(x) == math.inf, 0, ops.sin(x) / x))


def _spence(x: Array) -> Array:
    # An argument outside [1/2, 2] is reflected to near 1, where the series in -log(x) converges quickly.
    small = where(x > 2, 1 / x, x)
    u = where(small < 0.5, -ops.log1p(-small), -ops.log(small))
    terms = [b / math.factorial(2 * k + 1) for k, b in enumerate(even_bernoulli(8), 1)]
    value = u * (polynomial(u * u, [1, *terms]) - u / 4)
    value = where(small < 0.5, math.pi**2 / 6 + xlogy_p(u, small) - value, value)
    return where(x > 2, -(ops.log(x) ** 2) / 2 - value, value)


def _spence_slope(x: Array) -> Array:
    t = x - 1
    return where(abs(t) < 0.25, t * log1p_remainder(t) - 1, -ops.log(x) / t)


_expn_p: Special = Special(
    "expn", _expn, slopes={0: None, 1: _expn_slope}, domain=lambda n, x: (n >= 0) & is_whole(n) & (x >= 0)
)
_exp1_p = Special("exp1", lambda x: _expn_p(1, x), slopes={0: lambda x: -_expn_p(0, x)}, scipy="exp1")
_expi_p = Special("expi", _expi, slopes={0: lambda x: ops.exp(x / 2) / x * ops.exp(x / 2)}, scipy="expi")
_si_p = Special("sine_integral", lambda x: ops.sign(x) * ops.imag(_sici(x)), slopes={0: _sinc})
_ci_p = Special(
    "cosine_integral",
    lambda x: ops.real(_sici(x)),
    slopes={0: lambda x: ops.cos(x) / x},
    domain=lambda x: x > -math.inf,
)
_spence_p = Special("spence", _spence, slopes={0: _spence_slope}, domain=lambda x: x >= 0)


def expn(n: ArrayLike, x: ArrayLike) -> Array:
    """Returns the exponential integral Eₙ(x), for whole `n` ≥ 0 and `x` ≥ 0."""
    return _expn_p(*real("expn", n, x, error=ValueError))


def exp1(x: ArrayLike) -> Array:
    """Returns the exponential integral E₁(x), for `x` ≥ 0."""
    return _exp1_p(*real("exp1", x, error=ValueError))


def expi(x: ArrayLike) -> Array:
    """Returns Ei(x), the principal value of the integral of `exp(t) / t` up to `x`."""
    return _expi_p(*real("expi", x, error=ValueError))


def sici(x: ArrayLike) -> tuple[Array, Array]:
    """Returns the sine and cosine integrals. For negative `x` the latter is its real part."""
    (x,) = real("sici", x, error=ValueError)
    return _si_p(x), _ci_p(x)


def spence(x: ArrayLike) -> Array:
    """Returns the dilogarithm of `1 - x`, for `x` ≥ 0."""
    return _spence_p(*real("spence", x))
