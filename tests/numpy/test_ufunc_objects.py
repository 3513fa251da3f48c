import copy
import pickle

import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
import mini_jax.numpy as jnp

BINARY = {
    **dict.fromkeys("add multiply subtract maximum minimum logaddexp logaddexp2".split(), "float32"),
    **dict.fromkeys("bitwise_and bitwise_or bitwise_xor".split(), "int32"),
    **dict.fromkeys("logical_and logical_or logical_xor".split(), "bool"),
}


def ordered_step(x, y):
    """Neither commutative nor associative, so any other order shows."""
    assert np.ndim(x) == np.ndim(y) == 0
    return 2 * x - y


def updated(function, a, *args):
    if isinstance(function, jnp.ufunc):
        return function.at(a, *args, inplace=False)
    function.at(result := a.copy(), *args)
    return result


def methods(function, x, mask):
    return [
        function(x, x[0]),
        function.outer(x[0], x[:2]),
        function.reduce(x),
        function.reduce(x, -1, keepdims=True),
        function.reduce(x, 1, initial=x.dtype.type(1), where=mask),
        function.reduce(x[:0], initial=x.dtype.type(1)),
        function.accumulate(x, 1),
        function.accumulate(x[:0]),
        function.reduceat(x, np.array([0, 3, 1, 1]), 1),
        updated(function, x, (np.array([0, 2, 0]), slice(1, 3)), x[1, :2]),
    ]


@pytest.mark.parametrize(("name", "dtype"), BINARY.items())
def test_library_ufuncs(name, dtype):
    ours, theirs = getattr(jnp, name), getattr(np, name)
    x, mask = data(3, 5, dtype=dtype), data(5, dtype=bool)
    assert_close(jax.jit(lambda *args: methods(ours, *args))(x, mask), methods(theirs, x, mask))
    assert (ours.identity, ours.nin, ours.nout, ours.__name__) == (theirs.identity, 2, 1, name)
    if name != "subtract":
        for axis in None, (0, 1):
            assert_close(ours.reduce(x, axis), theirs.reduce(x, axis))


def test_a_users_function_is_applied_in_order():
    x, mask = data(3, 5, dtype="int32"), data(5, dtype=bool)
    want = [np.asarray(y, np.int32) for y in methods(np.frompyfunc(ordered_step, 2, 1), x, mask)]
    assert_close(jax.jit(lambda *args: methods(jnp.frompyfunc(ordered_step, 2, 1), *args))(x, mask), want)


def test_the_result_has_the_functions_dtype_unless_one_is_given():
    x = np.int8([100, 100, 3])
    assert jnp.add.reduce(x) == 203 and jnp.add.reduce(x, dtype="int8") == -53
    assert jnp.logical_and.reduce(x).dtype == bool
    assert jnp.maximum.reduce(x, dtype="float32").dtype == jnp.logaddexp.accumulate(x).dtype == np.float32
    assert jnp.add.at(np.array([False, True]), np.array([0, 0, 1]), True, inplace=False).tolist() == [True, True]


def test_unary_at_repeats_and_drops_what_is_out_of_range():
    check(
        lambda x: jnp.negative.at(x, np.array([0, 1, 1, -1, 7]), inplace=False),
        lambda x: x * [-1, 1, 1, -1],
        data(4),
    )


def test_methods_can_be_differentiated():
    x = data(7)
    softmax = np.exp(x) / np.exp(x).sum()
    assert_close(jax.grad(jnp.logaddexp.reduce)(x), softmax)
    weights = jax.grad(lambda x: jnp.add.reduceat(x, jnp.array([1, 4])) @ jnp.array([2.0, 3.0]))(x)
    assert weights.tolist() == [0, 2, 2, 2, 3, 3, 3]


def test_ufuncs_are_values():
    mine = jnp.frompyfunc(max, 2, 1, identity=0)
    assert pickle.loads(pickle.dumps(jnp.add)) is jnp.add is copy.deepcopy(jnp.add)
    assert pickle.loads(pickle.dumps(mine)) == mine != jnp.frompyfunc(max, 2, 1)
    assert repr(jnp.add) == "<jnp.ufunc 'add'>"
    with pytest.raises(AttributeError, match="cannot change"):
        mine.identity = 1


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jnp.add(X, X, out=X), NotImplementedError, "immutable"),
        (lambda: jnp.add.reduce(X, out=X), NotImplementedError, "immutable"),
        (lambda: jnp.add.at(X, 0, 1), NotImplementedError, "inplace=False"),
        (lambda: jnp.add.at(X, 0, inplace=False), ValueError, "two inputs"),
        (lambda: jnp.negative.reduce(X), ValueError, "two inputs"),
        (lambda: jnp.subtract.reduce(X[:0]), ValueError, "initial="),
        (lambda: jnp.subtract.reduce(X, where=X > 0), ValueError, "initial="),
        (lambda: jnp.add.reduce(X, where=X), ValueError, "booleans"),
        (lambda: jnp.add.accumulate(X, None), ValueError, "one axis"),
        (lambda: jnp.add.reduceat(X, X), ValueError, "vector of integers"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-6), ("complex64", 1e-6), ("bfloat16", 1e-2)])
def test_long_stretches_are_added_without_loss(dtype, tol):
    x = jnp.full(300_003, 0.1, dtype).at[-2].set(np.inf)
    got = jnp.add.reduceat(x, jnp.array([0, 100_000, 300_000]))
    assert got.dtype == dtype and got[2].real == np.inf
    np.testing.assert_allclose(got[:2].real.astype("float32"), [10_000, 20_000], rtol=tol)
