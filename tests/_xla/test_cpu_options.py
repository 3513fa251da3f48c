"""Which library runs a program's convolutions."""

import numpy as np
import pytest

import mini_jax as jax
from mini_jax import lax
from mini_jax._base import config
from mini_jax._xla import cpu_options

pytestmark = pytest.mark.usefixtures("x64")


def lowered(*dtypes):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    pairs = [(np.ones((4, 32, 32, 32), dtype), np.ones((3, 3, 32, 32), dtype)) for dtype in dtypes]
    with config.optional_passes(False):
        return jax.jit(lambda pairs: [convolve(*pair) for pair in pairs]).lower(pairs)


@pytest.mark.parametrize(
    ("dtypes", "is_ynnpack"), [(["float32"], False), (["float64"], True), (["float32", "float64"], True)]
)
def test_eigen_runs_convolutions_if_it_has_a_kernel_for_each(dtypes, is_ynnpack):
    assert ("ynn_fusion" in lowered(*dtypes).compile().as_text()) == is_ynnpack


def test_the_users_choice_of_library_stands(monkeypatch):
    program = lowered("float32")
    (option,) = cpu_options.flags_for(program.as_text())
    assert "ynn_fusion" in program.compile({option: "LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"}).as_text()
    monkeypatch.setenv("XLA_FLAGS", f"--{option}=")
    assert cpu_options.flags_for(program.as_text()) == {}
