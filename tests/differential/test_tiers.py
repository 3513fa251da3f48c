"""Random programs give the same results on the host tier, eagerly on XLA and under `jit`."""

import numpy as np
import pytest
from random_programs import differences, generate, run

import mini_jax as jax
from mini_jax._base import config


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(200 if metafunc.config.getoption("--full-size") else 3))


def is_masked_nan(step, compiled):
    """XLA compiles a product with a boolean as a choice, so that False times NaN or infinity is 0."""
    has_mask = any(getattr(x, "dtype", None) == np.bool_ for x in step.used().values())
    return has_mask and (np.asarray(step.result) != np.asarray(step.result)) & (np.asarray(compiled) == 0)


def test_the_tiers_agree(seed):
    with jax.enable_x64(seed % 3 == 0):
        steps = {position: step for position, step in enumerate(generate(seed, 20)) if step.result is not None}
        with config.eager_on_host(False):
            found = [f"eagerly on XLA: {text}" for text in differences(steps, run(jax, steps))]
        found += [f"under jit: {text}" for text in differences(steps, run(jax, steps, jax.jit), is_masked_nan)]
    if found:
        pytest.fail("\n".join(found), pytrace=False)
