"""Scalar types such as `float32`, questions about dtypes, and the names that are simply NumPy's."""

import builtins
import functools
from typing import Any

import numpy as np
from numpy import (
    array_repr,
    array_str,
    character,
    complexfloating,
    e,
    euler_gamma,
    flexible,
    floating,
    generic,
    get_printoptions,
    inexact,
    inf,
    integer,
    iterable,
    nan,
    newaxis,
    number,
    object_,
    pi,
    printoptions,
    set_printoptions,
    signedinteger,
    unsignedinteger,
)  # fmt: skip
from numpy.exceptions import ComplexWarning

from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import finfo, iinfo, promote_types
from mini_jax._core.typing import DTypeLike
from mini_jax.numpy._conversion import asarray

__all__ = [
    "ComplexWarning", "array_repr", "array_str", "bool", "bool_", "cdouble", "character", "complex64",
    "complex128", "complex_", "complexfloating", "csingle", "double", "e", "euler_gamma", "finfo", "flexible",
    "float16", "float32", "float64", "float_", "floating", "generic", "get_printoptions", "iinfo", "inexact", "inf",
    "int8", "int16", "int32", "int64", "int_", "integer", "iscomplexobj", "isdtype", "isrealobj", "isscalar",
    "issubdtype", "iterable", "nan", "ndarray", "newaxis", "number", "object_", "pi", "printoptions", "promote_types",
    "result_type", "set_printoptions", "signedinteger", "single", "uint", "uint8", "uint16", "uint32", "uint64",
    "unsignedinteger",
]  # fmt: skip


class _ScalarType(type):
    """The class of `float32` and the like, which stand for a dtype and make arrays when called."""

    dtype: np.dtype

    def __call__(cls, x: Any) -> Array:
        return asarray(x, cls.dtype)

    def __eq__(cls, other: object) -> builtins.bool:
        return cls is other or cls.dtype.type == other

    def __hash__(cls) -> int:
        return hash(cls.dtype.type)

    def __instancecheck__(cls, instance: Any) -> builtins.bool:
        return isinstance(instance, cls.dtype.type)


@functools.cache
def lazy_scalar_type(name: str) -> Any:
    """Returns the one scalar type of that name. Those of ml_dtypes are made on first use, as it is slow to import."""
    if name in dtypes.ML_DTYPE_NAMES and not hasattr(dtypes.ml_dtypes(), name):
        raise AttributeError(f"The dtype {name} needs a newer ml_dtypes than {dtypes.ml_dtypes().__version__}.")
    doc = f"The dtype {name}. Calling it converts a value to an array of that dtype."
    return _ScalarType(name, (), {"dtype": dtypes.as_dtype(name), "__module__": "mini_jax.numpy", "__doc__": doc})


bool = bool_ = lazy_scalar_type("bool")
int8, int16, int32, int64 = (lazy_scalar_type(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (lazy_scalar_type(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (lazy_scalar_type(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = lazy_scalar_type("complex64"), lazy_scalar_type("complex128")
int_, uint, float_, complex_ = int64, uint64, float64, complex128
single, double, csingle, cdouble = float32, float64, complex64, complex128
ndarray = Array

_KIND_NAMES = {
    "bool": dtypes.BOOL,
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": dtypes.INTEGER,
    "real floating": dtypes.FLOAT,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMBER,
}


def issubdtype(arg1: DTypeLike, arg2: DTypeLike) -> builtins.bool:
    """Whether the first type is the second or lies below it. bfloat16, fp8, int4 and keys have their places too."""
    return dtypes.issubdtype(arg1, arg2)


def isdtype(dtype: DTypeLike, kind: Any) -> builtins.bool:
    """Whether `dtype` is of a kind: a name such as "integral" or "real floating", a dtype, or a tuple of these."""
    dtype = dtypes.as_dtype(dtype)

    def matches(option: Any) -> builtins.bool:
        if isinstance(option, str):
            if option not in _KIND_NAMES:
                raise ValueError(f"isdtype: {option!r} is none of the kinds {', '.join(map(repr, _KIND_NAMES))}.")
            return dtypes.is_supported(dtype) and dtypes.kind(dtype) in _KIND_NAMES[option]
        if not isinstance(option, np.dtype | type):
            raise TypeError(f"isdtype: a kind is a name, a dtype or a tuple of those, not {option!r}.")
        return dtype == np.dtype(option)

    return any([matches(option) for option in (kind if isinstance(kind, tuple) else [kind])])


def result_type(*args: Any) -> np.dtype:
    """Returns the dtype of an operation on the given arrays, scalars or dtypes. Values never affect it."""
    return dtypes.result_type(*args)


def isscalar(element: Any) -> builtins.bool:
    """Whether `element` is a scalar. Unlike in NumPy, 0-d arrays count."""
    if hasattr(type(element), "__jax_array__"):
        element = element.__jax_array__()
    return np.isscalar(element) or (isinstance(element, Array | np.ndarray) and element.ndim == 0)


def iscomplexobj(x: Any) -> builtins.bool:
    """Whether `x` has a complex dtype, whatever its values."""
    if x is None:
        return False
    return issubdtype(x.dtype if hasattr(x, "dtype") else asarray(x).dtype, np.complexfloating)


def isrealobj(x: Any) -> builtins.bool:
    """Whether the dtype of `x` is not complex."""
    return not iscomplexobj(x)
