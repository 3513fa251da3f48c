import functools

import numpy as np
import pytest
import scipy.sparse.linalg
from support import assert_close, data

import mini_jax as jax
from mini_jax import numpy as jnp
from mini_jax.scipy.sparse import linalg

SOLVERS = {
    "cg": linalg.cg,
    "bicgstab": linalg.bicgstab,
    "gmres": functools.partial(linalg.gmres, restart=4, solve_method="incremental"),
}
each_solver = pytest.mark.parametrize("name", SOLVERS)


def system(name, dtype):
    a = data(6, 6, dtype=dtype)
    return (a @ a.conj().T if name == "cg" else a) + 6 * np.eye(6, dtype=dtype), data(6, dtype=dtype)


@pytest.mark.usefixtures("x64")
@each_solver
def test_solution_and_gradient(name):
    a, b = system(name, "complex128")
    x, pull_back = jax.vjp(lambda b: SOLVERS[name](a, b, b, tol=1e-12, M=np.diag(1 / a.diagonal().real))[0], b)
    assert_close(x, np.linalg.solve(a, b), 1e-10)
    assert_close(pull_back(1e-30 * b)[0] * 1e30, np.linalg.solve(a.T, b), 1e-10)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("name", "options"), [("cg", {}), ("bicgstab", {}), ("gmres", {"restart": 2})])
def test_first_steps_match_scipy(name, options):
    a, b = system(name, "float64")
    options = {"maxiter": 2, "M": np.diag(1 / a.diagonal()), **options}
    assert_close(getattr(linalg, name)(a, b, **options)[0], getattr(scipy.sparse.linalg, name)(a, b, **options)[0])


@each_solver
def test_right_hand_sides_of_any_size(name):
    a, b = system(name, "float32")
    scales = np.float32([[0], [1e-30], [1], [1e30], [np.nan]])
    got = jax.vmap(lambda b: SOLVERS[name](a, b)[0])(scales * b)
    assert_close(got / np.where(scales == 0, 1, scales), np.sign(scales) * np.linalg.solve(a, b), 1e-4)


@each_solver
def test_pytrees_and_early_exact_solutions(name):
    x, _ = SOLVERS[name](lambda x: {"u": 2 * x["u"], "v": 2 * x["v"]}, {"u": 1.0, "v": np.int32([[2, 4]])}, tol=0)
    assert_close(x, {"u": 0.5, "v": np.float32([[1, 2]])})
    assert x["u"].weak_type


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.cg(jnp.ones((2, 3)), jnp.ones(3)), ValueError, "square"),
        (lambda: linalg.cg([[1.0]], jnp.ones(1)), TypeError, "function or a matrix"),
        (lambda: linalg.cg(jnp.eye(2), jnp.ones(2), jnp.ones(3)), ValueError, "x0 must have"),
        (lambda: linalg.bicgstab(jnp.sum, jnp.ones(2)), ValueError, r"A\(x\) must have"),
        (lambda: linalg.gmres(jnp.eye(2), jnp.ones(2), solve_method="qr"), ValueError, "solve_method"),
        (lambda: linalg.gmres(jnp.eye(2), jnp.ones(2), restart=0), ValueError, "at least 1"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("name", ["cg", "bicgstab", "gmres"])
def test_info_tells_success_from_failure(name):
    hard, b = np.diag(np.geomspace(1, 1e4, 30, dtype=np.float32)), np.ones(30, np.float32)
    matrices = np.stack([2 * np.eye(30, dtype=np.float32), hard, hard * np.nan])

    def loss(a):
        x, info = getattr(linalg, name)(a, b, maxiter=3, **({"restart": 2} if name == "gmres" else {}))
        return x.sum(), info

    assert jax.jit(jax.vmap(jax.grad(loss, has_aux=True)))(matrices)[1].tolist() == [0, 3, -1]


@pytest.mark.parametrize(
    "solve",
    [linalg.cg, linalg.bicgstab, SOLVERS["gmres"]],
    ids=SOLVERS,
)
def test_stagnation_and_systems_without_a_solution_are_reported(solve):
    shift, singular = np.roll(np.eye(30, dtype=np.float32), 1, 0), np.diag(np.arange(30, dtype=np.float32))
    infos = jax.vmap(lambda a: solve(a, jnp.eye(30)[0], maxiter=5)[1])(np.stack([shift, singular]))
    assert 0 not in infos.tolist()


def test_long_float16_vectors():
    x, info = linalg.cg(lambda x: 4 * x, jnp.ones(70_000, jnp.float16))
    assert x.dtype == jnp.float16 and (x == 0.25).all() and info == 0


def test_an_array_that_is_used_both_inside_and_outside_a_loop():
    x, info = linalg.gmres(jnp.eye(30) * 2, jnp.ones(30), restart=5)
    assert_close(x, np.full(30, 0.5, np.float32))
    assert info == 0
