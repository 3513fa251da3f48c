"""The `cond` primitive: runs the one of several programs that an int32 index chooses."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value, is_ordered
from mini_jax._backend.host import program_kernel
from mini_jax._backend.syntax import TOKEN
from mini_jax._base.context import state
from mini_jax._base.hooks import hooks
from mini_jax._base.util import cut, either, merge, omit, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dce import dce_jaxpr
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, cached_on_program, contains
from mini_jax._core.primitive import Target
from mini_jax._core.refs import has_refs
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.tracing import Tracer
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax._ops.families import Dims
from mini_jax._staged import retyping
from mini_jax._staged.bodies import share_constants
from mini_jax._staged.call import Checked, Staged, or_none
from mini_jax._staged.control_flow import confinement
from mini_jax._staged.control_flow.lanes import borrow
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax._transforms.batching import Axis, batch, batch_jaxpr, is_batched, leading
from mini_jax._transforms.discharge import discharge, values_of, write_back
from mini_jax._transforms.jvp import jvp_jaxpr, with_zeros
from mini_jax._transforms.partial_eval import Halves, PartialTrace, partial_eval_jaxpr
from mini_jax._transforms.transpose import transpose_jaxpr

Branches = tuple[ClosedJaxpr, ...]


def _run_for(branch: Callable, active: Array, args: Sequence[Array]) -> list[Array]:
    """Runs a branch whose results count only where `active` is true."""
    program = branch if isinstance(branch, ClosedJaxpr) else trace_to_jaxpr(branch, [x.aval for x in args])
    operands = [active, *(args if confinement.exchanged_over(program) else borrow(active, args))]
    program = confinement.Confiner().program(program, active)
    if any(effect.is_check for effect in program.effects):
        return hooks.debugger.only_where(program, active, *operands)
    return program(*operands)


def _select(index: Array, results: Sequence[Sequence[Array]]) -> list[Array]:
    which = ops.ne(index, 0) if len(results) == 2 else index
    return [ops.select_n(which, *cases) for cases in zip(*results)]


def select_branch(index: Array, branches: Sequence[Callable], args: Sequence[Array]) -> list[Array]:
    """Runs every branch and keeps the chosen one's results, which suits lanes that choose differently."""
    return _select(index, [_run_for(branch, ops.eq(index, i), args) for i, branch in enumerate(branches)])


def only_if(flag: Array, program: ClosedJaxpr, args: Sequence[Array]) -> list[Array]:
    """Returns a program's results if `flag` is true, and otherwise zeros."""
    skip = trace_to_jaxpr(lambda *_: list(map(ops.zeros, program.out_avals)), program.in_avals)
    return cond_p.bind(ops.convert(flag, dtypes.int32), *args, branches=(skip, program))


def batch_axes_of(programs: Sequence[ClosedJaxpr], operands: Sequence[Any]) -> tuple:
    """Returns the names of the `vmap`s whose lanes exchange values in these programs, unless those use refs."""
    if not state.axes or has_refs(operands):
        return ()
    names = frozenset().union(*map(confinement.exchanged_over, programs))
    on_mesh = {name: is_mesh_axis for name, _, is_mesh_axis in state.axes}
    return tuple([name for name in on_mesh if name in names and not on_mesh[name]])


def anywhere_along(flag: Array, names: Sequence[Any]) -> Array:
    """Returns whether a flag is true in any lane of the named `vmap`s."""
    count = ops.convert(flag, dtypes.int32)
    for name in names:
        count = ops.pmax_p.bind(count, axis_name=name)
    return ops.ne(count, 0)


@cached_on_program
def _in_step(first: ClosedJaxpr, others: Branches, names: tuple, index_type: ShapedArray) -> ClosedJaxpr:
    def run(branch: ClosedJaxpr, active: Array, args: Sequence[Array]) -> list[Array]:
        program = trace_to_jaxpr(lambda flag, *xs: _run_for(branch, flag, xs), [active.aval, *branch.in_avals])
        return only_if(anywhere_along(active, names), program, [active, *args])

    def choice(index: Array, *args: Array) -> list[Array]:
        return _select(index, [run(branch, ops.eq(index, i), args) for i, branch in enumerate((first, *others))])

    return trace_to_jaxpr(choice, [index_type, *first.in_avals])


def choose(index: Array, branches: Branches, args: Sequence[Array], **params: Any) -> list[Array]:
    """Runs one of a user's branches. Lanes that exchange values in them all run each branch that any of them takes.

    That is spelled out here, before any transformation, since a lane that sits out still has a part in the derivative.
    """
    if isinstance(index, Tracer) and not params and (names := batch_axes_of(branches, args)):
        return _in_step(branches[0], branches[1:], names, index.aval)(index, *args)
    return cond_p.bind(index, *args, branches=branches, **params)


def _agreeing(
    attempt: Callable[[Any, Any], Any], branches: Branches, flags_of: Callable[[Any], Sequence[bool]]
) -> list[Any]:
    """Transforms each branch twice: freely, and then forced to the union of the flags that they came out with."""
    union = either(*[flags_of(attempt(branch, None)) for branch in branches])
    return [attempt(branch, union) for branch in branches]


