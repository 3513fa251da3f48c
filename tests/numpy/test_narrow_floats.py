"""Results that fit in a narrow float, although a step on the way to them would not."""

import numpy as np
import pytest
import scipy.signal
import scipy.special
from support import assert_close, check, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import nn
from mini_jax.scipy import signal

LONG, LARGE = data(70_000, dtype="float16", low=0, high=0.05), data(6, dtype="float16", low=3e4, high=6e4)
LOG_LENGTH = np.log(LONG.size)


def attend(x):
    keys = jnp.zeros((x.size, 1, 1), x.dtype)
    return nn.dot_product_attention(keys[:1], keys, x[:, None, None]).reshape(())


CASES = {
    "softmax": (nn.softmax, scipy.special.softmax, LONG),
    "log_softmax": (nn.log_softmax, scipy.special.log_softmax, LONG),
    "logsumexp": (nn.logsumexp, scipy.special.logsumexp, LONG),
    "weighted": (lambda x: nn.logsumexp(x, b=x + 1), lambda x: scipy.special.logsumexp(x, b=x + 1), LONG),
    "logmeanexp": (nn.logmeanexp, lambda x: scipy.special.logsumexp(x) - LOG_LENGTH, LONG),
    "attention": (attend, np.mean, np.full(40_000, 3e4, np.float16)),
    "standardize": (nn.standardize, lambda x: (x - x.mean()) / x.std(), LARGE),
    "norm": (lambda x: jnp.linalg.norm(x + 1, 3), lambda x: np.linalg.norm(x + 1, 3), LONG),
    "detrend": (signal.detrend, scipy.signal.detrend, LONG),
    "polyfit": (lambda x: jnp.polyfit(x, x[::-1] / 4, 1), lambda x: np.polyfit(x, x[::-1] / 4, 1), LARGE),
    "polyval": (lambda p: jnp.polyval(p, 0.5), lambda p: np.polyval(p, 0.5), np.float16([6e4, 6e4, -3e4])),
    "cross": (lambda x: jnp.cross(x, x + 8), lambda x: np.cross(x, x + 8), np.float16([300, 400, 500])),
    "max": (jnp.max, np.max, np.ones_like(LONG)),
    "sinc": (jnp.sinc, np.sinc, np.float16([0.5, 100.5, 3e4])),
    "det": (jnp.linalg.det, np.linalg.det, np.float16([[300, 310], [320, 330]])),
    "resize": (lambda x: jax.image.resize(x, (1,), "area"), lambda x: x.mean()[None], LONG),
    "geomspace": (lambda x: jnp.geomspace(x[0], x[1], 9), lambda x: np.geomspace(x[0], x[1], 9), LARGE),
}


@pytest.mark.parametrize(("fun", "reference", "x"), CASES.values(), ids=CASES)
def test_float16_values_and_gradients(fun, reference, x):
    def total(x):
        return 64 * fun(x).astype(np.float32).ravel()[::2].sum() / max(1, want.size // 10_000)

    got, want = fun(x), reference(x.astype(np.float64))
    assert got.dtype == np.float16
    np.testing.assert_allclose(np.float64(got), want, atol=4e-3 * np.abs(want).max() + 6e-8)
    slope = jax.jit(jax.grad(total))
    wide = np.float64(slope(x.astype(np.float32)))
    fits = np.abs(wide) < 6e4
    np.testing.assert_allclose(np.float64(slope(x))[fits], wide[fits], atol=1e-2 * np.abs(wide[fits]).max() + 1e-6)


@pytest.mark.parametrize(
    ("dtype", "size", "counted_in"),
    [
        ("float16", 2048, "float16"),
        ("float16", 2049, "float32"),
        ("bfloat16", 256, "bfloat16"),
        ("bfloat16", 70_001, "float32"),
        ("float8_e4m3fn", 501, "float32"),
    ],
)
def test_histograms_count_exactly(dtype, size, counted_in):
    x = jnp.ones(size, dtype)
    for weights in (None, x):
        counts, edges = jnp.histogram(x, 2, (0, 4), weights)
        assert (counts.tolist(), counts.dtype.name, edges.dtype.name) == ([size, 0], counted_in, dtype)
        assert jnp.histogram2d(x, x, 1, weights=weights)[0].tolist() == [[size]]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float16", "bfloat16"])
def test_bincount_of_many_narrow_weights(dtype):
    assert jnp.bincount(jnp.zeros(70_001, "uint8"), jnp.ones(70_001, dtype)).tolist() == [70_001]
    assert jnp.bincount(jnp.zeros(100, "uint8"), jnp.ones(100, dtype)).dtype.name == dtype


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_positions_are_not_rounded_to_the_float_beside_them(dtype):
    positions, x = jnp.arange(9000), jnp.array(8192, dtype)
    assert [jnp.searchsorted(positions, x), (positions < x).sum(), jnp.digitize(x, positions) - 1] == [8192] * 3


def test_histogram_of_more_samples_than_float32_counts():
    shape = jax.eval_shape(lambda x: jnp.histogram(x)[0], jax.ShapeDtypeStruct((2**24 + 1,), np.float32))
    assert shape.dtype == np.int32


@pytest.mark.parametrize(
    "options", [{"bins": 7}, {"bins": 3000, "range": (0, 1e5)}, {"bins": np.float32([0, 0.01, 1e5])}]
)
def test_edges_are_not_rounded_to_the_data(options):
    check(lambda x: jnp.histogram(x, **options), lambda x: np.histogram(np.float64(x), **options), LONG, tol=1e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_floor_division_rounds_once(dtype):
    x, y = data(500, dtype=dtype, low=50, high=250), data(500, dtype=dtype, low=1, high=2)
    assert_close(jnp.floor_divide(x, y), np.float64(x) // np.float64(y), tol=0)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "use",
    [
        lambda xp, x: x / 70_000,
        lambda xp, x: 1e5 / x,
        lambda xp, x: 1e-8 * x,
        lambda xp, x: xp.multiply(x / 60_000 / 1000, 1e6),
        lambda xp, x: xp.divide(x, 1e6),
    ],
)
def test_float16_scaled_by_a_number_that_it_cannot_hold(use, wrap):
    x = np.float16([60_000, -30_000])
    got = wrap(lambda x: use(jnp, x))(jnp.asarray(x))
    assert got.dtype == np.float16
    np.testing.assert_allclose(got, use(np, x.astype(np.float64)), rtol=2e-3)
