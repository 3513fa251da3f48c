"""The unselected side of `where` gives no NaN gradient."""

import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
import mini_jax.numpy as jnp

X = np.float32([-1, 0, 4])
WRAPPERS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "both": lambda f: jax.jit(jax.checkpoint(f)),
}
# An expression that is undefined for x <= 0, and its slope at 4.
UNSAFE = {
    "sqrt": (jnp.sqrt, 0.25),
    "quotient": (lambda x: jnp.log(x) / x, (1 - np.log(4)) / 16),
    "fan-out": (lambda x: (root := jnp.sqrt(x)) * root + root, 1.25),
    "moved": (lambda x: jnp.concatenate([jnp.sqrt(x)[::-1], x])[:3][::-1].reshape(3, 1).T[0], 0.25),
    "gathered": (lambda x: jnp.sqrt(x)[np.array([2, 0, 1])][np.array([1, 2, 0])], 0.25),
    "summed": (lambda x: jnp.sqrt(x[:, None] * np.float32([1, 4])).sum(1), 0.75),
}


@pytest.mark.parametrize("name", UNSAFE)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("wrapped", ["inside", "where"])
def test_gradient_is_finite(name, wrapper, wrapped):
    (unsafe, slope), choose = UNSAFE[name], lambda x, y: jnp.where(x > 0, y, 2 * x)
    if wrapped == "inside":
        unsafe = WRAPPERS[wrapper](unsafe)
    else:
        choose = WRAPPERS[wrapper](choose)
    assert_close(jax.grad(lambda x: choose(x, unsafe(x)).sum())(X), np.float32([2, 2, slope]))


def test_second_order_and_batched():
    def f(x):
        return jnp.where(x > 0, jnp.sqrt(x), x**2)

    for second in (jax.grad(jax.grad(f)), jax.hessian(f)):
        assert_close(jax.vmap(second)(X), np.float32([2, 2, -1 / 32]))


def test_a_selected_nan_stays():
    gradient = jax.grad(lambda x: jnp.where(x < 1, jnp.sqrt(x), 0).sum())(X)
    assert_close(gradient, np.float32([np.nan, np.inf, 0]))
    # Used outside the `where` as well, the value counts everywhere.
    assert np.isnan(jax.grad(lambda x: jnp.where(x > 0, (root := jnp.sqrt(x)), 0) + root)(-1.0))


def test_a_program_without_select_gains_no_operation():
    program = jax.make_jaxpr(jax.grad(lambda x: jax.jit(jnp.sqrt)(x[1:] * x[:2]).sum()))(X)
    assert "bool" not in str(program)
