import pytest
from pallas_kernels import KERNELS, assert_same, interpreted
from triton_evaluator import as_on_cuda

from mini_jax.experimental import pallas as pl


@pytest.mark.parametrize("name", KERNELS)
def test_native_kernels_give_the_results_of_the_loop(name):
    fun, *args = KERNELS[name](pl.pallas_call)
    paths = pl.explain(fun, *args, platform="cuda")
    assert paths and all(path.is_native for path in paths), paths
    assert_same(as_on_cuda(fun, *args), interpreted(KERNELS[name]))
