import math
import operator

import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax.test_util import check_grads

X = data(5, 6)


def primitives(fun, *args):
    return [eqn.primitive.name for eqn in jax.make_jaxpr(fun)(*args).eqns]


@pytest.mark.parametrize(
    ("op", "start", "name"),
    [
        (lax.add, 0, "sum"),
        (operator.add, 0.0, "sum"),
        (jnp.maximum, -np.inf, "max"),
        (lambda a, b: lax.min(b, a), np.inf, "min"),
    ],
)
def test_built_in_operations_are_recognised(op, start, name):
    assert primitives(lambda x: lax.reduce(x, start, op, (0,)), X) == [f"reduce_{name}"]
    assert primitives(lambda x: lax.reduce_window(x, start, op, (2, 2)), X) == [f"reduce_window_{name}"]


def test_other_functions_of_one_operation_are_not():
    assert primitives(lambda x: lax.reduce(x, 0.0, lambda a, b: b + b, (0,)), X) == ["reduce"]


@pytest.mark.parametrize(
    ("op", "ufunc", "start"),
    [(lax.add, np.add, 0), (lax.max, np.maximum, -np.inf), (jnp.hypot, np.hypot, 0), (lax.mul, np.multiply, 1)],
)
def test_reductions_match_numpy(tier, op, ufunc, start):
    padded = np.pad(X, [(1, 0), (2, 2)], constant_values=start)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 5))[::2, :, :, ::2]
    got = lax.reduce_window(X, start, op, (2, 3), (2, 1), [(1, 0), (2, 2)], window_dilation=(1, 2))
    assert_close(got, ufunc.reduce(windows.reshape(3, 6, 6), 2))
    assert got.shape == lax.reduce_window_shape_tuple(X.shape, (2, 3), (2, 1), [(1, 0), (2, 2)], None, (1, 2))
    assert_close(lax.reduce(X, start, op, (0, 1)), ufunc.reduce(X.ravel()))


def test_initial_values():
    assert_close(lax.reduce(X, 0.5, lax.max, (1,)), X.max(1, initial=0.5))
    assert_close(lax.reduce(X[:0], 0.5, lax.max, (0,)), np.full(6, 0.5))
    assert lax.reduce_window(np.int8([-5, -7]), -np.inf, lax.max, (2,), (1,), "SAME").tolist() == [-5, -7]
    assert lax.reduce(1.0, 2.0, lax.add, ()).weak_type and not lax.reduce(1.0, np.float32(0), lax.add, ()).weak_type
    pooled = jax.jit(lambda x, start: lax.reduce_window(x, start, lax.max, (2,), (2,)).sum())
    assert jax.grad(pooled)(np.float32([1, 2, 3, 3]), -np.inf).tolist() == [0, 1, 1, 0]


def test_pytrees_and_closures():
    def larger(a, b):
        return jax.tree.map(lambda x, y: jnp.where(a["value"] >= b["value"], x, y), a, b)

    def best(x):
        return lax.reduce({"value": x, "at": jnp.arange(30)}, {"value": -np.inf, "at": -1}, larger, (0,))

    check(best, lambda x: {"value": x.max(), "at": x.argmax()}, X.ravel())
    slope = jax.grad(lambda k: lax.reduce(X, 0.0, lambda a, b: a + b + k, (0, 1)))
    assert slope(0.0) == jax.jit(slope)(0.0) == X.size


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("op", "start"), [(lax.max, -np.inf), (lax.add, 0), (lax.mul, 1)])
def test_third_derivatives_of_windows(op, start):
    check_grads(lambda x: lax.reduce_window(jnp.sin(x), start, op, (3,), (2,), "SAME"), [data(6, dtype="float64")], 3)


def test_a_long_half_precision_window_keeps_adding(tier):
    ones = np.ones(4096, np.float16)
    assert lax.reduce_window(ones, 0, lax.add, ones.shape).tolist() == [4096]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lax.reduce((X, X), 0.0, lax.add, (0,)), ValueError, "an initial value for each"),
        (lambda: lax.reduce(X, X[0], lax.add, (0,)), ValueError, "are scalars"),
        (lambda: lax.reduce((X, X.T), (0.0, 0.0), lambda a, b: a, (0,)), ValueError, "one shape"),
        (lambda: lax.reduce(X, 0.0, lax.add, (2,)), ValueError, "axis 2"),
        (lambda: lax.reduce(X, 0.0, lax.lt, (0,)), TypeError, "returns bool"),
        (lambda: lax.reduce(X.astype("i4"), math.pi, lax.add, (0,)), TypeError, "one dtype"),
        (lambda: lax.reduce_window(X, 0.0, lambda a, b: [a], (1, 1)), ValueError, "structure"),
        (lambda: lax.reduce_window(X, 0.0, lax.add, (2,)), TypeError, "one entry for each"),
        (lambda: lax.reduce_window(X, 0.0, lax.add, (2, 0)), TypeError, "must be positive"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
