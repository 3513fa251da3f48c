import numpy as np
import pytest
import scipy.signal
from support import assert_close, check, data

import mini_jax as jax
from mini_jax.scipy import signal

MODES = ("full", "same", "valid")
X = data(2, 50)


def compare(results, *args, jit=False):
    check(lambda *xs: results(signal, *xs), lambda *xs: results(scipy.signal, *xs), *args, tol=1e-4, jit=jit)


@pytest.mark.parametrize(("first", "second"), [((5,), (2,)), ((2, 3), (4, 4)), ((3, 1, 4), (2, 1, 3))])
@pytest.mark.parametrize("method", ["direct", "fft"])
def test_convolution(first, second, method):
    def results(module, x, y):
        return [f(x, y, mode, method) for f in (module.convolve, module.correlate) for mode in MODES]

    dtype = "complex64" if len(first) == 1 else "float32"
    compare(results, data(*first, dtype=dtype), data(*second, dtype=dtype), jit=len(first) == 2)


def test_neither_array_need_be_the_smaller():
    compare(lambda module, x, y: [module.convolve(x, y, mode) for mode in MODES[:2]], data(2, 5), data(4, 2))


def test_fftconvolve_broadcasts_the_other_axes():
    compare(lambda module, x, y: [module.fftconvolve(x, y, mode, axes=1) for mode in MODES], data(1, 6), data(3, 4))


@pytest.mark.parametrize(("boundary", "fill"), [("fill", 0), ("fill", 2.0), ("wrap", 0), ("symm", 0)])
@pytest.mark.parametrize("kernel", [(2, 3), (6, 5)])
def test_planar_boundaries(boundary, fill, kernel):
    def results(module, x, y):
        return [f(x, y, mode, boundary, fill) for f in (module.convolve2d, module.correlate2d) for mode in MODES]

    compare(results, data(4, 5), data(*kernel))


def test_detrend():
    compare(lambda m, x: [m.detrend(x), m.detrend(x, 0, "constant"), m.detrend(x, bp=[30, 1])], X, jit=True)


@pytest.mark.parametrize(
    "options",
    [
        {"nperseg": 8},
        {"nperseg": 9, "noverlap": 6, "nfft": 12, "window": ("tukey", 0.5), "detrend": "linear", "fs": 4.0},
        {"window": np.hamming(10), "nperseg": 10, "return_onesided": False, "detrend": lambda x: 2 * x},
    ],
)
def test_spectra(options):
    def results(module, x):
        transforms = [module.stft(x, boundary=b, padded=b != "odd", **options) for b in (None, "zeros", "odd", "even")]
        powers = [
            module.welch(x.T, axis=0, **options),
            module.welch(x, scaling="spectrum", average="median", **options),
        ]
        return [*transforms, *powers, module.csd(x, x[::-1, 5:], average="median", **options)]

    compare(results, X)


@pytest.mark.parametrize("options", [{"nperseg": 8}, {"nperseg": 9, "noverlap": 6, "window": "hamming"}])
def test_istft_undoes_stft(options):
    def round_trip(x):
        return signal.istft(signal.stft(x, 2.0, axis=0, **options)[2], 2.0, freq_axis=0, **options)

    times, x = jax.jit(round_trip)(X.T)
    assert_close([times[:50], x[:, :50]], [np.arange(50) / 2, X])


def test_warnings():
    with pytest.warns(UserWarning, match="only 50 samples"):
        assert signal.welch(X)[1].shape == (2, 26)
    with pytest.warns(UserWarning, match="both are returned"):
        assert signal.welch(X + 1j, nperseg=8)[1].shape == (2, 8)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: signal.convolve(X, X[0]), "equally many"),
        (lambda: signal.convolve(X, X.T, "valid"), "fit inside"),
        (lambda: signal.correlate(X, X, "half"), "'full', 'same'"),
        (lambda: signal.convolve2d(X, X, boundary="edge"), "'wrap'"),
        (lambda: signal.detrend(X, bp=51), "break points"),
        (lambda: signal.stft(X, nperseg=8, noverlap=8), "noverlap < nperseg"),
        (lambda: signal.welch(X, window=np.ones(60)), "no longer"),
    ],
)
def test_errors(call, words):
    with pytest.raises(ValueError, match=words):
        call()
