"""Fitting a program to operands that vary over more mesh axes, or are split otherwise, than it was traced for.

A value may always be passed where a more varying one is expected: transposition sums its cotangent over the
difference. So only programs change here, never operands.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program
from mini_jax._core.propagation import joined
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import ShapedArray

Types = tuple[ShapedArray, ...]


def joined_types(expected: Iterable[Any], given: Iterable[Any], axes: frozenset = frozenset()) -> Types:
    """Returns types that can stand for both lists, and vary over `axes` too."""
    return tuple(
        [
            joined(a, b).update(vma=a.vma | b.vma | axes) if (a is not b or axes) and type(a) is ShapedArray else a
            for a, b in zip(expected, given)
        ]
    )


@cached_on_program
def taking(program: ClosedJaxpr, avals: Types) -> ClosedJaxpr:
    """Returns the program for inputs of these types."""
    return program if list(avals) == program.in_avals else trace_to_jaxpr(program, avals)


@cached_on_program
def giving(program: ClosedJaxpr, avals: Types) -> ClosedJaxpr:
    """Returns the program whose first outputs have the mesh parts of these types."""
    if all(a.mesh_type is b.mesh_type for a, b in zip(avals, program.out_avals)):
        return program

    def run(*args: Any) -> list[Any]:
        outputs = program(*args)
        return [*map(ops.typed_like, outputs, avals), *outputs[len(avals) :]]

    return trace_to_jaxpr(run, program.in_avals)


def loop_body(body: ClosedJaxpr, avals: Sequence[ShapedArray], num_consts: int, num_carry: int) -> ClosedJaxpr:
    """Returns a body that takes these types, and gives its carry back with the types that it takes."""
    inputs, end = joined_types(body.in_avals, avals), num_consts + num_carry
    while True:
        body = taking(body, inputs)
        carry = joined_types(inputs[num_consts:end], body.out_avals)
        if carry == inputs[num_consts:end]:
            return giving(body, carry)
        inputs = inputs[:num_consts] + carry + inputs[end:]
