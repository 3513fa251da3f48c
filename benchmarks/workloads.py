"""What compare.py measures, written for JAX. With names it runs those workloads; without, it lists them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing
from jax import lax
from jax.experimental.ode import odeint


def floats(*shape: int, scale: float = 1.0) -> jax.Array:
    return jnp.asarray(timing.normal(*shape, scale=scale))


def finish(result: Any) -> list[Any]:
    return jax.block_until_ready(jax.tree.leaves(result))


first, best = partial(timing.once, finish=finish), partial(timing.warm, finish=finish)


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


def convolve(x: jax.Array, kernel: jax.Array, groups: int = 1) -> jax.Array:
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups)


def ode_fit() -> dict[str, float]:
    """Twenty steps of gradient descent on the rates of a predator and its prey, through an adaptive solver."""
    times, start = np.linspace(0, 6, 25, dtype=np.float32), np.float32([1, 0.5])

    def solve(rates: jax.Array) -> jax.Array:
        return odeint(lambda y, t, r: y * (r[:2] + r[2:] * y[::-1]), start, times, rates, rtol=1e-5, atol=1e-5)

    def fit(true_rates: jax.Array) -> jax.Array:
        observed = solve(true_rates)
        gradient = jax.grad(lambda rates: jnp.mean((solve(rates) - observed) ** 2))
        return lax.fori_loop(0, 20, lambda i, rates: rates - 0.02 * gradient(rates), 0.9 * true_rates)

    return compiled(fit, jnp.array([1.1, -0.9, -0.7, 0.6]))


def sampler() -> dict[str, float]:
    """Hamiltonian Monte Carlo, in sixteen chains, for a logistic regression."""
    features, labels = floats(200, 8), floats(200) > 0

    def energy(w: jax.Array) -> jax.Array:
        return jnp.sum(w**2) / 2 + jnp.sum(jax.nn.softplus(jnp.where(labels, -1, 1) * (features @ w)))

    def leapfrog(i: jax.Array, state: tuple) -> tuple:
        halfway = state[0] + 0.02 * state[1]
        momentum = state[1] - 0.04 * jax.grad(energy)(halfway)
        return halfway + 0.02 * momentum, momentum

    def transition(w: jax.Array, keys: jax.Array) -> tuple:
        momentum = jax.random.normal(keys[0], w.shape)
        proposal, final = lax.fori_loop(0, 5, leapfrog, (w, momentum))
        gain = energy(w) - energy(proposal) + jnp.sum(momentum**2 - final**2) / 2
        w = jnp.where(jnp.log(jax.random.uniform(keys[1])) < gain, proposal, w)
        return w, w

    chains = jax.vmap(lambda keys: lax.scan(transition, jnp.zeros(8), keys)[1])
    return compiled(lambda key: chains(jax.random.split(key, (16, 200, 2))).std((0, 1)), jax.random.key(0))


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
    "program: ODE fit": ode_fit,
    "program: sampler": sampler,
    "scan gradient: pendulums": pendulum_gradient,
    "scan gradient: small LSTM": lambda: lstm_gradient(16),
    "scan gradient: LSTM": lambda: lstm_gradient(128),
    "scan gradient: LSTM, checkpoint": lambda: lstm_gradient(128, partial(jax.checkpoint, prevent_cse=False)),
    "linalg: cholesky": lambda: compiled(jnp.linalg.cholesky, positive_definite(1500)),
    "linalg: lu": lambda: compiled(lambda a: lax.linalg.lu(a)[0], floats(1500, 1500)),
    "linalg: solve": lambda: compiled(jnp.linalg.solve, positive_definite(1500), floats(1500, 4)),
    "linalg: qr": lambda: compiled(jnp.linalg.qr, floats(1000, 600)),
    "linalg: eigh": lambda: compiled(lambda a: jnp.linalg.eigh(a)[0], positive_definite(600)),
    "linalg: svd": lambda: compiled(lambda a: jnp.linalg.svd(a)[1], floats(500, 500)),
    "fft: complex, 2-d": lambda: compiled(jnp.fft.fft2, floats(1024, 1024) + 1j * floats(1024, 1024)),
    "fft: real, there and back": lambda: compiled(lambda x: jnp.fft.irfft(jnp.fft.rfft(x) / 2), floats(256, 4096)),
}

if __name__ == "__main__":
    timing.main(WORKLOADS)
