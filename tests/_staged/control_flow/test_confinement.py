"""Under `vmap`, a branch's loops and callbacks run only for the lanes that take it, and its collectives see all."""

import faulthandler

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax
from mini_jax.experimental import checkify


@pytest.fixture(autouse=True)
def no_hang():
    faulthandler.dump_traceback_later(120, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def grow(x):
    """It never ends unless `x` is positive."""
    return lax.while_loop(lambda v: v < 100, lambda v: 2 * v, x)


def with_vjp(x):
    f = jax.custom_vjp(grow)
    f.defvjp(lambda x: (grow(x), x), lambda x, g: (g * grow(x) / x,))
    return f(x)


def with_jvp(x):
    f = jax.custom_jvp(grow)
    f.defjvp(lambda xs, ts: (f(*xs), ts[0] * (grow(xs[0]) / xs[0])))
    return f(x)


def with_vmap_rule(x):
    f = jax.custom_batching.custom_vmap(grow)
    f.def_vmap(lambda size, batched, xs: (jax.vmap(grow)(xs), True))
    return f(x)


def solved(x):
    return lax.custom_linear_solve(lambda y: y, x, lambda _, b: b * (grow(x) / x), symmetric=True)


LOOPS = {
    "plain": grow,
    "jit": jax.jit(grow),
    "checkpoint": jax.checkpoint(grow),
    "scan": lambda x: lax.fori_loop(0, 2, lambda i, v: grow(v), x),
    "cond": lambda x: lax.cond(x < 50, grow, grow, x),
    "vmap": lambda x: jax.vmap(grow)(jnp.stack([x, x]))[0],
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
    "custom_vmap": with_vmap_rule,
    "linear solve": solved,
}
X, GROWN, SLOPES = np.float32([3, 0, -1, 5]), np.float32([192, 0, -1, 160]), np.float32([64, 1, 1, 32])


def guarded(loop):
    return lambda x: lax.cond(x > 0, loop, lambda x: x, x)


@pytest.mark.parametrize("name", LOOPS)
def test_loop_is_skipped(name):
    f = jax.vmap(guarded(LOOPS[name]))
    np.testing.assert_allclose(f(X), GROWN)
    np.testing.assert_allclose(f(-abs(X)), -abs(X))
    np.testing.assert_allclose(jax.grad(lambda x: f(x).sum())(X), SLOPES)
    np.testing.assert_allclose(jax.grad(lambda x: f(x).sum())(-abs(X)), 1)
    np.testing.assert_allclose(jax.vmap(jax.grad(guarded(LOOPS[name])))(X), SLOPES)


def test_loop_over_a_value_that_lanes_share():
    def f(flag, x):
        return lax.switch(flag, [lambda: x, lambda: grow(x)])

    flags = np.int32([[1, 0], [0, 0], [0, 0], [0, 1]])
    expected = np.where(flags, GROWN[:, None], X[:, None])
    np.testing.assert_array_equal(jax.vmap(jax.vmap(f, (0, None)))(flags, X), expected)
    np.testing.assert_array_equal(jax.vmap(jax.vmap(f), (1, None), 1)(flags, X), expected)


def test_inner_loop_of_a_lane_that_has_ended():
    def f(x):
        return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 2, c[1] + grow(c[0])), (x, 0 * x))[1]

    np.testing.assert_array_equal(jax.vmap(f)(X), [192 + 128, 0, 0, 160 + 192 + 128])
    np.testing.assert_array_equal(jax.grad(lambda x: jax.vmap(f)(x).sum())(X), [64 + 128, 0, 0, 32 + 64 + 128])


def test_private_work_beside_a_collective():
    seen = []

    def branch(x):
        jax.debug.callback(seen.append, x)
        checkify.debug_check(x > 0, "The lane sits out.")
        return (grow(x) + jnp.sqrt(x)) * lax.psum(x, "i")

    f = jax.vmap(guarded(branch), axis_name="i")
    taken, roots = X > 0, np.sqrt(abs(X))
    error, value = checkify.checkify(f)(X)
    jax.effects_barrier()
    assert error.get() is None and sorted(map(float, seen)) == [3, 5]
    np.testing.assert_allclose(value, np.where(taken, (GROWN + roots) * X.sum(), X), rtol=1e-6)
    expected = np.where(taken, (SLOPES + 0.5 / np.maximum(roots, 1)) * X.sum(), 1) + (GROWN + roots)[taken].sum()
    np.testing.assert_allclose(jax.grad(lambda x: f(x).sum())(X), expected, rtol=1e-6)
    np.testing.assert_allclose(jax.vmap(jax.grad(guarded(branch)), axis_name="i")(X), expected, rtol=1e-6)


def test_collective_over_devices_in_a_batched_branch():
    def branch(x):
        jax.debug.callback(lambda x: None, x)
        return x * lax.psum(x, "d")

    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    f = jax.shard_map(jax.vmap(guarded(branch)), mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    value, gradient = jax.value_and_grad(lambda x: f(x).sum())(X)
    assert value == 3 * 2 + 0 - 1 + 5 * 5
    np.testing.assert_array_equal(gradient, [5, 1 + 5, 1 + 3, 10])
