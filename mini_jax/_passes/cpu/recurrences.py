"""Moving products out of a scan, where the few rows of each step become one product of many.

A product with few rows is bound by reading its matrix, or by adding up its result. Three kinds need not be in the loop:
those of the `xs`, those that only make `ys`, and those that are only summed, as the gradients of weights are.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, total_bytes
from mini_jax._core.types import is_static, reaches
from mini_jax._passes.cpu.tables import PATTERNS
from mini_jax._passes.driver import Node
from mini_jax._passes.uses import makers, users
from mini_jax._staged.control_flow.scan import scan_flat, scan_p
from mini_jax._transforms.vmap import vmap

_FEWEST_STEPS = 8  # That share one product.
_SMALLEST_MATRIX = 256  # Elements. With fewer, the whole loop is one kernel that stays in the cache.
_LEAST_RATIO = 1 / 4  # Of a matrix's size to the two other arrays' of its product. Below it, there are rows enough.
_MOST_BYTES = 16 << 20  # Of new stacks, beyond the size of the matrices. A longer loop runs in stretches.
_MOST_GROWTH = 1 / 2  # Of the stacks of a longer loop whose length has no fitting divisor.
_FEW_ROWS = range(2, 65)  # For these, a matrix that is summed along its rows takes up to twice as long.

_REARRANGING = {ops.reshape_p, ops.transpose_p, ops.slice_p, ops.concatenate_p}


def _is_linear(eqn: JaxprEqn) -> bool:
    if eqn.primitive is ops.convert_element_type_p:  # A whole sum could overflow float16.
        return (eqn.invars[0].aval.dtype.name, eqn.outvars[0].aval.dtype.name) == ("bfloat16", "float32")
    return eqn.primitive in _REARRANGING or eqn.primitive in (ops.add, ops.sub, ops.neg)


def _has_few_rows(matrix: Any, others: Sequence[Any]) -> bool:
    return matrix.aval.size >= max(_SMALLEST_MATRIX, _LEAST_RATIO * sum([atom.aval.size for atom in others]))


class _Step:
    """A scan's body, and what can leave it."""

    def __init__(self, body: ClosedJaxpr, num_consts: int, num_carry: int) -> None:
        self.body, self.makers, self.users = body, makers(body), users(body)
        self.consts, self.carry, self.rows = cut(body.jaxpr.invars, num_consts, num_carry)
        self.new_carry, self.ys = cut(body.jaxpr.outvars, num_carry)

    def program(self, inputs: Sequence[Var], outputs: Sequence[Any]) -> ClosedJaxpr:
        """Returns the part of the body between some of its values."""
        given = set(inputs)
        eqns = [eqn for eqn in self.body.eqns if given.isdisjoint(eqn.outvars) and not eqn.effects]
        return without_dead_code(self.body.with_parts(invars=list(inputs), outvars=list(outputs), eqns=eqns))[0]

    def leaves(self, atom: Any, is_leaf: Callable[[JaxprEqn], bool], fixed: Sequence[Var] = ()) -> list[JaxprEqn]:
        """Returns the equations of whose results, and of the `fixed` values, `atom` is a linear function; or none."""
        found, pending, seen = [], [atom], set(fixed)
        while pending:
            if (atom := pending.pop()) not in seen:
                seen.add(atom)
                if (eqn := self.makers.get(atom)) is None or not (is_leaf(eqn) or _is_linear(eqn)):
                    return []
                if is_leaf(eqn):
                    found.append(eqn)
                else:
                    pending += eqn.invars
        return found

    def term(self, position: int) -> Any:
        """Returns what each step adds to a part of the carry that it does not otherwise read, or None."""
        old, new = self.carry[position], self.new_carry[position]
        eqn = self.makers.get(new)
        if eqn is None or eqn.primitive is not ops.add or self.users[old] != [eqn] or len(self.users[new]) > 1:
            return None
        return eqn.invars[eqn.invars[0] is old]

    def changing_operand(self, eqn: JaxprEqn) -> Any:
        """Returns what a product multiplies by a constant that is large beside it, or None."""
        if eqn.primitive is ops.dot_general_p:
            for matrix, other in (eqn.invars, eqn.invars[::-1]):
                if matrix in self.consts and type(other) is Var and other not in self.consts:
                    return other if _has_few_rows(matrix, [other, *eqn.outvars]) else None
        return None

    def early_products(self) -> list[JaxprEqn]:
        """Returns the products of a constant and a linear function of the `xs`."""
        known = set(self.rows)
        for eqn in self.body.eqns:
            known.update(eqn.outvars if _is_linear(eqn) and known.issuperset(eqn.invars) else ())
        return [eqn for eqn in self.body.eqns if self.changing_operand(eqn) in known]


