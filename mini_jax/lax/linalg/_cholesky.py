"""The Cholesky factorisation and its updates."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, reaches
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._staged.fused import fused
from mini_jax.lax._length import length
from mini_jax.lax.linalg import _unrolled
from mini_jax.lax.linalg._family import MatrixOp
from mini_jax.lax.linalg._kernels import STATUS, Result, like, native, triangle
from mini_jax.lax.linalg._matrices import (
    adjoint,
    check_matrix,
    diagonal,
    for_each,
    hermitian_part,
    identity,
    mirrored,
    nan_unless,
    offsets,
    on_diagonal,
    over_batch,
    product,
    real,
    transposed,
    tril,
    triu,
)
from mini_jax.lax.linalg._triangular import triangular_solve

__all__ = ["cholesky", "cholesky_p", "cholesky_update", "cholesky_update_p", "symmetric_product"]


# From these sizes the CPU works on a matrix in halves, which skips the zeros of its factor. Quarters take longer to
# compile, which pays only from four times the size.
_HALVED_FOR_INVERSE, _HALVED_FOR_TANGENT = 400, 700


def _blocks(x: Array) -> tuple[Array, Array, Array]:
    """Returns the top left, bottom left and bottom right quarters."""
    half = x.shape[-1] // 2
    return x[..., :half, :half], x[..., half:, :half], x[..., half:, half:]


def _joined(first: Array, above: Array, below: Array, last: Array) -> Array:
    rows = [ops.concatenate(pair, first.ndim - 1) for pair in ((first, above), (below, last))]
    return ops.concatenate(rows, first.ndim - 2)


def _by_blocks_on_cpu(fun: Callable[..., Array], smallest: int, factor: Array, *others: Array) -> Array:
    halvings = reaches(factor.shape[-1], smallest) + reaches(factor.shape[-1], 4 * smallest)
    if not halvings:
        return fun(0, factor, *others)
    return lax.platform_dependent(
        factor, *others, cpu=functools.partial(fun, halvings), default=functools.partial(fun, 0)
    )


def _factor_tangent(halvings: int, factor: Array, change: Array) -> Array:
    """Returns the tangent of a factor, given the Hermitian tangent of its matrix."""
    from_right = functools.partial(triangular_solve, lower=True, transpose_a=True, conjugate_a=True)
    if not halvings:
        # L⁻¹ dA L⁻ᴴ is the sum of L⁻¹ dL, which is lower triangular, and its adjoint.
        both = triangular_solve(factor, from_right(factor, change), lower=True, left_side=True)
        return product(factor, ops.select(on_diagonal(both), both * 0.5, tril(both)))
    (first, below, last), (d_first, d_below, d_last) = _blocks(factor), _blocks(change)
    d_first = _factor_tangent(halvings - 1, first, d_first)
    d_below = from_right(first, d_below - product(below, adjoint(d_first)))
    coupling = product(d_below, adjoint(below))
    d_last = _factor_tangent(halvings - 1, last, d_last - coupling - adjoint(coupling))
    return _joined(d_first, ops.full_like(below, 0, transposed(below).shape), d_below, d_last)


def _inverse(halvings: int, factor: Array) -> Array:
    if not halvings:
        inverse = triangular_solve(factor, identity(factor), lower=True, left_side=True)
        return product(adjoint(inverse), inverse)
    first, below, last = _blocks(factor)
    slope, last = triangular_solve(first, below, lower=True), _inverse(halvings - 1, last)
    below = -product(last, slope)
    return _joined(_inverse(halvings - 1, first) - product(adjoint(slope), below), adjoint(below), below, last)


def inverse_from_factor(factor: Array) -> Array:
    """Returns the inverse of the matrix with this lower triangular Cholesky factor."""
    return _by_blocks_on_cpu(_inverse, _HALVED_FOR_INVERSE, factor)


class _Cholesky(MatrixOp):
    square = True

    def results(self, a: ShapedArray) -> list[Result]:
        return [(a.shape[-2:], a.dtype)]

    def cpu(self, a: Array) -> Array:
        if _unrolled.pays_off(a):
            return _unrolled.cholesky(a)
        # Our rows are LAPACK's columns, so its upper factor is our lower one. On a large matrix that saves a slow copy.
        as_is = reaches(a.shape[-1], 128)
        factor, status = native("lapack_?potrf_ffi", [a], [like(a), STATUS], by_rows=as_is, uplo=triangle(not as_is))
        return tril(nan_unless(status == 0, factor))

    def cuda(self, a: Array) -> Array:
        factor, status = native("cusolver_potrf_ffi", [a], [like(a), STATUS], lower=True)
        return tril(nan_unless(status == 0, factor))

    def portable(self, a: Array) -> Array:
        a = mirrored(a) if a.aval.kind == "c" else a  # XLA, unlike LAPACK, reads the diagonal's imaginary part.
        (factor,) = ops.stablehlo("cholesky", [a], [a.aval], lower=True)
        return tril(nan_unless(ops.reduce_and(real(diagonal(factor)) > 0, [a.ndim - 2]), factor))

    def tangents(self, factor: Array, primals: Sequence[Array], tangents: Sequence[Any]) -> Array:
        return _by_blocks_on_cpu(_factor_tangent, _HALVED_FOR_TANGENT, factor, mirrored(tangents[0]))


def _rotate_into(r: Array, w: Array) -> Array:
    """Zeroes `w` against the rows of `r`, one element at a time, by plane rotations."""

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        r, w = state
        row = r[k]
        radius = length(ops.stack([row[k], w[k]]), [0])
        divisor = ops.select(radius == 0, 1, radius)
        cos, sin = ops.select(radius == 0, 1, row[k] / divisor), w[k] / divisor
        return r.at[k].set(cos * row + sin * w), cos * w - sin * row

    return triu(for_each(w.size, step, (triu(r), ops.convert(w, r.dtype)))[0])


class _CholeskyUpdate(MatrixOp):
    ranks, square, kinds = (2, 1), True, dtypes.FLOAT

    def results(self, r: ShapedArray, w: ShapedArray) -> list[Result]:
        if w.shape[-1] != r.shape[-1]:
            raise ValueError(f"cholesky_update: the vector needs one element for each row of {r}, but is {w}.")
        return [(r.shape[-2:], r.dtype)]

    def cuda(self, r: Array, w: Array) -> Array:
        if r.ndim > 2:
            return self.portable(r, w)
        return native("cu_cholesky_update_ffi", [r, w], [like(r), like(w, 1)], in_place=[0, 1], by_rows=True)[0]

    def portable(self, r: Array, w: Array) -> Array:
        return over_batch(self.name, _rotate_into, [r, w], self.ranks)


cholesky_p, cholesky_update_p = _Cholesky("cholesky"), _CholeskyUpdate("cholesky_update")


@fused("symmetrize_input")
def cholesky(x: ArrayLike, *, symmetrize_input: bool = True) -> Array:
    """Returns the lower triangular `l` for which `l @ l.conj().mT == x`, or NaN if `x` is not positive definite.

    `x` is first averaged with its adjoint; without `symmetrize_input`, only its lower triangle is read.
    """
    x = as_array(x, "cholesky")
    cholesky_p.infer(x.aval)
    return cholesky_p.bind(hermitian_part(x) if symmetrize_input else x)


def cholesky_update(r_matrix: ArrayLike, w_vector: ArrayLike) -> Array:
    """Returns the upper triangular Cholesky factor of `r.T @ r + outer(w, w)`, in quadratic time."""
    return cholesky_update_p.bind(r_matrix, w_vector)


@fused("alpha", "beta", "symmetrize_output")
def symmetric_product(
    a_matrix: ArrayLike, c_matrix: ArrayLike, *, alpha: float = 1.0, beta: float = 0.0, symmetrize_output: bool = False
) -> Array:
    """Returns `alpha * a @ a.mT + beta * c`. With `symmetrize_output`, its lower triangle is copied to the upper."""
    a, c = as_arrays("symmetric_product", a_matrix, c_matrix)
    check_matrix("symmetric_product", a)
    if c.shape != (shape := (*a.shape[:-1], a.shape[-2])):
        raise ValueError(f"symmetric_product: for a of shape {a.shape}, c needs the shape {shape}, not {c.shape}.")
    result = ops.add(product(a, transposed(a)) * alpha, c * beta)
    return ops.select(offsets(*shape[-2:]) <= 0, result, transposed(result)) if symmetrize_output else result
