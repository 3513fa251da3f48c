"""The room that a symbolic size needs, and moving arrays into and out of such room."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base.context import state
from mini_jax._core.array import Array, ArrayImpl, _holding
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import Shape, ShapedArray, depends_on_data, max_dim, min_dim
from mini_jax._ops.sizes.dimensions import ARITHMETIC, Dimension, SymbolicScope
from mini_jax._ops.sizes.polynomials import Factor, Interval, Polynomial, product_of

# For each variable that is padded, its greatest value; or None for one that depends on the data, and carries its own.
Limits = Mapping[str, int | None]


def _at_corners(operation: Callable, x: Interval, y: Interval) -> Interval:
    corners = [operation(a, b) for a in x for b in y]
    return functools.reduce(min_dim, corners), functools.reduce(max_dim, corners)


def _factor_ends(factor: Factor, scope: SymbolicScope, limits: Limits | None) -> Interval:
    if factor.is_variable and not (factor.depends_on_data if limits is None else factor.name in limits):
        return (scope._size(product_of(factor)),) * 2
    if not factor.operands:
        return 1, limits[factor.name]  # type: ignore[index]
    a, b = [_ends(operand, scope, limits) for operand in factor.operands]
    if factor.is_variable:
        return a[0], b[1]
    if factor.name == "mod":
        return min_dim(b[0] + 1, 0), max_dim(b[1] - 1, 0)
    if factor.name != "floordiv":
        return ARITHMETIC[factor.name](a[0], b[0]), ARITHMETIC[factor.name](a[1], b[1])
    if scope._bounds(factor.operands[1])[0] >= 0:
        return _at_corners(ARITHMETIC["floordiv"], a, (max_dim(b[0], 1), max_dim(b[1], 1)))
    return _at_corners(ARITHMETIC["mul"], a, (-1, 1))


def _ends(p: Polynomial, scope: SymbolicScope, limits: Limits | None) -> Interval:
    low = high = 0
    for monomial, coefficient in p:
        term = coefficient, coefficient
        for factor in monomial:
            term = _at_corners(ARITHMETIC["mul"], term, _factor_ends(factor, scope, limits))
        low, high = low + term[0], high + term[1]
    return low, high


def extremes(size: Dimension, limits: Limits | None) -> Interval:
    """Returns two sizes between which `size` lies, without these variables; or without all that depend on the data."""
    return _ends(size.terms, size.scope, limits)


def fixed_bound(size: Any) -> Any:
    """Returns a size that is at least as large, and does not depend on the data."""
    if depends_on_data(size):
        return extremes(size, None)[1]
    return size


class _Widen(Primitive):
    """Puts an array at the front of zeros of a shape that is its room. It lasts only until it has been padded."""

    def infer(self, x: ShapedArray, *, shape: Shape) -> ShapedArray:
        return x.update(shape)


widen_p = _Widen("widen")


def resized(x: Any, shape: Shape) -> Array:
    """Returns `x` cut to a shape, or extended to it with zeros. On the CPU, nothing is compiled for that."""
    old = x.aval.shape
    if old == shape:
        return x
    if type(x) is not ArrayImpl or not x._placement.on_host or state.trace is not state.eager:
        padding = [(0, new - size, 0) for new, size in zip(shape, old)]
        return ops.pad(x, ops.zeros(x.aval.update(())), padding)
    stored, aval = x._stored(), ShapedArray(shape, x.aval.dtype, x.aval.weak_type)
    value, common = np.zeros(aval.storage.shape, stored.dtype), tuple(map(slice, map(min, old, shape)))
    value[common] = stored[common]
    return _holding(aval, value, x._placement)