def _is_summable(eqn: JaxprEqn) -> bool:
    if eqn.primitive is ops.dot_general_p:
        return all([atom.aval.ndim for atom in eqn.invars]) and _has_few_rows(eqn.outvars[0], eqn.invars)
    return eqn.primitive is ops.reduce_sum


class _Plan(NamedTuple):
    early: list[Var]  # Products to compute before the loop.
    late: list[Var]  # The `ys` to compute after it.
    terms: dict[int, Any]  # For some positions in the carry, the term to sum after it.
    summed: list[JaxprEqn]  # The products and sums that those terms are made of.
    stacked: list[Var]  # The operands of all that follows the loop.
    products: list[JaxprEqn]  # All that leave.


def _plan(step: _Step) -> _Plan:
    early = step.early_products()
    terms = {i: term for i in range(len(step.carry)) if (term := step.term(i)) is not None}
    sums = {i: step.leaves(term, _is_summable) for i, term in terms.items()}
    late = {y: step.leaves(y, lambda eqn: step.changing_operand(eqn) is not None, step.consts) for y in step.ys}

    # There is no gain from a product that the loop needs anyway, nor from a stack that serves only a sum.
    staying = [not sums.get(i) for i in range(len(step.carry))] + [not late[y] for y in step.ys]
    needed = without_dead_code(step.body, staying)[1]
    sums = {i: eqns for i, eqns in sums.items() if eqns and needed.isdisjoint([eqn.outvars[0] for eqn in eqns])}
    late = {y: eqns for y, eqns in late.items() if eqns and needed.isdisjoint([eqn.outvars[0] for eqn in eqns])}
    products = [eqn for eqns in sums.values() for eqn in eqns if eqn.primitive is ops.dot_general_p]
    stacked = dict.fromkeys([atom for eqn in products for atom in eqn.invars])
    sums = {i: eqns for i, eqns in sums.items() if all([eqn.invars[0] in stacked for eqn in eqns])}
    stacked |= dict.fromkeys([step.changing_operand(eqn) for eqns in late.values() for eqn in eqns])
    finishing = [eqn for eqns in late.values() for eqn in eqns]
    return _Plan(
        [eqn.outvars[0] for eqn in early if eqn not in finishing],
        list(late),
        {i: terms[i] for i in sums},
        list(dict.fromkeys([eqn for eqns in sums.values() for eqn in eqns])),
        list(stacked),
        list(dict.fromkeys(early + products + finishing)),
    )


def _over_steps(program: ClosedJaxpr, consts: Sequence[Array], stacks: Sequence[Array]) -> list[Array]:
    return vmap(lambda *rows: program(*consts, *rows))(*stacks) if program.out_avals else []


def _summed_over_steps(eqn: JaxprEqn, *stacks: Array) -> Array:
    def shifted(axes: tuple) -> tuple:
        return tuple([axis + 1 for axis in axes])

    if eqn.primitive is ops.reduce_sum:
        return ops.reduce_sum(stacks[0], (0, *shifted(eqn.params["axes"])))
    contracted, batch = eqn.params["dimension_numbers"]
    numbers = tuple([(0, *shifted(axes)) for axes in contracted]), tuple(map(shifted, batch))
    return eqn.primitive.bind(*stacks, **eqn.params | {"dimension_numbers": numbers})


def _around_loop(step: _Step, plan: _Plan, params: dict[str, Any], *operands: Array) -> list[Array]:
    consts, carry, xs = cut(operands, len(step.consts), len(step.carry))
    early = _over_steps(step.program(step.consts + step.rows, plan.early), consts, xs)
    stacks = dict(zip(step.rows + plan.early, xs + early))
    is_sum = [i in plan.terms for i in range(len(carry))]
    ys = [y for y in step.ys if y not in plan.late]
    ys += [atom for atom in plan.stacked if atom not in stacks and atom not in ys]
    body = step.body.with_parts(
        invars=step.consts + omit(is_sum, step.carry) + step.rows + plan.early,
        outvars=omit(is_sum, step.new_carry) + ys,
        eqns=[eqn for eqn in step.body.eqns if stacks.keys().isdisjoint(eqn.outvars)],
    )
    params = params | {"jaxpr": without_dead_code(body)[0], "num_carry": is_sum.count(False)}
    last, made = cut(scan_p.bind(*consts, *omit(is_sum, carry), *xs, *early, **params), params["num_carry"])
    stacks |= zip(ys, made)

    totals = [_summed_over_steps(eqn, *[stacks[atom] for atom in eqn.invars]) for eqn in plan.summed]
    terms = step.program([eqn.outvars[0] for eqn in plan.summed], list(plan.terms.values()))(*totals)
    sources = [atom for atom in plan.stacked if atom not in step.consts]
    late = _over_steps(step.program(step.consts + sources, plan.late), consts, [stacks[atom] for atom in sources])
    stacks |= zip(plan.late, late)
    return [*merge(is_sum, last, map(ops.add, pick(is_sum, carry), terms)), *[stacks[y] for y in step.ys]]


