"""Moving arrays between the host and devices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._backend.executable import resharded
from mini_jax._base.context import state
from mini_jax._core import transfers, tree
from mini_jax._core.array import Array, ArrayImpl, is_foreign, moved, to_array
from mini_jax._core.shards import from_callback
from mini_jax._core.sharing import successor
from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapedArray
from mini_jax._ops.conversion import Identity
from mini_jax._sharding.devices import Placement, default_placement, placement_for
from mini_jax._sharding.layouts import AUTO, parted
from mini_jax._sharding.mesh import AbstractMesh
from mini_jax._sharding.shardings import (
    DEFAULT_MEMORY,
    Index,
    MemorySpace,
    NamedSharding,
    Sharding,
    as_sharding,
    check_fits,
    in_full,
    unless_meshless,
)

__all__ = [
    "block_until_ready",
    "copy_to_host_async",
    "device_get",
    "device_put",
    "device_put_p",
    "place",
    "to_memory_p",
]


class _DevicePut(Identity):
    """Moves an array to one device. Inside a compiled program only the kind of memory counts."""

    propagates = False

    def infer(self, x: ShapedArray, **params: Any) -> ShapedArray:
        return x.update(sharding=None, memory_space=params["placement"].memory)

    def impl(self, x: ArrayImpl, *, placement: Placement) -> Array:
        return resharded(x, placement)


class _ToMemory(Identity):
    """Moves an array to another memory of the devices that hold it. `_passes/memories.py` adds the moves back."""

    is_deterministic = False  # Merging two fetches would keep the value on the device in between.
    propagates = False

    def infer(self, x: ShapedArray, **params: Any) -> ShapedArray:
        return x.update(memory_space=MemorySpace.Device if params["kind"] == DEFAULT_MEMORY else MemorySpace.Host)

    def impl(self, x: ArrayImpl, *, kind: str) -> Array:
        return resharded(x, x._placement.in_memory(kind))

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, *, kind: str) -> Value:
        if emit.platform == "cpu":  # All its kinds are the same memory.
            return x
        attributes = {
            "call_target_name": '"annotate_device_placement"',
            "has_side_effect": True,
            "mhlo.frontend_attributes": f"{{_xla_buffer_placement = {syntax.string(kind)}}}",
        }
        return emit.op("stablehlo.custom_call", [x], out, attributes)


device_put_p, to_memory_p = _DevicePut("device_put"), _ToMemory("to_memory")


def place(x: Array, device: Any, caller: str) -> Array:
    """Commits `x` to a user's `device=` or `out_sharding=` argument, unless that is None."""
    if unless_meshless(device) is None:
        return x
    if not isinstance(sharding := as_sharding(device, caller), NamedSharding):
        return device_put_p.bind(x, placement=placement_for(sharding))
    if caller != "device_put" and not any(sharding.spec[x.ndim :]):  # Another array's, as from `typeof`, may be longer.
        sharding = sharding.update(spec=sharding.spec.update(partitions=sharding.spec[: x.ndim]))
    check_fits(sharding, x.shape, f"{caller}: the array")
    if caller != "device_put":
        if isinstance(sharding.mesh, AbstractMesh) and not sharding.mesh.explicit_axes and not any(sharding.spec):
            return x  # It is that of a type, which says nothing about automatic axes.
        sharding = in_full(sharding, x.ndim)
    return ops.reshard_p.bind(x, sharding=ops.for_here(sharding, caller))


def _uploaded(leaf: Any, target: Any) -> Array:
    """Returns a leaf as an array. NumPy data goes straight to its devices, on none of which it may fit whole."""
    if unless_meshless(target) is None or not isinstance(leaf, np.ndarray) or state.trace is not state.eager:
        return to_array(leaf, "device_put: each leaf")
    sharding = as_sharding(target, "device_put")
    check_fits(sharding, leaf.shape, "device_put: the array")
    is_abstract = isinstance(getattr(sharding, "mesh", None), AbstractMesh)
    return to_array(leaf, "device_put: each leaf", None if is_abstract else placement_for(sharding))


def _check_source(leaf: Any, source: Any) -> None:
    sharding = as_sharding(parted(source)[0], "device_put: src")
    if type(leaf) is ArrayImpl and leaf.committed and not isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        if sharding.device_set != leaf.devices():
            raise ValueError(f"device_put: src is {source}, but the {leaf.aval} array lies on {leaf.sharding}.")


