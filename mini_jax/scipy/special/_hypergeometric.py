"""The hypergeometric functions ₁F₁ and ₂F₁ of real arguments.

The power series is summed only as far from zero as it is benign. From there the function is carried along its
differential equation in Taylor steps, which needs no separate formulas where parameters differ by whole numbers.
"""

import math
from collections.abc import Callable

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax.lax._special import is_pole
from mini_jax.lax._special_logs import xlog1py_p
from mini_jax.lax._special_primitive import Kernel, Special, slope_beside
from mini_jax.lax._special_series import epsilon, is_whole, iterate, negligible, series, where
from mini_jax.scipy.special._arguments import real
from mini_jax.scipy.special._gamma import reflected_gamma

__all__ = ["hyp1f1", "hyp2f1"]


def _power_series(ratio: Kernel, c: Array, x: Array, active: Array) -> list[Array]:
    """The sum of t₀ = 1 and tₖ₊₁ = tₖ x ratio(k) / (c + k), x times its derivative, and the sum of magnitudes."""

    def step(n: Array, total: Array, slope: Array, size: Array, last: Array) -> tuple:
        factor = ratio(n - 1)
        # A polynomial may end just where the denominator is zero.
        term = last * x * factor / where((factor == 0) & (c + (n - 1) == 0), 1, c + (n - 1))
        # The terms may fade, and come back where the denominator passes zero.
        revives = ((n <= -c) & (abs(term) > 0)) | (abs(term) > abs(last))
        done = negligible(n * term, total) & ~(revives & (size < math.inf))
        return done, total + term, slope + n * term, size + abs(term), term

    one = ops.full_like(x, 1)
    return iterate(step, [one, 0 * one, one, one], active)[:3]


def _handover(ratio: Kernel, c: Array, furthest: Array, may_retreat: Array, active: Array) -> list[Array]:
    """Returns a point up to `furthest` at which little of the power series cancels, and then its three sums there."""

    def attempt(n: Array, x: Array, *_: Array) -> tuple:
        total, slope, size = _power_series(ratio, c, x, active)
        done = ~may_retreat | (size < 1e3 * (abs(total) + abs(slope) / (1 + abs(c))))
        return done, where(done, x, x * 0.8), total, slope, size

    return iterate(attempt, [furthest] * 4, active, 100)


def _carry(
    equation: Callable[[Array, Array], tuple], initial: list[Array], end: Array, rest: Array, active: Array
) -> tuple[Array, Array]:
    """Solves (p₀ + p₁t + p₂t²) y'' + (q₀ + q₁t) y' + r y = 0 up to `end`. Returns `log, y`, for exp(log) y.

    `equation(x, w)` gives the coefficients about x, and the distance to the nearest singularity. `w` is the distance
    to the far one, which is `rest` at the end; it is kept beside x, as it may be below the precision of x.

    A second solution, which starts as large as the series' rounding error, travels beside the first. Where it comes to
    rival it, the result is NaN.
    """

    def step(n: Array, y: Array, slope: Array, log: Array, x: Array, w: Array) -> tuple:
        p0, p1, p2, q0, q1, r, radius = equation(x, w)
        rate = abs(q0 / p0) + ops.sqrt(abs(r / p0)) + ops.sqrt(abs(q1 / p0))
        remaining = where(w < x, w - rest, end - x)
        h = ops.stop_gradient(ops.min(remaining, ops.min(radius / 3, 3 / rate)))

        def add_term(index: Array, sums: tuple) -> tuple:
            k, (before, last, total, moment) = ops.convert(index, x.dtype), sums
            term = (p1 * k + q0) * (k + 1) * last + (p2 * k * (k - 1) + q1 * k + r) * h * before
            term *= -(h / p0) / ((k + 1) * (k + 2))
            return last, term, total + term, moment + (k + 2) * term

        first = slope * h
        _, _, y, moment = lax.fori_loop(0, 46, add_term, (y, first, y + first, first))
        scale = ops.stop_gradient(abs(y) + abs(moment))[:1]
        return ~((h < remaining) & (scale > 0)), y / scale, moment / scale / h, log + ops.log(scale), x + h, w - h

    start, total, moment, size, end, rest, active = (x[None] for x in (*initial, end, rest, active))
    error, zero = ops.stop_gradient(size) * epsilon(end), ops.full_like(end, 0)
    state = [ops.concatenate([total, error]), ops.concatenate([moment / start, zero]), zero, start, end - start + rest]
    (y, noise), (slope, _), (log,), _, _ = iterate(step, state, active & (start < end), 20_000)
    # Near a zero the function is measured by its slope. A sum may be at a multiple zero, so it has a floor too.
    measure = abs(y) + where(start < end, abs(slope[None] * ops.min(end, rest)), abs(moment) + 1e-4)[0] / 100
    return log, y * where(abs(noise) > measure * epsilon(end) ** 0.4, math.nan, ops.full_like(y, 1))


def _reach(growth: Array, c: Array, alternates: Array) -> Array:
    """How far from zero the power series neither cancels nor overflows, if its first ratio is `growth` / c."""
    return ops.stop_gradient(where(c > 0, where(alternates, 2, 50 + 0 * c) * (c + 1) / (growth + 1), math.inf))


def _ends_before_pole(a: Array, c: Array) -> Array:
    return is_pole(a) & (a >= c)


