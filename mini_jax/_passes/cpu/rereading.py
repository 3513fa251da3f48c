"""Reading a value that is stored anyway, rather than computing it again.

XLA copies a cheap elementwise operation into each kernel that uses it, even if a product needs its result in memory.
Along a residual network, each kernel then repeats all the blocks before it: no two are alike, and each is compiled.
"""

import itertools
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.types import reaches
from mini_jax._ops.families import Elementwise
from mini_jax._passes.cpu.tables import PATTERNS
from mini_jax._passes.driver import Node

_LEAST_SIZE = 2**14  # A loop over smaller arrays can be one kernel, however many they are.
_PRODUCTS = ops.dot_general_p, ops.conv_general_dilated_p


def _worth_rereading(program: ClosedJaxpr) -> set:
    """Returns the operands of products that elementwise operations use too, and that come from several large arrays."""
    elementwise = [eqn for eqn in program.eqns if isinstance(eqn.primitive, Elementwise)]
    shared = {x for eqn in program.eqns if eqn.primitive in _PRODUCTS for x in eqn.invars}
    shared.intersection_update(x for eqn in elementwise for x in eqn.invars)
    found: set = set()
    sources: dict[Any, set] = {}  # The large arrays that a kernel would read to compute a value.
    for eqn in elementwise if shared else ():
        if reaches((out := eqn.outvars[0]).aval.size, _LEAST_SIZE):
            read = set().union(*[sources.get(x, [x]) for x in eqn.invars if x.aval.shape == out.aval.shape])
            if out in shared and len(read) > 1:
                found.add(out)
            else:
                sources[out] = set(itertools.islice(read, 2))  # More tell nothing, and would take quadratic time.
    return found


@PATTERNS.rule(Elementwise)
def read_what_is_stored(node: Node) -> Any:
    if node.scope.is_partitioned or node.eqn.outvars[0] not in node.analysed(_worth_rereading):
        return None
    return lambda *operands: ops.fence(node.again(*operands))
