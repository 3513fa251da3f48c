"""Weighted sums along an axis, in which a weight of zero leaves its element out even if that is NaN or infinite."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax import numpy as jnp
from mini_jax._core import dtypes
from mini_jax._core.array import Array, to_array
from mini_jax._core.primitive import Target
from mini_jax._core.propagation import Correspondence, Types, surviving
from mini_jax._core.types import ShapedArray, without
from mini_jax._core.zeros import is_linear
from mini_jax._ops.contraction import Bilinear
from mini_jax._ops.families import Dims, all_to_front
from mini_jax._passes.padding import interpreter as padding

_WIDEST_BAND = 32  # Each term is written out, so more would be slow to compile.


def _product(x: Array, weights: Array, axis: int, precision: Any) -> Array:
    stack = tuple(range(weights.ndim - 2))
    return ops.dot_general(x, weights, (((axis,), (len(stack),)), (stack, stack)), precision, x.dtype)


def _guarded_product(x: Array, weights: Array, axis: int, precision: Any) -> Array:
    """Returns the matrix product; or, if that is spoiled, the sums that a walk down the band of weights gives."""
    product = _product(x, weights, axis, precision)
    if not (x.size and weights.size):
        return product
    stack, size = weights.ndim - 2, x.shape[axis]
    rows, counts = ops.iota(dtypes.int32, weights.shape, stack), weights != 0
    first, last = jnp.where(counts, rows, size).min(stack), jnp.where(counts, rows, -1).max(stack)
    between = range(stack, x.ndim - 1)

    def add_term(step: Array, total: Array) -> Array:
        row = ops.min(first + step, size - 1)
        weight = ops.squeeze(ops.take_along(weights, ops.expand_dims(row, [stack]), stack), [stack])
        weight = ops.expand_dims(ops.select(first + step <= last, weight, 0), between)
        term = jnp.take_along_axis(x, ops.moveaxis(ops.expand_dims(row, between), -1, axis), axis, mode="clip")
        return ops.select(step > 0, total, 0) + ops.select(weight != 0, ops.moveaxis(term, axis, -1) * weight, 0)

    # An element that is not finite spoils every sum along its axis, so it is enough to look at the first of each.
    is_clean = jnp.isfinite(product[..., 0]).all()
    # A loop of no steps leaves the product where it is, and a branch would copy it.
    return lax.fori_loop(0, ops.select(is_clean, 0, jnp.max(last - first, initial=0) + 1), add_term, product)


def _banded_sum(x: Array, weights: Array, axis: int, band: Fraction) -> Array:
    """Adds up the few terms that each column of a matrix has. It is one kernel, with no test for the host to await."""
    (old, new), terms = weights.shape, []
    width = min(math.ceil(band), old)
    centres = [Fraction((2 * column + 1) * old, 2 * new) for column in range(new)]
    first = np.clip([math.floor(centre - (band - 1) / 2) for centre in centres], 0, old - width).astype(np.int32)
    for step in range(width):
        rows = to_array(first) + step
        weight = ops.expand_dims(ops.take_along(weights, rows[None], 0)[0], range(1, x.ndim - axis))
        terms.append(ops.select(weight != 0, jnp.take(x, rows, axis, mode="clip") * weight, 0))
    return ops.moveaxis(functools.reduce(ops.add, terms), axis, -1)


class _Weigh(Bilinear):
    """The weights are a matrix, or a stack of them whose leading axes are those of the array too.

    `band`, if it is known, is the width in rows of a strip along the matrix's diagonal, from corner to corner, outside
    which every weight is zero.
    """

    def infer(self, x: ShapedArray, weights: ShapedArray, *, axis: int, **params: Any) -> ShapedArray:
        self.require(dtypes.INEXACT, x, weights)
        return ShapedArray((*without(x.shape, [axis]), weights.shape[-1]), x.dtype)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        if position == 0:
            return surviving(out.ndim, [params["axis"]])
        return [*range(avals[1].ndim - 2), None, out.ndim - 1]

    def legalizer(
        self, target: Target, out: ShapedArray, *avals: ShapedArray, axis: int, precision: Any, band: Any
    ) -> Callable:
        is_gpu, matrix = target.platform not in ("cpu", "tpu"), avals[1]
        if is_gpu and band and matrix.ndim == 2 and min(band, len(matrix)) <= _WIDEST_BAND:
            return lambda out, x, weights, **params: _banded_sum(x, weights, axis, band)
        return lambda out, x, weights, **params: _guarded_product(x, weights, axis, precision)

    def host(self, x: np.ndarray, weights: np.ndarray, *, axis: int, **params: Any) -> np.ndarray:
        rows = np.moveaxis(x, axis, -1)[..., None, :]
        weights = np.expand_dims(weights, tuple(range(weights.ndim - 2, x.ndim - 1)))
        if np.isfinite(x).all():
            return (rows @ weights)[..., 0, :]
        return np.where(weights != 0, rows.swapaxes(-1, -2) * weights, 0).sum(-2)

    def transpose(self, cotangent: Any, x: Any, weights: Any, *, axis: int, precision: Any, band: Any) -> list[Any]:
        stack, last = tuple(range(weights.aval.ndim - 2)), cotangent.ndim - 1
        if is_linear(x):
            band = band and band * Fraction(weights.shape[-1], weights.shape[-2])
            return [ops.moveaxis(weigh(cotangent, weights.mT, last, precision, band), last, axis), None]
        others = tuple(range(len(stack), last))
        numbers = (others, others), (stack, stack)
        return [None, ops.dot_general(ops.moveaxis(x, axis, last), cotangent, numbers, precision, x.dtype)]

    def batch(self, args: Sequence[Any], dims: Dims, *, axis: int, **params: Any) -> tuple[Any, int]:
        if dims[1] is not None:
            return self.bind(*all_to_front(args, dims), axis=axis + 1, **params), 0
        stack = args[1].ndim - 2
        return weigh(ops.moveaxis(args[0], dims[0], stack), args[1], axis + 1, **params), stack


_weigh_p = _Weigh("weighted_sums")
padding.rule(_Weigh)(padding.by_legalizing)


def weigh(x: Array, weights: Array, axis: int, precision: Any = None, band: Fraction | None = None) -> Array:
    """Returns the product of one axis of `x` with a matrix of its dtype. The new axis comes last."""
    return _weigh_p.bind(x, weights, axis=axis, precision=precision, band=band)
