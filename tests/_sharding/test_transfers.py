"""What `device_put` does with the memory that it is given."""

import itertools
import pickle

import numpy as np
import pytest
from support import data

import mini_jax as jax
from mini_jax import NamedSharding, P
from mini_jax._staged.jit import fast_path
from mini_jax.sharding import Mesh

X = data(256, 128)
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


def pointers(x):
    return {shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards}


@pytest.fixture
def places(mesh):
    first, second = jax.devices()[:2]
    turned = Mesh(np.array(jax.devices()[::-1]), "i")
    on_meshes = [(mesh, P("x")), (mesh, P("x", None)), (mesh, P("y", "x")), (turned, P("i")), (Mesh([first], "i"), P())]
    return [first, second, *[NamedSharding(*pair) for pair in on_meshes]]


def test_may_alias_and_donate(places):
    for source in places[::2]:
        for target in [None, *places]:
            x = jax.device_put(X, source)
            copied = jax.device_put(x, target, may_alias=False, src=source)
            assert pointers(copied).isdisjoint(before := pointers(x))
            kept, (taken, again) = jax.device_put((copied, (x, x)), target, donate=(False, True))
            assert x.is_deleted() and not copied.is_deleted()
            assert all(np.array_equal(y, X) for y in (kept, taken, again))
            assert target not in (None, source) or pointers(taken) == before


def test_donation_spares_a_functions_constant():
    x = jax.device_put(X)
    (constant := jax.jit(lambda: x * 1))()
    jax.jit(lambda y: y + 1, donate_argnums=0)(jax.device_put(x, donate=True))
    assert np.array_equal(constant(), X)


def test_devices_and_shardings_survive_pickling(places):
    stand_in = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.device_put(X, places[2]).format)
    given = [*places, places[2].with_memory_kind("pinned_host"), stand_in]
    assert set(pickle.loads(pickle.dumps(given))) == set(given)


def test_mistakes(places):
    with pytest.raises(ValueError, match="src is"):
        jax.device_put(jax.device_put(X, places[0]), src=places[1])
    with pytest.raises(ValueError, match="contradict"):
        jax.device_put(X, donate=True, may_alias=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4", "bool", "key"])
def test_every_way_between_shardings(dtype, mesh):
    specs = P(), P("x"), P("y", "x"), P(None, ("x", "y")), P(("y", "x"))
    keys, numbers = jax.random.split(jax.random.key(0), (4, 8)), np.arange(32).reshape(4, 8) % 7
    x = keys if dtype == "key" else jax.numpy.asarray(numbers, dtype)
    want = np.asarray(x._stored())
    for source, target in itertools.permutations([NamedSharding(mesh, spec) for spec in specs], 2):
        y = jax.device_put(jax.device_put(x, source).block_until_ready(), target)
        assert y.sharding == target
        assert all(np.array_equal(shard.data._stored(), want[shard.index]) for shard in y.addressable_shards)


def test_a_resharded_array_is_its_own(mesh):
    x = jax.device_put(X, NamedSharding(mesh, P("x", "y")))
    y = jax.device_put(x, NamedSharding(mesh, P(None, "x")))
    assert np.array_equal(jax.jit(lambda y: y + 1, donate_argnums=0)(y), X + 1)
    assert y.is_deleted() and np.array_equal(x, X)


def test_unplaced_arrays_on_a_mesh_take_the_fast_path(mesh, monkeypatch):
    with jax.set_mesh(mesh):
        add, ones = jax.jit(lambda x, y: x + y), jax.numpy.ones(128)
        add(X, ones), add(X, ones)
        monkeypatch.setattr(fast_path, "run", None)
        assert np.array_equal(add(X, ones), X + 1)
        monkeypatch.undo()
        bump = jax.jit(lambda x: x + 1, donate_argnums=0)
        for _ in range(12):  # The devices may share one copy, depending on its alignment.
            assert all((shard.data == 1).all() for shard in bump(np.zeros(1024)).addressable_shards)


def test_types_name_the_memory(mesh):
    def spaces(*values):
        return [jax.typeof(value).memory_space for value in values]

    @jax.jit
    def double(x):
        sent = jax.device_put(2 * x, HOST)
        assert spaces(x, 2 * x, sent, jax.device_put(x, DEVICE)) == [HOST, DEVICE, HOST, DEVICE]
        return sent

    for target in (HOST, NamedSharding(mesh, P("x"), memory_kind="pinned_host")):
        x = jax.device_put(X, target)
        assert spaces(x, x + 1, x[0], double(x), x.addressable_data(0)) == [HOST, DEVICE, DEVICE, HOST, HOST]
        assert str(jax.typeof(x)) == "float32<host>[256,128]" and np.array_equal(double(x), 2 * X)
        gradient = jax.grad(lambda x: jax.lax.scan(lambda total, row: (total + row.sum(), row), 0.0, double(x))[0])
        assert (jax.jit(gradient)(x) == 2).all() and (gradient(x) == 2).all()
        double.lower(jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=x.sharding))
