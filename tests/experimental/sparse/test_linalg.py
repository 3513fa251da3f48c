import numpy as np
import pytest
import scipy.sparse
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.experimental.sparse import BCOO, BCSR
from mini_jax.experimental.sparse.linalg import lobpcg_standard, spsolve


def solve(a, b, **options):
    return spsolve(a.data, a.indices, a.indptr, b, **options)


def system(dtype):
    return np.where(data(5, 5, dtype=bool), data(5, 5, dtype=dtype), 0) + 4 * np.eye(5, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_solutions_and_their_derivatives(dtype):
    x, b = system(dtype), data(5, dtype=dtype)

    def derivatives(fun):
        return jax.value_and_grad(lambda x, b: abs(fun(x, b)).sum(), (0, 1))(x, b)

    found = derivatives(lambda x, b: solve(BCSR.fromdense(x, nse=30), b))
    assert_close(found, derivatives(lambda y, b: jnp.linalg.solve(y * (x != 0), b)), 1e-5)


def test_batches_of_matrices_and_of_vectors():
    x, b = np.stack([system("float32"), system("float32").T]), data(3, 5)
    found = jax.jit(jax.vmap(jax.vmap(solve, (None, 0)), (0, None)))(BCSR.fromdense(x, n_batch=1), b)
    assert_close(found, np.linalg.solve(x, b.T).transpose(0, 2, 1), 1e-5)


def test_duplicates_add_up_and_bad_scales_are_no_obstacle():
    assert_close(
        spsolve(np.float32([1, 1, 1e-30, np.nan]), [0, 0, 1, 2], [0, 2, 3], np.float32([4, 1e-30])), np.float32([2, 1])
    )


NEUMANN = scipy.sparse.csgraph.laplacian(scipy.sparse.diags([np.arange(1, 40) % 7 + 1.0] * 2, [-1, 1]))


@pytest.mark.parametrize("x", [np.diag([1.0, 0]), np.arange(1.0, 10).reshape(3, 3), NEUMANN.toarray()])
def test_a_singular_system_is_an_error(x):
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        solve(BCSR.fromdense(x), data(len(x)))
    with pytest.raises(Exception, match="singular"):
        jax.jit(solve)(BCSR.fromdense(x), data(len(x))).block_until_ready()


@pytest.mark.parametrize("form", [jnp.asarray, BCOO.fromdense])
def test_the_largest_eigenpairs(form):
    x = np.diag(np.linspace(-3, 2, 40)).astype("float32") + 0.1 * (np.eye(40, k=1) + np.eye(40, k=-1)).astype("float32")
    values, vectors, count = lobpcg_standard(form(x), data(40, 3))
    assert count < 100
    assert_close([values, x @ vectors], [np.linalg.eigvalsh(x)[:-4:-1], vectors * values], 1e-4)


def test_mistakes():
    with pytest.raises(ValueError, match="column 2"):
        spsolve(np.ones(3), [0, 1, 2], [0, 1, 3], np.ones(2))
    with pytest.raises(ValueError, match="one element fewer"):
        solve(BCSR.fromdense(np.eye(2)), np.ones(3))
    with pytest.raises(ValueError, match=r"5 \* k < n"):
        lobpcg_standard(np.eye(5), np.ones((5, 1)))
    with pytest.raises(ValueError, match="must keep the shape"):
        lobpcg_standard(lambda x: x[1:], np.ones((6, 1)))
