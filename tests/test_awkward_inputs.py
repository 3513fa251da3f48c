"""One table for each kind of fault that array libraries are prone to, across the whole library."""

import math

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

import mini_jax as jax
from mini_jax import grad, lax, nn
from mini_jax import numpy as jnp
from mini_jax.scipy import ndimage, special, stats

NAN, INF = math.nan, math.inf
MATRIX = np.float32([[3, 1, -0.5], [1, 2.5, 0.7], [-0.4, 0.6, 2]])

# Each function, and the power of its operand's unit that the result has.
HOMOGENEOUS = {
    "std": (lambda x: jnp.std(x, 1), 1),
    "nanstd": (jnp.nanstd, 1),
    "std of a large array": (lambda x: jnp.std(jnp.tile(x, (1, 2000)), 1), 1),
    "slope of std": (grad(jnp.std), 0),
    "sem": (stats.sem, 1),
    "corrcoef": (jnp.corrcoef, 0),
    "eigvals": (lambda x: jnp.sort(jnp.linalg.eigvals(x).real), 1),
    "eigenvectors": (lambda x: jnp.sort(abs(jnp.linalg.eig(x)[1])), 0),
}


@pytest.mark.parametrize("unit", [1e25, 1e-25])
@pytest.mark.parametrize(("fun", "power"), HOMOGENEOUS.values(), ids=HOMOGENEOUS)
def test_results_follow_the_unit(fun, power, unit, tier):
    assert_allclose(np.asarray(fun(MATRIX * np.float32(unit)), float) / unit**power, fun(MATRIX), rtol=1e-4)


@pytest.mark.parametrize(
    ("compute", "want"),
    [
        (lambda: jnp.linalg.det(np.diag(np.float32([1e25, 1e25, 1e-25]))), 1e25),
        (lambda: jnp.linalg.det(np.diag(np.float32([1e-25, 1e-25, 1e25]))), 1e-25),
        (lambda: jnp.sort(jnp.roots(np.float32([1, -3e15, 2e30])).real), [1e15, 2e15]),
        (lambda: jnp.histogram(np.float32([-2e38, 1e38, 3e38]), 2)[0], [1, 2]),
        (lambda: stats.multivariate_normal.logpdf(2e19, 0.0, 1e38), -2 - math.log(math.tau * 1e38) / 2),
        (lambda: stats.binom.logpmf(0, 3, 1e-24), -3e-24),
    ],
)
def test_intermediates_out_of_range(compute, want):
    assert_allclose(compute(), want, rtol=1e-5)


@pytest.mark.parametrize(
    ("fun", "x", "want"),
    [
        (lambda a: special.gammaincc(a, 0.5), 0.0, scipy.special.exp1(0.5)),
        (lambda a: special.hyp2f1(a, 1.0, 1.0, -3.0), -1.0, -4 * math.log(4)),
        (lambda power: special.boxcox(0.0, power), 2.0, 0.25),
        (lambda n: special.comb(n, 2.0), 5.0, 4.5),
        (jnp.nanstd, np.float32([2, NAN, 4]), [-0.5, 0, 0.5]),
        (lambda x: nn.softmax(x, where=x == x)[0], np.float32([2, NAN, 2]), [0.25, 0, -0.25]),
    ],
)
def test_slopes_at_edges(fun, x, want):
    assert_allclose(grad(fun)(x), want, rtol=1e-5)


@pytest.mark.parametrize("factors", [[2, 3, 5, 7], [0, 3, 5, 7], [0, 0, 5, 0], [0, 0, 0, 1]])
def test_scattered_product_with_repeated_indices(factors):
    def scattered(x):
        return jnp.array([2.0, 3.0]).at[np.array([0, 0, 0, 1])].multiply(x).sum()

    for derivative in (grad, jax.hessian):
        want = derivative(lambda x: 2 * x[0] * x[1] * x[2] + 3 * x[3])(np.float32(factors))
        assert_allclose(derivative(scattered)(np.float32(factors)), want, atol=1e-5)


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: ndimage.map_coordinates(MATRIX[0], [x], 0),
        lambda x: jnp.interp(x, np.zeros(1), np.ones(1)),
        lambda x: lax.clamp(0.0, x, 1.0),
        lambda x: jnp.linalg.det(jnp.array([[0, x], [0, 1]])),
        lambda x: jnp.linalg.eigvals(jnp.array([[1, x], [0, 1]])),
    ],
)
def test_nan_stays_nan(fun):
    assert np.isnan(fun(NAN)).all()


@pytest.mark.parametrize(
    ("fun", "want"),
    [
        (lambda x, i: x[i], 299),
        (lambda x, i: jnp.take(x, i, mode="wrap"), 299),
        (lambda x, i: lax.dynamic_slice(x, [i], [1])[0], 299),
        (lambda x, i: jnp.roll(x, i)[299], 0),
        (lambda x, i: jnp.delete(x, i[None])[-1], 298),
        (lambda x, i: nn.one_hot(-i, 300).sum(), 1),
    ],
)
def test_narrow_indices_reach_a_long_axis(fun, want):
    assert fun(jnp.arange(300), jnp.int8(-1)) == want
