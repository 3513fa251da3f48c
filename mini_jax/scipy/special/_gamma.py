"""The gamma function and what is made of it: beta, binomial coefficients, zeta."""

import math
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.families import unary
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.lax._special import ASYMPTOTIC, hurwitz_sum, is_pole
from mini_jax.lax._special_incomplete import lgamma_series
from mini_jax.lax._special_logs import LOG_TAU, log_beta, log_rising, stirling_error
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import alternating, cos_pi, even_bernoulli, is_whole, sin_pi, where
from mini_jax.scipy.special._arguments import inexact, real

__all__ = [
    "bernoulli", "beta", "betaln", "comb", "digamma", "factorial", "gamma", "gammaln", "gammasgn", "loggamma",
    "multigammaln", "poch", "polygamma", "zeta",
]  # fmt: skip

_FINITE_BERNOULLI = 129  # How many of B₂, B₄, ... a float64 holds.


def _rounded_if(whole: Array, value: Array) -> Array:
    """Removes the rounding error from a result that is known to be an integer, and keeps its derivative."""
    return value + ops.stop_gradient(where(whole & ops.is_finite(value), ops.round_even(value) - value, 0))


def _sign(x: Array) -> Array:
    sign = where(x < 0, where(is_whole(x), math.nan, alternating(ops.floor(x))), 1)
    return where(x == 0, ops.sign(1 / x), where(x == x, sign, x))


def _gamma(x: Array) -> Array:
    return _rounded_if(is_whole(x), _sign(x) * ops.exp(lax.lgamma(x)))


def _gammaln(x: Array) -> Array:
    """XLA's error is absolute, which in float32 leaves few digits near the zeros at 1 and 2."""
    value = lax.lgamma(x)
    for zero in (1, 2) if x.dtype == dtypes.float32 else ():
        value = where(abs(x - zero) < 0.3, lgamma_series(x - zero, zero), value)
    return value


def _complex_loggamma(z: Array) -> Array:
    below = jnp.signbit(ops.imag(z))
    z = where(below, ops.conj(z), z)
    reflect = ops.real(z) < 0
    right = where(reflect, 1 - z, z)
    far = right + ASYMPTOTIC
    value = (far - 0.5) * ops.log(far) - far + LOG_TAU / 2 + stirling_error(far)
    # The product of two factors in the right half plane does not cross the logarithm's cut.
    scale = ops.stop_gradient(1 / abs(far))
    value -= sum(ops.log((right + k) * scale * (right + (k + 1))) - ops.log(scale) for k in range(0, ASYMPTOTIC, 2))
    # log(π / sin πz), on the branch that is analytic in the upper half plane.
    turn = 2j * math.pi * (z - ops.round_even(ops.real(z)))
    value = where(reflect, LOG_TAU + 1j * math.pi * (z - 0.5) - ops.log(-ops.expm1(turn)) - value, value)
    value = where(below, ops.conj(value), value)
    return where(is_pole(ops.real(z)) & (ops.imag(z) == 0), complex(math.nan, math.nan), value)


def reflected_gamma(x: Array) -> tuple[Array, Array]:
    """Returns `log, divisor` with Γ(x) = exp(log) / divisor. Both are smooth at the poles, where `divisor` is zero."""
    left = x <= 0
    log = lax.lgamma(where(left, 1 - x, x))
    return where(left, -log, log), where(left, sin_pi(x) / math.pi, 1)


def _poch(z: Array, m: Array) -> Array:
    (top, top_divisor), (bottom, bottom_divisor) = reflected_gamma(z + m), reflected_gamma(z)
    start = where(z > 0, z, 1 - z - m)
    log = where((start >= ASYMPTOTIC) & (start + m >= ASYMPTOTIC), log_rising(start, m), top - bottom)
    factor = where(is_pole(z) & is_pole(z + m), cos_pi(m), bottom_divisor / top_divisor)
    value = _rounded_if(is_whole(z) & is_whole(m) & (m >= 0), factor * ops.exp(log))
    return where(is_pole(z + m) & ~is_pole(z), math.inf, where(z == math.inf, ops.pow(z, m), value))


