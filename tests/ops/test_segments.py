import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax

X, LABELS = data(7, 2), np.array([2, 0, 2, -1, 4, 2, 0])
REDUCTIONS = {"sum": (np.add, 0), "prod": (np.multiply, 1), "max": (np.maximum, -np.inf), "min": (np.minimum, np.inf)}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_matches_a_loop(name):
    function, (ufunc, identity) = getattr(jax.ops, f"segment_{name}"), REDUCTIONS[name]
    want = np.stack([ufunc.reduce(X[LABELS == label], initial=identity) for label in range(5)])
    assert_close(function(X, LABELS), want)
    check(lambda x, labels: function(x, labels, 4, bucket_size=3), lambda x, labels: want[:4], X, LABELS)


def test_rows_that_are_left_out_get_no_gradient():
    assert_close(jax.grad(lambda x: jax.ops.segment_sum(x, LABELS, 3).sum())(X[:, 0]), np.array([1, 1, 1, 0, 0, 1, 1]))


def test_the_count_must_be_known():
    with pytest.raises(jax.errors.ConcretizationTypeError, match="num_segments"):
        jax.jit(jax.ops.segment_sum)(X, LABELS)
