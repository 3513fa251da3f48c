import functools

import numpy as np
import pytest
import scipy.linalg
from matrix_support import check_slope, check_table, positive, quick_jit
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.scipy import linalg

pytestmark = pytest.mark.usefixtures("x64")

A, B, TALL = (data(*shape, dtype="complex128") for shape in ((4, 4), (4, 2), (5, 3)))
SPD, REAL, V = positive(4, 4, dtype="complex128"), data(4, 4, dtype="float64"), data(7, dtype="float64")
FACTORS = {
    "cholesky": lambda m: [m.cholesky(np.triu(SPD)), m.cholesky(np.tril(SPD), lower=True)],
    "cho_solve": lambda m: [m.cho_solve(m.cho_factor(SPD, lower), B) for lower in (False, True)],
    "lu": lambda m: [m.lu(TALL.real), m.lu(TALL.real.T, permute_l=True)],
    "lu_solve": lambda m: [m.lu_solve(m.lu_factor(A), B[:, 0], trans) for trans in range(3)],
    "qr": lambda m: [m.qr(TALL), m.qr(TALL, mode="economic", pivoting=True), m.qr(TALL, mode="r")],
    "qr_multiply": lambda m: [m.qr_multiply(TALL, TALL[0], "left", conjugate=True), m.qr_multiply(TALL, TALL.T)],
    "solve": lambda m: [m.solve(np.triu(SPD), B, assume_a=kind) for kind in ("gen", "sym", "her", "pos")],
    "solve_triangular": lambda m: [m.solve_triangular(A, B, trans, True) for trans in (0, "T", 2)],
    "svd": lambda m: [m.svd(TALL, compute_uv=False, lapack_driver="gesvd"), m.inv(A), m.det(A)],
    "hessenberg": lambda m: [m.hessenberg(A, calc_q=True), m.hessenberg(A[:2, :2])],
    "schur": lambda m: [m.schur(REAL), m.rsf2csf(*m.schur(REAL))],
    "polar": lambda m: [m.polar(TALL.T), m.polar(TALL.T, "left")[1]],
    "eigh": lambda m: [m.eigh(A + A.conj().T, SPD, type=kind)[0] for kind in (1, 2)],
    "eigh vectors": lambda m: [abs(m.eigh(A + A.conj().T, SPD, type=kind)[1]) for kind in (1, 3)],
    "eigh_tridiagonal": lambda m: abs(m.eigh_tridiagonal(V, V[1:], select="i", select_range=(2, 4))[1]),
}
FUNCTIONS = {
    "expm": lambda m: m.expm(np.stack([A * scale for scale in (0, 1e-3, 1, 3)])),
    "small expm": lambda m: m.expm(REAL / 10),
    "expm_frechet": lambda m: m.expm_frechet(REAL, REAL.T),
    "sqrtm": lambda m: [m.sqrtm(A), m.sqrtm(REAL)],
    "funm": lambda m: m.funm(A, lambda x: x**3 + 1),
    "solve_sylvester": lambda m: m.solve_sylvester(REAL, REAL[:2, :2], B.real),
}
SPECIAL = {
    "toeplitz": lambda m: [m.toeplitz(A[0]), m.toeplitz(V, V[:3]), m.hankel(V), m.hankel(V[:3], V), m.circulant(V)],
    "convolution": lambda m: [
        m.convolution_matrix(V[:4], n, mode) for n in (2, 5) for mode in ("full", "same", "valid")
    ],
    "block_diag": lambda m: m.block_diag(REAL, V, 2.0, np.zeros((0, 2))),
    "companions": lambda m: [m.companion(V), m.leslie(V, V[1:]), *(m.fiedler_companion(V[:n]) for n in (2, 3, 6, 7))],
    "fiedler": lambda m: m.fiedler(V),
    "pascal": lambda m: [f(6, kind) for f in (m.pascal, m.invpascal) for kind in ("symmetric", "lower", "upper")],
    "named": lambda m: [
        m.hilbert(3),
        m.invhilbert(9),
        m.hadamard(8),
        m.helmert(4),
        m.helmert(3, True),
        m.dft(5, "sqrtn"),
    ],
}


@pytest.mark.parametrize("table", [FACTORS, FUNCTIONS, SPECIAL], ids=["factors", "functions", "special"])
def test_agrees_with_scipy_under_strict_promotion(table):
    rows = {name: (functools.partial(call, linalg), call(scipy.linalg)) for name, call in table.items()}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        check_table(rows)


