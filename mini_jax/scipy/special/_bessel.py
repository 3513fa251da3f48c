"""Bessel functions of real order and argument."""

import functools
import math
import operator
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._special_bessel import HANKEL, hankel_sum, modified_bessel
from mini_jax.lax._special_incomplete import EULER
from mini_jax.lax._special_primitive import Kernel, Special, partial_derivative
from mini_jax.lax._special_series import (
    alternating,
    continued_fraction,
    cos_pi,
    if_any,
    is_whole,
    iterate,
    negligible,
    series,
    sin_pi,
    where,
)
from mini_jax.scipy.special._arguments import real

__all__ = [
    "bessel_jn", "i0", "i0e", "i1", "i1e", "iv", "ive", "j0", "j1", "jn", "jv", "kn", "kv", "kve", "y0", "y1", "yn",
    "yv",
]  # fmt: skip

# Orders 0 and 1, without loops.


def _miller(x: Array) -> tuple[Array, Array, Array]:
    """J₀, J₁ and Y₀ below HANKEL, by the backward recurrence on Jₖ k! / (x/2)ᵏ, with Neumann's series for Y₀."""
    z = x * x / 4
    above, here, norm, neumann = (ops.full_like(x, value) for value in (1, 1, 0, 0))
    for k in range(54, 0, -1):
        if k % 2 == 0:
            weight = z * (1 / (k * (k - 1)))
            norm, neumann = (norm + here) * weight, (neumann + here * (2 / k)) * -weight
        above, here = here, here - above * z * (1 / (k * (k + 1)))
    norm = here + 2 * norm
    return here / norm, above * x / 2 / norm, ((ops.log(x / 2) + EULER) * here - 2 * neumann) / norm * (2 / math.pi)


def _hankel(order: int, x: Array) -> Array:
    """J + iY from HANKEL on."""
    phase = ops.complex(ops.cos(x), ops.sin(x)) * ((1 - 1j) * (-1j) ** order / math.sqrt(math.pi))
    return where(x == math.inf, 0, phase * hankel_sum(order, ops.complex(0, 1 / x)) * ops.rsqrt(x))


def _first_kind(order: int, x: Array) -> Array:
    far = ops.real(_hankel(order, abs(x)))
    return where(abs(x) < HANKEL, _miller(x)[order], far * ops.sign(x) if order else far)


def _second_kind(order: int, x: Array) -> Array:
    near = -partial_derivative(lambda x: _miller(x)[2], 0)(x) if order else _miller(x)[2]
    return where(x == 0, -math.inf, where(x < HANKEL, near, ops.imag(_hankel(order, x))))


# Any order. The integrals are summed by the trapezoidal rule, which converges exponentially on them.


def _trapezoid(integrand: Kernel, width: Array, active: Array) -> Array:
    """The integral over the real line of a function that falls away on both sides."""

    def step(n: Array, total: Array) -> tuple:
        change = integrand(n * width) + integrand(-n * width)
        return negligible(change, total), total + change

    return width * iterate(step, [integrand(0 * width)], active)[0]


def _k_integrand(v: Array, x: Array, radius: Array, s: Array) -> Array:
    return ops.exp(-2 * (x * ops.sinh(s / 2)) * (x / (radius + v) * ops.sinh(s / 2)) - v * (ops.expm1(s) - s))


def _scaled_k(v: Array, x: Array, active: Array) -> tuple[Array, Array]:
    """`log, factor` with eˣ Kᵥ(x) = exp(log) factor, from ½∫exp(vt - x cosh t)dt about its peak. Needs v ≥ 0."""
    radius = jnp.hypot(v, x)
    width = ops.stop_gradient(0.55 * ops.rsqrt(radius + 9))
    log = v * (ops.asinh(v / x) - v / (radius + x))
    return log, _trapezoid(functools.partial(_k_integrand, v, x, radius), width, active) / 2


def _magnitude(v: Array) -> Array:
    return where(v < 0, -v, v)


def _power_series(v: Array, x: Array, sign: int, active: Array, shift: Array | int = 0) -> Array:
    """exp(shift) times Iᵥ(x) or, if `sign` is -1, Jᵥ(x)."""
    first = where(
        v < 20,
        ops.pow(x / 2, v) * ops.exp(shift - lax.lgamma(v + 1)),
        ops.exp(v * ops.log(x / 2) - lax.lgamma(v + 1) + shift),
    )
    return first * series(ops.full_like(x, 1), lambda k: sign * x * x / (4 * k * (k + v)), active)


