"""Matrix functions at large norms, against SciPy in float64 or a closed form."""

import numpy as np
import pytest
import scipy.linalg

import mini_jax as jax
from mini_jax import numpy as jnp
from mini_jax.scipy import linalg

E = np.exp(-1)
EXPONENTIALS = [
    ([[-3e6, 0], [3e6, 0]], [[0, 0], [1, 1]]),
    ([[-3e38, 0], [3e38, 0]], [[0, 0], [1, 1]]),
    ([[-1e20, 0], [0, -1]], [[0, 0], [0, E]]),
    ([[-1e20, 0], [0, -50]], [[0, 0], [0, np.exp(-50)]]),
    ([[-1e20, 0], [1e20, -1]], [[0, 0], [E, E]]),
    ([[-1, 1e12], [0, -1]], [[E, 1e12 * E], [0, E]]),
    ([[-1e8, 1e8], [3e8, -3e8]], [[0.75, 0.25], [0.75, 0.25]]),
    *(([[0, w], [-w, 0]], [[np.cos(w), np.sin(w)], [-np.sin(w), np.cos(w)]]) for w in (1000, 1010, 1e7)),
    ([[np.inf, 0], [0, 1]], np.full((2, 2), np.nan)),
]


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_exponentials(dtype):
    matrices, want = (np.array(column, dtype) for column in zip(*EXPONENTIALS))
    for got in ([linalg.expm(a) for a in matrices], jax.vmap(linalg.expm)(matrices)):
        np.testing.assert_allclose(got, want, rtol=3e-4, atol=1e-30)


def test_exponential_at_the_end_of_float64(x64):
    np.testing.assert_allclose(linalg.expm(np.array([[-1e308, 0], [1e308, -1e2]])), np.exp(-100) * np.eye(2)[[1, 1]].T)


def test_derivatives_of_a_stiff_exponential():
    a, e = np.float32([[-3e6, 1], [3e6, -2]]), np.float32([[1, 2], [3, 4]])
    want = scipy.linalg.expm_frechet(a.astype(float), e.astype(float))[1]
    np.testing.assert_allclose(linalg.expm_frechet(a, e)[1], want, rtol=1e-5)
    np.testing.assert_allclose((jax.grad(lambda a: linalg.expm(a).sum())(a) * e).sum(), want.sum(), rtol=1e-5)


def test_a_limit_on_squarings_is_kept():
    assert np.isnan(linalg.expm(np.float32([[-100]]), max_squarings=2)).all()


def test_a_large_block_does_not_hide_a_small_one():
    a = np.float32([[1e12, 0, 0], [0, 1, 1], [0, 0, 4]])
    np.testing.assert_allclose(linalg.sqrtm(a), [[1e6, 0, 0], [0, 1, 1 / 3], [0, 0, 2]], rtol=1e-5)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_funm_at_any_scale(scale):
    a = np.float32([[3, 1, 0], [-1, 2, 1], [0.5, 0, 5]])
    np.testing.assert_allclose(linalg.funm(a * scale, jnp.sqrt) / scale**0.5, scipy.linalg.sqrtm(a), atol=1e-5)
