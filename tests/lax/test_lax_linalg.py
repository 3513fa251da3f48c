import functools
import itertools
import re

import numpy as np
import pytest
import scipy.linalg
from matrix_support import adjoint, check_table, positive, quick_jit
from support import assert_close, data

import mini_jax as jax
from mini_jax._backend.lowering import Lowering
from mini_jax.lax import _length, linalg
from mini_jax.lax.linalg import _qr

pytestmark = pytest.mark.usefixtures("x64")

A, TALL, WIDE = (data(2, *shape, dtype="complex128") for shape in ((4, 4), (5, 3), (3, 5)))
TAUS, BANDS = data(2, 3, dtype="complex128"), data(3, 2, 5, dtype="complex128")


def eigh_terms(a):
    v, w = linalg.eigh(a)
    return w, abs(v)


def svd_terms(a):
    u, s, vh = linalg.svd(a)
    return s, abs(u[..., :3]), abs(vh[..., :3, :]), u.conj().mT @ u, vh @ vh.conj().mT


# Each function, and the kernels that it calls on CUDA.
EVERYWHERE = {
    "cholesky": (lambda: linalg.cholesky(np.stack([positive(3, 3), -np.eye(3)])), "potrf"),
    "triangular_solve": (lambda: linalg.triangular_solve(A, A, transpose_a=True, conjugate_a=True), ""),
    "lu": (lambda: [linalg.lu(TALL.real), linalg.lu(np.zeros((2, 3)))], "getrf lu_pivots_to_permutation"),
    "qr": (lambda: linalg.qr(TALL), "geqrf orgqr"),
    "pivoted qr": (lambda: linalg.qr(WIDE, pivoting=True), "geqp3 orgqr"),
    "ormqr": (lambda: linalg.ormqr(TALL, TAUS, TALL, transpose=True), "ormqr"),
    "hessenberg": (lambda: linalg.hessenberg(A), ""),
    "tridiagonal": (lambda: linalg.tridiagonal(A, lower=False), "sytrd"),
    "tridiagonal_solve": (lambda: linalg.tridiagonal_solve(*BANDS, TALL), "gtsv2"),
    "eigh": (lambda: eigh_terms(A), "syevd"),
    "svd": (lambda: svd_terms(WIDE), "gesvdj"),
    "length": (lambda: _length.length(np.float32([3e30, 4e30]) * jax.numpy.ones(2, "float32"), [0]) / 1e30, ""),
}


@pytest.mark.parametrize("name", EVERYWHERE)
def test_the_portable_form_agrees_with_lapack(name, monkeypatch):
    fun = EVERYWHERE[name][0]
    want, start = quick_jit(lambda: fun())(), Lowering.__init__
    monkeypatch.setattr(
        Lowering,
        "__init__",
        lambda self, program, name, _, *args, **kwargs: start(self, program, name, "rocm", *args, **kwargs),
    )
    portable = quick_jit(lambda: fun())
    assert "lapack" not in portable.lower().as_text()
    assert_close(portable(), want, 1e-6 if name == "length" else 1e-10)


@pytest.mark.parametrize(
    ("fun", "kernels"),
    [
        *EVERYWHERE.values(),
        (lambda: [linalg.eig(A), linalg.eig(A.real)], "eig_comp eig_real"),
        (lambda: linalg.svd(WIDE, algorithm=linalg.SvdAlgorithm.QR), "gesvd"),
        (lambda: linalg.svd(TALL, algorithm=linalg.SvdAlgorithm.POLAR, full_matrices=False), "gesvdp"),
        (lambda: linalg.cholesky_update(A[0].real, A[0, 0].real), "cholesky_update"),
    ],
)
def test_cuda_programs_are_valid_and_call_its_kernels(fun, kernels):
    lowered = quick_jit(lambda: fun()).trace().lower(lowering_platforms=("cuda",))
    assert lowered.compiler_ir().operation.verify()
    assert set(re.findall(r'call_target_name = "cu[a-z]*_(\w+?)(?:_ffi)?"', lowered.as_text())) == set(kernels.split())


def test_triangular_solve_honours_every_flag():
    a, b, rows = A[0] + 3 * np.eye(4), A[1], {}
    for bits in np.ndindex((2,) * 5):
        flags = dict(zip(("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"), map(bool, bits)))
        matrix = np.tril(a) if flags["lower"] else np.triu(a)
        matrix = np.where(np.eye(4) * flags["unit_diagonal"], 1, matrix.T if flags["transpose_a"] else matrix)
        inverse = np.linalg.inv(matrix.conj() if flags["conjugate_a"] else matrix)
        want = inverse @ b if flags["left_side"] else b @ inverse
        rows[str(flags)] = functools.partial(linalg.triangular_solve, a, b, **flags), want
    check_table(rows)


def test_values():
    spd, w, x = positive(4, 4), data(4, dtype="float64"), TALL[0].real
    u, p = scipy.linalg.polar(TALL[0])
    padded = np.pad(TALL[0], ((0, 1), (0, 1)), constant_values=np.nan)
    check_table(
        {
            "update": (
                lambda: linalg.cholesky_update(scipy.linalg.cholesky(spd), w),
                scipy.linalg.cholesky(spd + np.outer(w, w)),
            ),
            "product": (
                lambda: linalg.symmetric_product(x, np.eye(5), alpha=2.0, beta=3.0, symmetrize_output=True),
                2 * x @ x.T + 3 * np.eye(5),
            ),
            "eigh subset": (lambda: linalg.eigh(spd, subset_by_index=(1, 3))[1], np.linalg.eigvalsh(spd)[1:3]),
            "svd subset": (
                lambda: linalg.svd(x, full_matrices=False, subset_by_index=(1, 2))[1],
                np.linalg.svdvals(x)[1:2],
            ),
            "qdwh": (lambda: [y for y in linalg.qdwh(TALL[0]) if y.dtype != "int32"], [u, p, True]),
            "padded qdwh": (lambda: linalg.qdwh(padded, dynamic_shape=(5, 3))[0], np.pad(u, ((0, 1), (0, 1)))),
            "unfinished qdwh": (lambda: linalg.qdwh(x, max_iterations=1)[2:], [1, False]),
        }
    )


