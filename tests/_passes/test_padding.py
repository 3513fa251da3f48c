"""Padded programs against eager evaluation, with NaN in the padding. Unless `--full-size`, they run uncompiled."""

import functools

import numpy as np
import pytest
from sized_functions import OTHERS, STEPS, with_gradient

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax._core.functions import Call
from mini_jax._staged.jit import polymorphic

FUNCTIONS = STEPS | OTHERS


def matrix(rows, seed=0):
    return jnp.asarray(np.random.default_rng([seed, rows]).standard_normal((rows, 3)), jnp.float32)


def assert_same(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            size = float(jnp.nanmax(jnp.abs(b), initial=1))
            np.testing.assert_allclose(a.astype("complex64"), b.astype("complex64"), rtol=1e-3, atol=1e-4 * size)
        else:
            np.testing.assert_array_equal(a, b)


@pytest.fixture
def for_any_length(monkeypatch, request):
    """Returns `jit` for any number of rows, which pads its argument with NaN and never compiles for an exact size."""

    def resized(x, shape, original=polymorphic.resized):
        if all(map(int.__le__, shape, x.shape)):
            return original(x, shape)
        return jnp.asarray(np.pad(x, [(0, a - b) for a, b in zip(shape, x.shape)], constant_values=np.nan))

    def explain(name, sizes, why):
        assert "empty" in why, why

    monkeypatch.setattr(polymorphic, "resized", resized)
    monkeypatch.setattr(polymorphic, "_explain", explain)
    if not request.config.getoption("--full-size"):
        monkeypatch.setattr(polymorphic, "jit", lambda fun, **options: fun)
    return functools.partial(jax.jit, polymorphic_shapes=("n, _",))


@pytest.fixture
def staged(request):
    def uncompiled(function):
        def run(x):
            call = Call("jit", function, (x,))
            results = call.trace([x.aval])(x)
            return call.out_tree.unflatten(results)

        return run

    return jax.jit if request.config.getoption("--full-size") else uncompiled


def on_known_rows(function):
    return lambda x: function(x[~jnp.isnan(x[:, 0])])


def with_gaps(rows, seed=0):
    """Returns 12 rows, of which so many are not NaN. The last, which is what lands in the padding, is."""
    x = np.full((12, 3), np.nan, np.float32)
    x[np.sort(np.random.default_rng(seed).permutation(11)[:rows])] = matrix(rows, seed)
    return jnp.asarray(x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_polymorphic_sizes(name, for_any_length, scale):
    for function in FUNCTIONS[name], with_gradient(FUNCTIONS[name]):
        padded = for_any_length(function)
        for rows in scale([7], [1, 6, 7]):
            assert_same(padded(matrix(rows)), function(matrix(rows)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_sizes_that_depend_on_the_data(name, staged, scale):
    function, x = on_known_rows(FUNCTIONS[name]), with_gaps(7)
    for rows in scale([6], [1, 6, 7]):
        assert_same(staged(function)(with_gaps(rows)), function(with_gaps(rows)))
    expected = with_gradient(function)(x)[1]
    assert_same(staged(with_gradient(function))(x)[1], expected)
    assert_same(with_gradient(staged(function))(x)[1], expected)


@pytest.mark.parametrize("name", STEPS)
def test_nothing_is_selected(name, staged):
    function = on_known_rows(STEPS[name])
    try:
        expected = function(with_gaps(0))
    except (IndexError, TypeError, ValueError):
        pytest.skip("an empty array is an error")
    assert_same(staged(function)(with_gaps(0)), expected)


def random_chain(seed):
    names = np.random.default_rng(seed).choice(list(STEPS), 3)
    return lambda x: functools.reduce(lambda y, name: STEPS[name](y), names, x)


def test_random_programs(for_any_length, staged, scale):
    for seed in range(scale(6, 300)):
        function, rows = with_gradient(random_chain(seed)), np.random.default_rng(seed).integers(1, 12)
        assert_same(for_any_length(function)(matrix(rows, seed)), function(matrix(rows, seed)))
        function = on_known_rows(random_chain(seed))
        assert_same(staged(function)(with_gaps(rows, seed)), function(with_gaps(rows, seed)))
