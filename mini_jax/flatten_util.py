"""A pytree as one vector, for optimisers that want one."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from mini_jax import _ops
from mini_jax._core import dtypes as _dtypes
from mini_jax._core import tree as _tree
from mini_jax._core.array import Array as _Array
from mini_jax._core.array import to_array as _to_array
from mini_jax._core.types import ShapedArray as _ShapedArray


class _Unravel:
    """Equal for equal trees, so that it can be a static argument of `jit` without causing a new trace."""

    def __init__(self, treedef: _Any, avals: tuple[_ShapedArray, ...], dtype: _Any) -> None:
        self._key = treedef, avals, dtype

    def __call__(self, flat: _Any) -> _Any:
        treedef, avals, dtype = self._key
        flat, sizes = _to_array(flat, "The vector to unravel"), [aval.size for aval in avals]
        is_mixed = any(aval.dtype != dtype for aval in avals)
        if flat.shape != (sum(sizes),):
            raise ValueError(f"The vector to unravel must have the shape {(sum(sizes),)}, but is {flat.aval}.")
        if is_mixed and flat.dtype != dtype:
            raise TypeError(f"The tree has several dtypes, so the vector to unravel must be {dtype}, not {flat.dtype}.")
        pieces = [_ops.reshape(piece, aval.shape) for piece, aval in zip(_ops.split(flat, sizes), avals)]
        return treedef.unflatten(
            [_ops.convert(x, aval.dtype) for x, aval in zip(pieces, avals)] if is_mixed else pieces
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Unravel) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def ravel_pytree(pytree: _Any) -> tuple[_Array, _Callable[[_Any], _Any]]:
    """Returns all the leaves' elements as one vector of their common dtype, and the function that undoes that."""
    leaves, treedef = _tree.flatten(pytree)
    arrays = [_to_array(leaf, "ravel_pytree: each leaf") for leaf in leaves]
    dtype = _dtypes.result_type(*[x.dtype for x in arrays]) if arrays else _dtypes.float32
    vectors = [_ops.reshape(_ops.convert(x, dtype), (x.size,)) for x in arrays]
    flat = _ops.concatenate(vectors) if vectors else _ops.full((0,), 0, dtype)
    return flat, _Unravel(treedef, tuple(x.aval.strip_weak_type() for x in arrays), dtype)
