"""Batching: each value may carry one extra dimension, which the function does not see."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mini_jax._base import context
from mini_jax._base.context import state
from mini_jax._base.util import merge, omit, pick
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import StagedTracer, StagingTrace, trace_to_jaxpr
from mini_jax._core.tracing import Trace, Tracer
from mini_jax._core.types import ShapedArray
from mini_jax._ops.families import Dims, batch_at
from mini_jax._ops.sizes.programs import mentions

_new = object.__new__


class Axis:
    """The dimension that one `vmap` maps over. Tracers belong to an axis rather than to a trace.

    That lets a rule reopen the axis later, around a function that has closed over the tracers of an earlier trace.
    """

    __slots__ = ("name", "size", "spmd_name")

    def __init__(self, name: Hashable | None, size: Any, spmd_name: Any = None) -> None:
        self.name, self.size, self.spmd_name = name, size, spmd_name


class BatchTracer(Tracer):
    """One element of a batch, which `val` holds along `batch_dim`."""

    __slots__ = ("batch_dim", "val")
    val: Array
    batch_dim: int

    def _origin(self) -> str:
        return f"It stands for {self._trace.axis.size} values at once, under {self._trace.name}."

    def _made_at(self) -> str:
        return self.val._made_at() if isinstance(self.val, Tracer) else ""


class _Ragged(StagingTrace):
    """Records what a `vmap` does with arrays whose size differs between its elements, to pad it and then map it."""

    def wants(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> bool:
        # Effects must keep their order, and a Python function may have closed over what is recorded.
        if primitive.close is not None or primitive.effects(params):
            return True
        return any(map(self.owns, args)) or mentions(params, self.sizes.names)

    def owns(self, x: Any) -> bool:
        return type(x) is StagedTracer and x._trace is self


class BatchTrace(Trace):
    batches = True
    ragged: _Ragged | None = None

    def __init__(self, name: str, axis: Axis) -> None:
        super().__init__(name)
        self.axis = axis

    def recorder(self) -> _Ragged:
        if self.ragged is None:
            with context.using(self):
                self.ragged = _Ragged(self.name)
        return self.ragged

    def settled(self, outputs: Sequence[Any]) -> list[Any]:
        """Runs what has been recorded, and returns the outputs with its results."""
        ragged, self.ragged = self.recorder(), None
        is_recorded = list(map(ragged.owns, outputs))
        results = ragged.finish(pick(is_recorded, outputs))()
        ragged.dead = True
        return merge(is_recorded, omit(is_recorded, outputs), results)

    def wrap(self, value: Array, dim: int | None) -> Array:
        if dim is None:
            return value
        tracer = _new(BatchTracer)
        tracer.aval = value.aval.without_dim(dim)
        tracer._trace, tracer.val, tracer.batch_dim = self, value, dim
        return tracer

    def unwrap(self, args: Sequence[Any]) -> tuple[list[Any], list[int | None]]:
        values, dims = [], []
        for x in args:
            ours = type(x) is BatchTracer and x._trace.axis is self.axis
            values.append(x.val if ours else x)
            dims.append(x.batch_dim if ours else None)
        return values, dims

    def process(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        if self.ragged is not None and self.ragged.wants(primitive, args, params):
            return self.ragged.stage(primitive, args, params)
        values, dims = self.unwrap(args)
        if dims.count(None) == len(dims) and not primitive.uses_axis(self.axis.name, params):
            return self.parent.process(primitive, args, params)
        previous, state.trace = state.trace, self.parent
        try:
            out, dim = primitive.batch_over(self.axis, values, dims, **params)
        finally:
            state.trace = previous
        return list(map(self.wrap, out, dim)) if primitive.multiple_results else self.wrap(out, dim)


def batch(fun: Callable, axis: Axis, args: Sequence[Any], dims: Dims, name: str = "vmap") -> tuple[list, list]:
    """Runs a flat function on a batch. Returns its outputs and their batch dimensions."""
    with context.named_axis(axis.name, axis.size), BatchTrace(name, axis) as trace:
        outputs = fun(*map(trace.wrap, args, dims))
        return trace.unwrap(outputs if trace.ragged is None else trace.settled(outputs))


def batched_type(aval: ShapedArray, dim: int | None, size: Any) -> ShapedArray:
    return aval if dim is None else aval.with_dim(dim, size)


def leading(flags: Sequence[bool]) -> tuple[int | None, ...]:
    """Returns the batch dimensions of values that are batched at the front or not at all."""
    return tuple([0 if flag else None for flag in flags])


def is_batched(dims: Dims) -> tuple[bool, ...]:
    return tuple([dim is not None for dim in dims])


def batch_jaxpr(
    program: ClosedJaxpr, axis: Axis, dims: Dims, force: Sequence[bool] | None = None
) -> tuple[ClosedJaxpr, tuple[int | None, ...]]:
    """Returns the program for inputs batched at `dims`, and its outputs' batch dimensions.

    Given `force`, every batched output is batched at the front, and so is each output that is marked.
    """
    return _batch_jaxpr(
        program, (axis.name, axis.size, axis.spmd_name), tuple(dims), None if force is None else tuple(force)
    )


@cached_on_program
def _batch_jaxpr(
    program: ClosedJaxpr, axis_fields: tuple, dims: Dims, force: Sequence[bool] | None
) -> tuple[ClosedJaxpr, tuple]:
    axis = Axis(*axis_fields)
    out_dims: list[int | None] = []

    def batched(*args: Array) -> list[Array]:
        outputs, found = batch(program, axis, args, dims)
        out_dims.extend(found if force is None else leading([f or d is not None for f, d in zip(force, found)]))
        return [x if new is None else batch_at(x, old, axis.size, new) for x, old, new in zip(outputs, found, out_dims)]

    result = trace_to_jaxpr(batched, [batched_type(aval, dim, axis.size) for aval, dim in zip(program.in_avals, dims)])
    return result, tuple(out_dims)
