import numpy as np
import pytest
from support import assert_close, check, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax._ops.fft import hermitian_rows

NORMS = (None, "ortho", "forward")


def signal(name, *shape):
    return data(*shape, dtype="float32" if name.startswith(("rfft", "ihfft")) else "complex64")


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
def test_one_axis(name):
    def spectra(module):
        return lambda x: [getattr(module, name)(x, *args) for args in zip((None, 3, 8), (-1, 1, 0), NORMS)]

    check(spectra(jnp.fft), spectra(np.fft), signal(name, 4, 5))


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_several_axes(name):
    def spectra(module):
        whole, planar = getattr(module, name + "n"), getattr(module, name + "2")
        return lambda x: [whole(x), whole(x, (4, 2), (3, 0), "ortho"), planar(x, norm="forward")]

    check(spectra(jnp.fft), spectra(np.fft), signal(name, 2, 3, 2, 3, 4), tol=1e-4)


def test_dtypes(x64):
    for given, spectral in [("bool", "complex64"), ("bfloat16", "complex64"), ("int64", "complex128")]:
        x = jnp.ones(4, given)
        assert jnp.fft.fft(x).dtype == jnp.fft.rfft(x).dtype == lax.fft(x, "fft", (4,)).dtype == spectral


def test_frequencies_and_shifts():
    def results(fft):
        shifted = [f(data(3, 4), axes) for f in (fft.fftshift, fft.ifftshift) for axes in (None, 0, (-1,))]
        return shifted + [f(n, 0.1) for f in (fft.fftfreq, fft.rfftfreq) for n in (1, 4, 5)]

    assert_close(results(jnp.fft), results(np.fft))


@pytest.mark.parametrize("length", [4, 5])
def test_the_form_for_accelerators_is_the_same_inverse(length):
    x = data(3, 2, 3, dtype="complex64")
    rows = np.asarray(hermitian_rows(jnp.asarray(x), (3, 2, length)))
    assert_close(np.fft.irfft(rows, length), np.fft.irfftn(x, (3, 2, length), (0, 1, 2)))
    assert not rows[..., 0].imag.any()
    assert rows[..., -1].imag.any() == length % 2


def test_gradient_of_the_energy_follows_parseval():
    x = data(6, 5)
    energy = jax.grad(lambda x: (jnp.fft.irfft2(jnp.fft.rfft2(x), x.shape) * x).sum())
    assert_close(energy(x), 2 * x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: jnp.fft.fft(x, 0), "positive length"),
        (lambda x: jnp.fft.fft(x, axis=(0, 1)), "one axis"),
        (lambda x: jnp.fft.fft(x, norm="unit"), "ortho"),
        (lambda x: jnp.fft.fft2(x, axes=(0,)), "two axes"),
        (lambda x: jnp.fft.fftn(x, axes=(0, 0)), "twice"),
        (lambda x: jnp.fft.rfft(x + 1j), "real input"),
        (lambda x: lax.fft(x, "IRFFT", (3,)), "must end in"),
        (lambda x: lax.fft(x, "DCT", (3,)), "one of FFT"),
    ],
)
def test_errors(call, words):
    with pytest.raises(ValueError, match=words):
        call(data(2, 3))
