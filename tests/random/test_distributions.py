"""Each sampler against SciPy's distribution, at ordinary and at extreme parameters."""

import numpy as np
import pytest
from scipy import special, stats
from support import assert_close, data

import mini_jax as jax
from mini_jax import random

KEY, COUNT, INF = random.key(11), 16000, np.inf


def assert_follows(samples, cdf, count=None):
    """Kolmogorov and Smirnov's test, in a form that also holds for counts and for samples that are rounded."""
    values, ties = np.unique(samples, return_counts=True)
    assert not np.isnan(values).any()
    up_to = np.cumsum(ties) / ties.sum()
    if count or values.dtype.kind != "f":
        below, above = values.astype(float) - 1, values.astype(float)
    else:
        below, above = (np.nextafter(values, values.dtype.type(end)).astype(float) for end in (-INF, INF))
        tiny = np.finfo(values.dtype).tiny  # XLA rounds anything smaller to 0.
        below, above = np.where(values == 0, -4 * tiny, below), np.where(values == 0, 4 * tiny, above)
        below, above = np.where(values == INF, 1e38, below), np.where(values == -INF, -1e38, above)
    with np.errstate(all="ignore"):
        distance = max((up_to - cdf(above)).max(), (cdf(below) - (up_to - ties / ties.sum())).max())
    assert distance < 2.2 / np.sqrt(ties.sum())


def generalized_cdf(p):
    """SciPy's own underflows in |x|**p, where the incomplete gamma function is its first term."""
    return lambda x: np.where(abs(x) ** p < 1e-20, 0.5 + x / 2 / special.gamma(1 + 1 / p), stats.gennorm.cdf(x, p))


# For each sampler: its distribution function given the parameters, and rows of parameters.
DISTRIBUTIONS = {
    "normal": (lambda: stats.norm.cdf, [()]),
    "cauchy": (lambda: stats.cauchy.cdf, [()]),
    "exponential": (lambda: stats.expon.cdf, [()]),
    "gumbel": (lambda: stats.gumbel_r.cdf, [()]),
    "laplace": (lambda: stats.laplace.cdf, [()]),
    "logistic": (lambda: stats.logistic.cdf, [()]),
    "maxwell": (lambda: stats.maxwell.cdf, [()]),
    "lognormal": (lambda sigma: stats.lognorm(sigma).cdf, [(0.5,), (10,)]),
    "pareto": (lambda b: stats.pareto(b).cdf, [(2,), (0.05,), (1e3,)]),
    "rayleigh": (lambda scale: stats.rayleigh(0, scale).cdf, [(2,), (1e30,)]),
    "weibull_min": (lambda scale, c: stats.weibull_min(c, 0, scale).cdf, [(2, 3), (1, 0.2)]),
    "wald": (lambda mean: stats.invgauss(mean).cdf, [(1,), (1e-3,), (1e4,), (1e12,)]),
    "triangular": (
        lambda a, c, b: stats.triang((c - a) / (b - a), a, b - a).cdf,
        [(0, 1, 4), (0, 0, 1), (0, 1, 1), (-1e30, 0, 1e30), (0, 1e-30, 3e-30)],
    ),
    "truncated_normal": (
        lambda a, b: stats.truncnorm(a, b).cdf,
        [(-1, 2), (-INF, INF), (2.6, 3), (5, INF), (7, 9), (-INF, -12), (-40.01, -40), (300, 301), (-9, 1e-3)],
    ),
    "gamma": (lambda a: stats.gamma(a).cdf, [(1,), (0.3,), (0.01,), (7,), (1e5,), (1e9,)]),
    "loggamma": (lambda a: stats.loggamma(a).cdf, [(2,), (1e-2,), (1e-8,)]),
    "chisquare": (lambda df: stats.chi2(df).cdf, [(3,), (0.1,), (1e8,)]),
    "beta": (lambda a, b: stats.beta(a, b).cdf, [(2, 5), (1e-3, 2e-3), (1e6, 1e6), (0.5, 1e7)]),
    "t": (lambda df: stats.t(df).cdf, [(3,), (0.03,), (1e8,), (INF,)]),
    "f": (lambda a, b: stats.f(a, b).cdf, [(3, 5), (0.04, 0.04), (1e6, 2)]),
    "generalized_normal": (generalized_cdf, [(1,), (3,), (0.2,), (500,)]),
    "poisson": (lambda lam: stats.poisson(lam).cdf, [(0.01,), (4,), (10,), (3e4,), (4e4,), (1e7,), (2.0**30,)]),
    "binomial": (
        lambda n, p: stats.binom(n, p).cdf,
        [(7, 0.3), (100, 0.9), (1e5, 0.5), (1e7, 0.25), (1e9, 2e-8), (1e9, 3e-9), (1e12, 1e-6), (5, 0), (5, 1)],
    ),
    "geometric": (lambda p: stats.geom(p).cdf, [(0.3,), (1,), (1e-7,)]),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in DISTRIBUTIONS] + [("normal", "float64"), ("truncated_normal", "float64")],
)
def test_distribution(name, dtype):
    cdf, rows = DISTRIBUTIONS[name]
    parameters = np.array(rows, dtype)
    with jax.enable_x64(dtype == "float64"):
        samples = np.asarray(getattr(random, name)(KEY, *parameters.T[..., None], shape=(len(rows), COUNT)))
    for row, drawn in zip(parameters.tolist(), samples):
        assert_follows(drawn, cdf(*row), count=name == "binomial")


