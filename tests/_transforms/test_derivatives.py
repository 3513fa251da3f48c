import numpy as np
import pytest
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax.test_util import check_grads

A, X = data(2, 3), data(3)


def test_grad_of_trees_with_aux_and_several_argnums(tier):
    def loss(params, unused, x, *, scale):
        y = params["a"] @ x
        return scale * (y**2).sum(), {"y": y, "note": "kept"}

    (value, aux), (by_x, by_params) = jax.value_and_grad(loss, (2, 0), has_aux=True)({"a": A}, "text", X, scale=0.5)
    y = A @ X
    assert aux.pop("note") == "kept"
    assert_close([value, aux, by_x, by_params], [y @ y / 2, y, A.T @ y, np.outer(y, X)])


def test_higher_orders_do_not_confuse_perturbations():
    assert_close(jax.grad(jax.grad(jax.grad(jnp.sin)))(1.0), -np.cos(1))
    assert jax.grad(lambda x: x * jax.grad(lambda y: x + y)(1.0))(1.0) == 1
    assert jax.jvp(lambda x: jax.jvp(lambda y: x * y, (2.0,), (1.0,))[1], (3.0,), (1.0,))[1] == 1


def test_python_may_branch_on_values_under_grad():
    assert [jax.grad(lambda x: x**2 if x > 0 else -x)(x) for x in (3.0, -3.0)] == [6, -1]


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians_of_trees(jacobian):
    result, aux = jacobian(lambda a, x: ({"y": a @ x, "fixed": 1.0}, x.sum()), (0, 1), has_aux=True)(A, X)
    assert_close([result["y"], aux], [np.eye(2)[:, :, None] * X, A, X.sum()])
    assert_close(result["fixed"], [np.zeros((2, 3)), np.zeros(3)])


def test_hessian():
    assert_close(jax.hessian(lambda x: ((A @ x) ** 2).sum())(X), 2 * A.T @ A)


def test_complex_derivatives():
    z = np.complex64(1 + 2j)
    for derivative in (jax.grad, jax.jacfwd, jax.jacrev):
        assert_close(derivative(jnp.sin, holomorphic=True)(z), np.cos(z))
    assert_close(jax.grad(lambda z: jnp.abs(z) ** 2)(z), 2 * z.conjugate())


def test_linearize_vjp_and_transpose_pass_through_jit():
    _, push = jax.linearize(lambda x: jnp.exp(A @ x), X)
    _, pull = jax.jit(lambda x: jax.vjp(lambda x: jnp.exp(A @ x), x))(X)
    jacobian, v = np.exp(A @ X)[:, None] * A, data(2)
    assert_close(jax.jit(lambda f: f(X))(push), jacobian @ X)
    assert_close([pull(v), jax.linear_transpose(push, X)(v)], [v @ jacobian] * 2)


def test_a_long_eager_chain_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = x * 1.0 + 0.0
        return x

    assert jax.grad(chain)(1.0) == 1


def test_check_grads_finds_a_wrong_rule():
    wrong = jax.custom_jvp(jnp.sin)
    wrong.defjvps(lambda t, y, x: t * jax.lax.stop_gradient(jnp.cos(x)))
    check_grads(wrong, (1.0,), 1, eps=1e-2)
    for modes in ("fwd", "rev"):
        with pytest.raises(AssertionError):
            check_grads(wrong, (1.0,), 2, modes, eps=1e-2)


def test_ravel_pytree():
    tree = {"a": np.float16([[1, 2]]), "b": (np.int32(3), np.float32([4]))}
    flat, unravel = jax.flatten_util.ravel_pytree(tree)
    assert_close(flat, np.float32([1, 2, 3, 4]))
    assert jax.tree.map(jax.typeof, unravel(flat)) == jax.tree.map(jax.typeof, tree)