def _kv(scaled: bool, v: Array, x: Array) -> Array:
    inside = (x > 0) & (x < math.inf)
    log, factor = _scaled_k(_magnitude(v), x, inside)
    return where(
        inside, ops.exp((log if scaled else log - x) + ops.log(factor)), where(x == 0, math.inf, 0 * ops.sign(x))
    )


def _with_signs(v: Array, x: Array, value: Array) -> Array:
    """Extends I or J to negative `x`, where only whole orders are real."""
    return where(x < 0, alternating(v) * value, value)


def _iv(scaled: bool, order: Array, signed_x: Array) -> Array:
    v, x = _magnitude(order), _magnitude(signed_x)
    near = x * x < 4 * (v + 1)
    far = ~near & (x < math.inf)
    # The Wronskian, with Iᵥ₊₁ / Iᵥ from Perron's continued fraction.
    ratio = x * continued_fraction(2 * v + 2 + x, lambda k: (-(2 * (v + k) + 1) * x, 2 * (v + x) + 2 + k), far)
    (log, factor), (next_log, next_factor) = _scaled_k(v, x, far), _scaled_k(v + 1, x, far)
    log_value = -log - ops.log(x * (ops.exp(next_log - log) * next_factor + ratio * factor))
    value = where(far, ops.exp(log_value if scaled else log_value + x), 0 if scaled else x)
    value = where(near, _power_series(v, x, 1, near, -x if scaled else 0), value)

    def negative_order() -> Array:
        k = _kv(False, v, x) * (ops.exp(-x) if scaled else 1)
        return value + sin_pi(v) * where(is_whole(v) & (k == math.inf), 0, k) * (2 / math.pi)

    return _with_signs(order, signed_x, if_any(order < 0, negative_order, value))


def _hankel_integrand(v: Array, x: Array, s: Array) -> Array:
    sinh = ops.sinh(s)
    sech = 1 / ops.cosh(s)
    return ops.exp(ops.complex(-x * sinh * (sinh * sech) - v * s, -v * ops.atan(sinh))) * ops.complex(1, sech)


def _hankel_function(v: Array, x: Array, active: Array) -> Array:
    """Jᵥ + iYᵥ for a small order, from Sommerfeld's integral on its path of steepest descent."""
    integral = _trapezoid(
        functools.partial(_hankel_integrand, v, x), ops.stop_gradient(0.35 * ops.rsqrt(x + 9)), active
    )
    return ops.complex(ops.cos(x), ops.sin(x)) * ops.complex(cos_pi(v / 2), -sin_pi(v / 2)) * integral * (-1j / math.pi)


def _jv(order: Array, signed_x: Array) -> Array:
    v, x = _magnitude(order), _magnitude(signed_x)
    near = x * x < 4 * (v + 1)
    needed = (~near | (order < 0)) & (x > 0) & (x < math.inf)
    steps = ops.round_even(v)
    base = v - steps

    def raise_order(n: Array, here: Array, above: Array) -> tuple:
        return (n >= steps) | ~ops.is_finite(abs(above)), above, above * (2 * (base + n) / x) - here

    start = [_hankel_function(base + k, x, needed) for k in (0, 1)]
    here, above = iterate(raise_order, start, needed & (steps > 0))
    # Past the turning point the recurrence keeps only Y, and J comes from the Wronskian with Jᵥ₊₁ / Jᵥ.
    past = needed & ~near & (v > x)
    ratio = x * continued_fraction(2 * v + 2, lambda k: (-x * x, 2 * (v + k + 1)), past)
    y, overflows = ops.imag(here), (x == 0) | ((abs(start[0]) > 0) & ~ops.is_finite(abs(above)) & (steps <= 100_000))
    j = where(past, where(overflows, 0, 2 / (math.pi * x) / (ratio * y - ops.imag(above))), ops.real(here))
    j = where(near, _power_series(v, x, -1, near), j)
    y = where(overflows, where(is_whole(v), 0, ops.full_like(x, -math.inf)), y)
    value = where(order < 0, cos_pi(v) * j - sin_pi(v) * y, j)
    return _with_signs(order, signed_x, where(x == math.inf, 0, value))


