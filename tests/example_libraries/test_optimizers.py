import pickle

import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
from mini_jax import numpy as jnp
from mini_jax.example_libraries import optimizers

ROOT = 0.1**-0.5
# Each optimizer, and how far its first two steps go against a constant gradient of 2, in step sizes.
OPTIMIZERS = [
    (optimizers.sgd(0.01), 2 + 2),
    (optimizers.momentum(0.01, 0.5), 2 + 3),
    (optimizers.nesterov(0.01, 0.5), 3 + 3.5),
    (optimizers.adagrad(0.01), 0.1 + 0.09 + 0.1 * 0.5**0.5),
    (optimizers.sm3(0.01), 0.1 + 0.09 + 0.1 * 0.5**0.5),
    (optimizers.rmsprop(0.01), ROOT + 0.19**-0.5),
    (optimizers.rmsprop_momentum(0.01), 1.9 * ROOT + 0.19**-0.5),
    (optimizers.adam(0.01), 1 + 1),
    (optimizers.adamax(optimizers.constant(0.01)), 1 + 1),
]
PARAMS = {"w": jnp.zeros((2, 3)), "b": [jnp.zeros(())]}


@pytest.mark.parametrize(("optimizer", "distance"), OPTIMIZERS)
def test_first_steps(optimizer, distance):
    init, update, get_params = optimizer
    state, update = init(PARAMS), jax.jit(update)
    for step in range(2):
        state = update(step, jax.tree.map(lambda x: x + 2, PARAMS), state)
    assert_close(get_params(state), jax.tree.map(lambda x: x - 0.01 * distance, PARAMS), 1e-6)


def test_a_state_can_be_saved():
    state = optimizers.adam(0.1).init_fn({"w": jnp.arange(3.0)})
    restored = optimizers.pack_optimizer_state(pickle.loads(pickle.dumps(optimizers.unpack_optimizer_state(state))))
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    assert_close(restored, state)


@pytest.mark.parametrize(
    ("schedule", "want"),
    [
        (optimizers.exponential_decay(8, 2, 0.25), [8, 4, 2, 1]),
        (optimizers.inverse_time_decay(6, 2, 2), [6, 3, 2, 1.5]),
        (optimizers.inverse_time_decay(6, 2, 2, staircase=True), [6, 6, 2, 2]),
        (optimizers.polynomial_decay(5, 2, 1, power=2), [5, 2, 1, 1]),
        (optimizers.piecewise_constant([0, 2], [3, 2, 1]), [3, 2, 2, 1]),
    ],
)
def test_schedules(schedule, want):
    assert [float(schedule(step)) for step in range(4)] == pytest.approx(want)


def test_clipping():
    grads = [jnp.array([3.0]), jnp.array(4.0)]
    assert optimizers.l2_norm(grads) == 5
    assert_close(optimizers.clip_grads(grads, 1.0), [np.array([0.6]), 0.8])
    assert_close(optimizers.clip_grads(grads, 9.0), grads)


def test_mistakes_are_explained():
    init, update, _ = optimizers.sgd(0.1)
    with pytest.raises(TypeError, match="gradient"):
        update(0, {"w": PARAMS["w"]}, init(PARAMS))
    with pytest.raises(TypeError, match="one number"):
        optimizers.sgd([0.1, 0.2])
    with pytest.raises(ValueError, match="longer by one"):
        optimizers.piecewise_constant([1], [2])
