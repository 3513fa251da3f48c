"""The `scan` primitive: a loop of known length over `(constants, carry, xs)`, giving `(carry, ys)`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base import context
from mini_jax._base.util import cut, fixed_point, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.dce import dce_jaxpr
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, cached_on_program
from mini_jax._core.primitive import any_unreduced
from mini_jax._core.staging import lift_tracers, trace_to_jaxpr
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax._ops.families import Dims, batch_at
from mini_jax._staged import retyping
from mini_jax._staged.bodies import interleave, share_constants, written_last
from mini_jax._staged.call import Checked, Staged, or_none
from mini_jax._staged.control_flow.residuals import with_fewer_residuals
from mini_jax._transforms.batching import Axis, batch_jaxpr, is_batched, leading
from mini_jax._transforms.discharge import discharge, values_of, write_back
from mini_jax._transforms.jvp import jvp_jaxpr, with_zeros
from mini_jax._transforms.partial_eval import PartialTrace, Policy, partial_eval_jaxpr
from mini_jax._transforms.transpose import cotangent_type, transpose_jaxpr

Flags = tuple[bool, ...]
_STEP = "step {} of a scan"


def _stacked(aval: ShapedArray, length: Any) -> ShapedArray:
    return aval.update((length, *aval.shape))


def _groups(flags: Sequence[Any], *sizes: int) -> list[tuple]:
    return list(map(tuple, cut(flags, *sizes)))


@cached_on_program
def _jvp_body(body: ClosedJaxpr, nonzero: Flags, num_consts: int, num_carry: int) -> tuple[ClosedJaxpr, Flags, Flags]:
    consts, carry, xs = _groups(nonzero, num_consts, num_carry)
    no_ys = (False,) * (len(body.out_avals) - num_carry)

    def attempt(carry: Flags) -> tuple[ClosedJaxpr, Flags]:
        return jvp_jaxpr(body, consts + carry + xs, carry + no_ys)

    carry = fixed_point(lambda flags: attempt(flags)[1][:num_carry], carry)
    program, nonzero_out = attempt(carry)
    invars = interleave(program.jaxpr.invars, (num_consts, num_carry, len(xs)), (sum(consts), sum(carry), sum(xs)))
    outvars = interleave(program.jaxpr.outvars, (num_carry, len(no_ys)), (sum(carry), sum(nonzero_out[num_carry:])))
    return program.with_parts(invars=invars, outvars=outvars), consts + carry + xs, nonzero_out


class _Loops(NamedTuple):
    """A scan's body in three parts."""

    unknown: Flags  # Of the inputs, once the carry has settled.
    unknown_outputs: Flags
    hoisted: ClosedJaxpr  # Known constants -> residuals that never change, then more constants for `known`.
    known: ClosedJaxpr  # Those constants, the known inputs -> known outputs, then residuals to stack.
    staged: ClosedJaxpr  # Unchanging residuals, constants, carry, stacked residuals, xs -> outputs.
    num_unchanging: int
    stacked_at: tuple[int, ...]  # Where among `known`'s outputs each stacked residual is.


@cached_on_program
def _split_body(body: ClosedJaxpr, unknown: Flags, policy: Policy, num_consts: int, num_carry: int) -> _Loops:
    consts, carry, xs = _groups(unknown, num_consts, num_carry)
    no_ys = (False,) * (len(body.out_avals) - num_carry)
    # A known carry is saved at each step, unless a policy has the staged loop compute it again.
    withheld = (False,) * num_consts + (policy is None,) * num_carry + (False,) * len(xs)

    def attempt(carry: Flags) -> Any:
        return partial_eval_jaxpr(body, consts + carry + xs, policy, carry + no_ys, withheld)

    carry = fixed_point(lambda flags: attempt(flags).unknown_outputs[:num_carry], carry)
    halves, known_consts = attempt(carry), consts.count(False)
    changes = (False,) * known_consts + (True,) * (len(halves.known.in_avals) - known_consts)
    if policy is None:
        halves = with_fewer_residuals(halves, consts + carry + xs, withheld, changes, carry.count(False))
    num_known, num_residuals = halves.num_known, len(halves.known.out_avals) - halves.num_known
    motion = partial_eval_jaxpr(halves.known, changes, None, (True,) * num_known + (False,) * num_residuals, None, True)
    is_stacked = motion.unknown_outputs[num_known:]

    outvars, stacked_at = motion.staged.jaxpr.outvars[:num_known], []
    for atom in motion.staged.jaxpr.outvars[num_known:]:  # A residual that is among the ys is stacked only once.
        if atom not in outvars[carry.count(False) :]:
            outvars = [*outvars, atom]
        stacked_at.append(outvars.index(atom, carry.count(False)))

    residuals, const_vars, carry_vars, x_vars = cut(halves.staged.jaxpr.invars, num_residuals, num_consts, num_carry)
    carry_vars = carry_vars if policy is not None else pick(carry, carry_vars)
    invars = omit(is_stacked, residuals) + const_vars + carry_vars + pick(is_stacked, residuals) + x_vars
    known, staged = motion.staged.with_parts(outvars=outvars), halves.staged.with_parts(invars=invars)
    return _Loops(
        consts + carry + xs, halves.unknown_outputs, motion.known, known, staged, motion.num_known, tuple(stacked_at)
    )


