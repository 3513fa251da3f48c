"""Products of block-scaled operands."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
from mini_jax import lax, nn

NUMBERS = ((0,), (1,)), ((), ())


def test_scales_multiply_their_blocks():
    x, y = (data(2, rows, 8).astype(ml_dtypes.float8_e4m3fn) for rows in (3, 4))
    x_scales, y_scales = data(2, 3, 2), data(2, 4, 4)
    want = (x.astype("f") * x_scales.repeat(4, 2)) @ (y.astype("f") * y_scales.repeat(2, 2)).mT
    assert_close(nn.scaled_matmul(x, y, x_scales, y_scales), want)
    rounded = lax.scaled_dot(x, y.mT, lhs_scale=x_scales, rhs_scale=y_scales.mT)
    assert rounded.dtype == ml_dtypes.bfloat16
    assert_close(rounded, want)


@pytest.mark.parametrize(
    ("mode", "values", "stored"),
    [("mxfp8", [7, 1.04, -1.1, 0], [7, 1, -1.125, 0]), ("nvfp4", [12, 1.2, -4.6, 0.4], [12, 1, -4, 0])],
)
def test_operands_are_rounded_to_the_format(mode, values, stored):
    configs, x = [nn.get_scaled_dot_general_config(mode)] * 3, np.float32(values)[:, None]
    product = jax.jit(lambda x, y: nn.scaled_dot_general(x, y, NUMBERS, configs=configs))
    assert_close(product(x, 6 * np.eye(4, dtype="f")), 6 * np.float32([stored]))


def test_gradient_is_near_that_of_the_exact_product():
    def gradient(configs):
        loss = lambda x, y: (nn.scaled_dot_general(x, y, NUMBERS, configs=configs) * data(3, 5)).mean()  # noqa: E731
        return jax.jit(jax.grad(loss, (0, 1)))(data(40, 3), data(5, 40))

    assert_close(gradient([nn.get_scaled_dot_general_config("mxfp8")] * 3), gradient(None), 0.03)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: nn.scaled_matmul(x[0], x, x, x), "three axes"),
        (lambda x: nn.scaled_matmul(x, x, x[..., :3], x), "divides"),
        (lambda x: nn.scaled_dot_general(x, x, NUMBERS, configs=["mxfp8"] * 3), "three results"),
        (lambda x: nn.get_scaled_dot_general_config("fp8"), "'mxfp8' or 'nvfp4'"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        call(data(2, 2, 4))
