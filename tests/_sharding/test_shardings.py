"""Describing meshes and shardings, and laying arrays out by them."""

import itertools
import pickle

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P
from mini_jax._core import array
from mini_jax.experimental import mesh_utils
from mini_jax.sharding import AbstractMesh, AxisType, Mesh, SingleDeviceSharding

X = np.arange(32, dtype=np.float32).reshape(8, 4)
# The block of the device at row i and column j of the mesh.
BLOCKS = {
    P(): lambda i, j: X,
    P("x"): lambda i, j: X[4 * i : 4 * i + 4],
    P(None, "y"): lambda i, j: X[:, 2 * j : 2 * j + 2],
    P("y", "x"): lambda i, j: X[4 * j : 4 * j + 4, 2 * i : 2 * i + 2],
    P(("x", "y")): lambda i, j: X[4 * i + 2 * j :][:2],
    P(("y", "x")): lambda i, j: X[4 * j + 2 * i :][:2],
}


def assert_lies(x, mesh, spec):
    held = {shard.device: shard for shard in x.addressable_shards}
    for i, j in np.ndindex(2, 2):
        shard = held[mesh.devices[i, j]]
        assert_close(shard.data, BLOCKS[spec](i, j))
        assert_close(shard.data, X[shard.index])
    assert x.sharding == NamedSharding(mesh, spec) and x.committed
    assert_close(jax.device_get(x), X)


@pytest.mark.parametrize("spec", BLOCKS, ids=str)
def test_each_way_to_make_an_array_gives_each_device_its_block(spec):
    mesh = Mesh(np.array(jax.devices())[[[2, 0], [3, 1]]], ("x", "y"))
    sharding = NamedSharding(mesh, spec)
    parts = [jax.device_put(X[index], device) for device, index in sharding.devices_indices_map(X.shape).items()]
    for x in (
        jax.device_put(X, sharding),
        jax.device_put(jnp.asarray(X), sharding),
        jax.make_array_from_callback(X.shape, sharding, X.__getitem__),
        jax.make_array_from_single_device_arrays(X.shape, sharding, parts[::-1]),
        jax.make_array_from_process_local_data(sharding, X),
    ):
        assert_lies(x, mesh, spec)
    assert sharding.shard_shape(X.shape) == BLOCKS[spec](0, 0).shape


def test_resharding_within_a_mesh_never_reads_the_array(mesh, monkeypatch):
    for source, target in itertools.pairwise(BLOCKS):
        x = jax.device_put(X, NamedSharding(mesh, source))
        with monkeypatch.context() as patch:
            patch.setattr(array.buffers, "read", None)
            moved = jax.device_put(x, NamedSharding(mesh, target))
        assert_lies(moved, mesh, target)


def test_moving_between_meshes_and_to_one_device(mesh):
    x, backwards = jax.device_put(X, NamedSharding(mesh, P("x", "y"))), Mesh(mesh.devices[::-1], ("x", "y"))
    assert_lies(jax.device_put(x, NamedSharding(backwards, P("x"))), backwards, P("x"))
    alone = jax.device_put(x, jax.devices()[3])
    assert alone.sharding == SingleDeviceSharding(jax.devices()[3])
    assert_close(alone, X)


def test_eager_operations_keep_an_array_sharded(mesh):
    x = jax.device_put(X, sharding := NamedSharding(mesh, P("x", "y")))
    assert (jnp.sin(x) + X).sharding == jnp.zeros_like(x).sharding == sharding
    assert x.T.sharding.spec == P("y", "x") and x.sum(1).sharding.spec == P("x")
    assert_close(x.sum(1), X.sum(1))


def test_keys_and_other_memories(mesh):
    keys = jax.random.split(jax.random.key(0), 4)
    spread = jax.device_put(keys, NamedSharding(mesh, P(("x", "y"))))
    assert_close(jax.vmap(jax.random.bits)(spread), jax.vmap(jax.random.bits)(keys))
    pinned = jax.device_put(X, NamedSharding(mesh, P("x"), memory_kind="pinned_host"))
    assert pinned.sharding.memory_kind == "pinned_host"
    assert_close(jax.jit(lambda x: x + 1)(pinned), X + 1)


def test_equivalence_looks_at_blocks_and_not_at_names(mesh):
    row = NamedSharding(Mesh(jax.devices(), "all"), P("all"))
    assert row.is_equivalent_to(NamedSharding(mesh, P(("x", "y"), None)), 2)
    assert not row.is_equivalent_to(NamedSharding(mesh, P(("y", "x"))), 2)


