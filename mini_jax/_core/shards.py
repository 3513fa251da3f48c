"""Taking arrays apart into each device's block, and making them from such blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._base import errors
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, ArrayImpl, as_terms, from_blocks, from_buffer, moved, part_of, to_array, typeof
from mini_jax._core.types import ShapedArray, ShapeDtypeStruct
from mini_jax._sharding.devices import Placement, placement_for
from mini_jax._sharding.shardings import Index, NamedSharding, Sharding, as_sharding
from mini_jax._xla import buffers


class Shard:
    """One device's block of an array. `data` is None if the device belongs to another process."""

    def __init__(self, device: Any, sharding: Sharding, global_shape: tuple[int, ...], data: Any = None) -> None:
        self.device, self.data, self._sharding, self._shape = device, data, sharding, global_shape

    @property
    def index(self) -> Index:
        """The slices of the array that it holds."""
        return self._sharding.devices_indices_map(self._shape)[self.device]

    @property
    def replica_id(self) -> int:
        """How many earlier devices hold the same block."""
        if any(self._sharding._terms()):  # A checkpointer that asks would store one term as if it were the sum.
            raise ValueError(f"The blocks of an array on {self._sharding} are terms, not copies. Reshard it first.")
        tiles, position = self._sharding._tiles(len(self._shape)), self._sharding._devices.index(self.device)
        return tiles[:position].count(tiles[position])

    def __repr__(self) -> str:
        copy = "" if any(self._sharding._terms()) else f"replica_id={self.replica_id}, "
        return f"Shard(device={self.device!r}, index={self.index}, {copy}data={self.data})"


def blocks_of(x: ArrayImpl) -> list[ArrayImpl]:
    """Returns the block on each of this process's devices, sharing the array's memory."""
    home = x._placement
    if home.mesh is None:
        return [x]
    aval = ShapedArray(home.sharding.shard_shape(x.shape), x.dtype, x.weak_type, memory_space=home.memory)
    return [
        from_buffer(aval, buffers.assemble(aval.storage, place.xla_sharding, [part], True), place)
        for part, place in zip(buffers.parts(x._buffer), home.parts)
    ]


def shards_of(x: ArrayImpl, everywhere: bool = False) -> list[Shard]:
    own = dict(zip(x._placement.local, blocks_of(x)))
    return [Shard(d, x.sharding, x.shape, own.get(d)) for d in (x._placement.devices if everywhere else own)]


def _block_type(blocks: Sequence[Any], shape: Sequence[int], sharding: Sharding, dtype: Any, caller: str) -> Any:
    """Returns the type of the array that these blocks make up, after checking that they do."""
    expected = sharding.shard_shape(shape)
    if not blocks and dtype is None:
        raise ValueError(f"{caller} needs dtype=, as this process holds no part of the array.")
    dtype = blocks[0].dtype if dtype is None else dtypes.permitted(dtypes.as_dtype(dtype))
    for x in blocks:
        if x.shape != expected or x.dtype != dtype:
            wanted = ShapedArray(expected, dtype)
            raise ValueError(
                f"{caller}: each block of an array of shape {tuple(shape)} must be {wanted}, not {x.aval}."
            )
    return ShapedArray(shape, dtype, bool(blocks) and all(x.weak_type for x in blocks))


def _concrete(x: Any, caller: str, numpy_to: Placement | None = None) -> ArrayImpl:
    if not isinstance(array := to_array(x, f"{caller}: each block", numpy_to), ArrayImpl):
        raise ValueError(f"{caller} takes arrays with values, so it cannot be used under a transformation.")
    return array


def _assembled(blocks: Sequence[Any], shape: Sequence[int], home: Placement, dtype: Any, caller: str) -> Array:
    """Returns the array made of a copy of each block, which goes straight to its own device."""
    blocks = as_terms(list(blocks), home)
    arrays = [_concrete(block, caller, place) for block, place in zip(blocks, home.parts)]
    aval = _block_type(arrays, shape, home.sharding, dtype, caller)
    copies = [
        x if isinstance(block, np.ndarray) else moved(x, place) for x, block, place in zip(arrays, blocks, home.parts)
    ]
    return from_blocks(aval, [x._buffer for x in copies], home, copy=False)


def make_array_from_single_device_arrays(
    shape: Sequence[int], sharding: Sharding, arrays: Sequence[Array], *, dtype: Any = None
) -> Array:
    """Returns the array made of one block for each of this process's devices. Each must lie on its device already."""
    caller = "make_array_from_single_device_arrays"
    if not isinstance(arrays, list | tuple):
        raise TypeError(f"{caller} takes a list of arrays, not a {type(arrays).__name__}.")
    home, blocks = placement_for(as_sharding(sharding, caller)), [_concrete(x, caller) for x in arrays]
    aval = _block_type(blocks, shape, home.sharding, dtype, caller)
    by_device = {x._placement.devices: x for x in blocks}
    if len(blocks) != len(home.local) or set(by_device) != {(device,) for device in home.local}:
        found = [x._placement.devices for x in blocks]
        raise ValueError(f"{caller} needs one array on each of {home.local}, but they lie on {found}.")
    if len(layouts := {x._placement.layout for x in blocks}) > 1:
        raise ValueError(f"{caller} needs arrays of one layout, but they have {[x.format.layout for x in blocks]}.")
    home = home.with_layout(next(iter(layouts), None))
    return from_blocks(aval, [by_device[device,]._buffer for device in home.local], home, copy=False)