def _reflected_beta(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns `log, factor` with B(a, b) = exp(log) factor. Negative arguments are reflected to positive ones."""
    low, high, total = where(a < b, a, b), where(a < b, b, a), a + b
    both, crossed = high <= 0, (low <= 0) & (high > 0) & (total < 1)
    first = where(low > 0, low, where(crossed, 1 - total, 1 - low))
    second = where(both, 1 - high, where((low > 0) | crossed, high, total))
    log = log_beta(first, second)
    log = where((low > 0) | crossed, log, -log)
    # B(low, high) is B(1 - total, high) sin(π total) / sin(π low), which stays finite where both sines are zero.
    sine_low, sine_total = sin_pi(low), sin_pi(total)
    factor = (
        where(crossed, sine_total, math.pi * where(both, sine_total / sin_pi(high) / (1 - total), 1 / high)) / sine_low
    )
    infinite = is_pole(high) | (is_pole(low) & ~is_pole(total))
    factor = where(low > 0, 1, where(infinite, math.inf, where(is_pole(low), cos_pi(high), factor)))
    return where(infinite, 0, log), factor


def _beta(a: Array, b: Array) -> Array:
    log, factor = _reflected_beta(a, b)
    return ops.exp(log) * factor


def _betaln(a: Array, b: Array) -> Array:
    log, factor = _reflected_beta(a, b)
    return log + ops.log(abs(factor))


def _comb(n: Array, k: Array) -> Array:
    value = _rounded_if(is_whole(n) & is_whole(k), ops.exp(-log_beta(n - k + 1, k + 1) - ops.log1p(n)))
    return where((k < 0) | (k > n), 0, where(n == math.inf, ops.pow(n, k), value))


def _comb_slope(n: Array, k: Array) -> Array:
    return where((k < 0) | (k > n), 0, -_comb(n, k) * log_beta(n - k + 1, k, wrt=(0,)))


def _riemann_zeta(s: Array) -> Array:
    left = s < -0.5
    value = hurwitz_sum(where(left, 1 - s, s), ops.full_like(s, 1))
    sine, size = sin_pi(s / 2), ops.exp(lax.lgamma(1 - s) + (s - 1) * LOG_TAU)
    return where(left, 2 * sine * where((sine == 0) & (size == math.inf), 1, size) * value, value)


_gamma_p: Special = Special("gamma", _gamma, slopes={0: lambda x: _gamma_p(x) * lax.digamma(x)})
_gammaln_p = unary("gammaln", dtypes.FLOAT, expand=_gammaln, host=lax.lgamma_p.host, slope=lambda x, y: lax.digamma(x))
_complex_gamma_p = Special("complex_gamma", lambda z: ops.exp(_complex_loggamma(z)), kinds=dtypes.COMPLEX)
_complex_loggamma_p = Special("complex_loggamma", _complex_loggamma, kinds=dtypes.COMPLEX)
_factorial_p = Special("factorial", lambda n: where(n < 0, 0, _gamma_p(n + 1)))
_beta_p, _betaln_p = Special("beta", _beta, is_delicate=True), Special("betaln", _betaln)
_poch_p, _comb_p = Special("poch", _poch), Special("comb", _comb, slopes={0: _comb_slope})
_riemann_zeta_p = Special("riemann_zeta", _riemann_zeta)


def gamma(x: ArrayLike) -> Array:
    """Returns the gamma function of real or complex numbers. It is NaN at the negative integers."""
    (x,) = inexact("gamma", x)
    return _complex_gamma_p(x) if x.aval.kind == "c" else _gamma_p(x)


def gammaln(x: ArrayLike) -> Array:
    """Returns `log|Γ(x)|`."""
    return _gammaln_p(*real("gammaln", x))


@fused()
def gammasgn(x: ArrayLike) -> Array:
    """Returns the sign of Γ(x), which is NaN at the negative integers."""
    return _sign(ops.stop_gradient(*real("gammasgn", x, error=ValueError)))


@fused()
def loggamma(x: ArrayLike) -> Array:
    """Returns the principal branch of log Γ(x). A negative `x` gives NaN unless its dtype is complex."""
    (x,) = inexact("loggamma", x)
    return _complex_loggamma_p(x) if x.aval.kind == "c" else where(x < 0, math.nan, _gammaln_p(x))


def digamma(x: ArrayLike) -> Array:
    """Returns the derivative of `gammaln`."""
    return lax.digamma(*real("digamma", x))


def polygamma(n: ArrayLike, x: ArrayLike) -> Array:
    """Returns the `n`-th derivative of `digamma`, for integers `n`."""
    if (order := as_array(n, "polygamma")).aval.kind not in dtypes.INTEGER:
        raise ValueError(f"polygamma: the order n must be an integer, not {order.dtype}.")
    (x,) = real("polygamma", x, error=ValueError)
    return lax.polygamma(*real("polygamma", ops.convert(order, x.dtype, x.aval.weak_type), x))


def factorial(n: ArrayLike, exact: bool = False) -> Array:
    """Returns Γ(n + 1) in floating point, and zero for negative `n`."""
    if exact:
        raise NotImplementedError("factorial: exact=True needs unbounded integers; use math.factorial.")
    return _factorial_p(*real("factorial", n))


def beta(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns Γ(a) Γ(b) / Γ(a + b)."""
    return _beta_p(*real("beta", a, b))


def betaln(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns `log|beta(a, b)|`."""
    return _betaln_p(*real("betaln", a, b))


def poch(z: ArrayLike, m: ArrayLike) -> Array:
    """Returns the rising factorial, Γ(z + m) / Γ(z)."""
    return _poch_p(*real("poch", z, m))


@fused("repetition")
def comb(N: ArrayLike, k: ArrayLike, *, repetition: bool = False) -> Array:
    """Returns, in floating point, the number of ways to choose `k` of `N` things, with or without repetition."""
    n, k = real("comb", N, k)
    return _comb_p(where((k == 0) & (n == 0), 0, n + k - 1) if repetition else n, k)


def _whole_number(value: Any, what: str) -> int:
    number = concrete(value, what)
    if number < 0 or number != int(number):
        raise ValueError(f"{what} must be a whole number that is not negative, not {number}.")
    return int(number)


def multigammaln(a: ArrayLike, d: ArrayLike) -> Array:
    """Returns the logarithm of the multivariate gamma function in `d` dimensions. `d` must be known when tracing."""
    count, (a,) = _whole_number(d, "multigammaln: d"), real("multigammaln", a)
    shifted = ops.sub(a[..., None], ops.iota(a.dtype, (count,)) / 2)
    return lax.lgamma(shifted).sum(-1) + count * (count - 1) / 4 * math.log(math.pi)


def zeta(x: ArrayLike, q: ArrayLike | None = None) -> Array:
    """Returns Hurwitz's zeta function for `x` > 1, or without `q` Riemann's, for all real `x`."""
    return _riemann_zeta_p(*real("zeta", x)) if q is None else lax.zeta(*real("zeta", x, q))


def bernoulli(n: int) -> Array:
    """Returns the Bernoulli numbers B₀ to Bₙ, with B₁ = -1/2."""
    n = _whole_number(n, "bernoulli: n")
    numbers, finite = np.zeros(n + 2), even_bernoulli(min(n // 2, _FINITE_BERNOULLI))
    numbers[:2], numbers[2::4], numbers[4::4] = (1, -0.5), math.inf, -math.inf
    numbers[2::2][: len(finite)] = finite
    with np.errstate(over="ignore"):
        return jnp.asarray(numbers[: n + 1].astype(dtypes.default("f")))
