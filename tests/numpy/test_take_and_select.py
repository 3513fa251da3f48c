"""The functions that take, put, find and make indices, against NumPy."""

import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp

X, PICKS = data(3, 4), np.array([[2, -1], [0, 1]])
SPARSE = np.where(X > 0, X, 0)
FAR, COLUMNS = np.array([-7, -1, 2, 30]), np.array([[3], [0], [-2]])


def call(name, *args, **kwargs):
    return name, args, kwargs


# Those whose result has a shape that is known from the types.
FIXED = [
    call("take", X, PICKS),
    call("take", X, PICKS, axis=-1),
    call("take", X, np.int8(2), axis=0),
    call("take", X, FAR, axis=1, mode="wrap"),
    call("take", X, FAR, mode="clip"),
    call("take", X[:0], FAR[:0], axis=0),
    call("take", np.arange(300), np.int8([-1, 127]), mode="wrap"),
    call("take_along_axis", X, COLUMNS, axis=1),
    call("take_along_axis", X, COLUMNS.T, axis=1),
    call("take_along_axis", X[:1], COLUMNS, axis=1),
    call("take_along_axis", X, FAR[:3], axis=None),
    call("choose", FAR, [X, X[0], np.float32(5)], mode="wrap"),
    call("choose", FAR[:, None], X, mode="clip"),
    call("insert", X, np.array(1), np.float32([7, 8, 9]), axis=1),
    call("insert", X, np.array([1]), X[:, :2], axis=1),
    call("insert", X, np.array([5, -1, 5, 0]), X[0]),
    call("insert", X, slice(0, 3, 2), np.float32(1), axis=0),
    call("delete", X, np.array(-1), axis=1),
    call("delete", X, slice(1, None, 3)),
    call("ix_", FAR, PICKS[0]),
    call("indices", (2, 3)),
    call("indices", (2, 3), sparse=True),
    call("diag_indices", 2, ndim=3),
    call("diag_indices_from", PICKS),
    call("tril_indices", 3, k=-1, m=4),
    call("triu_indices", 3, k=1),
    call("tril_indices_from", X, k=1),
    call("triu_indices_from", X),
    call("ravel_multi_index", [FAR, FAR[::-1]], (3, 5), mode="wrap"),
    call("ravel_multi_index", [FAR, FAR[::-1]], (3, 5), mode="clip", order="F"),
    call("unravel_index", np.int8([0, 127, 44]), (2, 300, 3)),
]
BY_VALUE = [
    call("nonzero", SPARSE),
    call("nonzero", np.float32([np.nan, -0.0, 1])),
    call("flatnonzero", SPARSE),
    call("argwhere", SPARSE),
    call("argwhere", np.array(1)),
    call("compress", np.array([1, 0, 1]), X, axis=1),
    call("extract", SPARSE, X),
    call("delete", X, np.array([1, -1, 1]), axis=1),
    call("delete", X, X[0] > 0, axis=1),
    call("choose", PICKS % 2, [PICKS, np.array(9)]),
    call("ix_", X[0] > 0, PICKS[0]),
    call("ravel_multi_index", [PICKS % 3, PICKS % 2], (3, 2)),
]
IN_PLACE = [
    call("put", X, np.array([1, -1, 4]), np.float32([7, 8])),
    call("put", X, FAR, X[0], mode="wrap"),
    call("put", X, FAR[1:], np.float32(1), mode="clip"),
    call("put_along_axis", X, COLUMNS, np.float32(9), axis=1),
    call("put_along_axis", X, np.array([[2, 0, 1, 1]]), X[0], axis=0),
    call("place", X, X > 0, np.float32([7, 8])),
    call("fill_diagonal", X, np.float32([7, 8])),
    call("fill_diagonal", data(7, 2), np.float32(1), wrap=True),
    call("fill_diagonal", data(2, 2, 2), np.float32(1)),
]


