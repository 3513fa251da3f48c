"""Statistics of 16-bit floats whose intermediates do not fit in 16 bits."""

import numpy as np
import pytest
import scipy.stats

from mini_jax import numpy as jnp
from mini_jax.scipy import stats
from mini_jax.scipy.cluster.vq import vq

SAMPLE = np.random.default_rng(0).normal(50, 100, 70_000)
# Each takes the module, and a function that rounds its data.
CASES = {
    "sem": lambda m, given: m.sem(given(SAMPLE)),
    "norm": lambda m, given: m.norm.logpdf(given([300, 3])),
    "t": lambda m, given: m.t.logpdf(given([3e4]), 3, 0, 0.01),
    "binom": lambda m, given: m.binom.pmf(35_001, 70_001, given([0.5])),
    "multinomial": lambda m, given: m.multinomial.pmf(np.int32([35_001, 35_000]), 70_001, given([0.5, 0.5])),
    "dirichlet": lambda m, given: m.dirichlet.logpdf(given([0.5, 0.5]), given([4e4, 4e4])),
    "multivariate_normal": lambda m, given: m.multivariate_normal.logpdf(given([200] * 2), given([0, 0]), 1.0),
}


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_rounded_once(name, dtype):
    got = CASES[name](stats, lambda x: np.array(x, dtype))
    want = CASES[name](scipy.stats, lambda x: np.array(x, dtype).astype(float))
    assert got.dtype == dtype
    np.testing.assert_allclose(np.asarray(got).astype(float), want, rtol=float(jnp.finfo(dtype).eps))


def test_a_density_from_many_samples():
    data = SAMPLE.astype(np.float16)
    want = scipy.stats.gaussian_kde(data.astype(float))(data[:3].astype(float))
    np.testing.assert_allclose(stats.gaussian_kde(data)(data[:3]), want, rtol=1e-3)


def test_close_distances_do_not_tie():
    nearest, distance = vq(jnp.zeros((1, 2), jnp.bfloat16), jnp.array([[100, 2], [100, 1]], jnp.bfloat16))
    assert nearest.tolist() == [1] and distance.dtype == jnp.bfloat16
