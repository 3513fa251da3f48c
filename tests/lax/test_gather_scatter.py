"""`lax`'s windows against NumPy's slices. The primitives' rules are checked in `primitive_cases/indexing.py`."""

import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import lax

X, BLOCK = data(4, 5), data(2, 2)
STARTS = np.array([[0, 1], [1, 2], [3, 0]])
READ, WRITE = lax.GatherDimensionNumbers((1, 2), (), (0, 1)), lax.ScatterDimensionNumbers((1, 2), (), (0, 1))


def test_gather_modes(tier):
    inside = [X[:2, 1:3], X[1:3, 2:4]]
    assert_close(lax.gather(X, STARTS, READ, (2, 2), mode="clip"), np.stack([*inside, X[2:, :2]]))
    assert_close(lax.gather(X, STARTS, READ, (2, 2), mode="fill", fill_value=0.5), np.stack([*inside, 0 * BLOCK + 0.5]))


@pytest.mark.parametrize(
    "function, combine",
    [
        (lax.scatter, lambda old, new: new),
        (lax.scatter_add, np.add),
        (lax.scatter_sub, np.subtract),
        (lax.scatter_mul, np.multiply),
        (lax.scatter_min, np.minimum),
        (lax.scatter_max, np.maximum),
        (lambda x, i, u, n: lax.scatter_apply(x, i, lax.exp, n, update_shape=u.shape), lambda old, new: np.exp(old)),
    ],
)
def test_scatter_goes_window_by_window_and_drops_those_outside(function, combine):
    updates, want = data(3, 2, 2), X.copy()
    for (row, column), update in zip(STARTS[:2], updates):
        want[row : row + 2, column : column + 2] = combine(want[row : row + 2, column : column + 2], update)
    assert_close(function(X, STARTS, updates, WRITE), want)


def test_dynamic_slices():
    def run(x, i):
        return (
            lax.dynamic_slice(x, (i, 9), (1, 2)),
            lax.dynamic_slice(x, (i, i), (1, 2), allow_negative_indices=[False, True]),
            lax.dynamic_slice_in_dim(x, i, 2, -1),
            lax.dynamic_index_in_dim(x, i, keepdims=False),
            lax.dynamic_update_slice(x, BLOCK, (i, 0)),
            lax.dynamic_update_slice_in_dim(x, X[:, :1], i, 1),
            lax.dynamic_update_index_in_dim(x, X[0], i, 0),
            lax.index_take(x, [STARTS[:, 0] * 3 + i], [1]),
        )

    def reference(x, i):
        block = x.copy()
        block[1:3, :2] = BLOCK
        return x[1:2, 3:], x[:1, 2:4], x[:, 2:4], x[1], block, x[:, [0, 1, 0, 3, 4]], x[[0, 0, 2, 3]], x[:, [2, 0, 1]].T

    check(run, reference, X, np.array(-3, "int8"))


def test_batched_starts_differ_by_lane():
    rows = np.array([-1, 0, 7])
    assert_close(jax.vmap(lambda i: lax.dynamic_slice(X, (i, 1), (1, 2)))(rows), X[[3, 0, 3], None, 1:3])
    written = jax.vmap(lambda i: lax.dynamic_update_index_in_dim(X, 0 * X[0], i, 0))(rows)
    assert_close(written, X * (np.arange(4) != np.array([[3], [0], [3]]))[..., None])


BAD = {
    "too-large": (lambda: lax.gather(X, STARTS, READ, (5, 1)), TypeError, "does not fit"),
    "float-starts": (lambda: lax.gather(X, BLOCK, READ, (1, 1)), ValueError, "integers"),
    "short-starts": (lambda: lax.gather(X, STARTS[:, :1], READ, (1, 1)), TypeError, "last axis"),
    "unsorted": (lambda: lax.gather(X, STARTS, READ._replace(offset_dims=(2, 1)), (1, 1)), TypeError, "increasing"),
    "updates": (lambda: lax.scatter(X, STARTS, BLOCK, WRITE), TypeError, "must have the shape"),
    "dtype": (lambda: lax.scatter_add(X, STARTS, np.ones((3, 1, 1), int), WRITE), TypeError, "one dtype"),
    "start-count": (lambda: lax.dynamic_slice(X, (0,), (1, 1)), ValueError, "one start"),
    "window": (lambda: lax.dynamic_update_slice(BLOCK, X, (0, 0)), TypeError, "does not fit"),
}


@pytest.mark.parametrize("fun, error, message", BAD.values(), ids=BAD)
def test_bad_input(fun, error, message):
    with pytest.raises(error, match=message):
        fun()
