"""Elementwise arithmetic."""

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.dtypes import INEXACT, NUMBER
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote
from mini_jax._staged.fused import fused

__all__ = ["add", "hypot", "multiply", "negative", "subtract", "true_divide"]


def add(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns `x + y`, which for booleans is `x | y`."""
    x, y = promote("add", x, y)
    return ops.or_(x, y) if x.aval.kind == "b" else ops.add(x, y)


def multiply(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns `x * y`, which for booleans is `x & y`."""
    x, y = promote("multiply", x, y)
    return ops.and_(x, y) if x.aval.kind == "b" else ops.mul(x, y)


def subtract(x: ArrayLike, y: ArrayLike, /) -> Array:
    """Returns `x - y`."""
    return ops.sub(*promote("subtract", x, y))


def negative(x: ArrayLike, /) -> Array:
    """Returns `-x`."""
    return ops.neg(*promote("negative", x, at_least=NUMBER))


def true_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `x1 / x2`, in floating point."""
    return ops.div(*promote("true_divide", x1, x2, at_least=INEXACT))


@fused()
def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Returns `sqrt(x1² + x2²)`, without overflow in the squares."""
    x, y = map(ops.abs, promote("hypot", x1, x2, at_least=INEXACT))
    large, small = ops.max(x, y), ops.min(x, y)
    ratio = ops.div(small, ops.select(ops.eq(large, 0), 1, large))
    length = ops.mul(large, ops.sqrt(ops.add(1, ops.square(ratio))))
    return ops.select(ops.or_(ops.eq(x, float("inf")), ops.eq(y, float("inf"))), float("inf"), length)
