"""Our primitives that JAX lacks, shown as the operations that JAX would use.

Most become a call of a plain formula. A reader that enters the call sees the formula; binding the call again runs our
primitive, with its accuracy and its derivatives.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.jaxpr import JaxprEqn, contains
from mini_jax._core.primitive import Op, Primitive, Target
from mini_jax._core.types import ShapedArray, broadcast_shapes
from mini_jax._ops import barriers, searching, sorting
from mini_jax._staged.control_flow import lanes
from mini_jax._staged.control_flow.while_loop import while_flat
from mini_jax._staged.custom.custom_call import custom_jvp_call_p
from mini_jax.compat._jaxprs.custom import custom_jvp_of, name_as_jit
from mini_jax.compat._jaxprs.programs import stands_for, translated
from mini_jax.compat._jaxprs.staged import jit_of
from mini_jax.compat._jaxprs.table import IS_RECENT, REWRITES, SPELLINGS, program_of, verbatim
from mini_jax.lax import linalg
from mini_jax.lax._special_primitive import Special

_ANYWHERE = Target("any platform", has_solvers=False)

# Those that JAX has under the same name. One that has a rule in the tables is JAX's too.
_SHARED = {value for module in (lax, linalg) for name, value in vars(module).items() if name.endswith("_p")}
_SHARED.add(ops.threefry2x32_p)
if not IS_RECENT:
    _LATER = "acospi asinpi atan2pi atanpi cospi exp2m1 fma log2 log2p1 one_minus_square sinpi tanpi".split()
    _SHARED = {primitive for primitive in _SHARED if primitive.name not in _LATER}


def call_of(name: str, exact: Callable, plain: Callable, wrapper: Callable = jit_of) -> Callable:
    """Returns the rewrite that shows the function `exact` as a call of `plain`."""

    def call(*args: Array) -> list[Array]:
        ours, formula = (program_of(fun, [x.aval for x in args]) for fun in (exact, plain))
        return verbatim(wrapper(name, stands_for(translated(formula, name), ours), args), ours.out_avals)

    return call


def _length_of(x: Array, *, axes: tuple) -> Array:
    wide = ops.convert(x, ops.accumulator(x.dtype))
    squares = ops.real(ops.mul(wide, ops.conj(wide))) if x.aval.kind == "c" else ops.mul(wide, wide)
    return ops.convert(ops.sqrt(ops.reduce_sum(squares, axes)), dtypes.to_real(x.dtype))


def _ldexp(x: Array, n: Array) -> Array:
    """In two steps, since the power alone may be out of range."""
    half = ops.shift_right_arithmetic(n, 1)
    factors = [ops.exp2(ops.convert(power, x.dtype)) for power in (half, ops.sub(n, half))]
    return functools.reduce(ops.mul, factors, x)


def _gcd(*operands: Array) -> Array:
    def step(x: Array, y: Array) -> list[Array]:
        return [ops.select(ops.eq(y, 0), x, y), ops.select(ops.eq(y, 0), y, ops.rem(x, y))]

    start = [ops.broadcast_to(x, ops.gcd.joint_shape([y.aval for y in operands])) for x in operands]
    divisor, _ = while_flat(lambda x, y: ops.reduce_or(ops.ne(y, 0), range(y.ndim)), step, start)
    return divisor if divisor.aval.kind == "u" else ops.abs(divisor)


def _searchsorted(rows: Array, queries: Array, *, right: bool, unrolled: bool) -> Array:
    out = searching._searchsorted_p.infer(rows.aval, queries.aval, right=right, unrolled=True)
    return searching._searchsorted_p.legalize(out, rows, queries, right=right, unrolled=True)


def _weighted_sums(x: Array, weights: Array, *, axis: int, precision: Any, band: Any) -> Array:
    stack = tuple(range(weights.ndim - 2))
    return ops.dot_general(x, weights, (((axis,), (len(stack),)), (stack, stack)), precision)


def _with_rule(name: str, exact: Callable, plain: Callable) -> Callable:
    return call_of(name, exact, plain, custom_jvp_of)


# By name, so that the libraries that define them need not be imported. These are the same as one of JAX's operations.
_SYNONYMS: dict[str, Callable] = {
    "gammaln": lambda x: lax.lgamma_p(x),
    "multiply_add": ops.multiply_add.expand,
    "reduce_peak": ops.reduce_max,
    "steep_mul": ops.mul,
    "winner": lambda scores, *, axis, dtype: ops.argmax(scores, axis, dtype),
}

# These are a `jit` of JAX's, with this name and formula. None is the primitive's own, where its derivative is right.
_FORMULAS: dict[str, tuple[str, Callable | None]] = {
    "attention": ("dot_product_attention", None),
    "attention_jvp": ("dot_product_attention_jvp", None),
    "attention_vjp": ("dot_product_attention_vjp", None),
    "bessel_i0": ("i0", lambda x: ops.mul(ops.exp(ops.abs(x)), lax.bessel_i0e(x))),
    "bessel_i1": ("i1", lambda x: ops.mul(ops.exp(ops.abs(x)), lax.bessel_i1e(x))),
    "determinant": ("det", None),
    "divide_nonzero": ("divide_nonzero", ops.div),
    "erfinv": ("erfinv", ops.erf_inv),
    "euclidean_length": ("norm", _length_of),
    "gcd": ("gcd", _gcd),
    "hypot": ("hypot", None),
    "ldexp": ("ldexp", _ldexp),
    "log10": ("log10", lambda x: ops.div(ops.log(x), math.log(10))),
    "log2": ("log2", lambda x: ops.div(ops.log(x), math.log(2))),
    "logaddexp": ("logaddexp", _with_rule("logaddexp", ops.logaddexp, ops.logaddexp.expand)),
    "ndtr": ("ndtr", lambda x: ops.mul(0.5, ops.erfc(ops.mul(x, -math.sqrt(0.5))))),
    "searchsorted": ("searchsorted", _searchsorted),
    "weighted_sums": ("weighted_sums", _weighted_sums),
    "with_sign_of": ("with_sign_of", lambda x, y: ops.broadcast_to(x, broadcast_shapes([x.shape, y.shape]))),
}


def _is_raw(eqn: JaxprEqn) -> bool:
    return isinstance(eqn.primitive, ops.StableHlo)


def _own_formula(primitive: Primitive, avals: tuple[ShapedArray, ...], params: dict[str, Any]) -> Callable | None:
    """Returns what the passes would put in the primitive's place, unless that is StableHLO or needs cuDNN."""
    if (expand := primitive.expansion(avals) or primitive.expand) is not None:
        return functools.partial(expand, **params)
    if getattr(params.get("form"), "cudnn_scale", None) is not None:
        return None
    out = primitive.infer(*avals, **params)
    if (legalize := primitive.legalizer(_ANYWHERE, out, *avals, **params)) is None:
        return None
    formula = program_of(functools.partial(legalize, out, **params), avals)
    return None if contains(formula, _is_raw) else formula


