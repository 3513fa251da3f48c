"""Arranging devices into the grid of a mesh."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._sharding import devices as device_lists
from mini_jax._sharding.mesh import AxisType, Mesh, as_names

# For a `device_kind`, a function `(mesh_shape, devices, **options)` that returns a better grid, or None.
device_kind_handler_dict: dict[str, Callable[..., Any]] = {}


def create_device_mesh(
    mesh_shape: Sequence[int],
    devices: Sequence[Any] | None = None,
    *,
    contiguous_submeshes: bool = False,
    allow_split_physical_axes: bool = False,
) -> np.ndarray:
    """Returns all the devices as an array of `mesh_shape`, in which the last axis joins those that are closest.

    Devices keep their order, which groups them by process. A TPU's torus is not taken into account, so the two
    options change nothing unless `device_kind_handler_dict` has an entry for the devices.
    """
    devices = list(device_lists.devices() if devices is None else devices)
    if math.prod(mesh_shape) != len(devices):
        raise ValueError(
            f"A mesh of shape {tuple(mesh_shape)} needs {math.prod(mesh_shape)} devices, not {len(devices)}."
        )
    handler = device_kind_handler_dict.get(devices[0].device_kind)
    grid = handler and handler(mesh_shape, devices, contiguous_submeshes=contiguous_submeshes)
    return np.array(devices, object).reshape(mesh_shape) if grid is None else grid


def create_hybrid_device_mesh(
    mesh_shape: Sequence[int],
    dcn_mesh_shape: Sequence[int],
    devices: Sequence[Any] | None = None,
    *,
    process_is_granule: bool = False,
    should_sort_granules_by_key: bool = True,
    allow_split_physical_axes: bool = False,
) -> np.ndarray:
    """Returns a grid of shape `dcn_mesh_shape` whose cells, one per slice or process, are grids of `mesh_shape`."""
    key = "process_index" if process_is_granule else "slice_index"
    granules: dict[int, list[Any]] = {}
    for device in device_lists.devices() if devices is None else devices:
        if not hasattr(device, key):
            raise ValueError(f"{device} belongs to no slice. Pass process_is_granule=True to group by process.")
        granules.setdefault(getattr(device, key), []).append(device)
    if len(granules) != math.prod(dcn_mesh_shape) or len(mesh_shape) != len(dcn_mesh_shape):
        raise ValueError(f"dcn_mesh_shape is {dcn_mesh_shape}, for {len(granules)} granules of shape {mesh_shape}.")
    order = sorted(granules) if should_sort_granules_by_key else granules
    cells = np.stack([create_device_mesh(mesh_shape, granules[index]) for index in order])
    rank = len(mesh_shape)
    interleaved = cells.reshape(*dcn_mesh_shape, *mesh_shape).transpose([i + j for i in range(rank) for j in (0, rank)])
    return interleaved.reshape(np.multiply(mesh_shape, dcn_mesh_shape))


def make_mesh(
    axis_shapes: Sequence[int], axis_names: Any, axis_types: Any = None, *, devices: Sequence[Any] | None = None
) -> Mesh:
    """Returns a mesh of the first devices. Its axes are `Explicit` unless `axis_types` says otherwise."""
    devices = list(device_lists.devices() if devices is None else devices)
    if not all(isinstance(size, int | np.integer) and size > 0 for size in axis_shapes):
        raise ValueError(f"make_mesh takes a tuple of positive integers as the shape, not {axis_shapes!r}.")
    if (count := math.prod(axis_shapes)) > len(devices):
        raise ValueError(
            f"A mesh of shape {tuple(axis_shapes)} needs {count} devices, but there are {len(devices)}. "
            f"On a CPU, set JAX_NUM_CPU_DEVICES={count}."
        )
    types = (AxisType.Explicit,) * len(as_names(axis_names)) if axis_types is None else axis_types
    return Mesh(create_device_mesh(axis_shapes, devices[:count]), axis_names, types)
