"""Rules for differentiation.

`primitive_jvps[p] = rule(primals, tangents, **params) -> (out, tangent)`, where a tangent may be a `Zero`.
`primitive_transposes[p] = rule(cotangent, *args, **params) -> cotangents`, where a linear argument is undefined.
"""

from collections.abc import Callable as _Callable
from typing import Any as _Any

from mini_jax import _ops
from mini_jax._core import zeros as _zeros
from mini_jax._core.primitive import Primitive as _Primitive
from mini_jax._core.zeros import UndefinedPrimal, Zero
from mini_jax._transforms.jvp import JVPTrace, JVPTracer
from mini_jax.compat._program_transforms import backward_pass, jvp, jvp_jaxpr, linearize
from mini_jax.compat._rules import primitive_jvps, primitive_transposes
from mini_jax.extend.core.primitives import add_jaxvals_p

add_tangents, instantiate_zeros, zeros_like_aval = _ops.add_tangents, _ops.instantiate, _ops.zeros
add_jaxvals, is_undefined_primal = add_tangents, _zeros.is_linear


def get_primitive_transpose(p: _Primitive) -> _Callable:
    if p not in primitive_transposes:
        raise NotImplementedError(f"The operation {p} has no rule for transposition.")
    return primitive_transposes[p]


def defjvp(primitive: _Primitive, *jvprules: _Callable | None) -> None:
    """Gives a primitive, for each operand, `rule(tangent, *primals, **params) -> its share of the tangent`, or None."""
    _define_by_operand(primitive, jvprules, with_result=False)


def defjvp2(primitive: _Primitive, *jvprules: _Callable | None) -> None:
    """Like `defjvp`, for rules that take the result too: `rule(tangent, out, *primals, **params)`."""
    _define_by_operand(primitive, jvprules, with_result=True)


def _define_by_operand(primitive: _Primitive, jvprules: _Any, with_result: bool) -> None:
    def rule_for_all(primals: _Any, tangents: _Any, **params: _Any) -> tuple[_Any, _Any]:
        out = primitive.bind(*primals, **params)
        total = _zeros.zero_for(out)
        for rule, tangent in zip(jvprules, tangents):
            if rule is not None and _zeros.is_nonzero(tangent):
                total = add_tangents(total, rule(tangent, *[out] * with_result, *primals, **params))
        return out, total

    primitive_jvps[primitive] = rule_for_all


def deflinear2(primitive: _Primitive, transpose_rule: _Callable) -> None:
    """Makes a linear primitive its own derivative, and gives it a transpose rule."""
    primitive_transposes[primitive] = transpose_rule
    primitive_jvps[primitive] = lambda primals, tangents, **params: (
        primitive.bind(*primals, **params),
        primitive.bind(*map(instantiate_zeros, tangents), **params),
    )


def deflinear(primitive: _Primitive, transpose_rule: _Callable) -> None:
    """Like `deflinear2`, for a rule that takes only the cotangent and the parameters."""
    deflinear2(primitive, lambda cotangent, *args, **params: transpose_rule(cotangent, **params))


def defbilinear(prim: _Primitive, lhs_rule: _Callable, rhs_rule: _Callable) -> None:
    """Gives a product its derivative, and its transpose from each side's `rule(cotangent, x, y, **params)`."""
    defjvp(
        prim, lambda t, x, y, **params: prim.bind(t, y, **params), lambda t, x, y, **params: prim.bind(x, t, **params)
    )

    def transpose(cotangent: _Any, x: _Any, y: _Any, **params: _Any) -> list[_Any]:
        if is_undefined_primal(x):
            return [lhs_rule(cotangent, x, y, **params), None]
        return [None, rhs_rule(cotangent, x, y, **params)]

    primitive_transposes[prim] = transpose
