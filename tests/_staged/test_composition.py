"""Seeded random programs, under random stacks of transformations, against Python loops and finite differences.

Each program is built twice from one seed: with `lax` control flow and every kind of wrapper, and as plain Python.
"""

import random

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

pytestmark = pytest.mark.usefixtures("x64")
MATRIX, STEPS = data(3, 3, dtype="float64") / 2, data(3, 3, dtype="float64", seed=1)
LEAVES = [
    lambda x, w: jnp.sin(x) * w,
    lambda x, w: jnp.tanh(MATRIX @ x + w),
    lambda x, w: x / (2 + w**2) + jnp.cos(w),
    lambda x, w: jnp.where(x > 0, jnp.log1p(x**2), x * w),
    lambda x, w: jnp.flip(x) * jnp.sin(jnp.sum(w)),
    lambda x, w: jnp.cos(w),
    lambda x, w: x,
]


def trips(x):
    """Between 0 and 3, depending on the value."""
    return jnp.sum(x > 0)


def scanned(rng, f, g, staged):
    options = {"reverse": rng.random() < 0.5, "unroll": rng.choice([1, 1, 2, True])}

    def run(x, w):
        def step(carry, row):
            return f(carry, w + row), g(row, carry)

        if staged:
            x, ys = lax.scan(step, x, STEPS * w, **options)
            return x + jnp.sum(ys * STEPS, 0)
        total = 0
        for i in range(3)[:: -1 if options["reverse"] else 1]:
            x, y = step(x, STEPS[i] * w)
            total += y * STEPS[i]
        return x + total

    return run


def looped(rng, f, g, staged):
    def run(x, w):
        if staged:
            return lax.fori_loop(0, trips(x), lambda i, y: f(y, w * (i + 1)), g(x, w))
        y = g(x, w)
        for i in range(int(trips(x))):
            y = f(y, w * (i + 1))
        return y

    return run


def branched(rng, f, g, staged):
    def run(x, w):
        branches = [lambda y: f(y, w), lambda y: g(w, y), lambda y: y * w]
        return lax.switch(trips(x), branches, x) if staged else branches[min(int(trips(x)), 2)](x)

    return run


def wrapped(rng, f, g, staged):
    policy = rng.choice([None, jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.everything_saveable])
    wrap = rng.choice([jax.jit, lambda h: jax.checkpoint(h, policy=policy), with_jvp_rule, with_vjp_rule])
    return lambda x, w: g((wrap if staged else lambda h: h)(lambda y: f(y, w))(x), w)


def with_jvp_rule(h):
    custom = jax.custom_jvp(h)
    custom.defjvp(lambda primals, tangents: jax.jvp(h, primals, tangents))
    return custom


def with_vjp_rule(h):
    custom = jax.custom_vjp(h)
    custom.defvjp(lambda y: (h(y), y), lambda y, ct: jax.vjp(h, y)[1](ct))
    return custom


def program(rng, depth, staged):
    if not depth:
        return rng.choice(LEAVES)
    parts = program(rng, depth - 1, staged), program(rng, rng.randrange(depth), staged)
    return rng.choice([scanned, looped, branched, wrapped, wrapped])(rng, *parts, staged)


# Each transformation maps (x, w) -> y to another such function, and has a reference that uses no transformation.
V, U = data(3, dtype="float64", seed=2), data(3, dtype="float64", seed=3)
SHIFTS = np.array([[0.0, 0.0, 0.0], [1.0, -2.0, 0.5]])


def difference(f, x, w, dx, dw, step=2e-5):
    return (f(x + step * dx, w + step * dw) - f(x - step * dx, w - step * dw)) / (2 * step)


def directional(f):
    return lambda x, w: difference(f, x, w, V, U)


TRANSFORMATIONS = {
    "jit": (jax.jit, lambda f: f),
    "checkpoint": (jax.checkpoint, lambda f: f),
    "jvp": (lambda f: lambda x, w: jax.jvp(f, (x, w), (V, U))[1], directional),
    "linearize": (lambda f: lambda x, w: jax.linearize(f, x, w)[1](V, U), directional),
    "vjp": (
        lambda f: lambda x, w: sum(jax.vjp(f, x, w)[1](V)),
        lambda f: lambda x, w: jnp.stack([difference(f, x, w, e, e) @ V for e in np.eye(3)]),
    ),
    "vmap": (
        lambda f: lambda x, w: jnp.sum(jax.vmap(f, (1, None))((x + SHIFTS).T, w) * (1 + SHIFTS), 0),
        lambda f: lambda x, w: sum(f(x + shift, w) * (1 + shift) for shift in SHIFTS),
    ),
}


def random_stack(rng):
    """Three transformations, one or two of them derivatives: third differences would be too rough."""
    while True:
        stack = rng.choices(list(TRANSFORMATIONS), k=3)
        if sum(name in ("jvp", "linearize", "vjp") for name in stack) in (1, 2):
            return stack


def pytest_generate_tests(metafunc):
    if metafunc.function.__name__ == "test_random_program":
        metafunc.parametrize("seed", range(200 if metafunc.config.getoption("--full-size") else 30))


def test_random_program(seed):
    staged, plain = (program(random.Random(seed), 2, flag) for flag in (True, False))
    for name in random_stack(random.Random(seed + 10**6)):
        staged, plain = TRANSFORMATIONS[name][0](staged), TRANSFORMATIONS[name][1](plain)
    x, w = (jnp.asarray(data(3, dtype="float64", seed=seed + i)) for i in (10, 1000))
    assert_close(staged(x, w), plain(x, w), 2e-4)
