"""Coordinate grids, and arrays written with slice notation."""

from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.sharing import new_result
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_shape, replaced
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.promotion import as_arrays, promote_dtypes
from mini_jax._transforms.vmap import vmap
from mini_jax.numpy._conversion import asarray
from mini_jax.numpy._joining import concatenate
from mini_jax.numpy._ranges import arange, linspace
from mini_jax.numpy._shapes import moveaxis

__all__ = ["c_", "fromfunction", "meshgrid", "mgrid", "ogrid", "r_"]


@new_result
def meshgrid(*xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> list[Array]:
    """Returns each vector spread over the grid that they span. "xy" swaps the first two axes, and "ij" does not.

    Arrays never change, so `copy` is moot.
    """
    vectors = as_arrays("meshgrid", *xi)
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}.")
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(f"meshgrid takes vectors, not {' and '.join(str(x.aval) for x in vectors)}.")
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = tuple([vectors[axis].size for axis in axes])
    return [
        ops.broadcast_in_dim(x, replaced((1,) * len(shape), axis, x.size) if sparse else shape, [axis])
        for x, axis in zip(vectors, axes)
    ]


def fromfunction(function: Callable, shape: Any, *, dtype: DTypeLike = float, **kwargs: Any) -> Any:
    """Returns `function(i, j, ..., **kwargs)` at each index of `shape`.

    Unlike NumPy's, it maps `function` over scalar indices with `vmap`, so the axes of its results come last.
    """
    shape, dtype = canonicalize_shape(shape, "fromfunction"), dtypes.requested(dtype, "fromfunction")

    def mapped(*indices: Array) -> Any:
        if len(indices) == len(shape):
            return function(*indices, **kwargs)
        return vmap(lambda index: mapped(*indices, index))(ops.iota(dtype, (shape[len(indices)],)))

    return mapped()


def _range(key: Any, caller: str) -> Array:
    """Returns the values that a slice stands for."""
    if not isinstance(key, slice):
        raise TypeError(f"{caller} takes ranges, written start:stop, start:stop:step or start:stop:5j, not {key!r}.")
    why = f"{caller} needs the bounds and steps of its ranges, as they decide the shape."
    start, stop = (0 if bound is None else concrete(bound, why) for bound in (key.start, key.stop))
    step = concrete(key.step, why)
    if step is not None and dtypes.kind(dtypes.result_type(step)) == "c":
        return linspace(start, stop, int(abs(step)))
    return arange(start, stop, step)


class _Grid:
    def __init__(self, name: str, doc: str) -> None:
        self._name, self.__doc__ = name, doc

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        if not isinstance(key, tuple):
            return _range(key, self._name)
        with config.numpy_dtype_promotion("standard"):
            vectors = promote_dtypes(self._name, *[_range(item, self._name) for item in key]) if key else []
        grids = meshgrid(*vectors, sparse=self._name == "ogrid", indexing="ij")
        return grids if self._name == "ogrid" else ops.stack(grids) if grids else arange(0)


mgrid = _Grid(
    "mgrid", "`mgrid[a:b, c:d:5j]` stacks the coordinates of a grid. A step of 5j means 5 points, ends included."
)
ogrid = _Grid("ogrid", "`ogrid[a:b, c:d:5j]` is like `mgrid`, but gives a list of arrays that broadcast to the grid.")


class _Joiner:
    def __init__(self, name: str, layout: tuple[int, int, int], doc: str) -> None:
        self._name, self._layout, self.__doc__ = name, layout, doc

    def _parse(self, directive: str) -> tuple[int, ...]:
        """Returns the axis to join along, the least rank, and where the axes of an item of lower rank go."""
        if directive in ("r", "c"):
            return self._layout
        try:
            given = tuple(map(int, directive.split(",")))
        except ValueError:
            given = ()
        if not 1 <= len(given) <= 3:
            raise ValueError(f"{self._name}: a directive is 'r', 'c' or 'axis,ndmin,position', not {directive!r}.")
        return given + self._layout[len(given) :]

    def __getitem__(self, key: Any) -> Array:
        items = list(key) if isinstance(key, tuple) else [key]
        directive = items.pop(0) if items and isinstance(items[0], str) else None
        axis, rank, position = self._layout if directive is None else self._parse(directive)
        parts = []
        for item in items:
            if isinstance(item, str):
                raise ValueError(f"{self._name}: only the first item can be a directive such as {item!r}.")
            x = _range(item, self._name) if isinstance(item, slice) else asarray(item)
            if (added := rank - x.ndim) > 0:
                first = position + added + 1 if position < 0 else position
                x = moveaxis(ops.expand_dims(x, range(added)), range(added, rank), range(first, first + x.ndim))
            parts.append(x)
        result = concatenate(parts, axis)
        if directive in ("r", "c") and result.ndim == 1:
            return ops.expand_dims(result, [int(directive == "c")])
        return result

    def __len__(self) -> int:
        return 0


r_ = _Joiner(
    "r_", (0, 1, -1), "`r_[0, 1:5, x]` joins scalars, ranges and arrays along the first axis, as NumPy's does."
)
c_ = _Joiner("c_", (-1, 2, 0), "`c_[x, y]` joins ranges and arrays along the last axis, a vector counting as a column.")
