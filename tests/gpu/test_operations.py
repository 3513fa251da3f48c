"""Sorts, norms and special functions in the forms that GPUs get. Without a GPU, the CPU runs those same programs."""

import numpy as np
import pytest
import scipy.special
from support import data, edges, run_as_on_gpu

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.scipy import special


def awkward(size, dtype):
    x, odd = data(size, dtype=dtype), np.concatenate([edges(dtype), -edges(dtype)])
    x[::3] = np.resize(odd, len(x[::3]))
    return x


@pytest.mark.parametrize(
    ("size", "dtype"), [(100, "float32"), (40_000, "float32"), (2000, "bfloat16"), (2000, "float16")]
)
def test_sorts_tie_both_zeros_and_put_every_nan_last(size, dtype):
    x = awkward(size, dtype)
    order = np.argsort(x.astype(np.float64), kind="stable")
    np.testing.assert_array_equal(run_as_on_gpu(jnp.argsort, x), order)
    got, want = run_as_on_gpu(jnp.sort, x).astype(np.float64), x[order].astype(np.float64)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("fun", [jnp.sort, jnp.argsort])
def test_long_float_sorts_are_radix_sorts(fun):
    if jax.default_backend() == "cpu":
        pytest.skip("Only a GPU's compiler knows CUB.")
    assert "cub" in jax.jit(fun).lower(data(2**20)).compile().as_text().lower()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_norms_neither_overflow_nor_underflow(dtype):
    x = data(73, 300, dtype=dtype) * (10.0 ** np.arange(-36, 37, dtype=np.float64))[:, None].astype(np.float32)
    x[0], x[30, 7], x[31, 7] = 0, np.inf, np.nan
    x[1:4] = x[4]
    want = np.sqrt((np.abs(x.astype(np.complex128)) ** 2).sum(1))
    np.testing.assert_allclose(run_as_on_gpu(lambda x: jnp.linalg.norm(x, axis=1), x), want, 1e-5)
    for row in (4, 36, 72):
        whole = np.resize(x[row] / 16, 70_000)
        np.testing.assert_allclose(run_as_on_gpu(jnp.linalg.norm, whole), np.linalg.norm(whole.astype(complex)), 1e-3)


X, POSITIVE, SHARE = np.linspace(-12, 12, 999), np.geomspace(0.01, 30, 999), np.linspace(0.001, 0.999, 999)
SPECIAL = {
    "ndtr": [X],
    "log_ndtr": [X],
    "ndtri": [SHARE],
    "erfinv": [SHARE],
    "i0e": [3 * X],
    "i1e": [3 * X],
    "digamma": [POSITIVE + 2],
    "gammainc": [POSITIVE, POSITIVE * (SHARE[::-1] + 0.5)],
    "betainc": [POSITIVE / 4 + 0.5, POSITIVE[::-1] / 4 + 0.5, SHARE],
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_in_float32(name, scale):
    if len(SPECIAL[name]) > 1 and jax.default_backend() == "cpu" and scale(True, False):
        pytest.skip("Its loops take seconds to compile.")
    args = [x.astype(np.float32) for x in SPECIAL[name]]
    want = getattr(scipy.special, name)(*[x.astype(np.float64) for x in args])
    np.testing.assert_allclose(run_as_on_gpu(getattr(special, name), *args), want, 5e-5, 1e-37)
