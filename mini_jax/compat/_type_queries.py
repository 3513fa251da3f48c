"""JAX's questions about sizes, types and named axes."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from mini_jax._base.context import state
from mini_jax._core import dtypes
from mini_jax._core.array import Array, to_array, typeof
from mini_jax._core.tracing import Trace
from mini_jax._core.types import ShapedArray, SymbolicDim

DimSize = int | SymbolicDim
Shape = Sequence[DimSize]
ParamDict = dict[str, Any]
array_types = {np.ndarray, *[kind for kind in np.sctypeDict.values() if dtypes.is_supported(np.dtype(kind))]}


def is_constant_dim(d: Any) -> bool:
    return isinstance(d, int | np.integer)


def is_constant_shape(s: Shape) -> bool:
    return all(map(is_constant_dim, s))


def dimension_as_value(d: Any) -> Any:
    """Returns a size as an array if it is symbolic, and otherwise as it is."""
    return to_array(d) if isinstance(d, SymbolicDim) else d


def physical_aval(aval: ShapedArray) -> ShapedArray:
    """Returns the type of the buffer that holds an array of an extended dtype, such as keys."""
    return aval.storage if aval.kind == "x" else aval


def primal_dtype_to_tangent_dtype(primal_dtype: Any) -> Any:
    return dtypes.tangent_dtype(dtypes.as_dtype(primal_dtype))


def is_weakly_typed(x: Any) -> bool:
    return (isinstance(x, Array) or type(x) in dtypes.PYTHON_KINDS) and typeof(x).weak_type


def _running() -> Iterator[Trace]:
    trace = state.trace
    while trace is not None:
        yield trace
        trace = trace.parent


def unsafe_am_i_under_a_jit() -> bool:
    """Whether operations are being recorded in a program."""
    return state.trace.stages


def unsafe_am_i_under_a_vmap() -> bool:
    return any(trace.batches for trace in _running())


def unsafe_get_axis_names() -> list[Hashable]:
    """Returns the names of the axes that collectives can refer to, outermost first."""
    return list(dict.fromkeys(name for name, *_ in state.axes))


def nonempty_axis_env() -> bool:
    return bool(state.axes)
