"""Replacing each primitive by what it says that it is made of."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.util import cut
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import ShapedArray, is_static, reaches
from mini_jax._passes.driver import Node, Rules
from mini_jax._staged.call import CallPrimitive, Staged, fused_call
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_flat

EXPANSION, LEGALIZATION = Rules("expansion and inlining"), Rules("legalization")

_LONGEST_COPIED = 16  # A longer function that is called twice stays a function.


@EXPANSION.rule(lambda p: p.expand is not None or type(p).expansion is not Primitive.expansion)
def expand(node: Node) -> Any:
    fun = node.primitive.expansion(node.avals)
    return fun and functools.partial(fun, **node.params)


@cached_on_program
def _calls(program: ClosedJaxpr) -> collections.Counter[int]:
    return collections.Counter(id(e.params["jaxpr"]) for e in program.eqns if isinstance(e.primitive, CallPrimitive))


@EXPANSION.rule(Staged)
def inline(node: Node) -> ClosedJaxpr | None:
    if (program := node.primitive.inlined(node.target, **node.params)) is None:
        return None
    if node.primitive.can_be_called and _calls(node.rewriter.enclosing)[id(program)] > 1:
        if len(program.eqns) > _LONGEST_COPIED or any(isinstance(eqn.primitive, Staged) for eqn in program.eqns):
            return None
    return without_dead_code(program)[0]


@LEGALIZATION.rule(lambda p: p.legalize is not None or type(p).legalizer is not Primitive.legalizer)
def legalize(node: Node) -> Any:
    fun = node.primitive.legalizer(node.target, node.out, *node.avals, **node.params)
    return fun and functools.partial(fun, node.out, **node.params)


@LEGALIZATION.rule(scan_p)
def scan_by_while(node: Node) -> Any:
    return functools.partial(counted_loop, node.out, **node.params)


def counted_loop(
    out: Sequence[ShapedArray],
    *operands: Array,
    jaxpr: ClosedJaxpr,
    length: Any,
    num_consts: int,
    num_carry: int,
    reverse: bool,
    unroll: int,
    progress: Any = None,
) -> Sequence[Array]:
    consts, carry, xs = cut(operands, num_consts, num_carry)

    def steps(times: int, count: Array, *state: Array) -> list[Array]:
        carried, stacks = cut(state, num_carry)
        for _ in range(times):
            index = ops.sub(length - 1, count) if reverse else count
            rows = [ops.take_row(x, index) for x in xs]
            carried, ys = cut(fused_call(jaxpr, [*consts, *carried, *rows], "scan_body"), num_carry)
            count, stacks = ops.add(count, 1), [ops.put_row(stack, index, y) for stack, y in zip(stacks, ys)]
        return [count, *carried, *stacks]

    if is_static(length):
        looped = length - length % unroll if length >= 2 * unroll else 0
    else:
        looped, unroll = length, 1
    first = ops.scalar(0, dtypes.int64 if reaches(length, 2**31) else dtypes.int32)
    state, advance = (
        [first, *carry, *map(ops.zeros, out[num_carry:])],
        functools.partial(steps, unroll if looped != 0 else 0),
    )
    if progress is not None:
        state = progress.loop(advance, state, unroll, looped, length)
    elif looped != 0:
        state = while_flat(lambda count, *_: ops.lt(count, looped), advance, state)
    return steps(length - looped, *state)[1:]
