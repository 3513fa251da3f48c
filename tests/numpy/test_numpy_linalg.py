import functools

import numpy as np
import pytest
from matrix_support import adjoint, check_slope, check_table, positive, quick_jit
from support import assert_close, data, run_python

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.numpy import linalg

A, TALL, SPD = data(2, 4, 4, dtype="complex128"), data(5, 3, dtype="float64"), positive(2, 3, 3, dtype="complex128")
LOW_RANK = np.outer([1.0, 2, 3, 4], [1.0, 0, 2])
SAME_AS_NUMPY = {
    "cholesky": lambda m: [m.cholesky(SPD), m.cholesky(SPD, upper=True)],
    "qr": lambda m: [m.qr(TALL, mode) for mode in ("reduced", "complete", "r", "raw")],
    "eigvalsh": lambda m: [m.eigvalsh(SPD), m.eigh(SPD).eigenvalues, abs(m.eigh(SPD).eigenvectors)],
    "eig": lambda m: [m.eigvals(A), abs(m.eig(A).eigenvectors)],
    "svd": lambda m: [m.svdvals(A), m.svd(TALL).S, m.svd(SPD - 5 * np.eye(3), hermitian=True).S],
    "solve": lambda m: [
        m.solve(A, A[0, 0]),
        m.solve(A[0], A),
        m.solve(A[:, None], A[None]),
        m.solve(np.eye(0), np.ones(0)),
    ],
    "inv": lambda m: [
        m.inv(A),
        m.tensorinv(A[0].reshape(4, 2, 2), 1),
        m.tensorsolve(A[0].reshape(2, 4, 2), A[1, 0], (0, 2)),
    ],
    "det": lambda m: [m.det(A[:, :n, :n]) for n in range(5)],
    "slogdet": lambda m: [m.slogdet(A), m.slogdet(np.zeros((2, 2))), m.slogdet(np.eye(0))],
    "cond": lambda m: [
        m.cond(TALL),
        m.cond(A, -2),
        m.cond(A, "fro"),
        m.cond(np.zeros((2, 2))),
        m.cond(np.ones((2, 2)), 1),
    ],
    "pinv": lambda m: [
        m.pinv(LOW_RANK),
        m.pinv(SPD, hermitian=True),
        m.pinv(A, rtol=np.array([0.0, 0.5])),
        m.pinv(np.ones((0, 2))),
    ],
    "lstsq": lambda m: [m.lstsq(TALL, TALL[:, 0] ** 2), m.lstsq(LOW_RANK, np.eye(4))[::2]],
    "rank": lambda m: [
        m.matrix_rank(LOW_RANK),
        m.matrix_rank(100 * A, rtol=0.5),
        m.matrix_rank(100 * A, tol=0.5),
        m.matrix_rank(np.zeros(2)),
    ],
    "power": lambda m: [m.matrix_power(SPD / 4, n) for n in (-3, 0, 1, 6)],
    "multi_dot": lambda m: [m.multi_dot([TALL[:, 0], TALL, TALL.T, TALL]), m.multi_dot([TALL, TALL.T, TALL, TALL[0]])],
    "products": lambda m: [m.cross(TALL, TALL[::-1]), m.outer(TALL[0], TALL[1]), m.tensordot(A[0], A[1], axes=1)],
    "diagonals": lambda m: [m.diagonal(A, offset=1), m.trace(A, offset=-1)],
    "spectral norms": lambda m: [m.norm(A, order, (2, 0)) for order in (2, -2, "nuc")],
}


@pytest.mark.usefixtures("x64")
def test_agrees_with_numpy_under_strict_promotion():
    rows = {name: (functools.partial(call, linalg), call(np.linalg)) for name, call in SAME_AS_NUMPY.items()}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        check_table(rows)


@pytest.mark.usefixtures("x64")
def test_options_that_numpy_lacks():
    indefinite = SPD - 5 * np.eye(3)

    def rebuilt():
        u, s, vh = linalg.svd(indefinite, hermitian=True)
        return u * s[:, None] @ vh

    check_table(
        {
            "by qr": (lambda: linalg.slogdet(A, method="qr"), np.linalg.slogdet(A)),
            "one triangle": (
                lambda: linalg.eigvalsh(np.triu(SPD), "U", symmetrize_input=False),
                np.linalg.eigvalsh(SPD),
            ),
            "hermitian svd": (rebuilt, indefinite),
        }
    )
    assert linalg.lstsq(LOW_RANK, np.ones(4), numpy_resid=True)[1].shape == (0,)


def test_norms():
    x = data(2, 3, 4, dtype="complex64")
    for order in (None, 0, 1, 2, 3, -1.5, np.inf, -np.inf):
        assert_close(linalg.norm(x, order, 1, True), np.linalg.norm(x, order, 1, True))
        assert_close(linalg.vector_norm(x, ord=order or 2), np.linalg.vector_norm(x, ord=order or 2))
    for order in ("fro", 1, -1, np.inf, -np.inf):
        assert_close(linalg.norm(x, order, (2, 0)), np.linalg.norm(x, order, (2, 0)))
        assert_close(linalg.matrix_norm(x, ord=order), np.linalg.matrix_norm(x, ord=order))
    assert [float(linalg.norm(np.zeros(0), order)) for order in (1, 2, 3, np.inf)] == [0] * 4


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float64", 1e300)])
def test_norms_do_not_overflow_or_underflow(dtype, size, tier, x64):
    scales = np.array([size, 1 / size], dtype)
    x = np.array([3, 4], dtype) * scales[:, None]
    assert_close(np.asarray(linalg.norm(x, axis=1)) / scales, [5, 5])
    assert_close(np.asarray(linalg.norm(x, 3, axis=1)) / scales, [91 ** (1 / 3)] * 2)
    assert_close(linalg.norm(np.array([[np.inf, 1], [np.nan, 1], [0, 0]], dtype), axis=1), [np.inf, np.nan, 0])


