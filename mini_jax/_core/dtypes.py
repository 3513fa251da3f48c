"""Element types: their kinds, the 32-bit default, and the promotion lattice.

Types from ml_dtypes are known here by name alone, because importing that package can take a second.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from mini_jax._base import config, errors
from mini_jax._base.errors import TypePromotionError

# Sets of kinds, for saying what an operation accepts. Keys and the like are "x", and float0 is "0".
BOOL, INTEGER, FLOAT, COMPLEX = "b", "iu", "f", "c"
BITS, INEXACT, REAL = BOOL + INTEGER, FLOAT + COMPLEX, INTEGER + FLOAT
NUMBER = INTEGER + INEXACT
ANY = BOOL + NUMBER

# The type of the tangent of an integer: it has no bits.
float0 = np.dtype([("float0", np.void, 0)])
bool_, int32, int64, uint32 = np.dtype(bool), np.dtype("int32"), np.dtype("int64"), np.dtype("uint32")
float16, float32, float64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")

_NARROW_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (1, 2, 4)]
_NARROW_FLOATS = """float4_e2m1fn float6_e2m3fn float6_e3m2fn float8_e3m4 float8_e4m3 float8_e8m0fnu
    float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz""".split()
ML_DTYPE_NAMES = ("bfloat16", *_NARROW_FLOATS, *_NARROW_INTEGERS)

_TRAITS: dict[str, tuple[str, int]] = {
    "bool": ("b", 8),
    "bfloat16": ("f", 16),
    **{f"int{bits}": ("i", bits) for bits in (1, 2, 4, 8, 16, 32, 64)},
    **{f"uint{bits}": ("u", bits) for bits in (1, 2, 4, 8, 16, 32, 64)},
    **{f"float{bits}": ("f", bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": ("c", bits) for bits in (64, 128)},
    **{name: ("f", int(name[5])) for name in _NARROW_FLOATS},
}
_NARROWED = {int64: int32, np.dtype("uint64"): uint32, float64: float32, complex128: complex64}
_WIDEST = {"b": bool_, "i": int64, "u": np.dtype("uint64"), "f": float64, "c": complex128}
PYTHON_KINDS: dict[type, str] = {bool: "b", int: "i", float: "f", complex: "c"}


class extended(np.generic):
    """The scalar type above all dtypes that NumPy does not know, for `issubdtype`."""


class prng_key(extended):
    """The scalar type of random keys, for `issubdtype`."""


class ExtendedDType:
    """A dtype whose elements are stored as small arrays of an ordinary one. Instances must be hashable."""

    name: str
    storage_dtype: np.dtype
    storage_shape: tuple[int, ...] = ()  # Its axes trail the array's own.
    tangent_dtype: Any = float0
    convertible = False  # Whether `astype` passes between it and a storage dtype of one element.
    type: Any = extended

    @property
    def itemsize(self) -> int:
        return self.storage_dtype.itemsize * int(np.prod(self.storage_shape))

    def zero(self) -> np.ndarray:
        """Returns the stored form of a zero tangent."""
        return np.zeros(self.storage_shape, self.storage_dtype)

    def add(self, x: Any, y: Any) -> Any:
        """Returns the sum of two cotangents of this dtype."""
        raise TypeError(f"Arrays of dtype {self.name} cannot be added.")

    def __repr__(self) -> str:
        return self.name


def ml_dtypes() -> Any:
    """Returns the ml_dtypes module, importing it on first need."""
    return importlib.import_module("ml_dtypes")


@functools.cache
def _traits(dtype: Any) -> tuple[str, int]:
    if isinstance(dtype, ExtendedDType):
        return "x", 8 * dtype.itemsize
    if dtype == float0:
        return "0", 0
    if dtype.name not in _TRAITS:
        raise TypeError(f"Arrays hold booleans and numbers, and cannot have dtype {dtype}.")
    return _TRAITS[dtype.name]


@functools.cache
def kind(dtype: Any) -> str:
    """Returns one of "biufc", "x" for an extended dtype, or "0" for float0. Raises for any other dtype."""
    return _traits(dtype)[0]


def is_supported(dtype: Any) -> bool:
    """Whether arrays can have this dtype, which is not so for strings, objects and long doubles."""
    return isinstance(dtype, ExtendedDType) or dtype == float0 or dtype.name in _TRAITS


def bits(dtype: Any) -> int:
    return _traits(dtype)[1]


def describe_kinds(kinds: str) -> str:
    names = {"b": "boolean", "i": "integer", "u": "unsigned integer", "f": "floating-point", "c": "complex"}
    words = [names[k] for k in kinds.replace("iu", "i") if k in names]
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def as_dtype(spec: Any) -> Any:
    """Returns the dtype that `spec` names, at its full width."""
    if isinstance(spec, ExtendedDType):
        return spec
    if isinstance(spec, str) and spec in ML_DTYPE_NAMES:
        ml_dtypes()  # Teaches NumPy the name.
    dtype = np.dtype(spec)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def narrow(dtype: Any) -> Any:
    """Returns the 32-bit form of a 64-bit dtype, unless 64-bit types are enabled."""
    return dtype if config.enable_x64.value else _NARROWED.get(dtype, dtype)


def permitted(dtype: Any) -> Any:
    """`narrow` for a dtype that was named, or that follows from an array's: it stays if such dtypes are allowed."""
    return dtype if config.explicit_x64_dtypes.value == "allow" else narrow(dtype)