def each(calls):
    return pytest.mark.parametrize("name, args, kwargs", calls, ids=[name for name, _, _ in calls])


@each(FIXED + BY_VALUE)
def test_matches_numpy(name, args, kwargs):
    assert_close(getattr(jnp, name)(*args, **kwargs), getattr(np, name)(*args, **kwargs))


@each(IN_PLACE)
def test_returns_what_numpy_leaves(name, args, kwargs):
    want = args[0].copy()
    getattr(np, name)(want, *args[1:], **kwargs)
    assert_close(getattr(jnp, name)(*args, **kwargs, inplace=False), want)
    with pytest.raises((ValueError, NotImplementedError), match="inplace=False"):
        getattr(jnp, name)(*args, **kwargs)


def test_compiled_results_equal_eager_ones():
    calls = FIXED + [(name, args, kwargs | {"inplace": False}) for name, args, kwargs in IN_PLACE]
    arrays = [{i: x for i, x in enumerate(args) if isinstance(x, np.ndarray | list)} for _, args, _ in calls]

    def run(arrays):
        return [
            getattr(jnp, name)(*(dict(enumerate(args)) | given).values(), **kwargs)
            for (name, args, kwargs), given in zip(calls, arrays)
        ]

    assert_close(jax.jit(run)(arrays), run(arrays))


def test_fixed_sizes():
    def run(x):
        return (
            jnp.nonzero(x, size=4, fill_value=(-1, 9)),
            jnp.argwhere(x, size=1),
            jnp.flatnonzero(x[:0], size=2, fill_value=5),
            jnp.compress(x[0], x, 1, size=2, fill_value=-1),
            jnp.extract(x, x, size=2),
            jnp.delete(x[0], x[1, 1:] // 3, assume_unique_indices=True),
            jnp.mask_indices(2, jnp.triu, size=3),
        )

    x = np.array([[0, 2, 0], [3, 0, 4]])
    want = [[0, 1, 1, -1], [1, 0, 2, 9], [[0, 1]], [5, 5], [[2, -1], [0, -1]], [2, 3], [0], [0, 0, 1], [0, 1, 1]]
    for got in (run(x), jax.jit(run)(x)):
        assert_close(got, list(map(np.array, want)))


def test_out_of_bounds():
    assert_close(jnp.take(X[0], FAR), np.array([np.nan, X[0, 3], X[0, 2], np.nan]))
    assert_close(jnp.take_along_axis(FAR, FAR, fill_value=1), np.array([1, 30, 2, 1]))
    assert_close(jnp.unravel_index(FAR, (2, 3)), (np.array([0, 1, 0, 1]), np.array([0, 2, 2, 2])))


BAD = {
    "take-list": (lambda: jnp.take(X, [0]), TypeError, "jnp.asarray"),
    "take-float": (lambda: jnp.take(X, X), ValueError, "integers"),
    "take-raise": (lambda: jnp.take(X, PICKS, mode="raise"), NotImplementedError, "cannot raise"),
    "take-empty": (lambda: jnp.take(X[:0], PICKS), IndexError, "empty axis"),
    "along-rank": (lambda: jnp.take_along_axis(X, FAR, 0), ValueError, "2 dimensions"),
    "choose": (lambda: jnp.choose(FAR, X), ValueError, "invalid entry"),
    "compress": (lambda: jnp.compress(FAR, X, 0), ValueError, "beyond an axis"),
    "delete": (lambda: jnp.delete(X, 12), IndexError, "out of bounds"),
    "nonzero-size": (lambda: jnp.nonzero(X, size=-1), ValueError, "negative"),
    "ravel-narrow": (lambda: jnp.ravel_multi_index((np.int8(1),) * 2, (20, 20)), ValueError, "wider dtype"),
}


@pytest.mark.parametrize("fun, error, message", BAD.values(), ids=BAD)
def test_bad_input(fun, error, message):
    with pytest.raises(error, match=message):
        fun()
