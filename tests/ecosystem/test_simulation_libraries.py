import brax.io.mjcf
import brax.spring.pipeline
import jax
import jax.numpy as jnp
import mujoco
import netket as nk
import numpy as np
import pennylane as qml
import pytest
from mujoco import mjx

BALL = """<mujoco><option timestep="0.01" gravity="0 0 -10"/><worldbody>
<body><freejoint/><geom size="0.1" contype="0" conaffinity="0"/></body></worldbody></mujoco>"""
STEPS, SPEEDS = 10, np.float32([0, 2])
HEIGHTS = 0.01 * STEPS * SPEEDS - 10 * 0.01**2 * STEPS * (STEPS + 1) / 2  # By the semi-implicit Euler method.


def test_mjx_throws_a_batch_of_balls_and_differentiates():
    model = mjx.put_model(mujoco.MjModel.from_xml_string(BALL))
    still = mjx.make_data(model)

    def height(speed):
        start = still.replace(qvel=still.qvel.at[2].set(speed))
        return jax.lax.fori_loop(0, STEPS, lambda _, data: mjx.step(model, data), start).qpos[2]

    heights, slopes = jax.jit(jax.vmap(lambda speed: jax.jvp(height, [speed], [jnp.ones(())])))(SPEEDS)
    np.testing.assert_allclose([heights, slopes], [HEIGHTS, [0.1, 0.1]], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Brax System")
def test_brax_throws_a_batch_of_balls():
    system, pipeline = brax.io.mjcf.loads(BALL), brax.spring.pipeline

    def height(speed):
        start = pipeline.init(system, system.init_q, jnp.zeros(6).at[2].set(speed))
        return jax.lax.fori_loop(0, STEPS, lambda _, state: pipeline.step(system, state, jnp.zeros(0)), start).q[2]

    np.testing.assert_allclose(jax.jit(jax.vmap(height))(SPEEDS), HEIGHTS, rtol=1e-4)


@jax.enable_x64()
def test_pennylane_differentiates_a_circuit():
    @qml.qnode(qml.device("default.qubit", wires=2), interface="jax")
    def circuit(angle):
        qml.RY(angle, 0)
        qml.CNOT([0, 1])
        return qml.expval(qml.PauliZ(1))

    angles = np.float32([0.3, 1.2])
    got = jax.jit(jax.vmap(jax.value_and_grad(circuit)))(angles)
    np.testing.assert_allclose(got, [np.cos(angles), -np.sin(angles)], rtol=1e-5)


@jax.enable_x64()
def test_netket_finds_a_ground_state():
    spins = nk.hilbert.Spin(0.5, 4)
    ising = nk.operator.IsingJax(spins, nk.graph.Chain(4), h=1.0)
    model = nk.models.RBM()
    state = nk.vqs.MCState(nk.sampler.MetropolisLocal(spins), model, n_samples=512, seed=0, sampler_seed=0)
    nk.driver.VMC_SR(ising, nk.optimizer.Sgd(0.05), variational_state=state, diag_shift=0.05).run(
        60, show_progress=False
    )
    exact = -2 * sum(np.sin(np.pi * (2 * k + 1) / 8) for k in range(4))
    np.testing.assert_allclose(state.expect(ising).mean, exact, rtol=0.02)
