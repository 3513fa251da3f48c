import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
import mini_jax.numpy as jnp

X = data(3, 1, 4)
MODES = [
    *[(mode, {}) for mode in "constant edge wrap reflect symmetric linear_ramp maximum minimum mean median".split()],
    ("constant", {"constant_values": 2}),
    ("constant", {"constant_values": ((1, 2), (3, 4), (5, 6))}),
    ("linear_ramp", {"end_values": (8, -4)}),
    ("reflect", {"reflect_type": "odd"}),
    ("symmetric", {"reflect_type": "odd"}),
    ("mean", {"stat_length": (2, 9)}),
]


@pytest.mark.parametrize(("mode", "options"), MODES)
def test_modes(mode, options):
    def padded(xp):
        return lambda x: [xp.pad(x, width, mode, **options) for width in (1, ((0, 2), (2, 0), (11, 8)))]

    check(padded(jnp), padded(np), X)
    check(padded(jnp), padded(np), data(3, 1, 4, dtype="int32"), jit=False)


def test_ways_to_give_widths():
    for width in ((1, 2), [[1], [0], [2]], np.array([2]), jnp.array([[0, 1]])):
        assert_close(jnp.pad(X, width), np.pad(X, np.asarray(width)))
    assert jnp.pad(X, {-1: (1, 2), 0: 1}, "empty").shape == (5, 1, 7)


def test_function_as_mode():
    def mark(vector, widths, axis, options):
        return vector.at[: widths[0]].set(options["value"] + axis)

    assert jnp.pad(np.ones((1, 1)), (1, 0), mark, value=5).tolist() == [[6, 5], [6, 1]]


def test_gradient_counts_copies():
    total = jax.grad(lambda x, fill: jnp.pad(jnp.pad(x, 2, "reflect"), (1, 2), constant_values=fill).sum(), (0, 1))
    assert_close(total(jnp.ones(3), 0.0), [np.array([2, 3, 2]), 3])


@pytest.mark.parametrize(
    ("args", "options", "error", "words"),
    [
        ((X, -1), {}, ValueError, "negative"),
        ((X, 1.5), {}, TypeError, "integers"),
        ((X, (1, 2, 3)), {}, ValueError, "each of the 3 axes"),
        ((X, 1, "mirror"), {}, NotImplementedError, "reflect"),
        ((X, 1, "edge"), {"constant_values": 1}, ValueError, "no option"),
        ((X, 1, "reflect"), {"reflect_type": "both"}, ValueError, "'even' or 'odd'"),
        ((X, 1, "mean"), {"stat_length": 0}, ValueError, "no elements"),
        ((X[:0], 1, "wrap"), {}, ValueError, "empty"),
    ],
)
def test_errors(args, options, error, words):
    with pytest.raises(error, match=words):
        jnp.pad(*args, **options)
