"""Collectives, of which we have one set for `vmap` and one for meshes, and statements about placement."""

from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core.array import Array
from mini_jax._core.primitive import Primitive
from mini_jax._ops import collectives as in_batch
from mini_jax._ops import mesh_collectives as on_mesh
from mini_jax._sharding.mesh import NO_MESH
from mini_jax._sharding.shardings import MemorySpace
from mini_jax.compat._jaxprs.table import IS_RECENT, SPELLINGS, JaxOnly, Spelled


def _all_reduce(name: str, fun: Callable) -> JaxOnly:
    return JaxOnly(name, lambda x, *, axes, axis_index_groups=None: fun(x, axes, axis_index_groups=axis_index_groups))


def _gathering(to: str) -> Callable:
    return lambda x, *, all_gather_dimension, axis_size, **params: lax.all_gather(
        x, axis=all_gather_dimension, to=to, **params
    )


psum_p, psum_invariant_p = _all_reduce("psum", lax.psum), _all_reduce("psum_invariant", lax.psum)
pmax_p, pmin_p = _all_reduce("pmax", lax.pmax), _all_reduce("pmin", lax.pmin)
all_gather_p = JaxOnly("all_gather", _gathering("varying"))
all_gather_invariant_p = JaxOnly("all_gather_invariant", _gathering("invarying"))
all_gather_reduced_p = JaxOnly("all_gather_reduced", _gathering("reduced"))
unreduced_psum_p = _all_reduce("unreduced_psum", lax.psum)
reduce_scatter_p, unreduced_reduce_scatter_p = (
    JaxOnly(name, lambda x, *, axis_size, **params: lax.psum_scatter(x, **params))
    for name in ("reduce_scatter", "unreduced_reduce_scatter")
)
all_to_all_p, ppermute_p = JaxOnly("all_to_all", lax.all_to_all), JaxOnly("ppermute", lax.ppermute)
ragged_all_to_all_p = JaxOnly("ragged_all_to_all", lax.ragged_all_to_all)
axis_index_p = JaxOnly("axis_index", lax.axis_index)
pvary_p = JaxOnly("pvary", lambda x, *, axes: ops.pvary(x, axes))

_BY_NAME = {primitive.name: primitive for primitive in (psum_p, pmax_p, pmin_p)}


@SPELLINGS(in_batch.psum_p, in_batch.pmax_p, in_batch.pmin_p)
def _over_batch(primitive: Primitive, x: Any, *, axis_name: Any) -> Spelled:
    return Spelled(_BY_NAME[primitive.name], [x], {"axes": (axis_name,), "axis_index_groups": None})


def _adds_terms(x: Any, peers: on_mesh.Peers) -> bool:
    return x.aval.mat.unreduced.issuperset(peers.axes)


@SPELLINGS(on_mesh.psum_p, on_mesh.pmax_p, on_mesh.pmin_p)
def _over_mesh(primitive: Primitive, x: Any, *, peers: on_mesh.Peers) -> Spelled:
    if primitive is on_mesh.psum_p and peers.checked and peers.groups is None:
        return Spelled(unreduced_psum_p if _adds_terms(x, peers) else psum_invariant_p, [x], {"axes": peers.axes})
    return Spelled(_BY_NAME[primitive.name], [x], {"axes": peers.axes, "axis_index_groups": peers.groups})


def _among(peers: on_mesh.Peers) -> dict[str, Any]:
    return {"axis_name": peers.axes, "axis_index_groups": peers.groups, "tiled": True}


@SPELLINGS(in_batch.all_gather_p)
def _gather_batch(_: Any, x: Any, *, axis_name: Any, size: Any) -> Spelled:
    params = {"axis_name": (axis_name,), "axis_index_groups": None, "tiled": False}
    return Spelled(all_gather_p, [x], params | {"all_gather_dimension": 0, "axis_size": size})


