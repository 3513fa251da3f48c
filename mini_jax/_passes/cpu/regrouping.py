"""Keeping XLA from regrouping floating-point arithmetic, as every jaxlib from 0.10.2 to 0.12 does.

It would divide by multiplying with a rounded reciprocal, turn `x / y / z` into `x / (y * z)`, and join the constants
of two products or sums. A barrier stops that. It costs nothing on the CPU, where it is gone before fusion.
"""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import Atom, Literal
from mini_jax._passes.cpu.tables import WORKAROUNDS
from mini_jax._passes.driver import Apply, Node
from mini_jax._passes.origins import is_hidden, origin_of


def _may_be_constant(node: Node, atom: Atom) -> bool:
    if type(atom) is Literal or atom in node.rewriter.constants:
        return True
    return node.scope.is_called and origin_of(node, atom) is None


def _may_hold_constant(node: Node, atom: Atom, primitives: tuple) -> bool:
    """Whether a value may come from one of these operations on a constant."""
    if (origin := origin_of(node, atom)) is not None and origin.primitive in primitives:
        return _may_be_constant(node, origin.invars[0]) or _may_be_constant(node, origin.invars[1])
    return type(atom) is not Literal and is_hidden(node, origin)


def _is_broadcast(node: Node, position: int) -> bool:
    if node.operands[position].aval.shape != node.out.shape or not node.out.ndim:
        return True
    return (earlier := node.producer(position)) is not None and earlier.primitive is ops.broadcast_in_dim_p


def _guarded(x: Array, y: Array, primitive: Any, flags: tuple[bool, bool], shape: Any) -> Array:
    y = y if shape is None else ops.broadcast_to(y, shape)
    x, y = (ops.optimization_barrier([v])[0] if flag else v for v, flag in zip((x, y), flags))
    return primitive(x, y)


def _with_barriers(node: Node, flags: tuple[bool, bool], shape: Any = None) -> Apply | None:
    if not any(flags) or node.scope.is_region:
        return None
    return Apply(_guarded, node.operands, (node.primitive, flags, shape))


def _has_exact_reciprocal(atom: Atom) -> bool:
    """Whether it is a power of two whose reciprocal is a normal number even in float16, as many means' counts are."""
    if type(atom) is not Literal or atom.aval.kind != "f" or atom.aval.dtype.itemsize < 2:
        return False
    fraction, exponent = math.frexp(float(atom.val))
    return abs(fraction) == 0.5 and abs(exponent) < 14


@WORKAROUNDS.rule(ops.div)
def divide_exactly(node: Node) -> Any:
    """A barrier on a divisor works only once that has the full shape."""
    x, y = node.eqn.invars
    if x.aval.kind not in "fc":
        return None
    origin, earlier, shape = origin_of(node, x), node.rewriter.producers.get(y), node.eqn.outvars[0].aval.shape
    may_be_quotient = type(x) is not Literal and (
        is_hidden(node, origin) or (origin is not None and origin.primitive is ops.div)
    )
    is_guarded = earlier is not None and earlier.primitive is ops.optimization_barrier_p and y.aval.shape == shape
    if not may_be_quotient and (is_guarded or _has_exact_reciprocal(y)):
        return None
    return _with_barriers(node, (may_be_quotient, not is_guarded), shape)


@WORKAROUNDS.rule(ops.mul)
def multiply_in_order(node: Node) -> Any:
    x, y = node.eqn.invars
    if x.aval.kind not in "fc":
        return None
    first, second = _may_hold_constant(node, x, (ops.mul,)), _may_hold_constant(node, y, (ops.mul,))
    if not (first or second):
        return None
    other = int(first)  # XLA joins the constant with another such product, a constant or a broadcast.
    joins = (first and second) or _may_be_constant(node, node.operands[other]) or _is_broadcast(node, other)
    return _with_barriers(node, (first, second)) if joins else None


@WORKAROUNDS.rule(ops.add, ops.sub)
def add_in_order(node: Node) -> Any:
    x, y = node.eqn.invars
    constants = node.rewriter.constants
    if not (node.scope.is_called or type(x) is Literal or type(y) is Literal or x in constants or y in constants):
        return None
    first = _may_be_constant(node, y) and _may_hold_constant(node, x, (ops.add, ops.sub))
    second = _may_be_constant(node, x) and _may_hold_constant(node, y, (ops.add, ops.sub))
    return _with_barriers(node, (first, second)) if (first or second) and x.aval.kind in "fc" else None
