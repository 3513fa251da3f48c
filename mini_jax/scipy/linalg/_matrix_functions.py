"""Functions of matrices and Sylvester's equation, solved a column at a time in a Schur basis. They need the CPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.custom.custom_jvp import custom_jvp, self_contained
from mini_jax._staged.fused import fused
from mini_jax.lax._length import length, yardstick
from mini_jax.lax.linalg import _lu, triangular_solve
from mini_jax.lax.linalg._matrices import (
    adjoint,
    all_finite,
    cast,
    check_matrix,
    diagonal,
    epsilon,
    from_diagonal,
    identity,
    inexact_matrices,
    nan_unless,
    on_diagonal,
    over_batch,
    product,
    transposed,
    triu,
)
from mini_jax.lax.linalg._schur import by_columns, complex_schur, solve_shifted, times_column
from mini_jax.numpy import asarray, frexp, ldexp
from mini_jax.numpy.linalg import eig, matrix_norm
from mini_jax.scipy.linalg._exponential import expm

__all__ = ["funm", "logm", "solve_sylvester", "sqrtm"]


def _positions(t: Array) -> Array:
    return ops.iota(dtypes.int32, t.shape[:1])


def _noise(a: Array, z: Array) -> Array:
    """Returns the rounding error of each entry of `zᴴ a z`. A block of `a` disturbs only what it is mixed with."""
    errors = ops.abs(ops.stop_gradient(a)) * (4 * epsilon(a))
    mixed = cast(z != 0, errors)
    return ops.min(product(transposed(mixed), errors, mixed), length(errors, [0, 1]))


def _in_schur_bases(first: Any, second: Any, c: Array) -> Array:
    (r, u), (s, v) = first, second
    f, pivots, rows = product(adjoint(u), cast(c, u), v), diagonal(r), _positions(r) >= 0
    y = by_columns(f, lambda j, y: solve_shifted(r, pivots + s[j, j], f[:, j] - times_column(y, s, j), rows))
    return cast(product(u, y, adjoint(v)), c)


def _in_eigenbases(first: Any, second: Any, c: Array) -> Array:
    (r, u), (s, v) = first, second
    y = _lu.solve(u, product(cast(c, u), v)) / (r[:, None] + s[None])
    return cast(transposed(_lu.solve(transposed(v), transposed(product(u, y)))), c)


def _sylvester(a: Array, b: Array, c: Array, method: Callable, first: Any, second: Any) -> Array:
    """Solves `a x + x b = c`, given constant decompositions of `a` and `b`, which its derivatives reuse."""
    return lax.custom_linear_solve(
        lambda x: product(a, x) + product(x, b),
        c,
        lambda _, c: method(first, second, c),
        lambda _, c: transposed(method(second, first, transposed(c))),
    )


@fused("method", "tol")
def solve_sylvester(A: ArrayLike, B: ArrayLike, C: ArrayLike, *, method: str = "schur", tol: float = 1e-8) -> Array:
    """Returns the `X` for which `A @ X + X @ B == C`, or NaN if eigenvalues of `A` and `B` cancel to within `tol`.

    `method` "eigen" also runs on a GPU, but is inaccurate when eigenvectors are nearly parallel.
    """
    if method not in ("schur", "eigen"):
        raise ValueError(f"solve_sylvester: method is 'schur' or 'eigen', not {method!r}.")
    a, b, c = inexact_matrices("solve_sylvester", A, B, C, square=True)
    check_matrix("solve_sylvester", b, square=True)
    if c.shape[-2:] != (shape := (a.shape[-1], b.shape[-1])):
        raise ValueError(f"solve_sylvester: C needs the rows of A and the columns of B, {shape}, not {c.shape[-2:]}.")
    decompose, solve = (complex_schur, _in_schur_bases) if method == "schur" else (eig, _in_eigenbases)

    def one(a: Array, b: Array, c: Array) -> Array:
        first, second = decompose(ops.stop_gradient(a)), decompose(ops.stop_gradient(b))
        r, s = (diagonal(x) if x.ndim == 2 else x for x in (first[0], second[0]))
        solvable = ops.reduce_and(ops.abs(r[:, None] + s[None]) >= tol, [0, 1])
        return nan_unless(solvable, _sylvester(a, b, c, solve, first, second))

    return over_batch("solve_sylvester", one, [a, b, c], (2, 2, 2))


def _above_the_cut(values: Array) -> Array:
    """Gives a negative number the angle π, whatever the sign of its zero."""
    return ops.select(ops.imag(values) == 0, cast(ops.real(values), values), values)


def _triangular_root(t: Array, noise: Array) -> Array:
    values, positions = diagonal(t), _positions(t)
    # Rounding errors among vanishing eigenvalues would look like a nilpotent block, which has no root.
    faint = ops.abs(values) <= diagonal(noise)
    t = ops.select(faint[:, None] & faint[None] & (ops.abs(t) <= noise), 0, t)
    roots = ops.sqrt(_above_the_cut(values))

    def column(j: Array, u: Array) -> Array:
        sums = roots + roots[j]
        x = solve_shifted(u, ops.select(sums == 0, 1, sums), t[:, j], positions < j)
        return ops.select((sums == 0) & (ops.abs(x) > noise[:, j]), math.nan, x).at[j].set(roots[j])

    return by_columns(t, column)


@self_contained
@custom_jvp
def _as_root(a: Array, root: Array, u: Array, z: Array) -> Array:
    """Marks `root`, whose Schur form is `(u, z)`, as the square root of `a`."""
    return root


@_as_root.defjvp
def _root_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    root, form = _as_root(*primals), primals[2:]
    return root, _sylvester(root, root, cast(tangents[0], root), _in_schur_bases, form, form)


@fused("blocksize")
def sqrtm(A: ArrayLike, blocksize: int = 1) -> Array:
    """Returns the principal square root of a matrix, always complex, or NaN if there is none. `blocksize` is unused."""

    def one(a: Array) -> Array:
        t, z = complex_schur(ops.stop_gradient(a))
        u = _triangular_root(t, _noise(a, z))
        return _as_root(a, product(z, u, adjoint(z)), u, z)

    return over_batch("sqrtm", one, inexact_matrices("sqrtm", A, square=True), [2])


def _log_near_identity(x: Array) -> Array:
    """Returns log(I + x) for a triangle of norm up to 1/4, by Gauss's rule on ∫ (I + s x)⁻¹ x ds, which is Padé's."""
    nodes, weights = np.polynomial.legendre.leggauss(8 if x.dtype == dtypes.complex128 else 4)

    def add_node(total: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        system = identity(x) + row[0] * x
        solve = functools.partial(triangular_solve, ops.stop_gradient(system), left_side=True)
        term = lax.custom_linear_solve(
            functools.partial(product, system), x, lambda _, b: solve(b), lambda _, b: solve(b, transpose_a=True)
        )
        return total + row[1] * term, None

    return lax.scan(add_node, ops.full_like(x, 0), (asarray((nodes + 1) / 2, x.dtype), asarray(weights / 2, x.dtype)))[
        0
    ]


def _logarithm(a: Array) -> Array:
    """Takes square roots until the matrix is near the identity. Nothing divides by a gap between eigenvalues."""
    t, z = complex_schur(ops.stop_gradient(a))
    values, one = diagonal(t), identity(t)
    exists = all_finite(t) & ops.reduce_and(values != 0, [0])

    def is_far(state: tuple) -> Array:
        distance = matrix_norm(ops.stop_gradient(state[0]) - one, ord=1)
        return (distance > 0.25) & ops.is_finite(distance) & exists

    def take_root(state: tuple) -> tuple:
        x, scale = state
        root = _triangular_root(ops.stop_gradient(x), ops.full(x.shape, 0, dtypes.to_real(x.dtype)))
        return _as_root(x, root, root, one), 2 * scale

    # The basis is held still, so the tangents are full matrices where the values are triangles.
    start = t + product(adjoint(z), cast(a - ops.stop_gradient(a), z), z)
    root, scale = lax.while_loop(is_far, take_root, (start, ops.scalar(1, t.dtype)))
    log = scale * _log_near_identity(root - one)
    # Subtracting 1 has cost the diagonal its digits.
    log = log - ops.stop_gradient(ops.select(on_diagonal(t), log, 0)) + from_diagonal(ops.log(_above_the_cut(values)))
    return product(z, log, adjoint(z)) * nan_unless(exists, ops.full((), 1, t.dtype))


@fused("disp")
def logm(A: ArrayLike, disp: bool = True) -> Any:
    """Returns the principal logarithm of a matrix, always complex, or NaN if the matrix is singular.

    It is differentiable also at repeated eigenvalues and Jordan blocks. Unless `disp`, the relative error of its
    `expm` follows, in the 1-norm.
    """
    (a,) = inexact_matrices("logm", A, square=True)
    a = ops.convert(a, ops.accumulator(a.dtype))
    log = over_batch("logm", _logarithm, [a], [2]) if a.size else ops.convert(a, dtypes.to_complex(a.dtype))
    return log if disp else (log, matrix_norm(expm(log) - cast(a, log), ord=1) / matrix_norm(a, ord=1))


@fused()
def _parlett(a: Array, t: Array, z: Array, values: Array) -> tuple[Array, Array]:
    """Returns `z f(t) zᴴ` and SciPy's estimate of its error, given `f` at the eigenvalues. `f(t)` commutes with `t`."""
    # The recurrence is the same for any multiple of `t`, and its products stay in range for one of size 1.
    size = yardstick(length(t, [0, 1]))
    unit = ldexp(ops.full_like(size, 1), frexp(size)[1] - 1)
    t, noise = t / cast(unit, t), _noise(a, z) / unit
    eigenvalues, positions = diagonal(t), _positions(t)

    def column(j: Array, f: Array) -> Array:
        gaps = eigenvalues - eigenvalues[j]
        right = times_column(f, t, j) - t[:, j] * values[j]
        x = solve_shifted(t, ops.select(gaps == 0, 1, gaps), right, positions < j)
        # Where equal eigenvalues are coupled, the values of f do not settle the result.
        return ops.select((gaps == 0) & (ops.abs(t[:, j]) > noise[:, j]), math.nan, x).at[j].set(values[j])

    gaps = ops.select(on_diagonal(t), math.inf, ops.abs(eigenvalues[:, None] - eigenvalues[None]))
    least = ops.reduce_min(ops.pad(ops.reshape(gaps, (t.size,)), math.inf, [(0, 1, 0)]), [0])
    least = ops.min(least, ops.abs(eigenvalues[0])) if t.size else least
    error = matrix_norm(triu(t, 1), ord=1) * epsilon(t) / ops.select(least == 0, epsilon(t), least)
    f = by_columns(t, column)
    error = ops.select(ops.is_finite(length(f, [0, 1])), ops.min(ops.max(error, epsilon(t)), 1), math.inf)
    return product(z, f, adjoint(z)), error


_complex_schur = fused()(complex_schur)


def funm(A: ArrayLike, func: Callable[[Array], Array], disp: bool = True) -> Any:
    """Returns an elementwise function applied to a matrix through its eigenvalues, always complex.

    Unless `disp`, an estimate of the error follows. Close eigenvalues cost accuracy, and a Jordan block gives NaN.
    """

    def one(a: Array) -> Any:
        t, z = _complex_schur(a)
        result = _parlett(a, t, z, ops.broadcast_to(cast(as_array(func(diagonal(t)), "funm"), t), t.shape[:1]))
        return result[0] if disp else result

    return over_batch("funm", one, inexact_matrices("funm", A, square=True), [2])
