"""The `while` primitive: a loop over `(constants, carry)`, whose test and body both take all of those."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._backend.emitter import Emitter, Value, is_ordered
from mini_jax._base.util import cut, either, fixed_point, merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.dce import dce_jaxpr
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, cached_on_program
from mini_jax._core.primitive import Target, any_unreduced
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray, is_static, reaches
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax._ops.families import Dims, batch_at
from mini_jax._staged import retyping
from mini_jax._staged.bodies import interleave, share_constants, without_effects, written_last
from mini_jax._staged.call import Checked, Fused, Staged, fused_call, or_none
from mini_jax._staged.control_flow.cond import anywhere_along, batch_axes_of, cond_p, select_branch
from mini_jax._staged.control_flow.lanes import active_for, any_lane
from mini_jax._staged.control_flow.scan import scan_flat
from mini_jax._transforms.batching import Axis, batch_jaxpr, is_batched, leading
from mini_jax._transforms.discharge import discharge, values_of, write_back
from mini_jax._transforms.jvp import jvp_jaxpr, with_zeros
from mini_jax._transforms.partial_eval import PartialTrace, partial_eval_jaxpr
from mini_jax._transforms.transpose import transpose_jaxpr

Flags = tuple[bool, ...]

# The state after step i is kept in slot ctz(i). With 32-bit counters, the starting state gets slot 32.
_SLOTS = 33
# A loop that writes windows into a buffer so many times their size has its state saved only once in so many steps.
_STRIDE = 32
_SMALLEST_BUFFER = 4096


def while_flat(test: Callable[..., Array], step: Callable[..., Sequence[Array]], carry: Sequence[Array]) -> list[Array]:
    """Loops library code over flat state."""
    avals = [x.aval for x in carry]
    (cond, body), consts = share_constants(
        [trace_to_jaxpr(lambda *xs: [test(*xs)], avals), trace_to_jaxpr(step, avals)]
    )
    return while_p.bind(*consts, *carry, cond_jaxpr=cond, body_jaxpr=body, num_consts=len(consts))


@cached_on_program
def _jvp_loop(
    body: ClosedJaxpr, cond: ClosedJaxpr, nonzero: Flags, num_consts: int
) -> tuple[ClosedJaxpr, ClosedJaxpr, Flags]:
    consts = nonzero[:num_consts]
    carry = fixed_point(lambda flags: jvp_jaxpr(body, consts + flags, flags)[1], nonzero[num_consts:])
    program, _ = jvp_jaxpr(body, consts + carry, carry)
    sizes = (num_consts, len(carry)), (sum(consts), sum(carry))
    ignored = list(map(Var, program.in_avals[len(nonzero) :]))
    new_cond = cond.with_parts(invars=interleave(cond.jaxpr.invars + ignored, *sizes))
    return program.with_parts(invars=interleave(program.jaxpr.invars, *sizes)), new_cond, consts + carry


@cached_on_program
def _known_loop(body: ClosedJaxpr, cond: ClosedJaxpr, unknown: Flags, num_consts: int) -> tuple[Flags, Any, Any]:
    """Returns which inputs come to be unknown, and the test and body over the others (None if the test needs more)."""
    consts = unknown[:num_consts]
    carry = fixed_point(
        lambda flags: partial_eval_jaxpr(body, consts + flags, None, flags).unknown_outputs, unknown[num_consts:]
    )
    halves = [partial_eval_jaxpr(cond, consts + carry), partial_eval_jaxpr(body, consts + carry, None, carry)]
    if halves[0].unknown_outputs[0]:
        return consts + carry, None, None
    every_input = (True,) * (consts + carry).count(False)
    wanted = [tuple(i < half.num_known for i in range(len(half.known.out_avals))) for half in halves]
    return consts + carry, *(dce_jaxpr(half.known, used, every_input)[0] for half, used in zip(halves, wanted))  # type: ignore[return-value]


def _resting(body: ClosedJaxpr, num_consts: int) -> ClosedJaxpr:
    return ClosedJaxpr(body.jaxpr.replace(constvars=[], eqns=[], outvars=body.jaxpr.invars[num_consts:]), ())


@cached_on_program
def _per_lane(body: ClosedJaxpr, cond: ClosedJaxpr, num_consts: int) -> ClosedJaxpr:
    """Returns the loop rewritten so that, under `vmap`, it runs until every lane has ended and ended lanes rest."""
    body = body.with_parts()  # The original keeps the result, which must not hold it in turn.

    def loop(*args: Array) -> list[Array]:
        def step(active: Array, *carry: Array) -> list[Array]:
            operands = ops.convert(active, dtypes.int32), *args[:num_consts], *carry
            new = cond_p.bind(*operands, branches=(_resting(body, num_consts), body))
            return [ops.and_(active, cond(*args[:num_consts], *new)[0]), *new]

        return while_flat(lambda active, *_: any_lane(active), step, [*cond(*args), *args[num_consts:]])[1:]

    return trace_to_jaxpr(loop, body.in_avals)


@cached_on_program
def _in_step(body: ClosedJaxpr, cond: ClosedJaxpr, num_consts: int, names: tuple) -> ClosedJaxpr:
    def loop(*args: Array) -> list[Array]:
        def step(active: Array, *carry: Array) -> list[Array]:
            branches: list[Callable] = [lambda *operands: operands[num_consts:], body]
            new = select_branch(ops.convert(active, dtypes.int32), branches, [*args[:num_consts], *carry])
            return [*cond(*args[:num_consts], *new), *new]

        return while_flat(lambda active, *_: anywhere_along(active, names), step, [*cond(*args), *args[num_consts:]])[
            1:
        ]

    return trace_to_jaxpr(loop, body.in_avals)


def repeat(cond: ClosedJaxpr, body: ClosedJaxpr, consts: Sequence[Array], carry: Sequence[Array]) -> list[Array]:
    """Runs a user's loop. Lanes that exchange values in it all go on until the last has ended; see `cond.choose`."""
    if names := batch_axes_of([cond, body], consts):
        return _in_step(body, cond, len(consts), names)(*consts, *carry)
    return while_p.bind(*consts, *carry, cond_jaxpr=cond, body_jaxpr=body, num_consts=len(consts))


