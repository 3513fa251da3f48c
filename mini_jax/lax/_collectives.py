"""Collective operations over the axes that `vmap` names."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import context, dtypes, tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import canonicalize_axis

__all__ = [
    "all_gather", "all_to_all", "axis_index", "axis_size", "pbroadcast", "pmax", "pmean", "pmin", "ppermute",
    "pshuffle", "psum", "psum_scatter", "pswapaxes",
]  # fmt: skip


def _names(axis_name: Any, groups: Any = None) -> tuple[Hashable, ...]:
    if groups is not None:
        raise NotImplementedError("axis_index_groups is not supported over an axis of vmap.")
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def _each(fun: Callable[[Array], Array], x: Any, caller: str) -> Any:
    return tree.map(lambda leaf: fun(to_array(leaf, f"{caller}: each leaf")), x)


def axis_size(axis_name: Any) -> int:
    """Returns the size of a named axis, or the product of the sizes of a tuple of them."""
    return math.prod(map(context.named_axis_size, _names(axis_name)))


def axis_index(axis_name: Any) -> Array:
    """Returns this element's position along a named axis; for several, its row-major position among them."""
    return functools.reduce(
        lambda index, name: ops.add(ops.mul(index, axis_size(name)), ops.axis_index(name)),
        _names(axis_name)[1:],
        ops.axis_index(_names(axis_name)[0]),
    )


def _reduce(primitive: Primitive, positional: Callable, x: Any, axis_name: Any, groups: Any) -> Any:
    names = _names(axis_name, groups)
    named = [name for name in names if not isinstance(name, int)]
    size = axis_size(named)

    def reduce(leaf: Any) -> Any:
        if primitive is ops.psum_p and type(leaf) in dtypes.PYTHON_KINDS:
            return leaf * size  # Known while tracing, so `psum(1, name)` can be a shape.
        leaf = to_array(leaf, f"{primitive}: each leaf")
        if primitive is ops.psum_p and leaf.aval.kind == "b":
            leaf = ops.convert(leaf, dtypes.int32)
        leaf = positional(leaf, [canonicalize_axis(name, leaf.ndim) for name in names if isinstance(name, int)])
        return functools.reduce(lambda value, name: primitive.bind(value, axis_name=name), named, leaf)

    return tree.map(reduce, x)


