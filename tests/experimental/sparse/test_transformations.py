"""`sparsify` through programs, and derivatives by stored values."""

import numpy as np
import pytest
from sparse_support import densely, messy
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import lax
from mini_jax.experimental import sparse
from mini_jax.experimental.sparse import BCOO, CSC, sparsify

PROGRAMS = {
    "jit": lambda a, v: jax.jit(lambda b: jnp.sin(b) @ (a.T @ v[:3]))(a),
    "cond": lambda a, v: lax.cond(v[0] > 0, lambda b: b * v, lambda b: b[::-1], a),
    "while": lambda a, v: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] * v), (0, a))[1],
    "scan": lambda a, v: lax.scan(lambda x, row: (a.T @ (a @ x) + row, 2 * row), v, a),
    "checkpoint": lambda a, v: jax.checkpoint(lambda b: jnp.tanh(b) @ v)(a),
    "vmap": lambda a, v: jax.vmap(lambda row: row @ v)(a),
    "grad": lambda a, v: jax.grad(lambda v: jnp.sin(a @ v).sum())(v),
    "todense": lambda a, v: jnp.cos(sparse.todense(a)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("use_tracer", [False, True])
def test_programs_run_on_sparse_arguments(name, use_tracer):
    (a, x), v = messy((3, 4), 1), jnp.asarray(data(4))
    assert_close(densely([sparsify(PROGRAMS[name], use_tracer)(a, v)]), [PROGRAMS[name](jnp.asarray(x), v)], 1e-4)


def test_a_custom_derivative_is_kept():
    rounded = jax.custom_jvp(jnp.floor)
    rounded.defjvps(lambda tangent, out, x: 3 * tangent)
    found = sparse.grad(lambda a: sparsify(rounded)(a).sum())(messy((3, 4))[0])
    assert found.data.tolist() == [3, 0, 3, 3, 0, 3, 3]


def test_a_sparse_array_from_outside_meets_a_traced_one():
    (a, x), (b, y) = messy((3, 4)), messy((4, 3), seed=1)
    assert_close(sparsify(lambda a: b @ a, use_tracer=True)(a).todense(), y @ x, 1e-5)


@pytest.mark.parametrize("cls", [BCOO, CSC])
def test_derivatives_have_the_pattern_of_the_argument(cls):
    x, v = messy((3, 4))[1], data(4)
    arguments = {"a": cls.fromdense(x), "v": v}

    def fun(scale, p):
        return jnp.sin(scale * p["a"] @ p["v"]), "aux"

    def total(scale, p):
        return fun(scale, p)[0].sum()

    def masked(scale, p):
        return scale, p | {"a": p["a"] * (x != 0)}

    dense = {"a": x, "v": v}
    value, gradient = sparse.value_and_grad(total, (0, 1))(2.0, arguments)
    assert type(gradient[1]["a"]) is cls
    assert_close(densely([value, gradient]), [total(2.0, dense), masked(*jax.grad(total, (0, 1))(2.0, dense))], 1e-5)
    wanted = masked(0, jax.jacrev(fun, 1, has_aux=True)(2.0, dense)[0])[1]
    for jacobian in (sparse.jacfwd, sparse.jacrev):
        blocks, aux = jacobian(fun, -1, has_aux=True)(2.0, arguments)
        assert (aux, blocks["a"].n_batch) == ("aux", 1)
        assert_close(densely(blocks), wanted, 1e-5)


def test_the_jacobian_of_a_product_with_a_matrix_is_that_matrix():
    mat = sparse.eye(50, k=1, sparse_format="csr")
    found = sparse.sparse_jacobian(lambda v: mat @ v)(jnp.ones(50))
    np.testing.assert_array_equal(found.indices, mat.to_bcoo().indices)
