"""Ranges and data whose differences are small beside their values, against NumPy in 64 bits."""

import numpy as np
import pytest
import scipy.signal
from support import assert_close, check, data

import mini_jax.numpy as jnp
from mini_jax import nn
from mini_jax.scipy import signal


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize("bounds", [(1000.0, 1100.0, 0.001), (-180.0, 180.0, 0.001), (3000, 9, -1), (0, 5000, 1)])
def test_arange_does_not_drift(bounds, dtype):
    start, _, step = bounds
    want = (start + step * np.arange(len(np.arange(*bounds)))).astype(jnp.dtype(getattr(jnp, dtype)))
    check(lambda: jnp.arange(*bounds, dtype=dtype), lambda: want, tol=0)


def test_grids_do_not_drift():
    assert_close([jnp.r_[1000:1100:0.01], jnp.mgrid[1000:1100:0.01]], [np.r_[1000:1100:0.01]] * 2, tol=1e-7)


@pytest.mark.parametrize(("start", "stop", "num"), [(2**24 + 1, 2**24 + 11, 11), (0, 2**31 - 1, 8), (1e9, -7, 1000)])
def test_linspace_of_integers_is_exact(start, stop, num):
    want = [int(start) + i * (stop - int(start)) // (num - 1) for i in range(num)]
    assert jnp.linspace(start, stop, num, dtype=int).tolist() == want


def test_the_step_of_a_long_float16_linspace():
    assert_close(jnp.linspace(-5e4, 5e4, 100_001, retstep=True, dtype="float16")[1], 1.0)


def scores(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


SPREADS = {
    "standardize": (nn.standardize, scores),
    "cov": (lambda x: jnp.cov(x, x[::-1]), lambda x: np.cov(x, x[::-1])),
    "corrcoef": (lambda x: jnp.corrcoef(x, x[::-1]), lambda x: np.corrcoef(x, x[::-1])),
    "detrend": (signal.detrend, scipy.signal.detrend),
    "constant": (lambda x: signal.detrend(x, type="constant"), lambda x: x - x.mean()),
    "gradient": (jnp.gradient, np.gradient),
}
TIMES = np.int32(1_700_000_000 + np.cumsum(data(50, dtype="int32", low=1, high=9)))
Y = data(50)


@pytest.mark.parametrize("x", [1e6 + data(20_001), TIMES], ids=["floats", "integers"])
@pytest.mark.parametrize(("fun", "reference"), SPREADS.values(), ids=SPREADS)
def test_a_large_offset_changes_nothing(fun, reference, x):
    check(fun, lambda x: reference(np.float64(x)), x, tol=1e-4)


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, t: [xp.var(t), xp.std(t)],
        lambda xp, t: [xp.trapezoid(Y, t), xp.gradient(Y, t), xp.interp(t + 1, t, Y), xp.polyfit(t, Y, 1)[0]],
    ],
)
def test_integer_times_keep_their_digits(use):
    check(lambda t: use(jnp, t), lambda t: use(np, np.float64(t)), TIMES)


def test_standardize_with_the_mean_given():
    check(lambda x: nn.standardize(x, mean=x.mean()), lambda x: scores(np.float64(x)), 1e4 + Y, tol=5e-3)
    check(lambda x: nn.standardize(x, mean=0.5), lambda x: (x - 0.5) / np.sqrt((x * x).mean() - 0.25 + 1e-5), Y)
    assert not nn.standardize(np.full(1001, 1e6 + 0.1, np.float32)).any()


@pytest.mark.parametrize(("size", "degree"), [(25, 2), (25, 3), (100_000, 1)])
def test_polyfit_over_years(size, degree):
    x = np.linspace(2000, 2024, size, dtype=np.float32)
    y = np.float32(((x - 2010) / 4) ** degree + data(size))
    p, covariance = jnp.polyfit(x, y, degree, cov=True)
    np.testing.assert_allclose(p, np.polyfit(np.float64(x), np.float64(y), degree), rtol=1e-3)
    # The leading coefficient's variance is the same about any origin, and NumPy needs a near one to find it.
    np.testing.assert_allclose(covariance[0, 0], np.polyfit(np.float64(x) - 2012, y, degree, cov=True)[1][0, 0], 1e-3)
