"""Operations that XLA's CPU backend does badly. `scaling.py` times their rules at other sizes."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import timing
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


OPERATIONS: dict[str, Callable[[], Result]] = {
    "normal samples": lambda: compiled(partial(jax.random.normal, shape=(500_000,)), jax.random.key(0)),
    "cumsum down columns": lambda: compiled(partial(jnp.cumsum, axis=0), floats(1000, 1000)),
    "2x2 pooling gradient": lambda: pooling_gradient(30, 2, 2),
    "overlapping pooling gradient": lambda: pooling_gradient(30, 3, 2),
    "depthwise gradient": lambda: depthwise_gradient(10),
    "convolution in a loop": lambda: looped_convolution_gradient(10),
    "4x4 solves": lambda: compiled(jnp.linalg.solve, well_conditioned(10_000), floats(10_000, 4, 1)),
    "4x4 Cholesky": lambda: compiled(jnp.linalg.cholesky, well_conditioned(10_000)),
    "loop with small state": lambda: small_state_loop(1000),
}
WORKLOADS = {f"operation: {name}": run for name, run in OPERATIONS.items()}

if __name__ == "__main__":
    timing.main(WORKLOADS)
