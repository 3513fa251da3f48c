"""Where an operand comes from, as XLA's simplifier will see it."""

from mini_jax import _ops as ops
from mini_jax._core.jaxpr import Atom, JaxprEqn
from mini_jax._passes.driver import Node
from mini_jax._staged.call import CallPrimitive

# XLA sees through these.
_TRANSPARENT = {
    ops.broadcast_in_dim_p,
    ops.reshape_p,
    ops.transpose_p,
    ops.copy_p,
    ops.pvary_p,
    ops.reshard_p,
    ops.sharding_constraint_p,
}


def origin_of(node: Node, atom: Atom) -> JaxprEqn | None:
    producers = node.rewriter.producers
    while (eqn := producers.get(atom)) is not None and eqn.primitive in _TRANSPARENT:
        atom = eqn.invars[0]
    return eqn


def is_hidden(node: Node, origin: JaxprEqn | None) -> bool:
    """Whether a value comes across a call, behind which XLA will see what we cannot."""
    return node.scope.is_called if origin is None else isinstance(origin.primitive, CallPrimitive)
