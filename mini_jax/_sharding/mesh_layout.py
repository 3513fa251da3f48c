"""Arranging devices into the grid of a mesh."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._sharding import devices as device_lists
from mini_jax._sharding import torus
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

    On a TPU slice, each axis follows the wires between chips. Other devices keep their order, which groups them by
    process.

    Args:
        contiguous_submeshes: Keeps each process's chips together in one box of the result.
        allow_split_physical_axes: If the shape cannot be made of a slice's whole axes, cuts those up. Otherwise the
            result is then filled along one path through the slice.
    """
    devices = list(device_lists.devices() if devices is None else devices)
    if math.prod(mesh_shape) != len(devices):
        raise ValueError(
            f"A mesh of shape {tuple(mesh_shape)} needs {math.prod(mesh_shape)} devices, not {len(devices)}."
        )
    handler = device_kind_handler_dict.get(devices[0].device_kind)
    grid = handler and handler(mesh_shape, devices, contiguous_submeshes=contiguous_submeshes)
    if grid is not None:
        return grid
    if len(devices) == 1 or (chips := torus.physical_grid(devices)) is None:
        return np.array(devices, object).reshape(mesh_shape)
    grid = torus.arrange(chips, mesh_shape, allow_split_physical_axes or contiguous_submeshes)
    return _grouped_by_process(grid) if contiguous_submeshes else grid


def _grouped_by_process(grid: np.ndarray) -> np.ndarray:
    owners = np.vectorize(lambda device: device.process_index)(grid)
    first_owners = [np.moveaxis(owners, axis, 0).reshape(size, -1).min(1) for axis, size in enumerate(grid.shape)]
    order = np.ix_(*[np.argsort(firsts, stable=True) for firsts in first_owners])
    for process in np.unique(owners):
        own = np.argwhere(owners[order] == process)
        if math.prod(np.ptp(own, axis=0) + 1) != len(own):
            raise ValueError(f"In a mesh of shape {grid.shape}, the devices of process {process} cannot form one box.")
    return grid[order]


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
    arranged = functools.partial(create_device_mesh, mesh_shape, allow_split_physical_axes=allow_split_physical_axes)
    cells = np.stack([arranged(granules[index]) for index in order])
    rank = len(mesh_shape)
    interleaved = cells.reshape(*dcn_mesh_shape, *mesh_shape).transpose([i + j for i in range(rank) for j in (0, rank)])
    return interleaved.reshape(np.multiply(mesh_shape, dcn_mesh_shape))


def make_mesh(
    axis_sizes: Any = None,
    axis_names: Any = None,
    axis_types: Any = None,
    *,
    devices: Sequence[Any] | None = None,
    axis_shapes: Any = None,
) -> Mesh:
    """Returns a mesh of the first devices. Its axes are `Explicit` unless `axis_types` says otherwise.

    `axis_shapes` is the earlier name of `axis_sizes`.
    """
    if (axis_sizes is None) == (axis_shapes is None) or axis_names is None:
        raise TypeError("make_mesh takes the axes' sizes, once, and their names, as in make_mesh((2, 4), ('x', 'y')).")
    axis_sizes = axis_shapes if axis_sizes is None else axis_sizes
    devices = list(device_lists.devices() if devices is None else devices)
    if not all(isinstance(size, int | np.integer) and size > 0 for size in axis_sizes):
        raise ValueError(f"make_mesh takes a tuple of positive integers as the shape, not {axis_sizes!r}.")
    if (count := math.prod(axis_sizes)) > len(devices):
        raise ValueError(
            f"A mesh of shape {tuple(axis_sizes)} needs {count} devices, but there are {len(devices)}. "
            f"On a CPU, set JAX_NUM_CPU_DEVICES={count}."
        )
    types = (AxisType.Explicit,) * len(as_names(axis_names)) if axis_types is None else axis_types
    return Mesh(create_device_mesh(axis_sizes, devices[:count], allow_split_physical_axes=True), axis_names, types)
