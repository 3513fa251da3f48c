"""Functions that only move elements about, against NumPy."""

import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
import mini_jax.numpy as jnp

X = data(2, 3, 4)
MOVES = {
    "reshape": lambda xp, x: [
        xp.reshape(x, (-1, 2)),
        xp.reshape(x, (4, 6), order="F"),
        xp.ravel(x, "F"),
        xp.reshape(x[:0], (-1, 2)),
    ],
    "transpose": lambda xp, x: [
        xp.transpose(x),
        xp.permute_dims(x, (1, -1, 0)),
        xp.matrix_transpose(x),
        xp.swapaxes(x, 0, -1),
    ],
    "moveaxis": lambda xp, x: [xp.moveaxis(x, (0, -1), (1, 0)), *[xp.rollaxis(x, 1, start) for start in range(-3, 4)]],
    "squeeze": lambda xp, x: [xp.squeeze(x[:1, :, :1]), xp.squeeze(x[:1, :, :1], -1), xp.expand_dims(x, (0, -2))],
    "broadcast": lambda xp, x: [xp.broadcast_to(x[:, :1], (2, 2, 5, 4)), *xp.broadcast_arrays(x[0, :, :1], x[0, 0])],
    "atleast": lambda xp, x: [
        y for f in (xp.atleast_1d, xp.atleast_2d, xp.atleast_3d) for y in f(x[0, 0, 0], x[0, 0], x[0], x)
    ],
    "concatenate": lambda xp, x: [xp.concatenate(parts, axis) for parts in ([x, x + 1], x) for axis in (0, -1, None)],
    "stack": lambda xp, x: [
        xp.stack([x, -x], 2),
        xp.stack(x, -1),
        xp.concat([x[:0], x]),
        xp.append(x, x[0]),
        xp.append(x, x, 1),
    ],
    "stacks": lambda xp, x: [
        f(parts)
        for f in (xp.hstack, xp.vstack, xp.dstack, xp.column_stack)
        for parts in (x, x[0], x[0, 0], [x, x], list(x[0]))
    ],
    "block": lambda xp, x: [xp.block([[x[0], x[1, :, :1]], [x[1, 0], x[0, 0, 0]]]), xp.block([[[x[0, 0]]]])],
    "split": lambda xp, x: [
        *xp.split(x, 2, -1),
        *xp.split(x, [3, 1, -1, 9], 2),
        *xp.array_split(x, 3, 2),
        *xp.array_split(x, 3),
    ],
    "splits": lambda xp, x: [*xp.vsplit(x, 2), *xp.hsplit(x, np.array([1])), *xp.hsplit(x[0, 0], 2), *xp.dsplit(x, 4)],
    "tile": lambda xp, x: [
        xp.tile(x, 2),
        xp.tile(x[0], (2, 0, 3)),
        xp.resize(x, (5, 7)),
        xp.resize(x, 3),
        xp.resize(x[:0], 2),
    ],
    "repeat": lambda xp, x: [xp.repeat(x, 2), xp.repeat(x, np.array([2, 0, 3]), 1), xp.repeat(x, np.array([0]), -1)],
    "flip": lambda xp, x: [
        xp.flip(x),
        xp.flip(x, (0, -1)),
        xp.fliplr(x),
        xp.flipud(x),
        *[xp.rot90(x, k, (2, 0)) for k in range(-1, 3)],
    ],
    "roll": lambda xp, x: [
        xp.roll(x, 5),
        xp.roll(x, (1, -7), (0, 2)),
        xp.roll(x, 2, (1, 1, 2)),
        xp.roll(x, (1, 2), 2),
        xp.roll(x[:0], 1),
    ],
    "triangles": lambda xp, x: [f(x, k) for f in (xp.tril, xp.triu) for k in (-1, 0, 2)],
    "diagonal": lambda xp, x: [f(x, k, 2, 1) for f in (xp.diagonal, xp.trace) for k in range(-5, 5)],
    "diag": lambda xp, x: [
        *[xp.diag(y, k) for y in (x[0], x[0, 0], x[0, 0, :0]) for k in (-2, 1)],
        xp.diagflat(x[0], 1),
    ],
    "vander": lambda xp, x: [xp.vander(x[0, 0]), xp.vander(x[0, 0], 6, True), xp.vander(x[0, 0], 0)],
}


@pytest.mark.parametrize("name", MOVES)
def test_values(name):
    check(lambda x: MOVES[name](jnp, x), lambda x: MOVES[name](np, x), X)
    check(lambda x: MOVES[name](jnp, x), lambda x: MOVES[name](np, x), data(2, 3, 4, dtype="int32"), jit=False)


def test_representative_moves_on_each_tier(tier):
    for name in ("squeeze", "tile"):
        assert_close(MOVES[name](jnp, X), MOVES[name](np, X))


