"""Libraries that read programs, or bring a `Trace` of their own."""

import logging

import equinox as eqx
import equinox.internal as eqxi
import folx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import quax
from aqt.jax.v2 import config
from aqt.jax.v2.flax.aqt_flax import AqtEinsum
from jax import lax
from numpyro.ops.provenance import eval_provenance
from quax.examples import lora, named, prng, unitful, zero

X = np.array([[0.9, 0.2, 0.3], [0.1, 0.8, 0.25], [0.35, 0.15, 0.7]], np.float32)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)


WAVE_FUNCTIONS = {
    "broadcasting": lambda x: jnp.sum(jnp.tanh(x * x[0] + x.mean(1, keepdims=True))),
    "distances": lambda x: jnp.sum(1 / jnp.linalg.norm(x[:, None] - x + jnp.eye(3)[..., None], axis=-1)),
    "activations": lambda x: jnp.sum(jax.nn.softmax(x) * jax.nn.softplus(x) * jnp.where(x > 0.5, jax.nn.gelu(x), x)),
    "matrices": lambda x: jnp.linalg.slogdet(x)[1] + jnp.linalg.det(x) + jnp.linalg.inv(x).sum() + jnp.log2(x).sum(),
    "a scan": lambda x: lax.scan(lambda c, row: (jnp.sin(c * row), None), x, X)[0].sum(),
}


@pytest.mark.parametrize("sparsity", [0, 6])
@pytest.mark.parametrize("name", WAVE_FUNCTIONS)
def test_folx_knows_every_equation(name, sparsity, caplog):
    fun = WAVE_FUNCTIONS[name]
    with caplog.at_level(logging.WARNING):
        found = folx.forward_laplacian(fun, sparsity)(X)
    assert "not in registry" not in caplog.text
    assert_close(found.laplacian, jnp.trace(jax.jit(jax.hessian(fun))(X).reshape(9, 9)))


def test_quax_keeps_a_low_rank_array_through_control_flow_and_derivatives():
    weight = lora.LoraArray(jnp.asarray(X), rank=2, allow_materialise=False, key=jax.random.key(0))
    weight = eqx.tree_at(lambda w: w.b, weight, jnp.ones_like(weight.b))

    def fun(w, v):
        v = lax.scan(lambda v, _: (jax.nn.relu(w @ v), None), v, length=2)[0]
        v = lax.while_loop(lambda v: v.sum() < 0, lambda v: w @ v, v)
        return lax.cond(v[0] > 0, lambda: jax.jit(jnp.matmul)(w, v), lambda: v).sum()

    dense = X + weight.a @ weight.b
    assert_close(quax.quaxify(fun)(weight, X[0]), fun(dense, X[0]))
    assert_close(jax.jit(jax.grad(quax.quaxify(fun), 1))(weight, X[0]), jax.grad(fun, 1)(dense, X[0]))
    assert_close(quax.quaxify(jax.vmap(jnp.matmul, (None, 0)))(weight, X), X @ dense.T)


def test_quax_examples_see_the_primitives_that_they_have_rules_for():
    nothing = quax.quaxify(lambda z: (z * X)[1:] @ X)(zero.Zero((3, 3), jnp.float32))
    assert isinstance(nothing, zero.Zero) and nothing.shape == (2, 3)
    area = quax.quaxify(lambda a: a * a + a**2)(unitful.Unitful(jnp.asarray(X), unitful.meters))
    assert area.units == {unitful.meters: 2}
    assert_close(prng.uniform(prng.ThreeFry(7), (3,)), jax.random.uniform(jax.random.key(7), (3,)))
    rows, columns = named.Axis(3), named.Axis(3)
    matrix = named.NamedArray(jnp.asarray(X), (rows, columns))
    assert quax.quaxify(jnp.matmul)(matrix, named.NamedArray(jnp.asarray(X[0]), (columns,))).axes == (rows,)


def test_aqt_puts_its_own_product_into_einsum():
    layer = AqtEinsum(config.fully_quantized(use_stochastic_rounding=False))
    found = layer.apply({}, "ij,kj->ki", X, X[:2], rngs={"params": jax.random.key(0)})
    assert 0 < np.abs(found - X[:2] @ X.T).max() < 0.02


def perceptron():
    model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([4, 2], activation=jax.nn.gelu)(x)))
    return model, model.init(jax.random.key(0), X)


def test_haiku_draws_a_graph():
    model, params = perceptron()
    for draw in (hk.to_dot, hk.experimental.abstract_to_dot):
        graph = draw(jax.jit(model.apply))(params, X)
        assert graph.count("dot_general") == 2 and "jit (" in graph
    assert "linear_1" in hk.to_dot(model.apply)(params, X)


def test_haiku_finds_modules_by_the_name_stack():
    model, params = perceptron()
    info = hk.experimental.jaxpr_info.make_model_info(model.apply, compute_flops=lambda eqn, _: 1)(params, X)
    (mlp,) = [expression.submodule for expression in info.expressions]
    assert mlp.name == "mlp" and mlp.total_param_size == 26
    assert {"linear_0", "linear_1"} <= {e.submodule.name for e in mlp.expressions if e.submodule}


def test_haiku_tabulates_a_pmapped_function():
    model, params = perceptron()
    mapped = jax.pmap(lambda params, x: model.apply(params, x), in_axes=(None, 0))
    mapped(params, X[None])
    assert "linear_1" in hk.experimental.tabulate(mapped)(params, X[None])


def test_equinox_finalises_its_primitives_at_every_depth():
    def fun(x):
        return lax.scan(lambda c, row: (jax.nn.relu(eqxi.nonbatchable(c)) + row, eqxi.unvmap_any(c > 0)), x[0], x)

    program = eqxi.finalise_jaxpr(jax.make_jaxpr(jax.jit(fun))(X))
    assert "nonbatchable" not in str(program) and "unvmap" not in str(program)
    assert_close(jax.extend.core.jaxpr_as_fun(program)(X)[0], fun(X)[0])


def test_numpyro_follows_inputs_through_calls():
    def fun(x, y, z):
        return jax.jit(lambda a, b: (jnp.linalg.norm(a), b))(x + y, z)

    assert eval_provenance(fun, x=X, y=X[0], z=1.0) == ({"x", "y"}, {"z"})
