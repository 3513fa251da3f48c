"""Partial evaluation: computing what is known now, and recording the rest as a program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax._base.util import either, merge, omit, pick
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, Var, cached_on_program
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import StagedTracer, StagingTrace, lift_tracers, trace_to_jaxpr
from mini_jax._core.zeros import Zero, is_nonzero
from mini_jax._ops import to_memory_p
from mini_jax._transforms.jvp import jvp

# `policy(primitive, *avals, **params)` says whether a known result may be saved for the staged program.
Policy = Callable[..., Any] | None


class Offloadable(NamedTuple):
    """A policy's request to save a value in the memory of kind `dst`, and to bring it back to `src` when needed."""

    src: str
    dst: str


class PartialTrace(StagingTrace):
    """Stages the operations that depend on its inputs, and passes the others to its parent.

    Known values that the staged program needs become its constants, the residuals. With a policy, a result that may
    not be saved is *shared*: it is computed now and also staged, so that the staged program computes it again.
    When `hoisting` work out of a loop, anything with an effect is staged whole.
    """

    def __init__(self, name: str, policy: Policy = None, hoisting: bool = False) -> None:
        super().__init__(name)
        self.policy, self.hoisting, self.stages = policy, hoisting, self.parent.stages
        self.shared: dict[Var, Array] = {}

    def known(self, x: Array) -> Array | None:
        """Returns the value as the parent sees it, or None if it depends on an unknown input."""
        return self.shared.get(x._var) if type(x) is StagedTracer and x._trace is self else x

    def unknowns(self, values: Sequence[Array]) -> tuple[bool, ...]:
        return tuple([self.known(x) is None for x in values])

    def on_both_sides(self, value: Array, tracer: StagedTracer) -> StagedTracer:
        self.shared[tracer._var] = value
        return tracer

    def compute(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        """Applies a primitive to known or shared values, in the parent."""
        return self.parent.process(primitive, list(map(self.known, args)), params)

    def join(self, unknown: Sequence[bool], known: Sequence[Array], staged: Sequence[StagedTracer]) -> list[Array]:
        """Returns an operation's results from those of the two halves of its `Halves`."""
        if self.policy is None:
            return merge(unknown, known, staged)
        return merge(unknown, map(self.on_both_sides, known, omit(unknown, staged)), pick(unknown, staged))

    def _offloaded(self, value: Array, route: Offloadable) -> StagedTracer:
        saved = self.parent.process(to_memory_p, [value], {"kind": route.dst})
        return self.on_both_sides(value, self.stage(to_memory_p, [saved], {"kind": route.src}))

    def process(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        if self.hoisting and primitive.effects(params):
            return self.stage(primitive, args, params)
        for x in args:
            if type(x) is StagedTracer and x._trace is self:
                break
        else:
            if self.policy is None:
                return self.parent.process(primitive, args, params)
        all_known = bool(self.shared or self.policy) and not any(self.unknowns(args))
        if all_known and self.policy is None:
            return self.compute(primitive, args, params)
        if primitive.partial_eval is not None and (outputs := primitive.partial_eval(self, args, **params)) is not None:
            return outputs
        if not all_known:
            return self.stage(primitive, args, params)
        out = self.compute(primitive, args, params)
        verdict = primitive.effects(params) or self.policy(primitive, *[x.aval for x in args], **params)  # type: ignore[misc]
        if isinstance(verdict, Offloadable):
            away = functools.partial(self._offloaded, route=verdict)
            return list(map(away, out)) if primitive.multiple_results else away(out)
        if verdict:
            return out
        again = self.stage(primitive, args, params)
        return (
            list(map(self.on_both_sides, out, again)) if primitive.multiple_results else self.on_both_sides(out, again)
        )


class Halves(NamedTuple):
    """A program in two halves."""

    known: ClosedJaxpr  # The known inputs -> the known outputs, then the residuals.
    staged: ClosedJaxpr  # The residuals, then every input -> the unknown outputs, or all outputs if there is a policy.
    unknown_outputs: tuple[bool, ...]

    @property
    def num_known(self) -> int:
        return self.unknown_outputs.count(False)


@cached_on_program
def partial_eval_jaxpr(
    program: ClosedJaxpr,
    unknown: tuple[bool, ...],
    policy: Policy = None,
    force: tuple[bool, ...] | None = None,
    withheld: tuple[bool, ...] | None = None,
    hoisting: bool = False,
) -> Halves:
    """Divides a program by what depends on the `unknown` inputs. The outputs in `force` count as unknown.

    The staged half reads known inputs directly, except those `withheld`, which it gets as residuals if need be.
    """
    halves: list[Any] = []

    def known_half(*values: Array) -> list[Array]:
        with PartialTrace("partial evaluation", policy, hoisting) as trace:
            args: list[Any] = list(map(trace.new_input, program.in_avals))
            for i, value in zip(omit(unknown, range(len(args))), values):
                args[i] = value if withheld and withheld[i] else trace.on_both_sides(value, args[i])
            outputs = program(*args)
            unknown_outputs = either(trace.unknowns(outputs), force or [False] * len(outputs))
            staged = trace.finish(outputs if policy is not None else pick(unknown_outputs, outputs))
        staged, residuals = lift_tracers(without_dead_code(staged)[0])
        halves.extend([staged, unknown_outputs])
        return [*map(trace.known, omit(unknown_outputs, outputs)), *residuals]

    known = without_dead_code(trace_to_jaxpr(known_half, omit(unknown, program.in_avals)))[0]
    return Halves(known, *halves)


def linearize(
    fun: Callable, primals: Sequence[Array], name: str, varying: Sequence[bool] | None = None
) -> tuple[list[Array], list[bool], ClosedJaxpr]:
    """Runs a flat function. Returns its outputs, which have nonzero tangents, and the linear program for those."""
    with PartialTrace(name) as trace:
        tangents = [trace.new_input(x.aval.to_tangent_aval()) for x in primals]
        if varying is not None:
            tangents = [t if varies else Zero(t.aval) for t, varies in zip(tangents, varying)]
        outputs, out_tangents = jvp(fun, primals, [Zero(t.aval) if t.aval.kind == "0" else t for t in tangents], name)
        if any(trace.unknowns(outputs)):
            raise ValueError(
                f"{name}: a result depends on a tangent. "
                "A custom_jvp rule must not mix tangents into its primal output."
            )
        nonzero = list(map(is_nonzero, out_tangents))
        linear = trace.finish(pick(nonzero, out_tangents))
    return outputs, nonzero, without_dead_code(linear)[0]
