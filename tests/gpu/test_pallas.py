"""Native kernels against the loop, on the default device. On a CPU both are the loop, which rehearses the tests."""

import numpy as np
import pytest
from pallas_kernels import KERNELS, PROMISE, assert_same, interpreted, like, rows
from support import data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.experimental import pallas as pl
from mini_jax.experimental.pallas import triton

ON_GPU = jax.default_backend() == "gpu"


def natively(fun, *args):
    paths = pl.explain(fun, *args)
    assert paths and all(path.is_native == ON_GPU for path in paths), paths
    lowered = jax.jit(fun).lower(*args)
    assert ("xla.gpu.triton" in lowered.as_text()) == ON_GPU
    return lowered.compile()(*args)


@pytest.mark.parametrize("name", KERNELS if ON_GPU else list(KERNELS)[::30])
def test_native_kernels_give_the_results_of_the_loop(name):
    assert_same(natively(*KERNELS[name](pl.pallas_call)), interpreted(KERNELS[name]))


@pytest.mark.parametrize("precision, tolerance", [(None, 1e-1), ("high", 1e-1), ("highest", 1e-4)])
def test_products_follow_the_precision(precision, tolerance):
    x, y = data(64, 128), data(128, 64)
    fun = pl.pallas_call(lambda x, y, out: out.set(jnp.dot(x[...], y[...])), like(64, 64))
    with jax.default_matmul_precision(precision):
        assert np.abs(natively(fun, x, y) - x.astype(float) @ y).max() < tolerance


def test_many_steps_count_into_one_array():
    def kernel(x, _, counts):
        triton.atomic_add(counts, x[...], 1)

    x, zeros = data(2**18, dtype="int32", low=0, high=100), np.zeros(100, np.int32)
    specs = [pl.BlockSpec((1024,), lambda i: i), pl.no_block_spec]
    fun = pl.pallas_call(kernel, zeros, grid=256, in_specs=specs, input_output_aliases={1: 0})
    np.testing.assert_array_equal(natively(fun, x, zeros), np.bincount(x, minlength=100))


def test_a_step_reads_what_its_other_threads_wrote():
    def kernel(x, out):
        out[...] = x[...]
        out[...] = out[...].T + out[::-1]

    x = data(200, 64, 64)
    fun = pl.pallas_call(kernel, like(200 * 64, 64), grid=200, in_specs=[rows(64, 64)], out_specs=rows(64, 64))
    np.testing.assert_array_equal(natively(fun, x.reshape(-1, 64)).reshape(x.shape), x.transpose(0, 2, 1) + x[:, ::-1])


def test_a_kernel_that_revisits_its_output_keeps_its_order():
    def kernel(x, out):
        pl.when(pl.program_id(0) == 0)(lambda: out.set(0.0))
        out[...] = out[...] / 2 + x[...]

    x = data(4, 128)
    fun = pl.pallas_call(kernel, like(1, 128), grid=4, in_specs=[rows(1, 128)], compiler_params=PROMISE)
    assert not pl.explain(fun, x)[0].is_native
    np.testing.assert_allclose(fun(x)[0], 2.0 ** np.arange(-3, 1) @ x, atol=1e-5)