@pytest.mark.parametrize(("dtype", "tol"), [("float32", 1e-6), ("float64", 1e-13)])
def test_the_truncated_tail_is_the_exact_quantile(dtype, tol):
    lower = np.array([[2.6], [4], [7.5], [20]], dtype)
    with jax.enable_x64(dtype == "float64"):
        u, got = random.uniform(KEY, (4, 200)), random.truncated_normal(KEY, lower, INF, (4, 200))
    want = stats.norm.isf(stats.norm.sf(lower.astype(float)) * (1 - np.asarray(u, float)))
    np.testing.assert_allclose(got, want, rtol=tol)


@pytest.mark.parametrize("mode", ["high", "highest"])
def test_gumbel_modes(mode):
    assert_follows(random.gumbel(KEY, (4000,), mode=mode), stats.gumbel_r.cdf)


def test_double_sided_maxwell():
    samples = random.double_sided_maxwell(KEY, 1.0, 2.0, (4000,))
    assert_follows(samples, lambda x: 0.5 + np.sign(x - 1) * stats.maxwell.cdf(abs(x - 1) / 2) / 2)


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, 5), (-3e38, 3e38), (1e6, 1e6 + 1)])
def test_uniform_stays_in_its_half_open_interval(low, high):
    samples = np.asarray(random.uniform(KEY, (4000,), minval=float(low), maxval=float(high)))
    assert low <= samples.min() and samples.max() < high
    assert_follows(samples, stats.uniform(low, high - low).cdf)


def test_a_uniform_sample_of_zero_gives_no_outlier():
    key = random.key(780233)
    assert random.uniform(key) == 0
    for name in ("logistic", "normal", "laplace", "gumbel"):
        assert abs(getattr(random, name)(key)) < 17
    assert random.rayleigh(key, 1) < 6
    assert random.truncated_normal(key, -INF, 0) > -6


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-3, 7, "int32"),
        (0, 256, "uint8"),
        (0, 1_700_000_000, "int32"),
        (0, 3 * 2**30, "uint32"),
        (-(2**31), 2**31, "int32"),
        (0, 3 * 2**62, "uint64"),
    ],
)
def test_randint_has_no_modulo_bias(low, high, dtype):
    with jax.enable_x64(dtype == "uint64"):
        samples = np.asarray(random.randint(KEY, (COUNT,), low, high, dtype))
    assert samples.dtype == dtype and low <= int(samples.min()) and int(samples.max()) < high
    assert_follows(samples, lambda x: np.clip((x - low + 1) / (high - low), 0, 1))


