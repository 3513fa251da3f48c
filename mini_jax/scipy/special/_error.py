"""The error function and its relatives: the normal distribution, Faddeeva's function, Fresnel's and Owen's."""

import functools
import math

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import cos_pi, nested, polynomial, sin_pi, where
from mini_jax.lax._vectorised.special import scaled_erfc, scaled_tail
from mini_jax.scipy.special._arguments import inexact, real

__all__ = [
    "dawsn", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "fresnel", "log_ndtr", "ndtr", "ndtri", "ndtri_exp",
    "owens_t", "wofz",
]  # fmt: skip

_ROOT_2, _ROOT_PI, _ROOT_TAU = math.sqrt(2), math.sqrt(math.pi), math.sqrt(math.tau)

# Wichura's algorithm AS 241 (1988): numerator and denominator for the centre, the tail and the far tail.
_QUANTILE = [
    ([3.387132872796366608, 133.14166789178437745, 1971.5909503065514427, 13731.693765509461125, 45921.953931549871457,
      67265.770927008700853, 33430.575583588128105, 2509.0809287301226727],
     [1, 42.313330701600911252, 687.1870074920579083, 5394.1960214247511077, 21213.794301586595867,
      39307.89580009271061, 28729.085735721942674, 5226.495278852854561]),
    ([1.42343711074968357734, 4.6303378461565452959, 5.7694972214606914055, 3.64784832476320460504,
      1.27045825245236838258, 0.24178072517745061177, 2.27238449892691845833e-2, 7.7454501427834140764e-4],
     [1, 2.05319162663775882187, 1.6763848301838038494, 0.68976733498510000455, 0.14810397642748007459,
      1.51986665636164571966e-2, 5.475938084995344946e-4, 1.05075007164441684324e-9]),
    ([6.6579046435011037772, 5.4637849111641143699, 1.7848265399172913358, 0.29656057182850489123,
      2.6532189526576123093e-2, 1.2426609473880784386e-3, 2.71155556874348757815e-5, 2.01033439929228813265e-7],
     [1, 0.59983220655588793769, 0.13692988092273580531, 1.48753612908506148525e-2, 7.868691311456132591e-4,
      1.8463183175100546818e-5, 1.4215117583164458887e-7, 2.04426310338993978564e-15]),
]  # fmt: skip


def _bell(x: Array) -> Array:
    return ops.exp(-x * x / 2) / _ROOT_TAU


def _ndtr(x: Array) -> Array:
    tail = scaled_tail(where(x < 0, -x, x) / _ROOT_2) * ops.exp(-x * x / 2) / 2
    return where(x < 0, tail, 1 - tail)


def _log_ndtr(x: Array) -> Array:
    scaled = scaled_tail(abs(x) / _ROOT_2) / 2
    return where(x > 0, ops.log1p(-scaled * ops.exp(-x * x / 2)), ops.log(scaled) - x * (x / 2))


def _log_ndtr_slope(x: Array) -> Array:
    scaled, bell = scaled_tail(where(x > 0, x, -x) / _ROOT_2) * (_ROOT_TAU / 2), _bell(x)
    return where(x > 0, bell, 1) / where(x > 0, 1 - scaled * bell, scaled)


def _quantile(offset: Array, tail: Array) -> Array:
    """The normal quantile of p, from `offset` = p - 1/2 and `tail` = min(p, 1 - p)."""
    depth = ops.sqrt(-ops.log(tail))
    is_central = abs(offset) <= 0.425
    centre, near, far = (
        [polynomial(t, side) for side in sides]
        for t, sides in zip((0.180625 - offset * offset, depth - 1.6, depth - 5), _QUANTILE)
    )
    top, bottom = (where(is_central, a, where(depth <= 5, b, c)) for a, b, c in zip(centre, near, far))
    return where(is_central, offset, ops.sign(offset)) * where(tail == 0, math.inf, top / bottom)


def _ndtri(p: Array) -> Array:
    return _quantile(p - 0.5, ops.min(p, 1 - p))


def _erfinv(x: Array) -> Array:
    return _quantile(x / 2, (1 - abs(x)) / 2) / _ROOT_2


def _erfcinv(y: Array) -> Array:
    return _quantile((1 - y) / 2, ops.min(y, 2 - y) / 2) / _ROOT_2