def _hyp1f1(a: Array, b: Array, signed_x: Array) -> Array:
    infinite = is_pole(b) & ~_ends_before_pole(a, b)
    kummer = (signed_x < 0) & ~is_pole(a)
    a, x, shift = where(kummer, b - a, a), where(kummer, -signed_x, signed_x), where(kummer, signed_x, 0)
    (log_b, divisor_b), (log_a, divisor_a) = reflected_gamma(b), reflected_gamma(a)
    log_far = log_b - log_a + (a - b) * ops.log(x)
    # The asymptotic series holds where its terms fall from the start, and the algebraic part is lost in rounding.
    algebraic = log_b - reflected_gamma(b - a)[0] - a * ops.log(x)
    far = (x > 50 + (abs(b - a) + 1) * (abs(1 - a) + 1)) & (x + log_far + ops.log(abs(divisor_a)) > algebraic + 40)
    far |= (x == math.inf) & ~is_pole(a)
    asymptotic = series(divisor_a / divisor_b, lambda k: (b - a + k - 1) * (k - a) / (k * x), far, 200)
    log_far = where(kummer, log_far, where(x == math.inf, x, log_far + x))

    # Beyond its last zero, a polynomial is outgrown by the equation's other solution.
    direct = is_pole(a) & ((x < 0) | (x > 2 * b - 4 * a) | (a > -8))
    start = where(direct, x, ops.min(x, _reach(abs(a), b, a < 0)))
    active = ~far & ~infinite & ops.is_finite(a + b)
    initial = _handover(lambda k: (a + k) / (k + 1), b, start, ~direct, active)
    log, y = _carry(lambda x, w: (x, 1, 0, b - x, -1, -a, x), initial, x, x, active)
    half = ops.exp(where(far, log_far, log + shift) / 2)
    return where(infinite, math.inf, half * where(far, asymptotic, y) * half)


def _hyp2f1(a: Array, b: Array, c: Array, x: Array) -> Array:
    infinite = is_pole(c) & ~_ends_before_pole(a, c) & ~_ends_before_pole(b, c)
    terminates = is_pole(a) | is_pole(b)
    # Pfaff's transformation brings a negative argument into (0, 1).
    pfaff = (x < 0) & ~terminates
    a, b = where(a < b, b, a), where(a < b, a, b)
    b, z, w = where(pfaff, c - b, b), where(pfaff, x / (x - 1), x), where(pfaff, 1 / (1 - x), 1 - x)
    shift = where(pfaff, xlog1py_p(-a, -x), 0)
    # Euler's gives a polynomial where it can, as the function is then the smaller solution near 1.
    euler = (is_pole(c - a) | is_pole(c - b)) & ~is_pole(a) & ~is_pole(b) & ((w > 0) | is_whole(c - a - b))
    factor = where(euler, ops.pow(w, c - a - b), 1)
    a, b = where(euler, c - a, a), where(euler, c - b, b)
    terminates, excess = is_pole(a) | is_pole(b), c - a - b

    direct = terminates & ((z <= 0) | (w <= 0) | (excess < 0) | (c < 0))
    start = where(direct, z, ops.min(z, ops.min(_reach(abs(a * b), c, (a < 0) | (b < 0)), 0.5)))
    active = ~infinite & (terminates | (w > 0)) & ops.is_finite(excess)
    initial = _handover(lambda k: (a + k) * (b + k) / (k + 1), c, start, ~direct, active)

    def equation(z: Array, w: Array) -> tuple:
        return z * w, w - z, -1, c * w + (excess - 1) * z, -(a + b + 1), -a * b, ops.min(z, w)

    log, y = _carry(equation, initial, z, w, active)
    (log_c, over_c), (log_a, over_a), (log_b, over_b) = map(reflected_gamma, (c, c - a, c - b))
    gauss = ops.exp(log_c + lax.lgamma(excess) - log_a - log_b) * over_a * over_b / over_c
    at_edge = where((w == 0) & (excess > 0) & ~infinite, gauss, math.inf)
    half = ops.exp((log + shift) / 2)
    return where(x == 0, 1, where(active, half * y * factor * half, at_edge))


def _times(factor: Array, shifted: Array) -> Array:
    return factor * where((factor == 0) & ~ops.is_finite(shifted), 0, shifted)


_hyp1f1_p: Special = Special(
    "hyp1f1",
    _hyp1f1,
    slopes={2: lambda a, b, x: _times(a / b, _hyp1f1_p(a + 1, b + 1, x))},
    domain=lambda a, b, x: ops.is_finite(a + b),
    is_delicate=True,
)
_hyp2f1_p: Special = Special(
    "hyp2f1",
    _hyp2f1,
    slopes={
        # A polynomial's neighbours are not polynomials, and their power series end at the unit circle.
        0: slope_beside(_hyp2f1, 0, lambda a, b, c, x: is_pole(a) & (x <= 1)),
        1: slope_beside(_hyp2f1, 1, lambda a, b, c, x: is_pole(b) & (x <= 1)),
        3: lambda a, b, c, x: _times(a * b / c, _hyp2f1_p(a + 1, b + 1, c + 1, x)),
    },
    domain=lambda a, b, c, x: ops.is_finite(a + b + c),
    is_delicate=True,
)


def hyp1f1(a: ArrayLike, b: ArrayLike, x: ArrayLike) -> Array:
    """Returns Kummer's confluent hypergeometric function, or NaN at parameters so large that it cannot be computed."""
    return _hyp1f1_p(*real("hyp1f1", a, b, x))


def hyp2f1(a: ArrayLike, b: ArrayLike, c: ArrayLike, x: ArrayLike) -> Array:
    """Returns Gauss's hypergeometric function, for `x` ≤ 1 or a polynomial, and inf otherwise.

    It is NaN at parameters so large that it cannot be computed.
    """
    return _hyp2f1_p(*real("hyp2f1", a, b, c, x))
