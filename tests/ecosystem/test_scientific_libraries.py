import blackjax
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optimistix
import pytest
import scipy.sparse
from numpyro.infer import MCMC, NUTS, SVI, TraceGraph_ELBO, autoguide
from numpyro.infer.inspect import get_dependencies
from support import assert_close, data


def test_equinox_filters_and_runtime_errors():
    model, x = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0)), data(5, 3)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda m: eqx.filter_vmap(m)(x).sum()))(model)
    assert_close(gradient.layers[-1].bias, np.float32([5]))
    assert eqx.filter_jvp(lambda y: (2 * y, jnp.ones(1)), (jnp.float32(1),), (jnp.float32(1),))[1] == (2, None)
    guarded = eqx.filter_jit(jax.vmap(lambda y: eqx.error_if(y, y < 0, "a negative value")))
    assert_close(guarded(jnp.ones(2)), np.ones(2))
    with pytest.raises(eqx.EquinoxRuntimeError, match="a negative value"):
        guarded(jnp.array([1.0, -1.0]))


def test_equinox_noinline():
    cube = eqx.internal.noinline(lambda x: x**3)
    assert_close(jax.jit(jax.value_and_grad(cube))(jnp.float32(2)), (8, 12))


@pytest.mark.parametrize("solver", [lineax.LU(), lineax.GMRES(1e-6, 1e-6)])
def test_lineax_solves_and_differentiates(solver):
    a, b = jnp.asarray(data(3, 3) + 4 * np.eye(3)), jnp.asarray(data(2, 3))

    def solve(a, b):
        return lineax.linear_solve(lineax.MatrixLinearOperator(a), b, solver).value

    assert_close(jax.vmap(solve, (None, 0))(a, b), np.linalg.solve(a, b.T).T, 1e-4)
    assert_close(jax.jacrev(solve, (0, 1))(a, b[0]), jax.jacrev(jnp.linalg.solve, (0, 1))(a, b[0]), 1e-4)


def test_optimistix_differentiates_a_root():
    def cube_root(a):
        return optimistix.root_find(lambda x, a: x**3 - a, optimistix.Newton(1e-6, 1e-6), jnp.float32(1), a).value

    assert_close(
        jax.vmap(jax.value_and_grad(cube_root))(jnp.array([8.0, 27.0])),
        (np.array([2, 3]), 1 / np.array([12, 27])),
        1e-4,
    )


@pytest.mark.parametrize("adjoint", [diffrax.RecursiveCheckpointAdjoint(), diffrax.BacksolveAdjoint()])
def test_diffrax_differentiates_a_decay(adjoint):
    def final(rate):
        term, steps = diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.PIDController(1e-6, 1e-6)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, rate, stepsize_controller=steps, adjoint=adjoint
        ).ys[0]

    rates = jnp.array([0.5, 2.0])
    assert_close(jax.vmap(jax.grad(final))(rates), -np.exp(-np.asarray(rates)), 1e-3)


def test_diffrax_solves_a_stiff_equation():
    term, steps = diffrax.ODETerm(lambda t, y, _: -50 * (y - 1)), diffrax.PIDController(1e-4, 1e-4)
    assert_close(
        diffrax.diffeqsolve(term, diffrax.Kvaerno3(), 0, 1, 0.1, 0.0, stepsize_controller=steps).ys[0], 1, 1e-3
    )


def test_numpyro_finds_a_conjugate_posterior():
    observed = 2 + data(15)

    def model():
        mean = numpyro.sample("mean", dist.Normal(0, 1))
        with numpyro.plate("rows", len(observed)):
            numpyro.sample("x", dist.Normal(mean, 1), obs=observed)

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=800, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = mcmc.get_samples()["mean"]
    assert_close([draws.mean(), draws.std()], [observed.sum() / 16, 0.25], 0.05)
    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.02), TraceGraph_ELBO(8))
    assert_close(svi.run(jax.random.key(0), 600, progress_bar=False).params["mean_auto_loc"], observed.sum() / 16, 0.05)
    assert set(get_dependencies(model)["prior_dependencies"]["x"]) == {"x", "mean"}


def test_numpyro_sparse_adjacency_matches_dense():
    path = np.float32([[0, 1, 0], [1, 0, 1], [0, 1, 0]])
    sparse, dense = (
        dist.CAR(0.0, 0.5, 2.0, scipy.sparse.csr_matrix(path), is_sparse=True),
        dist.CAR(0.0, 0.5, 2.0, path),
    )
    assert_close(sparse.log_prob(jnp.asarray(data(3))), dense.log_prob(jnp.asarray(data(3))), 1e-4)


def test_blackjax_samples_a_gaussian():
    def log_density(x):
        return jax.scipy.stats.norm.logpdf(x["a"], 3.0, 2.0).sum()

    (state, settings), _ = blackjax.window_adaptation(blackjax.nuts, log_density).run(
        jax.random.key(0), {"a": jnp.zeros(2)}, 200
    )
    step = blackjax.nuts(log_density, **settings).step
    _, draws = jax.lax.scan(
        lambda s, key: (new := step(key, s)[0], new.position["a"]), state, jax.random.split(jax.random.key(1), 1500)
    )
    assert_close([draws.mean(), draws.std()], [3, 2], 0.06)
