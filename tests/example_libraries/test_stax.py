import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
from mini_jax import random
from mini_jax.example_libraries import stax

KEY, IMAGES = random.key(0), data(2, 4, 4, 3)


def run(layer, x=IMAGES):
    init, apply = layer
    shape, params = init(KEY, (-1, *x.shape[1:]))
    y = np.asarray(apply(params, x, rng=KEY))
    assert shape == (-1, *y.shape[1:])
    return y, jax.tree.map(np.asarray, params)


@pytest.mark.parametrize(("layer", "fold"), [(stax.MaxPool, np.max), (stax.SumPool, np.sum), (stax.AvgPool, np.mean)])
def test_pooling(layer, fold):
    want = fold(IMAGES.reshape(2, 2, 2, 2, 2, 3), (2, 4))
    assert_close(run(layer((2, 2), (2, 2)))[0], want)
    assert_close(run(layer((2, 2), (2, 2), spec="NCHW"), np.moveaxis(IMAGES, 3, 1))[0], np.moveaxis(want, 3, 1))


def test_average_pooling_ignores_padding():
    assert_close(run(stax.AvgPool((3, 3), padding="SAME"), np.ones_like(IMAGES))[0], np.ones_like(IMAGES))


def test_layers_with_weights():
    y, (_, (weights, bias)) = run(stax.serial(stax.Flatten, stax.Dense(5)))
    assert_close(y, IMAGES.reshape(2, -1) @ weights + bias)
    y, (kernel, bias) = run(stax.Conv(5, (4, 4)))
    assert_close(y, np.einsum("nhwc,hwco->no", IMAGES, kernel)[:, None, None] + bias)
    assert run(stax.ConvTranspose(2, (2, 2), (2, 2)))[0].shape == (2, 8, 8, 2)
    y, params = run(stax.BatchNorm(center=False))
    assert_close((y.mean((0, 1, 2)), y.std((0, 1, 2))), (np.zeros(3), np.ones(3)), 1e-4)
    assert params[0] == ()


def test_branches():
    both = stax.serial(stax.FanOut(2), stax.parallel(stax.Identity, stax.shape_dependent(lambda shape: stax.Relu)))
    assert_close(run(stax.serial(both, stax.FanInSum))[0], IMAGES + np.maximum(IMAGES, 0))
    assert_close(run(stax.serial(both, stax.FanInConcat()))[0], np.concatenate([IMAGES, np.maximum(IMAGES, 0)], -1))


def test_dropout():
    y = run(stax.Dropout(0.8), np.ones((1, 4000), np.float32))[0]
    assert set(y.flat) == {0, 1.25} and y.mean() == pytest.approx(1, abs=0.03)
    assert_close(run(stax.Dropout(0.8, "test"))[0], IMAGES)
    with pytest.raises(ValueError, match="rng=key"):
        stax.Dropout(0.8)[1]((), IMAGES)
