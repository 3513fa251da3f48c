"""Float64 functions written out in arithmetic, which vectorises. XLA's CPU backend calls a C library per element."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import reaches
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node, Rules, Run, Scope
from mini_jax._passes.expansion import EXPANSION, LEGALIZATION
from mini_jax._passes.partitioning import PARTITIONING, per_device
from mini_jax._passes.splits import Splits
from mini_jax.lax._special import lgamma_p
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import polynomial, sin_pi, where

_WORTH_VECTORISING = 4096  # For fewer elements, the longer compilation is not repaid.
_MANTISSA_BITS, _BITS_OF_ROOT_HALF = 52, 0x3FE6A09E667F3BCD
_LOG_2_HEAD, _LOG_2_REST = 0.6931471803691238, 1.9082149292705877e-10  # The head times an exponent is exact.

# Lanczos's coefficients for g = 7.
_LANCZOS = [0.99999999999980993, 676.5203681218851, -1259.1392167224028, 771.32342877765313, -176.61502916214059,
            12.507343278686905, -0.13857109526572012, 9.9843695780195716e-6, 1.5056327351493116e-7]  # fmt: skip
# A Chebyshev fit of ((1 + 2x) exp(x²) erfc(x) - 1) / u, in powers of 2u - 1, where u = x / (x + 4).
_SCALED_ERFC = [
    0.46599023725110506, -0.74523247093223, 0.7759917751374582, -0.6397976666280858, 0.4377195345560076,
    -0.25025386455870413, 0.11759313292464627, -0.04325810186095988, 0.010862633834098634, -0.0007986937690012438,
    -0.0007168532781385676, 0.0003183392698948713, -1.7094408922777932e-05, -3.170182696138197e-05,
    9.254809350592174e-06, 2.1596697967943394e-06, -1.568717157736526e-06, -7.488697322608286e-08,
    2.225281729044511e-07, -8.85931436955936e-09, -2.743846328357507e-08, 2.3488124758640318e-09,
    2.158574323755931e-09, -2.2749267865935835e-10,
]  # fmt: skip


def _log(x: Array, less_one: Array | None = None) -> Array:
    """Writes x as 2ᵏ(1 + f) with f near zero. `less_one` is x - 1, if the caller knows that better."""
    bits = ops.bitcast(x, dtypes.int64)
    k = ops.shift_right_arithmetic(ops.sub(bits, _BITS_OF_ROOT_HALF), _MANTISSA_BITS)
    f = ops.bitcast(ops.sub(bits, ops.shift_left(k, _MANTISSA_BITS)), x.dtype) - 1
    exponent = ops.convert(ops.convert(k, dtypes.int32), x.dtype)
    if less_one is not None:
        f = where(exponent == 0, less_one, f)
    s = f / (2 + f)  # log(1 + f) = 2 atanh(s)
    shortfall = s * (f - s * s * polynomial(s * s, [2 / n for n in range(3, 23, 2)]))
    value = exponent * _LOG_2_HEAD + (f - (shortfall - exponent * _LOG_2_REST))
    return where(x > 0, where(x == math.inf, x, value), where(x == 0, -math.inf, ops.full_like(x, math.nan)))


def _log1p(x: Array) -> Array:
    return where(x == 0, x, _log(1 + x, x))


def _lgamma(x: Array) -> Array:
    reflect = x < 0.5
    z = where(reflect, -x, x - 1)
    total = sum((c / (z + k) for k, c in enumerate(_LANCZOS[1:], 1)), _LANCZOS[0]) * math.sqrt(math.tau)
    total *= where(reflect, abs(sin_pi(x)) / math.pi, 1)
    value = (z + 0.5) * (_log(z + 7.5) - 1) + (_log(total) - 7)
    return where(abs(x) == math.inf, math.inf, where((x == 1) | (x == 2), 0, where(reflect, -value, value)))


def _scaled_tail(x: Array) -> Array:
    """exp(x²) erfc(x), for x ≥ 0."""
    u = x / (x + 4)
    return where(x == math.inf, 0, (0.5 + 0.5 * u * polynomial(2 * u - 1, _SCALED_ERFC)) / (0.5 + x))


def scaled_erfc(x: Array) -> Array:
    """exp(x²) erfc(x)."""
    tail = _scaled_tail(where(x < 0, -x, x))
    return where(x < 0, 2 * ops.exp(x * x) - tail, tail)


def _erfc(x: Array) -> Array:
    tail = _scaled_tail(abs(x)) * ops.exp(-x * x)
    return where(x < 0, 2 - tail, tail)


# They are used once derivatives have been taken, and need give only the value.
VECTORISED = {ops.log: _log, ops.log1p: _log1p, lgamma_p: _lgamma, ops.erfc: _erfc}
_ARITHMETIC = Rules("float64 functions as arithmetic")


@_ARITHMETIC.rule(*VECTORISED)
def write_out(node: Node) -> Any:
    return VECTORISED[node.primitive] if node.out.dtype == dtypes.float64 else None


@PARTITIONING.rule(Special)
def evaluate_own_block(node: Node) -> Any:
    return per_device(node, range(node.out.ndim))


@FASTER_FORMS.rule(Special)
def evaluate_in_one_loop(node: Node) -> Any:
    """XLA keeps a `map` whole. Otherwise it stores every quotient that is used twice in an array."""
    out = node.out
    if out.kind != "f" or not reaches(out.size, _WORTH_VECTORISING) or node.scope.is_partitioned:
        return None
    if (formula := node.primitive.formula(len(node.operands), **node.params)) is None:
        return None

    def mapped(*operands: Array) -> Array:
        region, _ = Run([_ARITHMETIC, EXPANSION, LEGALIZATION], node.target).rewrite(formula, Scope(False), Splits())
        wide = [ops.broadcast_to(ops.convert(x, dtypes.float64), out.shape) for x in operands]
        (result,) = ops.stablehlo(
            "map", wide, [out.update(dtype=dtypes.float64)], region, dimensions=tuple(range(out.ndim))
        )
        return ops.convert(result, out.dtype)

    return mapped