def _in_stretches(step: _Step, plan: _Plan, params: dict[str, Any], steps: int, *operands: Array) -> list[Array]:
    consts, carry, xs = cut(operands, len(step.consts), len(step.carry))
    stretch = functools.partial(_around_loop, step, plan, params | {"length": steps}, *consts)
    count = params["length"] // steps
    xs = [ops.reshape(x, (count, steps, *x.shape[1:])) for x in xs]
    last, ys = cut(scan_flat(stretch, carry, xs, count, params["reverse"]), len(carry))
    return last + [ops.reshape(y, (count * steps, *y.shape[2:])) for y in ys]


@PATTERNS.rule(scan_p)
def move_products_out(node: Node) -> Any:
    params, length, body = node.params, node.params["length"], node.params["jaxpr"]
    if node.scope.is_partitioned or "progress" in params or not reaches(length, _FEWEST_STEPS):
        return None
    avals = [atom.aval for eqn in body.eqns if eqn.primitive is ops.dot_general_p for atom in eqn.invars]
    if not avals or not all(
        [is_static(aval.size) and aval.explicit is None for aval in avals + body.in_avals + body.out_avals]
    ):
        return None
    step = _Step(body, params["num_consts"], params["num_carry"])
    if not (plan := _plan(step)).products:
        return None
    new = total_bytes([atom for atom in plan.early + plan.stacked if atom not in step.rows + step.ys])
    old = total_bytes(step.rows + step.ys)
    room = _MOST_BYTES + sum([max([total_bytes([x]) for x in eqn.invars + eqn.outvars]) for eqn in plan.products])
    if new * length > room:
        most = room // (new + old)  # A stretch also holds a copy of its rows.
        if steps := next((n for n in range(most, _FEWEST_STEPS - 1, -1) if length % n == 0), None):
            return functools.partial(_in_stretches, step, plan, params, steps)
        if most < _FEWEST_STEPS or new > _MOST_GROWTH * old:
            return None
    return functools.partial(_around_loop, step, plan, params)


def _reads_transposed(eqn: JaxprEqn, consts: Sequence[Var]) -> bool:
    if eqn.primitive is not ops.dot_general_p or eqn.params["dimension_numbers"] != (((1,), (1,)), ((), ())):
        return False
    x, matrix = eqn.invars
    is_plain = matrix in consts and x.aval.ndim == matrix.aval.ndim == 2 and is_static(x.aval.size, matrix.aval.size)
    return (
        is_plain
        and x.aval.shape[0] in _FEW_ROWS
        and _SMALLEST_MATRIX <= matrix.aval.size
        and total_bytes([matrix]) <= _MOST_BYTES
    )


@PATTERNS.rule(scan_p)
def transpose_matrices_once(node: Node) -> Any:
    """The gradient of `h @ w` multiplies by the transpose of `w`, which the library would gather anew at each step."""
    body, count = node.params["jaxpr"], node.params["num_consts"]
    if node.scope.is_partitioned or not reaches(node.params["length"], 2 * _FEWEST_STEPS):
        return None
    consts = body.jaxpr.invars[:count]
    if not (found := [eqn for eqn in body.eqns if _reads_transposed(eqn, consts)]):
        return None
    turned = {var: Var(var.aval.update(var.aval.shape[::-1])) for var in [eqn.invars[1] for eqn in found]}
    numbers = {"dimension_numbers": (((1,), (0,)), ((), ()))}
    new = {
        eqn: eqn.replace(invars=[eqn.invars[0], turned[eqn.invars[1]]], params=eqn.params | numbers) for eqn in found
    }
    body = body.with_parts(invars=[*turned.values(), *body.jaxpr.invars], eqns=[new.get(eqn, eqn) for eqn in body.eqns])

    def run(*operands: Array) -> list[Array]:
        matrices = [ops.transpose(operands[consts.index(var)], (1, 0)) for var in turned]
        return node.again(*matrices, *operands, jaxpr=body, num_consts=count + len(turned))

    return run