@REWRITES(Op)
def _in_jaxs_operations(primitive: Op, *avals: ShapedArray, **params: Any) -> Callable | None:
    is_derivative = isinstance(primitive, Special) and bool(params)
    if (primitive in _SHARED or primitive in SPELLINGS) and not is_derivative:
        return None
    exact = functools.partial(primitive.bind, **params)
    if primitive.name in _SYNONYMS:
        return functools.partial(_SYNONYMS[primitive.name], **params)
    name, formula = (None, None) if is_derivative else _FORMULAS.get(primitive.name, (None, None))
    if (plain := functools.partial(formula, **params) if formula else _own_formula(primitive, avals, params)) is None:
        return None
    if name is not None:
        return call_of(name, exact, plain)
    out = primitive.infer(*avals, **params)
    has_slope = any(aval.kind in dtypes.INEXACT for aval in (out if primitive.multiple_results else [out]))
    return (_with_rule if has_slope else call_of)(primitive.name, exact, plain)


@REWRITES(lax.digamma_p, lax.igamma_p)
def _known_derivative(primitive: Primitive, *avals: ShapedArray, wrt: tuple = ()) -> Callable | None:
    if primitive is lax.igamma_p:
        return lax.igamma_grad_a_p if wrt == (0,) else None
    return (lambda x: lax.polygamma_p(ops.full_like(x, len(wrt), ()), x)) if wrt else None


@REWRITES(custom_jvp_call_p)
def _library_function(primitive: Primitive, *avals: ShapedArray, **params: Any) -> Callable | None:
    if (name := name_as_jit(**params)) is None:
        return None
    return call_of(name, functools.partial(primitive.bind, **params), params["call_jaxpr"])


@REWRITES(sorting.take_sorted_p)
def _take_sorted(primitive: Op, *avals: ShapedArray) -> Callable:
    return functools.partial(primitive.legalize, primitive.infer(*avals))


@REWRITES(barriers.fence_p, barriers.joint_fence_p)
def _barrier(_: Any, *avals: ShapedArray) -> Callable:
    return lambda *args: ops.optimization_barrier(args)


@REWRITES(lanes.any_lane_p, lanes.borrow_p, lanes.coarsen_p)
def _for_lanes(primitive: Primitive, *avals: ShapedArray) -> Callable:
    """These return operands as they are, and matter only to a later `vmap` or derivative."""
    return call_of(primitive.name, primitive.bind, primitive.impl)
