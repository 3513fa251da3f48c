import pickle

import distrax
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import scipy.stats
from support import assert_close, data
from tensorflow_probability.substrates import jax as tfp

X = data(32, 3)
W = np.float32([[1], [-2], [0.5]])


def test_keras_fits_saves_and_loads(tmp_path):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse")
    model.fit(X, X @ W, batch_size=16, epochs=40, verbose=0)
    model.save(tmp_path / "line.keras")
    np.testing.assert_allclose(keras.saving.load_model(tmp_path / "line.keras").predict(X, verbose=0), X @ W, atol=0.01)


def test_haiku_keeps_state_through_its_transformations():
    def forward(xs):
        norm, cell = hk.BatchNorm(False, False, 0.0), hk.GRU(2)
        outputs, _ = hk.dynamic_unroll(cell, norm(xs, is_training=True)[:, None], cell.initial_state(1))
        return hk.remat(hk.Linear(1))(outputs).sum()

    model = hk.without_apply_rng(hk.transform_with_state(forward))
    params, state = pickle.loads(pickle.dumps(model.init(jax.random.key(0), X)))
    grads, state = jax.jit(jax.grad(model.apply, has_aux=True))(params, state, X)
    assert grads["linear"]["b"] == len(X)
    assert_close(state["batch_norm/~/mean_ema"]["average"][0], X.mean(0))


def test_tfp_samples_a_posterior():
    target = tfp.distributions.Normal(3.0, 0.5)
    kernel = tfp.mcmc.HamiltonianMonteCarlo(target.log_prob, step_size=0.25, num_leapfrog_steps=3)
    draws = tfp.mcmc.sample_chain(200, jnp.full(10, 3.0), kernel=kernel, trace_fn=None, seed=jax.random.key(0))
    np.testing.assert_allclose([draws.mean(), draws.std()], [3, 0.5], atol=0.05)


def test_distrax_inverts_a_function_by_its_program():
    log_normal = distrax.Transformed(distrax.Normal(0.0, 1.0), distrax.Lambda(lambda x: jnp.exp(2 * x)))
    x = data(4, low=0.5, high=2)
    assert_close(jax.jit(log_normal.log_prob)(x), scipy.stats.lognorm.logpdf(x, 2).astype(np.float32))
