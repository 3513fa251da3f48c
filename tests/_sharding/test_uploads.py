"""Data reaches a mesh without lying whole on one device, and without waiting on the host."""

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P
from mini_jax._backend import spreading
from mini_jax._staged.jit import fast_path
from mini_jax._xla import buffers

ROUTES = {
    "device_put": jax.device_put,
    "process_local": lambda x, sharding: jax.make_array_from_process_local_data(sharding, x),
    "callback": lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
    "in_shardings": lambda x, sharding: jax.jit(lambda y: y, in_shardings=sharding)(x),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float8_e4m3fn"])
def test_each_block_goes_straight_to_its_device(route, dtype, mesh, monkeypatch, tmp_path):
    x = np.memmap(tmp_path / "x", getattr(jnp, dtype).dtype, "w+", shape=(512, 256))
    x[:], sharding, put, sent = data(512, 256), NamedSharding(mesh, P("x", "y")), buffers.put, []
    with monkeypatch.context() as patch:
        patch.setattr(fast_path, "LARGE_UPLOAD", 2**16)
        patch.setattr(buffers, "put", lambda *args: sent.append((args[0].shape, args[3])) or put(*args))
        patch.setattr(buffers, "read", pytest.fail)
        result = ROUTES[route](x, sharding)
    assert sent == [((256, 128), device) for device in mesh.devices.flat]
    assert result.sharding.is_equivalent_to(sharding, 2)
    assert_close(result, np.asarray(x))


def test_large_and_small_numpy_arguments_take_turns(mesh, monkeypatch):
    monkeypatch.setattr(fast_path, "LARGE_UPLOAD", 64)
    double = jax.jit(lambda x: 2 * x, in_shardings=NamedSharding(mesh, P("x")))
    for seed, size in enumerate([4, 64, 4, 64, 64]):
        assert_close(double(x := data(size, seed=seed)), 2 * x)


@pytest.mark.parametrize("spec", [P(), P("x"), P("y", "x")])
@pytest.mark.parametrize("make", [lambda x: x, lambda x: jax.vmap(jax.vmap(jax.random.key))(x.astype(int))])
def test_an_accelerators_array_is_spread_without_being_read(spec, make, mesh, monkeypatch):
    x, sharding = make(jnp.arange(24.0).reshape(4, 6)), NamedSharding(mesh, spec)
    x, passed_on = jax.jit(lambda y: y.T)(x), jax.jit(lambda y: y, in_shardings=sharding)
    with monkeypatch.context() as patch:
        patch.setattr(spreading, "_VIEWED", ())
        patch.setattr(buffers, "read", pytest.fail)
        results = [jax.device_put(x, sharding), passed_on(x), passed_on(x)]  # The last call is the C++ dispatcher's.
    for result in results:
        assert result.sharding.is_equivalent_to(sharding, 2)
        np.testing.assert_array_equal(result._stored(), x._stored())
