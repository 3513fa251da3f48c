"""Whole models and simulations, written for JAX. `torch_versions.py` has the same in PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import model_data as data
import numpy as np
import timing
from jax import Array, lax, nn
from jax.scipy.stats import multivariate_normal

Weights = list[Array]


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(nn.log_softmax(logits), labels[..., None], -1).mean()


def heads(x: Array) -> list[Array]:
    return jnp.unstack(x.reshape(*x.shape[:2], 3, -1, data.HEAD), axis=2)


def blocks(weights: Weights, x: Array, attend: Callable) -> Array:
    for mix, project, widen, narrow in zip(*[iter(weights)] * 4):
        x += attend(*heads(nn.standardize(x) @ mix)).reshape(x.shape) @ project
        x += nn.gelu(nn.standardize(x) @ widen) @ narrow
    return x


def transformer(weights: Weights, tokens: Array, labels: Array) -> Array:
    x = blocks(weights[2:], weights[0][tokens], partial(nn.dot_product_attention, is_causal=True))
    return cross_entropy(nn.standardize(x) @ weights[1], labels)


def decoder(weights: Weights, caches: Weights, x: Array) -> Array:
    layers: Iterator[Array] = iter(caches)

    def attend(q: Array, k: Array, v: Array) -> Array:
        return nn.dot_product_attention(q, next(layers).at[:, -1:].set(k), next(layers).at[:, -1:].set(v))

    return blocks(weights, x, attend)


def attention(qkv: Weights) -> Array:
    return jnp.sum(nn.dot_product_attention(*qkv, is_causal=True) ** 2)


def convolve(x: Array, kernel: Array, stride: int = 1) -> Array:
    padding, groups = [(len(kernel) // 2,) * 2] * 2, x.shape[-1] // kernel.shape[2]
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, None, None, ("NHWC", "HWIO", "NHWC"), groups)


def batch_norm(x: Array) -> Array:
    return nn.standardize(x, (0, 1, 2))


def resnet(weights: Weights, x: Array, normalize: Callable = lambda x: x) -> Array:
    x = nn.relu(normalize(convolve(x, weights[0])))
    for down, first, second in zip(*[iter(weights[1:-1])] * 3):
        x = nn.relu(normalize(convolve(x, down, 2)))
        x = nn.relu(x + normalize(convolve(nn.relu(normalize(convolve(x, first))), second)))
    return x.mean((1, 2)) @ weights[-1]


def mobilenet(weights: Weights, x: Array, labels: Array) -> Array:
    x = convolve(x, weights[0], 2)
    for widen, depthwise, narrow in zip(*[iter(weights[1:-1])] * 3):
        x += convolve(nn.relu(batch_norm(convolve(nn.relu(convolve(x, widen)), depthwise))), narrow)
    return cross_entropy(x.mean((1, 2)) @ weights[-1], labels)


def lstm(weights: Weights, tokens: Array, labels: Array) -> Array:
    embedding, from_input, from_state, classifier = weights

    def cell(state: tuple, x: Array) -> tuple:
        enter, keep, new, show = jnp.split(x @ from_input + state[0] @ from_state, 4, -1)
        memory = nn.sigmoid(keep) * state[1] + nn.sigmoid(enter) * jnp.tanh(new)
        hidden = nn.sigmoid(show) * jnp.tanh(memory)
        return (hidden, memory), hidden

    start = jnp.zeros((tokens.shape[1], len(from_state)))
    return cross_entropy(lax.scan(cell, (start, start), embedding[tokens])[1] @ classifier, labels)


def graph(weights: Weights, x: Array, sources: Array, targets: Array) -> Array:
    for w in weights:
        x = jnp.tanh(x + jnp.zeros_like(x).at[targets].add((x @ w)[sources]) / 8)
    return jnp.mean(x**2)


def bodies(positions: Weights) -> Array:
    (x,) = positions
    return jnp.sum((jnp.sum((x[:, None] - x) ** 2, -1) + 0.05) ** -0.5)


def waves(u: Array) -> Array:
    def step(_: Any, state: tuple) -> tuple:
        now, before = state
        around = jnp.roll(now, 1, 0) + jnp.roll(now, -1, 0) + jnp.roll(now, 1, 1) + jnp.roll(now, -1, 1)
        return 2 * now - before + 0.2 * (around - 4 * now), now

    return lax.fori_loop(0, 60, step, (u, u))[0]


def gaussian_process(lengths: Weights, x: Array, y: Array) -> Array:
    covariance = jnp.exp(-jnp.sum(((x[:, None] - x) / lengths[0]) ** 2, -1)) + jnp.eye(len(x))
    return multivariate_normal.logpdf(y, jnp.zeros_like(y), covariance)


def adam_step(loss: Callable, moments: list, weights: Weights, *batch: Array) -> tuple:
    """Returns the last weight's gradient, which the libraries must agree on, then the new weights and moments."""
    grads = jax.grad(loss)(weights, *batch)
    moments = [(0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2) for (m, v), g in zip(moments, grads)]
    return grads[-1], [w - 1e-3 * m / (jnp.sqrt(v) + 1e-8) for w, (m, v) in zip(weights, moments)], moments


def measure(fun: Callable, make: Callable, mode: str = "") -> dict[str, float]:
    args = make(1 if jax.default_backend() == "cpu" else data.ACCELERATOR_SIZE)
    if mode == "training":
        fun, args = partial(adam_step, fun), ([(np.zeros_like(w),) * 2 for w in args[0]], *args)
    run = partial(jax.jit(jax.grad(fun) if mode == "gradient" else fun), *jax.block_until_ready(jax.device_put(args)))

    def finish(result: Any) -> list:
        return jax.tree.leaves(jax.block_until_ready(result))[:1]

    return {"first": timing.timed(run, finish)[0], "tolerance": 2e-2} | timing.warm(run, finish)


MODELS = {
    "transformer training": (transformer, data.transformer, "training"),
    "transformer decoding": (decoder, data.decoder),
    "long attention gradient": (attention, data.attention, "gradient"),
    "ResNet training": (lambda w, x, y: cross_entropy(resnet(w, x, batch_norm), y), data.resnet, "training"),
    "ResNet inference": (resnet, data.resnet_image),
    "MobileNet training": (mobilenet, data.mobilenet, "training"),
    "LSTM training": (lstm, data.lstm, "training"),
    "graph network training": (graph, data.graph, "training"),
    "n-body forces": (bodies, data.bodies, "gradient"),
    "wave equation": (waves, data.waves),
    "Gaussian process gradient": (gaussian_process, data.gaussian_process, "gradient"),
}

if __name__ == "__main__":
    timing.main({f"model: {name}": partial(measure, *model) for name, model in MODELS.items()})
