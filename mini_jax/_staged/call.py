"""What all primitives that hold programs share, and the rules of those that simply call one."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from mini_jax._backend.emitter import Emitter, Value
from mini_jax._backend.host import program_kernel
from mini_jax._base.config import debug_key_reuse
from mini_jax._base.context import state
from mini_jax._base.hooks import hooks
from mini_jax._base.util import BoundedCache, cut, merge, omit, pick
from mini_jax._core.dce import dce_jaxpr
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, cached_on_program, map_subprograms, subprograms
from mini_jax._core.primitive import NO_EFFECTS, Effect, Primitive, Target, any_unreduced
from mini_jax._core.refs import REF_EFFECT, has_refs, is_ref
from mini_jax._core.staging import lift_tracers
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax._ops.families import Dims
from mini_jax._ops.ref_access import route
from mini_jax._staged import retyping
from mini_jax._transforms.batching import Axis, batch_jaxpr
from mini_jax._transforms.discharge import Flags, discharge, values_of, write_back
from mini_jax._transforms.jvp import jvp_jaxpr, with_zeros
from mini_jax._transforms.partial_eval import PartialTrace, partial_eval_jaxpr
from mini_jax._transforms.transpose import transpose_jaxpr

Checked = tuple[Any, list[Any]]  # The first error, and the results.


@cached_on_program
def _mentions_axis(program: ClosedJaxpr, name: Hashable) -> bool:
    return any(eqn.primitive.uses_axis(name, eqn.params) for eqn in program.eqns)


def or_none(flags: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    """Returns the next value for each true flag, and None for each false one."""
    return merge(flags, [None] * len(flags), values)


class Staged(Primitive):
    """A primitive with programs among its parameters. Its rules turn programs into programs."""

    multiple_results = True
    # `confined(confiner, active, *args, **params)` applies it with its programs confined; see `confinement.py`.
    confined: Any = None
    # `discharge(kept, *args, **params)` applies it to the values of its refs, but for the `kept`, and writes them back.
    discharge: Any = None
    keeps_refs = True  # Whether an equation of it can have refs as operands.
    map_programs = staticmethod(map_subprograms)
    can_be_called = False  # Whether it can be printed as a call, so that a program that is used twice is written once.

    def inlined(self, target: Target, **params: Any) -> ClosedJaxpr | None:
        """Returns a program of the last operands that can take the operation's place, if there is one."""
        return None

    def bind(self, *args: Any, **params: Any) -> Any:
        is_jaxs = self.is_jax_spelling is not None and self.is_jax_spelling(params)
        if is_jaxs or any([program.jaxpr.is_in_jax_form() for program in subprograms(params)]):
            return hooks.jax_forms().bind(self, args, params)
        if debug_key_reuse.value and hooks.debugger.uses_keys(params):
            return hooks.debugger.bind_counting_keys(self, args, params)
        # A program has refs among its constants only if a backward rule closed over them.
        closes_over_refs = any([has_refs(program.consts) for program in subprograms(params)])
        if not (closes_over_refs or has_refs(args)):
            return super().bind(*args, **params)
        if self.discharge is None:
            raise NotImplementedError(f"The function given to {self} cannot use a ref from outside; read it first.")
        # A ref that is a variable of the program being recorded stays one. Any other is passed by its value.
        may_keep = self.keeps_refs and not closes_over_refs
        kept = tuple([may_keep and is_ref(x) and route(x)[0] is state.trace for x in args])
        if closes_over_refs or sum(kept) < sum(map(is_ref, args)):
            return self.discharge(kept, *args, **params)
        outputs = state.trace.stage(self, args, params)
        state.trace.eqns[-1].effects |= {REF_EFFECT}
        return outputs

    def effects(self, params: dict[str, Any]) -> frozenset[Effect]:
        return NO_EFFECTS.union(*[program.effects for program in subprograms(params)])

    def uses_axis(self, name: Hashable, params: dict[str, Any]) -> bool:
        return name is not None and any(_mentions_axis(program, name) for program in subprograms(params))

    def plans(self, params: dict[str, Any]) -> BoundedCache:
        return next(subprograms(params)).memo

    def check_operands(self, given: Sequence[ShapedArray], expected: Sequence[ShapedArray]) -> None:
        if len(given) != len(expected) or not all([x.matches(y) for x, y in zip(given, expected)]):
            raise TypeError(f"{self.name}: the program takes {list(expected)}, but was given {list(given)}.")