def from_callback(shape: tuple[int, ...], sharding: Sharding, block_at: Callable[[Index], Any], dtype: Any) -> Array:
    """`make_array_from_callback`, in the usual layout."""
    caller, indices = "make_array_from_callback", sharding.addressable_devices_indices_map(shape).values()
    distinct = {str(index): index for index in indices}
    blocks = {key: block_at(index) for key, index in distinct.items()}
    if any(isinstance(block, Array) and not isinstance(block, ArrayImpl) for block in blocks.values()):
        raise errors.UnexpectedTracerError(f"{caller} needs blocks with values, but its callback gave a traced one.")
    return _assembled([blocks[str(index)] for index in indices], shape, placement_for(sharding), dtype, caller)


def _local_positions(sharding: Sharding, ndim: int) -> tuple[list[tuple[int, ...]], list[list[int]]]:
    """Returns the tile of each local device, and along each dimension the positions that this process holds."""
    own = sharding.addressable_devices
    tiles = [tile for device, tile in zip(sharding._devices, sharding._tiles(ndim)) if device in own]
    return tiles, [sorted(set(column)) for column in zip(*tiles)]


def from_process_local(x: Any, sharding: Sharding, global_shape: Sequence[Any] | None = None) -> Array:
    """Returns the array of which `x` is this process's part. Along any dimension, `x` may also be the whole."""
    caller, counts = "make_array_from_process_local_data", sharding._counts(x.ndim)
    tiles, held = _local_positions(sharding, x.ndim)
    if not tiles or (global_shape is not None and len(global_shape) != x.ndim):
        raise ValueError(f"{caller}: the local data {typeof(x)} cannot be part of {global_shape} on {sharding}.")
    implied = [size * count // len(own) for size, count, own in zip(x.shape, counts, held)]
    shape = tuple([a if b is None else b for a, b in zip(implied, global_shape or implied)])
    block = sharding.shard_shape(shape)
    if any(size not in (full, step * len(own)) for size, full, step, own in zip(x.shape, shape, block, held)):
        raise ValueError(
            f"{caller}: the local data {typeof(x)} is neither this process's part of {shape} nor all of it."
        )

    def piece(tile: tuple[int, ...]) -> np.ndarray:
        at = [i if size == full else own.index(i) for i, size, full, own in zip(tile, x.shape, shape, held)]
        return part_of(value, [slice(i * n, i * n + n) for i, n in zip(at, block)])

    value, home = x if isinstance(x, np.ndarray) else x._stored(), placement_for(sharding)
    if value is x:
        return _assembled(list(map(piece, tiles)), shape, home, None, caller)
    return from_blocks(ShapedArray(shape, x.dtype, x.weak_type), as_terms(list(map(piece, tiles)), home), home)


def process_local(x: ArrayImpl) -> ArrayImpl:
    """Returns this process's part of an array on a mesh, as an array on its part of the mesh."""
    sharding = x.sharding
    local = NamedSharding(sharding.mesh.local_mesh, sharding.spec)
    shape = [size * count for size, count in zip(sharding.shard_shape(x.shape), local._counts(x.ndim))]
    home = placement_for(local).with_layout(x._placement.layout)
    return from_blocks(x.aval.update(shape), buffers.parts(x._buffer), home, copy=False)


def make_array_from_process_local_data(sharding: Any, local_data: Any, global_shape: Any = None) -> Any:
    """Returns the array, or pytree, of which each process passes the part that its own devices hold.

    Processes that hold the same block must pass the same values. With `global_shape`, a process may pass the whole of
    any dimension instead.
    """
    caller = "make_array_from_process_local_data"
    leaves, treedef = tree.flatten(local_data)

    def is_shape(node: Any) -> bool:
        return node is None or (type(node) is tuple and all(dim is None or isinstance(dim, int) for dim in node))

    shardings = tree.broadcast_prefix(sharding, treedef, None, ("sharding", "local_data"))
    shapes = tree.broadcast_prefix(global_shape, treedef, is_shape, ("global_shape", "local_data"))
    return treedef.unflatten(
        from_process_local(x if isinstance(x, np.ndarray) else _concrete(x, caller), as_sharding(s, caller), shape)
        for x, s, shape in zip(leaves, shardings, shapes)
    )


def stand_in(aval: ShapedArray) -> Array:
    """Returns an object that has only an array's type."""
    array = object.__new__(Array)
    array.aval = aval
    return array


def described(aval: ShapedArray, sharding: Sharding | None) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