def _residual_slots(splits: Sequence[Halves]) -> tuple[tuple[ShapedArray, ...], list[tuple[int, ...]]]:
    """Returns the types of a set of slots that can hold any branch's residuals, and each branch's slots."""
    slots: dict[tuple[ShapedArray, int], int] = {}
    assigned = []
    for halves in splits:
        seen: collections.Counter[ShapedArray] = collections.Counter()
        own = []
        for aval in halves.known.out_avals[halves.num_known :]:
            seen[aval] += 1
            own.append(slots.setdefault((aval, seen[aval]), len(slots)))
        assigned.append(tuple(own))
    return tuple(aval for aval, _ in slots), assigned


@cached_on_program
def _filling_slots(known: ClosedJaxpr, avals: tuple[ShapedArray, ...], slots: tuple[int, ...]) -> ClosedJaxpr:
    def padded(*args: Array) -> list[Array]:
        outputs, residuals = cut(known(*args), len(known.out_avals) - len(slots))
        own = dict(zip(slots, residuals))
        return outputs + [own[i] if i in own else ops.zeros(aval) for i, aval in enumerate(avals)]

    return trace_to_jaxpr(padded, known.in_avals)


@cached_on_program
def _reading_slots(staged: ClosedJaxpr, avals: tuple[ShapedArray, ...], slots: tuple[int, ...]) -> ClosedJaxpr:
    residuals, inputs = cut(staged.jaxpr.invars, len(slots))
    own = dict(zip(slots, residuals))
    return staged.with_parts(invars=[own.get(i) or Var(aval) for i, aval in enumerate(avals)] + inputs)


@cached_on_program
def _checked_branches(first: ClosedJaxpr, others: Branches, checker: Any) -> list[Any]:
    inners = list(map(checker.instrument, (first, *others)))

    def conformed(inner: Any, *args: Array) -> Checked:
        error, outputs = inner.run(*args)
        return checker.earliest(*(each.blank() for each in inners), error), outputs

    return [checker.trace(functools.partial(conformed, inner), first.in_avals) for inner in inners]


