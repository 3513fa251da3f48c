from support import data

from mini_jax import _ops as ops
from mini_jax._ops.fft import FftType
from primitive_cases import case


def transform(kind, shape, lengths):
    x = data(*shape, dtype="float64" if kind == FftType.RFFT else "complex128")
    return case(f"fft-{kind.name}-{lengths}", lambda x: ops.fourier(x, kind, lengths), x, signed_zeros=False)


CASES = [
    transform(FftType.FFT, (2, 5), (5,)),
    transform(FftType.IFFT, (2, 3, 2, 3), (2, 3, 2, 3)),
    transform(FftType.RFFT, (2, 5), (5,)),
    transform(FftType.RFFT, (3, 2, 3, 4), (3, 2, 3, 4)),
    transform(FftType.RFFT, (2, 0), (0,)),
    transform(FftType.IRFFT, (2, 3), (4,)),
    transform(FftType.IRFFT, (3, 2, 3, 3), (3, 2, 3, 5)),
]
