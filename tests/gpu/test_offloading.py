"""Values in the host's memory, on the default device."""

import functools

import numpy as np
import pytest
from offloading_cases import CASES, DEVICE, HOST, MOVING, STAYING, W, X, layer, scanned

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.memory import Space

QUICK = "in and out", "used where it lies", "a slice", "nothing", "nested streams", "branches", "policy in a scan"


def memory(kind):
    return jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind=kind)


def assert_lies(x, kind, want):
    assert x.sharding.memory_kind == kind
    np.testing.assert_allclose(np.asarray(x, float), np.asarray(want, float), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_moving_values_changes_no_result(name, scale):
    if name not in scale(QUICK, CASES):
        pytest.skip("needs --full-size")
    function, args, kinds, result_kind = CASES[name]
    want, jitted = jax.jit(functools.partial(function, STAYING))(*args), jax.jit(functools.partial(function, MOVING))
    for _ in range(2):  # The second call is the C++ dispatcher's.
        assert_lies(jitted(*map(jax.device_put, args, map(memory, kinds))), result_kind, want)


@pytest.mark.parametrize("name", ["in and out", "used where it lies", "streamed results", "policy"])
def test_without_jit(name):
    function, args, kinds, result_kind = CASES[name]
    want = function(STAYING, *map(jnp.asarray, args))
    assert_lies(function(MOVING, *map(jax.device_put, args, map(memory, kinds))), result_kind, want)


@pytest.mark.parametrize("size", [4, 2**16])
def test_device_put_between_memories(size):
    x = jnp.arange(size, dtype="float32") * 2
    away = jax.device_put(x, Space.Host)
    assert_lies(away, HOST, x)
    assert_lies(jax.device_put(np.asarray(x), Space.Host), HOST, x)
    assert_lies(jax.device_put(away, Space.Any), HOST, x)
    assert_lies(jax.device_put(away, Space.Device), DEVICE, x)
    assert_lies(jax.device_put(away, memory(DEVICE)), DEVICE, x)


def test_one_function_takes_either_memory():
    double = jax.jit(lambda x: x * 2, out_shardings=memory(HOST))
    for kind in (HOST, DEVICE) * 2:
        assert_lies(double(jax.device_put(X, memory(kind))), HOST, X * 2)
    assert_lies(jax.jit(double)(X), HOST, X * 2)
    stated = jax.jit(lambda x: x + 1, in_shardings=memory(HOST))
    assert stated.lower(X).compile().input_shardings[0][0].memory_kind == HOST
    for x in (X, jnp.asarray(X), jax.device_put(X, memory(HOST))) * 2:
        assert_lies(stated(x), DEVICE, X + 1)


def test_an_optimizers_state_is_donated_on_the_host():
    @functools.partial(jax.jit, donate_argnums=(0, 1), out_shardings=(memory(DEVICE), memory(HOST)))
    def step(momentum, w):
        momentum = 0.5 * momentum + w
        return w - momentum, momentum

    momentum, w, (m_want, w_want) = jax.device_put(W, memory(HOST)), jnp.array(W), (W, W)
    for _ in range(3):
        (w, momentum), old = step(momentum, w), momentum
        w_want, m_want = step.__wrapped__(m_want, w_want)
        assert old.is_deleted()
    assert_lies(momentum, HOST, m_want)
    assert_lies(w, DEVICE, w_want)


def test_gradients_are_streamed_to_the_host():
    gradient = jax.grad(lambda w: scanned(layer, X, w).sum())
    assert_lies(jax.jit(gradient, out_shardings=memory(HOST))(jax.device_put(W, memory(HOST))), HOST, gradient(W))


def test_a_ref_stays_on_the_host():
    ref = jax.new_ref(jax.device_put(X, memory(HOST)))
    jax.jit(lambda ref: ref.__setitem__(..., ref[...] * 2))(ref)
    assert_lies(jax.freeze(ref), HOST, X * 2)


def test_an_export_takes_and_gives_device_memory():
    double = jax.jit(lambda x: MOVING.out(2 * x))
    assert_lies(jax.export.export(double)(away := jax.device_put(X, memory(HOST))).call(away), DEVICE, 2 * X)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_on_a_mesh(axis_type):
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("x",), (axis_type,))
    rows = jax.NamedSharding(mesh, jax.P("x"))
    away = jax.device_put(jax.device_put(X, rows), rows.with_memory_kind(HOST))
    assert_lies(away, HOST, X)
    assert_lies(jax.device_put(away, jax.NamedSharding(mesh, jax.P(None, "x"), memory_kind=HOST)), HOST, X)
    double = jax.jit(lambda x: jax.device_put(jax.device_put(x, rows) * 2, away.sharding))
    for _ in range(2):
        assert_lies(double(away), HOST, X * 2)
    block = jax.shard_map(MOVING.remat(layer), mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    want = jax.grad(lambda w: scanned(layer, X, w).sum())(W)
    with jax.set_mesh(mesh):
        assert_lies(jax.jit(jax.grad(lambda w, x: scanned(block, x, w).sum()))(W, away), DEVICE, want)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="A CPU has one memory.")
def test_device_memory_is_saved():
    device, shapes = jax.devices()[0], [jax.ShapeDtypeStruct(s, "float32") for s in ((16, 256, 256), (4096, 256))]
    offloaded, saved = (
        jax.jit(jax.grad(lambda w, x, f=f: scanned(f, x, w).sum())).lower(*shapes).compile().memory_analysis()
        for f in (MOVING.remat(layer), MOVING.remat(layer, jax.checkpoint_policies.save_only_these_names("h")))
    )
    assert offloaded.host_temp_size_in_bytes >= 2**26
    assert offloaded.temp_size_in_bytes < saved.temp_size_in_bytes - 2**25
    before = device.memory_stats()["bytes_in_use"]
    away = jax.jit(lambda x: x + jnp.arange(2**25), out_shardings=memory(HOST))(1).block_until_ready()
    assert device.memory_stats()["bytes_in_use"] < before + away.nbytes / 2
    assert np.asarray(away)[-1] == 2**25
