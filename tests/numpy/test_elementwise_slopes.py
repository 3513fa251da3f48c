"""Derivatives at the points that an implementation treats specially, and where an intermediate would overflow."""

import math

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import grad, lax

INF, LN2, PI = math.inf, math.log(2), math.pi
HIGHEST = lax.AccuracyMode.HIGHEST

SLOPES = {
    "ldexp at 0": (lambda x: jnp.ldexp(x, 4), 0.0, 16),
    "ldexp by more than a float holds": (lambda x: jnp.ldexp(jnp.ldexp(x, 100), -140), 1.0, 2.0**-40),
    "frexp": (lambda x: jnp.frexp(x)[0], 12.0, 1 / 16),
    "modf at a whole number": (lambda x: jnp.modf(x)[0], -2.0, 1),
    "remainder at a multiple": (lambda x: x % -2.0, 4.0, 1),
    "remainder in the divisor": (lambda y: 7.0 % y, -2.0, 4),
    "floor_divide": (lambda x: x // 2.0, 3.0, 0),
    "round to decimals": (lambda x: jnp.round(x, 2), 1.234, 0),
    "abs at 0": (jnp.abs, 0.0, 1),
    "curvature of a complex magnitude": (grad(lambda x: jnp.abs(x + 4j)), 3.0, 16 / 125),
    "complex sign": (lambda x: jnp.sign(x + 4j).real, 3.0, 16 / 125),
    "hypot at the origin": (lambda x: jnp.hypot(x, 0.0), 0.0, 0),
    "hypot in a tie": (lambda x: jnp.hypot(x, 2.0), 2.0, 0.5**0.5),
    "hypot of huge sides": (lambda x: jnp.hypot(x, 4e30), 3e30, 0.6),
    "hypot of tiny sides": (lambda x: jnp.hypot(x, 4e-30), -3e-30, -0.6),
    "hypot at infinity": (lambda x: jnp.hypot(x, 1.0), -INF, -1),
    "curvature of hypot on an axis": (grad(lambda x: jnp.hypot(x, 2.0)), 0.0, 0.5),
    "logaddexp in a huge tie": (lambda x: jnp.logaddexp(x, 1e30), 1e30, 0.5),
    "logaddexp beside -inf": (lambda x: jnp.logaddexp(x, -INF), -5.0, 1),
    "logaddexp of two -inf": (lambda x: jnp.logaddexp(x, x), -INF, 1),
    "curvature of logaddexp2 in a tie": (grad(lambda x: jnp.logaddexp2(x, 1.0)), 1.0, LN2 / 4),
    "sinc at 0": (jnp.sinc, 0.0, 0),
    "sinc near 0": (jnp.sinc, 1e-5, -(PI**2) / 3 * 1e-5),
    "curvature of sinc at 0": (grad(jnp.sinc), 0.0, -(PI**2) / 3),
    "arcsinh of a huge number": (jnp.arcsinh, -4e24, 2.5e-25),
    "arccosh of a huge number": (jnp.arccosh, 4e24, 2.5e-25),
    "complex arcsinh of a huge number": (lambda x: jnp.arcsinh(x + 0j).real, 4e24, 2.5e-25),
    "arctan2 of tiny sides": (lambda y: jnp.arctan2(y, 4e-25), 3e-25, 1.6e24),
    "arctan2 at infinity": (lambda y: jnp.arctan2(y, INF), 1.0, 0),
    "log2 at a power of 2": (jnp.log2, 8.0, 1 / (8 * LN2)),
    "log10 at a power of 10": (jnp.log10, 100.0, 1 / (100 * math.log(10))),
    "expm1 far to the left": (jnp.expm1, -50.0, math.exp(-50)),
    "quotient with a tiny divisor": (lambda y: 1e-30 / y, 1e-25, -1e20),
    "power 0 at 0": (lambda x: x**0.0, 0.0, 0),
    "integer powers at 0": (lambda x: (x ** jnp.arange(3)).sum(), 0.0, 1),
    "integer powers of a negative base": (lambda x: (x ** jnp.arange(4)).sum(), -2.0, 9),
    "power of 0 in the exponent": (lambda y: 0.0**y, 2.0, 0),
    "power of inf in the exponent": (lambda y: INF**y, -2.0, 0),
    "maximum in a tie": (lambda x: jnp.maximum(x, 1.0), 1.0, 0.5),
    "maximum over an infinite slope": (lambda x: jnp.maximum(jnp.sqrt(x), 1.0), 0.0, 0),
    "clip over an infinite slope": (lambda x: jnp.clip(jnp.log(x), -100, 0), 0.0, 0),
    "clamp over an infinite slope": (lambda x: lax.clamp(1.0, jnp.sqrt(x), 2.0), 0.0, 0),
    "fmax over NaN": (lambda x: jnp.fmax(jnp.sqrt(x), x), -1.0, 1),
    "nan_to_num over NaN": (lambda x: jnp.nan_to_num(jnp.sqrt(x)), -1.0, 0),
    "piecewise over NaN": (lambda x: jnp.piecewise(x, [x > 0], [jnp.sqrt, jnp.negative]), -1.0, -1),
    "copysign": (lambda x: jnp.copysign(x, -1.0), 2.0, -1),
    "heaviside in its value at 0": (lambda y: jnp.heaviside(0.0, y), 0.5, 1),
    "the tail of tanh": (lambda x: lax.tanh(x, accuracy=HIGHEST), 15.0, 4 * math.exp(-30)),
    "the tail of logistic": (lambda x: lax.logistic(x, accuracy=HIGHEST), 30.0, math.exp(-30)),
}


@pytest.mark.parametrize(("fun", "x", "slope"), SLOPES.values(), ids=SLOPES)
def test_both_modes_eagerly(fun, x, slope):
    np.testing.assert_allclose([grad(fun)(x), jax.jvp(fun, [x], [1.0])[1]], slope, rtol=2e-5)


def test_higher_derivatives_of_sinc_at_0():
    np.testing.assert_allclose(grad(grad(grad(grad(jnp.sinc))))(0.0), PI**4 / 5, rtol=2e-5)


def test_compiled_and_batched():
    funs, points, slopes = zip(*SLOPES.values())
    got = jax.jit(jax.vmap(lambda xs: [grad(fun)(x) for fun, x in zip(funs, xs)]))(np.float32([points, points]))
    for name, pair, slope in zip(SLOPES, got, slopes):
        np.testing.assert_allclose(pair, slope, rtol=2e-5, err_msg=name)
