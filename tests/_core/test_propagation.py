"""Explicit shardings: what each operation's type says, and that values and gradients do not depend on it."""

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import NamedSharding, P, lax
from mini_jax.sharding import AxisType, auto_axes, explicit_axes

X, W = data(8, 4, 6), data(6, 10)
ROWS = np.array([3, 0, 1, 1])
# Each takes float32[8@x,4,6@y].
CASES = {
    "broadcasting": (lambda x: x[0, 0] * np.ones((2, 1)), "[2,6@y]"),
    "where": (lambda x: jnp.where(x > 0, 0, x), "[8@x,4,6@y]"),
    "transpose": (lambda x: x.transpose(2, 0, 1), "[6@y,8@x,4]"),
    "join": (lambda x: x.reshape(32, 6), "[32@x,6@y]"),
    "cut": (lambda x: x.reshape(2, 4, 4, 2, 3), "[2@x,4,4,2@y,3]"),
    "join a minor split": (lambda x: x.reshape(8, 24), "[8@x,24]"),
    "new axis": (lambda x: x[None, :, None], "[1,8@x,1,4,6@y]"),
    "sum": (lambda x: x.sum(0), "[4,6@y]"),
    "variance": (lambda x: x.var(1, keepdims=True), "[8@x,1,6@y]"),
    "argmax": (lambda x: x.argmax(1) * 1.0, "[8@x,6@y]"),
    "fold": (lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + 0, [1]), "[8@x,6@y]"),
    "norm": (lambda x: jnp.linalg.norm(x, axis=0), "[4,6@y]"),
    "slice": (lambda x: x[:4, 1, :3], "[4@x,3]"),
    "stack": (lambda x: jnp.stack([x, -x], 1), "[8@x,2,4,6@y]"),
    "unstack": (lambda x: jnp.unstack(x, axis=1)[2], "[8@x,6@y]"),
    "concatenate": (lambda x: jnp.concatenate([np.ones((8, 1, 6)), x], 1), "[8@x,5,6@y]"),
    "matmul": (lambda x: x @ W, "[8@x,4,10]"),
    "einsum": (lambda x: jnp.einsum("bik,bjl->lbij", x[..., :1], x), "[6@y,8@x,4,4]"),
    "out_sharding": (lambda x: jnp.dot(x, W, out_sharding=P(None, "x", "y")), "[8,4@x,10@y]"),
    "convolution": (lambda x: lax.conv(x, data(2, 4, 3), (1,), "SAME"), "[8@x,2,6@y]"),
    "gather": (lambda x: x[:, ROWS], "[8@x,4,6@y]"),
    "embedding": (lambda x: jnp.asarray(W)[x.argmax(2)], "[8@x,4,10]"),
    "take_along_axis": (lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1), "[8@x,1,6@y]"),
    "scatter": (lambda x: x.at[:, ROWS].add(x), "[8@x,4,6@y]"),
    "sort": (lambda x: jnp.sort(x, 1), "[8@x,4,6@y]"),
    "cumsum": (lambda x: x.cumsum(0), "[8@x,4,6@y]"),
    "softmax": (jax.nn.softmax, "[8@x,4,6@y]"),
    "one_hot": (lambda x: jax.nn.one_hot(x.argmax(1), 3), "[8@x,6@y,3]"),
    "attention": (lambda x: jax.nn.dot_product_attention(*[x[..., None]] * 3), "[8@x,4,6@y,1]"),
    "solve": (lambda x: jnp.linalg.solve(x @ x.mT + np.eye(4)[None], x), "[8@x,4,6]"),
    "vmap": (jax.vmap(lambda row: jax.reshard(row, P("y")), out_axes=1), "[4@y,8@x,6]"),
    "vmap of a constant": (jax.vmap(lambda row: jnp.ones(3)), "[8@x,3]"),
    "scan": (lambda x: lax.scan(lambda c, r: (c + r, c), jnp.zeros((8, 6)), x.swapaxes(0, 1))[1], "[4,8@x,6@y]"),
    "cond": (lambda x: lax.cond(x.sum() > 0, jnp.sin, lambda x: jnp.ones(x.shape), x), "[8@x,4,6@y]"),
    "checkpoint": (jax.checkpoint(lambda x: jnp.sin(x).T), "[6@y,4,8@x]"),
    "auto_axes": (auto_axes(lambda x: x.reshape(6, 32), out_sharding=P("y", "x")), "[6@y,32@x]"),
    "shard_map": (jax.shard_map(lambda x: x * 2, out_specs=P("x", None, "y")), "[8@x,4,6@y]"),
}


def with_gradient(fun):
    def run(x):
        y, pull = jax.vjp(fun, x)
        return y, *pull(jnp.cos(y))

    return run


@pytest.mark.parametrize(("fun", "shape"), CASES.values(), ids=CASES)
def test_types_values_and_gradients(fun, shape, explicit_mesh):
    x = jax.device_put(X, P("x", None, "y"))
    y, gradient = jax.jit(with_gradient(fun))(x)
    assert str(jax.typeof(y)) == str(jax.make_jaxpr(fun)(x).out_avals[0]) == "float32" + shape
    assert y.sharding.spec == jax.typeof(y).sharding.spec and gradient.sharding == x.sharding
    with jax.set_mesh(jax.make_mesh((1, 1), ("x", "y"))):
        want = with_gradient(fun)(jax.device_put(X, P("x", None, "y")))
    assert_close((y, gradient), want, 1e-4)


def test_a_dimension_over_two_axes_is_cut_between_them(explicit_mesh):
    x = jax.device_put(np.arange(16.0), P(("x", "y")))
    assert x.reshape(2, 8).sharding.spec == P("x", "y") and x.reshape(2, 8).ravel().sharding == x.sharding


def test_eager_gradients_need_no_current_mesh():
    sharding = NamedSharding(jax.make_mesh((4,), "only"), P("only", None))
    x = jax.device_put(X[:, 0], sharding)
    used, unused = jax.grad(lambda a, b: (a * a).sum(), (0, 1))(x, x)
    assert used.sharding == unused.sharding == sharding
    assert_close((used, unused), (2 * X[:, 0], 0 * X[:, 0]))


KEY = jax.random.key(1)
MAKERS = {
    "zeros": lambda **where: jnp.zeros((8, 4), **where),
    "normal": lambda **where: jax.random.normal(KEY, (8, 4), **where),
    "randint": lambda **where: jax.random.randint(KEY, (8, 4), 0, 99, **where),
    "initializer": lambda **where: jax.nn.initializers.he_uniform()(KEY, (8, 4), **where),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_new_arrays_do_not_depend_on_their_sharding(make):
    sharding = NamedSharding(jax.make_mesh((2, 2), ("x", "y")), P("y", "x"))
    assert (x := make(out_sharding=sharding)).sharding == sharding
    assert_close(x, make())


def test_a_result_keeps_its_type_on_a_mesh_of_mixed_axes():
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit, AxisType.Auto))):
        x = jax.device_put(X, P("x", "y"))
        assert str(jax.typeof(x)) == "float32[8@x,4,6]"
        assert jax.jit(jnp.sin)(x).sharding.is_equivalent_to(x.sharding, 3)
        assert str(jax.typeof(jax.jit(lambda x: jax.reshard(x, P()) + 1)(x))) == "float32[8,4,6]"


def test_explicit_axes_inside_an_automatic_mesh(mesh):
    @explicit_axes(in_sharding=P("y"))
    def double(x):
        assert str(jax.typeof(x)) == "float32[8@y,4,6]"
        return 2 * x

    with jax.set_mesh(mesh):
        assert_close(jax.jit(double)(X), 2 * X)
