"""Differences, integrals, interpolation and polynomials against NumPy."""

import numpy as np
import pytest
from support import agree, assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp

F, POINTS = data(4, 6), np.cumsum(data(6, low=0.3, high=1))
P, Q, LONG = data(5), data(3, low=1, high=2), data(24)


def test_differences_and_integrals():
    def use(xp, f, x):
        return [
            [xp.diff(f, 2, 0, 1.0, f[:2]), xp.diff(f > 0), xp.diff(f, 9), xp.ediff1d(f, x, x[0])],
            [xp.gradient(f), xp.gradient(f, 0.5, x), xp.gradient(f, 2.0, x, edge_order=2), xp.gradient(x[:2])],
            [xp.trapezoid(f), xp.trapezoid(f.T, x, axis=0), xp.trapezoid(f, f * f), xp.trapezoid(f[:, :0], dx=2.0)],
            [xp.unwrap(5 * f), xp.unwrap(5 * f, 3, 0, period=2.5), xp.unwrap((9 * f).astype("int32"), period=4)],
        ]

    agree(use, F, POINTS)


def test_interp():
    def use(xp, x, points, f):
        plain = [xp.interp(x, points, f), xp.interp(x, points, f + 1j, -5, 5), xp.interp(x, points[:1], f[:1])]
        return [*plain, xp.interp(x, points, f, period=2.5), xp.interp(x * 1e-20, points * 1e-20, f)]

    agree(use, np.concatenate([np.linspace(-1, 6, 20, dtype="f4"), POINTS]), POINTS, F[0], tol=1e-4)
    steps = np.float32([0, 1, 1, 2]), np.float32([0, 1, 5, np.inf])
    agree(lambda xp, x: xp.interp(x, *steps), np.float32([0.5, 1, 1.5, 2, np.nan, -np.inf]), jit=False)
    assert jnp.interp(np.float32([-1, 3]), np.arange(2), np.arange(2) * 2, "extrapolate").tolist() == [-2, 2]
    slopes = jax.vmap(jax.grad(lambda x: jnp.interp(x, np.arange(3.0), np.float32([0, 2, 3]))))
    assert slopes(np.float32([-1, 0, 0.7, 1, 2, np.inf])).tolist() == [0, 2, 2, 1, 1, 0]


def test_polynomial_arithmetic():
    def use(xp, p, q, long):
        sums = [xp.polyadd(q, p), xp.polysub(p, q), xp.polymul(p, q), xp.poly(p), xp.poly(long / 8)]
        calculus = [xp.polyder(p, 2), xp.polyder(q, 4), xp.polyint(p), xp.polyint(p, 3, q)]
        return [*sums, *calculus, xp.polyval(p, F), xp.polyval(long, q / 2), xp.polyval(p[:0], q)]

    agree(use, P, Q, LONG)


@pytest.mark.parametrize("u", [P, LONG, P[:2]])
def test_polydiv(u):
    divisor = np.float32([2, 0.5, -0.3])
    quotient, remainder = jnp.polydiv(u, divisor)
    assert_close(np.polyadd(np.convolve(quotient, divisor), remainder)[-u.size :], u)
    assert not np.any(remainder[:-2])
    assert_close(jnp.polydiv(u, divisor, trim_leading_zeros=True)[1], np.polydiv(u, divisor)[1])


def test_roots():
    p = np.float32([0, 1, -3, 2, 0])
    assert_close(jnp.sort(jnp.roots(p)), np.arange(3))
    assert_close(jnp.sort(jax.jit(lambda p: jnp.roots(p, strip_zeros=False))(p)), np.array([0, 1, 2, np.nan]))
    assert_close(jnp.poly(F[:, :4]), np.poly(F[:, :4]), 1e-4)


def test_polyfit(x64):
    def use(xp, x, y, w):
        fits = [xp.polyfit(x, y, 2, w=w, cov=True), xp.polyfit(x, y[:, 0], 1, cov="unscaled")]
        return [*fits, xp.polyfit(x, y, 3, full=True)]

    agree(use, POINTS.astype("f8"), F.T.astype("f8"), data(6, dtype="f8", low=1, high=2), tol=1e-8, jit=False)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jnp.diff(F, -1), ValueError, "n=-1"),
        (lambda: jnp.gradient(F[:1]), ValueError, "2 or more samples"),
        (lambda: jnp.gradient(F, POINTS, POINTS), ValueError, "4 coordinates"),
        (lambda: jnp.gradient(F, 1, 2, 3), TypeError, "3 spacings"),
        (lambda: jnp.interp(0, P, Q), ValueError, "vector of real points"),
        (lambda: jnp.interp(0, P, P, "clip"), ValueError, "extrapolate"),
        (lambda: jnp.polyder(P, -1), ValueError, "cannot be -1"),
        (lambda: jnp.polyint(P, 2, Q), ValueError, "one constant or 2"),
        (lambda: jnp.polyfit(P, Q, 1), TypeError, "each point"),
        (lambda: jnp.roots(F), ValueError, "vector of coefficients"),
        (lambda: jax.jit(jnp.roots)(P), jax.errors.ConcretizationTypeError, "leading zeros"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
