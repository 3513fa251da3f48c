"""The unselected side of `where` gives no NaN gradient."""

import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.scipy import special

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


KEPT = np.array([1, 2])
# Each leaves out the first of three elements, and keeps the others once.
DISCARDS = {
    "slice": lambda y: y[1:],
    "strided": lambda y: y[::2][1] + y[1],
    "dynamic_slice": lambda y: jax.lax.dynamic_slice(y, [jnp.argmax(KEPT)], [2]),
    "take": lambda y: jnp.take(y, KEPT),
    "boolean mask": lambda y: y[np.arange(3) > 0],
    "split": lambda y: jnp.split(y, [1])[1],
    "unstack": lambda y: sum(jnp.unstack(y)[1:]),
    "negative pad": lambda y: jax.lax.pad(y, 0.0, [(-1, 0, 0)]),
    "diagonal": lambda y: jnp.diagonal(jnp.stack([y, y]), 1),
    "triu": lambda y: jnp.triu(y[None], 1),
    "set": lambda y: y.at[0].set(0),
    "scattered set": lambda y: y.at[np.array([0])].set(0),
    "dropped update": lambda y: jnp.zeros(2).at[np.array([5, 0, 1])].add(y, mode="drop"),
    "sorted": lambda y: jax.lax.top_k(y, 2)[0],
}


@pytest.mark.parametrize("name", DISCARDS)
@pytest.mark.parametrize(("inner", "outer"), [("plain", "plain"), ("jit", "plain"), ("plain", "checkpoint")])
def test_what_indexing_leaves_out(name, inner, outer):
    root, keep = WRAPPERS[inner](jnp.sqrt), WRAPPERS[outer](DISCARDS[name])
    assert_close(jax.grad(lambda x: keep(3 * root(x)).sum())(np.float32([0, 1, 4])), np.float32([0, 1.5, 0.75]))


# A function, and a point at which its slope is not finite.
STEEP = {
    "log": (jnp.log, 0),
    "log2": (jnp.log2, 0),
    "reciprocal": (lambda x: 1 / x, 0),
    "power": (lambda x: x**0.3, 0),
    "negative power": (lambda x: x**-2, 0),
    "cbrt": (jnp.cbrt, 0),
    "rsqrt": (jax.lax.rsqrt, 0),
    "arcsin": (jnp.arcsin, 1),
    "arctanh": (jnp.arctanh, 1),
    "exp": (jnp.exp, 100),
    "entropy": (lambda x: x * jnp.log(x), 0),
    "gammaln": (special.gammaln, 0),
    "logit": (special.logit, 0),
    "ndtri": (special.ndtri, 0),
    "in a branch": (lambda x: jax.lax.cond(x[1] > 0, jnp.sqrt, jnp.log, x), 0),
    "in a map": (lambda x: jax.lax.map(jnp.sqrt, x), 0),
    "in a scan": (lambda x: jax.lax.scan(lambda c, y: (2 * c, c * jnp.log(y)), 1.0, x, reverse=True)[1], 0),
    "normalised": (lambda x: x[:, None] / jnp.linalg.norm(x[:, None] * np.ones(2), axis=1, keepdims=True) ** 2, 0),
}


@pytest.mark.parametrize("name", STEEP)
def test_every_steep_function_can_be_left_out(name):
    (f, point), x = STEEP[name], np.float32([0.5, 0.25, 0.75])
    gradient = jax.grad(lambda x: f(x)[1:].sum())
    assert_close(gradient(np.float32([point, *x[1:]])), np.float32([0, *jax.grad(lambda x: f(x).sum())(x)[1:]]))


def test_indexing_after_ordinary_layers_makes_no_mask():
    def loss(x):
        return jax.nn.log_softmax(jnp.tanh(x * x) / x.size)[np.array([1])].sum()

    assert " ne " not in str(jax.make_jaxpr(jax.grad(loss))(X))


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
