"""Evaluating a program lets go of each value after its last use."""

import tracemalloc

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp

X = np.ones(10_000, np.float32)  # Small enough for NumPy, whose allocations tracemalloc sees.


def diffuse(x):
    for _ in range(60):
        x = 0.75 * x + 0.25 * jnp.flip(x)
    return x


EVALUATORS = {
    "linearize": lambda: jax.linearize(diffuse, X)[1],
    "vjp": lambda: jax.vjp(diffuse, X)[1],
    "linear_transpose": lambda: jax.linear_transpose(diffuse, X),
    "checkpoint": lambda: jax.checkpoint(diffuse),
    "jaxpr": lambda: jax.make_jaxpr(diffuse)(X),
    "closure_convert": lambda: jax.closure_convert(diffuse, X)[0],
    "cond": lambda: lambda x: jax.lax.cond(True, diffuse, diffuse, x),
}


@pytest.mark.parametrize("name", EVALUATORS)
def test_peak_does_not_grow_with_length(name):
    evaluate = EVALUATORS[name]()
    evaluate(X)
    tracemalloc.start()
    try:
        result = evaluate(X)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(jax.tree.leaves(result)[0], X)
    assert peak < 30 * X.nbytes