def test_polar_svd_of_a_matrix_of_low_rank_is_orthonormal():
    a = np.outer([1, 2, 0, 4], [1, 0, 3]).astype("float32")
    by_polar = functools.partial(linalg.svd, full_matrices=False, algorithm=linalg.SvdAlgorithm.POLAR)
    u, s, vh = map(np.asarray, quick_jit(by_polar)(a))
    assert_close([u * s @ vh, u.T @ u, vh @ vh.T], [a, np.eye(3), np.eye(3)], 1e-5)


def test_many_tiny_factorisations_match_lapack():
    a = data(256, 3, 4, dtype="float64")
    a[0], a[1, :, 0] = 0, 0
    assert "lapack" not in quick_jit(linalg.lu).lower(a).as_text()
    assert_close([x[:255] for x in map(np.asarray, linalg.lu(a))], linalg.lu(a[:255]))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_large_cholesky_reads_only_the_lower_triangle(dtype):
    a = data(2, 130, 130, dtype=dtype)
    a = a @ a.conj().mT + np.eye(130)
    assert_close(linalg.cholesky(np.tril(a), symmetrize_input=False), np.linalg.cholesky(a), 1e-9)


def test_many_tiny_triangles_match_lapack():
    a, b = data(256, 3, 3, dtype="float64"), data(256, 3, 3, dtype="float64", seed=1)
    a = a @ a.mT + np.eye(3)
    a[0], a[1, 2, 2] = 0, -1
    flags = ("left_side", "lower", "transpose_a", "unit_diagonal")

    def results(a, b):
        choices = [dict(zip(flags, values)) for values in itertools.product([False, True], repeat=4)]
        return [linalg.cholesky(a), *[linalg.triangular_solve(a, b, **choice)[3:] for choice in choices]]

    assert "lapack" not in quick_jit(results).lower(a, b).as_text()
    assert_close([np.asarray(x)[:-1] for x in quick_jit(results)(a, b)], quick_jit(results)(a[:-1], b[:-1]))


def test_a_matrix_that_is_not_finite_gives_nan_and_spares_its_batch():
    a = np.stack([np.diag([1, bad, 2]) for bad in (np.nan, np.inf, 3)])
    results = quick_jit(lambda a: [linalg.eigh(a), linalg.svd(a), linalg.schur(a), linalg.eig(a)])(a)
    for x in map(np.asarray, jax.tree.leaves(results)):
        assert np.isnan(x[:2]).all() and np.isfinite(x[2]).all()


def test_empty_matrices_and_batches():
    flat, none = np.zeros((2, 0)), np.zeros((0, 3, 3))
    check_table(
        {
            "qr": (lambda: linalg.qr(flat, pivoting=True), [np.eye(2), flat, np.zeros(0)]),
            "svd": (lambda: linalg.svd(flat), [np.eye(2), np.zeros(0), np.eye(0)]),
            "lu": (lambda: linalg.lu(flat), [flat, np.zeros(0), np.arange(2)]),
            "packed": (lambda: _qr.packed_qr(jax.numpy.asarray(flat)), [flat, np.zeros(0)]),
            "no reflections": (lambda: linalg.ormqr(flat, np.zeros(0), np.ones((2, 2))), np.ones((2, 2))),
            "batch": (
                lambda: [linalg.cholesky(none), *linalg.schur(none), *linalg.eigh(none)],
                [none] * 4 + [none[:, 0]],
            ),
            "slope": (lambda: jax.grad(lambda a: linalg.svd(a)[1].sum())(none), none),
        }
    )


def test_eigenvectors_satisfy_their_equations():
    w, left, right = map(np.asarray, linalg.eig(A.real))
    assert_close([A.real @ right, adjoint(left) @ A.real], [right * w[:, None], w[..., None] * adjoint(left)])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.cholesky(TALL), ValueError, "square"),
        (lambda: linalg.lu(np.ones(3)), ValueError, "a matrix"),
        (lambda: linalg.qr(np.eye(2, dtype=int)), TypeError, "floating-point"),
        (lambda: linalg.qr(np.eye(2, dtype="float16")), NotImplementedError, "float32"),
        (lambda: linalg.triangular_solve(A, A[:1]), ValueError, "same batch"),
        (lambda: linalg.triangular_solve(A, TALL), ValueError, "4 columns"),
        (lambda: linalg.householder_product(WIDE, TAUS), ValueError, "rows >= columns"),
        (lambda: linalg.ormqr(TALL, TAUS, A), ValueError, "5 rows"),
        (lambda: linalg.tridiagonal_solve(*BANDS, A), ValueError, "each row of b"),
        (lambda: linalg.eigh(A, subset_by_index=(2, 9)), ValueError, "stop <= 4"),
        (lambda: linalg.svd(A, subset_by_index=(0, 2)), ValueError, "full_matrices=False"),
        (lambda: linalg.schur(A, sort_eig_vals=True), NotImplementedError, "reorder"),
        (lambda: linalg.qdwh(WIDE), ValueError, "no more columns"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