class _Cond(Staged):
    """With the parameter `platforms`, the platform chooses the branch when it is lowered, and the index is ignored."""

    propagates, mask_role = False, "program"

    def linear_in(self, avals: Sequence[ShapedArray], /, **params: Any) -> Sequence[Sequence[int]]:
        return [range(1, len(avals))]  # The branches are checked as they are retyped.

    def retype_programs(self, avals: Sequence[ShapedArray], params: dict[str, Any]) -> dict[str, Any]:
        # Where devices choose differently, all inside varies, so that no derivative communicates within a branch.
        branches, axes = params["branches"], avals[0].vma
        branches = [retyping.taking(b, retyping.joined_types(b.in_avals, avals[1:], axes)) for b in branches]
        outputs = tuple(branches[0].out_avals)
        for branch in branches:
            outputs = retyping.joined_types(outputs, branch.out_avals, axes)
        return params | {"branches": tuple([retyping.giving(branch, outputs) for branch in branches])}

    def infer(self, index: ShapedArray, *avals: ShapedArray, branches: Branches, **params: Any) -> list[ShapedArray]:
        for branch in branches:
            self.check_operands(avals, branch.in_avals)
            self.check_operands(branch.out_avals, branches[0].out_avals)
        columns = zip(*[branch.out_avals for branch in branches])
        return [column[0].update(weak_type=all(aval.weak_type for aval in column)) for column in columns]

    def inlined(self, target: Target, *, branches: Branches, platforms: Any = None) -> ClosedJaxpr | None:
        if platforms is None:
            return None
        for branch, names in zip(branches, platforms):
            if names is None or target.platform in names:
                return branch
        raise NotImplementedError(f"platform_dependent has no branch for {target.platform}, and no default.")

    def lower(self, emit: Emitter, out: Any, index: Value, *operands: Value, branches: Branches) -> Any:
        ordered, token = any(map(is_ordered, branches)), emit.token

        def run(branch: ClosedJaxpr) -> list[Value]:
            emit.token = token
            return emit.with_token(emit.inline(branch, operands), ordered)

        regions = [emit.block([], functools.partial(run, branch)) for branch in branches]
        avals = [*out, TOKEN] if ordered else out
        return emit.take_token(emit.op("stablehlo.case", [index], avals, regions=regions), ordered)

    def host_kernel(self, avals: Sequence[ShapedArray], out: Any, params: dict[str, Any]) -> Callable | None:
        kernels: list[Any] = [] if "platforms" in params else list(map(program_kernel, params["branches"]))
        return (lambda index, *values: kernels[index](*values)) if kernels and all(kernels) else None

    def jvp(
        self, primals: Sequence[Any], tangents: Sequence[Any], *, branches: Branches, **params: Any
    ) -> tuple[Any, Any]:
        nonzero = tuple(map(is_nonzero, tangents[1:]))
        programs, flags = zip(
            *_agreeing(lambda b, force: jvp_jaxpr(b, nonzero, force), branches, lambda found: found[1])
        )
        outputs, out_tangents = cut(
            self.bind(*primals, *pick(nonzero, tangents[1:]), branches=programs, **params), len(flags[0])
        )
        return outputs, with_zeros(flags[0], out_tangents, outputs)

    def partial_eval(
        self, trace: PartialTrace, args: Sequence[Any], *, branches: Branches, **params: Any
    ) -> list[Any] | None:
        unknown = trace.unknowns(args)
        if unknown[0]:
            return None
        splits = _agreeing(
            lambda b, force: partial_eval_jaxpr(b, unknown[1:], trace.policy, force),
            branches,
            lambda s: s.unknown_outputs,
        )
        avals, slots = _residual_slots(splits)
        known_branches = tuple(_filling_slots(halves.known, avals, own) for halves, own in zip(splits, slots))
        staged_branches = tuple(_reading_slots(halves.staged, avals, own) for halves, own in zip(splits, slots))
        results = trace.compute(self, omit(unknown, args), {"branches": known_branches, **params})
        known, residuals = cut(results, splits[0].num_known)
        staged = trace.stage(self, [args[0], *residuals, *args[1:]], {"branches": staged_branches, **params})
        return trace.join(splits[0].unknown_outputs, known, staged)

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        return self.transpose_masked(cotangents, [None] * len(cotangents), (), *args, **params)[0]

    def transpose_masked(
        self, cotangents: Sequence[Any], masks: Sequence[Any], wanted: Any, index: Any, *args: Any, **params: Any
    ) -> tuple[list[Any], list[None]]:
        """The masks reach into the branches, but not beyond them."""
        linear, nonzero = tuple(map(is_linear, args)), tuple(map(is_nonzero, cotangents))
        masked = tuple([mask is not None for mask in masks])
        backs = _agreeing(
            lambda b, force: transpose_jaxpr(b, linear, nonzero, force, masked), params["branches"], lambda b: b.nonzero
        )
        operands = [index, *omit(linear, args), *pick(nonzero, cotangents), *pick(masked, masks)]
        cts = self.bind(*operands, **params | {"branches": tuple(back.program for back in backs)})
        return [None, *or_none(linear, or_none(backs[0].nonzero, cts))], [None] * (1 + len(args))

    def batch_over(
        self, axis: Axis, args: Sequence[Any], dims: Dims, *, branches: Branches, **params: Any
    ) -> tuple[Any, Any]:
        if dims[0] is None:
            found = _agreeing(
                lambda b, force: batch_jaxpr(b, axis, dims[1:], force), branches, lambda f: is_batched(f[1])
            )
            return self.bind(*args, branches=tuple(program for program, _ in found), **params), found[0][1]
        together = self.uses_axis(axis.name, {"branches": branches}) or any(map(confinement.exchanged_over, branches))
        if together or not any(contains(branch, confinement.goes_lane_by_lane) for branch in branches):
            return batch(lambda index, *operands: select_branch(index, branches, operands), axis, args, dims)
        # A callback must run only for the elements that take its branch, so they go one at a time.
        mapped = is_batched(dims)
        xs = [ops.moveaxis(x, dim, 0) for x, dim in pick(mapped, zip(args, dims))]
        results = scan_flat(
            lambda *rows: self.bind(*merge(mapped, omit(mapped, args), rows), branches=branches), [], xs, axis.size
        )
        return results, leading([True] * len(results))

    def discharge(self, kept: tuple, index: Array, *args: Any, branches: Branches, **params: Any) -> list[Array]:
        branches, held = share_constants(branches)
        args, kept = (*held, *args), (False,) * len(held) + kept[1:]
        written = either(*[discharge(branch, None, kept)[1] for branch in branches])
        pure = tuple(discharge(branch, written, kept)[0] for branch in branches)
        return write_back(pick(written, args), self.bind(index, *values_of(args, kept), branches=pure, **params))

    def checked(self, checker: Any, index: Array, *args: Any, branches: Branches, **params: Any) -> Checked:
        inners = _checked_branches(branches[0], branches[1:], checker)
        programs, consts = share_constants([inner.program for inner in inners])
        return inners[0].unpack(self.bind(index, *consts, *args, branches=programs, **params))

    def confined(self, confiner: Any, active: Any, index: Any, *args: Any, branches: Branches, **params: Any) -> Any:
        return self.bind(
            index, active, *args, branches=tuple([confiner.program(b, active) for b in branches]), **params
        )

    def dce(self, eqn: JaxprEqn, used_outputs: tuple[bool, ...]) -> JaxprEqn:
        branches = eqn.params["branches"]
        programs, used = zip(
            *_agreeing(lambda b, keep: dce_jaxpr(b, used_outputs, keep), branches, lambda found: found[1])
        )
        if all(new is old for new, old in zip(programs, branches)):
            return eqn
        invars = pick((True, *used[0]), eqn.invars)
        return eqn.replace(
            invars=invars, outvars=pick(used_outputs, eqn.outvars), params=eqn.params | {"branches": programs}
        )


cond_p = _Cond("cond")
