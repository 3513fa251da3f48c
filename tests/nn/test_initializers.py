import numpy as np
import pytest
from support import assert_close

from mini_jax import random
from mini_jax.nn import initializers

KEY = random.key(2)
SHAPE, FAN_IN, FAN_OUT = (4, 20, 80), 80, 320


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(
    ("init", "variance"),
    [
        (initializers.lecun_normal(), 1 / FAN_IN),
        (initializers.lecun_uniform(), 1 / FAN_IN),
        (initializers.he_normal(), 2 / FAN_IN),
        (initializers.he_uniform(batch_axis=0), 2 / 20),
        (initializers.glorot_normal(), 2 / (FAN_IN + FAN_OUT)),
        (initializers.glorot_uniform(in_axis=(0, 1)), 2 / (80 + 80)),
        (initializers.variance_scaling(3, "fan_out", "normal"), 3 / FAN_OUT),
        (initializers.variance_scaling(1, "fan_geo_avg", "normal"), 1 / 160),
        (initializers.normal(0.5), 0.25),
    ],
)
def test_variance(init, variance, dtype):
    weights = np.asarray(init(KEY, SHAPE, dtype))
    assert (weights.shape, weights.dtype) == (SHAPE, dtype)
    assert np.mean(abs(weights) ** 2) == pytest.approx(variance, rel=0.05)
    assert abs(weights.mean()) < 0.05 * variance**0.5


def test_constants_ranges_and_default_dtypes():
    assert initializers.zeros(None, (2,)).tolist() == [0, 0] and initializers.ones(None, (), int) == 1
    assert initializers.constant(np.arange(2), "float16")(KEY, (2, 2)).tolist() == [[0, 1]] * 2
    assert initializers.he_normal(dtype="float16")(KEY, (0, 2)).dtype == "float16"
    for init, ends in [
        (initializers.uniform(3), [0, 3]),
        (initializers.truncated_normal(2, lower=-1, upper=0), [-2, 0]),
    ]:
        weights = init(KEY, (2000,))
        assert_close([weights.min(), weights.max()], ends, 0.02)


def test_orthogonal():
    rows = np.asarray(initializers.orthogonal(2.0, column_axis=0)(KEY, (3, 2, 2))).reshape(3, 4)
    assert_close(rows @ rows.T, 4 * np.eye(3))
    kernel = np.asarray(initializers.delta_orthogonal()(KEY, (3, 4, 2, 3)))
    assert_close(kernel[1, 1] @ kernel[1, 1].T, np.eye(2))
    assert np.count_nonzero(kernel) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: initializers.he_normal()(KEY, (3,)), "no separate input and output axes"),
        (lambda: initializers.variance_scaling(1, "fan", "normal"), "mode must be one of 'fan_in'"),
        (lambda: initializers.orthogonal()(KEY, (3,)), "two axes"),
        (lambda: initializers.delta_orthogonal()(KEY, (3, 4, 2)), "no more inputs than outputs"),
    ],
)
def test_bad_shapes_and_modes_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
