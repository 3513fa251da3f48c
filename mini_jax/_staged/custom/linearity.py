"""Checking that a program is linear in its inputs, which transposition takes on trust.

Transposition refuses an operation that has no transpose, but passes over a term that does not depend on the inputs.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.util import cut
from mini_jax._core import dtypes
from mini_jax._core.array import ArrayImpl
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var
from mini_jax._ops.families import Linear

# A value's terms are a set of these bits. With none it is zero, and with both it is not linear.
_LINEAR, _CONSTANT, _NEITHER = 1, 2, 3


def _union(terms: Iterable[int]) -> int:
    return functools.reduce(operator.or_, terms, 0)


def _of_constant(x: Any) -> int:
    return 0 if type(x) is ArrayImpl and x.aval.kind in dtypes.ANY and not x._stored().any() else _CONSTANT


def _of_loop(body: ClosedJaxpr, terms: Sequence[int], num_consts: int, num_carry: int) -> list[int]:
    consts, carry, xs = cut(terms, num_consts, num_carry)
    while True:
        new, ys = cut(_of_program(body, consts + carry + xs), num_carry)
        if (new := list(map(operator.or_, carry, new))) == carry:
            return carry + ys
        carry = new


def _of_equation(eqn: JaxprEqn, terms: list[int]) -> list[int]:
    primitive, params, count = eqn.primitive, eqn.params, len(eqn.outvars)
    if "branches" in params:
        columns = zip(*[_of_program(branch, terms[1:]) for branch in params["branches"]])
        return [_NEITHER if terms[0] & _LINEAR else _union(column) for column in columns]
    if "body_jaxpr" in params:
        carry = _of_loop(params["body_jaxpr"], terms, params["num_consts"], count)
        (test,) = _of_program(params["cond_jaxpr"], terms[: params["num_consts"]] + carry)
        return [_NEITHER] * count if test & _LINEAR else carry
    if "num_carry" in params:
        return _of_loop(params["jaxpr"], terms, params["num_consts"], params["num_carry"])
    if "maps" in params:
        consts, b = cut(terms, params["num_consts"])
        return [_NEITHER if _union(consts) & _LINEAR else _union(b)] * count
    program = params.get("jaxpr") or params.get("call_jaxpr")
    if isinstance(program, ClosedJaxpr) and [len(program.in_avals), len(program.out_avals)] == [len(terms), count]:
        return _of_program(program, terms)
    is_number = [atom.aval.kind in dtypes.INEXACT for atom in eqn.invars]
    numbers = [term for term, flag in zip(terms, is_number) if flag] or terms or [_CONSTANT]
    if _NEITHER in terms:
        result = _NEITHER
    elif primitive.mask_role == "scales":
        result = 0 if 0 in (terms[:1] if primitive is ops.div else terms) else min(terms)
    elif primitive.mask_role or isinstance(primitive, Linear):
        result = _union(numbers)
    elif _LINEAR in terms:  # A product of some kind, or what transposition will refuse.
        result = _LINEAR
    else:
        result = 0 if 0 in terms and primitive in (ops.dot_general_p, ops.conv_general_dilated_p) else _CONSTANT
    return [_NEITHER if result & _LINEAR and var.aval.kind not in dtypes.INEXACT else result for var in eqn.outvars]


def _of_program(program: ClosedJaxpr, inputs: Sequence[int]) -> list[int]:
    jaxpr = program.jaxpr
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_of_constant, program.consts), *inputs]))

    def read(atoms: Sequence[Any]) -> list[int]:
        return [env[atom] if type(atom) is Var else _CONSTANT if atom.val.any() else 0 for atom in atoms]

    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, _of_equation(eqn, read(eqn.invars))))
    return read(jaxpr.outvars)


def check_linear(program: ClosedJaxpr) -> None:
    """Raises `NotImplementedError`, as transposition does, for what is not linear in a way that it would overlook."""
    if _union(_of_program(program, [_LINEAR] * len(program.in_avals))) & _CONSTANT:
        raise NotImplementedError("This one has a term that does not depend on it, or makes a choice by its value.")
