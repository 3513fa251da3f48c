"""The primitives that read and write refs.

They need no rules for differentiation or batching. Where a ref holds its value they are ordinary operations on that
value, and a program that has recorded them is discharged before it is transformed.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend.executable import resharded
from mini_jax._base import errors
from mini_jax._base.context import state
from mini_jax._core.array import Array, ArrayImpl, to_array
from mini_jax._core.primitive import Effect, Primitive, any_unreduced
from mini_jax._core.refs import REF_EFFECT, AbstractRef, Ref
from mini_jax._core.staging import StagingTrace, trace_to_jaxpr
from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapedArray
from mini_jax._ops.ref_paths import Path, read_path, type_at, write_path
from mini_jax._sharding.mesh_types import WHOLE


def _outwards(trace: Any) -> Iterator[Any]:
    while trace is not None:
        yield trace
        trace = trace.parent


def route(ref: Ref) -> tuple[StagingTrace | None, list[Any]]:
    """Returns the trace that must record a use of the ref, if any, and the transformations inside that or the ref's."""
    owner = ref._owner()
    around = list(_outwards(owner))
    inside: list[Any] = []
    for trace in _outwards(state.trace):
        if trace in around:
            break
        if isinstance(trace, StagingTrace) and trace.records_refs():
            return trace, inside
        inside.append(trace)
    return (None if ref._var is None else owner), inside


def traced_by(traces: Sequence[Any], values: Sequence[Array]) -> Any:
    return next((x._trace for x in values if isinstance(x, Tracer) and x._trace in traces), None)


def unshared(x: Array) -> Array:
    """Returns an array that nobody else holds. A ref's own buffer is overwritten by `jit`, so it must be such."""
    return copy.copy(x) if isinstance(x, ArrayImpl) and not state.trace.stages else x


class Access(Primitive):
    propagates, linear_in = False, any_unreduced

    def effects(self, params: dict[str, Any]) -> frozenset[Effect]:
        return frozenset([REF_EFFECT])


class _Read(Access):
    def infer(self, ref: AbstractRef, *starts: ShapedArray, path: Path) -> ShapedArray:  # type: ignore[override]
        if any(aval.mesh_type is not WHOLE for aval in (ref.inner_aval, *starts)):
            return trace_to_jaxpr(lambda x, *at: [read_path(x, path, at)], [ref.inner_aval, *starts]).out_avals[0]
        return type_at(ref.inner_aval, path)

    def bind(self, ref: Ref, *starts: Any, path: Path = ()) -> Array:  # type: ignore[override]
        recorder, inside = route(ref)
        if recorder is None:
            part = read_path(ref._value, path, starts)
            return unshared(part) if part is ref._value else part
        if traced_by(inside, starts):
            return read_path(self.bind(ref), path, starts)
        return recorder.stage(self, [ref, *map(to_array, starts)], {"path": path})  # type: ignore[list-item]


class _Write(Access):
    """Puts a value into a ref with the scatter operation of the given name."""

    multiple_results = True

    def __init__(self, name: str, scatter: str) -> None:
        super().__init__(name)
        self.scatter = scatter

    def infer(self, *avals: Any, path: Path) -> list[ShapedArray]:
        return []

    def bind(self, ref: Ref, value: Array, *starts: Any, path: Path = ()) -> list[Array]:  # type: ignore[override]
        recorder, inside = route(ref)
        if ref.aval.kind == "no_grad_no_remat":
            value = ops.stop_gradient(value)
        if (trace := traced_by(inside, [value, *starts])) is not None:
            advice = (
                "Pass the ref as a mapped argument, so that each element of the batch has its own part"
                if trace.batches
                else "Write lax.stop_gradient(value)"
            )
            message = (
                f"A value that {trace.name} is tracing cannot be written to {ref._title()} from outside it. "
                f"{advice}, or make the ref inside the function."
            )
            raise errors.located(ValueError(message))
        if recorder is not None:
            return recorder.stage(self, [ref, value, *map(to_array, starts)], {"path": path})  # type: ignore[list-item]
        new = write_path(ref._value, path, starts, value, getattr(ops, self.scatter))
        new = ops.convert(new, new.dtype, ref.aval.weak_type) if new.weak_type != ref.aval.weak_type else new
        hold(ref, unshared(new) if new is value else new)
        return []


def hold(ref: Ref, value: Array) -> None:
    """Replaces a ref's contents, which stay on its devices. They may come to vary over more of a mesh's axes."""
    if type(value) is type(old := ref._value) is ArrayImpl and old._placement.committed:
        value = resharded(value, old._placement)
    if value.aval is not ref.aval.inner_aval:
        value = ops.typed_like(value, ref.aval.inner_aval)
    ref._value = value
    if value.aval is not ref.aval.inner_aval:
        ref.aval = AbstractRef(value.aval, ref.aval.memory_space, ref.aval.kind)


get_p, set_p, addupdate_p = _Read("get"), _Write("set", "scatter"), _Write("addupdate", "scatter_add")
minupdate_p, maxupdate_p = _Write("minupdate", "scatter_min"), _Write("maxupdate", "scatter_max")
