"""Samplers of 16-bit floats, and choices among more items than float32 noise can tell apart."""

import numpy as np
import pytest
from scipy import stats

import mini_jax as jax
from mini_jax import numpy as jnp
from mini_jax import random

KEY, COUNT = random.key(3), 16000
narrow = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
FORMULAS = {
    "normal": ((), stats.norm),
    "cauchy": ((), stats.cauchy),
    "exponential": ((), stats.expon),
    "gumbel": ((), stats.gumbel_r),
    "laplace": ((), stats.laplace),
    "logistic": ((), stats.logistic),
    "maxwell": ((), stats.maxwell),
    "lognormal": ((1.0,), stats.lognorm(1)),
    "pareto": ((3.0,), stats.pareto(3)),
    "rayleigh": ((1.0,), stats.rayleigh),
    "weibull_min": ((1.0, 2.0), stats.weibull_min(2)),
    "wald": ((1.0,), stats.invgauss(1)),
    "triangular": ((-1.0, 0.0, 1.0), stats.triang(0.5, -1, 2)),
    "truncated_normal": ((-1.0, np.inf), stats.truncnorm(-1, np.inf)),
}


@narrow
@pytest.mark.parametrize("name", FORMULAS)
def test_the_tail_has_its_share(name, dtype):
    parameters, distribution = FORMULAS[name]
    samples = getattr(random, name)(KEY, *parameters, shape=(COUNT,), dtype=dtype)
    assert samples.dtype == dtype
    samples = np.asarray(samples).astype(float)
    assert np.isfinite(samples).all()
    assert 4 <= (samples > distribution.isf(1e-3)).sum() <= 32  # 16 are expected.
    assert abs((samples > distribution.median()).mean() - 0.5) < 0.02


def test_gamma_samples_are_rounded_once():
    got, wide = (random.gamma(KEY, 300.0, (50,), dtype) for dtype in (jnp.bfloat16, jnp.float32))
    assert got.dtype == jnp.bfloat16 and (got == wide.astype(got.dtype)).all()


@narrow
@pytest.mark.parametrize(("impl", "partitionable"), [("threefry2x32", True), ("threefry2x32", False), ("rbg", True)])
def test_bernoulli_keeps_the_stream_of_uniform_and_resolves_rare_events(impl, partitionable, dtype):
    key = random.key(1, impl=impl)
    with jax.threefry_partitionable(partitionable):
        heads, u = random.bernoulli(key, dtype(0.375), (COUNT,)), random.uniform(key, (COUNT,), dtype)
        rare = random.bernoulli(key, dtype(1e-6), (COUNT,))
    assert (heads == (u < 0.375)).all()
    assert rare.sum() <= 1


@narrow
def test_equal_weights_are_chosen_evenly(dtype):
    weights, keys = jnp.ones(3000, dtype), random.split(KEY, 400)
    for drawn in (
        random.categorical(KEY, weights, shape=(400,)),
        random.choice(KEY, 3000, (400,), p=weights * 100),
        jax.vmap(lambda key: random.categorical(key, weights, replace=False))(keys),
        jax.vmap(lambda key: random.choice(key, 3000, replace=False, p=weights))(keys),
    ):
        assert stats.kstest(np.asarray(drawn), stats.uniform(0, 3000).cdf).pvalue > 1e-3
        assert len(np.unique(drawn)) > 350


def test_multinomial_does_not_round_the_number_of_trials():
    assert random.multinomial(KEY, 70_001, jnp.full(2, 0.5, jnp.float16)).sum() == 70_001


@pytest.mark.parametrize("count", [2**19 - 2, 2**19])
def test_choice_among_many_weights(count):
    p = np.tile(np.float32([0.1, 0]), count // 2)
    drawn, u = np.asarray(random.choice(KEY, count, (2000,), p=p)), np.asarray(random.uniform(KEY, (2000,)), float)
    np.testing.assert_allclose(drawn, (1 - u) * count, atol=4)
    assert (p[drawn] > 0).all()
    if count == 2**19:  # Light items after a heavy one are narrower than the steps of a float32 uniform.
        p = np.r_[1, np.full(count - 1, 2.0**-25)].astype(np.float32)
        drawn = np.asarray(random.choice(KEY, count, (COUNT,), p=p))
        assert stats.chisquare(np.bincount(drawn[drawn > 0] % 4, minlength=4)).pvalue > 1e-3
        assert random.categorical(KEY, jnp.zeros(count)) == random.gumbel(KEY, (count,)).argmax()
