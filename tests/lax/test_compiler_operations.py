import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import lax
from mini_jax import numpy as jnp

X = data(4)


def test_barriers_and_tokens_pass_values_through():
    def ordered(x):
        values, token = lax.optimization_barrier(({"x": x, "n": 2}, lax.create_token()))
        return lax.optimization_barrier((values, lax.after_all(token, lax.after_all())))[0]

    check(ordered, lambda x: {"x": x, "n": 2}, X)
    assert "optimization_barrier" in jax.jit(jax.grad(lambda x: ordered(x * x)["x"].sum())).lower(X).as_text()
    with pytest.raises(TypeError, match="takes tokens"):
        lax.after_all(X)


def test_reduce_precision_rounds_as_a_conversion_does():
    check(lambda x: lax.reduce_precision(x, 5, 10), lambda x: x.astype("f2"), np.float32([*X, 7e4, np.nan]), tol=0)
    with pytest.raises(ValueError, match="exponent_bits >= 1"):
        lax.reduce_precision(X, 0, 1)


def test_a_composite_keeps_its_name_and_attributes():
    scaled = lax.composite(lambda x, *, scale, **_: {"y": x * scale}, "my.scale", 2)
    options = {
        "scale": 2.5,
        "label": 'a "b"\n',
        "table": np.ones(2, "i4"),
        "dtype": X.dtype,
        "flags": [True],
        "no": None,
    }
    check(lambda x: scaled(x, **options), lambda x: {"y": 2.5 * x}, X)
    text = jax.jit(lambda x: scaled(x, **options)).lower(X).as_text()
    assert "stablehlo.composite" in text and '"my.scale"' in text and "version = 2" in text
    with pytest.raises(jax.errors.UnexpectedTracerError, match="by position"):
        jax.jit(lambda x: scaled(x, scale=x))(X)
    with pytest.raises(ValueError, match="namespace"):
        lax.composite(jnp.sin, "sine")


def test_a_composite_may_close_over_traced_values():
    def times(k, x=X):
        return lax.composite(lambda x: k * x, "my.times")(x)

    assert_close(jax.jit(jax.grad(lambda k: times(k).sum()))(2.0), X.sum())
    assert_close(jax.linear_transpose(lambda x: times(2.0, x), X)(X)[0], 2 * X)
