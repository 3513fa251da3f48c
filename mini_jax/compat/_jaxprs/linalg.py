"""Factorisations and solves."""

from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import ShapedArray
from mini_jax._staged.custom.solves import custom_linear_solve
from mini_jax.compat._jaxprs.compound import call_of
from mini_jax.compat._jaxprs.table import BINDINGS, REWRITES, SPELLINGS, JaxOnly, Spelled
from mini_jax.lax import linalg
from mini_jax.lax.linalg import _eigh, _lu, _qr
from mini_jax.lax.linalg._matrices import product, transposed


@SPELLINGS(linalg.eig_p)
def _eig(primitive: Primitive, x: Any, *, left: bool, right: bool, use_magma: bool | None) -> Spelled:
    how = None if use_magma is None else linalg.EigImplementation["MAGMA" if use_magma else "LAPACK"]
    wanted = {"compute_left_eigenvectors": left, "compute_right_eigenvectors": right}
    return Spelled(primitive, [x], wanted | {"enable_eigvec_derivs": False, "implementation": how})


BINDINGS[linalg.eig_p] = lambda _, x, **params: linalg.eig(x, **params)


@REWRITES(linalg.eigh_p)
def _with_vectors(primitive: Primitive, x: ShapedArray, *, vectors: bool, **params: Any) -> Callable | None:
    """JAX's primitive always gives the vectors."""

    def values(with_vectors: bool) -> Callable:
        return lambda x: primitive.bind(x, vectors=with_vectors, **params)[-1]

    return None if vectors else call_of("eigvalsh", values(False), values(True))


@SPELLINGS(linalg.eigh_p)
def _spell_eigh(primitive: Primitive, x: Any, *, vectors: bool, lower: bool, implementation: Any) -> Spelled:
    params = {"lower": lower, "sort_eigenvalues": True, "subset_by_index": None, "algorithm": implementation}
    return Spelled(primitive, [x], params)


@BINDINGS(linalg.eigh_p)
def _bind_eigh(_: Any, x: Array, *, algorithm: Any, **params: Any) -> list[Array]:
    return list(_eigh.eigh(x, symmetrize_input=False, implementation=algorithm, **params))


@SPELLINGS(linalg.svd_p)
def _svd(primitive: Primitive, x: Any, *, algorithm: linalg.SvdAlgorithm, **params: Any) -> Spelled:
    chosen = None if algorithm is linalg.SvdAlgorithm.DEFAULT else algorithm
    return Spelled(primitive, [x], params | {"algorithm": chosen, "subset_by_index": None})


@BINDINGS(linalg.svd_p)
def _bind_svd(_: Any, x: Array, **params: Any) -> list[Array]:
    result = linalg.svd(x, **params)
    return [result[1], result[0], result[2]] if params["compute_uv"] else [result]


@SPELLINGS(linalg.schur_p)
def _schur(primitive: Primitive, x: Any, *, vectors: bool) -> Spelled:
    return Spelled(primitive, [x], {"compute_schur_vectors": vectors, "sort_eig_vals": False, "select_callable": None})


BINDINGS[linalg.schur_p] = lambda _, x, **params: list(linalg.schur(x, **params))

geqrf_p = JaxOnly("geqrf", lambda a: _qr.packed_qr(a), multiple_results=True)
symmetric_product_p = JaxOnly("symmetric_product", linalg.symmetric_product)


@SPELLINGS(_qr.packed_qr_p)
def _packed_qr(primitive: Primitive, a: Any, **params: Any) -> Spelled:
    return Spelled(primitive, [a], params) if params["pivoting"] else Spelled(geqrf_p, [a], {})


def _by_equation(a: Array, b: Array) -> Array:
    packed, _, order = linalg.lu(ops.stop_gradient(a))

    def solver(transpose: bool) -> Callable:
        return lambda _, b: _lu.lu_solve(packed, order, b, transpose)

    return custom_linear_solve(lambda x: product(a, x), b, solver(False), solver(True))


@REWRITES(_lu._solve_p)
def _solve(_: Any, *avals: ShapedArray, transpose: bool) -> Callable:
    """JAX's `solve` factorises for itself."""
    solve = call_of("solve", _lu.solve, _by_equation)
    return lambda a, packed, order, b: solve(transposed(a) if transpose else a, b)