def _raised_y(v: Array, x: Array) -> Array:
    """Yᵥ for v ≥ 0, by the forward recurrence, which is stable for it."""
    steps, inside = ops.round_even(v), (x > 0) & (x < math.inf)
    base = v - steps

    def raise_order(n: Array, here: Array, above: Array) -> tuple:
        return (n >= steps) | ~ops.is_finite(above), above, above * (2 * (base + n) / x) - here

    start = [ops.imag(_hankel_function(base + k, x, inside)) for k in (0, 1)]
    y, _ = iterate(raise_order, start, inside & (steps > 0))
    y = where((x == 0) | (~ops.is_finite(y) & (steps <= 100_000)), -math.inf, y)
    return where(x == math.inf, 0, y)


def _yn(order: Array, x: Array) -> Array:
    return where(order < 0, alternating(order), 1) * _raised_y(abs(order), x)


def _yv(order: Array, x: Array) -> Array:
    y = _raised_y(v := _magnitude(order), x)

    def negative_order() -> Array:
        return sin_pi(v) * _jv_p(v, x) + cos_pi(v) * where(is_whole(v + 0.5) & (y == -math.inf), 0, y)

    return if_any(order < 0, negative_order, y)


def _yv_slope(v: Array, x: Array) -> Array:
    below, above = _yv_p(v - 1, x), _yv_p(v + 1, x)
    # At the pole the neighbour of the larger order wins.
    return where((below == above) & ~ops.is_finite(above), where(v < 0, below, -above), (below - above) / 2)


# SciPy has NaN at infinity, so these take the limit's sign and domain from a large argument.


def _host_jv(scipy: Any, v: np.ndarray, x: np.ndarray) -> np.ndarray:
    return scipy.jv(v, np.nan_to_num(x, nan=np.nan, posinf=500, neginf=-500)) * np.where(np.isinf(x), 0, 1)


def _host_iv(scipy: Any, v: np.ndarray, x: np.ndarray) -> np.ndarray:
    return scipy.iv(v, np.nan_to_num(x, nan=np.nan, posinf=500, neginf=-500)) * np.where(np.isinf(x), np.inf, 1)


def _is_real(v: Array, x: Array) -> Array:
    return ((x >= 0) | is_whole(v)) & ops.is_finite(v)


def _neighbours(function: Special, v: Array, x: Array, sign: int = 1) -> Array:
    return (function(v - 1, x) + sign * function(v + 1, x)) / 2


def _k_domain(v: Array, x: Array) -> Array:
    return (x >= 0) & ops.is_finite(v)


_i1_p = modified_bessel("bessel_i1", 1, scaled=False)
_j0_p = Special("bessel_j0", functools.partial(_first_kind, 0), slopes={0: lambda x: -_j1_p(x)})
_j1_p: Special = Special("bessel_j1", functools.partial(_first_kind, 1))
_y0_p = Special(
    "bessel_y0", functools.partial(_second_kind, 0), slopes={0: lambda x: -_y1_p(x)}, domain=lambda x: x >= 0
)
_y1_p: Special = Special(
    "bessel_y1",
    functools.partial(_second_kind, 1),
    slopes={0: lambda x: where(x == 0, math.inf, _y0_p(x) - _y1_p(x) / x)},
    domain=lambda x: x >= 0,
)
_jv_p: Special = Special(
    "bessel_jv",
    _jv,
    slopes={1: lambda v, x: _neighbours(_jv_p, v, x, -1)},
    domain=_is_real,
    is_delicate=True,
    scipy=_host_jv,
)
_yn_p: Special = Special(
    "bessel_yn",
    _yn,
    slopes={0: None, 1: lambda n, x: _neighbours(_yn_p, n, x, -1)},
    domain=lambda n, x: x >= 0,
    scipy=lambda scipy, n, x: np.where(x == np.inf, 0, scipy.yn(n.astype(int), x)),
)
# It has no form for the host, as SciPy's loses every digit at large orders and arguments.
_yv_p: Special = Special("bessel_yv", _yv, slopes={1: _yv_slope}, domain=_k_domain, is_delicate=True)
_iv_p: Special = Special(
    "bessel_iv",
    functools.partial(_iv, False),
    slopes={1: lambda v, x: _neighbours(_iv_p, v, x)},
    domain=_is_real,
    scipy=_host_iv,
)
_ive_p: Special = Special(
    "bessel_ive",
    functools.partial(_iv, True),
    slopes={1: lambda v, x: _neighbours(_ive_p, v, x) - ops.sign(x) * _ive_p(v, x)},
    domain=_is_real,
)
_kv_p: Special = Special(
    "bessel_kv",
    functools.partial(_kv, False),
    slopes={1: lambda v, x: -_neighbours(_kv_p, v, x)},
    domain=_k_domain,
    scipy=lambda scipy, v, x: scipy.kv(v, x) + 0 * v,
)
_kve_p = Special("bessel_kve", functools.partial(_kv, True), domain=_k_domain)


