import pytest
import scipy.fft
from support import check, data

from mini_jax.scipy import fft


@pytest.mark.parametrize("type", [1, 2, 3, 4])
def test_one_axis(type):
    def results(module):
        cases = [(None, -1, None), (2, 0, "ortho"), (7, 1, "forward"), (3, 0, "ortho")] + [(1, 0, None)] * (type > 1)
        return lambda x: [f(x, type, *case) for f in (module.dct, module.idct) for case in cases]

    check(results(fft), results(scipy.fft), data(3, 4), jit=False)


@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_several_axes(dtype):
    def results(module):
        return lambda x: [module.dctn(x, s=(2, 5)), module.idctn(x, axes=(2, 0), norm="ortho")]

    check(results(fft), results(scipy.fft), data(2, 3, 4, dtype=dtype), tol=1e-4, jit=dtype == "int32")


def test_errors():
    for options, words in [({"type": 5}, "1, 2, 3 or 4"), ({"type": 1, "n": 1}, "too short"), ({"norm": "x"}, "ortho")]:
        with pytest.raises(ValueError, match=words):
            fft.dct(data(3), **options)
