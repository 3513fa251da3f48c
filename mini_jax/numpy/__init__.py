"""NumPy's API, on arrays that can be differentiated, batched and compiled."""

import importlib as _importlib
import typing as _typing

from mini_jax._core import dtypes as _dtypes
from mini_jax.numpy._arithmetic import *
from mini_jax.numpy._array_api import *
from mini_jax.numpy._bessel import *
from mini_jax.numpy._bit_packing import *
from mini_jax.numpy._calculus import *
from mini_jax.numpy._conversion import *
from mini_jax.numpy._convolution import *
from mini_jax.numpy._creation import *
from mini_jax.numpy._cumulative import *
from mini_jax.numpy._diagonals import *
from mini_jax.numpy._dlpack import *
from mini_jax.numpy._einsum import *
from mini_jax.numpy._files import *
from mini_jax.numpy._grids import *
from mini_jax.numpy._histograms import *
from mini_jax.numpy._index_arrays import *
from mini_jax.numpy._indexing import *
from mini_jax.numpy._joining import *
from mini_jax.numpy._logic import *
from mini_jax.numpy._moments import *
from mini_jax.numpy._padding import *
from mini_jax.numpy._polynomials import *
from mini_jax.numpy._products import *
from mini_jax.numpy._quantiles import *
from mini_jax.numpy._ranges import *
from mini_jax.numpy._rearranging import *
from mini_jax.numpy._reductions import *
from mini_jax.numpy._rounding import *
from mini_jax.numpy._scalar_types import *
from mini_jax.numpy._selecting import *
from mini_jax.numpy._sets import *
from mini_jax.numpy._shapes import *
from mini_jax.numpy._sorting import *
from mini_jax.numpy._take import *
from mini_jax.numpy._transcendental import *
from mini_jax.numpy._ufunc import *
from mini_jax.numpy._vectorize import *
from mini_jax.numpy._where import *
from mini_jax.numpy._windows import *

# isort: split
from mini_jax.numpy import _methods  # Attaches the functions above to `Array`.

if _typing.TYPE_CHECKING:
    from numpy import can_cast, dtype

    from mini_jax.numpy import fft, linalg

_TAKE_DTYPE_NAMES = "can_cast", "dtype"  # NumPy's own, which know "bfloat16" only once ml_dtypes has been imported.


def __getattr__(name: str) -> _typing.Any:
    if name in ("fft", "linalg"):
        return _importlib.import_module(f"mini_jax.numpy.{name}")
    if name in _dtypes.ML_DTYPE_NAMES:
        return _importlib.import_module("mini_jax.numpy._scalar_types").lazy_scalar_type(name)
    if name in _TAKE_DTYPE_NAMES:
        _dtypes.ml_dtypes()
        return globals().setdefault(name, getattr(_importlib.import_module("numpy"), name))
    if name == "__all__":
        return [each for each in __dir__() if not each.startswith("_")]
    raise AttributeError(f"mini_jax.numpy has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_TAKE_DTYPE_NAMES, "bfloat16", "fft", "linalg"})
