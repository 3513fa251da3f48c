import numpy as np
import pytest
import scipy.ndimage
from support import assert_close, check, data

import mini_jax as jax
from mini_jax.scipy.ndimage import gaussian_filter, gaussian_filter1d, map_coordinates, spline_filter

POINTS = data(3, 40, low=-9, high=12)
MODES = "constant nearest wrap mirror reflect grid-constant grid-wrap grid-mirror".split()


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
    with pytest.raises(NotImplementedError, match="from 0 to 5"):
        map_coordinates(data(2, 2, 2), POINTS, 6)
    with pytest.raises(jax.errors.ConcretizationTypeError, match="give radius"):
        jax.jit(gaussian_filter)(POINTS, 1.0)
    for options, message in [
        ({"sigma": -1}, "not negative"),
        ({"sigma": [1, 2, 3]}, "each of the 2 filtered axes"),
        ({"sigma": 1, "order": -1}, "order must not be negative"),
        ({"sigma": 1, "mode": "edge"}, "no mode 'edge'"),
        ({"sigma": 1, "axes": [0, 0]}, "repeated axis"),
        ({"sigma": 1, "output": POINTS}, "not an array"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            gaussian_filter(POINTS, **options)


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_weight_of_zero_leaves_out_what_is_not_finite(spoiler):
    x = np.float32([[1, spoiler, 3], [4, 5, 6]])
    check(lambda x, at: map_coordinates(x, at, 1, cval=spoiler), lambda x, at: x, x, np.indices(x.shape, "f"))


@pytest.mark.parametrize(
    ("mode", "order", "prefilter"),
    [*[(mode, 3, True) for mode in MODES], ("nearest", 3, False), ("wrap", 2, True), ("mirror", 4, True),
     ("grid-constant", 5, True)],
)  # fmt: skip
def test_splines(mode, order, prefilter, x64):
    x, points = data(16, dtype="float64"), np.r_[data(40, low=-20, high=40), -15, 0, 15, 30][None]
    want = scipy.ndimage.map_coordinates(x, points, None, order, mode, 3, prefilter)
    assert_close(map_coordinates(x, points, order, mode, 3, prefilter), want)


def test_cubic_images():
    x, points = data(5, 4, dtype="uint8", high=256), POINTS[:2] / 3
    assert_close(map_coordinates(x, points), scipy.ndimage.map_coordinates(x, points))
    assert_close(spline_filter(x), scipy.ndimage.spline_filter(x), 1e-4)


def test_cubic_derivatives_are_those_of_a_cubic():
    cubic = (np.arange(41, dtype=np.float32) - 20) ** 3
    curvature = jax.grad(jax.grad(lambda at: map_coordinates(cubic, [at])))
    assert_close(jax.vmap(curvature)(np.float32([20.5, 22])), [3, 12], 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        *[{"sigma": 2.2, "mode": mode, "cval": 3, "axes": 0} for mode in MODES[:5]],
        {"sigma": (1, 0.7), "order": (1, 3), "mode": ("grid-wrap", "grid-mirror"), "radius": (None, 2)},
        {"sigma": (0, 1), "order": 2, "truncate": 2},
    ],
    ids=str,
)
def test_gaussian_filter(options):
    x = data(4, 7)
    assert_close(gaussian_filter(x, **options), scipy.ndimage.gaussian_filter(x, **options))


def test_gaussian_filter_of_other_data():
    levels = np.r_[data(12, dtype="uint8", high=256), [255] * 12].astype(np.uint8)
    got = gaussian_filter1d(levels, 1.3)
    assert got.dtype == np.uint8 and got[-1] == 255
    assert_close(got[:12], scipy.ndimage.gaussian_filter1d(levels, 1.3)[:12])
    z = data(40, dtype="complex64")
    z[20] = np.nan
    assert_close(gaussian_filter1d(z, 1), scipy.ndimage.gaussian_filter1d(z, 1))


def test_gaussian_filter_is_differentiable_in_sigma(x64):
    x, sigmas = data(9, dtype="float64"), np.array([0.8, 2.0])
    slope = jax.grad(lambda sigma: gaussian_filter(x, sigma, radius=6)[1])
    want = [[scipy.ndimage.gaussian_filter(x, s + h, radius=6)[1] for h in (-1e-6, 1e-6)] for s in sigmas]
    assert_close(jax.jit(jax.vmap(slope))(sigmas), np.diff(want)[:, 0] / 2e-6, 1e-8)
