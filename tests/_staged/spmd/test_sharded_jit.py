"""`jit` on a mesh whose axes are left to the compiler."""

import re

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P, lax
from mini_jax._staged.jit.dispatch import Jitted
from mini_jax.experimental import io_callback
from mini_jax.experimental.pjit import pjit
from mini_jax.sharding import AbstractMesh

X, W = data(8, 4), data(4, 6)


def collectives(compiled):
    return re.findall(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\(", compiled.as_text())


def test_stated_and_chosen_shardings(mesh):
    rows, columns = NamedSharding(mesh, P("x")), NamedSharding(mesh, P(None, "y"))
    product = jax.jit(lambda x, w: (x @ w, x @ w), in_shardings=(rows, columns), out_shardings=(None, rows))
    compiled = product.lower(X, W).compile()
    assert compiled.input_shardings == ((rows, columns), {})
    assert compiled.output_shardings == (NamedSharding(mesh, P("x", "y")), rows)
    for results in (product(X, W), compiled(X, W)):
        assert tuple(y.sharding for y in results) == compiled.output_shardings
        assert_close(results, (X @ W, X @ W))


def test_a_data_parallel_gradient_takes_one_collective(mesh):
    gradient = jax.jit(jax.grad(lambda w, x: jnp.tanh(x @ w).sum()))
    x = jax.device_put(X, NamedSharding(mesh, P(("x", "y"))))
    assert collectives(gradient.lower(W, x).compile()) == ["all-reduce"]
    assert_close(gradient(W, x), X.T @ (1 - np.tanh(X @ W) ** 2))


def test_constraints_hold_for_cotangents_and_under_vmap(mesh):
    def constrained(x):
        return lax.with_sharding_constraint(x, P("y"))

    with jax.set_mesh(mesh):
        assert jax.jit(jax.grad(lambda x: (constrained(x) ** 2).sum()))(X).sharding.spec == P("y")
        assert jax.jit(jax.vmap(constrained, spmd_axis_name="x"))(X).sharding.spec == P("x", "y")
    with mesh:
        assert pjit(jnp.sin, P("x"), P(None, "y"))(X).sharding == NamedSharding(mesh, P(None, "y"))


def test_donation_reuses_each_block(mesh):
    x = jax.device_put(X, NamedSharding(mesh, P("x", "y")))
    before = [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]
    y = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert x.is_deleted() and [shard.data.unsafe_buffer_pointer() for shard in y.addressable_shards] == before


def test_random_values_do_not_depend_on_the_sharding(mesh):
    def draw(key):
        return jax.random.bits(key, (8, 4)), jax.random.permutation(key, 8)

    key = jax.random.key(0)
    assert_close(jax.jit(draw, out_shardings=NamedSharding(mesh, P(("y", "x"))))(key), draw(key), 0)


def test_warm_calls_stay_out_of_python_with_arguments_from_the_host(mesh, monkeypatch):
    rows = NamedSharding(mesh, P("x"))
    step = jax.jit(
        lambda w, x, rate, key: w + rate * x + jax.random.uniform(key), in_shardings=(rows, rows, None, None)
    )
    w, key = jax.device_put(X, rows), jax.random.key(0)
    step(w, X, 0.5, key)
    monkeypatch.setattr(Jitted, "site", None)
    for rate in (1.0, 2.0):
        key = jax.random.fold_in(key, 1)
        assert_close(step(w, -X, rate, key), X - rate * X + jax.random.uniform(key))


def test_callbacks_see_whole_arrays_once_and_in_order(mesh):
    seen = []

    @jax.jit
    def log(x):
        for i in range(3):
            io_callback(seen.append, None, x + i, ordered=True)
        return jax.pure_callback(np.cumsum, jax.ShapeDtypeStruct((32,), x.dtype), x)

    assert_close(log(jax.device_put(X, NamedSharding(mesh, P("x", "y")))), X.cumsum())
    jax.effects_barrier()
    assert_close(seen, [X, X + 1, X + 2])


def by_shards(seen, **options):
    return lambda x: jax.debug.callback(lambda v: seen.append(v.tolist()), x, partitioned=True, **options)


@pytest.mark.parametrize(
    ("wrap", "spec", "expected"),
    [
        (lambda f: f, P("x", "y"), [X]),
        (jax.jit, P("x", "y"), [X[:4, :2], X[:4, 2:], X[4:, :2], X[4:, 2:]]),
        (jax.jit, P("x"), [X[:4], X[4:]] * 2),
        (lambda f: jax.jit(jax.vmap(f)), P(None, ("x", "y")), X.reshape(-1, 1)),
        (lambda f: jax.jit(lambda x: lax.map(f, x)), P(None, ("x", "y")), X.reshape(-1, 1)),
    ],
)
def test_a_partitioned_callback_gets_each_devices_shard(mesh, wrap, spec, expected):
    seen = []
    wrap(by_shards(seen))(jax.device_put(X, NamedSharding(mesh, spec)))
    jax.effects_barrier()
    assert sorted(seen) == sorted(x.tolist() for x in expected)


def test_a_partitioned_callback_on_one_device_or_in_shard_map(mesh):
    seen, rows = [], P(("x", "y"))
    jax.jit(by_shards(seen, ordered=True))(X)
    jax.shard_map(by_shards(seen), mesh=mesh, in_specs=rows, out_specs=None)(X)
    jax.effects_barrier()
    assert sorted(seen) == sorted(x.tolist() for x in [X, *np.split(X, 4)])


def test_where_a_partitioned_callback_is_refused(mesh):
    x = jax.device_put(X, NamedSharding(mesh, P("x", "y")))
    partly = jax.shard_map(by_shards([]), mesh=mesh, in_specs=P("x"), out_specs=None, axis_names={"x"})
    for fun, platform in [(by_shards([], ordered=True), "cpu"), (partly, "cpu"), (by_shards([]), "tpu")]:
        with pytest.raises(NotImplementedError, match="partitioned=True"):
            jax.jit(fun).trace(x).lower(lowering_platforms=(platform,))


def lowered_on(sizes):
    mesh = AbstractMesh(sizes, ("x", "y"))
    total = jax.shard_map(lambda x: lax.psum(x, "y"), mesh=mesh, in_specs=P("x", "y"), out_specs=P("x"))
    x = jax.ShapeDtypeStruct((64, 64), np.float32, sharding=NamedSharding(mesh, P("x", "y")))
    return jax.jit(total).lower(x)


def test_an_abstract_mesh_is_enough_for_lowering():
    small, large = lowered_on((2, 2)), lowered_on((64, 64))
    assert "num_partitions = 4096" in large.as_text() and len(large.as_text()) < len(small.as_text()) + 100
    with pytest.raises(RuntimeError, match="no devices to run on"):
        small.compile()
    x = data(64, 64)
    assert_close(small.compile(device_assignment=jax.devices())(x), x[:, :32] + x[:, 32:])


@pytest.mark.parametrize(
    "fun", [jnp.linalg.cholesky, jnp.linalg.inv, jnp.linalg.eigvalsh, jnp.linalg.svdvals, lambda a: jnp.linalg.qr(a)[1]]
)
def test_a_batch_of_matrices_is_factored_where_it_lies(mesh, fun):
    a = data(2, 4, 12, 12)
    a = a @ a.mT + np.eye(12, dtype="float32")
    x = jax.device_put(a, NamedSharding(mesh, P("x", "y")))
    assert not collectives(jax.jit(fun).lower(x).compile())
    for placed in x, jax.device_put(a, NamedSharding(mesh, P("x", None, "y"))):
        assert_close(fun(placed), fun(a), 1e-3)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, s: x * jax.random.bernoulli(jax.random.key(0), 1.0, x.shape, out_sharding=s),
        lambda x, s: x + jnp.zeros(x.shape, out_sharding=s),
        lambda x, s: x * jax.nn.initializers.ones(jax.random.key(0), x.shape, out_sharding=s),
        lambda x, s: x.at[:].get(out_sharding=s),
        lambda x, s: jax.device_put(x, s),
        lambda x, s: jax.reshard(x, s),
        lambda x, s: lax.with_sharding_constraint(x, s),
        lambda x, s: jax.jit(jnp.positive, in_shardings=s, out_shardings=s)(x),
    ],
)
def test_the_sharding_of_a_type_without_a_mesh_asks_for_nothing(use):
    def fun(x):
        return use(x, jax.typeof(x).sharding)

    for transformed in fun, jax.jit(fun), jax.vmap(fun):
        assert_close(transformed(jnp.asarray(X)), X)


def test_the_sharding_of_a_type_leaves_automatic_axes_free(mesh):
    x = jax.device_put(X, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        assert not collectives(
            jax.jit(lambda x: x.reshape(8, 4, out_sharding=jax.typeof(x).sharding)).lower(x).compile()
        )


def test_python_does_not_overfill_the_queue_of_a_cpu_mesh(mesh):
    step, x = jax.jit(lambda x: x / x.sum()), jax.device_put(np.ones((256, 256)), NamedSharding(mesh, P("x", "y")))
    results = [step(x)]
    for _ in range(100):
        results.append(step(results[-1]))
        assert len(results) < 32 or results[-32].is_ready()
    assert_close(results[-1].sum(), np.float32(1), 1e-3)
