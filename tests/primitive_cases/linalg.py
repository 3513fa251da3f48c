import numpy as np
from support import data

from mini_jax.lax import _length, linalg
from mini_jax.lax.linalg import _determinant, _lu, _qr, _spectral
from primitive_cases import case


def real(*shape, seed=0):
    return data(*shape, dtype="float64", seed=seed)


def complex_(*shape, seed=0):
    return data(*shape, dtype="complex128", seed=seed)


def eigh_projectors(a):
    v, w = linalg.eigh(a)
    return [w, v[:, None] * v[None].conj()]


def svd_terms(a):
    u, s, vh = linalg.svd(a, full_matrices=False)
    return [s, u[:, :, None] * vh[None]]


def solve_from_right(a, b):
    return linalg.triangular_solve(a, b, lower=True, conjugate_a=True)


SQUARE, TALL = complex_(3, 3), complex_(4, 2)
CASES = [
    case("length", lambda x: _length.length(x, [0, 2]), complex_(2, 3, 2)),
    case("divide_nonzero", _spectral.over, real(3), real(3, seed=1)),
    case("triangular_solve", solve_from_right, SQUARE + 2 * np.eye(3), complex_(2, 3)),
    case("cholesky", lambda a: linalg.cholesky(a, symmetrize_input=False), SQUARE + 6 * np.eye(3)),
    case("cholesky_update", linalg.cholesky_update, real(3, 3), real(3)),
    case("lu", linalg.lu, TALL),
    case("pivots", lambda pivots: linalg.lu_pivots_to_permutation(pivots, 4), np.array([2, 3, 2], "int32")),
    case("solve", _lu.solve, SQUARE, complex_(3, 2)),
    case("determinant", _determinant.determinant, SQUARE),
    case("adjugate", _determinant.adjugate_p.bind, real(4, 4)),
    case("householder_product", linalg.householder_product, TALL, complex_(2)),
    case("ormqr", lambda *args: linalg.ormqr(*args, left=False, transpose=True), TALL, complex_(2), complex_(1, 4)),
    case("packed_qr", _qr.packed_qr, TALL),
    case("qr", lambda a: linalg.qr(a, pivoting=True), TALL),
    case("hessenberg", linalg.hessenberg, SQUARE),
    case("tridiagonal", lambda a: linalg.tridiagonal(a, lower=False), SQUARE),
    case("tridiagonal_solve", linalg.tridiagonal_solve, *real(3, 4), real(4, 2)),
    case("eigh", eigh_projectors, SQUARE),
    case("eig", linalg.eig, SQUARE),
    case("svd", svd_terms, TALL),
    case("schur", linalg.schur, real(4, 4) + np.kron(np.diag([3, 0]), [[0, 1], [-1, 0]])),
]
