"""The LU factorisation with partial pivoting, and the solves that rest on it."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray, canonicalize_dim, min_dim
from mini_jax._core.typing import ArrayLike
from mini_jax._core.zeros import is_linear, is_nonzero, zero_for
from mini_jax.lax.linalg import _unrolled
from mini_jax.lax.linalg._family import MatrixOp, Solver
from mini_jax.lax.linalg._kernels import STATUS, Result, like, native, rewritten
from mini_jax.lax.linalg._matrices import block, for_each, identity, over_batch, product, transposed, tril, triu
from mini_jax.lax.linalg._triangular import triangular_solve

__all__ = ["lu", "lu_p", "lu_pivots_to_permutation", "lu_pivots_to_permutation_p"]


def swapped(x: Array, i: Array, j: Array) -> Array:
    """Exchanges two positions along the first axis."""
    return x.at[i].set(x[j]).at[j].set(x[i])


def in_order(x: Array, order: Array) -> Array:
    """Returns the rows of each matrix in the given order."""
    return over_batch("lu", lambda x, order: x.at[order].get(unique_indices=True), [x, order], (2, 1))


def _out_of_order(x: Array, order: Array) -> Array:
    """Undoes `in_order`."""
    return over_batch("lu", lambda x, order: x.at[order].set(x, unique_indices=True), [x, order], (2, 1))


def unmoved(aval: ShapedArray) -> Array:
    """Returns the permutations of this type that change nothing."""
    return ops.iota(dtypes.int32, aval.shape, aval.ndim - 1)


class _PivotsToPermutation(MatrixOp):
    ranks, kinds = (1,), dtypes.INTEGER

    def results(self, pivots: ShapedArray, *, permutation_size: int) -> list[Result]:
        if pivots.shape[-1] > permutation_size:
            raise ValueError(f"lu_pivots_to_permutation: {pivots} holds more swaps than the {permutation_size} rows.")
        return [((permutation_size,), dtypes.int32)]

    def empty(self, outs: Sequence[ShapedArray], pivots: Array, *, permutation_size: int) -> list[Array]:
        return [unmoved(outs[0])]

    def cuda(self, pivots: Array, *, permutation_size: int) -> Array:
        operands, results = [ops.convert(pivots, dtypes.int32)], [((permutation_size,), dtypes.int32)]
        return native("cu_lu_pivots_to_permutation", operands, results, rank=1, in_place=())[0]

    def portable(self, pivots: Array, *, permutation_size: int) -> Array:
        def replay(pivots: Array) -> Array:
            start = ops.iota(dtypes.int32, (permutation_size,))
            return for_each(pivots.size, lambda k, order: swapped(order, k, pivots[k]), start)

        return over_batch(self.name, replay, [pivots], self.ranks)


def _eliminate(a: Array) -> tuple[Array, Array]:
    """Returns the packed factors and the pivots of one matrix, a column at a time."""
    rows, columns = (ops.iota(dtypes.int32, (size,)) for size in a.shape)

    def step(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, pivots = state
        choice = ops.argmax(ops.select(rows >= k, ops.abs(a[:, k]), -1), 0, dtypes.int32)
        a = swapped(a, k, choice)
        factors = a[:, k] / ops.select(a[k, k] == 0, 1, a[k, k])
        below = ops.select((columns > k)[None], a - factors[:, None] * a[k][None], a).at[:, k].set(factors)
        return ops.select((rows > k)[:, None], below, a), pivots.at[k].set(choice)

    return for_each(min(a.shape), step, (a, ops.full((min(a.shape),), 0, dtypes.int32)))


class _LU(MatrixOp):
    multiple_results = True

    def results(self, a: Any) -> list[Result]:
        m, n = a.shape[-2:]
        return [((m, n), a.dtype), ((min_dim(m, n),), dtypes.int32), ((m,), dtypes.int32)]

    def empty(self, outs: Sequence[ShapedArray], a: Array) -> list[Array]:
        return [a, unmoved(outs[1]), unmoved(outs[2])]

    def _getrf(self, target: str, a: Array) -> list[Array]:
        # The status says only that the matrix is singular, and the factors hold all the same.
        packed, from_one, _ = native(target, [a], [*self.results(a)[:2], STATUS])
        return [packed, from_one - 1, lu_pivots_to_permutation(from_one - 1, a.shape[-2])]

    def cpu(self, a: Array) -> list[Array]:
        return _unrolled.lu(a) if _unrolled.pays_off(a) else self._getrf("lapack_?getrf_ffi", a)

    def cuda(self, a: Array) -> list[Array]:
        return self._getrf("cusolver_getrf_ffi", a)

    def tpu(self, a: Array) -> list[Array]:
        return rewritten("LuDecomposition", [a], self.results(a))

    def portable(self, a: Array) -> list[Array]:
        packed, pivots = over_batch(self.name, _eliminate, [a], self.ranks)
        return [packed, pivots, lu_pivots_to_permutation(pivots, a.shape[-2])]

    def tangents(self, out: Sequence[Array], primals: Sequence[Array], tangents: Sequence[Any]) -> list[Any]:
        packed, pivots, order = out
        m, n = packed.shape[-2:]
        # With both factors made square, L⁻¹ P dA U⁻¹ = L⁻¹ dL + dU U⁻¹: strictly lower plus upper triangular.
        lower = block(tril(packed, -1), m, m) + identity(packed, m, m)
        upper = block(triu(packed), n, n) + identity(packed, n, n) - block(identity(packed), n, n)
        both = triangular_solve(lower, in_order(tangents[0], order), left_side=True, lower=True, unit_diagonal=True)
        both = triangular_solve(upper, both)
        return [product(lower, tril(both, -1)) + product(triu(both), upper), zero_for(pivots), zero_for(order)]


def lu_solve(packed: Array, order: Array, b: Array, transpose: bool = False, conjugate: bool = False) -> Array:
    """Solves for a matrix `b`, given the packed factors and the permutation."""
    options = {"left_side": True, "transpose_a": transpose, "conjugate_a": conjugate}
    if transpose:
        x = triangular_solve(packed, triangular_solve(packed, b, **options), lower=True, unit_diagonal=True, **options)
        return _out_of_order(x, order)
    x = triangular_solve(packed, in_order(b, order), lower=True, unit_diagonal=True, **options)
    return triangular_solve(packed, x, **options)


class _Solve(Solver):
    """Solves with a matrix whose factors come with it. Derivatives reuse the factors, and never look inside them."""

    ranks, square = (2, 2, 1, 2), True

    def data(self, avals: Sequence[ShapedArray]) -> Sequence[ShapedArray]:
        return avals[0], avals[1], avals[3]

    def results(self, a: ShapedArray, packed: Any, order: Any, b: ShapedArray, *, transpose: bool) -> list[Result]:
        if b.shape[-2] != a.shape[-1]:
            raise ValueError(f"solve: b needs as many rows as a, but a is {a} and b is {b}.")
        return [like(b)]

    def cpu(self, a: Array, packed: Array, order: Array, b: Array, *, transpose: bool) -> Array:
        if _unrolled.pays_off(a) and b.shape[-1] <= 4:
            return _unrolled.solve(transposed(a) if transpose else a, b)
        return lu_solve(packed, order, b, transpose)

    def portable(self, a: Array, packed: Array, order: Array, b: Array, *, transpose: bool) -> Array:
        return lu_solve(packed, order, b, transpose)

    def tangents(self, x: Array, primals: Sequence[Array], tangents: Sequence[Any], *, transpose: bool) -> Any:
        da, *_, change = tangents
        if is_nonzero(da):
            change = ops.add_tangents(change, product(transposed(da) if transpose else da, -x))
        return self.bind(*primals[:3], ops.instantiate(change), transpose=transpose)

    def transpose(self, cotangent: Any, a: Any, packed: Any, order: Any, b: Any, *, transpose: bool) -> list[Any]:
        if is_linear(a):
            raise NotImplementedError("solve is not linear in its matrix, so it cannot be transposed.")
        return [None, None, None, self.bind(a, packed, order, cotangent, transpose=not transpose)]


lu_p, lu_pivots_to_permutation_p = _LU("lu"), _PivotsToPermutation("lu_pivots_to_permutation")
_solve_p = _Solve("solve")


def lu(x: ArrayLike) -> list[Array]:
    """Returns `(lu, pivots, permutation)`, such that `x[permutation] == l @ u`.

    `lu` holds `u`, and below the diagonal `l`, whose own diagonal is 1. Step `i` swapped rows `i` and `pivots[i]`.
    """
    return lu_p.bind(x)


def lu_pivots_to_permutation(pivots: ArrayLike, permutation_size: int) -> Array:
    """Returns the order in which the swaps of `lu` leave `permutation_size` rows."""
    size = canonicalize_dim(permutation_size, "lu_pivots_to_permutation: permutation_size")
    return lu_pivots_to_permutation_p.bind(pivots, permutation_size=size)


def solve(a: Array, b: Array) -> Array:
    """Returns the matrices `x` for which `a @ x == b`."""
    packed, _, order = lu(ops.stop_gradient(a))
    return _solve_p.bind(a, packed, order, b, transpose=False)