def test_norm_has_a_zero_gradient_at_zero():
    assert_close(jax.grad(linalg.norm)(jnp.zeros(2)), [0, 0])


def test_norm_loads_no_lapack():
    code = "import sys, mini_jax as m; print(m.jit(m.numpy.linalg.norm)(m.numpy.ones(4)), 'scipy' in sys.modules)"
    assert run_python(code=code).stdout.split() == ["2.0", "False"]


def test_small_determinants_are_exact_on_integers_and_stable():
    whole = data(200, 3, 3, dtype="int32")
    np.testing.assert_array_equal(linalg.det(whole), np.linalg.det(whole).round())
    assert float(linalg.det(5000 + np.eye(3))) == pytest.approx(15001, rel=1e-3)
    assert float(linalg.det(np.array([[2e19, 2e19], [2e19, 2.1e19]]))) == pytest.approx(2e37, rel=1e-4)
    assert float(linalg.det(np.diag([1e30, 1e30, 1e-30, 1e-30]))) == pytest.approx(1, rel=1e-4)


def cofactors(a):
    minors = [np.linalg.det(np.delete(np.delete(a, i, 0), j, 1)) * (-1) ** (i + j) for i, j in np.ndindex(a.shape)]
    return np.reshape(minors, a.shape)


@pytest.mark.usefixtures("x64")
def test_derivatives_of_det_hold_at_every_rank():
    x, v = data(4, 4, dtype="float64"), data(4, 4, dtype="float64", seed=1)
    slopes = quick_jit(lambda a: jax.jvp(jax.grad(linalg.det), (a,), (v,)))
    for a in (
        x,
        np.eye(4),
        np.eye(4, k=1),
        np.zeros((4, 4)),
        x[:, :3] @ x[:3],
        x[:, :2] @ x[:2],
        np.diag([1.0, 1, 0, 0]),
    ):
        assert_close(slopes(a), [cofactors(a), (cofactors(a + 1e-5 * v) - cofactors(a - 1e-5 * v)) / 2e-5], 1e-7)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("fun", "x"),
    [
        (lambda a: jnp.stack([part.astype(complex) for part in linalg.slogdet(a)]), A[0]),
        (lambda a: linalg.pinv(a), np.eye(2, 3) * 1j),
        (lambda a: linalg.lstsq(a[:, :2], a[:, 2])[0], np.eye(4, 3) * 1j + np.eye(4, 3, 2)),
        (lambda a: linalg.qr(a).R, adjoint(A[0, :, :2])),
        (lambda a: linalg.eigh(a).eigenvectors[:, 2] ** 2, np.diag([1.0, 1, 2])),
        (lambda a: (lambda rest: rest @ rest.T)(linalg.svd(a).U[:, 3:]), TALL),
        (lambda a: linalg.eig(a).eigenvectors ** 2, A[0].real),
        (jax.grad(lambda a: linalg.solve(a, a[0] ** 2).sum()), A[0].real),
    ],
    ids="slogdet pinv lstsq wide-qr lone-eigenvector null-space eig solve-twice".split(),
)
def test_derivatives(fun, x):
    check_slope(fun, x)


@pytest.mark.usefixtures("x64")
def test_many_tiny_solves():
    a, b = data(256, 3, 3, dtype="float64"), data(256, 3, 1, dtype="float64")
    a[0], a[1] = np.eye(3)[::-1], np.ones((3, 3))
    x, pull = jax.vjp(lambda b: linalg.solve(a, b), b)
    regular = np.arange(256) != 1
    assert_close(np.asarray(x)[regular], np.linalg.solve(a[regular], b[regular]), 1e-9)
    assert_close(np.asarray(pull(b)[0])[regular], np.linalg.solve(adjoint(a[regular]), b[regular]), 1e-9)
    assert not np.isfinite(np.asarray(x)[1]).all()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.inv(TALL), ValueError, r"inv takes a square matrix.*\(5, 3\)"),
        (lambda: linalg.solve(A, np.ones((3, 4, 1))), ValueError, "batch axes"),
        (lambda: linalg.solve(A, np.ones((2, 4))), ValueError, "batch of vectors"),
        (lambda: linalg.lstsq(TALL, np.ones(3)), ValueError, "as many rows"),
        (lambda: linalg.norm(np.ones(2), "inf"), ValueError, "without quotes"),
        (lambda: linalg.norm(TALL, 3), ValueError, "matrix norm"),
        (lambda: linalg.norm(A, 1), ValueError, "one axis"),
        (lambda: linalg.qr(TALL, "thin"), ValueError, "mode"),
        (lambda: linalg.eigh(A, "X"), ValueError, "UPLO"),
        (lambda: linalg.pinv(TALL, 0.1, rcond=0.1), ValueError, "just one"),
        (lambda: linalg.matrix_power(A, 0.5), TypeError, "integer"),
        (lambda: linalg.det([[1.0]]), TypeError, "list"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()
