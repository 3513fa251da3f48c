"""Operations that XLA's CPU backend does badly, each at its usual size, a tenth of it and ten times it."""

import json
import sys
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import compiled, convolve, floats

Result = dict[str, float]


def pooling_gradient(batch: int, size: int, stride: int) -> Result:
    def loss(x: jax.Array) -> jax.Array:
        return jnp.sum(lax.reduce_window(x, -np.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), "SAME") ** 2)

    return compiled(jax.grad(loss), floats(batch, 28, 28, 32))


def depthwise_gradient(batch: int) -> Result:
    gradient = jax.grad(lambda x, kernel: jnp.sum(convolve(x, kernel, groups=24) ** 2), (0, 1))
    return compiled(gradient, floats(batch, 24, 24, 24), floats(3, 3, 1, 24))


def looped_convolution_gradient(batch: int) -> Result:
    def loss(kernel: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.sum(lax.fori_loop(0, 3, lambda i, h: h + jnp.tanh(convolve(h, kernel)), x) ** 2)

    return compiled(jax.grad(loss), floats(3, 3, 12, 12, scale=0.1), floats(batch, 12, 12, 12))


def well_conditioned(count: int) -> jax.Array:
    roots = np.asarray(floats(count, 4, 4))
    return jnp.asarray(roots @ roots.mT + np.eye(4, dtype=np.float32))


def small_state_loop(steps: int) -> Result:
    def smooth(weights: jax.Array, xs: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: (jnp.tanh(weights @ h) + 0.1 * x, h[0]), xs[0], xs)[1]

    return compiled(smooth, floats(24, 24, scale=0.1), floats(steps, 24))


# Each takes its size, which is given beside it.
OPERATIONS: dict[str, tuple[Callable[[int], Result], int]] = {
    "sort": (lambda n: compiled(jnp.sort, floats(n)), 100_000),
    "argsort of rows": (lambda n: compiled(jnp.argsort, floats(n, 1000)), 100),
    "median": (lambda n: compiled(jnp.median, floats(n)), 100_000),
    "normal samples": (lambda n: compiled(partial(jax.random.normal, shape=(n,)), jax.random.key(0)), 500_000),
    "cumsum down columns": (lambda n: compiled(partial(jnp.cumsum, axis=0), floats(n, 1000)), 1000),
    "cumsum along rows": (lambda n: compiled(partial(jnp.cumsum, axis=1), floats(n, 1000)), 1000),
    "2x2 pooling gradient": (lambda n: pooling_gradient(n, 2, 2), 30),
    "overlapping pooling gradient": (lambda n: pooling_gradient(n, 3, 2), 30),
    "depthwise gradient": (depthwise_gradient, 10),
    "convolution in a loop": (looped_convolution_gradient, 10),
    "4x4 solves": (lambda n: compiled(jnp.linalg.solve, well_conditioned(n), floats(n, 4, 1)), 10_000),
    "4x4 Cholesky": (lambda n: compiled(jnp.linalg.cholesky, well_conditioned(n)), 10_000),
    "loop with small state": (small_state_loop, 1000),
}
WORKLOADS = {
    f"operation: {name}, {factor}x": partial(run, int(size * factor))
    for name, (run, size) in OPERATIONS.items()
    for factor in (0.1, 1, 10)
}

if __name__ == "__main__":
    print(json.dumps(WORKLOADS[sys.argv[1]]() if sys.argv[1:] else list(WORKLOADS)))