def frequencies(samples, count):
    return np.bincount(np.ravel(samples), minlength=count) / np.size(samples)


def test_booleans_and_categories_have_their_probabilities():
    p = np.float32([0.1, 0, 0.6, 0.3])
    logits = np.log(p, where=p > 0, out=np.full_like(p, -INF))
    for samples in (random.choice(KEY, 4, (4000,), p=p * 3), random.categorical(KEY, logits, shape=(4000,))):
        assert_close(frequencies(samples, 4), p, 0.02)
        assert 1 not in np.asarray(samples)
    for mode in ("low", "high"):
        assert_close(np.mean(np.asarray(random.bernoulli(KEY, p, (2000, 4), mode)), 0), p, 0.03)
    assert_close(frequencies(random.rademacher(KEY, (4000,)) + 1, 3), [0.5, 0, 0.5], 0.02)
    assert_close(frequencies(random.categorical(KEY, np.float32([-1e9, -1e9]), shape=(4000,)), 2), [0.5, 0.5], 0.02)


def test_draws_without_replacement_are_distinct():
    assert sorted(random.choice(KEY, 6, (6,), replace=False).tolist()) == list(range(6))
    assert sorted(random.choice(KEY, 4, (3,), False, np.float32([1, 0, 5, 2])).tolist()) == [0, 2, 3]
    drawn = np.asarray(random.categorical(KEY, data(5, 2), 0, (5, 2), replace=False))
    assert (np.sort(drawn, 0).T == np.arange(5)).all()


def test_permutations_are_uniform_and_keep_their_slices():
    orders = np.asarray(random.permutation(KEY, np.tile(np.arange(3), (3000, 1)), 1, independent=True))
    assert_close(np.unique(orders, axis=0, return_counts=True)[1] / 3000, np.full(6, 1 / 6), 0.02)
    table = np.arange(12).reshape(3, 4)
    np.testing.assert_array_equal(random.permutation(KEY, table, 1), table[:, np.asarray(random.permutation(KEY, 4))])
    keys = random.split(KEY, 4)
    assert (random.permutation(KEY, keys) == keys[random.permutation(KEY, 4)]).all()


def test_vectors_have_the_right_marginals():
    alpha = np.float32([[0.5, 2, 3], [1e-4, 2e-4, 1e-4]])
    shares = np.asarray(random.dirichlet(KEY, alpha, (4000, 2)))
    assert_close(shares.sum(-1), np.ones((4000, 2)))
    for row in range(2):
        assert_follows(shares[:, row, 0], stats.beta(alpha[row, 0], alpha[row, 1:].sum()).cdf)
    counts = np.asarray(random.multinomial(KEY, 50, np.float32([0.2, 0, 0.5, 0.3]), shape=(4000, 4), dtype=int))
    assert (counts.sum(-1) == 50).all() and not counts[:, 1].any()
    assert_follows(counts[:, 2], stats.binom(50, 0.5).cdf)
    for p in (1.0, 200.0):
        points = np.asarray(random.ball(KEY, 3, p, (4000,)), float)
        assert_follows(np.linalg.norm(points, p, axis=-1) ** 3, stats.uniform.cdf)


@pytest.mark.parametrize(("method", "rank"), [("cholesky", 3), ("svd", 1), ("eigh", 1)])
def test_multivariate_normal(method, rank):
    root, mean = data(3, rank), data(3)
    samples = np.asarray(random.multivariate_normal(KEY, mean, root @ root.T, (COUNT,), method=method))
    assert_close((samples.mean(0), np.cov(samples.T)), (mean, root @ root.T), 0.05)


def test_orthogonal_matrices_are_evenly_distributed():
    q = np.asarray(random.orthogonal(KEY, 3, (2000,)))
    assert_follows(q[:, 0, 0], stats.uniform(-1, 2).cdf)  # Archimedes' hat-box theorem.
    wide = np.asarray(random.orthogonal(KEY, 2, dtype="complex64", m=4))
    assert_close(wide @ wide.conj().T, np.eye(2))


