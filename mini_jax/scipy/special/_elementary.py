"""Logarithms and exponentials in the combinations that statistics needs."""

import math
from typing import Any

from mini_jax import _ops as ops
from mini_jax import nn
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.families import unary
from mini_jax._staged.fused import fused
from mini_jax.lax._special_logs import deviance, log_ratio, xlog1py_p, xlogy_p
from mini_jax.lax._special_primitive import Kernel, Special
from mini_jax.lax._special_series import nested, where
from mini_jax.scipy.special._arguments import inexact, real

__all__ = [
    "boxcox", "boxcox1p", "cosm1", "entr", "expit", "kl_div", "log_softmax", "logit", "rel_entr", "softmax", "xlog1py",
    "xlogy",
]  # fmt: skip


def xlogy(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `x * log(y)`, which is zero where `x` is zero, unless `y` is NaN."""
    return xlogy_p(*inexact("xlogy", x, y))


def xlog1py(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `x * log1p(y)`, which is zero where `x` is zero, unless `y` is NaN."""
    return xlog1py_p(*inexact("xlog1py", x, y))


@fused()
def expit(x: ArrayLike) -> Array:
    """Returns the logistic function, `1 / (1 + exp(-x))`."""
    (x,) = inexact("expit", x)
    if x.aval.kind == "c":
        return ops.logistic(x)
    lesser = ops.logistic(where(x > 0, -x, x))  # The slope is taken on the side where it does not round to zero.
    return where(x > 0, 1 - lesser, lesser)


def _logit(x: Array) -> Array:
    odds = x / (1 - x)
    # Where the odds are near 1, what rounding took from them is most of their logarithm's error.
    lost = ((2 * x - 1) / (1 - x) - (odds - 1)) / odds
    return ops.log(odds) + where(abs(x - 0.5) < 0.25, lost, 0)


_logit_p = unary("logit", INEXACT, expand=_logit, slope=lambda x, y: 1 / (x * (1 - x)))


def logit(x: ArrayLike) -> Array:
    """Returns `log(x / (1 - x))`, the inverse of `expit`."""
    return _logit_p(*inexact("logit", x))


@fused()
def entr(x: ArrayLike) -> Array:
    """Returns `-x * log(x)`, which is zero at zero and -inf below it."""
    (x,) = real("entr", x)
    return where(x < 0, -math.inf, -xlogy_p(x, x))


def _divergence(p: Array, q: Array, inside: Array, at_zero: Array) -> Array:
    return where((p == 0) & (q >= 0), at_zero, where((p < 0) | (q <= 0), math.inf, inside))


def _rel_entr(p: Array, q: Array) -> Array:
    inside = p * where(abs(p - q) < q / 2, ops.log1p((p - q) / q), log_ratio(p, q))
    return _divergence(p, q, inside, xlogy_p(p, p))


def _kl_div(p: Array, q: Array) -> Array:
    return _divergence(p, q, deviance(p, q, q - p), xlogy_p(p, p) + q)


_rel_entr_p = Special(
    "rel_entr", _rel_entr, slopes={1: lambda p, q: -p / where((p == 0) & (q == 0), 1, q)}, in_float32={(): _rel_entr}
)
_kl_div_p = Special(
    "kl_div", _kl_div, slopes={1: lambda p, q: where((p == 0) & (q == 0), 1, (q - p) / q)}, in_float32={(): _kl_div}
)


def rel_entr(p: ArrayLike, q: ArrayLike) -> Array:
    """Returns `p * log(p / q)`, which is zero where `p` is, and inf for negative arguments."""
    return _rel_entr_p(*real("rel_entr", p, q))


def kl_div(p: ArrayLike, q: ArrayLike) -> Array:
    """Returns `rel_entr(p, q) - p + q`."""
    return _kl_div_p(*real("kl_div", p, q))


def _box_cox(name: str, log: Kernel, offset: int) -> Special:
    def kernel(x: Array, power: Array) -> Array:
        exponent = xlogy_p(power, x) if offset == 0 else xlog1py_p(power, x)
        near = log(x) * nested(exponent, [1 / k for k in range(2, 14)])
        return where(abs(exponent) < 0.2, near, where(exponent == -math.inf, -1, ops.expm1(exponent)) / power)

    return Special(name, kernel, slopes={0: lambda x, power: ops.pow(x + offset, power - 1)})


_boxcox_p, _boxcox1p_p = _box_cox("boxcox", ops.log, 0), _box_cox("boxcox1p", ops.log1p, 1)


def boxcox(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """Returns `(x ** lmbda - 1) / lmbda`, which passes smoothly through `log(x)` at `lmbda` = 0."""
    return _boxcox_p(*real("boxcox", x, lmbda))


def boxcox1p(x: ArrayLike, lmbda: ArrayLike) -> Array:
    """Returns `boxcox(1 + x, lmbda)`, accurately for small `x` too."""
    return _boxcox1p_p(*real("boxcox1p", x, lmbda))


def softmax(x: ArrayLike, /, *, axis: Any = None) -> Array:
    """Returns `exp(x)`, scaled to sum to one over `axis`, which by default is all of them."""
    return nn.softmax(x, axis=axis)


def log_softmax(x: ArrayLike, /, *, axis: Any = None) -> Array:
    """Returns the logarithm of `softmax`."""
    return nn.log_softmax(x, axis=axis)


_cosm1_p = Special("cosm1", lambda x: -2 * ops.sin(x / 2) ** 2, slopes={0: lambda x: -ops.sin(x)})


def cosm1(x: ArrayLike) -> Array:
    """Returns `cos(x) - 1`, accurately where that is small too."""
    return _cosm1_p(*real("cosm1", x))
