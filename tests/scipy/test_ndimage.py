import numpy as np
import pytest
import scipy.ndimage
from support import assert_close, check, data

import mini_jax as jax
from mini_jax.scipy.ndimage import map_coordinates

POINTS = data(3, 40, low=-9, high=12)


@pytest.mark.parametrize("mode", ["constant", "nearest", "wrap", "mirror", "reflect"])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_modes(mode, dtype):
    theirs = f"grid-{mode}" if mode in ("constant", "wrap") else mode
    points = POINTS / 8 if mode == "constant" else POINTS
    check(
        lambda x, at: [map_coordinates(x, at, order, mode, 3) for order in (0, 1)],
        lambda x, at: [scipy.ndimage.map_coordinates(x, at, order=order, mode=theirs, cval=3) for order in (0, 1)],
        data(4, 1, 3, dtype=dtype),
        points,
        jit=dtype == "float32",
    )


def test_slope():
    slope = jax.grad(lambda at: map_coordinates(np.float32([0, 1, 4]), [at], 1))
    assert_close([slope(0.5), slope(1.0)], [1, 3])


def test_errors():
    with pytest.raises(ValueError, match="each axis"):
        map_coordinates(data(2, 2), POINTS, 1)
    with pytest.raises(NotImplementedError, match="0 or 1"):
        map_coordinates(data(2, 2, 2), POINTS, 3)


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_weight_of_zero_leaves_out_what_is_not_finite(spoiler):
    x = np.float32([[1, spoiler, 3], [4, 5, 6]])
    check(lambda x, at: map_coordinates(x, at, 1, cval=spoiler), lambda x, at: x, x, np.indices(x.shape, "f"))
