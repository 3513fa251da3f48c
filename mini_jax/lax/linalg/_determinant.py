"""Determinants, whose values and derivatives hold for singular matrices too."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, is_static, reaches
from mini_jax.lax._length import length, yardstick
from mini_jax.lax.linalg import _unrolled
from mini_jax.lax.linalg._family import MatrixOp
from mini_jax.lax.linalg._kernels import Result, like
from mini_jax.lax.linalg._lu import lu, lu_solve, solve, unmoved
from mini_jax.lax.linalg._matrices import (
    adjoint,
    all_finite,
    as_row,
    cast,
    diagonal,
    epsilon,
    from_diagonal,
    identity,
    matrix_axes,
    offsets,
    per_matrix,
    product,
    transposed,
)
from mini_jax.lax.linalg._svd import svd

_LARGEST_CLOSED_FORM = 3
_MANY_ELEMENTS = 2**15


def factors_of_determinant(packed: Array, pivots: Array) -> Array:
    """Returns the numbers whose product is the determinant, given an LU factorisation."""
    return ops.select(pivots == unmoved(pivots.aval), diagonal(packed), -diagonal(packed))


def sign_and_log(factors: Array) -> tuple[Array, Array]:
    """Returns the sign of a product along the last axis, and the logarithm of its magnitude."""
    last = [factors.ndim - 1]
    return ops.reduce_prod(ops.sign(factors), last), ops.reduce_sum(ops.log(ops.abs(factors)), last)


def _in_range(x: Array) -> Array:
    return (x != 0) & ops.is_finite(ops.abs(x))


def _safe_product(factors: Array) -> Array:
    """Multiplies along the last axis, through logarithms if a partial product leaves the range of the dtype."""
    direct, (sign, log) = ops.reduce_prod(factors, [factors.ndim - 1]), sign_and_log(factors)
    return ops.select(_in_range(direct), direct, sign * cast(ops.exp(log), sign))


def _power_of_two_near(x: Array) -> Array:
    size = yardstick(ops.abs(x))
    info, bits = dtypes.finfo(size.dtype), dtypes.integer(dtypes.bits(size.dtype), True)
    return cast(ops.bitcast(ops.and_(ops.bitcast(size, bits), -(1 << info.nmant)), size.dtype), x)


def _closed_form(a: Array) -> Array:
    """One step of pivoted elimination without division: stable, unlike cofactors, and exact for small integers."""
    rows = _unrolled.elements(a)
    if len(rows) == 1:
        return rows[0][0]
    if len(rows) == 2:
        (p, q), (r, s) = rows
        direct, unit = p * s - q * r, _power_of_two_near(p)
        return ops.select(ops.is_finite(ops.abs(direct)), direct, (p / unit * s - r / unit * q) * unit)
    choice = _unrolled.raise_pivot(rows, 0)
    unit = _power_of_two_near(rows[0][0])
    pivot = rows[0][0] / unit
    (p, q), (r, s) = ([pivot * row[j] - row[0] / unit * rows[0][j] for j in (1, 2)] for row in rows[1:])
    # If a product of three factors is in range, so is the product of the first with one of the others.
    minor, other = p * unit * s - q * unit * r, (p * s - q * r) * unit
    minor = ops.select(_in_range(minor) | ~_in_range(other), minor, other)
    result = minor / ops.select(pivot == 0, 1, pivot)
    return ops.select(choice == 0, result, -result)


def _cofactors(a: Array) -> Array:
    x, n = _unrolled.elements(a), a.shape[-1]
    if n < 3:
        return identity(a) if n == 1 else _unrolled.assemble([[x[1][1], -x[1][0]], [-x[0][1], x[0][0]]])
    minors = [
        [x[i - 2][j - 2] * x[i - 1][j - 1] - x[i - 2][j - 1] * x[i - 1][j - 2] for j in range(3)] for i in range(3)
    ]
    return _unrolled.assemble(minors)


def _products_of_others(s: Array) -> Array:
    """Returns, at each position along the last axis, the product of all the other elements."""
    axis = s.ndim - 1
    shifted = [ops.pad(s, 1, [(0, 0, 0)] * axis + [(step, -step, 0)]) for step in (1, -1)]
    return lax.cumprod(shifted[0], axis) * lax.cumprod(shifted[1], axis, reverse=True)


def _rotated(a: Array) -> tuple[Array, Array, Array, Array]:
    """Returns the SVD, and the determinant of its two unitary factors together."""
    u, s, vh = svd(a)
    return u, s, vh, per_matrix(determinant(product(u, vh)))


def _trace_of_product(x: Array, y: Array) -> Array:
    return ops.reduce_sum(transposed(x) * y, matrix_axes(x))


class _Adjugate(MatrixOp):
    """`det(a) * inv(a)`, which is a polynomial in `a` and so exists for singular matrices too."""

    square = True

    def results(self, a: ShapedArray) -> list[Result]:
        return [like(a)]

    def portable(self, a: Array) -> Array:
        packed, pivots, order = lu(a)
        scale = per_matrix(_safe_product(factors_of_determinant(packed, pivots)))
        quick = scale * lu_solve(packed, order, identity(a))
        sound = per_matrix(all_finite(quick)) & (scale != 0)

        def by_svd() -> Array:
            u, s, vh, sign = _rotated(a)
            return ops.select(
                sound, quick, product(adjoint(vh) * as_row(cast(_products_of_others(s), a)), adjoint(u)) * sign
            )

        return lax.cond(ops.reduce_and(sound, range(a.ndim)), lambda: quick, by_svd)

    def tangents(self, adjugate: Array, primals: Sequence[Array], tangents: Sequence[Any]) -> Array:
        (a,), (da,) = primals, tangents
        n, scale = a.shape[-1], determinant(a)
        # The formula with the inverse cancels near singular matrices, and that with the SVD has no derivative at
        # equal singular values. Where one is not used it gets a harmless matrix.
        condition = length(a, matrix_axes(a)) * length(adjugate, matrix_axes(a)) / ops.abs(scale)
        regular = per_matrix(condition < n * epsilon(a) ** -0.25)
        inverse = solve(ops.select(regular, a, identity(a)), identity(a))
        by_inverse = per_matrix(_trace_of_product(inverse, da)) * adjugate - product(inverse, da, adjugate)

        spread = from_diagonal(ops.iota(a.dtype, (n,)) / n + 0.5)
        u, s, vh, sign = _rotated(ops.select(regular, spread, a))
        same = offsets(n, n) == 0
        without_two = cast(ops.select(same, 0, _products_of_others(ops.select(same, 1, as_row(s)))), a)
        coupling = product(adjoint(u), da, adjoint(vh))
        inner = from_diagonal(ops.reduce_sum(without_two * as_row(diagonal(coupling)), [a.ndim - 1]))
        by_svd = product(adjoint(vh), inner - without_two * coupling, adjoint(u)) * sign
        return ops.select(regular, by_inverse, by_svd)


class _Determinant(MatrixOp):
    square = True

    def results(self, a: ShapedArray) -> list[Result]:
        return [((), a.dtype)]

    def expand(self, a: Array) -> Array:
        if not a.size:
            return ops.full(a.shape[:-2], 1, a.dtype)
        if is_static(a.shape[-1]) and a.shape[-1] <= _LARGEST_CLOSED_FORM:
            return _closed_form(a)
        return _safe_product(factors_of_determinant(*lu(a)[:2]))

    def portable(self, a: Array) -> Array:
        return self.expand(a)

    def expansion(self, avals: Sequence[ShapedArray]) -> Callable | None:
        """Leaves many 3 x 3 matrices of float32 until the platform is known."""
        (a,) = avals
        is_many = a.dtype == dtypes.float32 and a.shape[-1] == 3 and reaches(a.size, _MANY_ELEMENTS)
        return None if is_many else self.expand

    def cpu(self, a: Array) -> Array:
        """In float64 the products of two are exact and all are in range, so cofactors need no pivot and no scale."""
        top, p, q = _unrolled.elements(ops.convert(a, dtypes.float64))
        first, second, third = (top[j] * (p[j - 2] * q[j - 1] - p[j - 1] * q[j - 2]) for j in range(3))
        return ops.convert(first + second + third, a.dtype)

    def tangents(self, out: Array, primals: Sequence[Array], tangents: Sequence[Any]) -> Array:
        (a,), (da,) = primals, tangents
        small = is_static(a.shape[-1]) and a.shape[-1] <= _LARGEST_CLOSED_FORM
        return _trace_of_product(transposed(_cofactors(a)) if small else adjugate_p.bind(a), da)


adjugate_p, determinant_p = _Adjugate("adjugate"), _Determinant("determinant")


def determinant(a: Array) -> Array:
    return determinant_p.bind(a)
