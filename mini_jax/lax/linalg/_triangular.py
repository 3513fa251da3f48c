"""Solving with a triangular matrix."""

from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import ShapedArray
from mini_jax._core.typing import ArrayLike
from mini_jax._core.zeros import is_linear, is_nonzero
from mini_jax._ops.promotion import as_arrays
from mini_jax.lax.linalg import _unrolled
from mini_jax.lax.linalg._family import Solver
from mini_jax.lax.linalg._kernels import Result, like, native, triangle
from mini_jax.lax.linalg._matrices import conj, product, transposed, tril, triu

__all__ = ["triangular_solve", "triangular_solve_p"]


class _TriangularSolve(Solver):
    ranks, square = (2, 2), True

    def results(self, a: ShapedArray, b: ShapedArray, *, left_side: bool, **params: bool) -> list[Result]:
        if b.shape[-2 if left_side else -1] != a.shape[-1]:
            raise ValueError(
                f"triangular_solve: with left_side={left_side}, b needs {a.shape[-1]} "
                f"{'rows' if left_side else 'columns'} to match a, which is {a}; but b is {b}."
            )
        return [(b.shape[-2:], b.dtype)]

    def side_by_side(self, *, left_side: bool, **params: bool) -> int:
        return -1 if left_side else -2

    def cpu(self, a: Array, b: Array, *, transpose_a: bool, conjugate_a: bool, **params: bool) -> Array:
        if dtypes.bits(a.dtype) < 32:
            return self.portable(a, b, transpose_a=transpose_a, conjugate_a=conjugate_a, **params)
        if _unrolled.pays_off(a) and _unrolled.pays_off(b):
            on_right = not params["left_side"]  # Then transpose the whole equation.
            flips = transpose_a != on_right
            a, b = transposed(a) if flips else a, transposed(b) if on_right else b
            x = _unrolled.substitute(a, b, params["lower"] != flips, params["unit_diagonal"])
            return transposed(x) if on_right else x
        return native(
            "lapack_?trsm_ffi",
            [conj(a) if conjugate_a and not transpose_a else a, b],
            [like(b)],
            in_place=[1],
            side=b"L" if params["left_side"] else b"R",
            uplo=triangle(params["lower"]),
            trans_x=b"N" if not transpose_a else b"C" if conjugate_a else b"T",
            diag=b"U" if params["unit_diagonal"] else b"N",
        )[0]

    def portable(self, a: Array, b: Array, *, transpose_a: bool, conjugate_a: bool, **flags: bool) -> Array:
        mode = "NO_TRANSPOSE" if not transpose_a else "ADJOINT" if conjugate_a else "TRANSPOSE"
        operands, kind = [conj(a) if conjugate_a and not transpose_a else a, b], f"#stablehlo<transpose {mode}>"
        return ops.stablehlo("triangular_solve", operands, [b.aval], transpose_a=kind, **flags)[0]

    def tangents(self, x: Array, primals: Sequence[Array], tangents: Sequence[Any], **params: bool) -> Array:
        da, change = tangents
        if is_nonzero(da):
            skip = int(params["unit_diagonal"])
            da = tril(da, -skip) if params["lower"] else triu(da, skip)
            da = transposed(da) if params["transpose_a"] else da
            da = conj(da) if params["conjugate_a"] else da
            change = ops.add_tangents(change, product(da, -x) if params["left_side"] else product(-x, da))
        return self.bind(primals[0], change, **params)

    def transpose(self, cotangent: Any, a: Any, b: Any, **params: bool) -> list[Any]:
        if is_linear(a):
            raise NotImplementedError("triangular_solve is not linear in its matrix, so it cannot be transposed.")
        return [None, self.bind(a, cotangent, **params | {"transpose_a": not params["transpose_a"]})]


triangular_solve_p = _TriangularSolve("triangular_solve")


def triangular_solve(
    a: ArrayLike,
    b: ArrayLike,
    *,
    left_side: bool = False,
    lower: bool = False,
    transpose_a: bool = False,
    conjugate_a: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """Returns the `x` for which `x @ a == b`, or `a @ x == b` if `left_side`. Only one triangle of `a` is read.

    `a` is first transposed or conjugated if that is asked for. `b` may be vectors, with one axis fewer than `a`.
    """
    a, b = as_arrays("triangular_solve", a, b)
    added = [b.ndim - (not left_side)] if b.ndim == a.ndim - 1 and b.ndim else []
    x = triangular_solve_p.bind(
        a,
        ops.expand_dims(b, added),
        left_side=bool(left_side),
        lower=bool(lower),
        transpose_a=bool(transpose_a),
        conjugate_a=bool(conjugate_a) and a.aval.kind == "c",
        unit_diagonal=bool(unit_diagonal),
    )
    return ops.squeeze(x, added)
