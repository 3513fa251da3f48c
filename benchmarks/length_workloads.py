"""Training a small transformer on 200 sequence lengths, in the form of workloads.py.

mini_jax always runs the model as it is written, with `polymorphic_shapes`. JAX runs it as it is written in the first
workload, and in the next two with padding and masks for the same buckets.
`python -m mini_jax benchmarks/length_workloads.py --overhead` prints what padding adds to a small call.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import timing
from jax import Array, nn
from workloads import best, first

BATCH, WIDTH, HEADS, LAYERS, WORDS, LONGEST = 4, 64, 4, 2, 256, 256
PADS_ITSELF = "polymorphic_shapes" in inspect.signature(jax.jit).parameters


def losses(weights: list[Array], tokens: Array) -> Array:
    """Returns the loss of predicting each token but the first."""
    batch, length = tokens.shape
    x = weights[0][tokens] + weights[1][:length]
    for mix, project, widen, narrow in zip(*[iter(weights[2:])] * 4):
        q, k, v = jnp.unstack((nn.standardize(x) @ mix).reshape(batch, length, 3, HEADS, -1), axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
        attention = nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e9))
        x += jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape) @ project
        x += nn.gelu(nn.standardize(x) @ widen) @ narrow
    logits = nn.standardize(x[:, :-1]) @ weights[0].T
    return -jnp.take_along_axis(nn.log_softmax(logits), tokens[:, 1:, None], -1)[..., 0]


def as_written(weights: list[Array], tokens: Array) -> Array:
    return losses(weights, tokens).mean()


def masked(weights: list[Array], tokens: Array, length: Array) -> Array:
    """Attention is causal, so only the loss needs a mask."""
    counts = jnp.arange(1, tokens.shape[1]) < length
    return jnp.where(counts, losses(weights, tokens), 0).sum() / (BATCH * (length - 1))


def step(loss: Callable, weights: list[Array], *batch: Array) -> list[Array]:
    return [w - 0.01 * g for w, g in zip(weights, jax.grad(loss)(weights, *batch))]


def training(by_hand: bool) -> Callable[[], Array]:
    """Returns one pass over the batches."""
    layer = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    shapes = [(WORDS, WIDTH), (LONGEST, WIDTH), *layer * LAYERS]
    start = jax.device_put([timing.normal(*shape, scale=0.05) for shape in shapes])
    batches = [timing.RNG.integers(WORDS, size=(BATCH, n), dtype=np.int32) for n in timing.RNG.permutation(200) + 16]
    options = {"polymorphic_shapes": (None, "_, t")} if PADS_ITSELF else {}
    by_hand = by_hand and not PADS_ITSELF
    compiled = jax.jit(partial(step, masked if by_hand else as_written), **options)

    def padded(tokens: np.ndarray) -> tuple[np.ndarray, Any]:
        length = tokens.shape[1]
        return np.pad(tokens, [(0, 0), (0, (1 << (length - 1).bit_length()) - length)]), length

    def run() -> Array:
        weights = start
        for tokens in batches:
            weights = compiled(weights, *(padded(tokens) if by_hand else [tokens]))
        return weights[-1]

    return run


def finished(fun: Callable, x: Array) -> Array:
    return fun(x).block_until_ready()


WORKLOADS = {
    "lengths: JAX as written": lambda: first(training(False)),
    "lengths: JAX padded by hand": lambda: first(training(True)),
    "lengths: JAX padded by hand, warm": lambda: best(training(True)),
}

if __name__ == "__main__" and sys.argv[1:] == ["--overhead"]:
    x = jnp.ones((37, 8))
    for name, fun in ("double", lambda x: 2 * x), ("mean", lambda x: x.mean(0)), ("softmax", nn.softmax):
        calls = [partial(finished, jax.jit(fun, polymorphic_shapes=spec), x) for spec in (None, "n, _")]
        plain, padding = map(min, zip(*[[best(call)["seconds"] for call in calls] for _ in range(3)]))
        print(f"{name}: {1e6 * plain:.0f} µs, and {1e6 * (padding - plain):.0f} µs more with padding")
elif __name__ == "__main__":
    timing.main(WORKLOADS)