@cached_on_program
def _only_while_active(cond: ClosedJaxpr) -> ClosedJaxpr:
    def test(active: Array, *args: Array) -> list[Array]:
        (going,) = cond(active, *args)
        return [ops.and_(going, active_for(active, [going]))]

    return trace_to_jaxpr(test, cond.in_avals)


def _slot(count: Array) -> Array:
    """The number of trailing zero bits."""
    return ops.population_count(ops.sub(ops.and_(count, ops.neg(count)), 1))


def _writes_window(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not ops.dynamic_update_slice_p and not isinstance(eqn.primitive, ops.Scatter):
        return False
    size, window = eqn.invars[0].aval.size, eqn.invars[1 + isinstance(eqn.primitive, ops.Scatter)].aval.size
    return is_static(window) and reaches(size, max(_SMALLEST_BUFFER, _STRIDE * window))


def _in_strides(body: ClosedJaxpr, cond: ClosedJaxpr, num_consts: int) -> ClosedJaxpr:
    """Returns a body that takes up to `_STRIDE` steps. Its transpose keeps their residuals, and not their states."""
    body = body.with_parts()  # As in `_per_lane`.

    def stride(*args: Array) -> list[Array]:
        def step(*carry: Array) -> list[Array]:
            operands = [*args[:num_consts], *carry]
            going = ops.convert(cond(*operands)[0], dtypes.int32)
            return cond_p.bind(going, *operands, branches=(_resting(body, num_consts), body))

        return scan_flat(step, args[num_consts:], [], _STRIDE)

    return trace_to_jaxpr(stride, body.in_avals)


@cached_on_program
def _reverse_sweep(
    body: ClosedJaxpr, cond: ClosedJaxpr, linear: Flags, num_consts: int
) -> tuple[ClosedJaxpr, Flags, Flags]:
    """Returns the program from known inputs and the linear carry's cotangents to those of the linear inputs.

    It counts the steps, keeping one state for each bit of the count. Going backwards, it replays the states
    between `i & (i - 1)`, which is always at hand, and `i - 1`: n log n steps in all, in constant memory.
    All lanes of a `vmap` share the counters, and each rests once it is past its own number of steps.
    """
    body, cond = without_effects(body), without_effects(cond)
    body = _in_strides(body, cond, num_consts) if any(map(_writes_window, body.eqns)) else body
    linear, test, advance = _known_loop(body, cond, linear, num_consts)
    if test is None:
        raise NotImplementedError("This while_loop is not linear: when it ends depends on the values to transpose.")
    linear_carry = linear[num_consts:]
    back = transpose_jaxpr(
        body, linear, linear_carry, (False,) * sum(linear[:num_consts]) + (True,) * sum(linear_carry)
    )
    num_fixed, num_state = linear[:num_consts].count(False), linear_carry.count(False)
    num_sums = len(back.program.out_avals) - sum(linear_carry)

    def sweep(*args: Array) -> list[Array]:
        fixed, start, cotangents = cut(args, num_fixed, num_state)
        zero = ops.scalar(0, dtypes.int32)

        def if_active(active: Array, fun: Callable, inputs: Sequence[Array], otherwise: Sequence[Array]) -> list[Array]:
            return select_branch(ops.convert(active, dtypes.int32), [lambda *_: otherwise, fun], [*fixed, *inputs])

        def forward(count: Array, active: Array, values: Sequence[Array]) -> list[Array]:
            state, saved = cut(values, num_state)
            count, state = ops.add(count, 1), if_active(active, advance, state, state)
            return [count, *state, *(ops.put_row(slots, _slot(count), x) for slots, x in zip(saved, state))]

        def count_step(active: Array, steps: Array, count: Array, *values: Array) -> list[Array]:
            count, *rest = forward(count, active, values)
            still = ops.and_(active, test(*fixed, *rest[:num_state])[0])
            return [still, ops.select(active, count, steps), count, *rest]

        saved = [ops.broadcast_to(x, (_SLOTS, *x.shape)) for x in start]
        _, steps, most, *rest = while_flat(
            lambda active, *_: any_lane(active), count_step, [*test(*fixed, *start), zero, zero, *start, *saved]
        )

        def backward(count: Array, *values: Array) -> list[Array]:
            saved, totals = cut(values, num_state)
            previous = ops.sub(count, 1)
            nearest = ops.and_(count, previous)
            _, *replayed = while_flat(
                lambda i, *_: ops.lt(i, previous),
                lambda i, *xs: forward(i, ops.lt(i, steps), xs),
                [nearest, *(ops.take_row(slots, _slot(nearest)) for slots in saved), *saved],
            )

            def pull(*operands: Array) -> list[Array]:
                cts = back.program(*operands)
                return [*map(ops.add_tangents, totals[:num_sums], cts), *cts[num_sums:]]

            inputs = [*replayed[:num_state], *totals[num_sums:]]
            return [previous, *replayed[num_state:], *if_active(ops.lt(previous, steps), pull, inputs, totals)]

        sums = map(ops.zeros, back.program.out_avals[:num_sums])
        return while_flat(lambda count, *_: ops.gt(count, 0), backward, [most, *rest[num_state:], *sums, *cotangents])[
            1 + num_state :
        ]

    return trace_to_jaxpr(sweep, back.program.in_avals), linear, back.nonzero


@cached_on_program
def _discharged_loop(body: ClosedJaxpr, cond: ClosedJaxpr, kept: Flags, num_consts: int) -> tuple[Any, Any, Any, Flags]:
    """Returns the loop's test and body; a program to run first, if the test writes; and the written constants."""
    test, by_test = discharge(cond, None, kept)
    written = either(discharge(body, None, kept)[1], by_test)
    step, consts = discharge(body, written, kept)[0], written[:num_consts]
    if not any(by_test):
        test, step = (p.with_parts(invars=written_last(p.jaxpr.invars, consts)) for p in (test, step))
        return test, step, None, consts
    # The test's writes must be kept, so it runs after each step, and its answer is the last of the carry.
    first, fixed = discharge(cond, written, kept)[0], consts.count(False)

    def step_and_test(*args: Array) -> list[Array]:
        unwritten, changing, carry = cut(args[:-1], fixed, sum(consts))
        changing, carry = cut(step(*merge(consts, unwritten, changing), *carry), sum(consts))
        *changing, going = first(*merge(consts, unwritten, changing), *carry)
        return [*changing, *carry, going]

    avals = [*written_last(step.in_avals, consts), first.out_avals[-1]]
    return trace_to_jaxpr(lambda *xs: xs[-1:], avals), trace_to_jaxpr(step_and_test, avals), first, consts


class _ReverseSweep(Fused):
    def checked(self, checker: Any, *args: Any, **params: Any) -> Checked:
        error, outputs = super().checked(checker, *args, **params)
        return checker.renaming_loop(error, "step {} from the end of a while_loop"), outputs


reverse_while_p = _ReverseSweep("reverse_while")


@cached_on_program
def _checked_loop(body: ClosedJaxpr, cond: ClosedJaxpr, checker: Any, num_consts: int) -> Any:
    advance, test, phrase = checker.instrument(body), checker.instrument(cond), "step {} of a while_loop"

    def loop(*args: Array) -> Checked:
        (error, (going,)), zero = test.run(*args), ops.scalar(0, dtypes.int32)
        start, layout = tree.flatten(
            (going, zero, checker.numbered(checker.earliest(advance.blank(), error), phrase, zero))
        )

        def step(*values: Array) -> list[Array]:
            _, index, error = layout.unflatten(values[: len(start)])
            in_body, carry = advance.run(*args[:num_consts], *values[len(start) :])
            in_test, (going,) = test.run(*args[:num_consts], *carry)
            error = checker.earliest(error, checker.numbered(checker.earliest(in_body, in_test), phrase, index))
            return [going, ops.add(index, 1), *tree.leaves(error), *carry]

        ours, outputs = cut(while_flat(lambda going, *_: going, step, [*start, *args[num_consts:]]), len(start))
        return layout.unflatten(ours)[2], outputs

    return checker.trace(loop, body.in_avals)


def _testing_in_body(
    out: Any, *operands: Array, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int
) -> list[Array]:
    """XLA's test cannot have effects, so its answer becomes part of the carry."""
    consts, carry = cut(operands, num_consts)

    def tested(state: Sequence[Array]) -> list[Array]:
        return [*fused_call(cond_jaxpr, [*consts, *state], "test"), *state]

    def step(_: Array, *state: Array) -> list[Array]:
        return tested(fused_call(body_jaxpr, [*consts, *state], "body"))

    return while_flat(lambda going, *_: going, step, tested(carry))[1:]


class _While(Staged):
    propagates, linear_in = False, any_unreduced

    def retype_programs(self, avals: Sequence[ShapedArray], params: dict[str, Any]) -> dict[str, Any]:
        cond, body, num_consts = (params[name] for name in ("cond_jaxpr", "body_jaxpr", "num_consts"))
        while True:  # Where devices stop at different steps, all inside varies.
            body = retyping.loop_body(body, avals, num_consts, len(avals) - num_consts)
            cond = retyping.taking(cond, tuple(body.in_avals))
            avals = retyping.joined_types(body.in_avals, body.in_avals, cond.out_avals[0].vma)
            if list(avals) == body.in_avals:
                return params | {"cond_jaxpr": cond, "body_jaxpr": body}

    def infer(
        self, *avals: ShapedArray, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int
    ) -> list[ShapedArray]:
        for expected in (cond_jaxpr.in_avals, body_jaxpr.in_avals, [*avals[:num_consts], *body_jaxpr.out_avals]):
            self.check_operands(avals, expected)
        return body_jaxpr.in_avals[num_consts:]

    def legalizer(self, target: Target, out: Any, *avals: ShapedArray, cond_jaxpr: ClosedJaxpr, **params: Any) -> Any:
        return _testing_in_body if cond_jaxpr.effects else None

    def lower(
        self,
        emit: Emitter,
        out: Any,
        *operands: Value,
        cond_jaxpr: ClosedJaxpr,
        body_jaxpr: ClosedJaxpr,
        num_consts: int,
    ) -> Any:
        (consts, carry), ordered = cut(operands, num_consts), is_ordered(body_jaxpr)
        start = emit.with_token(carry, ordered)
        avals = [value.aval for value in start]

        def run(program: ClosedJaxpr, state: Sequence[Value]) -> list[Value]:
            return emit.inline(program, [*consts, *emit.take_token(state, ordered)])

        test = emit.block(avals, lambda *state: run(cond_jaxpr, state))
        step = emit.block(avals, lambda *state: emit.with_token(run(body_jaxpr, state), ordered))
        return emit.take_token(emit.op("stablehlo.while", start, avals, regions=[test, step]), ordered)

    def jvp(
        self,
        primals: Sequence[Any],
        tangents: Sequence[Any],
        *,
        cond_jaxpr: ClosedJaxpr,
        body_jaxpr: ClosedJaxpr,
        num_consts: int,
    ) -> tuple[Any, Any]:
        body, cond, nonzero = _jvp_loop(body_jaxpr, cond_jaxpr, tuple(map(is_nonzero, tangents)), num_consts)
        consts, carry = cut(nonzero, num_consts)
        values = [*primals, *map(ops.instantiate, pick(nonzero, tangents))]
        args = interleave(values, (num_consts, len(carry)), (sum(consts), sum(carry)))
        outputs, out_tangents = cut(
            self.bind(*args, cond_jaxpr=cond, body_jaxpr=body, num_consts=num_consts + sum(consts)), len(carry)
        )
        return outputs, with_zeros(carry, out_tangents, outputs)

    def partial_eval(
        self,
        trace: PartialTrace,
        args: Sequence[Any],
        *,
        cond_jaxpr: ClosedJaxpr,
        body_jaxpr: ClosedJaxpr,
        num_consts: int,
    ) -> list[Any] | None:
        if not any(given := trace.unknowns(args)):
            return None
        unknown, cond, body = _known_loop(body_jaxpr, cond_jaxpr, given, num_consts)
        if cond is None:
            return None
        params = {"cond_jaxpr": cond, "body_jaxpr": body, "num_consts": unknown[:num_consts].count(False)}
        known = trace.compute(self, omit(unknown, args), params)
        # Nothing can be saved from a loop of unknown length, so the staged one computes the known carry again.
        params = {
            "cond_jaxpr": without_effects(cond_jaxpr),
            "body_jaxpr": without_effects(body_jaxpr),
            "num_consts": num_consts,
        }
        staged, unknown_carry = trace.stage(self, args, params), unknown[num_consts:]
        return trace.join(unknown_carry, known, staged if trace.policy is not None else pick(unknown_carry, staged))

    def transpose(
        self, cotangents: Sequence[Any], *args: Any, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int
    ) -> list[Any]:
        sweep, linear, nonzero = _reverse_sweep(body_jaxpr, cond_jaxpr, tuple(map(is_linear, args)), num_consts)
        operands = [*omit(linear, args), *map(ops.instantiate, pick(linear[num_consts:], cotangents))]
        return or_none(linear, or_none(nonzero, reverse_while_p.bind(*operands, jaxpr=sweep, name="reverse_while")))

    def batch_over(
        self,
        axis: Axis,
        args: Sequence[Any],
        dims: Dims,
        *,
        cond_jaxpr: ClosedJaxpr,
        body_jaxpr: ClosedJaxpr,
        num_consts: int,
    ) -> tuple[Any, Any]:
        const_dims, carry_dims = tuple(dims[:num_consts]), dims[num_consts:]

        def attempt(batched: Flags) -> tuple[ClosedJaxpr, tuple]:
            return batch_jaxpr(body_jaxpr, axis, const_dims + leading(batched), batched)

        batched = fixed_point(lambda flags: is_batched(attempt(flags)[1]), is_batched(carry_dims))
        cond, (test_dim,) = batch_jaxpr(cond_jaxpr, axis, const_dims + leading(batched))
        if test_dim is not None:
            program, out_dims = batch_jaxpr(_per_lane(body_jaxpr, cond_jaxpr, num_consts), axis, dims)
            return fused_call(program, args, "batched_while"), out_dims
        carry = [
            batch_at(x, dim, axis.size) if flag else x for x, dim, flag in zip(args[num_consts:], carry_dims, batched)
        ]
        results = self.bind(
            *args[:num_consts], *carry, cond_jaxpr=cond, body_jaxpr=attempt(batched)[0], num_consts=num_consts
        )
        return results, leading(batched)

    def may_loop(self, eqn: JaxprEqn) -> bool:
        return True

    def discharge(
        self, kept: Flags, *args: Any, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int
    ) -> Any:
        cond, body, first, written = _discharged_loop(body_jaxpr, cond_jaxpr, kept, num_consts)
        operands, fixed = written_last(values := values_of(args, kept), written), written.count(False)
        if first is not None:
            *changing, going = first(*values)
            operands = [*operands[:fixed], *changing, *operands[num_consts:], going]
        results = self.bind(*operands, cond_jaxpr=cond, body_jaxpr=body, num_consts=fixed)
        return write_back(pick(written, args), results[: len(args) - fixed])

    def checked(
        self, checker: Any, *args: Any, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int
    ) -> Checked:
        return _checked_loop(body_jaxpr, cond_jaxpr, checker, num_consts).run(*args)

    def confined(
        self, confiner: Any, active: Any, *args: Any, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int
    ) -> list[Any]:
        cond, body = confiner.program(cond_jaxpr, active), confiner.program(body_jaxpr, active)
        cond = cond if confiner.exempt else _only_while_active(cond)
        return self.bind(active, *args, cond_jaxpr=cond, body_jaxpr=body, num_consts=num_consts + 1)

    def dce(self, eqn: JaxprEqn, used_outputs: Flags) -> JaxprEqn:
        cond, body, num_consts = (eqn.params[name] for name in ("cond_jaxpr", "body_jaxpr", "num_consts"))
        needed = either(dce_jaxpr(cond)[1], (False,) * num_consts + used_outputs)
        used = fixed_point(lambda flags: dce_jaxpr(body, flags[num_consts:])[1], needed)
        params = {
            "cond_jaxpr": dce_jaxpr(cond, None, used)[0],
            "body_jaxpr": dce_jaxpr(body, used[num_consts:], used)[0],
        }
        if params["cond_jaxpr"] is cond and params["body_jaxpr"] is body:
            return eqn
        outvars = pick(used[num_consts:], eqn.outvars)
        return eqn.replace(
            invars=pick(used, eqn.invars), outvars=outvars, params=params | {"num_consts": sum(used[:num_consts])}
        )


while_p = _While("while")