def allowed(spec: Any, caller: str) -> Any:
    """Returns the dtype that arrays get when a user names `spec`. Raises if it is too wide and that is an error."""
    dtype = as_dtype(spec)
    kind(dtype)
    if (result := permitted(dtype)) is not dtype and config.explicit_x64_dtypes.value == "error":
        raise ValueError(
            f"{caller}: {dtype} was asked for, but 64-bit types are off and jax_explicit_x64_dtypes is 'error'. "
            f"Ask for {result}, or set jax_enable_x64."
        )
    return result


def canonicalize_dtype(dtype: Any, allow_extended_dtype: bool = False) -> Any:
    """Returns the dtype that arrays get when `dtype` is asked for: 32 bits wide, unless x64 is enabled."""
    if isinstance(dtype, ExtendedDType) and not allow_extended_dtype:
        raise ValueError(f"canonicalize_dtype takes {dtype} only with allow_extended_dtype=True.")
    return narrow(as_dtype(dtype))


def requested(spec: Any, caller: str) -> Any:
    """Returns the dtype for a user's `dtype=` argument, with a warning if it had to be narrowed."""
    if isinstance(spec, type) and spec in PYTHON_KINDS:
        return default(PYTHON_KINDS[spec])
    if hasattr(spec, "aval"):
        raise TypeError(f"{caller}: an array was given as the dtype; pass its .dtype instead.")
    if (narrowed := allowed(dtype := as_dtype(spec), caller)) is not dtype:
        errors.warn(
            f"{caller}: {dtype} was asked for, but the result is {narrowed} because 64-bit types are off. "
            "Turn them on with JAX_ENABLE_X64=1 or config.update('jax_enable_x64', True)."
        )
    return narrowed


def default(of_kind: str) -> np.dtype:
    """Returns the dtype that a Python scalar of the kind gets: `default("f")` is float32 or float64."""
    return narrow(_WIDEST[of_kind])


def to_inexact(dtype: Any) -> Any:
    """Returns the float type in which values of an integer or boolean `dtype` are computed."""
    return dtype if kind(dtype) not in BITS else float64 if bits(dtype) == 64 else float32


def to_complex(dtype: Any) -> np.dtype:
    return complex128 if to_inexact(dtype) in (float64, complex128) else complex64


def to_real(dtype: Any) -> Any:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def integer(width: int, signed: bool) -> np.dtype:
    return as_dtype(f"{'' if signed else 'u'}int{width}")


