import numpy as np
import pytest
import scipy.linalg
from support import assert_close, data

import mini_jax as jax
from mini_jax.scipy.linalg import logm

COS, SIN = np.cos(3), np.sin(3)
SMOOTH = np.array(
    [
        np.eye(3),
        [[2, 1, 0], [0, 2, 1], [0, 0, 2]],
        [[COS, -SIN, 0], [SIN, COS, 0], [0, 0, 1]],
        data(3, 3, dtype="float64") + 3 * np.eye(3),
    ]
)


def test_values(x64):
    known = [
        ([[1, 1e8, 0], [0, 1, 2], [0, 0, 1]], [[0, 1e8, -1e8], [0, 0, 2], [0, 0, 0]]),
        (np.diag([1e-200, -1, 1e200]), np.diag([-200 * np.log(10), np.pi * 1j, 200 * np.log(10)])),
        *[(x, np.full((3, 3), np.nan)) for x in (np.diag([1, 0, 1]), np.full((3, 3), np.inf))],
    ]
    got = logm(np.array([*SMOOTH, *(x for x, _ in known)]))
    assert_close(got, np.array([*map(scipy.linalg.logm, SMOOTH), *(y for _, y in known)]))


def test_float32_and_the_error_estimate(scale):
    if scale(True, False):
        pytest.skip("It compiles for two seconds.")
    got, error = logm(SMOOTH[3].astype(np.float32), disp=False)
    assert got.dtype == np.complex64 and error < 1e-5
    assert_close(got, scipy.linalg.logm(SMOOTH[3]))


def test_gradient_at_repeated_eigenvalues_and_jordan_blocks(x64):
    weights = data(3, 3, dtype="float64", seed=1)
    gradient = jax.jit(jax.grad(lambda a: (logm(a).real * weights).sum()))
    for a in SMOOTH:  # The derivative is a corner of the logarithm of a block triangle.
        assert_close(gradient(a), scipy.linalg.logm(np.block([[a.T, weights], [0 * a, a.T]]))[:3, 3:].real)