class CallPrimitive(Staged):
    """Calls the program in the parameter `jaxpr`. Each rule calls a transformed program in the same way."""

    mask_role: str | None = "program"
    propagates, can_be_called, linear_in = False, True, any_unreduced

    def inlined(self, target: Target, *, jaxpr: ClosedJaxpr, **params: Any) -> ClosedJaxpr | None:
        return jaxpr

    def retype_programs(self, avals: Sequence[ShapedArray], params: dict[str, Any]) -> dict[str, Any]:
        program = params["jaxpr"]
        return params | {"jaxpr": retyping.taking(program, retyping.joined_types(program.in_avals, avals))}

    def infer(self, *avals: ShapedArray, jaxpr: ClosedJaxpr, **params: Any) -> list[ShapedArray]:
        self.check_operands(avals, jaxpr.in_avals)
        return jaxpr.out_avals

    def lower(self, emit: Emitter, out: Any, *operands: Value, jaxpr: ClosedJaxpr, name: str, **params: Any) -> Any:
        return emit.call(jaxpr, operands, name)

    def host_kernel(self, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Callable | None:
        return program_kernel(params["jaxpr"])

    def jvp(
        self, primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: ClosedJaxpr, **params: Any
    ) -> tuple[Any, Any]:
        nonzero = tuple(map(is_nonzero, tangents))
        program, nonzero_out = jvp_jaxpr(jaxpr, nonzero)
        outputs, out_tangents = cut(
            self.bind(*primals, *pick(nonzero, tangents), jaxpr=program, **params), len(nonzero_out)
        )
        return outputs, with_zeros(nonzero_out, out_tangents, outputs)

    def batch_over(
        self, axis: Axis, args: Sequence[Any], dims: Dims, *, jaxpr: ClosedJaxpr, **params: Any
    ) -> tuple[Any, Any]:
        program, out_dims = batch_jaxpr(jaxpr, axis, dims)
        return self.bind(*args, jaxpr=program, **params), out_dims

    def partial_eval(self, trace: PartialTrace, args: Sequence[Any], *, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        unknown = trace.unknowns(args)
        halves = partial_eval_jaxpr(jaxpr, unknown, trace.policy)
        known, residuals = cut(
            trace.compute(self, omit(unknown, args), {"jaxpr": halves.known, **params}), halves.num_known
        )
        staged = trace.stage(self, [*residuals, *args], {"jaxpr": halves.staged, **params})
        return trace.join(halves.unknown_outputs, known, staged)

    def discharge(self, kept: Flags, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        jaxpr, held = lift_tracers(jaxpr)
        args, kept = (*held, *args), (False,) * len(held) + kept
        pure, written = discharge(jaxpr, None, kept)
        return self.call_discharged(pure, args, kept, written, params)

    def call_discharged(
        self, pure: ClosedJaxpr, args: Sequence[Any], kept: Flags, written: Flags, params: dict
    ) -> list[Any]:
        return write_back(pick(written, args), self.bind(*values_of(args, kept), jaxpr=pure, **params))

    def checked(self, checker: Any, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> Checked:
        inner = checker.instrument(jaxpr)
        return inner.unpack(self.bind(*args, jaxpr=inner.program, **params))

    def confined(self, confiner: Any, active: Any, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> list[Any]:
        return self.bind(active, *args, jaxpr=confiner.program(jaxpr, active), **params)

    def dce(self, eqn: JaxprEqn, used_outputs: tuple[bool, ...]) -> JaxprEqn:
        program, used = dce_jaxpr(eqn.params["jaxpr"], used_outputs)
        if program is eqn.params["jaxpr"]:
            return eqn
        params = eqn.params | {"jaxpr": program}
        return eqn.replace(invars=pick(used, eqn.invars), outvars=pick(used_outputs, eqn.outvars), params=params)

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> Sequence[Any]:
        return self.transpose_masked(cotangents, [None] * len(cotangents), [False] * len(args), *args, **params)[0]

    def transpose_masked(
        self,
        cotangents: Sequence[Any],
        masks: Sequence[Any],
        wanted: Sequence[int],
        *args: Any,
        jaxpr: ClosedJaxpr,
        **params: Any,
    ) -> tuple[list[Any], list[Any]]:
        linear, nonzero = tuple(map(is_linear, args)), tuple(map(is_nonzero, cotangents))
        masked = tuple([mask is not None for mask in masks])
        back = transpose_jaxpr(jaxpr, linear, nonzero, None, masked, tuple(pick(linear, wanted)))
        results = self.bind(
            *omit(linear, args), *pick(nonzero, cotangents), *pick(masked, masks), jaxpr=back.program, **params
        )
        cts, in_masks = cut(results, sum(back.nonzero))
        return or_none(linear, or_none(back.nonzero, cts)), or_none(linear, or_none(back.masked, in_masks))


def checked_as_plain_call(self: Staged, checker: Any, *args: Any, jaxpr: ClosedJaxpr, **params: Any) -> Checked:
    """The rule `checked` of a call whose other parameters would not fit a program with more results."""
    inner = checker.instrument(jaxpr)
    if not (inner.error_tree.num_leaves or jaxpr.effects):
        return checker.earliest(), self.bind(*args, jaxpr=jaxpr, **params)
    return inner.unpack(fused_call(inner.program, args, "checked"))


class Fused(CallPrimitive):
    checked = checked_as_plain_call

    def plans(self, params: dict[str, Any]) -> BoundedCache:
        return params["jaxpr"].memo


fused_p = Fused("fused")


def fused_call(program: ClosedJaxpr, args: Sequence[Any], name: str) -> list[Any]:
    """Applies a library's program as one unit: on the host if all of it can run there, and otherwise compiled."""
    return state.trace.process(fused_p, args, {"jaxpr": program, "name": name})
