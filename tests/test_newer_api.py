"""The names and parameters that JAX has gained since 0.10.2, outside `lax`'s elementwise functions."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from support import assert_close, data

import mini_jax as jax
import mini_jax.numpy as jnp
from mini_jax import P, lax, random
from mini_jax._xla import profiling
from mini_jax.scipy import special, stats

X, ROWS = data(4, 6), np.array([3, 0, 1, 1])
GATHER, SCATTER = lax.GatherDimensionNumbers((1,), (0,), (0,)), lax.ScatterDimensionNumbers((1,), (0,), (0,))
PLACED = {
    "sum": lambda **out: jnp.sum(X, 1, **out),
    "max": lambda **out: jnp.max(X, 1, **out),
    "take": lambda **out: jnp.asarray(X).take(ROWS, 0, **out),
    "take_along_axis": lambda **out: jnp.take_along_axis(X, ROWS[:, None], 1, **out),
    "nanquantile": lambda **out: jnp.nanquantile(X, 0.3, 1, **out),
    "histogram": lambda **out: jnp.histogram(X, 4, **out)[0],
    "one_hot": lambda **out: jax.nn.one_hot(ROWS, 5, **out),
    "reduce_min": lambda **out: lax.reduce_min(X, [1], **out),
    "gather": lambda **out: lax.gather(X, ROWS[:, None], GATHER, (1, 6), **out),
    "scatter_add": lambda **out: lax.scatter_add(X, ROWS[:, None], X, SCATTER, **out),
    "scatter_apply": lambda **out: lax.scatter_apply(X, ROWS[:1, None], jnp.sin, SCATTER, update_shape=(1, 6), **out),
    "bits": lambda **out: random.bits(random.key(0), (4,), num_streams=2, **out)[1],
}


@pytest.mark.parametrize("name", PLACED)
def test_out_sharding(name, scale):
    want = PLACED[name]()
    with jax.set_mesh(jax.make_mesh(axis_sizes=(2,), axis_names=("x",))):
        assert jax.eval_shape(lambda: PLACED[name](out_sharding=P("x"))).sharding.spec[0] == "x"
        if scale(name in ("sum", "gather"), True):
            assert_close(PLACED[name](out_sharding=P("x")), want)


def test_small_parameters():
    gappy = np.where(X > 1, np.nan, X)
    assert_close(jnp.nanstd(gappy, 1, correction=1), np.nanstd(gappy, 1, ddof=1))
    assert_close(jnp.minmax(X, 0, initial=(-0.5, 0.5)), (X.min(0, initial=-0.5), X.max(0, initial=0.5)))
    assert jnp.geomspace(1, 8, 4, device=jax.devices()[1]).devices() == {jax.devices()[1]}
    assert_array_equal(jnp.take_along_axis(X, np.full((4, 1), -1), 1, "promise_in_bounds"), X[:, -1:])
    assert_close(jnp.matmul(X, X.T, reduction_order="unordered"), X @ X.T)
    with pytest.raises(ValueError, match="reduction_order is None or 'unordered'"):
        jnp.sum(X, reduction_order="sequential")
    keys = np.random.default_rng(0).integers(0, 2, (5, 2, 40))
    assert_array_equal(jnp.lexsort(keys, batch_size=2), np.lexsort(keys))
    (size,) = jax.export.symbolic_shape("n", constraints=["n <= 9"])
    assert jax.export.symbolic_dim_bounds(2 * size + 1) == (3, 19) and jax.export.symbolic_dim_bounds(4) == (4, 4)
    assert jax.avals.f32[4, 6] == jax.typeof(X) and jax.pallas.tpu.VMEM is jax.experimental.pallas.tpu.VMEM
    for inline, name in [(jax.Inline.JAX_EARLY, "sin"), (jax.Inline.AUTO, "jit")]:
        assert jax.make_jaxpr(jax.jit(jnp.sin, inline=inline))(X).eqns[0].primitive.name == name
    assert jax.jit(jnp.negative, compiler_options={"optimization_level": jax.CompilerEffortLevel.O1})(1) == -1
    assert jax.grad(lambda x: x * jax.new_ref(x, grad=False)[...])(3.0) == 3


@pytest.mark.parametrize("values", [[1, np.nan, 3, 1, -np.inf], [1, -np.nan, 3, 1, 0], np.uint8([0, 255, 7, 7, 3])])
def test_top_k(values):
    x = jnp.asarray(values)
    assert_array_equal(jnp.top_k(x, 5)[0], np.sort(x)[::-1])
    assert_array_equal(jnp.top_k(x, 4, mode="smallest")[1], np.argsort(x, stable=True)[:4])


def test_a_loop_over_tiles():
    @lax.nd_loop((2, 3), init=jnp.zeros((6, 4)))
    def transposed(i, j, result):
        return lax.block_update(result, lax.block_slice(X, (2, 2), (2 * i, 2 * j)).T, (2 * j, 2 * i))

    assert_array_equal(transposed, X.T)


def test_inputs_that_are_held_constant():
    def f(x, more):
        return x * more["a"], {"b": [2 * more["b"]]}

    _, pull = jax.vjp(f, 2.0, {"a": 3.0, "b": 4.0}, in_nzs=(True, (True, False)))
    assert pull((1.0, {"b": [1.0]})) == (3, {"a": 2, "b": 0}) and pull.out_nzs == (True, {"b": [False]})
    _, push = jax.linearize(f, 2.0, {"a": 3.0, "b": 4.0}, in_nzs=(False, True))
    assert push(1.0, {"a": 1.0, "b": 1.0}) == (2, {"b": [2]}) and push.out_nzs == (True, {"b": [True]})
    with pytest.raises(ValueError, match="arranged like the primals"):
        jax.vjp(f, 2.0, {"a": 3.0, "b": 4.0}, in_nzs=(True,))


@pytest.mark.parametrize(("name", "order"), [("jn", -3), ("kn", 2), ("yn", 0), ("yn", -7), ("yn", 200)])
def test_bessel_functions_of_a_whole_order(name, order, x64, scale):
    x, function = np.array([0, 1e-30, 1e-3, 0.7, 12, 90, 4000]), getattr(special, name)
    with np.errstate(all="ignore"):
        assert_allclose(function(order, x), getattr(scipy.special, name)(order, x), rtol=1e-10)
    if scale(False, order == -7):  # Only compiled programs use our own kernel.
        assert_allclose(jax.jit(function, static_argnums=0)(order, x), function(order, x), rtol=1e-10)
        assert_allclose(jax.grad(lambda x: function(order, x))(12.0), scipy.special.yvp(order, 12.0), rtol=1e-10)


@pytest.mark.parametrize(("a", "b"), [(-1, 2), (40, 41), (-np.inf, -9), (0, np.inf), (-np.inf, np.inf)])
def test_quantiles_of_the_truncated_normal(a, b, x64):
    q = np.array([0, 1e-5, 0.3, 0.9, 1, 1.1])
    for name in ("ppf", "isf"):
        want = getattr(scipy.stats.truncnorm, name)(q, a, b, 1, 2)
        assert_allclose(getattr(stats.truncnorm, name)(q, float(a), float(b), 1.0, 2.0), want, rtol=1e-9)


def test_slopes_of_inverses(x64):
    for inverse, forward, at in [
        (special.erfcinv, special.erfc, 1e-9),
        (special.ndtri_exp, special.log_ndtr, -200.0),
        (lambda q: special.gammainccinv(2.5, q), lambda x: special.gammaincc(2.5, x), 1e-7),
    ]:
        assert_allclose(jax.grad(inverse)(at) * jax.grad(forward)(inverse(at)), 1, rtol=1e-9)
    round_trip = jax.grad(lambda q, a, b: stats.truncnorm.cdf(stats.truncnorm.ppf(q, a, b), a, b), (0, 1, 2))
    assert_allclose(round_trip(0.3, -1.0, 2.0), (1, 0, 0), atol=1e-12)


# What JAX 0.12.2 draws from the key of seed 0.
@pytest.mark.parametrize(
    ("impl", "want"),
    [
        ("threefry2x32", [1797259609, 2579123966]),
        ("threefry2x32", [4165894930, 804218099, 346279018, 360566543]),
        ("philox4x32", [164551509, 1887917103]),
        ("rbg", [132991142, 852112266, 156940080, 143346874]),
    ],
)
def test_streams_of_bits(impl, want):
    assert [int(x[0]) for x in random.bits(random.key(0, impl=impl), (2,), num_streams=len(want))] == want


@pytest.mark.parametrize(
    ("draw", "distribution", "want"),
    [
        (lambda key, n: random.normal(key, n, mode="high"), scipy.stats.norm, [0.0523329, 0.0214201, 0.8322915]),
        (lambda key, n: random.normal(key, n, mode="highest"), scipy.stats.norm, [0.9184571, 0.7162955, 0.0346785]),
        *[
            (
                lambda key, n, ends=ends: random.truncated_normal(key, *ends, n, mode="high"),
                scipy.stats.truncnorm(*ends),
                want,
            )
            for ends, want in [((3, 5), [0.9476671, 0.9785799, 0.167709]), ((-2, 1), [0.0523329, 0.0214201, 0.8322915])]
        ],
    ],
)
def test_finer_normal_samples(draw, distribution, want):
    shares = distribution.cdf(np.float64(draw(random.key(0), (4000,))))
    assert_allclose(shares[:3], want, atol=2e-6)  # JAX 0.12.2's.
    assert scipy.stats.kstest(shares, "uniform").pvalue > 0.01


def test_a_profiler_session(tmp_path):
    with jax.profiler.trace() as session, jax.profiler.TraceAnnotation("marked"):
        assert session.is_running
    lines = [line for plane in session.profile_data.planes for line in plane.lines]
    assert any(event.name == "marked" for line in lines for event in line.events)
    session.export_profile_data(tmp_path / "a")
    assert list(tmp_path.glob("a/plugins/profile/*/*.xplane.pb"))
    if profiling.export is not None:
        jax.profiler.export_profile_data(session.profile_data, tmp_path / "b", session_id="named")
        assert list(tmp_path.glob("b/plugins/profile/named/*.xplane.pb"))