def test_meshes():
    mesh = jax.make_mesh((1, 4), ("a", "b"))
    assert mesh.shape == {"a": 1, "b": 4} and mesh.axis_types == (AxisType.Explicit,) * 2
    assert mesh == Mesh(mesh_utils.create_device_mesh((1, 4)), ("a", "b"), mesh.axis_types)
    assert pickle.loads(pickle.dumps(abstract := AbstractMesh((64, 8), ("a", "b")))) == abstract
    with jax.set_mesh(mesh):
        assert jax.sharding.get_abstract_mesh() == mesh.abstract_mesh and len(jnp.ones(3).devices()) == 4
    assert jax.sharding.get_abstract_mesh().empty


def test_drawing(mesh, capsys):
    jax.debug.visualize_array_sharding(x := jax.device_put(X, NamedSharding(mesh, P("y"))))
    jax.jit(lambda x: jax.debug.visualize_array_sharding(x.T))(x)
    rows = [line.replace(" ", "") for line in capsys.readouterr().out.splitlines() if "CPU" in line]
    assert rows == ["│CPU0,2│", "│CPU1,3│", "│CPU0,2│CPU1,3│"]


def on(mesh, *spec):
    return jax.device_put(X, NamedSharding(mesh, P(*spec)))


def reordered(mesh):
    return Mesh(mesh.devices[::-1], ("x", "y"))


MISTAKES = {
    "device order": (lambda m: on(m, "x") + on(reordered(m), "x"), r"\[0, 1, 2, 3\].*\[2, 3, 0, 1\], in that order"),
    "order under jit": (
        lambda m: jax.jit(abs, out_shardings=NamedSharding(reordered(m), P("x")))(on(m, "x")),
        "in that order",
    ),
    "order in shard_map": (
        lambda m: jax.shard_map(abs, mesh=reordered(m), in_specs=P(), out_specs=P())(on(m, "x")),
        "in that order",
    ),
    "other mesh": (lambda m: jax.jit(jnp.add)(on(m), on(Mesh(jax.devices()[:2], "x"))), "Bring them together"),
    "one device": (lambda m: on(m) + jax.device_put(X, jax.devices()[0]), "Bring them together"),
    "not dividing": (lambda m: jax.device_put(X[:3], NamedSharding(m, P("x"))), "2 devices, which does not divide 3"),
    "result not dividing": (lambda m: jax.jit(abs, out_shardings=NamedSharding(m, P("x")))(X[:3]), "not divide 3"),
    "long spec": (lambda m: on(m, "x", None, None), "fewer dimensions"),
    "long in_shardings": (lambda m: jax.jit(abs, in_shardings=NamedSharding(m, P("x")))(1.0), "fewer dimensions"),
    "unknown axis": (lambda m: on(m, "z"), r"'z', but the mesh has only \('x', 'y'\)"),
    "axis twice": (lambda m: on(m, "x", "x"), "twice"),
    "no mesh": (lambda m: jax.device_put(X, P("x")), "needs a mesh"),
    "too few devices": (lambda m: jax.make_mesh((8, 8), ("a", "b")), "JAX_NUM_CPU_DEVICES=64"),
    "lies otherwise": (
        lambda m: jax.jit(abs, in_shardings=NamedSharding(m, P("y")))(on(m, "x")),
        "Move it with device_put",
    ),
    "compiled for another": (lambda m: jax.jit(abs).lower(on(m, "x")).compile()(on(m, "y")), "Move it with"),
    "open argument": (lambda m: jax.jit(abs, in_shardings=NamedSharding(m, P(P.UNCONSTRAINED)))(X), "UNCONSTRAINED"),
    "wrong block": (lambda m: jax.make_array_from_callback((8, 4), on(m, "x").sharding, lambda _: X), r"\[4,4\]"),
    "misplaced blocks": (
        lambda m: jax.make_array_from_single_device_arrays((8, 4), on(m).sharding, [jnp.asarray(X)] * 4),
        "one array on each",
    ),
}


@pytest.mark.parametrize(("mistake", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mismatch_is_caught_before_jaxlib_sees_it(mesh, mistake, words):
    with pytest.raises(ValueError, match=words):
        mistake(mesh)


def test_a_warm_function_checks_its_arguments_again(mesh):
    add, y = jax.jit(jnp.add), data(8, 4)
    for spec in ("x", "x", "y", "y", None):
        assert_close(add(on(mesh, "x"), jax.device_put(y, NamedSharding(mesh, P(spec)))), X + y)
    with pytest.raises(ValueError, match="in that order"):
        add(on(mesh, "x"), on(reordered(mesh), "x"))


def test_shardings_that_differ_hash_differently(explicit_mesh):
    # A weak table compares keys that collide, even while Python exits and `__eq__` can no longer run.
    specs = [P(), P("x"), P(unreduced={"x"}), P(unreduced={"y"}), P(reduced={"x"})]
    kinds = ["device", "pinned_host"]
    hashes = [hash(NamedSharding(explicit_mesh, spec, memory_kind=kind)) for spec in specs * 2 for kind in kinds]
    assert hashes[:10] == hashes[10:] and len(set(hashes)) == 10