@cached_on_program
def _transpose_body(
    body: ClosedJaxpr, linear: Flags, nonzero_ys: Flags, masked_ys: Flags, num_consts: int, num_carry: int
) -> tuple[ClosedJaxpr, Flags]:
    """Returns the body over (known constants, sums for the others, carry, known xs, ys, masks), and its targets."""
    consts, _, xs = _groups(linear, num_consts, num_carry)
    force = (False,) * sum(consts) + (True,) * num_carry + (False,) * sum(xs)
    back = transpose_jaxpr(body, linear, (True,) * num_carry + nonzero_ys, force, (False,) * num_carry + masked_ys)
    num_sums = sum(back.nonzero[: sum(consts)])
    known_consts, known_xs, carry, ys = cut(back.program.in_avals, consts.count(False), xs.count(False), num_carry)

    def step(*args: Array) -> list[Array]:
        fixed, sums, carried, rest = cut(args, len(known_consts), num_sums, num_carry)
        cotangents = back.program(*fixed, *rest[: len(known_xs)], *carried, *rest[len(known_xs) :])
        return [*map(ops.add_tangents, sums, cotangents), *cotangents[num_sums:]]

    return trace_to_jaxpr(step, known_consts + back.program.out_avals[:num_sums] + carry + known_xs + ys), back.nonzero


@cached_on_program
def _discharged_body(body: ClosedJaxpr, kept: Flags, num_consts: int, num_carry: int) -> tuple[ClosedJaxpr, Flags]:
    pure, written = discharge(body, None, kept)
    consts = written[:num_consts]
    new_consts, new_xs, carry, ys = cut(pure.jaxpr.outvars, sum(consts), sum(written[num_consts:]), num_carry)
    invars = written_last(pure.jaxpr.invars, consts)
    return pure.with_parts(invars=invars, outvars=new_consts + carry + new_xs + ys), written


def _before_first_step(body: ClosedJaxpr, checker: Any, index: int) -> tuple[list[Array], Any]:
    """Returns the leaves and the structure of the error so far and the step's number."""
    first = ops.scalar(index, dtypes.int32)
    return tree.flatten((checker.numbered(checker.instrument(body).blank(), _STEP, first), first))


@cached_on_program
def _checked_body(body: ClosedJaxpr, checker: Any, num_consts: int, reverse: bool) -> ClosedJaxpr:
    """Returns the body whose carry starts with those."""
    inner, (start, layout) = checker.instrument(body), _before_first_step(body, checker, 0)

    def step(*args: Array) -> list[Array]:
        consts, ours, theirs = cut(args, num_consts, len(start))
        (error, index), (found, outputs) = layout.unflatten(ours), inner.run(*consts, *theirs)
        error = checker.earliest(error, checker.numbered(found, _STEP, index))
        return [*tree.leaves(error), ops.add(index, -1 if reverse else 1), *outputs]

    return trace_to_jaxpr(step, [*body.in_avals[:num_consts], *(x.aval for x in start), *body.in_avals[num_consts:]])


