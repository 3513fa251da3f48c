"""Collective operations over the axes that `shard_map`, `pmap` and `vmap` name.

Over a mesh's axes each is one operation between devices. Over those of `vmap`, all are made from sums and gathers.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._base.context import state
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, to_array
from mini_jax._core.sharing import new_result
from mini_jax._core.types import canonicalize_axis
from mini_jax._ops import mesh_collectives as between
from mini_jax._ops.mesh_collectives import Peers
from mini_jax._sharding.mesh import ambient
from mini_jax._sharding.mesh_types import typed_axes
from mini_jax._staged.spmd.axis_types import with_sharding_constraint

__all__ = [
    "all_gather", "all_to_all", "axis_index", "axis_size", "pbroadcast", "pcast", "pmax", "pmean", "pmin", "ppermute",
    "pshuffle", "psum", "psum_scatter", "pswapaxes", "pvary", "ragged_all_to_all", "with_sharding_constraint",
]  # fmt: skip


def _names(axis_name: Any) -> tuple[Hashable, ...]:
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if len(set(names)) < len(names):
        raise ValueError(f"A collective names an axis twice in {names}.")
    return names


def _peers(axis_name: Any, groups: Any = None, evenly: bool = True) -> Peers | None:
    """Returns the devices that take part, or None if `vmap` names any of the axes."""
    names, size = _names(axis_name), axis_size(axis_name)
    if not names or not all(map(context.is_mesh_axis, names)):
        if groups is not None:
            raise NotImplementedError("axis_index_groups is not supported over an axis of vmap.")
        return None
    if groups is not None:
        groups = tuple([tuple(map(int, group)) for group in groups])
        if sorted(sum(groups, ())) != list(range(size)) or not all(groups):
            raise ValueError(f"axis_index_groups must divide the positions 0 to {size - 1} among them, not {groups}.")
        if evenly and len(set(map(len, groups))) > 1:
            raise ValueError(f"Only sums, means and extremes take axis_index_groups of several sizes, like {groups}.")
    return Peers(names, size if groups is None else max(map(len, groups)), groups, ambient().checked)


def _each(fun: Callable[[Array], Array], x: Any, caller: str) -> Any:
    return tree.map(lambda leaf: fun(to_array(leaf, f"{caller}: each leaf")), x)


def axis_size(axis_name: Any) -> int:
    """Returns the size of a named axis, or the product of the sizes of a tuple of them."""
    return math.prod(map(context.named_axis_size, _names(axis_name)))


def _group_size(axis_name: Any, groups: Any) -> int:
    return peers.size if (peers := _peers(axis_name, groups)) else axis_size(axis_name)


def axis_index(axis_name: Any) -> Array:
    """Returns this element's position along a named axis; for several, its row-major position among them."""
    if peers := _peers(axis_name):
        return peers.index()
    *major, minor = _names(axis_name)
    if not major:
        return ops.axis_index(minor)
    return ops.add(ops.mul(axis_index(major), axis_size(minor)), axis_index(minor))


def _reduce(kind: str, x: Any, axis_name: Any, groups: Any) -> Any:
    positions = [name for name in _names(axis_name) if isinstance(name, int)]
    named = [name for name in _names(axis_name) if not isinstance(name, int)]
    _peers(named, groups, evenly=False)  # Raises for groups that cannot be.
    peers = _peers(list(filter(context.is_mesh_axis, named)), groups, evenly=False)
    sizes = {axis_size(named)} if groups is None else set(map(len, groups))

    def reduce(leaf: Any) -> Any:
        if kind == "sum" and type(leaf) in dtypes.PYTHON_KINDS and len(sizes) == 1:
            return leaf * min(sizes)  # Known while tracing, so `psum(1, name)` can be a shape.
        leaf = to_array(leaf, f"p{kind}: each leaf")
        if kind == "sum" and leaf.aval.kind == "b":
            leaf = ops.convert(leaf, dtypes.int32)
        leaf = getattr(ops, f"reduce_{kind}")(leaf, [canonicalize_axis(axis, leaf.ndim) for axis in positions])
        for name in named:
            if not context.is_mesh_axis(name):
                leaf = getattr(ops, f"p{kind}_p").bind(leaf, axis_name=name)
        return getattr(between, f"p{kind}_p").bind(leaf, peers=peers) if peers else leaf

    return tree.map(reduce, x)


