"""Faults of some jaxlib versions that mini_jax works around."""

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
from mini_jax import lax
from mini_jax import numpy as jnp


def pool(size):
    return (
        lambda x: lax.reduce_window(x, -np.inf, lax.max, (size, size), (size, size), "VALID"),
        lambda x: x.reshape(-1, size, x.shape[1] // size, size).max((1, 3)),
    )


LARGE_EXTREMES = {
    "all": (jnp.max, np.max),
    "rows": (lambda x: x.min(1), lambda x: x.min(1)),
    "columns": (lambda x: abs(x).max(0), lambda x: abs(x).max(0)),
    "inside a sum": (lambda x: jax.nn.relu(x).sum(1), lambda x: np.maximum(x, 0).sum(1)),
    "a scalar inside a sum": (lambda x: (x[-1] * jnp.minimum(x[0, 77], 1) * jnp.ones_like(x)).sum(), lambda x: np.nan),
    "general": (lambda x: lax.reduce(x, -np.inf, lambda a, b: lax.max(a, b), [1]), lambda x: x.max(1)),
    "small windows": pool(2),
    "large windows": pool(8),
    "running": (lambda x: lax.cummax(x.reshape(-1, 8), 1), lambda x: np.maximum.accumulate(x.reshape(-1, 8), 1)),
    "softmax": (lambda x: jnp.isnan(jax.nn.softmax(x)).all(1), lambda x: np.isnan(x).any(1)),
    "logsumexp": (lambda x: jnp.isnan(jax.nn.logsumexp(x, 1)), lambda x: np.isnan(x).any(1)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LARGE_EXTREMES)
def test_large_extremes_keep_nan(name, dtype, x64):
    (fun, reference), x = LARGE_EXTREMES[name], data(128, 128, dtype=dtype)
    x[0, 77] = x[50, 0] = np.nan
    x[9, 3], x[9, 4] = np.inf, -np.inf
    assert_close(jax.jit(fun)(x), reference(x), 1e-4)
