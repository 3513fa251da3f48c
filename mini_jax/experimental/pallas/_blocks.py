"""Checking users' `BlockSpec`s against their arrays, and tracing their index maps."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, is_array_like, to_array
from mini_jax._core.functions import signature_of
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray, canonicalize_dim
from mini_jax._transforms.discharge import discharge
from mini_jax.experimental.pallas._grid import Grid
from mini_jax.experimental.pallas._launch import Block
from mini_jax.experimental.pallas._specs import Blocked, BlockSpec, Element, Squeezed, no_block_spec


def specs_for(specs: Any, treedef: Any, title: str, name: str, what: str) -> list[Any]:
    """Returns a spec for each leaf of the inputs or outputs."""
    if specs is no_block_spec:
        return [specs] * treedef.num_leaves
    leaves, found = tree.flatten(tuple(specs) if isinstance(specs, list) else specs)
    if found != treedef:
        raise ValueError(f"{title}: {tree.difference(found, treedef, name, what)}.")
    return leaves


def _dimension(dim: Any, what: str) -> Blocked | Element | Squeezed:
    if dim is None or isinstance(dim, Squeezed):
        return Squeezed()
    dim = dim if isinstance(dim, Blocked | Element) else Blocked(dim)
    if canonicalize_dim(dim.block_size, f"{what}: each size of the block") < 1:
        raise ValueError(f"{what}: a block cannot have the size {dim.block_size}.")
    return dim


def _padding(dim: Any, size: int, length: int) -> tuple[int, int]:
    if isinstance(dim, Element):  # A block may start at any element.
        return dim.padding[0], dim.padding[1] + size - 1
    return 0, -length % size if length else size


def _corner(spec: BlockSpec, dims: Sequence[Any], args: Sequence[Any], array: ShapedArray, what: str) -> list[Array]:
    assert spec.index_map is not None
    if signature := signature_of(spec.index_map):
        try:
            signature.bind(*args)
        except TypeError:
            raise TypeError(
                f"{what}: the index map takes {signature}, but gets {len(args)} arguments: "
                "an index for each axis of the grid, and then any prefetched scalars."
            ) from None
    found = spec.index_map(*args)
    found = found if isinstance(found, tuple | list) else (found,)
    if len(found) != len(dims):
        raise ValueError(f"{what}: the index map must return an index for each axis of {array}, not {len(found)}.")
    starts = []
    for axis, (index, dim) in enumerate(zip(found, dims)):
        size = dim.block_size if isinstance(dim, Blocked) else 1
        count = max(-(-array.shape[axis] // int(size)), 1)
        if type(index) is int and not isinstance(dim, Element) and not -count <= index < count:
            raise ValueError(f"{what}: the index map gives block {index} along axis {axis}, which is outside {array}.")
        if not is_array_like(index) or (index := to_array(index)).ndim or index.aval.kind not in dtypes.INTEGER:
            raise ValueError(f"{what}: the index map must return integer scalars, not {index!r:.60}.")
        starts.append(ops.mul(ops.as_positions(index, count, dtypes.int32, not isinstance(dim, Element)), int(size)))
    return starts


def block_for(spec: Any, array: ShapedArray, grid: Grid, scalars: tuple[list[Any], Any], what: str) -> Block:
    """Returns how the kernel sees an array. `scalars` are the types and structure of the prefetched refs."""
    if spec is no_block_spec:
        return Block.whole(array)
    if not isinstance(spec, BlockSpec):
        raise TypeError(f"{what} needs a BlockSpec, not {spec!r:.60}.")
    if spec.block_shape is None:
        dims: list[Any] = list(map(Blocked, array.shape))
    else:
        dims = [_dimension(dim, what) for dim in spec.block_shape]
    if len(dims) != array.ndim:
        raise ValueError(f"{what}: the block shape {spec.block_shape} must have an entry for each axis of {array}.")
    corner = None
    if spec.index_map is not None:

        def flat(*args: Any) -> list[Array]:
            with grid.entered(ids := args[: len(grid.sizes)]):
                return _corner(spec, dims, [*ids, *scalars[1].unflatten(args[len(ids) :])], array, what)

        corner = trace_to_jaxpr(flat, grid.index_types + scalars[0], f"the index map of {what}")
        if any(discharge(corner)[1]):
            raise ValueError(f"{what}: an index map cannot write to a ref.")
    if spec.block_shape is None:
        return Block.whole(array)
    sizes = tuple(1 if isinstance(dim, Squeezed) else int(dim.block_size) for dim in dims)
    shape = tuple(size for size, dim in zip(sizes, dims) if not isinstance(dim, Squeezed))
    return Block(array, sizes, shape, tuple(map(_padding, dims, sizes, array.shape)), corner)
