import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
from mini_jax import numpy as jnp
from mini_jax.scipy.optimize import minimize

each_method = pytest.mark.parametrize("method", ["BFGS", "l-bfgs-experimental-do-not-rely-on-this"])


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@each_method
def test_rosenbrock_from_several_starts(method):
    run = jax.vmap(lambda x, steps: minimize(rosenbrock, x, method=method, tol=1e-3, options={"maxiter": steps}))
    result = run(np.float32([[0, 0], [-1.2, 1], [1, 1], [0, 0], [np.nan, 0]]), np.int32([200, 200, 200, 2, 200]))
    assert_close(result.x[:3], np.ones((3, 2)), 1e-2)
    assert result.success.tolist() == [True, True, True, False, False]
    assert (result.nit[2], result.nit[3], result.status[3]) == (0, 2, 1)


@each_method
def test_steps_outside_the_domain_are_taken_back(method):
    result = minimize(lambda x: jnp.sum(100 * x - jnp.log(x)), np.float32([[0.5, 0.2]]), method=method, tol=1e-2)
    assert result.success
    assert_close(result.x, [[0.01, 0.01]], 1e-4)


def test_a_very_steep_bowl():
    result = minimize(lambda x: 1e9 * jnp.sum(jnp.float32([1, 2, 3]) * x**2), jnp.ones(3), method="BFGS")
    assert_close(result.x, np.zeros(3), 1e-9)


def test_complex_unknowns():
    target = np.complex64([1 + 2j, -3j])
    result = minimize(lambda z, c: jnp.sum(jnp.abs(z - c) ** 2), np.complex64([0, 0]), (target,), method="BFGS")
    assert_close(result.x, target, 1e-4)


def test_the_minimum_is_differentiated_implicitly():
    def argmin(k):  # The search starts at the minimum, log(k), and so takes no step.
        return minimize(lambda x: jnp.sum(jnp.exp(x) - k * x), jnp.zeros(1), method="BFGS").x[0]

    assert_close(jax.grad(argmin)(1.0), 1.0)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"method": "Powell"}, ValueError, "method is 'bfgs'"),
        ({"args": 3}, TypeError, "args is a tuple"),
        ({"options": {"disp": True}}, TypeError, "not \\['disp'\\]"),
        ({"fun": jnp.sin}, TypeError, "one real number"),
    ],
)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=words):
        minimize(**{"fun": rosenbrock, "x0": jnp.zeros(2), "method": "BFGS", **options})
