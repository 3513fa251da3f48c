"""The CPU's forms of reductions, sorts and selections keep ties, zeros' signs, infinities and NaN."""

import itertools

import numpy as np
import pytest
from support import data, edges

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._base import config

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DTYPES = ["float32", "float64", "bfloat16", "int32", "uint8", "int64", "float16", "bool"]


def awkward(shape, dtype):
    """Returns many ties. By turns the rows hold awkward values, no NaN, nothing above zero, and one value."""
    x = np.round(data(*shape) * 3).clip(0 if dtype == "uint8" else None, 9).astype(jnp.dtype(dtype))
    rows, rng = x.reshape(-1, shape[-1]), np.random.default_rng(0)
    odd = np.concatenate([edges(dtype), -edges(dtype)]) if "float" in dtype else edges(dtype)
    for row, choice in enumerate([odd, odd[odd == odd]]):
        places = rng.integers(0, shape[-1], 1 + shape[-1] // 50)
        rows[row::5, places] = rng.choice(choice, rows[row::5, places].shape)
    rows[2::5], rows[3::5] = np.where(rows[2::5] > 0, rows[2::5] * 0, rows[2::5]), odd[0]
    return x


def assert_as_plain(fun, *args, signs=True):
    got = jax.jit(lambda *xs: fun(*xs))(*args)
    with config.optional_passes(False):
        want = jax.jit(lambda *xs: fun(*xs))(*args)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.dtype == y.dtype
        x, y = (np.asarray(v).astype(np.float64 if "float" in v.dtype.name else v.dtype) for v in (x, y))
        np.testing.assert_array_equal(x, y)
        if signs and x.dtype.kind == "f":
            np.testing.assert_array_equal(np.signbit(x[x == 0]), np.signbit(y[y == 0]))


def each(cases, scale):
    """Returns the first two cases with a dtype each, or at full size every case with every dtype."""
    pairs = scale(zip(cases, ["float32", "bfloat16"]), itertools.product(cases, DTYPES))
    return [(*case, dtype) for case, dtype in pairs]


def test_extremes_and_their_positions(scale):
    cases = [((5, 20_000), 1), ((250, 133), 1), ((50, 700), 0), ((3, 10, 1201), (0, 2)), ((9000, 4), None)]
    for shape, axis, dtype in each(cases, scale):
        x = awkward(shape, dtype)
        names = ["max", "min", "any", "all"] + ["argmax", "argmin"] * (type(axis) is not tuple)
        got = jax.jit(lambda x: [getattr(x, name)(axis) for name in names])(x)  # noqa: B023
        for name, found in zip(names, got):
            want = getattr(x.astype(np.float64) if "float" in dtype else x, name)(axis)
            np.testing.assert_array_equal(np.asarray(found).astype(want.dtype), want, f"{name} {shape} {dtype}")


def test_the_maximum_of_both_zeros_is_positive():
    x = np.where(data(200, 200) > 0, np.float32(0), -np.float32(0))
    high, low = jax.jit(lambda x: (x.max(1), x.min(1)))(x)
    assert not np.signbit(high).any() and np.signbit(low).all()


def test_top_k(scale):
    for shape, k, dtype in each([((5, 7001), 20), ((10, 4096), 16)], scale):
        assert_as_plain(lambda x: lax.top_k(x, k), awkward(shape, dtype))  # noqa: B023


def test_sorts(scale):
    for shape, axis, dtype in each([((5, 16_501), 1), ((9, 7300), 0), ((220, 300), 1)], scale):
        x = awkward(shape, dtype)
        assert_as_plain(lambda x: (jnp.sort(x, axis), jnp.argsort(x, axis)), x)  # noqa: B023


def test_a_long_sort_by_two_keys(scale):
    if scale(True, False):
        pytest.skip("Its two loops are slow to compile.")
    x = awkward((2, 70_000), "float32")
    assert_as_plain(lambda a, b, c: lax.sort((a, b, c), num_keys=2), x[0], x[1].view("int32"), data(70_000))


def test_quantiles(scale):
    for dtype in scale(DTYPES[:1], DTYPES[:3]):
        assert_as_plain(
            lambda x: jnp.nanquantile(x, np.float32([0, 0.37, 1]), 1, method="higher"),
            awkward((100, 400), dtype),
            signs=False,
        )


def test_plain_sums_keep_nan_and_range():
    x = data(6, 2**16) * np.float32([1, 1e-30, 1e30, 0, 1, 1])[:, None]
    x[4, 77], x[5, 78] = np.nan, -np.inf
    got = jax.jit(lambda x: (jnp.maximum(x, 0).sum(1), jnp.linalg.norm(x, axis=1), x.std(1), x.max(0)))(x)
    x = x.astype(np.float64)
    for found, want in zip(got, (np.maximum(x, 0).sum(1), np.linalg.norm(x, axis=1), x.std(1), x.max(0))):
        np.testing.assert_allclose(found, want, 1e-5)


@pytest.mark.parametrize("shape", [(2**19,), (3, 180_001)])
def test_many_updates_wrap_and_drop_their_indices(shape):
    at, new = data(*shape, dtype="int32", low=-60, high=60), data(*shape)
    inside = (at >= -50) & (at < 50)
    got = jax.jit(lambda at, new: jnp.ones(50, "float32").at[at].add(new))(at, new)
    np.testing.assert_allclose(got, 1 + np.bincount(at[inside] % 50, new[inside]), 1e-6)
