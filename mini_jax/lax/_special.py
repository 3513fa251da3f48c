"""The error, gamma and zeta functions."""

import importlib
import math

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import FLOAT
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.families import binary, unary
from mini_jax._ops.special import each_element

__all__ = [
    "digamma", "digamma_p", "erf", "erf_inv", "erf_inv_p", "erf_p", "erfc", "erfc_p", "lgamma", "lgamma_p",
    "polygamma", "polygamma_p",
]  # fmt: skip


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


erf_p, erfc_p, erf_inv_p = ops.erf, ops.erfc, ops.erf_inv
lgamma_p = unary("lgamma", FLOAT, hlo="chlo.lgamma", host=each_element(_lgamma), slope=lambda x, y: digamma(x))
digamma_p = unary(
    "digamma",
    FLOAT,
    hlo="chlo.digamma",
    host=lambda x: importlib.import_module("scipy.special").psi(x),
    slope=lambda x, y: polygamma(1, x),
)
polygamma_p = binary("polygamma", FLOAT, hlo="chlo.polygamma", slopes=[None, lambda m, x, y: polygamma(ops.add(m, 1), x)])


def erf(x: ArrayLike) -> Array:
    """Returns the error function."""
    return erf_p(x)


def erfc(x: ArrayLike) -> Array:
    """Returns `1 - erf(x)`, accurately for large `x` too."""
    return erfc_p(x)


def erf_inv(x: ArrayLike) -> Array:
    """Returns the inverse of `erf`."""
    return erf_inv_p(x)


def lgamma(x: ArrayLike) -> Array:
    """Returns `log|Γ(x)|`."""
    return lgamma_p(x)


def digamma(x: ArrayLike) -> Array:
    """Returns the derivative of `lgamma`."""
    return digamma_p(x)


def polygamma(m: ArrayLike, x: ArrayLike) -> Array:
    """Returns the `m`-th derivative of `digamma`. `m` holds whole numbers, in the dtype of `x`."""
    return polygamma_p(m, x)
