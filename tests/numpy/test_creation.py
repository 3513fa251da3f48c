"""Constant arrays, ranges, grids and windows, against NumPy."""

import numpy as np
import pytest
from support import assert_close, check

import mini_jax as jax
import mini_jax.numpy as jnp

ROW = np.float32([1, 2, 4])
MADE = {
    "zeros": lambda xp: [xp.zeros(()), xp.zeros((2, 0), "int8"), xp.zeros(np.int64(3), bool)],
    "ones": lambda xp: [xp.ones([2, 3]), xp.ones(2, "complex64")],
    "full": lambda xp: [xp.full((2, 3), ROW), xp.full(2, 2.7, "int32"), xp.full(1, -np.inf)],
    "like": lambda xp: [
        xp.zeros_like(ROW),
        xp.ones_like(ROW, "uint8", shape=(1, 2)),
        xp.full_like(ROW, ROW[::-1], shape=(2, 3)),
    ],
    "eye": lambda xp: [xp.identity(2), xp.eye(0), *[xp.eye(3, 4, k, "int8") for k in (-5, -1, 2, 2**40)]],
    "tri": lambda xp: [xp.tri(3), xp.tri(2, 4, 1, bool), xp.tri(3, k=-1)],
    "arange": lambda xp: [xp.arange(*a) for a in [(4,), (2.5,), (-1,), (3, 9), (9, -4, -3), (3, 1), (0, 1, 0.25)]],
    "arange-narrow": lambda xp: [xp.arange(-120, 120, 200, "int8"), xp.arange(250, 0, -100, "int16").astype("uint8")],
    "linspace": lambda xp: [xp.linspace(-1, 2, n, endpoint) for n in (0, 1, 4) for endpoint in (True, False)],
    "linspace-arrays": lambda xp: [
        *xp.linspace(ROW, 9, 3, retstep=True, axis=-1),
        xp.linspace(-3, 0, 3, dtype="int32"),
    ],
    "logspace": lambda xp: [
        xp.logspace(0, 2, 3),
        xp.logspace(ROW, 1, 4, False, 2.0, axis=1),
        xp.logspace(0, 1, 2, base=ROW),
    ],
    "geomspace": lambda xp: [xp.geomspace(ROW, 1000, 4), xp.geomspace(-1, -8, 3, False), xp.geomspace(1j, -16, 5)],
    "meshgrid": lambda xp: [
        grid
        for order in ("xy", "ij")
        for sparse in (False, True)
        for count in (1, 3)
        for grid in xp.meshgrid(*[ROW, ROW[:2], ROW[:1]][:count], indexing=order, sparse=sparse)
    ],
    "mgrid": lambda xp: [xp.mgrid[:3], xp.mgrid[1:6:2, 0:1:3j], *xp.ogrid[:2, -1:1:0.5]],
    "r_": lambda xp: [
        xp.r_[0, 1:4, ROW, [7]],
        xp.r_["0,2", ROW, ROW],
        xp.r_["1,3,0", ROW, ROW],
        np.asarray(xp.r_["c", 1, 2]),
    ],
    "c_": lambda xp: [xp.c_[ROW, 0:1:3j], xp.c_[[[1, 2]], 3]],
    "fromfunction": lambda xp: [xp.fromfunction(lambda i, j, scale: scale * i + j, (2, 3), scale=10)],
    "windows": lambda xp: [w(n) for w in (xp.bartlett, xp.blackman, xp.hamming, xp.hanning) for n in (0, 1, 4, 5)],
    "kaiser": lambda xp: [xp.kaiser(1, 3), xp.kaiser(6, 4.5), xp.kaiser(5, 200)],
}


@pytest.mark.parametrize("name", MADE)
def test_values(name):
    check(lambda: MADE[name](jnp), lambda: MADE[name](np), jit=name != "r_")