def tangent_dtype(dtype: Any) -> Any:
    of_kind = kind(dtype)
    return dtype if of_kind in INEXACT else dtype.tangent_dtype if of_kind == "x" else float0


def finfo(dtype: Any) -> Any:
    """Returns the limits of a floating-point or complex type, bfloat16 and fp8 included."""
    dtype = as_dtype(getattr(dtype, "dtype", dtype) if not isinstance(dtype, type) else dtype)
    return (ml_dtypes() if dtype.name in ML_DTYPE_NAMES else np).finfo(dtype)


def iinfo(int_type: Any) -> Any:
    """Returns the limits of an integer type, int4 and the like included."""
    dtype = as_dtype(getattr(int_type, "dtype", int_type) if not isinstance(int_type, type) else int_type)
    return (ml_dtypes() if dtype.name in ML_DTYPE_NAMES else np).iinfo(dtype)


@functools.cache
def integer_range(dtype: Any) -> tuple[int, int]:
    """Returns the least and the greatest value of an integer dtype."""
    width = bits(dtype)
    return (0, 2**width - 1) if kind(dtype) == "u" else (-(2 ** (width - 1)), 2 ** (width - 1) - 1)


def extreme(dtype: Any, largest: bool) -> Any:
    """Returns the value that no other of `dtype` is above (or below): an infinity where there is one."""
    if kind(dtype) == "b":
        return largest
    if kind(dtype) in INTEGER:
        return integer_range(dtype)[largest]
    if not np.isinf(np.array(np.inf).astype(dtype)):
        return float(finfo(dtype).max if largest else finfo(dtype).min)
    return np.inf if largest else -np.inf


def issubdtype(a: Any, b: Any) -> bool:
    """NumPy's `issubdtype`, extended to bfloat16, fp8, int4 and keys."""
    a, b = (x if isinstance(x, type) and issubclass(x, np.generic) else as_dtype(x) for x in (a, b))
    if isinstance(b, ExtendedDType):
        return a == b
    a, b = (x if isinstance(x, type) else x.type for x in (a, b))
    if a is not b and a.__name__ in ML_DTYPE_NAMES:
        a = {"f": np.floating, "i": np.signedinteger, "u": np.unsignedinteger}[_TRAITS[a.__name__][0]]
    return issubclass(a, b)


# Promotion. A node of the lattice is a dtype's name, or "i*", "f*" or "c*" for a weak type.


class _NotNumbers(TypePromotionError, TypeError):
    """Keys or float0 met another dtype. JAX raises one class or the other, depending on the operation."""


_STANDARD_EDGES = {
    "bool": ["i*"],
    "i*": ["int8", "uint8", *_NARROW_INTEGERS],
    **{f"uint{n}": [f"uint{2 * n}", f"int{2 * n}"] for n in (8, 16, 32)},
    **{f"int{n}": [f"int{2 * n}"] for n in (8, 16, 32)},
    **dict.fromkeys(("int64", "uint64"), ["f*"]),
    "f*": ["c*", "bfloat16", "float16", *_NARROW_FLOATS],
    **dict.fromkeys(("bfloat16", "float16"), ["float32"]),
    "float32": ["float64", "complex64"],
    "c*": ["complex64"],
    **dict.fromkeys(("float64", "complex64"), ["complex128"]),
}
_STRICT_EDGES = {
    weak: [*above, *(name for name, (k, _) in _TRAITS.items() if k in kinds)]
    for weak, above, kinds in (("i*", ["f*"], INTEGER), ("f*", ["c*"], FLOAT), ("c*", [], COMPLEX))
}


@functools.cache
def _at_or_above(node: str, strict: bool) -> frozenset[str]:
    edges = (_STRICT_EDGES if strict else _STANDARD_EDGES).get(node, ())
    return frozenset({node}.union(*(_at_or_above(higher, strict) for higher in edges)))


