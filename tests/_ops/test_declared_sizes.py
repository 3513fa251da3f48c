"""Sizes that depend on the data. What each operation gives when padded is tested in `_passes/test_padding.py`."""

import itertools

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.errors import DataDependentSizeError

X = np.round(data(6, 4) * 2)

AS_NUMPY = {
    "mask": lambda np, x: x[x > 0],
    "rows": lambda np, x: x[x[:, 0] > 0, 1:],
    "columns": lambda np, x: x[:, x[0] > 0],
    "a mask twice": lambda np, x: x[x > 0] * (x + 1)[x > 0],
    "a mask of a selection": lambda np, x: (y := x[x > -1])[y < 2],
    "nonzero": lambda np, x: (*np.nonzero(x), *np.where(x > 1), np.argwhere(x), np.flatnonzero(x > 99)),
    "compress": lambda np, x: (np.compress(x[:, 0] > 0, x, 0), np.extract(x < 0, x), np.delete(x, x[0] > 0, 1)),
    "unique": lambda np, x: (*np.unique(x, True, True, True), np.unique(x[:, :1] > 0, axis=0)),
    "sets": lambda np, x: [f(x[0], x[1]) for f in (np.union1d, np.intersect1d, np.setdiff1d, np.setxor1d)],
    "a count as a bound": lambda np, x: x[: (x[:, 0] > 0).sum()] + x[x[:, 0] > 0],
    "the size as a number": lambda np, x: np.where((n := x[x > 0].shape[0]) > 3, n * 2, n == 0),
}


@pytest.mark.parametrize("function", AS_NUMPY.values(), ids=AS_NUMPY)
def test_against_numpy(function):
    compiled = jax.jit(lambda x: function(jnp, x))
    for x in X, -X, X * 0:
        assert_close(jax.tree.leaves(compiled(x)), jax.tree.leaves(function(np, x)))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_traced_bounds(step):
    def slices(x, i, j):
        return [x[i:j:step], x[i::step], x[:j:step], x[i:-1:step], x[i : i + 2 : step]]

    x, compiled = np.arange(5), jax.jit(slices)
    for i, j in itertools.product(range(-7, 8), repeat=2):
        assert_close(compiled(x, i, j), slices(x, i, j))


def test_updates():
    f = jax.jit(lambda x, k: (x.at[x > 0].set(jnp.cumsum(x[x > 0])), x.at[k:].add(x[k:]), x.at[:k].set(9)))
    expected = [X.copy() for _ in range(3)]
    expected[0][X > 0], expected[1][2:], expected[2][:2] = np.cumsum(X[X > 0]), 2 * X[2:], 9
    assert_close(f(X, 2), expected)


def test_a_window_that_must_lie_inside_has_a_fixed_size():
    def window(x):
        start = x[:3, 0].argmax()
        return x[start : start + 2]

    assert jax.eval_shape(window, X).shape == (2, 4)
    assert_close(jax.jit(window)(X), window(X))


def row_mean(row):
    return (jnp.log(row[row > 0]) * row[row > 0]).sum() / jnp.maximum(row[row > 0].size, 1)


def gradients(rows):
    return np.stack([jax.grad(row_mean)(jnp.asarray(row)) for row in rows])


@pytest.mark.parametrize(
    "function",
    [
        jax.vmap(jax.grad(row_mean)),
        jax.jit(jax.vmap(jax.grad(row_mean))),
        jax.vmap(jax.grad(jax.jit(row_mean))),
        jax.jit(jax.grad(lambda x: jax.vmap(row_mean)(x).sum())),
        jax.jit(jax.grad(lambda x: lax.map(row_mean, x).sum())),
        jax.jit(jax.grad(lambda x: jax.vmap(jax.vmap(jax.checkpoint(row_mean)))(x.reshape(2, 3, 4)).sum())),
        jax.jit(jax.vmap(jax.jacfwd(lambda row: lax.cond(row[0] > -99, row_mean, jnp.sum, row)))),
    ],
)
def test_each_element_of_a_batch_has_its_own_size(function):
    assert_close(function(X), gradients(X))


