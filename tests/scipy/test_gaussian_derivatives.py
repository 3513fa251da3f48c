"""The closed-form derivatives of the multivariate normal density, and those of Cholesky factors done in halves."""

import itertools

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.scipy.stats import multivariate_normal

pytestmark = pytest.mark.usefixtures("x64")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def covariance(*shape):
    root = normal(*shape, shape[-1])
    return root @ root.mT / shape[-1] + np.eye(shape[-1])


def by_definition(x, mean, cov):
    cov, offset = (cov + cov.mT) / 2, (x - mean)[..., None]
    return -((offset.mT @ jnp.linalg.inv(cov) @ offset)[..., 0, 0] + jnp.linalg.slogdet(2 * np.pi * cov)[1]) / 2


def summed(logpdf):
    return lambda *args: jnp.sin(logpdf(*args)).sum()


DERIVATIVES = {
    "reverse": lambda f: jax.grad(summed(f), (0, 1, 2)),
    "forward": lambda f: jax.jacfwd(f, 2),
    "of the mean alone": lambda f: jax.grad(summed(f), 1),
    "second": lambda f: jax.hessian(summed(f), (1, 2)),
    "mapped": lambda f: jax.vmap(jax.grad(summed(f), 2), (0, None, None)),
}


def test_derivatives_follow_the_definition(scale):
    batches = [((3, 2), (1,)), *scale([], [((3,), ()), ((3, 2), (2,)), ((2, 1), (3,))])]
    for name, (samples, matrices) in itertools.product(scale(["reverse", "forward"], DERIVATIVES), batches):
        args = normal(*samples, 2), normal(2, seed=1), covariance(*matrices, 2)
        got, want = (DERIVATIVES[name](logpdf)(*args) for logpdf in (multivariate_normal.logpdf, by_definition))
        for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            np.testing.assert_allclose(x, y, 1e-9, 1e-12)


def test_second_derivative_in_one_dimension():
    second = jax.grad(jax.grad(lambda v: multivariate_normal.logpdf(np.array([3.0]), np.zeros(1), v[None, None])))
    np.testing.assert_allclose(second(jnp.array(2.0)), 1 / (2 * 2**2) - 3**2 / 2**3)


def test_gradient_for_a_large_covariance(scale):
    size = scale(401, 1603)
    x, cov = normal(size), covariance(size)
    weights = np.linalg.solve(cov, x)
    got = jax.jit(jax.grad(multivariate_normal.logpdf, 2))(x, 0 * x, cov)
    np.testing.assert_allclose(got, (np.outer(weights, weights) - np.linalg.inv(cov)) / 2, 0, 1e-12)


def test_tangent_of_a_large_factor(scale):
    for size, unit in scale([(701, 1)], [(699, 1), (701, 1), (701, 1j)]):
        skew, change = normal(size, size, seed=2) / size, normal(size, size, seed=1) * (1 + unit) / 2
        matrix, change = covariance(size) + (skew - skew.T) * (unit - unit.real), change + change.conj().T
        factor, tangent = map(np.asarray, jax.jvp(jnp.linalg.cholesky, (matrix,), (change,)))
        half = tangent @ factor.conj().T
        np.testing.assert_allclose(half + half.conj().T, change, 0, 1e-10)
        assert not np.triu(tangent, 1).any() and np.allclose(np.diagonal(tangent).imag, 0)
