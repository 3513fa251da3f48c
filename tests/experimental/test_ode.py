import numpy as np
import pytest
from support import assert_close

import mini_jax as jax
from mini_jax import numpy as jnp
from mini_jax.experimental.ode import odeint


def spring(state, t, rate):
    return {"x": state["v"], "v": -(rate**2) * state["x"]}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("end", [10, -10])
def test_an_oscillator_in_either_direction(end):
    t = np.linspace(0, end, 101)
    got = odeint(spring, {"x": 1, "v": 0}, t, 2.0, rtol=1e-10, atol=1e-10)
    assert_close(got, {"x": np.cos(2 * t), "v": -2 * np.sin(2 * t)}, 1e-8)


@pytest.mark.usefixtures("x64")
def test_gradients_match_the_closed_form():
    def numeric(y0, t, rate, closed_over):
        return odeint(lambda y, t, rate, n: n * closed_over * rate * t * y, y0, t, rate, 2)

    def exact(y0, t, rate, closed_over):
        return y0 * jnp.exp(closed_over * rate * (t**2 - t[0] ** 2))

    args, weights = (0.5 + 1j, np.array([0.2, 0.7, 0.7, 1.1]), -1 + 2j, 0.8), np.array([1, 2j, -1, 3])
    assert_close(*(jax.vjp(f, *args)[1](weights) for f in (numeric, exact)), 1e-6)


def test_the_gradient_at_an_equilibrium():
    slope = jax.grad(lambda y0: odeint(lambda y, t: jnp.sin(y), y0, np.float32([0, 5]))[1])(0.0)
    assert_close(slope, np.exp(5), 1e-4)


def test_jumps_and_the_end_of_the_domain():
    got = odeint(
        lambda y, t: jnp.stack([jnp.where(t < 300, 0, 1), jnp.sqrt(301 - t)]), jnp.zeros(2), np.float32([297, 301])
    )
    assert_close(got[1], [1, 16 / 3], 1e-3)


def test_what_is_not_reached_is_nan():
    blown_up = odeint(lambda y, t: y * y, 1.0, np.float32([0, 0.5, 2, 3]))
    assert_close(blown_up, [1, 2, np.nan, np.nan])
    assert_close(odeint(lambda y, t: -y, 1.0, np.float32([0, 1]), mxstep=5, hmax=0.1), [1, np.nan])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: odeint(lambda y, t: y, 1.0, 2.0), TypeError, "vector of real times"),
        (lambda: odeint(lambda y, t: t, jnp.ones(2), jnp.arange(2.0)), TypeError, "func returns 1"),
        (lambda: odeint(lambda y, t: 1j * y, 1.0, jnp.arange(2.0)), TypeError, "complex64"),
        (lambda: odeint(lambda y, t: y, 1.0, jnp.arange(2.0), hmax=0), ValueError, "must be positive"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_coarse_clock_gives_the_solution_or_nan():
    def at_the_end(start, span):
        return odeint(lambda y, t: 10 * jnp.array([y[1], -y[0]]), jnp.array([1.0, 0]), start + jnp.array([0, span]))[1]

    np.testing.assert_allclose(at_the_end(1e7, 4), [np.cos(40), -np.sin(40)], atol=1e-4)
    assert np.isnan(at_the_end(1e6, 1e5)).all()