def test_invalid_and_overflowing_counts():
    assert random.poisson(KEY, np.float32([-1, np.nan, 0, 1e12, INF])).tolist() == [-1, -1, 0, 2**31 - 1, 2**31 - 1]
    n, p = np.float32([[-1, np.nan, 3, 3, 3, INF], [0.5, 0.5, -0.1, 1.1, np.nan, 0.5]])
    np.testing.assert_array_equal(random.binomial(KEY, n, p), [np.nan] * 5 + [INF])
    assert random.geometric(KEY, np.float32([0, 1e-20])).tolist() == [2**31 - 1] * 2


def test_samples_are_differentiated_as_quantiles(x64):
    a = np.array([1e-4, 0.3, 1, 20])
    logs, slope = map(np.asarray, jax.jvp(lambda a: random.loggamma(KEY, a), (a,), (np.ones(4),)))
    rank = stats.loggamma.cdf(logs, a)
    want = (stats.loggamma.ppf(rank, a * (1 + 1e-6)) - stats.loggamma.ppf(rank, a * (1 - 1e-6))) / (2e-6 * a)
    assert_close(slope, want, 1e-6)
    assert_close(jax.grad(lambda a: random.gamma(KEY, a).sum())(a), want * np.exp(logs), 1e-6)

    def truncated(lower):
        return random.truncated_normal(KEY, lower, INF)

    lower = np.array([-1, 2, 3, 9.0])
    want = (truncated(lower + 1e-6) - truncated(lower - 1e-6)) / 2e-6
    assert_close(jax.grad(lambda lower: truncated(lower).sum())(lower), want, 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: random.normal(KEY, (2,), int), ValueError, "normal draws floating-point or complex values"),
        (lambda: random.normal(KEY, (2.5,)), TypeError, "must be an integer"),
        (lambda: random.uniform(KEY, (2,), minval=np.zeros(3)), ValueError, r"do not broadcast to shape=\(2,\)"),
        (lambda: random.gamma(KEY, [1.0, 2.0]), TypeError, "jnp.asarray"),
        (lambda: random.pareto(KEY, 1j), TypeError, "b must be real"),
        (lambda: random.bernoulli(KEY, 1), TypeError, "floating-point"),
        (lambda: random.gumbel(KEY, mode="fast"), ValueError, "'low', 'high' or 'highest'"),
        (lambda: random.randint(KEY, (), 0, 10**12), OverflowError, "outside the range of int32"),
        (lambda: random.randint(KEY, (), 0, 5, float), TypeError, "integer"),
        (lambda: random.choice(KEY, 3, (4,), replace=False), ValueError, "4 of 3 items"),
        (lambda: random.choice(KEY, 3, p=np.ones(2)), ValueError, "one weight for each"),
        (lambda: random.permutation(KEY, 2.0), TypeError, "takes an integer"),
        (lambda: jax.jit(random.permutation)(KEY, 3), jax.errors.ConcretizationTypeError, "number of items"),
        (lambda: random.dirichlet(KEY, 1.0), ValueError, "last axis"),
        (lambda: random.multivariate_normal(KEY, np.zeros(2), np.eye(3)), ValueError, r"\(2,\) and \(3, 3\)"),
    ],
)
def test_bad_parameters_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("axis", [0, 1])
def test_many_categories_take_the_largest_noisy_logit(axis):
    logits = data(90, 100)
    logits[3, 5:], logits[7], logits[20, 40] = -np.inf, -np.inf, np.inf
    want = np.argmax(np.asarray(random.gumbel(KEY, logits.shape)) + logits, axis)
    np.testing.assert_array_equal(jax.jit(lambda x: random.categorical(KEY, x, axis))(logits), want)


def test_bounds_of_one_element_shape_a_single_uniform_sample():
    key = random.key(0)
    assert random.uniform(key, (), minval=np.zeros((1, 1)), maxval=np.ones(1)).tolist() == [[random.uniform(key)]]