def i0(x: ArrayLike) -> Array:
    """Returns the modified Bessel function of the first kind and order zero."""
    return jnp.i0(*real("i0", x))


def i1(x: ArrayLike) -> Array:
    """Returns the modified Bessel function of the first kind and order one."""
    return _i1_p(*real("i1", x))


def i0e(x: ArrayLike) -> Array:
    """Returns `exp(-|x|) i0(x)`."""
    return lax.bessel_i0e(*real("i0e", x))


def i1e(x: ArrayLike) -> Array:
    """Returns `exp(-|x|) i1(x)`."""
    return lax.bessel_i1e(*real("i1e", x))


def j0(x: ArrayLike) -> Array:
    """Returns the Bessel function of the first kind and order zero."""
    return _j0_p(*real("j0", x))


def j1(x: ArrayLike) -> Array:
    """Returns the Bessel function of the first kind and order one."""
    return _j1_p(*real("j1", x))


def y0(x: ArrayLike) -> Array:
    """Returns the Bessel function of the second kind and order zero, for `x` ≥ 0."""
    return _y0_p(*real("y0", x))


def y1(x: ArrayLike) -> Array:
    """Returns the Bessel function of the second kind and order one, for `x` ≥ 0."""
    return _y1_p(*real("y1", x))


def jv(v: ArrayLike, z: ArrayLike) -> Array:
    """Returns the Bessel function of the first kind, for real `z` and a real order `v` of size up to 100,000.

    A negative `z` needs a whole order.
    """
    return _jv_p(*real("jv", v, z))


def yv(v: ArrayLike, z: ArrayLike) -> Array:
    """Returns the Bessel function of the second kind, for `z` ≥ 0 and a real order `v` of size up to 100,000."""
    return _yv_p(*real("yv", v, z))


def iv(v: ArrayLike, z: ArrayLike) -> Array:
    """Returns the modified Bessel function of the first kind, for real `v` and `z`.

    A negative `z` needs a whole order.
    """
    return _iv_p(*real("iv", v, z))


def ive(v: ArrayLike, z: ArrayLike) -> Array:
    """Returns `exp(-|z|) iv(v, z)`."""
    return _ive_p(*real("ive", v, z))


def kv(v: ArrayLike, z: ArrayLike) -> Array:
    """Returns the modified Bessel function of the second kind, for real `v` and `z` ≥ 0."""
    return _kv_p(*real("kv", v, z))


def kve(v: ArrayLike, z: ArrayLike) -> Array:
    """Returns `exp(z) kv(v, z)`."""
    return _kve_p(*real("kve", v, z))


def _whole_order(caller: str, n: int, z: ArrayLike) -> tuple[Array, Array]:
    (x,) = real(caller, z, error=NotImplementedError)
    order = operator.index(concrete(n, f"{caller} needs its order; make that a static argument."))
    return ops.full_like(x, order), x


def jn(n: int, z: ArrayLike) -> Array:
    """Returns `jv` for a fixed whole order, and real `z`."""
    return _jv_p(*_whole_order("jn", n, z))


def kn(n: int, z: ArrayLike) -> Array:
    """Returns `kv` for a fixed whole order, and real `z` ≥ 0."""
    return _kv_p(*_whole_order("kn", n, z))


def yn(n: int, z: ArrayLike) -> Array:
    """Returns the Bessel function of the second kind for a fixed whole order, and real `z` ≥ 0."""
    return _yn_p(*_whole_order("yn", n, z))


def bessel_jn(z: ArrayLike, *, v: int, n_iter: int = 50) -> Array:
    """Returns `jv(n, z)` for n = 0 to `v`, along a new first axis. It has full precision whatever `n_iter` is."""
    (z,), v = real("bessel_jn", z), operator.index(concrete(v, "bessel_jn: v"))
    if v < 0:
        raise ValueError(f"bessel_jn: the highest order v must not be negative, but is {v}.")
    return _jv_p(ops.iota(z.dtype, (v + 1,) + (1,) * z.ndim), z)
