"""Random control flow with collectives under `vmap`, against NumPy in float64 on the whole batch.

Each generator returns a function of one lane, and a function of all lanes in which every lane runs every branch.
"""

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

LANES = 3
SHIFT = [(i, (i + 1) % LANES) for i in range(LANES)]


def noted(x):
    jax.debug.callback(lambda x: None, x)
    return x


LEAVES = [
    (lambda x: jnp.sin(x) * lax.pmean(x, "i"), lambda x: np.sin(x) * x.mean(-1, keepdims=True)),
    (lambda x: x - lax.psum(jnp.tanh(x), "i") / 4, lambda x: x - np.tanh(x).sum(-1, keepdims=True) / 4),
    (lambda x: x / 2 + lax.pmax(x, "i") / 3, lambda x: x / 2 + x.max(-1, keepdims=True) / 3),
    (lambda x: x * jnp.cos(lax.all_gather(x, "i")[1]), lambda x: x * np.cos(x[..., 1:2])),
    (lambda x: x / 3 + lax.ppermute(x, "i", SHIFT), lambda x: x / 3 + np.roll(x, 1, -1)),
    (lambda x: x + lax.axis_index("i").astype(float) / 7, lambda x: x + np.arange(LANES) / 7),
    (lambda x: noted(x) * 0.9 + lax.pmean(x, "i") / 5, lambda x: x * 0.9 + x.mean(-1, keepdims=True) / 5),
    (lambda x: jax.nn.softplus(noted(x)), lambda x: np.logaddexp(0, x)),
]


def generate(rng, depth):
    if not depth:
        return LEAVES[rng.integers(len(LEAVES))]
    (f, whole_f), (g, whole_g), cut = generate(rng, depth - 1), generate(rng, rng.integers(depth)), rng.normal() / 2

    def count(x):
        return 1 * (x > cut) + 1 * (x > cut + 0.7)

    def whole_loop(x):
        steps = count(x)
        for i in range(2):
            x = np.where(i < steps, whole_f(x), x)
        return x

    options = [
        (lambda x: lax.cond(x > cut, f, g, x), lambda x: np.where(x > cut, whole_f(x), whole_g(x))),
        (
            lambda x: lax.switch(count(x), [g, jnp.cos, f], x),
            lambda x: count(x).choose([whole_g(x), np.cos(x), whole_f(x)]),
        ),
        (lambda x: lax.fori_loop(0, count(x), lambda i, v: f(v), x), whole_loop),
        (lambda x: lax.fori_loop(0, 2, lambda i, v: f(v), g(x)), lambda x: whole_f(whole_f(whole_g(x)))),
        (lambda x: jax.checkpoint(f)(jax.jit(g)(x)), lambda x: whole_f(whole_g(x))),
    ]
    return options[rng.choice(len(options), p=[0.3, 0.15, 0.25, 0.15, 0.15])]


def slopes(whole, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(whole(x + step) - whole(x - step)).sum() / 2e-6 for step in steps], x.shape)


@pytest.mark.usefixtures("x64")
def test_values_and_derivatives(scale):
    for seed in range(scale(4, 60)):
        rng = np.random.default_rng(seed)
        (one, whole), x = generate(rng, 2), rng.normal(size=(2, LANES))
        # The named axis is the inner or the outer of two.
        if seed % 2:
            batched = lambda f: jax.vmap(jax.vmap(f, axis_name="i"))  # noqa: E731
        else:
            batched = lambda f: jax.vmap(jax.vmap(f), 1, 1, axis_name="i")  # noqa: E731
        f, expected, gradient = batched(one), whole(x), slopes(whole, x)
        value, pull = jax.vjp(f, x)
        again, tangent = jax.jvp(f, (x,), (x,))
        for result in (f(x), value, again):
            np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-12, err_msg=f"seed {seed}")
        for result in (pull(np.ones_like(x))[0], batched(jax.grad(one))(x)):
            np.testing.assert_allclose(result, gradient, rtol=1e-5, atol=1e-7, err_msg=f"seed {seed}")
        np.testing.assert_allclose(tangent.sum(), (gradient * x).sum(), rtol=1e-5, atol=1e-7, err_msg=f"seed {seed}")
