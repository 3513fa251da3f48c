"""The logarithm of the gamma function, the error function's tails, and whole special functions in one loop."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import float32, float64
from mini_jax._core.types import reaches
from mini_jax._passes.cpu.tables import FASTER_FORMS
from mini_jax._passes.driver import Node
from mini_jax._passes.partitioning import PARTITIONING, per_device
from mini_jax.lax._special import is_pole, lgamma_p
from mini_jax.lax._special_primitive import Special
from mini_jax.lax._special_series import polynomial, sin_pi, where
from mini_jax.lax._vectorised.loops import formula, in_one_loop

LEAST_SPECIAL_SIZE = 4096  # For fewer elements, the longer compilation is not repaid.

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
# For float32: exp(x²) erfc(x) / t, in t = 3 / (x + 3).
_SHORT_SCALED_ERFC = [0.188063170893, 0.188068574435, 0.177416490398, 0.159519722583, 0.107444575432, 0.169848845016,
                      -0.122841684177, 0.268528426609, -0.166420640984, 0.0303723941847]  # fmt: skip
# For float32: log Γ(1 + t) / (t (t - 1)) as a quotient, for t from -1/2 to 4.
_SHORT_LGAMMA = ([0.57721592221, 0.750776113067, 0.248086930879, 0.0160651356905],
                 [1, 1.72557114003, 0.893701734917, 0.142380452537, 0.00420052389475])  # fmt: skip


@formula(lgamma_p, float64)
def _lgamma(x: Array) -> Array:
    reflect = x < 0.5
    z = where(reflect, -x, x - 1)
    total = sum((c / (z + k) for k, c in enumerate(_LANCZOS[1:], 1)), _LANCZOS[0]) * math.sqrt(math.tau)
    total *= where(reflect, abs(sin_pi(x)) / math.pi, 1)
    value = (z + 0.5) * (ops.log(z + 7.5) - 1) + (ops.log(total) - 7)
    return where(abs(x) == math.inf, math.inf, where((x == 1) | (x == 2), 0, where(reflect, -value, value)))


@formula(lgamma_p, float32)
def _short_lgamma(x: Array) -> Array:
    size = abs(x)
    is_small, is_large, inverse = size < 0.5, size > 5, 1 / size
    t = where(is_small, size, size - 1)
    near = t * (t - 1) * polynomial(t, _SHORT_LGAMMA[0]) / polynomial(t, _SHORT_LGAMMA[1])
    stirling = (math.log(math.tau) - 1) / 2 + inverse * polynomial(inverse * inverse, [1 / 12, -1 / 360])
    log = ops.log(size)
    value = where(
        is_large, (size - 0.5) * (log - 1) + stirling, where(is_small, near - log, where(t * (t - 1) == 0, 0, near))
    )
    reflected = -where(is_small, near, value + log) - ops.log(abs(sin_pi(x)) / math.pi)
    return where((size == math.inf) | is_pole(x), math.inf, where(x < 0, reflected, value))


def scaled_tail(x: Array) -> Array:
    """exp(x²) erfc(x), for x ≥ 0."""
    if x.dtype == float32:
        t = 3 / (x + 3)
        return t * polynomial(t, _SHORT_SCALED_ERFC)
    u = x / (x + 4)
    return where(x == math.inf, 0, (0.5 + 0.5 * u * polynomial(2 * u - 1, _SCALED_ERFC)) / (0.5 + x))


def scaled_erfc(x: Array) -> Array:
    """exp(x²) erfc(x)."""
    tail = scaled_tail(where(x < 0, -x, x))
    return where(x < 0, 2 * ops.exp(x * x) - tail, tail)


@formula(ops.erfc, float64)
def _erfc(x: Array) -> Array:
    tail = scaled_tail(abs(x)) * ops.exp(-x * x)
    return where(x < 0, 2 - tail, tail)


@PARTITIONING.rule(Special)
def evaluate_own_block(node: Node) -> Any:
    return per_device(node, range(node.out.ndim))


@FASTER_FORMS.rule(Special)
def evaluate_in_one_loop(node: Node) -> Any:
    out = node.out
    if out.kind != "f" or not reaches(out.size, LEAST_SPECIAL_SIZE) or node.scope.is_partitioned:
        return None
    dtype = ops.accumulator(out.dtype) if node.params.get("wrt", ()) in node.primitive.in_float32 else float64
    body = node.primitive.formula(len(node.operands), dtype, **node.params)
    return body and (lambda *operands: in_one_loop(body, operands, out))
