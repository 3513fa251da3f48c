"""The dtypes of loops and choices that are given Python scalars. The expected ones are JAX's."""

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

HALVES = np.ones(3, jnp.bfloat16)
ONE = np.float32(1)
CASES = {
    "the carry stays weak in the body": (
        lambda: lax.scan(lambda c, x: (c + x.astype(np.float32), (c * x, c)), 0.0, HALVES),
        "float32 bfloat16 weak_float32",
    ),
    "a promoted carry is strong": (
        lambda: lax.scan(lambda c, x: (1.0, c * x), 0, HALVES),
        "weak_float32 float32",
    ),
    "one part is promoted": (
        lambda: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + ONE, c[0] * HALVES[0]), (0.0, 0.0)),
        "float32 bfloat16",
    ),
    "the body decides": (lambda: lax.fori_loop(0, 2, lambda i, c: 1.0, ONE), "weak_float32"),
    "known bounds count weakly": (lambda: lax.fori_loop(0, np.int8(3), lambda i, c: c + i, 0), "weak_int32"),
    "false_fun decides": (lambda: lax.cond(True, lambda: ONE, lambda: 1.0), "weak_float32"),
    "branch 0 decides": (lambda: lax.switch(1, [lambda: ONE, lambda: 1.0]), "float32"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_types(name, wrap):
    fun, expected = CASES[name]
    found = [f"weak_{x.dtype}" if x.weak_type else str(x.dtype) for x in jax.tree.leaves(wrap(fun)())]
    assert found == expected.split()
