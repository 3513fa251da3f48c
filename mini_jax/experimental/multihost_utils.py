"""Exchanging small values between processes. Every process must make the same calls, in the same order."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._core import shards, tree
from mini_jax._core.array import ArrayImpl, to_array
from mini_jax._core.types import ShapedArray
from mini_jax._sharding import devices as _devices
from mini_jax._sharding.mesh import NO_MESH, Mesh, ambient_with
from mini_jax._sharding.partition_spec import PartitionSpec
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._xla import cluster

__all__ = [
    "ProcessFailureError", "assert_equal", "broadcast_one_to_all", "global_array_to_host_local_array",
    "host_local_array_to_global_array", "live_devices", "process_allgather", "reached_preemption_sync_point",
    "sync_global_devices",
]  # fmt: skip


def _whole(x: ArrayImpl) -> np.ndarray:
    with ambient_with(concrete=None, abstract=NO_MESH):
        return np.asarray(ops.device_put(x, x.sharding.update(spec=())))


def _rows(x: Any) -> np.ndarray:
    """Returns every process's `x`, stacked."""
    grid = [_devices.local_devices(index)[0] for index in _devices.process_indices()]
    sharding = NamedSharding(Mesh(grid, "processes"), PartitionSpec("processes"))
    return _whole(shards.make_array_from_process_local_data(sharding, np.asarray(x)[None]))


def process_allgather(in_tree: Any, tiled: bool = False) -> Any:
    """Returns every process's arrays as NumPy's, stacked, or if `tiled` concatenated.

    An array that spans processes is returned whole, which needs `tiled=True`.
    """

    def gather(x: Any) -> np.ndarray:
        if type(x) is ArrayImpl and not x.is_fully_addressable:
            if not tiled:
                raise ValueError("process_allgather returns an array that spans processes whole; pass tiled=True.")
            return _whole(x)
        rows = _rows(x)
        return np.concatenate(list(rows)) if tiled and rows.ndim > 1 else rows

    return tree.map(gather, in_tree)


def broadcast_one_to_all(in_tree: Any, is_source: bool | None = None) -> Any:
    """Returns, as NumPy arrays, the pytree of the one process that is the source, by default process 0."""
    sources = np.flatnonzero(_rows(_devices.process_index() == 0 if is_source is None else is_source))
    if len(sources) != 1:
        raise ValueError(f"broadcast_one_to_all needs one source, but is_source holds in processes {sources.tolist()}.")
    return tree.map(lambda x: _rows(x)[sources[0], ...], in_tree)


def assert_equal(in_tree: Any, fail_message: str = "") -> None:
    """Raises AssertionError, in every process, unless they all pass the same values."""
    for rows in tree.leaves(process_allgather(in_tree)):
        if not np.array_equal(rows, np.broadcast_to(rows[0], rows.shape)):
            raise AssertionError(f"{fail_message} The processes have different values: {rows}.".strip())


def sync_global_devices(name: str) -> None:
    """Waits until every process has called it with this name."""
    assert_equal(np.uint32(zlib.crc32(name.encode())), f"Another process waits at a barrier other than {name!r}.")


def host_local_array_to_global_array_impl(arr: Any, *, global_mesh: Mesh, pspec: PartitionSpec) -> Any:
    """`host_local_array_to_global_array` for one array."""
    if type(arr) is ArrayImpl and not arr.is_fully_addressable:
        return arr
    local = arr if isinstance(arr, np.ndarray) else to_array(arr)
    return shards.make_array_from_process_local_data(NamedSharding(global_mesh, pspec), local)


def global_array_to_host_local_array_impl(arr: Any, *, global_mesh: Mesh, pspec: PartitionSpec) -> Any:
    """`global_array_to_host_local_array` for one array."""
    whole = ops.device_put(arr, NamedSharding(global_mesh, pspec))
    return whole if whole.is_fully_addressable else shards.process_local(whole)


def _convert(one: Any, inputs: Any, mesh: Mesh, pspecs: Any) -> Any:
    leaves, treedef = tree.flatten(inputs)
    specs = tree.broadcast_prefix(pspecs, treedef, lambda node: node is None, ("pspecs", "the arrays"))
    return treedef.unflatten(one(x, global_mesh=mesh, pspec=spec or PartitionSpec()) for x, spec in zip(leaves, specs))


def host_local_array_to_global_array(local_inputs: Any, global_mesh: Mesh, pspecs: Any) -> Any:
    """Returns the arrays, split over the mesh by `pspecs`, of which each process passes its own part."""
    return _convert(host_local_array_to_global_array_impl, local_inputs, global_mesh, pspecs)


def global_array_to_host_local_array(global_inputs: Any, global_mesh: Mesh, pspecs: Any) -> Any:
    """Returns this process's part of arrays that are split over the mesh by `pspecs`."""
    return _convert(global_array_to_host_local_array_impl, global_inputs, global_mesh, pspecs)


def _rescaled(arr: ShapedArray, pspec: PartitionSpec, source: Mesh, target: Mesh) -> ShapedArray:
    block = NamedSharding(source, pspec).shard_shape(arr.shape)
    counts = NamedSharding(target, pspec)._counts(arr.ndim)
    return ShapedArray([size * count for size, count in zip(block, counts)], arr.dtype)


def ltg_abstract_eval(arr: ShapedArray, *, global_mesh: Mesh, pspec: PartitionSpec) -> ShapedArray:
    """Returns the type of the global array whose local part has the type `arr`."""
    return _rescaled(arr, pspec, global_mesh.local_mesh, global_mesh)


def gtl_abstract_eval(arr: ShapedArray, *, global_mesh: Mesh, pspec: PartitionSpec) -> ShapedArray:
    """Returns the type of the local part of a global array of type `arr`."""
    return _rescaled(arr, pspec, global_mesh, global_mesh.local_mesh)


def ltg_batcher(insert_axis: Any, axis_data: Any, vals_in: Any, dims_in: Any, global_mesh: Any, pspec: Any) -> Any:
    """JAX's rule for these conversions under `vmap`, which is not supported."""
    raise NotImplementedError("Converting between local and global arrays under vmap is not supported.")


def reached_preemption_sync_point(step_id: int) -> bool:
    """JAX's test for a step at which to save before preemption, which is not supported."""
    raise NotImplementedError("Preemption notices are not supported. Handle SIGTERM, and agree by process_allgather.")


class ProcessFailureError(Exception):
    """Raised by `live_devices` if some of them failed during its block."""

    def __init__(self, failed_devices: Any) -> None:
        super().__init__(f"The processes of these devices have failed: {failed_devices}.")
        self.failed_devices = failed_devices


@contextlib.contextmanager
def live_devices(devices: Sequence[Any]) -> Iterator[set[Any]]:
    """A context manager that gives those of `devices` whose processes are alive. All those processes must enter it."""
    if cluster.current is None:
        raise RuntimeError("live_devices needs distributed.initialize to have been called.")
    link = cluster.current.link

    def alive() -> set[Any]:
        processes = link.get_live_nodes(sorted({device.process_index for device in devices}))
        return {device for device in devices if device.process_index in processes}

    before = alive()
    yield before
    if failed := before - alive():
        raise ProcessFailureError(failed)
