"""Finding the pattern of a derivative's program. An operation with no rule is dense."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import errors
from mini_jax._base.util import cut, either, merge, pick
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Literal, cached_on_program
from mini_jax._core.primitive import Target
from mini_jax._core.refs import REF_EFFECT
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray
from mini_jax._staged.bodies import without_effects
from mini_jax._staged.call import CallPrimitive, Staged
from mini_jax._staged.control_flow.cond import cond_p
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_p
from mini_jax._staged.custom.custom_vjp import NonlinearBackwardRule
from mini_jax._staged.custom.solves import linear_solve_p
from mini_jax._transforms.batching import Axis, batch_jaxpr
from mini_jax.experimental.sparse._derivatives import patterns
from mini_jax.experimental.sparse._derivatives.facts import Deferred, Facts, Reasoner, is_identity
from mini_jax.experimental.sparse._derivatives.loops import Steps
from mini_jax.experimental.sparse._derivatives.patterns import Matrix, Pattern, TooManyEntries
from mini_jax.experimental.sparse._derivatives.rules import dense, rule_for, tangents_among

Value = Pattern | Facts

# A loop whose pattern changes with the step is followed one step at a time, for up to so many equations in all.
_MOST_EQUATIONS = 2**21
# A `while_loop` whose test is a constant is counted out for up to so many steps.
_MOST_COUNTED = 4096


class _Changes(Exception):
    """A rule has asked for a value that is a constant in each step of a loop, but not the same one in all."""


def _is_tangent(values: Sequence[Value]) -> list[bool]:
    return [isinstance(x, Pattern) for x in values]


def _is_known(values: Sequence[Value]) -> list[bool]:
    return [isinstance(x, Facts) and x.value is not None for x in values]


def _matrix(values: Sequence[Value], avals: Sequence[ShapedArray], width: int) -> Matrix:
    """Returns a row for each element of these arrays."""
    rows = [
        x.matrix() if isinstance(x, Pattern) else patterns.empty(aval.size, width) for x, aval in zip(values, avals)
    ]
    return patterns.stacked([patterns.empty(0, width), *rows])


def _row_of(x: Value, step: int, aval: ShapedArray) -> Value:
    if isinstance(x, Pattern):
        return x.at(x.rows[step])
    if x.value is None:
        return x._replace(support=None)
    return Facts.constant(Deferred(lambda xs: ops.index_axis(xs, step), x.value), aval, x.is_rounded)


@cached_on_program
def _all_steps_at_once(body: ClosedJaxpr, length: int, num_consts: int) -> ClosedJaxpr:
    dims = [None if i < num_consts else 0 for i in range(len(body.in_avals))]
    return batch_jaxpr(body, Axis(None, length), dims, [True] * len(body.out_avals))[0]


class _Analysis(Reasoner):
    def __init__(self, title: str) -> None:
        super().__init__()
        self.title, self.has_forward_mode = title, True
        self.expansions: dict[JaxprEqn, ClosedJaxpr | None] = {}

    def run(self, program: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
        jaxpr = program.jaxpr
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(Facts.of, program.consts), *args]))

        def read(atom: Any) -> Value:
            return Facts.constant(Deferred(atom.array), atom.aval) if type(atom) is Literal else env[atom]

        for eqn in jaxpr.eqns:
            try:
                env.update(zip(eqn.outvars, self.apply(eqn, list(map(read, eqn.invars)))))
            except TooManyEntries as error:
                raise errors.located(too_large(self.title, error, f" at {eqn.primitive}"), eqn.source_info) from None
            for var in jaxpr.last_uses().get(eqn, ()):
                del env[var]
        return list(map(read, jaxpr.outvars))

    def apply(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
        primitive = eqn.primitive
        if isinstance(primitive, CallPrimitive):
            return self.run(eqn.params["jaxpr"], operands)
        facts = [x if isinstance(x, Facts) else Facts() for x in operands]
        if not tangents_among(operands):
            return self.results(eqn, facts)
        if is_identity(primitive):
            return operands
        patterns.check_entries(max([var.aval.size for var in eqn.outvars], default=0))
        if rule := rule_for(primitive):
            return rule(eqn, operands)
        self.depth += 1
        try:
            found = self._descend(eqn, operands)
        finally:
            self.depth -= 1
        return [x if isinstance(x, Pattern) else known for x, known in zip(found, self.results(eqn, facts))]

    def _descend(self, eqn: JaxprEqn, operands: Sequence[Value]) -> Sequence[Value]:
        follow: dict[Any, Callable] = {cond_p: self._cond, scan_p: self._scan, while_p: self._while}
        if eqn.primitive in follow:
            return follow[eqn.primitive](eqn, operands, **eqn.params)
        if program := self._expansion(eqn):
            return self.run(program, operands[len(operands) - len(program.in_avals) :])
        return dense(eqn, operands)

    def _expansion(self, eqn: JaxprEqn) -> ClosedJaxpr | None:
        """Returns a program that does what an operation does. A solver's own steps say nothing of its result."""
        primitive, avals = eqn.primitive, [x.aval for x in eqn.invars]
        if eqn not in self.expansions:
            if isinstance(primitive, Staged):
                found = None if primitive is linear_solve_p else primitive.inlined(Target("cpu"), **eqn.params)
            else:
                try:
                    found = primitive.expand and trace_rule(functools.partial(primitive.expand, **eqn.params), avals)
                except NonlinearBackwardRule:
                    found, self.has_forward_mode = None, False
            self.expansions[eqn] = found
        return self.expansions[eqn]

    def _cond(
        self, eqn: JaxprEqn, operands: Sequence[Any], *, branches: Sequence[ClosedJaxpr], **how: Any
    ) -> list[Value]:
        index, *args = operands
        if _is_known([index])[0] and not how:  # A branch that is chosen by platform has other parameters.
            return self.run(branches[int(np.clip(index.value.numpy(), 0, len(branches) - 1))], args)
        options = map(tangents_among, zip(*[self.run(branch, args) for branch in branches]))
        return [patterns.union(x, var.aval.shape) if x else Facts() for x, var in zip(options, eqn.outvars)]

    def _one_step(
        self, body: ClosedJaxpr, inputs: Sequence[Value], num_consts: int, num_carry: int
    ) -> tuple[Steps, list, list]:
        """Returns the pattern of a loop's body, and which of its inputs and of its results are tangents."""
        flags = _is_tangent(inputs)
        while True:
            avals = pick(flags, body.in_avals)
            given = merge(
                flags, [x for x, flag in zip(inputs, flags) if not flag], patterns.identities([x.shape for x in avals])
            )
            outputs = self.run(body, given)
            consts, carry, xs = cut(flags, num_consts, num_carry)
            if (grown := list(either(carry, _is_tangent(outputs)))) == carry:
                break
            flags = consts + grown + xs
        out_flags = carry + _is_tangent(outputs[num_carry:])
        matrix = _matrix(pick(out_flags, outputs), pick(out_flags, body.out_avals), sum(x.size for x in avals))
        sizes = [sum(x.size for x in group) for group in cut(avals, sum(consts), sum(carry))[:2]]
        return Steps(matrix, *sizes), flags, out_flags

    def _through(
        self,
        eqn: JaxprEqn,
        operands: Sequence[Any],
        steps: Steps,
        flags: list,
        out_flags: list,
        counts: tuple,
        order: int = 1,
    ) -> list[Value]:
        """Returns the results of all of a loop's steps. `counts` are of its constants, carries and steps."""
        (num_consts, num_carry, length), width = counts, tangents_among(operands)[0].sets.shape[1]
        given = [
            x if isinstance(x, Pattern) else Pattern.nothing(v.aval.shape, width) for x, v in zip(operands, eqn.invars)
        ]
        fixed, xs = cut(pick(flags, given), sum(flags[: num_consts + num_carry]))
        if xs:
            by_step = patterns.joined(xs, (length,))
            fixed.append(by_step.at(by_step.rows[::order]))
        inputs = patterns.joined(fixed)
        entries = steps.matrix.tocoo()
        whole = inputs.collected(entries.row, inputs.rows[entries.col], entries.shape[:1])
        carried, stacked = cut([var.aval.shape for var in pick(out_flags, eqn.outvars)], sum(out_flags[:num_carry]))
        results = patterns.pieces(whole, carried)
        if stacked:
            rows = whole.rows[steps.carry :].reshape(length, (whole.rows.size - steps.carry) // length)
            results += patterns.pieces(whole.at(rows[::order]), [shape[1:] for shape in stacked])
        return merge(out_flags, itertools.repeat(Facts()), results)

    def _scan(
        self,
        eqn: JaxprEqn,
        operands: Sequence[Any],
        *,
        jaxpr: ClosedJaxpr,
        length: int,
        num_consts: int,
        num_carry: int,
        reverse: bool,
        **how: Any,
    ) -> list[Value]:
        if length and not num_carry and not jaxpr.effects and length * _largest(jaxpr) <= patterns.most_entries():
            return self.run(_all_steps_at_once(jaxpr, length, num_consts), operands)
        return self._counted(eqn, operands, jaxpr, (num_consts, num_carry, length), -1 if reverse else 1)

    def _counted(
        self, eqn: JaxprEqn, operands: Sequence[Any], body: ClosedJaxpr, counts: tuple, order: int = 1
    ) -> list[Value]:
        num_consts, num_carry, length = counts
        consts, carry, xs = cut(operands, num_consts, num_carry)
        if length == 0:
            return carry + [Facts()] * (len(eqn.outvars) - num_carry)
        signal = _Changes()

        def ask() -> None:
            raise signal

        changing = self.known_part(eqn, _is_known(operands))[1][:num_carry] + _is_known(xs)
        is_short = length * len(body.eqns) <= _MOST_EQUATIONS
        inputs = [
            x
            if isinstance(x, Pattern)
            else Facts.constant(Deferred(ask), aval, x.is_rounded)
            if flag and is_short
            else Facts()
            for x, flag, aval in zip(carry + xs, changing, body.in_avals[num_consts:])
        ]
        try:
            step, flags, out_flags = self._one_step(body, consts + inputs, num_consts, num_carry)
        except _Changes as raised:
            if raised is not signal:  # It belongs to a loop around this one.
                raise
            carry = [x if flag or isinstance(x, Pattern) else Facts() for x, flag in zip(carry, changing)]
            return self._step_by_step(body, consts, carry, xs, range(length)[::order])
        return self._through(eqn, operands, step.repeated(length), flags, out_flags, counts, order)

    def _step_by_step(self, body: ClosedJaxpr, consts: list, carry: list, xs: list, steps: range) -> list[Value]:
        results: list[Any] = [None] * len(steps)
        for step in steps:
            rows = [_row_of(x, step, aval) for x, aval in zip(xs, body.in_avals[len(consts) + len(carry) :])]
            carry, results[step] = cut(self.run(body, consts + carry + rows), len(carry))
        for ys, aval in zip(zip(*results), body.out_avals[len(carry) :]):
            if found := tangents_among(ys):
                carry.append(Pattern.of(_matrix(ys, [aval] * len(ys), found[0].sets.shape[1]), (len(ys), *aval.shape)))
            else:
                carry.append(Facts())
        return carry

    def _while(
        self,
        eqn: JaxprEqn,
        operands: Sequence[Any],
        *,
        cond_jaxpr: ClosedJaxpr,
        body_jaxpr: ClosedJaxpr,
        num_consts: int,
    ) -> list[Value]:
        consts, carry = cut(operands, num_consts)
        fixed, state = ([x if isinstance(x, Facts) else Facts() for x in group] for group in (consts, carry))
        for count in range(_MOST_COUNTED):
            (going,) = self.run(cond_jaxpr, [*fixed, *state])
            if not isinstance(going, Facts) or going.value is None:
                break
            if not going.value.numpy():
                return self._counted(eqn, operands, body_jaxpr, (num_consts, len(carry), count))
            state = [x._replace(support=None) for x in self.run(body_jaxpr, [*fixed, *state]) if isinstance(x, Facts)]
        inputs = [x if isinstance(x, Pattern) else Facts() for x in carry]
        step, flags, out_flags = self._one_step(body_jaxpr, consts + inputs, num_consts, len(carry))
        return self._through(eqn, operands, step.any_number(), flags, out_flags, (num_consts, len(carry), None))


def _largest(program: ClosedJaxpr) -> int:
    return max([var.aval.size for eqn in program.eqns for var in eqn.outvars], default=0)


def too_large(title: str, error: TooManyEntries, where: str = "") -> ValueError:
    return ValueError(
        f"{title}: the pattern has about {error.args[0]:.2g} entries{where}, and the limit is "
        f"{patterns.most_entries():,}. If indices, masks or matrices should make it sparser, close over them: those "
        "among the arguments may have any value. Otherwise apply the derivative to vectors, with linearize."
    )


def find_pattern(derivative: ClosedJaxpr, num_tangents: int, title: str) -> tuple[Matrix, bool]:
    """Returns which elements of a program's last inputs each element of its results may depend on.

    With that comes whether the program can run, as it cannot if a `custom_vjp` in it only goes backwards.
    """
    if all(effect.repeatable and effect is not REF_EFFECT for effect in derivative.effects):
        derivative = without_effects(derivative)  # A loop that prints can then be counted out.
    others, tangents = cut(derivative.in_avals, len(derivative.in_avals) - num_tangents)
    try:
        inputs: list[Value] = [*[Facts()] * len(others), *patterns.identities([aval.shape for aval in tangents])]
        outputs = (analysis := _Analysis(title)).run(derivative, inputs)
        pattern = _matrix(outputs, derivative.out_avals, sum(aval.size for aval in tangents))
    except TooManyEntries as error:
        raise too_large(title, error) from None
    pattern.sort_indices()
    return pattern, analysis.has_forward_mode
