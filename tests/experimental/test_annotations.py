"""`set_xla_metadata` and `compute_on`."""

import re

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.experimental.compute_on import compute_on, compute_on2
from mini_jax.experimental.xla_metadata import set_xla_metadata, xla_metadata_call

X = data(4, 2)


def marks(fun, *args):
    """Returns the frontend attributes of each kind of operation that has any."""
    text = jax.jit(fun).lower(*args).as_text()
    return dict(re.findall(r'"\w+\.(\w+)"\(.*frontend_attributes = \{(.*?)\}', text))


def nested(x):
    with set_xla_metadata(part="outer", fast=True):
        y = jnp.sin(x)
        with set_xla_metadata(part='"inner"'):
            y = jax.jit(jnp.exp)(y)
    return jnp.tanh(y)


def test_blocks_nest_and_derivatives_inherit():
    outer, inner = 'fast = "true", part = "outer"', r'fast = "true", part = "\22inner\22"'
    assert marks(nested, X) == marks(jax.vmap(nested), X) == {"sine": outer, "exponential": inner}
    assert marks(jax.grad(nested), 1.0)["cosine"] == outer
    y = np.exp(np.sin(X))
    assert_close([nested(X), jax.jit(nested)(X)], [np.tanh(y)] * 2)
    assert_close(jax.jit(jax.grad(lambda x: nested(x).sum()))(X), np.cos(X) * y / np.cosh(y) ** 2)


def test_a_block_around_a_jitted_function_compiles_it_anew():
    jitted = jax.jit(lambda x: jnp.sin(x))
    jitted(X)
    with set_xla_metadata(step=1):
        assert marks(jitted, X) == {"sine": 'step = "1"'}
        jitted(X)
    assert 'step = "2"' in set_xla_metadata(step=2)(jitted).trace(X).lower().as_text()
    assert jitted._cache_size() == 2 and marks(jitted, X) == {}


def test_values_and_calls():
    assert marks(lambda x: jnp.cos(set_xla_metadata(jnp.sin(x), a=1)), X) == {"sine": 'a = "1"'}
    assert marks(xla_metadata_call(a=1)(jnp.sin), X) == {"call": 'a = "1"'}
    assert marks(compute_on("gpu_stream:2")(jnp.sin), X) == {
        "call": '_xla_stream_annotation = "2", inlineable = "false"'
    }
    assert set_xla_metadata(2.0, a=1) == 2


def test_loops_refs_and_collectives_on_the_host(mesh):
    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P())
    def total(x):
        ref = jax.new_ref(x[0] * 0)
        with compute_on("device_host"):
            lax.fori_loop(0, 2, lambda i, _: ref.set(ref[...] + jnp.maximum(x[i], 0)), None)
            return lax.psum(ref[...], "x")

    assert marks(total, X)["dynamic_slice"] == '_xla_compute_type = "host"'
    assert_close(jax.jit(total)(X), np.maximum(X, 0).sum(0))


def test_a_call_puts_its_results_in_a_memory():
    sine = compute_on2(jnp.sin, compute_type="device_host", out_memory_spaces=jax.memory.Space.Host)
    assert marks(sine, X) == {"call": '_xla_compute_type = "host"'}
    assert jax.jit(sine)(X).sharding.memory_kind == "pinned_host"
    assert_close(jax.jit(jax.grad(sine))(1.0), np.float32(np.cos(1)))
    with pytest.raises(ValueError, match="device_host"):
        compute_on("host")
