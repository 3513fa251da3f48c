"""Solving square systems, from scratch or from their factors."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core.array import Array
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import as_array
from mini_jax._staged.fused import fused
from mini_jax.lax import linalg as lax_linalg
from mini_jax.lax.linalg import _lu
from mini_jax.lax.linalg._matrices import (
    as_column,
    conj,
    inexact_matrices,
    mirrored,
    offsets,
    over_batch,
    product,
    transposed,
)
from mini_jax.numpy import linalg as np_linalg
from mini_jax.numpy.linalg._systems import check_right_side

__all__ = ["cho_solve", "det", "inv", "lu_solve", "solve", "solve_triangular"]

# For each spelling of `trans`: whether the matrix is transposed, and whether it is conjugated.
_TRANSPOSITIONS = dict(zip((0, 1, 2, "N", "T", "C"), [(False, False), (True, False), (True, True)] * 2))


def _transposition(caller: str, trans: int | str) -> tuple[bool, bool]:
    if trans not in _TRANSPOSITIONS:
        raise ValueError(f"{caller}: trans is 0 or 'N', 1 or 'T', or 2 or 'C', not {trans!r}.")
    return _TRANSPOSITIONS[trans]


def _for_each_system(caller: str, method: Callable, a: ArrayLike, b: ArrayLike, vectors: Sequence[Array] = ()) -> Array:
    """Applies `method(a, b, *vectors)`, a solver for one matrix `b`, over the batch.

    `b` stands for vectors if it has one axis, or if it is shaped like `a` less its last axis.
    """
    a, b = inexact_matrices(caller, a, b, square=True)
    fits = b.ndim == a.ndim - 1 and all(i == j or 1 in (i, j) for i, j in zip(a.shape, b.shape))
    flat = b.ndim == 1 or (fits and b.shape[-1] == a.shape[-1])
    check_right_side(caller, a, as_column(b) if flat and b.ndim > 1 else b)
    x = over_batch(caller, method, [a, as_column(b) if flat else b, *vectors], [2, 2] + [1] * len(vectors))
    return x[..., 0] if flat else x


@fused("trans", "lower", "unit_diagonal", "overwrite_b", "debug", "check_finite")
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Array:
    """Returns the `x` for which `a @ x == b`, reading one triangle of `a`.

    `trans=1` transposes `a`, and `trans=2` also conjugates it.
    """
    transpose, conjugate = _transposition("solve_triangular", trans)
    options = {"lower": lower, "transpose_a": transpose, "conjugate_a": conjugate, "unit_diagonal": unit_diagonal}
    return _for_each_system(
        "solve_triangular", lambda a, b: lax_linalg.triangular_solve(a, b, left_side=True, **options), a, b
    )


def _with_cholesky(factor: Array, b: Array, lower: bool) -> Array:
    for flip in (not lower, lower):
        b = lax_linalg.triangular_solve(factor, b, left_side=True, lower=lower, transpose_a=flip, conjugate_a=flip)
    return b


@fused("lower")
def _cho_solve(factor: ArrayLike, b: ArrayLike, lower: bool) -> Array:
    return _for_each_system("cho_solve", lambda factor, b: _with_cholesky(factor, b, lower), factor, b)


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool], b: ArrayLike, overwrite_b: bool = False, check_finite: bool = True
) -> Array:
    """Returns the `x` for which `a @ x == b`, given `cho_factor(a)`: the factor, and whether it is the lower one."""
    if not isinstance(c_and_lower, tuple | list) or len(c_and_lower) != 2:
        raise TypeError("cho_solve: the first argument is the pair (factor, lower) that cho_factor returns.")
    return _cho_solve(c_and_lower[0], b, bool(c_and_lower[1]))


@fused("trans")
def _lu_solve(packed: ArrayLike, pivots: ArrayLike, b: ArrayLike, trans: int) -> Array:
    flags, pivots = _transposition("lu_solve", trans), as_array(pivots, "lu_solve")

    def method(packed: Array, b: Array, pivots: Array) -> Array:
        if pivots.shape != packed.shape[:1]:
            raise ValueError(f"lu_solve: factors of size {len(packed)} need as many pivots, not {pivots.size}.")
        return _lu.lu_solve(packed, lax_linalg.lu_pivots_to_permutation(pivots, len(packed)), b, *flags)

    return _for_each_system("lu_solve", method, packed, b, [pivots])


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Array:
    """Returns the `x` for which `a @ x == b`, given `lu_factor(a)`.

    `trans=1` transposes `a`, and `trans=2` also conjugates it.
    """
    if not isinstance(lu_and_piv, tuple | list) or len(lu_and_piv) != 2:
        raise TypeError("lu_solve: the first argument is the pair (factors, pivots) that lu_factor returns.")
    return _lu_solve(*lu_and_piv, b, trans)


def _positive_definite(a: Array, b: Array) -> Array:
    factor = lax_linalg.cholesky(ops.stop_gradient(a), symmetrize_input=False)
    return lax.custom_linear_solve(
        lambda x: product(a, x),
        b,
        lambda _, b: _with_cholesky(factor, b, True),
        lambda _, b: _with_cholesky(conj(factor), b, True),
    )


@fused("lower", "overwrite_a", "overwrite_b", "debug", "check_finite", "assume_a")
def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    debug: bool = False,
    check_finite: bool = True,
    assume_a: str = "gen",
) -> Array:
    """Returns the `x` for which `a @ x == b`. It holds infinities or NaNs if `a` is singular.

    If `assume_a` is "sym", "her" or "pos" (positive definite), only the triangle that `lower` names is read.
    """
    if assume_a not in ("gen", "sym", "her", "pos"):
        raise ValueError(f"solve: assume_a is 'gen', 'sym', 'her' or 'pos', not {assume_a!r}.")
    a, b = inexact_matrices("solve", a, b, square=True)
    if assume_a == "pos":
        return _for_each_system("solve", _positive_definite, mirrored(a, lower), b)
    if assume_a == "sym":
        a = ops.select((offsets(*a.shape[-2:]) < 0) == bool(lower), a, transposed(a))
    return np_linalg.solve(mirrored(a, lower) if assume_a == "her" else a, b)


def inv(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """Returns the inverse of a square matrix. It holds infinities or NaNs if `a` is singular."""
    return np_linalg.inv(a)


def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Array:
    """Returns the determinant of a square matrix."""
    return np_linalg.det(a)
