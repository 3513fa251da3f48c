"""Giving devices to the arrays that a transformation makes from types alone, such as zeros and the first cotangent."""

import contextlib
from collections.abc import Sequence
from typing import Any

from mini_jax._backend.sites import meshes_in
from mini_jax._core.array import ArrayImpl
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._sharding.mesh import Mesh, current_mesh
from mini_jax._sharding.mesh_types import WHOLE

_NOTHING = contextlib.nullcontext()


def own_mesh(values: Sequence[Any]) -> contextlib.AbstractContextManager:
    """Returns the mesh of an explicitly sharded array among these, to enter, unless a mesh is current already."""
    for x in values:
        if type(x) is ArrayImpl and x.aval.explicit is not None and current_mesh().empty:
            return x._placement.mesh or _NOTHING
    return _NOTHING


def mesh_for(linear: ClosedJaxpr, values: Sequence[Any]) -> contextlib.AbstractContextManager:
    """`own_mesh` for running a derivative, whose function may have closed over its mesh, or over an array on it."""
    if (found := own_mesh(values)) is not _NOTHING or not current_mesh().empty:
        return found
    if all([var.aval.mesh_type is WHOLE for eqn in linear.eqns for var in eqn.outvars]):
        return _NOTHING
    return next((mesh for mesh in meshes_in(linear) if isinstance(mesh, Mesh) and mesh.explicit_axes), _NOTHING)
