"""Forward-mode differentiation: each value carries its tangent."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._base.config import watches_values
from mini_jax._base.context import state
from mini_jax._base.hooks import hooks
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.tracing import Trace, Tracer
from mini_jax._core.zeros import Zero, is_nonzero, zero_for
from mini_jax._sharding.mesh import current_mesh

_new = object.__new__


class JVPTracer(Tracer):
    """A value with a tangent, which is never a symbolic zero."""

    __slots__ = ("primal", "tangent")
    primal: Array
    tangent: Array

    def _known(self) -> Array:
        return self.primal

    def _origin(self) -> str:
        if isinstance(self.primal, Tracer) and self.to_concrete_value() is None:
            return self.primal._origin()
        return f"It is being differentiated by {self._trace.name}; lax.stop_gradient(x) gives its plain value."

    def _made_at(self) -> str:
        return next((x._made_at() for x in (self.primal, self.tangent) if isinstance(x, Tracer)), "")


class JVPTrace(Trace):
    def pair(self, primal: Array, tangent: Any) -> Array:
        if type(tangent) is Zero or tangent.aval.kind == "0":
            return primal
        if primal.aval.mesh_type is not tangent.aval.mesh_type:
            # Without a current mesh, there may be no devices to split a tangent over.
            explicit = primal.aval.explicit if self.stages or not current_mesh().empty else tangent.aval.explicit
            with context.using(self.parent):
                tangent = ops.typed_like(tangent, primal.aval.update(sharding=explicit))
        tracer = _new(JVPTracer)
        tracer.aval, tracer._trace, tracer.primal, tracer.tangent = primal.aval, self, primal, tangent
        return tracer

    def unpair(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        primals, tangents = [], []
        for x in values:
            ours = type(x) is JVPTracer and x._trace is self
            primals.append(x.primal if ours else x)
            tangents.append(x.tangent if ours else zero_for(x))
        return primals, tangents

    def process(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        for x in args:
            if type(x) is JVPTracer and x._trace is self:
                break
        else:
            return self.parent.process(primitive, args, params)
        if watches_values() and state.suspects is None:  # What the rule makes and discards does not count.
            return hooks.debugger.judged(self.process, primitive, args, params)
        previous, state.trace = state.trace, self.parent
        try:
            out, tangent = primitive.jvp(*self.unpair(args), **params)
        finally:
            state.trace = previous
        return list(map(self.pair, out, tangent)) if primitive.multiple_results else self.pair(out, tangent)


def jvp(fun: Callable, primals: Sequence[Any], tangents: Sequence[Any], name: str = "jvp") -> tuple[list, list]:
    """Returns a flat function's outputs and their tangents. Any tangent, in or out, may be `Zero`."""
    with JVPTrace(name) as trace:
        return trace.unpair(fun(*map(trace.pair, primals, tangents)))


def with_zeros(nonzero: Sequence[bool], tangents: Sequence[Any], primals: Sequence[Any]) -> list[Any]:
    """Returns a tangent for each primal, given only those that are not zero."""
    return merge(nonzero, map(zero_for, omit(nonzero, primals)), tangents)


@cached_on_program
def jvp_jaxpr(
    program: ClosedJaxpr, nonzero: tuple[bool, ...], force: tuple[bool, ...] | None = None
) -> tuple[ClosedJaxpr, tuple[bool, ...]]:
    """Returns the program from inputs and nonzero tangents to outputs and nonzero tangents, and which those are.

    The outputs marked in `force` get a tangent even if it is zero.
    """
    nonzero_out: list[bool] = []

    def differentiate(*args: Array) -> list[Array]:
        primals, tangents = cut(args, len(nonzero))
        outputs, out_tangents = jvp(program, primals, with_zeros(nonzero, tangents, primals))
        nonzero_out.extend(is_nonzero(t) or (force is not None and force[i]) for i, t in enumerate(out_tangents))
        return [*outputs, *map(ops.instantiate, pick(nonzero_out, out_tangents))]

    avals = program.in_avals
    result = trace_to_jaxpr(differentiate, avals + [aval.to_tangent_aval() for aval in pick(nonzero, avals)])
    return result, tuple(nonzero_out)
