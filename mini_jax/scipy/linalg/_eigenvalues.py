"""Hermitian eigenvalue problems: plain, generalised and tridiagonal."""

import functools
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.tracing import concrete
from mini_jax._core.types import canonicalize_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._ops.promotion import promote_dtypes
from mini_jax._staged.custom.custom_jvp import custom_jvp, self_contained
from mini_jax._staged.fused import fused
from mini_jax._transforms.derivatives import jvp
from mini_jax.lax import linalg as lax_linalg
from mini_jax.lax._length import yardstick
from mini_jax.lax.linalg._eigh import decompose_hermitian
from mini_jax.lax.linalg._matrices import (
    adjoint,
    all_finite,
    epsilon,
    for_each,
    from_diagonal,
    inexact_matrices,
    nan_unless,
    over_batch,
    product,
    real,
)

__all__ = ["eigh", "eigh_tridiagonal"]

_LARGEST_DENSE = 256  # Beyond this size, the eigenvalues of a tridiagonal matrix are found without filling it in.


def _positions(caller: str, bounds: Any, count: int) -> slice:
    """Returns the slice for SciPy's `(first, last)`, which includes both."""
    ends = [canonicalize_dim(end, f"{caller}: Each end of the range") for end in (() if bounds is None else bounds)]
    if len(ends) != 2 or not 0 <= ends[0] <= ends[1] < count:
        raise ValueError(f"{caller}: the range is (first, last) with 0 <= first <= last < {count}, not {bounds}.")
    return slice(ends[0], ends[1] + 1)


def _generalized(a: Array, b: Array, lower: bool, vectors: bool, kind: int) -> list[Array]:
    """Reduces the problem to a plain one with the Cholesky factor of `b`."""
    factor = lax_linalg.cholesky(b)
    divide = functools.partial(lax_linalg.triangular_solve, factor, left_side=True, lower=True)
    plain = divide(adjoint(divide(a))) if kind == 1 else product(adjoint(factor), a, factor)
    *found, w = decompose_hermitian(plain, lower, True, vectors)
    return [*(product(factor, v) if kind == 3 else divide(v, transpose_a=True, conjugate_a=True) for v in found), w]


@fused("lower", "eigvals_only", "overwrite_a", "overwrite_b", "turbo", "eigvals", "type", "check_finite")
def eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    turbo: bool = True,
    eigvals: tuple[int, int] | None = None,
    type: int = 1,
    check_finite: bool = True,
) -> Any:
    """Returns the ascending eigenvalues `w` of a Hermitian matrix, and unless `eigvals_only` its eigenvectors `v`.

    A positive definite `b` makes the problem `a v = w b v`, `a b v = w v` or `b a v = w v`, for `type` 1, 2 or 3.
    Each matrix is first averaged with its adjoint. `eigvals=(first, last)` keeps that range, both ends included.
    """
    if type not in (1, 2, 3):
        raise ValueError(f"eigh: type is 1, 2 or 3, not {type!r}.")
    a, *others = inexact_matrices("eigh", a, *([] if b is None else [b]), square=True)
    if not others:
        results = decompose_hermitian(a, lower, True, not eigvals_only)
    elif others[0].shape[-2:] != a.shape[-2:]:
        raise ValueError(f"eigh: a and b must be of one size, but have the shapes {a.shape} and {others[0].shape}.")
    else:
        results = over_batch(
            "eigh", lambda a, b: _generalized(a, b, lower, not eigvals_only, type), [a, *others], (2, 2)
        )
    if eigvals is not None:
        results = [x[..., _positions("eigh", eigvals, a.shape[-1])] for x in results]
    return results[0] if eigvals_only else (results[1], results[0])


@fused("vectors")
def _filled_in(d: Array, e: Array, vectors: bool) -> list[Array]:
    matrix = from_diagonal(d) + ops.pad(from_diagonal(e), 0, [(0, 1, 0), (1, 0, 0)])
    return decompose_hermitian(matrix, False, False, vectors)


@fused("start", "stop")
def _bisect(d: Array, e: Array, start: int, stop: int) -> Array:
    """Halves an interval around each eigenvalue. The pivots of `T - x I` have one negative for each below `x`."""
    d, e = real(d), ops.pad(ops.abs(e), 0, [(1, 0, 0)])
    unit = yardstick(ops.reduce_max(ops.max(ops.abs(d), e), [0]))
    rows, least = (d / unit, e / unit), epsilon(d) ** 2
    wanted = ops.iota(dtypes.int32, (stop - start,)) + start

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) * 0.5

        def pivot(state: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
            q = row[0] - middle - row[1] * row[1] / state[0]
            q = ops.select(ops.abs(q) < least, -least, q)
            return (q, state[1] + ops.convert(q < 0, dtypes.int32)), None

        (_, below), _ = lax.scan(pivot, (ops.full_like(middle, 1), ops.full_like(wanted, 0)), rows)
        return ops.select(below > wanted, bounds[0], middle), ops.select(below > wanted, middle, bounds[1])

    reach = ops.full(wanted.shape, 3, d.dtype)  # No row of the scaled matrix sums to more.
    low, high = for_each(dtypes.finfo(d.dtype).nmant + 5, halve, (-reach, reach))
    return nan_unless(all_finite(ops.stack([d, e])), (low + high) * 0.5 * unit)


_by_bisection = self_contained(custom_jvp(_bisect, nondiff_argnums=(2, 3)))


@_by_bisection.defjvp
def _bisection_jvp(start: int, stop: int, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return jvp(lambda d, e: _filled_in(d, e, False)[0][start:stop], primals, tangents)


def eigh_tridiagonal(
    d: ArrayLike,
    e: ArrayLike,
    *,
    eigvals_only: bool = False,
    select: str = "a",
    select_range: tuple[float, float] | None = None,
    tol: float | None = None,
    key: Any = None,
) -> Any:
    """Returns what `eigh` would for the Hermitian matrix with the diagonal `d` and the superdiagonal `e`.

    `select="i"` keeps the positions `select_range`, both ends included; "v", which does not work under `jit`, keeps the
    values in `(low, high]`. The results have full precision and nothing is random, so `tol` and `key` change nothing.
    """
    d, e = (ops.convert(x, x.dtype) for x in promote_dtypes("eigh_tridiagonal", d, e, at_least=dtypes.INEXACT))
    if d.ndim != 1 or e.shape != (d.size - 1,):
        raise ValueError(
            f"eigh_tridiagonal takes vectors of lengths n and n - 1, not the shapes {d.shape} and {e.shape}."
        )
    if select not in ("a", "i", "v") or (select == "v" and select_range is None):
        raise ValueError(f"eigh_tridiagonal: select is 'a', or 'i' or 'v' with a select_range, not {select!r}.")
    wanted = _positions("eigh_tridiagonal", select_range, d.size) if select == "i" else slice(0, d.size)
    if eigvals_only and d.size > _LARGEST_DENSE:
        results = [_by_bisection(d, e, wanted.start, wanted.stop)]
    else:
        results = [x[..., wanted] for x in _filled_in(d, e, not eigvals_only)]
    if select == "v":
        values = concrete(results[-1], "With select='v', the number of results depends on the values.")
        results = [x[..., slice(*np.searchsorted(values, np.asarray(select_range), "right").tolist())] for x in results]
    return results[0] if eigvals_only else (results[1], results[0])
