"""`pmap`, as `jit` of `shard_map` over a mesh with one axis."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base.source import function_name
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import BoundedCache, like
from mini_jax._core import shards, tree
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.functions import Call, as_argnums, check_callable
from mini_jax._core.types import canonicalize_axis, replaced
from mini_jax._sharding import devices as device_lists
from mini_jax._sharding.mesh import NO_MESH, Mesh, ambient_with, get_abstract_mesh
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._staged.jit.dispatch import jit
from mini_jax._staged.jit.inspection import abstract_leaves
from mini_jax._staged.spmd.manual import ManualRegion
from mini_jax._staged.spmd.shard_map import map_call, spec_along
from mini_jax._transforms.vmap import check_axes, input_dims, mapped_size

_UNNAMED = "_pmap"


def _is_none(node: Any) -> bool:
    return node is None


def _mesh(size: int, name: Hashable, devices: Sequence[Any] | None, backend: Any, axis_size: int | None) -> Mesh:
    """Returns the mesh on which each process maps over `size` of its own devices."""
    if devices is None:
        processes = [device_lists.local_devices(i, backend) for i in device_lists.process_indices(backend)]
        if not 0 < size <= (available := min(map(len, processes))):
            raise ValueError(f"pmap needs a device for each of the {size} mapped elements, but has {available}.")
        devices = [device for own in processes for device in own[:size]]
    mesh = Mesh(list(devices), (name,))
    if len(mesh.local_devices) != size:
        raise ValueError(f"pmap maps over {size} elements, but was given {len(mesh.local_devices)} local devices.")
    if axis_size not in (None, mesh.size):
        raise ValueError(f"pmap: axis_size is {axis_size}, but the map runs on {mesh.size} devices.")
    return mesh


def _over_mesh(call: Call, mesh: Mesh, dims: Sequence[int | None], out_axes: Any, donated: Sequence[int]) -> Any:
    """Returns the jitted function of a call's leaves, which have the whole mesh's size along `dims`."""
    (name,), results = mesh.axis_names, {}

    def on_block(*blocks: Array) -> dict[int, Array]:
        outputs = call.flat(*[x if dim is None else ops.squeeze(x, [dim]) for x, dim in zip(blocks, dims)])
        targets = tree.broadcast_prefix(out_axes, call.out_tree, _is_none, ("out_axes", f"the result of {call.title}"))
        targets = [d if d is None else canonicalize_axis(d, x.ndim + 1, "pmap") for x, d in zip(outputs, targets)]
        results.update({i: spec_along(name, dim) for i, dim in enumerate(targets)})
        return {i: x if dim is None else ops.expand_dims(x, [dim]) for i, (x, dim) in enumerate(zip(outputs, targets))}

    def whole(*arrays: Array) -> Any:
        inner, region = Call("pmap", like(call.fun)(on_block), arrays), ManualRegion(mesh.abstract_mesh, (name,), False)
        outputs = map_call(inner, mesh, region, [spec_along(name, dim) for dim in dims], results)
        return call.out_tree.unflatten(outputs.values())

    whole.__name__ = function_name(call.fun)
    return jit(whole, donate_argnums=donated)


def _own_mesh() -> contextlib.AbstractContextManager:
    if get_abstract_mesh().manual_axes:
        raise ValueError("pmap cannot run inside pmap or shard_map. Use shard_map over a mesh with several axes.")
    return ambient_with(concrete=None, abstract=NO_MESH)


def pmap(
    fun: Callable,
    axis_name: Hashable | None = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Sequence[int] = (),
    devices: Sequence[Any] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> Any:
    """Returns a compiled function that, like `vmap`, applies `fun` to each slice, but on a device of its own.

    With several processes, each passes and receives the slices of its own devices. A result whose `out_axes` is None
    is the first device's. New code is better served by `shard_map`.
    """
    check_callable(fun, "pmap")
    static = as_argnums(static_broadcasted_argnums, "static_broadcasted_argnums")
    donate = as_argnums(donate_argnums, "donate_argnums")
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    check_axes(in_axes, "in_axes")
    check_axes(out_axes, "out_axes")
    if devices is not None and not len(devices):
        raise ValueError("pmap: devices must be None or hold at least one device.")
    name, functions = _UNNAMED if axis_name is None else axis_name, BoundedCache(64)

    def prepare(call: Call, args: tuple, leaves: list[Any]) -> tuple[Any, Mesh, list[NamedSharding]]:
        if not all(-len(args) <= i < len(args) for i in static):
            raise ValueError(f"{call.title}: static_broadcasted_argnums is {static}, with {len(args)} arguments.")
        is_listed = isinstance(in_axes, tuple) and len(in_axes) == len(args)
        dims = input_dims(call, tuple([in_axes[i] for i in call.positions]) if is_listed else in_axes)
        size = mapped_size(call, leaves, dims, axis_size if dims.count(None) == len(dims) else None)
        if (found := functions.get(key := (call.in_tree, call.static_key(), size, *dims))) is None:
            mesh, call.leaves = _mesh(size, name, devices, backend, axis_size), []
            flags = [position in donate for position, subtree in call.subtrees() for _ in range(subtree.num_leaves)]
            jitted = _over_mesh(call, mesh, dims, out_axes, np.flatnonzero(flags).tolist())
            found = functions.store(key, (jitted, mesh, [NamedSharding(mesh, spec_along(name, dim)) for dim in dims]))
        return found

    @like(fun)
    @api_boundary
    def mapped(*args: Any, **kwargs: Any) -> Any:
        call = Call("pmap", fun, args, kwargs, static)
        jitted, mesh, shardings = prepare(call, args, arrays := call.arrays())
        with _own_mesh():
            if mesh.is_multi_process:
                outputs = jitted(*map(shards.from_process_local, arrays, shardings))
                return tree.map(shards.process_local, outputs)
            return jitted(*[ops.place(x, s, "pmap") if type(x) is ArrayImpl else x for x, s in zip(arrays, shardings)])

    @api_boundary
    def trace(*args: Any, **kwargs: Any) -> Any:
        call = Call("pmap", fun, args, kwargs, static)
        avals = abstract_leaves(call)
        jitted, mesh, shardings = prepare(call, args, [shards.stand_in(aval) for aval in avals])
        if mesh.is_multi_process:
            raise NotImplementedError("pmap's trace and lower are not supported with several processes.")
        with _own_mesh():
            return jitted.trace(*map(shards.described, avals, shardings)).taking(call.in_tree)

    vars(mapped).update(trace=trace, lower=lambda *args, **kwargs: trace(*args, **kwargs).lower())
    return mapped


def device_put_sharded(shards: Sequence[Any], devices: Sequence[Any]) -> Any:
    """Stacks pytrees of one structure along a new axis, with each on its own device, as `pmap` takes them."""
    if not isinstance(shards, Sequence) or len(shards) != len(devices) or not devices:
        raise ValueError(f"device_put_sharded takes a list with one entry for each of the {len(devices)} devices.")
    sharding = NamedSharding(Mesh(list(devices), (_UNNAMED,)), spec_along(_UNNAMED, 0))
    return tree.map(lambda *parts: _stacked(parts, sharding), *shards)


def _stacked(parts: Sequence[Any], sharding: NamedSharding) -> Array:
    rows = [ops.expand_dims(x, [0]) for x in map(ops.device_put, parts, sharding.mesh.local_devices)]
    return shards.make_array_from_single_device_arrays(replaced(rows[0].shape, 0, len(rows)), sharding, rows)


def device_put_replicated(x: Any, devices: Sequence[Any]) -> Any:
    """`device_put_sharded` with a copy of one pytree for each device."""
    return device_put_sharded([x] * len(devices), devices)
