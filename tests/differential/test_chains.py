"""Chains of products, reductions and rearrangements of large arrays, compiled as one program, against float64 NumPy.

That is where a compiler fuses, and so where it goes wrong. All values are positive, so no sum cancels.
"""

import math
import random

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(1500 if metafunc.config.getoption("--full-size") else 40))


def _convolved(xp, x, w):
    if xp is np:
        return sliding_window_view(x, 2, -1) @ w[0, :2]
    flat = lax.conv(x.reshape(-1, 1, x.shape[-1]), w[:1, None, :2], (1,), "VALID")
    return flat.reshape(*x.shape[:-1], -1)


def _pooled(xp, x):
    if xp is np:
        return sliding_window_view(x, 2, -1).sum(-1) / 2
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, (1,) * (x.ndim - 1) + (2,)) / 2


def random_step(rng, shape):
    """Returns a function of a namespace, an array, and a matrix as wide as the array's last axis."""
    rank, width = len(shape), shape[-1]
    axis, axes = rng.randrange(rank), tuple(rng.sample(range(rank), rng.randint(1, max(1, min(3, rank - 1)))))
    order, keep = rng.sample(range(rank), rank), rank == 1 or rng.random() < 0.3
    count = math.prod(shape[i] for i in axes)
    steps = {
        "square": lambda xp, x, w: x * x,
        "product": lambda xp, x, w: x * xp.flip(x, axis),
        "quotient": lambda xp, x, w: x / (x.mean(axis, keepdims=True) * 0.75 + 0.25),
        "mean": lambda xp, x, w: x.mean(axes, keepdims=keep),
        "sum of products": lambda xp, x, w: (x * x).mean(axes, keepdims=keep),
        "maximum": lambda xp, x, w: x.max(axes, keepdims=keep),
        "length": lambda xp, x, w: xp.sqrt((x * x).mean(axis, keepdims=keep)),
        "transposition": lambda xp, x, w: x.transpose(order),
        "reshape": lambda xp, x, w: x.reshape(-1, width),
    }
    if count < 1000:
        steps["sum"] = lambda xp, x, w: x.sum(axes, keepdims=keep) / count
    if 2 <= width <= 8:
        steps |= dict.fromkeys(["matrix", "a matrix"], lambda xp, x, w: x @ w[:width, :width] / width)
        steps |= {"convolution": lambda xp, x, w: _convolved(xp, x, w) / 2, "pool": lambda xp, x, w: _pooled(xp, x)}
    if rank > 2 and max(shape[-2:]) <= 8:
        steps["batched product"] = lambda xp, x, w: x @ x.mT / width
    name = rng.choice(sorted(steps))
    return f"{name} {axis=} {axes=} {keep=} {order=}", steps[name]


def test_a_chain_agrees_with_numpy(seed, x64):
    rng, draw = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.choice([1, 2, 2, 3, 3, 4, 8]) for _ in range(rng.choice([2, 2, 3, 4, 5, 6, 7, 7, 8]))]
    size, long = rng.choice([4000, 4200, 16_000, 17_000, 100_000, 150_000, 300_000]), rng.randrange(len(shape) - 1)
    shape[long] = 4 * max(1, size * shape[long] // math.prod(shape) // 4)
    dtype = jnp.dtype(rng.choice(["float32"] * 4 + ["float64", "bfloat16", "float16"]))
    x, w = (draw.uniform(0.75, 1.25, each).astype(dtype) for each in (shape, (8, 8)))
    want, steps = x.astype(np.float64), {}
    for position in range(rng.randint(2, 4)):
        name, step = random_step(rng, want.shape)
        steps[position, name], want = step, step(np, want, w.astype(np.float64))

    def chain(x, w):
        for step in steps.values():
            x = step(jnp, x, w)
        return x

    how, given = rng.choice(["plain", "plain", "donated", "sharded"]), jnp.asarray(x)
    if how == "sharded":
        mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
        given = jax.device_put(x, jax.NamedSharding(mesh, jax.P(*[None] * long, "i")))
    if how == "donated":
        snapshot = given.flatten()
        got, _ = jax.jit(lambda x, w: (chain(x, w), x + x), donate_argnums=0)(given, w)
        np.testing.assert_array_equal(snapshot, x.flatten())
    else:
        got = jax.jit(chain)(given, w)
    tolerance = float(jnp.finfo(dtype).eps) * (16 if dtype.itemsize == 2 else 256)
    np.testing.assert_allclose(
        np.asarray(got, np.float64), want, tolerance, err_msg=f"{how} {dtype}{shape} {list(steps)}"
    )