def test_batches_broadcast():
    stack = np.stack([A, A.T, SPD])
    one = functools.partial(scipy.linalg.solve_triangular, b=B[:, 0])
    by_eigenvectors = functools.partial(linalg.solve_sylvester, method="eigen")
    check_table(
        {
            "one vector": (lambda: linalg.solve_triangular(stack, B[:, 0]), np.stack(list(map(one, stack)))),
            "vectors": (
                lambda: linalg.solve_triangular(stack, np.stack([B[:, 0]] * 3)),
                np.stack(list(map(one, stack))),
            ),
            "sylvester": (
                lambda: by_eigenvectors(A, SPD, stack),
                np.stack([scipy.linalg.solve_sylvester(A, SPD, c) for c in stack]),
            ),
            "toeplitz": (
                lambda: linalg.toeplitz(REAL[:, None], REAL[:2])[3, 1],
                scipy.linalg.toeplitz(REAL[3], REAL[1]),
            ),
        }
    )


def test_singular_cases():
    roots = np.asarray(quick_jit(linalg.sqrtm)(np.stack([np.ones((4, 4)), np.diag([0.0, 0, 4, -1]), np.eye(4, k=1)])))
    assert_close(roots[:2], np.stack([np.ones((4, 4)) / 2, np.diag([0, 0, 2, 1j])]), 1e-7)
    assert np.isnan(roots[2]).all()
    u, p = map(np.asarray, quick_jit(linalg.polar)(np.diag([2.0, 0])))
    assert_close([u.T @ u, u @ p], [np.eye(2), np.diag([2, 0])])
    assert np.isnan(quick_jit(lambda a: linalg.funm(a, jnp.exp))(np.array([[1.0, 1], [0, 1]]))).all()
    assert np.isnan(quick_jit(linalg.solve_sylvester)(np.eye(1), -np.eye(1), np.eye(1))).all()


def test_long_tridiagonal_matrices():
    d, e = data(300, dtype="float64") * 1e200, data(299, dtype="float64") * 1e200
    got = linalg.eigh_tridiagonal(d, e, eigvals_only=True, select="i", select_range=(290, 299))
    assert_close(np.asarray(got) / 1e200, scipy.linalg.eigvalsh_tridiagonal(d / 1e200, e / 1e200)[290:])
    options = {"eigvals_only": True, "select": "v", "select_range": (-1, 1)}
    assert_close(linalg.eigh_tridiagonal(V, V[1:], **options), scipy.linalg.eigh_tridiagonal(V, V[1:], **options))


@pytest.mark.parametrize(
    ("fun", "x"),
    [
        (linalg.sqrtm, np.eye(3)),
        (linalg.sqrtm, A),
        (linalg.expm, REAL * 2),
        (lambda a: linalg.funm(a, jnp.sin), A[:3, :3]),
        (lambda a: linalg.polar(a, method="svd")[0], np.eye(3, 2) * 1j),
        (lambda a: linalg.solve(a, a[0], assume_a="pos"), SPD),
    ],
    ids="sqrtm-of-identity sqrtm expm funm polar solve".split(),
)
def test_derivatives(fun, x):
    check_slope(fun, x)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.expm(TALL), ValueError, "square"),
        (lambda: linalg.cho_solve(A, B), TypeError, "pair"),
        (lambda: linalg.lu_solve((A, np.arange(3)), B), ValueError, "pivots"),
        (lambda: linalg.solve_triangular(A, TALL), ValueError, "b needs"),
        (lambda: linalg.solve_triangular(A, B, "X"), ValueError, "trans"),
        (lambda: linalg.solve(A, B, assume_a="nice"), ValueError, "assume_a"),
        (lambda: linalg.solve_sylvester(A, A, B), ValueError, "C needs"),
        (lambda: linalg.qr_multiply(TALL, A), ValueError, "5 columns"),
        (lambda: linalg.eigh(A, eigvals=(0, 4)), ValueError, "last < 4"),
        (lambda: linalg.eigh_tridiagonal(V, V), ValueError, "n - 1"),
        (lambda: linalg.hadamard(6), ValueError, "power of two"),
        (lambda: linalg.pascal(-1), ValueError, "at least 0"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