def _put(leaf: Any, target: Any) -> Array:
    """Returns one leaf at its target. That may be the leaf itself, or share its memory."""
    if isinstance(target, MemorySpace):
        host = default_placement().in_memory(target.value).sharding if target is MemorySpace.Host else None
        array = _uploaded(leaf, host)
        return array if target.value is None else to_memory_p.bind(array, kind=target.value)
    target, layout = parted(target)
    if type(leaf) is ArrayImpl and state.trace is state.eager:
        if target is None and not leaf.committed and leaf._placement is not default_placement():
            return moved(leaf, default_placement())
        if leaf._placement.layout is not None and target == leaf.sharding:
            return ops.in_layout(leaf, layout, "device_put")
    return ops.in_layout(place(_uploaded(leaf, target), target, "device_put"), layout, "device_put")


@transfers.explicit
def device_put(x: Any, device: Any = None, *, src: Any = None, donate: Any = False, may_alias: Any = None) -> Any:
    """Returns a pytree of arrays on a device, a sharding, a `Format` or a `memory.Space`, or a matching tree of them.

    With a device the results are committed to it, and operations on them run there.

    Args:
        src: Where the arrays lie now. It is an error if a committed one has other devices.
        donate: Deletes the arrays that are given. One that need not move hands its memory to the result.
        may_alias: If False, a result never shares the memory of an array that lives on.
    """
    leaves, treedef = tree.flatten(x)

    def for_each_leaf(name: str, value: Any) -> list[Any]:
        if value is None or isinstance(value, bool | Sharding):
            return [value] * len(leaves)
        return tree.broadcast_prefix(value, treedef, lambda node: node is None, (name, "the tree given to device_put"))

    results: list[Any] = []
    spent = []
    settings = map(for_each_leaf, ("device", "src", "donate", "may_alias"), (device, src, donate, may_alias))
    for leaf, target, source, donated, alias in zip(leaves, *settings):
        if donated and alias:
            raise ValueError("device_put: donate=True and may_alias=True contradict each other.")
        if source is not None:
            _check_source(leaf, source)
        try:
            array = _put(leaf, target)
        except ValueError as error:
            raise tree.at_leaf(error, treedef, len(results)) from None
        if type(leaf) is ArrayImpl and type(array) is ArrayImpl:
            if donated and not state.trace.stages:
                spent.append(leaf)
                array = successor(leaf) if array is leaf else array
            elif alias is False and array._placement.devices == leaf._placement.devices:
                array = resharded(moved(array, array._placement), array._placement)
        results.append(array)
    for leaf in spent:
        leaf.delete()
    return treedef.unflatten(results)


def make_array_from_callback(
    shape: Sequence[int], sharding: Any, data_callback: Callable[[Index], Any], dtype: Any = None
) -> Array:
    """Returns the array, with a sharding or a `Format`, whose block at a tuple of slices is `data_callback(slices)`.

    It is called once for each distinct block that this process holds.
    """
    caller, (target, layout) = "make_array_from_callback", parted(sharding)
    if target is None or layout is AUTO:
        raise TypeError(f"{caller} needs a sharding, and a layout that is not AUTO, but was given {sharding}.")
    return ops.in_layout(from_callback(tuple(shape), as_sharding(target, caller), data_callback, dtype), layout, caller)


@transfers.explicit
def device_get(x: Any) -> Any:
    """Returns a pytree with each array as a NumPy array. Keys and other leaves are kept as they are."""

    def fetch(leaf: Any) -> Any:
        is_plain = (type(leaf) is ArrayImpl and leaf.aval.kind != "x") or is_foreign(leaf)
        return np.asarray(leaf) if is_plain else leaf

    return tree.map(fetch, _call_on_leaves(x, "_start_reading"))


def _call_on_leaves(x: Any, method: str) -> Any:
    for leaf in tree.leaves(x):
        if type(leaf) is ArrayImpl or (not isinstance(leaf, Tracer) and hasattr(leaf, method)):
            getattr(leaf, method)()
    return x


def copy_to_host_async(x: Any) -> Any:
    """Starts copying each array of a pytree to the host, and returns the tree."""
    return _call_on_leaves(x, "copy_to_host_async")


def block_until_ready(x: Any) -> Any:
    """Waits until each array of a pytree has been computed, and returns the tree."""
    return _call_on_leaves(x, "block_until_ready")
