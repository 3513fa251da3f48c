"""The operations in units of π and in base 2, the fused multiply-add, and Horner's rule."""

import math
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mini_jax as jax
from mini_jax import lax

LINE = [-1e6 - 0.25, -7.3, -0.49999, -1e-9, 1e-20, 0.3, 0.999999, 41.7]
INSIDE = [-0.999, -0.3, 1e-12, 0.6]
EXACT = {
    "sinpi": (mp.sinpi, LINE),
    "cospi": (mp.cospi, LINE),
    "tanpi": (lambda x: mp.sinpi(x) / mp.cospi(x), LINE),
    "asinpi": (lambda x: mp.asin(x) / mp.pi, INSIDE),
    "acospi": (lambda x: mp.acos(x) / mp.pi, INSIDE),
    "atanpi": (lambda x: mp.atan(x) / mp.pi, LINE),
    "exp2m1": (lambda x: 2**x - 1, LINE[1:]),
    "log2p1": (lambda x: mp.log(1 + x, 2), [*INSIDE, 1e9]),
    "log2": (lambda x: mp.log(x, 2), LINE[4:]),
    "one_minus_square": (lambda x: 1 - x * x, LINE),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_and_slopes(name, dtype, x64):
    (exact, points), function = EXACT[name], getattr(lax, name)
    x = np.array(points, dtype)
    with mp.workdps(60):
        values, slopes = ([float(mp.diff(exact, mp.mpf(float(at)), n)) for at in x] for n in (0, 1))
    assert_allclose(function(x), values, rtol=4 * np.finfo(dtype).eps)
    assert_allclose(jax.vmap(jax.grad(function))(x), slopes, rtol=200 * np.finfo(dtype).eps)


def test_multiples_of_a_half_are_exact(tier):
    x = np.float32([-2, -1, -0.0, 0, 0.5, 1, 1.5, 1e30, math.inf])
    sine, cosine = (
        np.float32([-0.0, -0.0, -0.0, 0, 1, 0, -1, 0, math.nan]),
        np.float32([1, -1, 1, 1, 0, -1, 0, 1, math.nan]),
    )
    with np.errstate(all="ignore"):
        for got, want in [(lax.sinpi(x), sine), (lax.cospi(x), cosine), (lax.tanpi(x), sine / cosine)]:
            assert_array_equal(got, want)
            assert_array_equal(np.signbit(got)[:-1], np.signbit(want)[:-1])
    assert lax.atan2pi(np.float32([1, 0, -1]), np.float32([1, -1, 0])).tolist() == [0.25, 1, -0.5]


def nearest(value, dtype):
    """Rounds a fraction once, to even."""
    guess = dtype(float(value))
    around = guess, np.nextafter(guess, dtype(math.inf)), np.nextafter(guess, dtype(-math.inf))
    return min(around, key=lambda x: (abs(Fraction(float(x)) - value), int(x.view(f"u{x.itemsize}")) & 1))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_fma_rounds_once(dtype, tier, x64):
    rng, eps = np.random.default_rng(0), float(np.finfo(dtype).eps)
    a, b, c = rng.uniform(1, 2, (3, 300)).astype(dtype)
    c[:100] = -a[:100] * b[:100]
    # Products that lie a hair short of half a unit of c, where rounding twice goes wrong.
    a[-50:], b[-50:] = 1 + eps, (1 - eps) * eps / 2 * 2.0 ** (4 if dtype is np.float16 else 0)
    c[-50:] *= 16 if dtype is np.float16 else 1
    want = [nearest(Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)), dtype) for x, y, z in zip(a, b, c)]
    assert_array_equal(lax.fma(a, b, c), want)
    assert_array_equal(lax.fma(np.array([math.inf, 0, 2], dtype), 3.0, 1.0), [math.inf, 1, 7])


@pytest.mark.parametrize("unroll", [None, 2])
@pytest.mark.parametrize("count", [0, 1, 5])
def test_polynomial(unroll, count):
    x, coefficients = np.float32([[0.5, -2], [1, 3]]), [1.0, np.float32([[2, -1]]), 0.5, 4.0, -3.0][:count]
    want = sum((c * x**k for k, c in enumerate(coefficients)), 0 * x)
    assert_allclose(lax.polynomial(x, coefficients, unroll=unroll), want)
