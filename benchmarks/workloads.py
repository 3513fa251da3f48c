"""What compare.py measures, written for JAX. With a name it runs that workload; without, it lists them."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

RNG = np.random.default_rng(0)


def floats(*shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(scale * RNG.standard_normal(shape, np.float32))


def first(run: Callable[[], Any]) -> dict[str, float]:
    """Times one call, with whatever it has to trace and compile."""
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    seconds = time.perf_counter() - start
    magnitudes = [np.abs(np.asarray(x)).astype(np.float64).ravel() for x in jax.tree.leaves(result)]
    return {"seconds": seconds, "digest": float(sum(x @ np.linspace(1, 2, x.size) for x in magnitudes))}


def best(run: Callable[[], Any]) -> dict[str, float]:
    """Times warm calls, in batches of about 50 ms."""
    first(run)
    calls = max(1, int(0.05 / first(run)["seconds"]))

    def batch() -> Any:
        for _ in range(calls - 1):
            run()
        return run()

    found = min((first(batch) for _ in range(7)), key=lambda result: result["seconds"])
    return found | {"seconds": found["seconds"] / calls}


def compiled(fun: Callable, *args: Any) -> dict[str, float]:
    executable = jax.jit(fun).lower(*args).compile()
    return best(lambda: executable(*args)) | {"bytes": executable.memory_analysis().temp_size_in_bytes}


def exploration() -> Any:
    """A few lines of looking at small data, as in a notebook."""
    points = jax.random.normal(jax.random.key(0), (20, 3))
    centred = (points - points.mean(0)) / points.std(0)
    distances = jnp.sqrt(((centred[:, None] - centred) ** 2).sum(-1)).at[jnp.arange(20), jnp.arange(20)].set(jnp.inf)
    return distances.argmin(1), jnp.sort(distances.min(1))[::2], jax.nn.softmax(centred.T @ centred)


def residual_network(layers: int, width: int, rows: int) -> tuple[Callable, Any]:
    x = floats(rows, width)

    def loss(weights: list[jax.Array]) -> jax.Array:
        h = x
        for w in weights:
            h += jax.nn.gelu(jax.nn.standardize(h) @ w)
        return jnp.mean(h**2)

    return jax.grad(loss), [floats(width, width, scale=width**-0.5) for _ in range(layers)]


def lowering() -> dict[str, float]:
    gradient, weights = residual_network(100, 64, 32)
    return first(lambda: bool(jax.jit(gradient).lower(weights).as_text()))


def lstm_gradient(width: int, wrap: Callable = lambda f: f) -> dict[str, float]:
    def loss(w: jax.Array, xs: jax.Array) -> jax.Array:
        @wrap
        def cell(state: tuple, x: jax.Array) -> tuple:
            enter, keep, show, new = jnp.split(jnp.concatenate([state[0], x], -1) @ w, 4, -1)
            memory = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(show) * jnp.tanh(memory)
            return (hidden, memory), jnp.mean(hidden**2)

        return lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, xs)[1].sum()

    return compiled(jax.grad(loss), floats(2 * width, 4 * width, scale=width**-0.5), floats(100, width // 4, width))


def pendulum_gradient() -> dict[str, float]:
    def final_energy(damping: jax.Array, angles: jax.Array) -> jax.Array:
        def step(state: tuple, _: None) -> tuple:
            speed = state[1] - 0.01 * (jnp.sin(state[0]) + damping * state[1])
            return (state[0] + 0.01 * speed, speed), None

        angle, speed = lax.scan(step, (angles, jnp.zeros_like(angles)), length=1000)[0]
        return jnp.sum(speed**2 / 2 - jnp.cos(angle))

    return compiled(jax.grad(final_energy), jnp.float32(0.1), floats(256))


def convnet_gradient() -> dict[str, float]:
    def loss(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
        for kernel in kernels:
            x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = lax.reduce_window(jax.nn.relu(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return jnp.mean(x**2)

    return compiled(jax.grad(loss), [floats(3, 3, 3, 16), floats(3, 3, 16, 32)], floats(32, 32, 32, 3))


def positive_definite(size: int) -> jax.Array:
    root = np.asarray(floats(size, size))
    return jnp.asarray(root @ root.T / size + np.eye(size, dtype=np.float32))


WORKLOADS: dict[str, Callable[[], dict[str, float]]] = {
    "eager: first run": lambda: first(exploration),
    "eager: warm": lambda: best(exploration),
    "eager: grad": lambda: best(partial(*residual_network(4, 16, 8))),
    "jit: trace and lower": lowering,
    "jit: dispatch": lambda: best(partial(jax.jit(jnp.multiply), floats(8), floats(8))),
    "network gradient: dense": lambda: compiled(*residual_network(4, 256, 512)),
    "network gradient: convolutional": convnet_gradient,
    "scan gradient: pendulums": pendulum_gradient,
    "scan gradient: small LSTM": lambda: lstm_gradient(16),
    "scan gradient: LSTM": lambda: lstm_gradient(128),
    "scan gradient: LSTM, checkpoint": lambda: lstm_gradient(128, partial(jax.checkpoint, prevent_cse=False)),
    "operation: sort": lambda: compiled(jnp.sort, floats(100_000)),
    "operation: cumsum": lambda: compiled(partial(jnp.cumsum, axis=1), floats(1000, 1000)),
    "operation: random normal": lambda: compiled(partial(jax.random.normal, shape=(500_000,)), jax.random.key(0)),
    "linalg: cholesky": lambda: compiled(jnp.linalg.cholesky, positive_definite(1500)),
    "linalg: solve": lambda: compiled(jnp.linalg.solve, positive_definite(1500), floats(1500, 4)),
    "linalg: qr": lambda: compiled(jnp.linalg.qr, floats(1000, 600)),
    "linalg: eigh": lambda: compiled(lambda a: jnp.linalg.eigh(a)[0], positive_definite(600)),
    "linalg: svd": lambda: compiled(lambda a: jnp.linalg.svd(a)[1], floats(500, 500)),
    "fft: complex, 2-d": lambda: compiled(jnp.fft.fft2, floats(1024, 1024) + 1j * floats(1024, 1024)),
    "fft: real, there and back": lambda: compiled(lambda x: jnp.fft.irfft(jnp.fft.rfft(x) / 2), floats(256, 4096)),
}

if __name__ == "__main__":
    print(json.dumps(WORKLOADS[sys.argv[1]]() if sys.argv[1:] else list(WORKLOADS)))
