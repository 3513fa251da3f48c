"""Random chains of operations, at sizes around the CPU rules' thresholds, agree without the optional passes.

Each rule has tests of its own. Here they meet each other, and loops, gradients and `vmap`.
"""

import random
import re

import numpy as np
import pytest
from random_programs import lines
from support import data

import mini_jax as jax
import mini_jax.numpy as jnp
import mini_jax.scipy.signal
from mini_jax import lax
from mini_jax._base import config

# x and w are matrices of one shape. A is an axis, K is 1 to 4, B a flag and E a number of edges.
STEPS = lines("""
    jnp.roll(x, K, A) - jnp.roll(x, -1, A) * w; jnp.roll(x, (1, -K), (0, 1)) + x; jnp.diff(x, axis=A, prepend=0.5) * w
    (lambda p: p[2:, 1:-1] + p[1:-1, :-2] - p[:-2, 2:])(jnp.pad(x, 1, 'wrap' if B else 'reflect' if B else 'edge'))
    x.at[1:-1, 1:-1].set(x[2:, 1:-1] - x[1:-1, :-2] * w[1:-1, 1:-1]); x.at[0].set(x[1]).at[:, -1].add(x[:, 0]) + w
    jnp.concatenate([x[:, 1:], w[:, :1]], 1) * x; jnp.gradient(x, axis=A)
    jnp.exp(-(differences(x, w, K) ** 2).sum(-1)).mean(A); jnp.linalg.norm(differences(x, w, K) + 3, axis=-1).min(A)
    (lambda d: (d * lax.rsqrt(1 + (d * d).sum(-1, keepdims=True))).mean(A))(differences(x, w, K))
    (lambda d: jnp.einsum('ijk,ij->ik', d, jnp.cos(d[..., 0])) / len(d))(differences(x, w, K))
    jnp.resize(x, (x.size // 4, K)).sum(1); jnp.resize(x, (4, 16, x.size // 500, 8)).mean((1, 3))
    x - x.max(A, keepdims=True); x - x.min(); jax.nn.softmax(3 * x, A) * 20
    x / jnp.linalg.norm(x + w, axis=A, keepdims=True)
    jax.nn.relu(x).mean(A); x.std(A); jnp.cumsum(x, A) / 30; jnp.median(x + w, A); lax.top_k((x + w).ravel(), K)[0]
    jnp.take_along_axis(x, jnp.argsort(w, A), A); jnp.take_along_axis(x, w.argmax(A, keepdims=True), A)
    jnp.sin(5 * x); jnp.cos(x) * jnp.tan(x / 2); jnp.arctan2(x, w + 5); (x * x + 1) ** (w / 2); jnp.log1p(x * x)
    (lambda n: x.at[edges(x, n, 0)].add(x[edges(x, n, 1)] / 20, mode='drop' if B else 'clip'))(E)
    jax.ops.segment_sum(*(lambda n: (x[edges(x, n, 1)] * w[edges(x, n, 2), :1] / 20, edges(x, n, 0)))(E), len(x))
    convolution(x, w, R); convolution(x, w, R); convolution(x, w, R)
    jax.scipy.signal.convolve2d(x, w[:K, :3] / 4, 'same')
    lax.reduce_window(x + w, -np.inf, lax.max, (2, K), (K, 2), 'SAME'); x @ w.T @ w / x.size; x[0] @ w.T / 20
    (lambda y: y + y @ w[:1].T / 20)(jax.nn.relu(x + w))
    recurrence(x, w, K, B); ring(x, K, B); attention(x, w, K, B)
    lax.cond(w[0, 0] > 0, lambda: x.at[K].set(x[0] * 2), lambda: -x)
""")
SHAPES = [(60, 40), (130, 130), (300, 256), (700, 400), (2100, 36)]


def differences(x, w, components):
    return x[:1500, None, :components] - w[:1500, :components]


def edges(x, count, seed):
    return data(count, dtype="int32", low=-3, high=len(x) + 2, seed=seed)