def _least_bound(nodes: set[str], strict: bool) -> str:
    bounds = frozenset.intersection(*(_at_or_above(node, strict) for node in nodes))
    for bound in bounds:
        if bounds == _at_or_above(bound, strict):
            return bound
    names = " and ".join(sorted({"i*": "int", "f*": "float", "c*": "complex"}.get(n, n) for n in nodes))
    why = "jax_numpy_dtype_promotion is 'strict'" if strict else "no type is meant to hold both"
    raise TypePromotionError(f"{names} are not converted to a common type, as {why}. Convert one with .astype().")


def _node(dtype: Any, weak: bool) -> str:
    return kind(dtype).replace("u", "i") + "*" if weak and kind(dtype) in NUMBER else dtype.name


@functools.lru_cache(4096)
def _join(types: tuple[tuple[Any, bool], ...], strict: bool, x64: bool, explicit: str) -> tuple[Any, bool]:
    all_weak = all(weak for _, weak in types)
    if len({dtype for dtype, _ in types}) == 1:
        return types[0][0], all_weak
    if any(kind(dtype) in "x0" for dtype, _ in types):
        raise _NotNumbers(f"{' and '.join(str(dtype) for dtype, _ in types)} have no common type.")
    bound = _least_bound({_node(dtype, weak and (strict or not all_weak)) for dtype, weak in types}, strict)
    if bound.endswith("*"):
        return default(bound[0]), True
    fit = permitted if any(dtype in _NARROWED for dtype, _ in types) else narrow
    return fit(as_dtype(bound)), all_weak


def join(types: Sequence[tuple[Any, bool]]) -> tuple[Any, bool]:
    """Returns the `(dtype, weak_type)` to which values of the given `(dtype, weak_type)`s are promoted."""
    strict = config.numpy_dtype_promotion.value == "strict"
    return _join(tuple(types), strict, config.enable_x64.value, config.explicit_x64_dtypes.value)


def type_of(x: Any) -> tuple[Any, bool]:
    """Returns `(dtype, weak_type)` for an array, a scalar, or anything that names a dtype."""
    if (aval := getattr(x, "aval", None)) is not None and not isinstance(x, type):
        return aval.dtype, aval.weak_type
    if of_kind := PYTHON_KINDS.get(x if isinstance(x, type) else type(x)):
        return default(of_kind), of_kind != "b"
    if x is None:
        raise ValueError("None has no dtype.")
    if not isinstance(x, type) and hasattr(x, "__jax_array__"):
        return type_of(x.__jax_array__())
    if isinstance(x, int | float | complex) and not isinstance(x, np.generic):
        return narrow(np.asarray(x).dtype), False
    if isinstance(x, type) or not hasattr(x, "dtype"):
        return allowed(x, "result_type"), False
    kind(dtype := as_dtype(x.dtype))
    fit = narrow if isinstance(x, np.ndarray | np.generic) else permitted
    return fit(dtype), getattr(x, "weak_type", False) is True


def result_type(*args: Any, return_weak_type_flag: bool = False) -> Any:
    """Returns the dtype of an operation on the given arrays, scalars or dtypes."""
    if not args:
        raise ValueError("result_type needs at least one array or dtype.")
    dtype, weak = join([type_of(float if x is None else x) for x in args])
    if weak and kind(dtype) in NUMBER:
        dtype = default(kind(dtype))
    return (dtype, weak) if return_weak_type_flag else dtype


def promote_types(a: Any, b: Any) -> np.dtype:
    """Returns the least type above `a` and `b` in the promotion lattice. Python's types count as weak."""
    nodes = {_node(as_dtype(x), isinstance(x, type) and x in PYTHON_KINDS) for x in (a, b)}
    if nodes in ({"uint32", f"int{n}"} for n in (8, 16, 32)) and config.numpy_dtype_promotion.value != "strict":
        return default("i")
    bound = _least_bound(nodes, config.numpy_dtype_promotion.value == "strict")
    return _WIDEST[bound[0]] if bound.endswith("*") else as_dtype(bound)
