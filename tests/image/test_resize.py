import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
from mini_jax import image

FILTERS = ["linear", "cubic", "cubic-pytorch", "lanczos3", "lanczos5", "area"]
X = data(4, 6)


def centres(old, new):
    return (np.arange(new) + 0.5) * old / new


def test_nearest():
    x = data(4, 6, dtype="uint8")
    for rows, columns in [(8, 4), (3, 0)]:
        resized = image.resize(x, (rows, columns), "nearest")
        assert resized.dtype == x.dtype
        assert_close(resized, x[centres(4, rows).astype(int)][:, centres(6, columns).astype(int)])


def test_linear_is_interpolation():
    for new in (4, 13):
        check(
            lambda x, new=new: image.resize(x, (4, new), "bilinear", antialias=False),
            lambda x, new=new: np.array([np.interp(centres(6, new), np.arange(6) + 0.5, row) for row in x]),
            X,
        )


def test_area_is_the_mean():
    assert_close(image.resize(X, (2, 4), "area"), X.repeat(2, 1).reshape(2, 2, 4, 3).mean((1, 3)))


def test_cubic_reproduces_a_parabola():
    resized = image.resize(centres(8, 8) ** 2, (20,), image.ResizeMethod.CUBIC)
    assert_close(resized[5:-5], centres(8, 20)[5:-5] ** 2)


def test_lanczos_weights():
    distances = (np.arange(24) + 0.5 - 11) / 2
    weights = np.sinc(distances) * np.sinc(distances / 3) * (abs(distances) < 3)
    assert_close(image.resize(np.eye(24), (12, 24), "lanczos3")[5], weights / weights.sum())


@pytest.mark.parametrize("method", FILTERS)
@pytest.mark.parametrize("antialias", [True, False])
def test_constants_and_whole_shifts_are_kept(method, antialias):
    assert_close(image.resize(np.full((4, 6), 7), (9, 4), method, antialias), np.full((9, 4), 7))
    shifted = image.scale_and_translate(X, X.shape, [-1], np.ones(1), np.array([2.0]), method, antialias)
    outside = "edge" if method == "cubic-pytorch" and not antialias else "constant"
    assert_close(shifted, np.pad(X, [(0, 0), (2, 0)], outside)[:, :6])


@pytest.mark.parametrize("method", ["linear", "lanczos3"])
def test_gradient_in_the_translation(method, x64):
    def middle(shift):
        return image.scale_and_translate(X[0].astype(float), (6,), [0], np.array([1.2]), shift[None], method)[3]

    at = np.array(0.3)
    assert_close(jax.grad(middle)(at), (middle(at + 1e-6) - middle(at - 1e-6)) / 2e-6, tol=1e-6)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: image.resize(X, (2,), "linear"), "batch and channels"),
        (lambda: image.resize(X, (2, 2), "box"), "lanczos3"),
        (lambda: image.resize(X[:0], (2, 2), "linear"), "no pixels"),
        (lambda: image.scale_and_translate(X, (2, 2), (0, 1), [1.0], [0.0], "linear"), "each of the axes"),
        (lambda: image.scale_and_translate(X, (2, 6), (0,), [1.0], [0.0], "nearest"), "filter"),
    ],
)
def test_errors(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_pytorch_cubic_repeats_the_edge_pixels():
    # Halfway between pixels, the kernel with a = -0.75 has these four weights.
    want = np.convolve(np.pad(X[0], 2, "edge"), np.array([-3, 19, 19, -3]) / 32, "valid")
    assert_close(image.scale_and_translate(X[0], (7,), [0], [1.0], [0.5], "bicubic-pytorch", antialias=False), want)


@pytest.mark.parametrize("method", FILTERS)
@pytest.mark.parametrize("new", [10, 90])
def test_what_is_not_finite_stays_within_the_filter(method, new, tier):
    def resize(x):
        return image.resize(x, (3, new), method)

    x = data(3, 30)
    x[0, 4], x[1, 20], x[1, 21] = np.nan, np.inf, -np.inf
    weights = np.asarray(image.resize(np.eye(30), (30, new), method))
    assert np.abs(weights[weights != 0]).min() > 1e-6
    with np.errstate(invalid="ignore"):
        want = np.where(weights != 0, x[..., None] * weights, 0).sum(1)
    assert np.isfinite(want).mean() > 0.3
    assert_close(resize(x), want)


@pytest.mark.parametrize("method", FILTERS)
def test_a_whole_shift_moves_a_nan(method):
    x = np.float32([0, 1, 2, np.nan, 4, 5, 6, 7, 8])
    shifted = jax.vmap(lambda t: image.scale_and_translate(x, (9,), [0], np.ones(1), t, method))(
        np.float32([[0], [-1]])
    )
    assert_close(shifted[:, :8], np.stack([x[:8], x[1:]]))


def test_a_nan_cotangent_stays_local():
    cotangent = np.ones(16, np.float32)
    cotangent[0] = np.nan
    (back,) = jax.jit(jax.linear_transpose(lambda x: image.resize(x, (16,), "linear"), data(8)))(cotangent)
    assert_close(back[1:], np.full(7, 2))


def test_positions_do_not_drift_along_a_long_axis():
    x = data(3001)
    assert_close(
        image.resize(x, (700,), "linear", antialias=False), np.interp(centres(3001, 700), centres(3001, 3001), x)
    )
