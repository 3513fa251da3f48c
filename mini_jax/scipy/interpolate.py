"""Interpolation on a rectangular grid."""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.tracing import concrete
from mini_jax._core.tree_nodes import register_pytree_node_class
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays, promote_dtypes, widened
from mini_jax._staged.fused import fused
from mini_jax.numpy._calculus import blend

__all__ = ["RegularGridInterpolator"]


def _checked_method(method: str) -> str:
    if method not in ("linear", "nearest"):
        raise ValueError(f"RegularGridInterpolator: method is 'linear' or 'nearest', not {method!r}.")
    return method


def _locate(x: Array, points: Array) -> tuple[Array, Array, Array]:
    """Returns the positions of the grid points below and above `x`, and how far it lies from one to the other."""
    last, falls = points.size - 1, points[0] > points[-1]
    cell = jnp.searchsorted(jnp.where(falls, points[::-1], points), x)
    above = jnp.minimum(jnp.maximum(cell, 1), last)
    below, above = (jnp.where(falls, last - i, i) for i in (jnp.maximum(above - 1, 0), above))
    return below, above, (x - points[below]) / (points[above] - points[below]) if last else 0 * x


@fused("method")
def _evaluate(method: str, values: Array, fill: Array | None, xi: Array, *grid: Array) -> tuple[Array, Array]:
    """Returns the values at the rows of `xi`, and which rows lie outside the grid."""
    xi, *axes = promote_dtypes(
        "RegularGridInterpolator", xi, *[ops.convert(p, dtypes.to_inexact(p.dtype)) for p in grid]
    )
    dtype, values, xi, axes = values.dtype, widened(values), widened(xi), list(map(widened, axes))
    cells = [_locate(xi[:, axis], points) for axis, points in enumerate(axes)]

    def per_value(x: Array) -> Array:
        return ops.expand_dims(x, range(1, 1 + values.ndim - len(grid)))

    def between(corner: tuple[Array, ...]) -> Array:
        if len(corner) == len(grid):
            return values[corner]
        below, above, share = cells[len(corner)]
        if method == "nearest":
            return between((*corner, jnp.where(share <= 0.5, below, above)))
        low, high = between((*corner, below)), between((*corner, above))
        return blend(low, high, per_value(ops.convert(share, values.dtype)))

    result = jnp.where(per_value(jnp.isnan(xi).any(1)), math.nan, ops.convert(between(()), dtype))
    lowest, highest = (jnp.stack([end(p) for p in axes])[None] for end in (jnp.min, jnp.max))
    outside = ((xi < lowest) | (xi > highest)).any(1)
    return result if fill is None else ops.select(per_value(outside), ops.convert(fill, result.dtype), result), outside


@register_pytree_node_class
class RegularGridInterpolator:
    """A function that interpolates `values`, given at the grid whose coordinates along each axis are `points`.

    Coordinates may rise or fall. Outside the grid the result is `fill_value`, or extrapolated if that is None;
    `bounds_error` raises there instead, which cannot be done under `jit`. An instance is a pytree.
    """

    def __init__(
        self,
        points: Sequence[ArrayLike],
        values: ArrayLike,
        method: str = "linear",
        bounds_error: bool = False,
        fill_value: ArrayLike | None = math.nan,
    ) -> None:
        caller = "RegularGridInterpolator"
        self.method, self.bounds_error = _checked_method(method), bounds_error
        self.grid = tuple(as_arrays(caller, *points))
        (self.values,) = promote_dtypes(caller, values, at_least=INEXACT)
        self.fill_value = None if fill_value is None else as_array(fill_value, caller)
        shapes = [p.shape for p in self.grid]
        if not shapes or (0,) in shapes or shapes != [(size,) for size in self.values.shape[: len(shapes)]]:
            raise ValueError(
                f"{caller}: coordinates of the shapes {shapes} do not span the axes of {self.values.aval}."
            )
        if self.fill_value is not None and self.fill_value.aval.kind == "c" != self.values.aval.kind:
            raise ValueError(f"{caller}: a complex fill_value does not fit among {self.values.aval}.")

    def __call__(self, xi: ArrayLike | tuple[ArrayLike, ...], method: str | None = None) -> Array:
        """Returns the values at points whose coordinates lie along the last axis, or in a tuple of arrays."""
        rank, method = len(self.grid), _checked_method(method or self.method)
        if isinstance(xi, tuple):
            xi = jnp.stack(jnp.broadcast_arrays(*map(jnp.asarray, xi)), -1)
        (x,) = promote_dtypes("RegularGridInterpolator", jnp.asarray(xi), at_least=INEXACT)
        if x.ndim <= 1 and x.size % rank == 0:
            x = x.reshape(x.size // rank, rank)
        if x.shape[-1:] != (rank,):
            raise ValueError(f"RegularGridInterpolator: each point needs {rank} coordinates, but they are {x.aval}.")
        result, outside = _evaluate(method, self.values, self.fill_value, x.reshape(x.size // rank, rank), *self.grid)
        if self.bounds_error and concrete(outside, "bounds_error=True needs the points; use a fill_value.").any():
            raise ValueError(f"RegularGridInterpolator: {outside.sum()} of the points lie outside the grid.")
        return result.reshape(x.shape[:-1] + self.values.shape[rank:])

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self.grid, self.values, self.fill_value), (self.method, self.bounds_error)

    @classmethod
    def tree_unflatten(cls, options: tuple, children: Any) -> "RegularGridInterpolator":
        self = object.__new__(cls)
        (self.grid, self.values, self.fill_value), (self.method, self.bounds_error) = children, options
        return self