def psum(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """Returns the sum of a pytree of arrays over one or more named axes.

    Here and in the other collectives, `axis_index_groups` divides a mesh axis's positions into lists,
    each of which communicates by itself.
    """
    return _reduce("sum", x, axis_name, axis_index_groups)


@new_result
def pmax(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """Returns the maximum of a pytree of arrays over one or more named axes."""
    return _reduce("max", x, axis_name, axis_index_groups)


@new_result
def pmin(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """Returns the minimum of a pytree of arrays over one or more named axes."""
    return _reduce("min", x, axis_name, axis_index_groups)


def pmean(x: Any, axis_name: Any, *, axis_index_groups: Any = None) -> Any:
    """Returns the mean of a pytree of arrays over one or more named axes."""
    totals, size = psum((x, 1), axis_name, axis_index_groups=axis_index_groups)
    return tree.map(lambda total: total / size, totals)


def _gathered(x: Array, axis_name: Any, invariant: bool = False) -> Array:
    """Returns every element's `x` along a new leading axis, by going through the named axes one at a time."""
    stacked = x
    for name in reversed(_names(axis_name)):
        if peers := _peers(name):
            stacked = between.all_gather_p.bind(ops.expand_dims(stacked, [0]), peers=peers, axis=0, invariant=invariant)
        else:
            stacked = ops.all_gather(stacked, name)
    return ops.reshape(stacked, (axis_size(axis_name), *x.shape))


def _insert(stacked: Array, axis: int, tiled: bool) -> Array:
    """Moves the leading axis to `axis`, or if `tiled` joins it to the axis that is there."""
    moved = ops.moveaxis(stacked, 0, axis)
    shape = moved.shape
    return ops.reshape(moved, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])) if tiled else moved


def _axis_to_split(x: Array, axis: int, size: int, tiled: bool, caller: str) -> int:
    length = x.shape[axis := canonicalize_axis(axis, x.ndim, caller)]
    if length % size if tiled else length != size:
        needed = "a multiple of" if tiled else "equal to"
        raise ValueError(
            f"{caller}: the axis to split has size {length}, which must be {needed} the named one's, {size}."
        )
    return axis


def _own_part(x: Array, axis: int, axis_name: Any, tiled: bool) -> Array:
    """Takes this element's share of an axis: one position, or if `tiled` one block."""
    size, shape = axis_size(axis_name), x.shape
    if tiled:
        x = ops.reshape(x, (*shape[:axis], size, shape[axis] // size, *shape[axis + 1 :]))
    return ops.take_row(ops.moveaxis(x, axis, 0), axis_index(axis_name))


def all_gather(
    x: Any, axis_name: Any, *, axis_index_groups: Any = None, axis: int = 0, tiled: bool = False, to: str = "varying"
) -> Any:
    """Returns every element's `x`, stacked along a new `axis`, or if `tiled` concatenated along it.

    With `to="invarying"` the result's type says that it is the same on every device. So it does with `to="reduced"`,
    and its cotangent is then left unreduced until it is scattered.
    """
    if to not in ("varying", "invarying", "reduced"):
        raise ValueError(f"all_gather: to must be 'varying', 'invarying' or 'reduced', not {to!r}.")
    peers, invariant = _peers(axis_name, axis_index_groups), to != "varying"
    if to == "reduced" and _names(axis_name) and (peers is None or peers.groups is not None):
        raise NotImplementedError("all_gather with to='reduced' takes whole axes of a mesh: no groups, nor vmap's.")
    typing = {"reduced": True} if to == "reduced" and ambient().checked else {}

    def gather(leaf: Array) -> Array:
        dim = canonicalize_axis(axis, leaf.ndim + (not tiled), "all_gather")
        if peers is None:
            return _insert(_gathered(leaf, axis_name, invariant), dim, tiled)
        block = leaf if tiled else ops.expand_dims(leaf, [dim])
        return between.all_gather_p.bind(block, peers=peers, axis=dim, invariant=invariant, **typing)

    return x if not _names(axis_name) else _each(gather, x, "all_gather")


def psum_scatter(
    x: Any, axis_name: Any, *, scatter_dimension: int = 0, axis_index_groups: Any = None, tiled: bool = False
) -> Any:
    """Returns this element's part of `psum(x)` along `scatter_dimension`: one position, or if `tiled` one block."""
    peers, size = _peers(axis_name, axis_index_groups), _group_size(axis_name, axis_index_groups)

    def part(leaf: Array) -> Array:
        axis = _axis_to_split(leaf, scatter_dimension, size, tiled, "psum_scatter")
        if peers is None:
            return _own_part(psum(leaf, axis_name), axis, axis_name, tiled)
        block = between.reduce_scatter_p.bind(leaf, peers=peers, axis=axis)
        return block if tiled else ops.squeeze(block, [axis])

    return x if not _names(axis_name) else _each(part, x, "psum_scatter")


def all_to_all(
    x: Any, axis_name: Any, split_axis: int, concat_axis: int, *, axis_index_groups: Any = None, tiled: bool = False
) -> Any:
    """Sends each element its part of `split_axis`, and puts the parts received along `concat_axis`."""
    peers, size = _peers(axis_name, axis_index_groups), _group_size(axis_name, axis_index_groups)

    def exchange(leaf: Array) -> Array:
        split = _axis_to_split(leaf, split_axis, size, tiled, "all_to_all")
        concat = canonicalize_axis(concat_axis, leaf.ndim, "all_to_all")
        if peers is None:
            return _insert(_own_part(_gathered(leaf, axis_name), split + 1, axis_name, tiled), concat, tiled)
        received = between.all_to_all_p.bind(
            leaf, peers=peers, split_axis=split, concat_axis=concat if tiled else split
        )
        return received if tiled else ops.moveaxis(received, split, concat)

    return x if not _names(axis_name) else _each(exchange, x, "all_to_all")


def ragged_all_to_all(
    operand: Any,
    output: Any,
    input_offsets: Any,
    send_sizes: Any,
    output_offsets: Any,
    recv_sizes: Any,
    *,
    axis_name: Any,
    axis_index_groups: Any = None,
) -> Array:
    """Returns `output` overwritten with runs of rows from every element's `operand`.

    The four index vectors have the same number of entries for each element. Run `i` is `send_sizes[i]` rows from
    `input_offsets[i]`, and lands at `output_offsets[i]` of its receiver. Each element gathers every `operand`.
    """
    operand, output, *indices = map(to_array, (operand, output, input_offsets, send_sizes, output_offsets, recv_sizes))
    size, options = _group_size(axis_name, axis_index_groups), {"axis_index_groups": axis_index_groups, "tiled": True}
    count = indices[0].size
    if not count or count % size or any(x.shape != (count,) or x.aval.kind not in dtypes.INTEGER for x in indices):
        found = ", ".join(str(x.aval) for x in indices)
        raise ValueError(f"ragged_all_to_all needs four integer vectors of one length, a multiple of {size}: {found}.")
    if not operand.ndim or (operand.shape[1:], operand.ndim, operand.dtype) != (
        output.shape[1:],
        output.ndim,
        output.dtype,
    ):
        raise ValueError(f"ragged_all_to_all cannot write rows of {operand.aval} into {output.aval}.")
    sources, sizes, targets = (all_to_all(x.astype(np.int32), axis_name, 0, 0, **options) for x in indices[:3])
    sources += ops.iota(dtypes.int32, (count,)) // (count // size) * len(operand)
    within = ops.sub(ops.iota(dtypes.int32, (len(output), 1)), targets)  # Each row's place in each run.
    covers = ops.and_(ops.ge(within, 0), ops.lt(within, sizes))
    rows = ops.reduce_max(ops.select(covers, ops.add(within, sources), -1), [1])
    received = all_gather(operand, axis_name, **options)[ops.max(rows, 0)]
    return ops.select(ops.expand_dims(ops.ge(rows, 0), range(1, output.ndim)), received, output)


def pswapaxes(x: Any, axis_name: Any, axis: int, *, axis_index_groups: Any = None) -> Any:
    """Swaps a named axis with a positional one of the same size."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: Any, axis_name: Any, perm: Sequence[tuple[int, int]]) -> Any:
    """Sends `x` along each `(source, destination)` pair. An element that receives nothing gets zeros."""
    size = axis_size(axis_name)
    pairs = np.array(list(perm), np.int32).reshape(-1, 2)
    if any(len(set(side)) < len(side) or not set(side) <= set(range(size)) for side in pairs.T.tolist()):
        raise ValueError(f"ppermute: sources, and destinations, must be distinct and below {size}: {pairs.tolist()}.")
    if peers := _peers(axis_name):
        send = functools.partial(between.ppermute_p.bind, peers=peers, perm=tuple(map(tuple, pairs.tolist())))
        return _each(send, x, "ppermute")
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
    if not 0 <= source < axis_size(axis_name):
        raise ValueError(f"pbroadcast: there is no position {source} along {axis_name!r}.")
    return _each(lambda leaf: ops.index_axis(_gathered(leaf, axis_name), source), x, "pbroadcast")


def _cast(x: Array, axes: frozenset, to: str) -> Array:
    varying, unreduced, reduced = x.aval.mat
    refused = {"varying": unreduced, "unreduced": axes - varying - unreduced, "reduced": varying | unreduced}[to]
    if wrong := axes & refused:
        needed = "vary" if to == "unreduced" else "be the same on every device"
        raise ValueError(f"pcast to {to!r} needs {x.aval} to {needed} along {set(wrong)}.")
    if to == "varying":
        return ops.pvary(x, axes)
    if to == "unreduced":
        return ops.pcast_p.bind(x, unreduced=axes, reduced=reduced)
    return ops.pcast_p.bind(x, unreduced=frozenset(), reduced=reduced | axes)


def pcast(x: Any, axis_name: Any, *, to: str) -> Any:
    """Returns `x` with another type along mesh axes. Nothing is sent.

    A value that is the same on every device may become "varying", and its cotangent is then summed; or "reduced",
    whose cotangent stays unreduced. One that varies may become "unreduced": the terms of a sum that `psum` finishes.
    """
    if to not in ("varying", "unreduced", "reduced"):
        raise ValueError(f"pcast: to must be 'varying', 'unreduced' or 'reduced', not {to!r}.")
    if isinstance(axis_name, set | frozenset):
        raise TypeError(f"pcast takes an axis name or a tuple of them, not the set {axis_name}.")
    names = _names(axis_name)
    if to == "varying":
        names = tuple(typed_axes(ambient().abstract, names))
    if not state.axes and names:
        raise ValueError(f"pcast over {axis_name!r} has a meaning only inside shard_map.")
    axes = frozenset(filter(context.is_mesh_axis, names))
    return _each(lambda leaf: _cast(leaf, axes, to), x, "pcast") if axes and ambient().checked else x


def pvary(x: Any, axis_name: Any) -> Any:
    """An older spelling of `pcast(x, axis_name, to="varying")`."""
    return pcast(x, axis_name, to="varying")
