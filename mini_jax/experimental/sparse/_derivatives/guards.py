"""Running products so that a NaN or an infinity stays in the entries that it belongs to.

A product adds up many columns, each times zero outside its own entries, and `0 * inf` is NaN. So each tangent carries
its support, and a multiplication gives zero outside that of either factor. Loops and branches run as they are.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._base import context
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Literal
from mini_jax._core.staging import trace_rule
from mini_jax._staged.call import CallPrimitive, Staged
from mini_jax.experimental.sparse._derivatives.facts import (
    CONTRACTIONS,
    PRODUCTS,
    Facts,
    Reasoner,
    counted,
    is_identity,
    is_inexact,
    support_rule,
)
from mini_jax.experimental.sparse._segments import sparse_product_p


class Value(NamedTuple):
    array: Array
    facts: Facts | None  # None for a tangent.
    mask: Array | None = None  # A tangent's support, if it is known.

    def support(self) -> Any:
        return self.mask if self.facts is None else self.facts.support and self.facts.support.get()

    def zeros(self) -> Array | None:
        """`support`, or None for a scalar factor or one of which no element is surely zero."""
        is_whole = self.facts is not None and (not self.array.ndim or self.facts.zeros() is None)
        return None if is_whole else self.support()


def _contained(eqn: JaxprEqn, out: Array, operands: Sequence[Value], weights: int) -> Array:
    """Returns a contraction in which a zero among the weights stops what is not finite. Usually there is none."""
    tangent, support = operands[1 - weights].array, operands[weights].support()

    def again() -> Array:
        order, finite = -1 if weights == 0 else 1, jnp.isfinite(tangent)
        reached = counted(eqn.primitive, [ops.not_(finite), support][::order], eqn.params)
        factors = [ops.select(finite, tangent, 0), ops.select(support, operands[weights].array, 0)]
        return ops.select(reached, out, eqn.primitive.bind(*factors[::order], **eqn.params))

    return lax.cond(jnp.isfinite(out).all(), lambda: out, again)


def _guarded(eqn: JaxprEqn, operands: Sequence[Value], out: Array) -> Array:
    is_tangent = [x.facts is None for x in operands]
    if eqn.primitive in CONTRACTIONS and not all(is_tangent) and operands[is_tangent.index(False)].zeros() is not None:
        return _contained(eqn, out, operands, is_tangent.index(False))
    if eqn.primitive in PRODUCTS or eqn.primitive is ops.div:
        scalars = [x.facts.value for x in operands if x.facts and x.facts.value and not x.array.ndim]
        if scalars and 0 < abs(scalars[0].numpy()) < np.inf:
            return out
        for x in operands[: 1 if eqn.primitive is ops.div else 2]:
            if (support := x.zeros()) is not None:
                out = ops.select(support, out, 0)
    return out


def _innermost(line: Any, outer: Any) -> Any:
    return line or outer


class Guard(Reasoner):
    """Replays a program of products under the current trace, with the guards."""

    def run(self, program: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
        consts = [Value(x, Facts.of(x)) for x in program.consts]
        env = dict(zip([*program.jaxpr.constvars, *program.jaxpr.invars], [*consts, *args]))

        def read(atom: Any) -> Value:
            return Value(x := atom.array(), Facts.of(x)) if type(atom) is Literal else env[atom]

        for eqn in program.eqns:
            with context.changing("source", functools.partial(_innermost, eqn.source_info)):
                env.update(zip(eqn.outvars, self.apply(eqn, list(map(read, eqn.invars)))))
        return list(map(read, program.jaxpr.outvars))

    def apply(self, eqn: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        primitive = eqn.primitive
        if isinstance(primitive, CallPrimitive):
            return self.run(eqn.params["jaxpr"], operands)
        if primitive is sparse_product_p and operands[3].facts is None and operands[0].zeros() is not None:
            terms = trace_rule(functools.partial(primitive.expand, **eqn.params), [x.aval for x in eqn.invars])
            return self.run(terms, operands)  # A zero that is stored is not in the pattern either.
        out = primitive.bind(*[x.array for x in operands], **eqn.params)
        arrays = out if primitive.multiple_results else [out]
        if is_identity(primitive) and primitive is not ops.reduce_precision_p:
            return [x._replace(array=array) for x, array in zip(operands, arrays)]
        facts = [x.facts or Facts() for x in operands]
        is_primal = [x.facts is not None for x in operands]
        if all(is_primal) or isinstance(primitive, Staged):
            found = self.results(eqn, facts)
            if isinstance(primitive, Staged) or any(x.is_rounded for x in facts):
                # Compiled, a comparison of constants might come out otherwise than it did for the pattern.
                arrays = [
                    known.value.get() if known.value and not is_inexact(x.aval) else x
                    for x, known in zip(arrays, found)
                ]
            stays_primal = [True] * len(found) if all(is_primal) else self.known_part(eqn, is_primal)[1]
            return [Value(x, known if flag else None) for x, known, flag in zip(arrays, found, stays_primal)]
        has_support = [x.mask is not None or known.support is not None for x, known in zip(operands, facts)]
        masks = [None] * len(arrays)
        if rule := support_rule(eqn, has_support, [True] * len(operands)):
            masks = rule[0](
                *[x.array if what == "value" else x.support() for x, what in zip(operands, rule[1]) if what]
            )
        return [Value(_guarded(eqn, operands, x), None, mask) for x, mask in zip(arrays, masks)]
