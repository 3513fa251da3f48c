import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax

X = data(4, 4, 2)


def test_axes_as_trees_and_keywords():
    f = jax.vmap(
        lambda p, *, k: {"y": p["a"] * p["b"] + k, "same": p["b"], "one": 1},
        ({"a": -1, "b": None},),
        {"y": 1, "same": None, "one": 0},
    )
    result = f({"a": X[0], "b": X[1, :, 0]}, k=X[2, 0])
    assert_close(result, {"y": X[0] * X[1, :, :1] + X[2, 0], "same": X[1, :, 0], "one": np.ones(2)})


def test_nested_empty_and_sized():
    assert_close(jax.vmap(jax.vmap(jnp.dot, (None, 0)), (0, None))(X[0], X[1]), X[0] @ X[1].T)
    assert jax.vmap(jnp.sum)(X[:0]).shape == (0,)
    assert_close(jax.vmap(lambda: 2, axis_size=3)(), np.full(3, 2))


def test_per_example_gradients():
    per_example = jax.jit(jax.vmap(jax.grad(lambda w, x: (w @ x) ** 2), (None, 0)))
    assert_close(per_example(X[0, 0], X[1]), 2 * (X[1] @ X[0, 0])[:, None] * X[1])


COLLECTIVES = {
    "psum": (lambda x: lax.psum(x, "i"), np.broadcast_to(X.sum(0), X.shape)),
    "pmean": (lambda x: x - lax.pmean(x, "i"), X - X.mean(0)),
    "pmax": (lambda x: lax.pmax(x, "i") + lax.pmin(x, "i"), np.broadcast_to(X.max(0) + X.min(0), X.shape)),
    "index": (lambda x: lax.axis_index("i") + lax.psum(1, "i") + lax.psum(jnp.int32(1), "i"), np.arange(8, 12)),
    "all_gather": (lambda x: lax.all_gather(x, "i", axis=1, tiled=True), np.stack([np.hstack(X)] * 4)),
    "psum_scatter": (lambda x: lax.psum_scatter(x, "i"), X.sum(0)),
    "all_to_all": (lambda x: lax.all_to_all(x, "i", 0, 1), X.transpose(1, 2, 0)),
    "pswapaxes": (lambda x: lax.pswapaxes(x, "i", 0), X.swapaxes(0, 1)),
    "ppermute": (lambda x: lax.ppermute(x, "i", [(0, 1), (3, 0)]), np.stack([X[3], X[0], 0 * X[0], 0 * X[0]])),
    "pshuffle": (lambda x: lax.pshuffle(x, "i", [1, 2, 3, 0]), np.roll(X, -1, 0)),
    "pbroadcast": (lambda x: lax.pbroadcast(x, "i", 2), np.stack([X[2]] * 4)),
    "in a loop": (lambda x: lax.fori_loop(0, 2, lambda _, y: y + lax.axis_index("i"), 0), np.arange(0, 8, 2)),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives(name):
    f, expected = COLLECTIVES[name]
    assert_close([jax.vmap(g, axis_name="i")(X) for g in (f, jax.jit(f))], [expected] * 2)


@pytest.mark.parametrize("name", ["psum", "pmax", "all_gather", "all_to_all", "ppermute"])
def test_collectives_transpose_alike_inside_and_outside_vmap(name):
    def loss(x):
        return jnp.sin(COLLECTIVES[name][0](x)).sum()

    outside = jax.grad(lambda xs: jax.vmap(loss, axis_name="i")(xs).sum())(X)
    assert_close(jax.vmap(jax.grad(loss), axis_name="i")(X), outside)


def test_several_named_axes():
    def f(x):
        return lax.psum(x, ("i", "j")), lax.psum(x, "i"), lax.axis_index(("i", "j"))

    total, columns, index = jax.vmap(jax.vmap(f, axis_name="j"), axis_name="i")(X[0])
    assert_close([total[0, 0], columns[0], index], [X[0].sum(), X[0].sum(0), np.arange(8).reshape(4, 2)])