class _Scan(Staged):
    propagates, mask_role, linear_in = False, "program", any_unreduced

    def retype_programs(self, avals: Sequence[ShapedArray], params: dict[str, Any]) -> dict[str, Any]:
        counts = params["num_consts"], params["num_carry"]
        rows = [*avals[: sum(counts)], *[aval.without_dim(0) for aval in avals[sum(counts) :]]]
        return params | {"jaxpr": retyping.loop_body(params["jaxpr"], rows, *counts)}

    def infer(
        self, *avals: ShapedArray, jaxpr: ClosedJaxpr, length: Any, num_consts: int, num_carry: int, **how: Any
    ) -> list[ShapedArray]:
        consts, carry, xs = cut(jaxpr.in_avals, num_consts, num_carry)
        self.check_operands(avals, consts + carry + [_stacked(aval, length) for aval in xs])
        return carry + [_stacked(aval, length) for aval in jaxpr.out_avals[num_carry:]]

    def jvp(
        self,
        primals: Sequence[Any],
        tangents: Sequence[Any],
        *,
        jaxpr: ClosedJaxpr,
        num_consts: int,
        num_carry: int,
        **how: Any,
    ) -> tuple[Any, Any]:
        body, nonzero, nonzero_out = _jvp_body(jaxpr, tuple(map(is_nonzero, tangents)), num_consts, num_carry)
        groups = _groups(nonzero, num_consts, num_carry)
        counts = [sum(group) for group in groups]
        args = interleave([*primals, *map(ops.instantiate, pick(nonzero, tangents))], list(map(len, groups)), counts)
        results = self.bind(
            *args, jaxpr=body, num_consts=num_consts + counts[0], num_carry=num_carry + counts[1], **how
        )
        carry, carry_tangents, ys, ys_tangents = cut(results, num_carry, counts[1], len(nonzero_out) - num_carry)
        return carry + ys, with_zeros(nonzero_out, carry_tangents + ys_tangents, carry + ys)

    def partial_eval(
        self,
        trace: PartialTrace,
        args: Sequence[Any],
        *,
        jaxpr: ClosedJaxpr,
        num_consts: int,
        num_carry: int,
        **how: Any,
    ) -> list[Any]:
        parts = _split_body(jaxpr, trace.unknowns(args), trace.policy, num_consts, num_carry)
        unknown_consts, unknown_carry, _ = cut(parts.unknown, num_consts, num_carry)
        known_args, known_consts = list(map(trace.known, omit(parts.unknown, args))), unknown_consts.count(False)
        with context.using(trace.parent):
            unchanging, hoisted = cut(parts.hoisted(*known_args[:known_consts]), parts.num_unchanging)
            known = parts.known.out_avals or parts.known.effects
            counts = {"num_consts": len(hoisted) + known_consts, "num_carry": unknown_carry.count(False)}
            results = self.bind(*hoisted, *known_args, jaxpr=parts.known, **counts, **how) if known else []
        consts, carry, xs = cut(args, num_consts, num_carry)
        carry = carry if trace.policy is not None else pick(unknown_carry, carry)
        operands = [*unchanging, *consts, *carry, *(results[i] for i in parts.stacked_at), *xs]
        counts = {"num_consts": len(unchanging) + num_consts, "num_carry": len(carry)}
        staged = trace.stage(self, operands, {"jaxpr": parts.staged, **counts, **how})
        return trace.join(parts.unknown_outputs, results[: parts.unknown_outputs.count(False)], staged)

    def transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        return self.transpose_masked(cotangents, [None] * len(cotangents), (), *args, **params)[0]

    def transpose_masked(
        self,
        cotangents: Sequence[Any],
        masks: Sequence[Any],
        wanted: Any,
        *args: Any,
        jaxpr: ClosedJaxpr,
        num_consts: int,
        num_carry: int,
        reverse: bool,
        **how: Any,
    ) -> tuple[list[Any], list[None]]:
        """The masks of the `ys` reach into the body, but not along the carry or beyond the loop."""
        consts, _, xs = cut(args, num_consts, num_carry)
        # Partial evaluation has left only linear carries; one that is not undefined starts from zero.
        linear = (*map(is_linear, consts), *[True] * num_carry, *map(is_linear, xs))
        carry, ys = cut(cotangents, num_carry)
        masked = tuple([mask is not None for mask in masks[num_carry:]])
        body, nonzero = _transpose_body(jaxpr, linear, tuple(map(is_nonzero, ys)), masked, num_consts, num_carry)
        known_consts, known_xs = ([x for x in group if not is_linear(x)] for group in (consts, xs))
        sums = [ops.zeros(cotangent_type(x.aval)) for x in pick(nonzero, filter(is_linear, consts))]
        operands = [*known_consts, *sums, *map(ops.instantiate, carry), *known_xs, *filter(is_nonzero, ys)]
        operands += pick(masked, masks[num_carry:])
        counts = {"num_consts": len(known_consts), "num_carry": len(sums) + num_carry}
        if "progress" in how:
            how["progress"] = how["progress"].backward()
        cts = self.bind(*operands, jaxpr=body, **counts, reverse=not reverse, **how)
        return or_none(linear, or_none(nonzero, cts)), [None] * len(args)

    def batch_over(
        self,
        axis: Axis,
        args: Sequence[Any],
        dims: Dims,
        *,
        jaxpr: ClosedJaxpr,
        num_consts: int,
        num_carry: int,
        **how: Any,
    ) -> tuple[Any, Any]:
        consts, carry, xs = cut(args, num_consts, num_carry)
        const_dims, carry_dims, x_dims = _groups(dims, num_consts, num_carry)
        xs = [ops.moveaxis(x, 0, 1) if dim == 0 else x for x, dim in zip(xs, x_dims)]
        row_dims = tuple(dim and dim - 1 for dim in x_dims)
        no_ys = (False,) * (len(jaxpr.out_avals) - num_carry)

        def attempt(batched: Flags) -> tuple[ClosedJaxpr, tuple]:
            return batch_jaxpr(jaxpr, axis, const_dims + leading(batched) + row_dims, batched + no_ys)

        batched = fixed_point(lambda flags: is_batched(attempt(flags)[1][:num_carry]), is_batched(carry_dims))
        body, out_dims = attempt(batched)
        carry = [batch_at(x, dim, axis.size) if flag else x for x, dim, flag in zip(carry, carry_dims, batched)]
        results = self.bind(*consts, *carry, *xs, jaxpr=body, num_consts=num_consts, num_carry=num_carry, **how)
        return results, [dim if dim is None or i < num_carry else dim + 1 for i, dim in enumerate(out_dims)]

    def discharge(
        self, kept: Flags, *args: Any, jaxpr: ClosedJaxpr, num_consts: int, num_carry: int, **how: Any
    ) -> Any:
        jaxpr, held = lift_tracers(jaxpr)
        args, kept, num_consts = (*held, *args), (False,) * len(held) + kept, num_consts + len(held)
        body, written = _discharged_body(jaxpr, kept, num_consts, num_carry)
        moved, operands = sum(written[:num_consts]), written_last(values_of(args, kept), written[:num_consts])
        results = self.bind(*operands, jaxpr=body, num_consts=num_consts - moved, num_carry=num_carry + moved, **how)
        new_consts, carry, new_xs, ys = cut(results, moved, num_carry, sum(written) - moved)
        return write_back(pick(written, args), new_consts + new_xs + carry + ys)

    def checked(self, checker: Any, *args: Any, jaxpr: ClosedJaxpr, num_consts: int, **how: Any) -> Checked:
        start, layout = _before_first_step(jaxpr, checker, max(how["length"] - 1, 0) if how["reverse"] else 0)
        (body,), extra = share_constants([_checked_body(jaxpr, checker, num_consts, how["reverse"])])
        counts = {"num_consts": len(extra) + num_consts, "num_carry": len(start) + how["num_carry"]}
        results = self.bind(*extra, *args[:num_consts], *start, *args[num_consts:], jaxpr=body, **how | counts)
        ours, outputs = cut(results, len(start))
        return layout.unflatten(ours)[0], outputs

    def confined(self, confiner: Any, active: Any, *args: Any, jaxpr: ClosedJaxpr, num_consts: int, **how: Any) -> Any:
        return self.bind(active, *args, jaxpr=confiner.program(jaxpr, active), num_consts=num_consts + 1, **how)

    def dce(self, eqn: JaxprEqn, used_outputs: Flags) -> JaxprEqn:
        body, num_consts, num_carry = (eqn.params[name] for name in ("jaxpr", "num_consts", "num_carry"))
        carry, ys = _groups(used_outputs, num_carry)
        no_consts, no_xs = (False,) * num_consts, (False,) * (len(eqn.invars) - num_consts - num_carry)

        def attempt(carry: Flags) -> tuple[ClosedJaxpr, Flags]:
            return dce_jaxpr(body, carry + ys, no_consts + carry + no_xs)

        carry = fixed_point(lambda flags: attempt(flags)[1][num_consts : num_consts + num_carry], carry)
        program, used = attempt(carry)
        if program is body:
            return eqn
        params = eqn.params | {"jaxpr": program, "num_consts": sum(used[:num_consts]), "num_carry": sum(carry)}
        return eqn.replace(invars=pick(used, eqn.invars), outvars=pick(carry + ys, eqn.outvars), params=params)


scan_p = _Scan("scan")


def scan_flat(
    step: Any, carry: Sequence[Array], xs: Sequence[Array], length: Any, reverse: bool = False
) -> list[Array]:
    """Scans library code, `step(*carry, *rows) -> [*carry, *ys]`."""
    program = trace_to_jaxpr(step, [x.aval for x in carry] + [x.aval.update(x.shape[1:]) for x in xs])
    (body,), consts = share_constants([program])
    counts = {"num_consts": len(consts), "num_carry": len(carry)}
    return scan_p.bind(*consts, *carry, *xs, jaxpr=body, **counts, length=length, reverse=reverse, unroll=1)
