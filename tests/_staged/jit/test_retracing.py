"""Which calls run a function again, and so see a value that has been rebound; and that this compiles nothing new."""

import gc
import itertools
import logging
import weakref

import numpy as np
import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax

X = np.ones(4, np.float32)


def on_mesh(f):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=P(), out_specs=P())(X)


def same(x):
    return x


RUN_AGAIN = {
    "map": lambda f: lax.map(f, np.stack([X, X]))[0],
    "map in batches": lambda f: lax.map(f, np.stack([X] * 4), batch_size=2)[0],
    "shard_map": on_mesh,
    "platform_dependent": lambda f: lax.platform_dependent(X, default=f, tpu=same),
    "composite": lambda f: lax.composite(f, "my.product")(X),
    "switch of one": lambda f: lax.switch(0, [f], X),
}
TRACED_ONCE = {
    "jit": lambda f: jax.jit(f)(X),
    "checkpoint": lambda f: jax.checkpoint(f)(X),
    "cond": lambda f: lax.cond(True, f, same, X),
    "switch": lambda f: lax.switch(0, [f, same], X),
    "while_loop": lambda f: lax.while_loop(lambda x: x[0] == 1, f, X),
    "closure_convert": lambda f: jax.closure_convert(f, X)[0](X),
}
USES = RUN_AGAIN | TRACED_ONCE


@pytest.mark.parametrize(("first", "second"), [*itertools.permutations(USES, 2), *zip(RUN_AGAIN, RUN_AGAIN)])
def test_rebound_value_is_seen(first, second):
    def f(x):
        return x * weights

    weights = 2 * X
    np.testing.assert_array_equal(USES[first](f), weights)
    weights = 3 * X
    np.testing.assert_array_equal(USES[second](f), weights)


@pytest.mark.parametrize("name", TRACED_ONCE)
def test_trace_is_reused(name):
    calls = []

    def f(x):
        return calls.append(x.shape) or 2 * x

    TRACED_ONCE[name](f), TRACED_ONCE[name](f)
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["map", "map in batches", "shard_map", "platform_dependent"])
def test_new_weights_are_not_compiled_again(name, caplog):
    def f(x):
        return jax.nn.relu(x * weights)

    weights = 2 * X
    RUN_AGAIN[name](f)
    with jax.log_compiles(True), caplog.at_level(logging.WARNING, "mini_jax"):
        weights = 3 * X
        np.testing.assert_array_equal(RUN_AGAIN[name](f), weights)
    assert not caplog.records


def test_rebound_rule_is_seen():
    def f(x):
        scaled = jax.custom_jvp(same)
        scaled.defjvp(lambda primals, tangents, slope=slope: (primals[0], slope * tangents[0]))
        return scaled(x)

    for slope in (2.0, 3.0):
        lax.map(f, X)
        np.testing.assert_array_equal(jax.grad(lambda x: lax.map(f, x).sum())(X), slope * X)


@pytest.mark.parametrize("name", RUN_AGAIN)
def test_function_is_not_kept_alive(name):
    def f(x):
        return jnp.sin(x)

    RUN_AGAIN[name](f)
    reference = weakref.ref(f)
    del f
    gc.collect()
    assert reference() is None