def test_second_derivatives():
    assert_close(jax.hessian(jax.jit(row_mean))(X[1]), jax.hessian(row_mean)(jnp.asarray(X[1])))


def test_each_call_of_an_inner_jit_has_its_own_size():
    positive = jax.jit(lambda x: x[x > 0])
    f = jax.jit(lambda x: jnp.concatenate([positive(x), positive(-x)]))
    assert_close(f(X), np.concatenate([X[X > 0], -X[X < 0]]))
    assert_close(jax.grad(lambda x: positive(x).sum())(X), X > 0)
    assert_close(f.lower(X).compile()(-X), f(-X))


def test_printing_shows_no_padding(capsys):
    jax.jit(lambda x: jax.debug.print("{}", x[x > 1]))(np.arange(4))
    jax.effects_barrier()
    assert capsys.readouterr().out == "[2 3]\n"


def test_bounds_are_checked_against_the_true_size():
    f = jax.jit(lambda x, i: x[x > 0][i])
    with jax.check_bounds():
        assert f(np.arange(5), np.array([3, -4])).tolist() == [4, 1]
        with pytest.raises(IndexError, match="index 4 is out of bounds for axis 0 with size 4"):
            f(np.arange(5), np.array([0, 4]))
        assert jax.jit(lambda x: x[x[x > 9]].size)(np.arange(5)) == 0


def test_a_size_that_is_kept_is_refused():
    kept = []
    jax.jit(lambda x: kept.append(x[x > 0].size))(X)
    with pytest.raises(jax.errors.UnexpectedTracerError, match="only inside the jitted function"):
        jnp.ones(kept[0])


def test_sharded(mesh):
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))
    assert_close(jax.jit(lambda x: x[x > 0])(x), X[X > 0])
    means = jax.shard_map(lambda x: x[x > 0].mean()[None], mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    assert_close(jax.jit(means)(x), np.array([half[half > 0].mean() for half in (X[:3], X[3:])]))


def test_an_export_of_a_fixed_result():
    exported = jax.export.export(jax.jit(lambda x: x[x > 0].mean()))
    assert_close(exported(jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), "float32")).call(X), X[X > 0].mean())


REFUSED = {
    "vmap": (jax.vmap(lambda row: row[row > 0]), DataDependentSizeError, "reduce it to a fixed shape"),
    "scan": (lambda x: lax.map(lambda row: row[row > 0], x), DataDependentSizeError, "reduce it to a fixed shape"),
    "cond": (lambda x: lax.cond(x[0, 0] > 0, jnp.flatnonzero, jnp.flatnonzero, x), DataDependentSizeError, "Only jit"),
    "two sizes": (lambda x: x[x > 0] + x[x < 0], TypeError, "equal only if they are computed in the same way"),
    "a fixed size": (lambda x: x[x > 0] + jnp.ones(3), TypeError, "never equal a fixed size"),
    "no rule": (lambda x: jnp.fft.fft(x[x > 0]), DataDependentSizeError, "fft .* cannot be padded"),
    "a branch": (lambda x: x if x[x > 0].size else -x, jax.errors.TracerBoolConversionError, "cannot branch"),
    "a number": (lambda x: int(x[x > 0].size), jax.errors.InconclusiveDimensionOperation, "depends on the data"),
    "len": (lambda x: len(x[x > 0]), TypeError, r"x\.shape\[0\]"),
}


@pytest.mark.parametrize(("function", "error", "message"), REFUSED.values(), ids=REFUSED)
def test_refusals_name_the_line(function, error, message):
    with pytest.raises(error, match=message) as caught:
        jax.jit(function)(X)
    assert "test_declared_sizes.py:" in str(caught.value)
