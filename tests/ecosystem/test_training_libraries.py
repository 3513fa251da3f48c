import chex
import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.linen import fp8_ops
from flax.training import checkpoints
from jaxtyping import Array, Float, Key
from support import assert_close, data

import mini_jax

X = data(32, 3)
Y = X @ np.float32([[1], [-2], [0.5]])


def test_jax_is_mini_jax():
    assert jax.jit is mini_jax.jit and isinstance(optax.l2_loss(jnp.ones(1)), mini_jax.Array)


@pytest.mark.parametrize(
    "optimizer", [optax.adamw(0.1, weight_decay=0), optax.lbfgs(), optax.MultiSteps(optax.sgd(0.3), 2)]
)
def test_optax_minimises(optimizer):
    def loss(w):
        return optax.l2_loss(X @ w, Y).mean()

    @jax.jit
    def step(w, state):
        value, gradient = jax.value_and_grad(loss)(w)
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        updates, state = optax.with_extra_args_support(optimizer).update(gradient, state, w, **extra)
        return optax.apply_updates(w, updates), state

    w = jnp.zeros((3, 1))
    state = optimizer.init(w)
    for _ in range(200):
        w, state = step(w, state)
    assert_close(w[:, 0], np.float32([1, -2, 0.5]), 1e-2)


def test_chex_assertions_and_fakes():
    @chex.chexify
    @jax.jit
    def checked(x):
        chex.assert_tree_all_finite(x)
        return x

    with pytest.raises(AssertionError):
        checked(jnp.array([jnp.nan]))
        checked.wait_checks()
    with chex.fake_pmap():
        assert_close(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jnp.ones(5)), np.full(5, 5))
    with chex.restrict_backends(forbidden=["cpu"]), pytest.raises(RuntimeError, match="forbidden"):
        jax.jit(lambda x: x + 1)(1)


def test_linen_scan_remat_batch_norm_and_serialization():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            cell = nn.scan(nn.remat(nn.GRUCell), variable_broadcast="params", split_rngs={"params": False}, in_axes=1)
            hidden, _ = cell(4)(jnp.zeros((len(x), 4)), x[..., None])
            return nn.Dense(1)(nn.Dropout(0.1, deterministic=False)(nn.BatchNorm(use_running_average=False)(hidden)))

    def loss(params):
        y, _ = Model().apply({**variables, "params": params}, X, rngs=jax.random.key(1), mutable="batch_stats")
        return ((y - Y) ** 2).mean()

    variables = Model().init(jax.random.key(0), X)
    assert_close(Model().lazy_init(jax.random.key(0), jax.ShapeDtypeStruct(X.shape, X.dtype)), variables)
    assert_close(serialization.from_bytes(variables, serialization.to_bytes(variables)), variables)
    before, gradient = jax.jit(jax.value_and_grad(loss))(variables["params"])
    assert loss(jax.tree.map(lambda p, g: p - 0.02 * g, variables["params"], gradient)) < before


def test_linen_fp8_statistics_accumulate_by_maximum():
    def used_twice(x):
        meta = jax.lax.convert_element_type(x, fp8_ops.fp32_max_grad)
        return sum(factor * jax.lax.convert_element_type(meta, jnp.float32) for factor in (2.0, 5.0))

    assert jax.grad(used_twice)(jnp.float32(1)) == jax.jit(jax.grad(used_twice))(jnp.float32(1)) == 5


def test_nnx_trains_and_lifts_transformations():
    model = nnx.Sequential(nnx.Linear(3, 8, rngs=nnx.Rngs(0)), nnx.gelu, nnx.Linear(8, 1, rngs=nnx.Rngs(1)))
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, gradient = nnx.value_and_grad(lambda m: ((m(X) - Y) ** 2).mean())(model)
        optimizer.update(model, gradient)
        return value

    assert [step(model, optimizer) for _ in range(150)][-1] < 0.02
    layers = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2))
    result = nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(jnp.asarray(X), layers)
    assert_close(result, X @ layers.kernel[0] @ layers.kernel[1])


def test_einops_and_jaxtyping():
    x = jnp.asarray(data(2, 3, 4))
    assert_close(
        jax.jit(lambda x: einops.reduce(x, "a b (c d) -> b a c", "max", d=2))(x),
        x.reshape(2, 3, 2, 2).max(-1).swapaxes(0, 1),
    )
    assert isinstance(x, Float[Array, "a b 4"]) and not isinstance(x, Float[Array, "a a 4"])
    assert isinstance(jax.random.key(0), Key[Array, ""])


def test_nnx_dropout_eagerly_and_compiled():
    layer = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    for y in layer(jnp.ones(100)), nnx.jit(lambda layer, x: layer(x))(layer, jnp.ones(100)):
        assert set(y.tolist()) == {0, 2}


def test_orbax_and_flax_restore_what_they_saved(tmp_path):
    state = {"weights": jnp.asarray(X), "step": jnp.int32(3), "half": jnp.ones(2, jnp.bfloat16)}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "orbax", state)
    assert isinstance(restored["weights"], mini_jax.Array) and restored["half"].dtype == jnp.bfloat16
    assert_close(restored, state)
    checkpoints.save_checkpoint(tmp_path / "flax", state, step=1)
    assert_close(checkpoints.restore_checkpoint(tmp_path / "flax", state), state)
