"""Products of complex matrices as four real ones, for which XLA has a far quicker library."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import is_static
from mini_jax._ops.contraction import both_roles
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node

_SHORTEST_SIDE = 64  # With a shorter one, parting and joining the numbers costs more than the products gain.


@FASTER_FORMS.rule(ops.dot_general_p)
def multiply_the_parts(node: Node) -> Any:
    x, y = node.avals
    if x.kind != "c" or not x.dtype == y.dtype == node.out.dtype or not is_static(*x.shape, *y.shape):
        return None
    (_, rows, summed), (_, columns, _) = both_roles(x, y, node.params["dimension_numbers"])
    sides = [math.prod([a.shape[axis] for axis in axes]) for a, axes in ((x, rows), (x, summed), (y, columns))]
    if min(sides) < _SHORTEST_SIDE:
        return None

    def product(*operands: Array) -> Array:
        (a, b), (c, d) = ((ops.real(z), ops.imag(z)) for z in operands)

        def times(p: Array, q: Array) -> Array:
            return node.again(p, q, preferred_element_type=p.dtype)

        return ops.complex(ops.sub(times(a, c), times(b, d)), ops.add(times(a, d), times(b, c)))

    return product
