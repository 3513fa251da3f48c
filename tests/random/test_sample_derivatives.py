"""Derivatives of samples that underflow or overflow."""

import numpy as np
import pytest

import mini_jax as jax
from mini_jax import numpy as jnp
from mini_jax import random

KEY = random.key(0)
TINY = np.float32([1e-37, 1e-25, 1e-19, 1e-10])
# Each is constant around these parameters.
FLAT = {
    "dirichlet": (lambda a: random.dirichlet(KEY, jnp.stack([a, a], -1))[:, 0], TINY),
    "t": (lambda df: random.t(KEY, df), TINY),
    "weibull_min": (lambda c: random.weibull_min(KEY, 1.0, c, (4,)), TINY),
}


@pytest.mark.parametrize("name", FLAT)
def test_a_saturated_sample_has_no_slope(name):
    draw, parameter = FLAT[name]

    def both_ways(a):
        samples, forwards = jax.jvp(draw, (a,), (jnp.ones_like(a),))
        return samples, forwards, jax.grad(lambda a: draw(a).sum())(a)

    samples, *slopes = map(np.asarray, jax.jit(both_ways)(parameter))
    checked = np.isfinite(samples) | (name == "t")
    assert checked.any()
    np.testing.assert_allclose(np.stack(slopes)[:, checked], 0, atol=1e-6)


def test_an_overflowing_slope_spoils_no_other():
    def shares(a):
        return jax.nn.softmax(random.loggamma(KEY, a))[1]

    got, want = (jax.grad(shares)(np.float32([a, 2, 3])) for a in (1e-25, 1e-6))
    np.testing.assert_allclose(got, want, rtol=1e-5, equal_nan=False)
