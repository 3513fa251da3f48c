"""The CPU's own lowerings of sorts and running folds give what the portable ones give."""

import pkgutil
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close, data, edges

import mini_jax as jax
from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._base import config
from mini_jax._passes import cpu

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture
def both_forms():
    def run(fun, *args):
        native = jax.jit(lambda *xs: fun(*xs))
        results, text = native(*args), native.lower(*args).as_text()
        with config.optional_passes(False):
            portable = jax.jit(lambda *xs: fun(*xs))
            assert portable.lower(*args).as_text() != text
            return zip(jax.tree.leaves(results), jax.tree.leaves(portable(*args)), strict=True)

    return run


def awkward(dtype, *shape, seed=0):
    """Returns edge values, each many times over. Half of the NaNs have their sign set."""
    values = edges(dtype)
    if values.dtype.kind not in "biu":
        values = np.concatenate([values, -values[-1:]])
    return np.random.default_rng(seed).choice(values, shape)


def assert_same(x, y):
    assert x.dtype == y.dtype
    assert_close(x, y, 0)
    if x.aval.kind == "f":
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        np.testing.assert_array_equal(np.signbit(x[x == 0]), np.signbit(y[y == 0]))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int8", "int64", "uint32", "bool", "complex64"])
def test_sorts(both_forms, dtype):
    def sorts(x, without_zeros, other):
        return [
            lax.sort(x, 0),
            lax.sort(without_zeros, 1),
            lax.sort([x, ops.iota("int32", x.shape, 1)], 1),
            lax.sort([other, x], 0, num_keys=2),
            lax.sort(x[:0], 0),
        ]

    x = awkward(dtype, 40, 60)
    for native, portable in both_forms(
        sorts, x, np.where(x == 0, x.dtype.type(1), x), awkward("int16", 40, 60, seed=1)
    ):
        assert_same(native, portable)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int8", "complex64"])
def test_running_folds(both_forms, dtype):
    def folds(x):
        chosen = [lax.cumsum, lax.cummax, lax.cummin, lax.cumprod] + [lax.cumlogsumexp] * (x.aval.kind == "f")
        return [(fold(x, i % 2, reverse=i < 2), fold(x[:0], 1)) for i, fold in enumerate(chosen)]

    x = np.random.default_rng(0).choice(np.array([1, -1, 0.5, 2]), (33, 34)).astype(dtype)
    if x.dtype.kind == "f":
        x[range(13), range(13)], x[20], x[:, 21], x[20, ::3] = edges(dtype), -0.0, -0.0, 0.0
    for native, portable in both_forms(folds, x):
        assert native.dtype == portable.dtype
        assert_close(native, portable)


def test_running_extremes_order_the_zeros(both_forms):
    x = np.float32([-0.0] * 20 + [0.0] * 10 + [-0.0] * 10)
    for native, portable in both_forms(lambda x: (lax.cummax(x), lax.cummin(-x)), x):
        assert_same(native, portable)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_long_running_sum_is_rounded_once(dtype):
    counts = data(200_000, dtype="int64", low=0, high=2 ** min(np.finfo(dtype).nmant, 44))
    np.testing.assert_array_equal(jax.jit(lax.cumsum)(counts.astype(dtype)), np.cumsum(counts).astype(dtype))


def test_the_package_imports_each_family_of_rules():
    """A test that imports one fills the tables itself, so would not notice."""
    modules = [f"{cpu.__name__}.{module.name}" for module in pkgutil.iter_modules(cpu.__path__)]
    script = f"import sys, mini_jax; print([name for name in {modules} if name not in sys.modules])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
