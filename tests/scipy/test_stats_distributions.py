"""The distributions and sample statistics against SciPy."""

import math
import pickle

import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from support import data

import mini_jax as jax
from mini_jax.scipy import stats

NAN = math.nan
POINTS, COUNTS = [-6, -1, 0, 0.2, 0.75, 1, 2.5, 9, NAN], [-1, 0, 1, 2, 7, 30, NAN]
SHAPE, CHANCE = [-1, 0.5, 1, 3, 40, NAN], [-0.1, 0.01, 0.6, 1, NAN]
PARAMETERS = {
    **dict.fromkeys("norm cauchy expon laplace logistic gumbel_l gumbel_r uniform".split(), []),
    **dict.fromkeys("pareto gamma chi2 t gennorm vonmises poisson".split(), [SHAPE]),
    **dict.fromkeys(["bernoulli", "geom"], [CHANCE]),
    **dict.fromkeys(["binom", "nbinom"], [[1, 7, 60], CHANCE]),
    "beta": [SHAPE, SHAPE],
    "betabinom": [[0, 7, 60], SHAPE, SHAPE],
    "truncnorm": [[-math.inf, -2, 0.5, 8], [0.3, 10, math.inf]],
    "wrapcauchy": [[-1, 0.3, 0.99]],
}
# These reach the same kernels as functions that are checked, and each would compile anew.
REPEATS = {"chi2.logcdf", "chi2.logsf", "gamma.logcdf", "beta.logsf"}
MEMBERS = [f"{name}.{member}" for name in PARAMETERS for member in getattr(stats, name).__all__ if member != "entropy"]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("path", [path for path in MEMBERS if path not in REPEATS])
def test_standard_forms(path, x64):
    name, member = path.split(".")
    module = getattr(stats, name)
    points = (
        [-0.5, 1e-9, 0.3, 0.5, 0.98, NAN] if member in ("ppf", "isf") else COUNTS if "pmf" in module.__all__ else POINTS
    )
    args = [x.ravel().astype(float) for x in np.meshgrid(points, *PARAMETERS[name])]
    got, want = (getattr(getattr(library, name), member)(*args) for library in (stats, scipy.stats))
    if path == "truncnorm.isf":  # SciPy's loses digits in the tail, where its ppf does not.
        want = -scipy.stats.truncnorm.ppf(args[0], -args[2], -args[1])
    assert_allclose(got, want, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("member", ["pdf", "logpdf", "cdf", "ppf"])
def test_location_and_scale(member, tier):
    x, scale = np.float32([0.1, 0.8])[:, None], np.float32([-1, 0, 0.5, 3])
    with np.errstate(all="ignore"):
        want = getattr(scipy.stats.pareto, member)(x, 2, -1, scale)
    assert_allclose(getattr(stats.pareto, member)(x, b=2, scale=scale, loc=-1), want, rtol=1e-5)


@pytest.mark.parametrize(
    ("fun", "x", "want"),
    [
        (lambda x: stats.gamma.pdf(x, 2), 0.0, 1),
        (lambda x: stats.gamma.logpdf(x, 1), 0.0, -1),
        (lambda x: stats.beta.pdf(x, 2, 2), 1.0, -6),
        (lambda mu: stats.poisson.pmf(1, mu), 0.0, 1),
        (lambda p: stats.binom.logpmf(0, 5, p), 0.0, -5),
        (lambda a: stats.gamma.pdf(-1, a), 2.0, 0),
        (lambda s: stats.norm.cdf(math.inf, 0, s), 2.0, 0),
        (lambda s: stats.truncnorm.logpdf(0, 0, math.inf, 0, s), 2.0, -0.5),
        (lambda x: stats.gennorm.cdf(x, 2), 0.0, 1 / math.sqrt(math.pi)),
        (lambda kappa: stats.vonmises.logpdf(1, kappa), 0.0, math.cos(1)),
        (stats.gumbel_r.pdf, -200.0, 0),
        (stats.cauchy.logpdf, 1e30, -2e-30),
    ],
)
def test_slopes_at_the_edges(fun, x, want):
    assert_allclose(jax.grad(fun)(x), want, rtol=1e-5)


def test_densities_with_large_parameters_in_float32():
    assert_allclose(stats.poisson.pmf(1e6, 1.001e6), scipy.stats.poisson.pmf(1e6, 1.001e6), rtol=1e-6)
    assert_allclose(stats.beta.pdf(0.5, 1e6, 1e6), scipy.stats.beta.pdf(0.5, 1e6, 1e6), rtol=1e-6)
    x, alpha = np.array([0.25, 0.75]), np.array([1e5, 3e5])
    assert_allclose(stats.dirichlet.pdf(x, alpha), scipy.stats.dirichlet.pdf(x, alpha), rtol=1e-5)
    assert_allclose(jax.grad(stats.dirichlet.logpdf)(x, alpha), (alpha - 1) / x, rtol=1e-5)
    assert_allclose(stats.t.logpdf(1.5, math.inf), scipy.stats.norm.logpdf(1.5), rtol=1e-6)


def test_poisson_entropy():
    mu = np.float32([0.01, 3, 99, 120])
    assert_allclose(stats.poisson.entropy(mu), scipy.stats.poisson.entropy(mu.astype(float)), rtol=1e-6)


def test_vector_distributions():
    x, alpha = np.float32([[0.2, 0], [0.3, 0.5], [0.5, 0.5]]), np.float32([1, 2, 3])
    assert_allclose(stats.dirichlet.pdf(x[:2], alpha), scipy.stats.dirichlet.pdf(x.astype(float)[:2], alpha), rtol=1e-5)
    counts, p = np.array([[1, 0, 3], [2, 2, 0], [1, 1, 1]]), np.array([0.25, 0.25, 0.5])
    assert_allclose(stats.multinomial.pmf(counts, 4, p), scipy.stats.multinomial.pmf(counts, 4, p), rtol=1e-5)
    samples, roots = data(4, 2, 3), data(2, 3, 5)
    covs = roots @ roots.mT
    want = [scipy.stats.multivariate_normal.logpdf(samples[:, i], alpha, covs[i]) for i in range(2)]
    assert_allclose(stats.multivariate_normal.logpdf(samples, alpha, covs), np.transpose(want), rtol=1e-4)


def test_gaussian_kde():
    dataset, points, weights = data(2, 20), data(2, 3), data(20, low=0.1, high=1)
    kde, reference = (library.gaussian_kde(dataset, "silverman", weights) for library in (stats, scipy.stats))
    assert_allclose(jax.jit(lambda kde: kde(points))(kde), reference(points), rtol=1e-4)
    assert_allclose(kde.integrate_kde(kde), reference.integrate_kde(reference), rtol=1e-4)
    assert kde.resample(jax.random.key(0), (5,)).shape == (2, 5)
    with pytest.raises(ValueError, match="points must have the shape"):
        kde(data(3, 4))


@pytest.mark.parametrize("nan_policy", ["propagate", "omit"])
def test_sample_statistics(nan_policy):
    a, options = np.float32([[3, 1, 3, 1, 2], [NAN, 5, NAN, 4, 6]]), {"axis": 1, "nan_policy": nan_policy}
    assert_allclose(stats.mode(a, **options), scipy.stats.mode(a, **options))
    assert_allclose(stats.sem(a, **options), scipy.stats.sem(a, **options), rtol=1e-5)
    for method in ("average", "min", "max", "dense", "ordinal"):
        assert_allclose(stats.rankdata(a, method, **options), scipy.stats.rankdata(a, method, **options))


def test_functions_behave_like_ordinary_ones():
    assert pickle.loads(pickle.dumps(stats.norm.logpdf)) is stats.norm.logpdf
    with pytest.raises(TypeError, match=r"gamma.pdf\(x, a, loc=0, scale=1\): missing"):
        stats.gamma.pdf(1.0)
