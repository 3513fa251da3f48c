"""Reductions, running folds, moments and quantiles against NumPy."""

import itertools

import numpy as np
import pytest
from support import agree, assert_close, data, edges

import mini_jax as jax
import mini_jax.numpy as jnp

X, MASK, WEIGHTS = data(3, 4, 5), data(4, 5, dtype="bool"), data(3, 4, 5, low=0.1, high=2)
HOLES = np.where(data(3, 4, 5, seed=1) > 0.8, np.nan, X).astype("f4")
HOLES[0, 0] = np.nan
FOLDS = "sum prod max min amax amin all any mean var std median count_nonzero average ptp".split()
FOLDS += [f"nan{name}" for name in "sum prod max min mean var std median".split()]
METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation hazen weibull
    interpolated_inverted_cdf median_unbiased normal_unbiased""".split()


@pytest.mark.parametrize("name", FOLDS)
def test_over_axes(name):
    arrays = [X, HOLES, data(3, 4, 5, dtype="int8", low=-2, high=3)]
    for x, axis, keepdims in itertools.product(arrays, [None, -1, (2, 0), ()], [False, True]):
        if x.dtype != "int8" or "prod" not in name or axis == -1:
            agree(lambda xp, x, a=axis, k=keepdims: getattr(xp, name)(x, axis=a, keepdims=k), x, jit=False)
    agree(lambda xp, x: getattr(xp, name)(x), edges(), jit=False)


def test_compiled():
    agree(lambda xp, x: [getattr(xp, name)(x, axis=2) for name in FOLDS], HOLES)


def test_where_and_initial(tier):
    def use(xp, x, mask):
        seeded = [getattr(xp, name)(x, 1, where=mask, initial=0.5) for name in ("sum", "nanprod", "max", "nanmin")]
        return seeded + [getattr(xp, name)(x, 1, where=mask) for name in ("all", "mean", "nanvar")]

    agree(use, HOLES, MASK, jit=False)


def test_empty_axes():
    names = "sum prod all any mean var nansum nanmean nanstd median nanmedian cumsum".split()
    agree(lambda xp, x: [getattr(xp, name)(x, axis) for name in names for axis in (0, 1)], X[0, :, :0])
    agree(lambda xp, x: [xp.max(x, 1, initial=2), xp.min(x, 0)], X[0, :, :0], jit=False)
    assert_close(jnp.nanquantile(X[0, :, :0], np.float32([0.2, 0.5]), 1), np.full((2, 4), np.nan))


@pytest.mark.parametrize(
    "name, options, given, expected",
    [
        ("sum", {}, "int8", "int32"),
        ("sum", {}, "bool", "int32"),
        ("prod", {}, "uint8", "uint32"),
        ("sum", {"promote_integers": False}, "int8", "int8"),
        ("sum", {"dtype": bool}, "float32", "bool"),
        ("cumsum", {}, "int8", "int8"),
        ("cumulative_sum", {}, "int8", "int32"),
        ("mean", {}, "int8", "float32"),
        ("std", {}, "complex64", "float32"),
        ("median", {}, "bfloat16", "bfloat16"),
    ],
)
def test_result_dtypes(name, options, given, expected):
    assert getattr(jnp, name)(data(3, dtype=given), **options).dtype == expected


def test_half_precision_accumulates_in_single():
    def use(x):
        return [jnp.sum(x), jnp.mean(x, dtype=x.dtype), jnp.var(x), jnp.cumsum(x)[-1], jnp.average(x, weights=x * 4)]

    assert_close(jax.jit(use)(np.full(80_000, 0.25, "float16")), [20_000, 0.25, 0, 20_000, 0.25])


def test_running_folds_and_positions():
    def use(xp, x, holes):
        folds = [xp.cumsum(x), xp.cumprod(x, 1), xp.nancumsum(holes, 0), xp.nancumprod(holes, -1)]
        positions = [xp.argmax(holes, 1), xp.argmin(x, keepdims=True), xp.nanargmax(holes), xp.nanargmin(holes[1:], 2)]
        return [*folds, *positions, xp.cumsum(x > 0, 1, dtype=bool)]

    agree(use, X, HOLES)
    assert jnp.nanargmax(np.float32([[np.nan, np.nan], [np.nan, -np.inf]]), 1).tolist() == [-1, 1]
    assert jnp.cumulative_prod(np.int8([20, 30]), include_initial=True).tolist() == [1, 20, 600]


def test_moments():
    def use(xp, x, w, counts):
        return [
            xp.average(x, (2, 0), w[:, 0].T, returned=True),
            xp.var(x, 1, ddof=1, mean=w[:, :1]),
            xp.std(x + 1j * w, correction=2),
            xp.cov(x[0], x[1], fweights=counts, aweights=w[0, 0]),
            xp.cov(x[0] + 1j * w[0], rowvar=False, bias=True),
            xp.cov(x[0, 0]),
            xp.corrcoef(x[0], w[0, 0]),
        ]

    agree(use, X, WEIGHTS, data(5, dtype="int32", low=1))


def test_missing_values_have_no_gradient():
    for reduce in (jnp.nanstd, jnp.nanmean, jnp.nanmax, jnp.nanmedian, jnp.nanprod):
        slopes = jax.grad(reduce)(np.float32([1, np.nan, 2, 5]))
        assert_close(slopes, np.insert(np.asarray(jax.grad(reduce)(np.float32([1, 2, 5]))), 1, 0))


@pytest.mark.parametrize("method", METHODS)
def test_quantile_methods(method):
    q = np.float32([0, 0.07, 0.33, 0.75, 0.91, 1])
    agree(lambda xp, x, q: xp.quantile(x, q, (0, 2), method=method, keepdims=True), X, q, jit=method == "linear")
    agree(lambda xp, x: xp.nanpercentile(x, 37.0, 1, method=method), HOLES, jit=False)


def test_weighted_quantiles():
    def use(xp, x, q, w):
        return [
            xp.nanquantile(x, q, 1, weights=w, method="inverted_cdf"),
            xp.quantile(w, q, weights=w, method="inverted_cdf"),
        ]

    agree(use, HOLES, np.float32([0, 0.3, 0.8, 1]), WEIGHTS)
    ends = jnp.quantile(np.arange(4.0), np.arange(2.0), weights=np.array([0, 1, 1, 0]), method="inverted_cdf")
    assert ends.tolist() == [1, 2]


def test_quantiles_at_special_points(tier):
    assert jnp.median(np.float32([1, 2, np.inf])) == 2
    assert jnp.quantile(np.float32([1, 2, np.inf]), np.float32([0.5, 0.75])).tolist() == [2, np.inf]
    assert jnp.median(np.float32([3e38, 3e38])) == np.float32(3e38)
    for method in ("lower", "higher"):
        assert jnp.percentile(np.arange(101), np.arange(101), method=method).tolist() == list(range(101))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jnp.sum([1, 2]), TypeError, "list"),
        (lambda: jnp.sum(X, 3), ValueError, "axis 3"),
        (lambda: jnp.sum(X, out=X), NotImplementedError, "out="),
        (lambda: jnp.sum(X, where=X), ValueError, "booleans"),
        (lambda: jnp.sum(X, initial=X), ValueError, "one number"),
        (lambda: jax.jit(jnp.sum)(X, 1), jax.errors.ConcretizationTypeError, "static"),
        (lambda: jnp.max(X, where=MASK), ValueError, "initial="),
        (lambda: jnp.min(X[:0]), ValueError, "initial="),
        (lambda: jnp.argmax(X[:0]), ValueError, "no elements"),
        (lambda: jnp.var(X, ddof=1, correction=1), ValueError, "only one"),
        (lambda: jnp.cumulative_sum(X), ValueError, "axis="),
        (lambda: jnp.average(X, weights=X[0]), ValueError, "weights of shape"),
        (lambda: jnp.cov(X), ValueError, "vector or a matrix"),
        (lambda: jnp.quantile(X, 50), ValueError, "between 0 and 1"),
        (lambda: jnp.quantile(X, 0.5, method="mean"), ValueError, "method is one of"),
        (lambda: jnp.quantile(X, 0.5, weights=X), NotImplementedError, "inverted_cdf"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
