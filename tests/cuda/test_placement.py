"""Layouts, marks and custom partitioning, compiled for H100s. Nothing runs."""

import pytest

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P, lax
from mini_jax.experimental import topologies
from mini_jax.experimental.compute_on import compute_on
from mini_jax.experimental.custom_partitioning import custom_partitioning
from mini_jax.experimental.layout import Format, Layout
from mini_jax.experimental.serialize_executable import deserialize_and_load, serialize


@pytest.fixture
def x(h100s):
    mesh = topologies.make_mesh(h100s, (4, 2), ("x", "y"))
    return jax.ShapeDtypeStruct((8, 16), "float32", sharding=NamedSharding(mesh, P("x", "y")))


def test_a_chosen_layout_is_stored_for_such_devices_only(x):
    compiled = jax.jit(jnp.transpose, out_shardings=Format(Layout.AUTO)).lower(x).compile()
    assert compiled.output_formats.layout.major_to_minor == (1, 0)
    with pytest.raises(ValueError, match="was compiled for"):
        deserialize_and_load(*serialize(compiled), backend="cpu")


def test_the_plugin_asks_python_to_partition(x):
    def partition(mesh, arguments, result):
        return mesh, lambda block: lax.pmax(block.max(1), "y"), result.sharding, (arguments[0].sharding,)

    largest = custom_partitioning(lambda x: x.max(1))
    largest.def_partition(partition, sharding_rule="i j -> i")
    text = jax.jit(largest).lower(x).compile().as_text()
    assert "all-reduce" in text and "all-gather" not in text


def test_the_host_updates_its_own_state(x):
    def update(state, gradient):
        with compute_on("device_host"):
            return 0.9 * state + gradient

    away = x.update(sharding=x.sharding.with_memory_kind("pinned_host"))
    lowered = jax.jit(update, out_shardings=away.sharding).lower(away, x)
    assert '_xla_buffer_placement = "device"' not in lowered.as_text()
    assert 'async_execution_thread="host"' in lowered.compile().as_text()
