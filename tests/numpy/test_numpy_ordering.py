"""Sorting, searching, sets and histograms against NumPy."""

import itertools

import numpy as np
import pytest
from support import agree, assert_close, data, edges

import mini_jax as jax
import mini_jax.numpy as jnp

X, A, B = data(6, 3), data(4, 5, dtype="int32"), data(9, dtype="int32", seed=1)
DTYPES = ["float32", "int8", "uint8", "int32", "bool"]


def shuffled(dtype):
    return np.random.default_rng(0).permutation(np.tile(edges(dtype), 2))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sorting_extremes(dtype):
    def use(xp, x):
        return [xp.sort(x), xp.argsort(x, stable=True), xp.lexsort([x[::-1], x]), xp.partition(x, 2)[2]]

    x = shuffled(dtype)
    agree(use, x)
    ranks = np.unique(x, return_inverse=True)[1]
    assert_close(jnp.argsort(x, descending=True), np.argsort(-ranks, stable=True))
    assert_close(jnp.sort(x, descending=True), np.sort(x)[::-1])
    order = np.asarray(jnp.argpartition(x, -2))
    assert sorted(order) == list(range(x.size))
    assert ranks[order[:-2]].max() <= ranks[order[-2]] <= ranks[order[-1]]


def test_sorting_axes():
    agree(lambda xp, x: [xp.sort(x, None), xp.argsort(x, 0), xp.sort_complex(x), xp.lexsort(x), xp.sort(x[:0])], X)


@pytest.mark.parametrize("method", ["scan", "scan_unrolled", "sort", "compare_all"])
def test_searchsorted(method):
    cases = list(itertools.product([np.sort(shuffled("float32")), edges()[:0], edges()[4:5]], ["left", "right"]))

    def search(v):
        return [jnp.searchsorted(a, v, side, method=method) for a, side in cases]

    for found in (search(edges()), jax.jit(search)(edges())):
        assert_close(found, [np.searchsorted(a, edges(), side) for a, side in cases])


def test_digitize_and_sorter():
    def use(xp, a, b):
        bins = xp.sort(b)
        return [xp.digitize(a, bins), xp.digitize(a, bins[::-1], True), xp.searchsorted(b, a, sorter=xp.argsort(b))]

    agree(use, A, B)


@pytest.mark.parametrize("x", [A, A % 2, A[:0], shuffled("float32"), shuffled("uint8")])
def test_unique(x):
    for axis in (None, 0, -1)[: 2 * x.ndim - 1]:
        agree(lambda xp, x, axis=axis: xp.unique(x, True, True, True, axis), x, jit=False)
    agree(lambda xp, x: tuple(xp.unique_all(x)), x, jit=False)


def test_set_operations():
    def use(xp, a, b):
        sets = [xp.union1d(a, b), xp.intersect1d(a, b, return_indices=True), xp.setdiff1d(a, b), xp.setxor1d(a, b)]
        return [*sets, xp.isin(a, b), xp.setxor1d(xp.unique(a), xp.unique(b), True)]

    for a, b in ((A, B), (A, B[:0]), (A[:0], B), (edges(), edges()[6:])):
        agree(use, a, b, jit=False)
    for method in ("binary_search", "sort", "compare_all"):
        assert_close(jnp.isin(edges(), edges()[5:], invert=True, method=method), ~np.isin(edges(), edges()[5:]))


def test_sets_of_fixed_size():
    @jax.jit
    def use(a, b):
        return [
            *jnp.unique_counts(a, size=5),
            jnp.unique_values(a, size=2),
            *jnp.intersect1d(a, b, return_indices=True, size=2, fill_value=-1),
            jnp.setdiff1d(a, b, size=3),
        ]

    results = [x.tolist() for x in use(np.int32([7, 3, 7, 5]), np.int32([9, 5]))]
    assert results == [[3, 5, 7, 3, 3], [1, 1, 2, 0, 0], [3, 5], [5, -1], [3, 4], [1, 2], [3, 7, 0]]


def test_histograms():
    def use(xp, x):
        return [
            xp.histogram(x, 4),
            xp.histogram(x, np.float32([-1, 0, 0.3, 2]), weights=x * x, density=True),
            xp.histogram(x[:0], 2),
            xp.histogram_bin_edges(x[0, :1], 2),
            xp.histogram2d(x[:, 0], x[:, 1], (2, 3), [(-1, 1), None]),
            xp.histogramdd(x, 2, density=True),
        ]

    agree(use, X)
    agree(lambda xp, b: [xp.bincount(abs(b)), xp.bincount(abs(b), b / 2, minlength=12)], B, jit=False)
    assert jnp.bincount(np.int8([-3, 1, 127, 1]), length=3).tolist() == [1, 2, 0]
    assert jnp.bincount(np.int8([127]), minlength=300).argmax() == 127
    assert jnp.histogram(np.ones(4000, "float16"), 1)[0] == 4000


def test_round_edges_are_exact():
    def counts(x):
        return [jnp.histogram(x[: n + 1] * width, n)[0] for n, width in ((5, 5), (7, 3), (41, 1), (49, 13), (100, 7))]

    x = np.arange(101, dtype="f4")
    for found in (*counts(x), *jax.jit(counts)(x)):
        assert found.tolist() == [1] * (found.size - 1) + [2]


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jnp.sort(X, kind="stable"), TypeError, "stable=True"),
        (lambda: jnp.argsort(np.ones(300), dtype="int8"), ValueError, "cannot hold"),
        (lambda: jnp.partition(X, 3), ValueError, "kth=3"),
        (lambda: jnp.lexsort([A, B]), ValueError, "one shape"),
        (lambda: jnp.searchsorted(X, 1), ValueError, "vmap"),
        (lambda: jnp.searchsorted(B, 1, "middle"), ValueError, "'left' or 'right'"),
        (lambda: jnp.unique(B[:0], size=2), ValueError, "fill_value"),
        (lambda: jax.jit(jnp.bincount)(B), jax.errors.ConcretizationTypeError, "length="),
        (lambda: jnp.bincount(X[0]), TypeError, "integers"),
        (lambda: jnp.histogram(X, "auto"), TypeError, "number or the edges"),
        (lambda: jnp.histogram(X, range=(1, 0)), ValueError, "lowest edge"),
        (lambda: jnp.histogramdd(X, (2, 2)), ValueError, "3 coordinates"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