def convolution(x, w, seed):
    rng = random.Random(seed)
    features, size, stride = rng.choice([1, 8, 32]), rng.choice([1, 2, 3, 5]), rng.choice([1, 1, 2])
    groups, is_transposed = min(features, rng.choice([1, 1, 4, 32])), rng.random() < 0.3
    images = jnp.resize(x, (rng.choice([1, 3, 12]), *[rng.choice([9, 32])] * 2, features))
    weights = jnp.nan_to_num(x) + w  # Whether a NaN multiplies the zeros of padding is left open.
    kernel = jnp.resize(weights, (size, size, features // groups, rng.choice([1, 2]) * features)) / (size * features)
    strides = [(stride,) * 2, (1, 1)][:: -1 if is_transposed else 1]
    padding, numbers = [(rng.randrange(size), rng.randrange(size)) for _ in "hw"], ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(images, kernel, strides[0], padding, strides[1], None, numbers, groups)


def recurrence(x, w, rows, reverse):
    matrices = jnp.resize(x + w, (2, 32, 32)) / 16

    def cell(h, row):
        h = jnp.tanh(h @ matrices[0] + row @ matrices[1] + w[0, :32]) * jax.nn.sigmoid(row)
        return h, h @ matrices[1].T

    return lax.scan(cell, w[:rows, :32], jnp.resize(x, (24, rows, 32)), reverse=reverse)[1]


def ring(x, lag, adds):
    def step(i, state):
        buffer, total = state
        old, place = buffer[(i - lag) % 9], buffer.at[i % 9]
        buffer = (place.add if adds else place.set)(jnp.sin(old) + buffer[i + 1] / 2)
        return buffer, total / 2 + old * buffer[0]

    buffer, total = lax.fori_loop(0, 12, step, (x, x[0]))
    return buffer + total


def attention(x, w, heads, is_causal):
    q, k, v = (jnp.resize(y, (1, 2 * len(x) // 3, heads, 16)) for y in (x, w + x, x[::-1]))
    return jax.nn.dot_product_attention(q, k, v, is_causal=is_causal)


def step_source(rng):
    fillers = {"A": [0, 1], "K": [1, 2, 3, 4], "B": [False, True], "E": [300, 6000], "R": range(1000)}
    return re.sub(r"\b[AKBER]\b", lambda name: str(rng.choice(fillers[name[0]])), rng.choice(STEPS))


def chain(sources, repeats):
    def once(x, w):
        for source in sources:
            y = eval(source, globals() | {"x": x, "w": w})
            x = y if y.shape == x.shape else x + jnp.resize(y, x.shape)
        return jnp.tanh(x / 2)

    return once if repeats == 1 else lambda x, w: lax.fori_loop(0, repeats, lambda _, x: once(x, w), x)


WAYS = {
    "plain": lambda f: f,
    "with a NaN": lambda f: lambda x, w: f(x.at[7, 1].set(np.nan), w),
    "gradient": lambda f: jax.grad(lambda x, w: jnp.vdot(f(x, w), jnp.cos(w)), (0,)),
    "jvp": lambda f: lambda x, w: jax.jvp(lambda x: f(x, w), (x,), (w,)),
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, -x]), w),
}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(200 if metafunc.config.getoption("--full-size") else 4))


def test_chains_agree_without_the_optional_passes(seed):
    rng = random.Random(seed)
    sources, repeats = [step_source(rng) for _ in range(rng.randint(1, 3))], rng.choice([1, 1, 5])
    shape, way = rng.choice(SHAPES), rng.choice([*WAYS, "gradient"])
    dtype = rng.choice(["float32", "float32", "float64"])
    results = []
    for optional in (True, False):
        with config.optional_passes(optional), jax.enable_x64(dtype == "float64"):
            args = [data(*shape, dtype=dtype, seed=i) for i in (seed, -1)]
            results.append(np.array(jax.tree.leaves(jax.jit(WAYS[way](chain(sources, repeats)))(*args))))
    got, want = results
    largest, tolerance = np.abs(want[np.isfinite(want)]).max(initial=0.01), 1e-3 if dtype == "float32" else 1e-9
    if (wrong := ~np.isclose(got, want, 0, tolerance * largest, equal_nan=True)).any():
        found = f"{wrong.sum()} differ, such as {got[wrong][:3]} from {want[wrong][:3]}"
        pytest.fail(f"{way} of {repeats} times {sources} on {dtype}{shape}: {found}", pytrace=False)
