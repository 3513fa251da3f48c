"""Removing work that changes nothing. No rule here changes a bit of any result."""

from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.host import kernel_for
from mini_jax._base.context import QUIET
from mini_jax._core.jaxpr import JaxprEqn, Literal, contains, subprograms
from mini_jax._core.primitive import Op
from mini_jax._core.structure import operands_key, params_key
from mini_jax._passes.driver import Apply, Node, Rules
from mini_jax._staged.call import Staged
from mini_jax._staged.control_flow.cond import cond_p

COMMON_SUBEXPRESSIONS, FOLDING = Rules("common subexpressions"), Rules("folding")


def _is_unrepeatable(eqn: JaxprEqn) -> bool:
    return bool(eqn.effects) or not eqn.primitive.is_deterministic


# A barrier's purpose is to keep equal computations apart.
@COMMON_SUBEXPRESSIONS.rule(lambda p: isinstance(p, Op) and p.is_deterministic and p is not ops.optimization_barrier_p)
def reuse_result(node: Node) -> list | None:
    eqn = node.eqn
    earlier = node.rewriter.seen.setdefault((eqn.primitive, operands_key(eqn.invars), *eqn.params.items()), eqn.outvars)
    return None if earlier is eqn.outvars else earlier


@COMMON_SUBEXPRESSIONS.rule(Staged)
def reuse_results_of_program(node: Node) -> list | None:
    eqn = node.eqn
    alike = node.rewriter.seen.setdefault((eqn.primitive, operands_key(eqn.invars)), {})
    if not alike:  # Programs are compared only once a second one has the same operands.
        alike[None] = eqn
        return None
    if eqn.effects or any(contains(inner, _is_unrepeatable) for inner in subprograms(eqn.params)):
        return None
    alike.setdefault(params_key(alike[None].params), alike[None])
    earlier = alike.setdefault(params_key(eqn.params), eqn)
    return None if earlier is eqn else earlier.outvars


# Those on which NumPy and XLA agree to the bit.
_EXACT = (
    *(ops.add, ops.sub, ops.mul, ops.div, ops.neg, ops.max, ops.min, ops.and_, ops.or_, ops.xor, ops.not_),
    *(ops.eq, ops.ne, ops.lt, ops.le, ops.gt, ops.ge, ops.select_n_p, ops.convert_element_type_p),
)


@FOLDING.rule(*_EXACT)
def compute_scalars(node: Node) -> list | None:
    for atom in node.eqn.invars:
        if type(atom) is not Literal:
            return None
    if "c" in (node.out.kind, node.avals[0].kind) or node.out.kind == "x":
        return None
    if (kernel := kernel_for(node.primitive, node.avals, node.out, node.params)) is None:
        return None
    return [Literal(QUIET.copy().run(kernel, *[atom.val for atom in node.eqn.invars]), node.out)]


_NEUTRAL = {ops.mul: (1, 1), ops.div: (None, 1), ops.sub: (None, 0), ops.add: (0, 0)}


@FOLDING.rule(*_NEUTRAL)
def drop_neutral_operand(node: Node) -> list | None:
    x, y = node.eqn.invars
    if (type(x) is Literal) == (type(y) is Literal):
        return None
    literal, other, side = (x, y, 0) if type(x) is Literal else (y, x, 1)
    if literal.val.item() != _NEUTRAL[node.primitive][side] or (kind := other.aval.kind) == "c":
        return None
    # Of the zeros, only one leaves -0 as it is.
    return None if kind == "f" and np.signbit(literal.val) != (node.primitive is ops.add) else [other]


@FOLDING.rule(ops.stop_gradient_p, ops.copy_p)
def drop_identity(node: Node) -> list | None:
    return node.operands if node.avals[0] is node.out else None


@FOLDING.rule(ops.reshape_p)
def join_reshapes(node: Node) -> Any:
    earlier = node.producer(0)
    if earlier is None or earlier.primitive is not ops.reshape_p or node.scope.is_partitioned:
        return None
    return Apply(ops.reshape, earlier.operands, (node.out.shape,))


@FOLDING.rule(ops.transpose_p)
def join_transposes(node: Node) -> Any:
    if (earlier := node.producer(0)) is None or earlier.primitive is not ops.transpose_p:
        return None
    order = tuple([earlier.params["permutation"][axis] for axis in node.params["permutation"]])
    return Apply(ops.transpose, earlier.operands, (order,))


@FOLDING.rule(cond_p)
def take_known_branch(node: Node) -> Any:
    index, branches = node.literal(0), node.params["branches"]
    return branches[int(index)] if index is not None and 0 <= index < len(branches) else None