def _ndtri_exp(y: Array) -> Array:
    # Where exp(y) would underflow, Newton's method starts from the tail's leading terms.
    far = -_ROOT_2 * ops.sqrt(-y - (ops.log(-y) + math.log(4 * math.pi)) / 2)
    for _ in range(3):
        scaled = scaled_tail(-far / _ROOT_2) / 2
        far = far - (ops.log(scaled) - far * (far / 2) - y) * (scaled * _ROOT_TAU)
    near = _quantile(ops.expm1(y + math.log(2)) / 2, ops.min(ops.exp(y), -ops.expm1(y)))
    return where(y < -80, where(y == -math.inf, y, far), near)


@functools.cache
def _weideman(terms: int = 40) -> tuple[float, list[float]]:
    """The scale and the coefficients of Weideman's rational approximation to Faddeeva's function (1994)."""
    scale, angles = math.sqrt(terms / _ROOT_2), np.arange(1 - 2 * terms, 2 * terms) * (math.pi / (2 * terms))
    t = scale * np.tan(angles / 2)
    samples = np.exp(-t * t) * (scale**2 + t * t)
    return scale, [float(samples @ np.cos(k * angles)) / (4 * terms) for k in range(1, terms + 1)]


def _faddeeva_above(z: Array) -> Array:
    """w(z) in the closed upper half plane."""
    scale, coefficients = _weideman()
    inverse = 1 / (scale - 1j * z)
    value = inverse * (2 * polynomial((scale + 1j * z) * inverse, coefficients) * inverse + 1 / _ROOT_PI)
    return where(abs(z) == math.inf, 0, value)


def _wofz(z: Array) -> Array:
    below = ops.imag(z) < 0
    above = _faddeeva_above(where(below, -z, z))
    return where(below, 2 * ops.exp(-z * z) - above, above)


def _dawsn(x: Array) -> Array:
    return ops.imag(_faddeeva_above(ops.complex(x, 0))) * (_ROOT_PI / 2)


def _fresnel(x: Array) -> Array:
    """C(x) + i S(x)."""
    size = abs(x)
    near = size * nested(0.5j * math.pi * x * x, [(2 * k - 1) / (k * (2 * k + 1)) for k in range(1, 22)])
    half_turns = where(size > 1e17, 0, x * x / 2)
    ripple = ops.complex(cos_pi(half_turns), sin_pi(half_turns)) * _faddeeva_above(
        ops.complex(size, size) * (_ROOT_PI / 2)
    )
    return ops.sign(x) * where(size < 1, near, (0.5 + 0.5j) * (1 - where(size == math.inf, 0, ripple)))


def _owens_t(h: Array, a: Array) -> Array:
    h, slope = abs(h), abs(a)
    steep, product = slope > 1, where(h == 0, 0, h * slope)
    # Gauss-Legendre quadrature of the definition, for a slope of at most 1, as far as the integrand matters.
    height = where(steep, product, h)
    end = ops.min(where(steep, 1 / slope, slope), 9 / height)
    nodes, weights = np.polynomial.legendre.leggauss(48)
    secants = [1 + (end * t) ** 2 for t in nodes[24:].tolist()]
    total = sum(w * ops.exp(-height * height / 2 * s) / s for w, s in zip(weights[24:].tolist(), secants))
    value, p, q = total * end / math.tau, _ndtr(-h), _ndtr(-product)
    return ops.sign(a) * where(steep, (p + q) / 2 - p * q - value, value)


