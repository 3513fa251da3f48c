"""Loops over grids, two steps at a time.

A step cannot overwrite what it reads at other positions, so XLA copies it first. Two steps go there and back.
"""

import functools
from typing import Any

from mini_jax import _ops as ops
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.types import reaches
from mini_jax._ops.families import Elementwise
from mini_jax._passes.cpu.stencils import is_grid, shifted_reads
from mini_jax._passes.cpu.tables import PATTERNS
from mini_jax._passes.driver import Node
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_p

_LONGEST_STEP = 200  # Equations. Beside more, a copy costs little, and compiling them twice much.


def _with_fenced_grids(body: ClosedJaxpr, num_consts: int, num_carry: int) -> ClosedJaxpr | None:
    """Returns the body of a loop whose carry is read at shifted positions, with a fence to end the step; or None."""
    carry, outputs = cut(body.jaxpr.invars, num_consts, num_carry)[1], body.jaxpr.outvars
    grids = [i < num_carry and is_grid(atom.aval) for i, atom in enumerate(outputs)]
    if len(body.eqns) > _LONGEST_STEP or not any([shifted_reads(body, var) for var in pick(grids, carry)]):
        return None
    if any([eqn.primitive is ops.joint_fence_p for eqn in body.eqns]):
        return None
    fence = JaxprEqn(ops.joint_fence_p, pick(grids, outputs), [Var(atom.aval) for atom in pick(grids, outputs)], {})
    return body.with_parts(eqns=[*body.eqns, fence], outvars=merge(grids, omit(grids, outputs), fence.outvars))


@PATTERNS.rule(scan_p)
def alternate_buffers(node: Node) -> Any:
    params = node.params
    if node.scope.is_partitioned or not reaches(params["length"], 4):
        return None
    body = _with_fenced_grids(params["jaxpr"], params["num_consts"], params["num_carry"])
    return body and functools.partial(node.again, jaxpr=body, unroll=max(params["unroll"], 2))


@PATTERNS.rule(while_p)
def alternate_buffers_while_counting(node: Node) -> Any:
    """It needs a counter that tells beforehand whether there will be a second step. Another loop takes the last."""
    cond, plain, num_consts = (node.params[name] for name in ("cond_jaxpr", "body_jaxpr", "num_consts"))
    if node.scope.is_partitioned or cond.effects or plain.effects:
        return None
    if (body := _with_fenced_grids(plain, num_consts, len(node.out))) is None:
        return None

    def two_more(*args: Array) -> list[Array]:
        return [ops.and_(*cond(*args), *cond(*args[:num_consts], *plain(*args)))]

    test = without_dead_code(trace_to_jaxpr(two_more, cond.in_avals))[0]
    if not all([isinstance(eqn.primitive, Elementwise) and not eqn.outvars[0].aval.ndim for eqn in test.eqns]):
        return None
    twice = trace_to_jaxpr(lambda *args: body(*args[:num_consts], *body(*args)), body.in_avals)
    return lambda *xs: node.again(*xs[:num_consts], *node.again(*xs, cond_jaxpr=test, body_jaxpr=twice))
