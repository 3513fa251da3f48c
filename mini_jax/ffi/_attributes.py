"""Python values as the attributes that a kernel receives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mini_jax._backend import syntax
from mini_jax._core import dtypes
from mini_jax._core.array import ArrayImpl
from mini_jax._core.tracing import Tracer, untraced

_PYTHON_TYPES = {bool: np.bool_, int: np.int64, float: np.float64}


def _array(value: np.ndarray) -> str:
    value = np.zeros(value.shape, bool) if value.dtype == dtypes.float0 else value.astype(dtypes.as_dtype(value.dtype))
    return syntax.typed_dense(value)


def _attribute(name: str, value: Any) -> str:
    if isinstance(value, str | bytes):
        return syntax.string(value)
    if isinstance(value, Mapping):
        return f"{{{attributes(value)}}}"
    if type(value).__module__.startswith("jaxlib.mlir"):
        return str(value)
    if isinstance(value := untraced(value), Tracer):
        raise TypeError(f"The attribute {name} is traced, but must be known when compiling. Pass it as an operand.")
    try:
        if isinstance(value, np.ndarray | ArrayImpl | list | tuple):
            return _array(np.asarray(value))
        typed = value if isinstance(value, np.generic) else _typed(value)
        if dtypes.kind(typed.dtype) != "c":
            digits = syntax.dense(np.asarray(typed)).removeprefix("dense<").removesuffix(">")
            return digits if typed.dtype == bool else f"{digits} : {syntax.element_type(typed.dtype)}"
    except OverflowError:
        raise OverflowError(f"The attribute {name} is {value}, which does not fit in int64.") from None
    except (TypeError, ValueError):
        pass
    raise TypeError(f"The attribute {name} must be a real number, a string, an array or a dict, not {value!r:.60}.")


def _typed(value: Any) -> np.generic:
    for python_type, numpy_type in _PYTHON_TYPES.items():
        if isinstance(value, python_type):
            return numpy_type(value)
    raise TypeError


def spelled(values: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """Returns each name and value as StableHLO. A NumPy value keeps its dtype, and a Python number has 64 bits."""
    if not all(isinstance(name, str) and name for name in values):
        raise TypeError(f"Attributes are named by strings that are not empty, but got {list(values)}.")
    return tuple([(syntax.string(name), _attribute(name, value)) for name, value in sorted(values.items())])


def attributes(values: Mapping[str, Any]) -> str:
    """Returns `"a" = 1 : i64, ...`."""
    return ", ".join(map(" = ".join, spelled(values)))
