"""Loops, stencils and sums along edges keep their results under the CPU's rules, and lose their copies."""

import functools
import re

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._base import config
from mini_jax._passes.cpu import recurrences


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def compiled_like_plain(fun, *args, tolerance=1e-5):
    """Returns the compiled function, having compared it with the one that no optional pass has touched."""
    with config.enable_checks(True):
        compiled = jax.jit(lambda *xs: fun(*xs)).lower(*args).compile()
    with config.optional_passes(False):
        plain = jax.jit(lambda *xs: fun(*xs))(*args)
    for got, want in zip(jax.tree.leaves(compiled(*args)), jax.tree.leaves(plain), strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        np.testing.assert_allclose(got, want, 0, tolerance * np.abs(want[np.isfinite(want)]).max(initial=0))
    return compiled


def gradient(fun, argnums=0):
    return jax.grad(lambda *xs: sum((y.astype("float32") ** 2).sum() for y in jax.tree.leaves(fun(*xs))), argnums)


def passes_in_loops(compiled, shape):
    """Returns the operations inside loops that copy or compute a whole array of this shape."""
    text = re.sub(r"\n%(fused|wrapped)\S* .*?\n}", "", compiled.as_text().split("\nENTRY")[0], flags=re.DOTALL)
    found = re.findall(rf"%(\S+) = \w+\[{','.join(map(str, shape))}\]\S* (?:copy|fusion)\(", text)
    return [name for name in found if "dynamic-update-slice" not in name and "scatter" not in name]


def each_row(step):
    return lambda rows: lax.fori_loop(1, 40, step, rows)


def ring(rows):
    def step(state, x):
        rows, i = state
        return (rows.at[i].set(x + rows[(i + 7) % 50] / 2), (i + 1) % 50), rows[i] * x

    return lax.scan(step, (rows, 0), normal(60, 8))[1]


def counted(rows, count):
    step = lambda state: (state[0] + 1, state[1].at[state[0]].set(state[1][state[0] - 1] / 2))  # noqa: E731
    return lax.while_loop(lambda state: state[0] < count, step, (1, rows))[1]


def read_beside_branch(rows):
    def step(i, state):
        return lax.cond(i % 2 == 0, lambda x: x.at[i].set(1), lambda x: x, state[0]), state[1] + state[0][i]

    return lax.fori_loop(0, 40, step, (rows, rows[0]))


gradient_of_counted = jax.jit(jax.grad(lambda rows, count: counted(rows, count).sum()))
chain = each_row(lambda i, rows: rows.at[i].set(jnp.sin(rows[i - 1])))
BUFFERS = {
    "gradient of a chain": gradient(chain),
    "gradient in bfloat16": gradient(lambda rows: chain(jnp.tile(rows, (12, 1)).astype("bfloat16"))),
    "ring": ring,
    "gradient of a ring": gradient(ring),
    "swap": each_row(lambda i, rows: rows.at[i].set(rows[i * 7 % 50]).at[i * 7 % 50].set(rows[i])),
    "read beside a branch": read_beside_branch,
    "mapped while loop": lambda rows: jax.vmap(counted, (1, 0), 1)(rows[:, :, None], jnp.arange(8) * 5),
}


def test_buffers_are_not_copied(scale):
    for name in scale(["gradient of a chain", "ring", "mapped while loop"], BUFFERS):
        compiled = compiled_like_plain(BUFFERS[name], normal(50, 8))
        assert not any(passes_in_loops(compiled, shape) for shape in [(50, 8), (600, 8), (8, 50, 1)]), name


@pytest.mark.parametrize("count", [1, 33, 70])
def test_gradient_of_a_while_loop_that_fills_a_buffer(count):
    want = np.zeros((512, 8))
    want[0], want[count:] = (0.5 ** np.arange(count)).sum(), 1
    np.testing.assert_allclose(gradient_of_counted(normal(512, 8), count), want, 1e-6)


def random_step(rng):
    """Returns a step that reads and writes two buffers, in old and new versions, at positions that may be outside."""
    plan = [(rng.integers(9), *rng.integers(0, 100, 4)) for _ in range(rng.integers(3, 9))]

    def step(state, t):
        versions, values = [[state[0]], [state[1]]], [state[2]]
        for kind, a, b, c, d in plan:
            own, i, value = versions[a % 2], (t * b + c) % 53 - 2, values[d % len(values)]
            if kind < 3:
                x = own[-1 - (b % 3 == 0) * (len(own) > 1)]
                values.append(jnp.tanh(value + [x[i], x[jnp.stack([i, t])].sum(0), x[c % 50]][kind]))
            elif kind < 7:
                at = own[-1].at[i if kind < 5 else jnp.stack([i, t, t])]
                new = at.add(value) if kind % 2 else at.set(value)
                own.append(jnp.where(t % 3 > 0, new, own[-1]) if c % 3 == 0 else new)
            elif kind == 7:
                own.append(lax.cond(t % 2 == 0, lambda x, i, v: x.at[i].set(v), lambda x, i, v: x, own[-1], i, value))
            else:
                own.append(lax.fori_loop(0, 2, lambda j, x, i=i, v=value: x.at[i + j].set(x[i] * v), own[-1]))
        return (versions[0][-1], versions[1][-1], values[-1]), values[len(values) // 2]

    return step


def test_random_loops_over_buffers(scale):
    for seed in range(scale(1, 40)):
        step, state = random_step(np.random.default_rng(seed)), (normal(50, 8), normal(50, 8, seed=1), normal(8))
        loop = lambda state: lax.scan(step, state, jnp.arange(9), unroll=1 + (seed % 3 == 2))  # noqa: B023, E731
        compiled_like_plain(gradient(loop) if seed % 2 else loop, state)


def test_effects_keep_their_order_when_writes_are_delayed():
    seen = []

    def step(i, rows):
        new = rows.at[i].set(-rows[i - 1])
        jax.debug.callback(seen.append, new[i, 0], ordered=True)
        jax.debug.callback(seen.append, rows[i, 0], ordered=True)
        return new

    jax.jit(lambda rows: lax.fori_loop(1, 3, step, rows))(np.arange(1.0, 401).reshape(50, 8))
    jax.effects_barrier()
    assert seen == [-1, 9, 1, 17]


def gated(weights, xs, reverse=False):
    (a, b, c), bias = weights

    def step(h, x):
        gate, new = jnp.split(x @ a + h @ b + bias, 2, -1)
        h = h + jax.nn.sigmoid(gate) * (jnp.tanh(new) - h)
        return h, h @ c + bias[:16]

    return lax.scan(step, xs[0], xs, reverse=reverse)


WEIGHTS = (normal(16, 32) / 4, normal(16, 32, seed=1) / 4, normal(16, 16) / 4), normal(32)


def test_only_the_recurrent_products_stay_in_a_scan(monkeypatch, scale):
    for rows, room in [((2,), 12000), *scale([], [((), 1 << 24), ((2,), 1 << 24)])]:
        monkeypatch.setattr(recurrences, "_MOST_BYTES", room)
        fun, xs = gradient(functools.partial(gated, reverse=bool(rows)), (0, 1)), normal(96, *rows, 16)
        compiled_like_plain(fun, WEIGHTS, xs)
        products = re.findall(r"dot_general.*: \((.*)\) ->", jax.jit(fun).lower(WEIGHTS, xs).as_text())
        assert len([types for types in products if re.match(r"tensor<(2x)?\d+xf32>", types)]) == 2


def test_a_scan_stacks_no_residual_that_is_cheap_to_compute():
    def step(h, x):
        y = jnp.tanh(h * x)
        return y * (1 - y) * (2 + y), y

    xs = normal(10, 3) / 2
    total = lambda xs: lax.scan(step, xs[0], xs)[1].sum()  # noqa: E731
    forward = next(eqn for eqn in jax.make_jaxpr(jax.grad(total))(xs).eqns if eqn.primitive.name == "scan")
    assert len(forward.outvars) == 3  # The carry, and the stacks of y and h.
    with jax.disable_jit():
        want = jax.grad(total)(xs)
    np.testing.assert_allclose(jax.grad(total)(xs), want, 1e-5)


def random_shift(rng, xp, x):
    axis, by, kind = rng.integers(x.ndim), int(rng.choice([-2, -1, 1, 2])), rng.integers(7)
    if kind < 2:
        return xp.roll(x, by, axis) if kind else xp.roll(x, (by, 1), (0, -1))
    if kind == 2:
        edge = xp.take(x, np.arange(1), axis)
        return xp.concatenate([edge * 2, x[(slice(None),) * axis + (slice(1, -1),)], -edge], axis)
    padded = xp.pad(x, abs(by), ["constant", "edge", "wrap", "reflect"][kind - 3])
    starts = rng.integers(0, 2 * abs(by) + 1, x.ndim)
    return padded[tuple(slice(start, start + size) for start, size in zip(starts, x.shape))]


def test_random_stencils_only_move_values(scale):
    for seed in range(scale(2, 40)):

        def stencil(xp, x):
            rng = np.random.default_rng(seed)  # noqa: B023
            for _ in range(2):
                x = random_shift(rng, xp, x) - random_shift(rng, xp, x) + random_shift(rng, xp, x)
            return x

        x = normal(*[(130, 128), (16, 32, 33), (17000,)][seed % 3])
        x.flat[[0, 127, 5000, -1]] = np.inf, np.nan, -np.inf, np.inf
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(jax.jit(lambda x: stencil(jnp, x))(x), stencil(np, x))


def test_two_carries_of_a_wave_take_turns():
    def step(_, state):
        now, before = state
        return sum(jnp.roll(now, by, axis) for by in (-1, 1) for axis in (0, 1)) / 2 - before, now

    compiled = compiled_like_plain(lambda x: lax.fori_loop(0, 6, step, (x, x / 2)), normal(128, 128))
    assert len(passes_in_loops(compiled, (128, 128))) == 2


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_sums_along_edges_with_weights_hubs_and_indices_outside(mode):
    rng, count = np.random.default_rng(0), 10_000
    x, weights = 100 + normal(20, 2, 24), 1 + normal(count, 2) / 10
    senders, receivers = rng.integers(0, 20, count), np.where(rng.random(count) < 0.9, 3, rng.integers(0, 23, count))
    if mode == "drop":
        weights[receivers >= 20] = np.nan
    want = np.concatenate([x, np.zeros((1, 2, 24))])
    np.add.at(want, np.minimum(receivers, 20 - (mode == "clip")), x[senders] * weights[..., None])
    args = x, weights, senders, receivers
    compiled = jax.jit(lambda x, w, s, r: x.at[r].add(x[s] * w[..., None], mode=mode)).lower(*args).compile()
    np.testing.assert_allclose(compiled(*args), want[:20], 1e-5)
    assert compiled.memory_analysis().temp_size_in_bytes < count * x[0].nbytes / 4
