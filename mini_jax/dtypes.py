"""Questions about dtypes."""

from typing import Any as _Any

from mini_jax._base.errors import TypePromotionError
from mini_jax._core import dtypes as _dtypes
from mini_jax._core.dtypes import canonicalize_dtype, extended, finfo, float0, iinfo, issubdtype, prng_key, result_type


def itemsize_bits(dtype: _Any) -> int:
    """Returns the number of bits in one element, which is 4 for int4 although NumPy gives it a byte."""
    if dtype is None:
        raise ValueError("itemsize_bits needs a dtype, not None.")
    return _dtypes.bits(_dtypes.as_dtype(dtype))


def scalar_type_of(x: _Any) -> type:
    """Returns bool, int, float or complex: the Python type of an array's elements."""
    dtype = _dtypes.type_of(x)[0]
    for python_type, kind in _dtypes.PYTHON_KINDS.items():
        if _dtypes.kind(dtype).replace("u", "i") == kind:
            return python_type
    raise TypeError(f"No Python scalar corresponds to {dtype}.")


def __getattr__(name: str) -> _Any:
    if name == "bfloat16":
        return _dtypes.ml_dtypes().bfloat16
    raise AttributeError(f"mini_jax.dtypes has no attribute {name!r}")