@SPELLINGS(on_mesh.all_gather_p)
def _gather_mesh(_: Any, x: Any, *, peers: on_mesh.Peers, axis: int, invariant: bool, reduced: bool = False) -> Spelled:
    params = _among(peers) | {"all_gather_dimension": axis, "axis_size": peers.size}
    primitive = all_gather_reduced_p if reduced else all_gather_invariant_p if invariant else all_gather_p
    return Spelled(primitive, [x], params)


@SPELLINGS(on_mesh.reduce_scatter_p)
def _reduce_scatter(_: Any, x: Any, *, peers: on_mesh.Peers, axis: int) -> Spelled:
    primitive = unreduced_reduce_scatter_p if _adds_terms(x, peers) else reduce_scatter_p
    return Spelled(primitive, [x], _among(peers) | {"scatter_dimension": axis, "axis_size": peers.size})


SPELLINGS[on_mesh.all_to_all_p] = lambda _, x, *, peers, **axes: Spelled(all_to_all_p, [x], _among(peers) | axes)
SPELLINGS[on_mesh.ppermute_p] = lambda _, x, *, peers, perm: Spelled(
    ppermute_p, [x], {"axis_name": peers.axes, "perm": perm}
)
SPELLINGS[in_batch.axis_index_p] = lambda _, **params: Spelled(axis_index_p, [], params)
SPELLINGS[ops.pvary_p] = lambda _, x, *, axes: Spelled(pvary_p, [x], {"axes": tuple(sorted(axes, key=str))})


@SPELLINGS(on_mesh.axis_index_p)
def _axis_index(_: Any, *, peers: on_mesh.Peers) -> Spelled:
    return Spelled(axis_index_p, [], {"axis_name": peers.axes[0] if len(peers.axes) == 1 else peers.axes})


# Placement.


def _constrain(x: Array, *, sharding: Any, layout: Any, context_mesh: Any, unconstrained_dims: Any = ()) -> Array:
    """The sharding itself names its mesh and the dimensions that are left open."""
    if layout is not None:
        raise NotImplementedError("sharding_constraint_p takes no layout; use with_layout_constraint.")
    return lax.with_sharding_constraint(x, sharding)


def _put(*arrays: Array, devices: tuple, srcs: tuple, copy_semantics: tuple) -> list[Array]:
    """Whether a buffer is shared or copied changes no result."""
    return [ops.device_put(x, device, src=source) for x, device, source in zip(arrays, devices, srcs, strict=True)]


sharding_constraint_p = JaxOnly("sharding_constraint", _constrain)
reshard_p = JaxOnly("reshard", lambda x, *, dst_sharding, concrete_mesh: ops.reshard_p.bind(x, sharding=dst_sharding))
device_put_p = JaxOnly("device_put", _put, multiple_results=True)


@SPELLINGS(ops.sharding_constraint_p)
def _sharding_constraint(_: Any, x: Any, *, sharding: Any) -> Spelled:
    open_dims = frozenset([i for i, entry in enumerate(sharding.spec) if entry is type(sharding.spec).UNCONSTRAINED])
    params = {"sharding": sharding, "layout": None, "context_mesh": NO_MESH}
    return Spelled(sharding_constraint_p, [x], params if IS_RECENT else params | {"unconstrained_dims": open_dims})


def _put_on(x: Any, device: Any) -> Spelled:
    return Spelled(device_put_p, [x], {"devices": (device,), "srcs": (None,), "copy_semantics": (None,)})


SPELLINGS[ops.reshard_p] = lambda _, x, *, sharding: Spelled(
    reshard_p, [x], {"dst_sharding": sharding, "concrete_mesh": None}
)
SPELLINGS[ops.device_put_p] = lambda _, x, *, placement: _put_on(x, placement.sharding)


@SPELLINGS(ops.to_memory_p)
def _to_memory(primitive: Primitive, x: Any, *, kind: str) -> Spelled:
    space = next((space for space in MemorySpace if space.value == kind), None)
    return Spelled(primitive, [x], {"kind": kind}) if space is None else _put_on(x, space)