def psum(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """Returns the sum of a pytree of arrays over one or more named axes."""
    return _reduce(ops.psum_p, ops.reduce_sum, x, axis_name, axis_index_groups)


def pmax(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """Returns the maximum of a pytree of arrays over one or more named axes."""
    return _reduce(ops.pmax_p, ops.reduce_max, x, axis_name, axis_index_groups)


def pmin(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """Returns the minimum of a pytree of arrays over one or more named axes."""
    return _reduce(ops.pmin_p, ops.reduce_min, x, axis_name, axis_index_groups)


def pmean(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """Returns the mean of a pytree of arrays over one or more named axes."""
    return tree.map(lambda total: total / axis_size(axis_name), psum(x, axis_name, axis_index_groups=axis_index_groups))


def _gathered(x: Array, axis_name: Any) -> Array:
    stacked = functools.reduce(ops.all_gather, reversed(_names(axis_name)), x)
    return ops.reshape(stacked, (axis_size(axis_name), *x.shape))


def _insert(stacked: Array, axis: int, tiled: bool) -> Array:
    """Moves the leading axis to `axis`, or if `tiled` joins it to the axis that is there."""
    axis = canonicalize_axis(axis, stacked.ndim - tiled)
    moved = ops.moveaxis(stacked, 0, axis)
    shape = moved.shape
    return ops.reshape(moved, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])) if tiled else moved


def _own_part(x: Array, axis: int, axis_name: Any, tiled: bool, caller: str) -> Array:
    """Takes this element's share of an axis: one position, or if `tiled` one block."""
    size, shape = axis_size(axis_name), x.shape
    if shape[axis] % size if tiled else shape[axis] != size:
        needed = "a multiple of" if tiled else "equal to"
        raise ValueError(
            f"{caller}: the axis to split has size {shape[axis]}, which must be {needed} {size}, that of {axis_name!r}."
        )
    if tiled:
        x = ops.reshape(x, (*shape[:axis], size, shape[axis] // size, *shape[axis + 1 :]))
    return ops.take_row(ops.moveaxis(x, axis, 0), axis_index(axis_name))


def all_gather(
    x: Any, axis_name: Any, *, axis_index_groups: Any = None, axis: int = 0, tiled: bool = False, to: str = "varying"
) -> Any:
    """Returns every element's `x`, stacked along a new `axis`, or if `tiled` concatenated along it."""
    names = _names(axis_name, axis_index_groups)
    return _each(lambda leaf: _insert(_gathered(leaf, names), axis, tiled), x, "all_gather")


def psum_scatter(
    x: Any, axis_name: Any, *, scatter_dimension: int = 0, axis_index_groups: Any = None, tiled: bool = False
) -> Any:
    """Returns this element's part of `psum(x)` along `scatter_dimension`: one position, or if `tiled` one block."""

    def part(total: Array) -> Array:
        return _own_part(total, canonicalize_axis(scatter_dimension, total.ndim), axis_name, tiled, "psum_scatter")

    return _each(part, psum(x, axis_name, axis_index_groups=axis_index_groups), "psum_scatter")


def all_to_all(
    x: Any, axis_name: Any, split_axis: int, concat_axis: int, *, axis_index_groups: Any = None, tiled: bool = False
) -> Any:
    """Sends each element its part of `split_axis`, and puts the parts received along `concat_axis`."""
    names = _names(axis_name, axis_index_groups)

    def exchange(leaf: Array) -> Array:
        axis = canonicalize_axis(split_axis, leaf.ndim) + 1
        return _insert(_own_part(_gathered(leaf, names), axis, axis_name, tiled, "all_to_all"), concat_axis, tiled)

    return _each(exchange, x, "all_to_all")


def pswapaxes(x: Any, axis_name: Any, axis: int, *, axis_index_groups: Any = None) -> Any:
    """Swaps a named axis with a positional one of the same size."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: Any, axis_name: Any, perm: Sequence[tuple[int, int]]) -> Any:
    """Sends `x` along each `(source, destination)` pair. An element that receives nothing gets zeros."""
    size = axis_size(axis_name)
    pairs = np.array(list(perm), np.int32).reshape(-1, 2)
    if any(len(set(side)) < len(side) or not set(side) <= set(range(size)) for side in pairs.T.tolist()):
        raise ValueError(
            f"ppermute: sources, and destinations, must be distinct positions below {size}, "
            f"but perm is {pairs.tolist()}."
        )
    sources = np.full(size, -1, np.int32)
    sources[pairs[:, 1]] = pairs[:, 0]
    source = ops.take_row(to_array(sources), axis_index(axis_name))

    def receive(leaf: Array) -> Array:
        row = ops.take_row(_gathered(leaf, axis_name), source)
        return row if len(pairs) == size else ops.select(ops.ge(source, 0), row, ops.zeros(row.aval))

    return _each(receive, x, "ppermute")


def pshuffle(x: Any, axis_name: Any, perm: Sequence[int]) -> Any:
    """Gives element `i` the `x` of element `perm[i]`."""
    if sorted(perm) != list(range(axis_size(axis_name))):
        raise ValueError(f"pshuffle: {perm} must name each position along {axis_name!r} once.")
    return ppermute(x, axis_name, [(source, i) for i, source in enumerate(perm)])


def pbroadcast(x: Any, axis_name: Any, source: int) -> Any:
    """Gives every element the `x` of element `source`."""
    return _each(lambda leaf: ops.index_axis(_gathered(leaf, axis_name), source), x, "pbroadcast")