def test_sizes():
    assert (jnp.shape(X), jnp.ndim(2.0), jnp.size(X), jnp.size(X, (0, -1))) == ((2, 3, 4), 0, 24, 8)
    assert jnp.broadcast_shapes(4, (3, 1)) == (3, 4)
    with pytest.warns(DeprecationWarning, match="numpy.shape"):
        assert jnp.shape([[1, 2]]) == (1, 2)


def test_joining_promotes():
    assert jnp.concatenate([np.int8([1]), np.float16([2])]).dtype == "float16"
    assert jnp.stack([1, 2.0]).weak_type
    assert jnp.vstack([X[0], X[1]], dtype="int8").dtype == "int8"
    assert_close(jnp.unstack(X, axis=1), [X[:, i] for i in range(3)])


def test_traced_amounts():
    def moved(x, n, counts):
        repeats = [jnp.repeat(x, counts, 1, total_repeat_length=total) for total in (2, 5)]
        return [jnp.roll(x, n, -1), jnp.roll(x, (n, 1), (0, 1)), jnp.tril(x, n), jnp.trace(x, n, 1, 2), *repeats]

    want = [np.roll(X, -1, -1), np.roll(X, (-1, 1), (0, 1)), np.tril(X, -1), np.trace(X, -1, 1, 2)]
    assert_close(jax.jit(moved)(X, np.int8(-1), np.array([1, 2, 0])), [*want, X[:, [0, 1]], X[:, [0, 1, 1, 2, 2]]])


def test_a_narrow_shift_does_not_wrap():
    assert_close(jax.jit(jnp.roll)(np.arange(300), np.int8(-100)), np.roll(np.arange(300), -100))


def test_diagonals_keep_infinities_to_themselves():
    assert_close(jnp.diag(np.float32([np.inf, np.nan])), np.diag([np.inf, np.nan]))
    assert jnp.trace(np.float32([[1, np.nan], [np.inf, 2]])) == 3


def test_vander_has_a_derivative_at_zero():
    assert_close(jax.jacobian(lambda x: jnp.vander(x[None], 4)[0])(jnp.zeros(())), np.array([0, 0, 1, 0]))


def test_trim_zeros():
    x = np.array([0, 0, 1, 0, 2, 0])
    for trim in ("f", "b", "fb"):
        assert_close([jnp.trim_zeros(y, trim) for y in (x, 0 * x)], [np.trim_zeros(y, trim) for y in (x, 0 * x)])
    assert jnp.trim_zeros(np.outer(x, x)).shape == (3, 3)
    assert jnp.trim_zeros(np.outer(x, x), axis=1).shape == (6, 3)


@pytest.mark.parametrize("bitorder", ["big", "little"])
def test_bit_packing(bitorder):
    def both(xp, bits, octets):
        packed = [xp.packbits(bits, axis, bitorder=bitorder) for axis in (None, 0, -1)]
        return packed + [xp.unpackbits(octets, *args, bitorder=bitorder) for args in [(None, None), (0, 20), (1, -3)]]

    octets = data(2, 3, dtype="uint8", high=256)
    check(lambda *xs: both(jnp, *xs), lambda *xs: both(np, *xs), data(3, 11, dtype="int8", low=-1, high=2), octets)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jnp.reshape(X, (5, -1)), TypeError, "24 elements"),
        (lambda: jnp.reshape(X, (-1, -1)), TypeError, "one size may be -1"),
        (lambda: jnp.ravel(X, "K"), NotImplementedError, "'C' or 'F'"),
        (lambda: jnp.squeeze(X, 0), ValueError, "size 1"),
        (lambda: jnp.swapaxes(X, 0, 3), IndexError, "axis 3"),
        (lambda: jnp.moveaxis(X, (0, 1), 0), ValueError, "one destination"),
        (lambda: jnp.broadcast_to(X, (3, 4)), ValueError, "broadcast"),
        (lambda: jnp.concatenate([]), ValueError, "at least one"),
        (lambda: jnp.concatenate([1, 2]), ValueError, "stack can"),
        (lambda: jnp.concatenate([X, X.T]), TypeError, "differ only"),
        (lambda: jnp.stack(x for x in X), TypeError, "generator"),
        (lambda: jnp.stack([X, X.T]), ValueError, "one shape"),
        (lambda: jnp.block([X, [X]]), ValueError, "equally deep"),
        (lambda: jnp.split(X, 2, 1), ValueError, "array_split"),
        (lambda: jax.jit(jnp.split)(X, 2), jax.errors.ConcretizationTypeError, "decide the shapes"),
        (lambda: jnp.tile(X, -1), ValueError, "zero or more"),
        (lambda: jnp.repeat(X, np.array([1, -1]), 0), ValueError, "negative"),
        (lambda: jax.jit(jnp.repeat)(X, 2), jax.errors.ConcretizationTypeError, "total_repeat_length"),
        (lambda: jnp.roll(X, (1, 2), (0, 1, 2)), ValueError, "pair up"),
        (lambda: jnp.diag(X), ValueError, "vector or a matrix"),
        (lambda: jnp.packbits(X), TypeError, "booleans or integers"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()
