"""What lax's creation and structural functions add to their primitives: defaults, negative positions and checks."""

import numpy as np
import pytest
from support import check, data

from mini_jax import lax

X = data(2, 3, 4)
CASES = [
    (lambda x: lax.full((2,), x[0, 0, 0]), lambda x: np.full(2, x[0, 0, 0])),
    (lambda x: lax.full_like(x, 3, "int8", (2,)), lambda x: np.int8([3, 3])),
    (lambda x: lax.empty((0, 2), "int8"), lambda x: np.empty((0, 2))),
    (lambda x: lax.iota(float, 3), lambda x: np.arange(3)),
    (lambda x: lax.broadcasted_iota("int32", x.shape, 1), lambda x: np.indices(x.shape)[1]),
    (lambda x: lax.shape_as_value(x.shape), lambda x: np.array(x.shape)),
    (lambda x: lax.broadcast(x, (2,)), lambda x: np.stack([x, x])),
    (lambda x: lax.broadcast_in_dim(x, (4, 1, 2, 3), (2, 3, 0)), lambda x: x.transpose(2, 0, 1)[:, None]),
    (lambda x: lax.broadcast_like(x[0], x), lambda x: x[[0, 0]]),
    (lambda x: lax.broadcast_to_rank(x, 4), lambda x: x[None]),
    (lambda x: lax.reshape(x, (24,), (2, 1, 0)), lambda x: x.ravel("F")),
    (lambda x: lax.collapse(x, -2), lambda x: x.reshape(2, 12)),
    (lambda x: lax.collapse(x, 1, 1), lambda x: x[:, None]),
    (lambda x: lax.squeeze(lax.expand_dims(x, (0, -1)), (-1,)), lambda x: x[None]),
    (lambda x: lax.rev(lax.transpose(x, (2, 1, 0)), (0,)), lambda x: x.T[::-1]),
    (lambda x: lax.tile(x, (1, 2, 0)), lambda x: np.tile(x, (1, 2, 0))),
    (lambda x: lax.slice(x, (0, 1, 0), (1, 3, 4), (1, 1, 3)), lambda x: x[:1, 1:, ::3]),
    (lambda x: lax.slice_in_dim(x, -3, None, 2, -1), lambda x: x[..., -3::2]),
    (lambda x: lax.index_in_dim(x, -1, 1, keepdims=False), lambda x: x[:, -1]),
    (lambda x: lax.pad(x[0, 0], 0, [(-1, 0, 1)]), lambda x: np.kron(x[0, 0, 1:], [0, 1])),
    (lambda x: lax.concatenate(lax.split(x, (1, 3), -1)[::-1], 2), lambda x: np.roll(x, -1, 2)),
    (lambda x: lax.stack(lax.unstack(x, 1), -1), lambda x: x.swapaxes(1, 2)),
]


def test_values():
    check(lambda x: [ours(x) for ours, _ in CASES], lambda x: [reference(x) for _, reference in CASES], X)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: lax.full((2,), X), TypeError, "scalar"),
        (lambda: lax.broadcast_in_dim(X, (2, 3, 4), (0, 0, 1)), TypeError, "broadcast_dimensions"),
        (lambda: lax.broadcast_shapes((2,), (3,)), ValueError, "cannot be broadcast"),
        (lambda: lax.collapse(X, 2, 1), ValueError, "backwards"),
        (lambda: lax.tile(X, (2,)), TypeError, "each axis"),
        (lambda: lax.slice(X, (0, 0, 0), (3, 3, 4)), TypeError, "limit <= size"),
        (lambda: lax.index_in_dim(X, 2), IndexError, "no position 2"),
        (lambda: lax.pad(X, 0, [(1, 1)] * 3), ValueError, "between"),
        (lambda: lax.concatenate([X, X.astype("int8")], 0), TypeError, "one dtype"),
        (lambda: lax.split(X, (1, 2)), ValueError, "cannot be cut"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
