"""Every primitive, and its derivative, gives on the default device what it gives on the CPU.

Without `--full-size` only a sample is taken, since on a CPU this is a rehearsal.
"""

import numpy as np
import primitive_cases
import pytest
from support import assert_close

import mini_jax as jax

ON_CPU_MESH = "-devices", "-integers", "-reshard", "-constraint"
CASES = {
    name: case
    for name, case in primitive_cases.all_cases().items()
    if not (name.startswith("collectives") and name.endswith(ON_CPU_MESH))
}


def pytest_generate_tests(metafunc):
    names = list(CASES)[:: 1 if metafunc.config.getoption("--full-size") else 100]
    metafunc.parametrize("case", [CASES[name] for name in names], ids=names)


@pytest.mark.usefixtures("x64")
def test_values_and_gradients_are_the_cpus(case):
    smooth = [i for i, x in enumerate(case.args) if x.dtype.name in ("float64", "complex128")]

    def size(*args):
        results = jax.tree.leaves(case.fun(*args))
        return sum([(abs(y) ** 2).sum() for y in results if y.aval.kind in "fc"], np.float64(0)), results

    def on(device):
        with jax.default_device(device), jax.default_matmul_precision("highest"):
            fun = jax.grad(size, smooth, has_aux=True) if smooth else case.fun
            return jax.device_get(jax.jit(fun)(*case.args))

    got, want = on(jax.devices()[0]), on(jax.devices("cpu")[-1])
    assert_close(got, want, case.tol or (1e-9 if smooth and all(x.dtype.itemsize >= 8 for x in case.args) else None))
