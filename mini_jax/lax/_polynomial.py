"""Horner's rule, and its step."""

import functools
from collections.abc import Sequence

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import broadcast_shapes, canonicalize_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax.lax._elementwise import _operands, add, mul
from mini_jax.lax._loops import scan

__all__ = ["fmuladd", "polynomial"]


def fmuladd(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Array:
    """Returns `a * b + c`, with or without rounding the product, whichever is faster. `fma` never rounds it."""
    return add(mul(a, b), c)


def polynomial(x: ArrayLike, coeffs: Sequence[ArrayLike], *, unroll: int | None = None) -> Array:
    """Returns `coeffs[0] + coeffs[1] * x + coeffs[2] * x**2 + ...`.

    More terms than `unroll` are added up by a loop, that many at a time. By default all are written out.
    """
    x = as_array(x, "polynomial")
    if len(coeffs) == 0:
        return ops.full_like(x, 0)
    terms = [_operands("polynomial", x, each)[1] for each in coeffs]
    shape = broadcast_shapes([x.shape, *[term.shape for term in terms]], "polynomial")
    start = ops.broadcast_to(add(ops.full_like(x, 0), terms.pop()), shape)
    if unroll is None or len(terms) < (unroll := canonicalize_dim(unroll, "polynomial: unroll")) or not terms:
        return functools.reduce(lambda total, term: fmuladd(total, x, term), reversed(terms), start)
    common = broadcast_shapes([term.shape for term in terms], "polynomial")
    stacked = ops.stack([ops.broadcast_to(term, common) for term in terms])
    return scan(lambda total, term: (fmuladd(total, x, term), None), start, stacked, reverse=True, unroll=unroll)[0]