def test_dtypes_and_weakness():
    for x, dtype, weak in [
        (jnp.zeros(2), "float32", False),
        (jnp.full(2, 1), "int32", True),
        (jnp.ones_like(1.0), "float32", True),
        (jnp.ones_like(1.0, "float16"), "float16", False),
        (jnp.empty_like(jax.ShapeDtypeStruct((2,), "int8")), "int8", False),
        (jnp.arange(3), "int32", False),
        (jnp.arange(np.int8(1), 3), "int8", False),
        (jnp.arange(1, 3.0), "float32", False),
        (jnp.linspace(np.float16(0), 1), "float16", False),
    ]:
        assert (x.dtype, x.weak_type) == (dtype, weak)


def test_ends_are_exact():
    for space in (jnp.linspace, jnp.geomspace):
        assert np.asarray(space(0.3, 7e5, 7))[[0, -1]].tolist() == np.float32([0.3, 7e5]).tolist()


def test_linspace_between_round_numbers_is_correctly_rounded(tier):
    def spaces():
        return [jnp.linspace(*case) for case in cases]

    cases = [(0, 25, 6), (-1, 1, 11), (0, 1, 101), (7, -42, 50), (-3, 3, 1001), (-(2.0**127), 2.0**127, 9)]
    for found in (spaces(), jax.jit(spaces)()):
        for (start, stop, num), x in zip(cases, found):
            want = [(start * (num - 1 - i) + stop * i) / (num - 1) for i in range(num)]
            assert x.tolist() == np.float32(want).tolist()


def test_linspace_counts_further_than_its_dtype():
    assert_close(jnp.linspace(0, 1, 70_000, dtype="float16"), np.linspace(0, 1, 70_000))


def test_traced_arguments():
    assert_close(jax.jit(lambda k: jnp.eye(3, k=k))(1), np.eye(3, k=1))
    assert_close(jax.grad(lambda stop: jnp.linspace(0, stop, 5).sum())(2.0), 2.5)


def test_devices():
    device = jax.devices()[1]
    placed = [make(2, device=device) for make in (jnp.zeros, jnp.arange, jnp.eye)]
    assert {x.device for x in [*placed, jnp.ones_like(placed[0]), jnp.linspace(0, 1, device=device)]} == {device}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: jnp.zeros(2, 3), TypeError, "one tuple"),
        (lambda: jnp.zeros(-1), TypeError, "negative"),
        (lambda: jnp.ones(2.0), TypeError, "integer"),
        (lambda: jnp.full(2, ROW), ValueError, "broadcast"),
        (lambda: jnp.zeros_like([1]), TypeError, "asarray"),
        (lambda: jnp.eye(-1), ValueError, "-1 rows"),
        (lambda: jnp.eye(2, k=0.5), ValueError, "one integer"),
        (lambda: jnp.arange(ROW), ValueError, "scalars"),
        (lambda: jnp.arange(np.inf), ValueError, "finite"),
        (lambda: jnp.arange(0, 1, 0), ZeroDivisionError, "step"),
        (lambda: jax.jit(jnp.arange)(3), jax.errors.ConcretizationTypeError, "decide the length"),
        (lambda: jnp.linspace(0, 1, -1), ValueError, "negative"),
        (lambda: jnp.meshgrid(ROW[None]), ValueError, "vectors"),
        (lambda: jnp.mgrid[1], TypeError, "ranges"),
        (lambda: jnp.r_["x", 1], ValueError, "directive"),
    ],
)
def test_errors(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_whole_numbers_survive_an_integer_dtype():
    for count in range(2, 60):
        assert jnp.linspace(-7, 2 * count - 9, count, dtype=int).tolist() == list(range(-7, 2 * count - 8, 2))
    assert jax.jit(lambda stop: jnp.linspace(0, stop, 50, dtype=int))(49).tolist() == list(range(50))
    assert jnp.geomspace(1, 256, 9, dtype=int).tolist() == [2**k for k in range(9)]