_erfcx_p = Special("erfcx", scaled_erfc, in_float32={(): scaled_erfc})
_ndtr_p = Special("ndtr", _ndtr, slopes={0: _bell}, in_float32={(): _ndtr, (0,): _bell})
_log_ndtr_p = Special(
    "log_ndtr", _log_ndtr, slopes={0: _log_ndtr_slope}, in_float32={(): _log_ndtr, (0,): _log_ndtr_slope}
)
_ndtri_p: Special = Special("ndtri", _ndtri, slopes={0: lambda p: 1 / _bell(_ndtri_p(p))}, in_float32={(): _ndtri})
_erfinv_p: Special = Special(
    "erfinv", _erfinv, slopes={0: lambda x: ops.exp(_erfinv_p(x) ** 2) * (_ROOT_PI / 2)}, in_float32={(): _erfinv}
)
_erfcinv_p: Special = Special("erfcinv", _erfcinv, slopes={0: lambda y: ops.exp(_erfcinv_p(y) ** 2) * (-_ROOT_PI / 2)})
_ndtri_exp_p: Special = Special(
    "ndtri_exp", _ndtri_exp, slopes={0: lambda y: 1 / _log_ndtr_p(_ndtri_exp_p(y), wrt=(0,))}, domain=lambda y: y <= 0
)
_wofz_p, _dawsn_p = Special("wofz", _wofz, kinds=dtypes.COMPLEX), Special("dawsn", _dawsn)
_fresnel_sin_p = Special("fresnel_sin", lambda x: ops.imag(_fresnel(x)), slopes={0: lambda x: sin_pi(x * x / 2)})
_fresnel_cos_p = Special("fresnel_cos", lambda x: ops.real(_fresnel(x)), slopes={0: lambda x: cos_pi(x * x / 2)})
_owens_t_p = Special(
    "owens_t",
    _owens_t,
    slopes={
        0: lambda h, a: -_bell(h) * ops.erf(h * a / _ROOT_2) / 2,
        1: lambda h, a: _bell(h) * _bell(h * a) / (1 + a * a),
    },
)


def erf(x: ArrayLike) -> Array:
    """Returns the error function."""
    return ops.erf(*real("erf", x))


def erfc(x: ArrayLike) -> Array:
    """Returns `1 - erf(x)`, accurately for large `x` too."""
    return ops.erfc(*real("erfc", x))


def erfcx(x: ArrayLike) -> Array:
    """Returns `exp(x²) erfc(x)`, for real or complex numbers."""
    (x,) = inexact("erfcx", x)
    return _wofz_p(ops.complex(-ops.imag(x), ops.real(x))) if x.aval.kind == "c" else _erfcx_p(x)


def erfinv(x: ArrayLike) -> Array:
    """Returns the inverse of `erf`."""
    return _erfinv_p(*real("erfinv", x))


def erfcinv(y: ArrayLike) -> Array:
    """Returns the inverse of `erfc`."""
    return _erfcinv_p(*real("erfcinv", y))


def ndtr(x: ArrayLike) -> Array:
    """Returns the probability that a standard normal variable is below `x`."""
    return _ndtr_p(*real("ndtr", x))


def log_ndtr(x: ArrayLike, series_order: int = 3) -> Array:
    """Returns `log(ndtr(x))`, accurately in both tails. It has full precision whatever `series_order` is."""
    if not isinstance(series_order, int):
        raise TypeError(f"log_ndtr: series_order must be a Python int, not {series_order!r}.")
    if not 0 <= series_order <= 30:
        raise ValueError(f"log_ndtr: series_order must be from 0 to 30, not {series_order}.")
    return _log_ndtr_p(*real("log_ndtr", x))


def ndtri(p: ArrayLike) -> Array:
    """Returns the inverse of `ndtr`."""
    return _ndtri_p(*real("ndtri", p))


def ndtri_exp(y: ArrayLike) -> Array:
    """Returns the inverse of `log_ndtr`."""
    return _ndtri_exp_p(*real("ndtri_exp", y))


def wofz(z: ArrayLike) -> Array:
    """Returns Faddeeva's function, `exp(-z²) erfc(-iz)`, which is complex."""
    (z,) = inexact("wofz", z)
    return _wofz_p(ops.convert(z, dtypes.to_complex(z.dtype)))


def dawsn(x: ArrayLike) -> Array:
    """Returns Dawson's integral: `exp(-x²)` times the integral of `exp(t²)` from 0 to `x`."""
    return _dawsn_p(*real("dawsn", x, error=ValueError))


def fresnel(x: ArrayLike) -> tuple[Array, Array]:
    """Returns the integrals of `sin(πt²/2)` and of `cos(πt²/2)` from 0 to `x`."""
    (x,) = real("fresnel", x, error=NotImplementedError)
    return _fresnel_sin_p(x), _fresnel_cos_p(x)


def owens_t(h: ArrayLike, a: ArrayLike) -> Array:
    """Returns the probability that X > h and 0 < Y < aX, for independent standard normal X and Y."""
    return _owens_t_p(*real("owens_t", h, a))
